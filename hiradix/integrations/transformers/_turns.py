"""Calls of `generate` that outgrow a cache together take turns."""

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


class Turns:
    """Lets one cache's calls take turns. A thread waits only while another runs, so there is no
    deadlock."""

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

    def insist(
        self, cache: PrefixCache, attempt: Callable[[], T], give_way: Callable[[], None]
    ) -> T | None:
        """The attempt's result. If it finds no room beside other threads, `give_way`, and return
        None once one of their calls has ended."""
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


_TURNS: WeakKeyDictionary[PrefixCache, Turns] = WeakKeyDictionary()


def turns_of(cache: PrefixCache) -> Turns:
    return _TURNS.setdefault(cache, Turns())
