"""Hooks on a server's methods, for the calls that the server does not tell a cache about."""

import functools
from collections.abc import Callable
from typing import Any

from hiradix._base.errors import UnsupportedError


def target_of(owner: object, name: str) -> Any:
    """Return what is about to be replaced. Replacing what is gone would silently do nothing."""
    if not hasattr(owner, name):
        whose = getattr(owner, "__name__", type(owner).__name__)
        raise UnsupportedError(f"hiradix must hook {whose}.{name}, but this server has none")
    return getattr(owner, name)


def call_before(owner: object, name: str, hook: Callable[..., object]) -> None:
    """From now on, `hook` gets the arguments of each call of that method, before it runs."""

    def hooked(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        hook(*arguments, **options)
        return method(*arguments, **options)

    call_instead(owner, name, hooked)


def call_instead(owner: object, name: str, hook: Callable[..., object]) -> None:
    """From now on, `hook` runs in place of that method, and gets it as its first argument."""
    method = target_of(owner, name)

    @functools.wraps(method)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(method, *arguments, **options)

    setattr(owner, name, hooked)
