"""The operation scope, inside which every change to the planner's records is made."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from hiradix._base.errors import RestartError

Method = TypeVar("Method", bound=Callable[..., Any])


class Scope:
    """Tracks the running operation. When the outermost one ends, `on_exit` runs in order.

    An operation refuses bad input before it opens the scope. So after any exception inside the
    scope the records may be half changed: it stays `open`, and no operation runs again.
    """

    def __init__(self) -> None:
        self.on_exit: list[Callable[[], None]] = []
        self.open = self.broken = False


def operation(method: Method) -> Method:
    """Run a method inside the `scope` of its object."""

    @wraps(method)
    def scoped(self: Any, *arguments: Any, **keywords: Any) -> Any:
        scope = self.scope
        if scope.broken:
            raise RestartError("an earlier call was cut short, so the cache cannot be trusted")
        if scope.open:
            return method(self, *arguments, **keywords)
        try:
            scope.open = True
            result = method(self, *arguments, **keywords)
            for finish in scope.on_exit:
                finish()
            scope.open = False
        except BaseException:
            scope.broken = scope.open
            raise
        return result

    return cast(Method, scoped)
