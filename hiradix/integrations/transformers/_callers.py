"""Lets threads that outgrow one cache's pools together wait for each other."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

from hiradix._base.errors import CacheFullError
from hiradix._library.cache import PrefixCache

T = TypeVar("T")


class Callers:
    """The threads that call `generate` on one cache. A thread that finds no room waits only while
    another one runs, so there is no deadlock."""

    def __init__(self) -> None:
        self._ended = threading.Condition()
        self._calls: Counter[int] = Counter()  # By thread. A logits processor may generate too.
        self._waiting: set[int] = set()

    @contextmanager
    def call(self) -> Iterator[None]:
        ours = Counter([threading.get_ident()])
        with self._ended:
            self._calls += ours
        try:
            yield
        finally:
            with self._ended:
                self._calls -= ours
                self._ended.notify_all()

    def try_or_wait(
        self, cache: PrefixCache, attempt: Callable[[], T], give_way: Callable[[], None]
    ) -> T | None:
        """Return the result of `attempt`. If that finds no room beside other threads, call
        `give_way`, and return None once one of their calls has ended."""
        try:
            return attempt()
        except CacheFullError:
            pass
        ours = threading.get_ident()
        with self._ended:
            if not self._calls.keys() - self._waiting - {ours}:
                cache.synchronize()  # Only copies, or leases of the user's own, are in the way.
                return attempt()
            give_way()
            self._waiting.add(ours)
            try:
                self._ended.wait()
            finally:
                self._waiting.remove(ours)
        return None


_callers: WeakKeyDictionary[PrefixCache, Callers] = WeakKeyDictionary()


def callers_of(cache: PrefixCache) -> Callers:
    return _callers.setdefault(cache, Callers())
