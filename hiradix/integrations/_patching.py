"""Hooks on a server's methods, for the calls that the server does not tell a cache about."""

import functools
from collections.abc import Callable
from typing import Any


def call_before(owner: type, name: str, hook: Callable[..., object]) -> None:
    """From now on, `hook` gets the arguments of each call of that method, before it runs."""

    def hooked(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        hook(*arguments, **options)
        return method(*arguments, **options)

    call_instead(owner, name, hooked)


def call_instead(owner: type, name: str, hook: Callable[..., object]) -> None:
    """From now on, `hook` runs in place of that method, and gets it as its first argument."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(method, *arguments, **options)

    setattr(owner, name, hooked)
