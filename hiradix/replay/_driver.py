"""Takes requests through a planner whose copies move nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple

from hiradix._base.keys import Key, Tokens
from hiradix._base.layout import Layout
from hiradix._base.plans.copies import ArenaShape, CopyResult
from hiradix._planner.planner import AnyOwner, Planner
from hiradix._planner.policy.eviction import Eviction
from hiradix._planner.tree.node import Hints
from hiradix.replay._overlaps import Overlaps
from hiradix.replay._storage import StorageLink

End = Callable[[], None]
_MOST_RUNNING = 1024


class Host(NamedTuple):
    """The options of a planner that the device's owner has no say in."""

    size: int
    pack: bool
    eviction: Eviction


class Driver(ABC, Generic[AnyOwner]):
    """Copies are retired one request late: they stay in flight through the next request.

    A request that needs the pages which they hold waits for them, as it would in a server. If
    running requests hold them, those end early.
    """

    def __init__(self, layout: Layout, owner: AnyOwner, host: Host) -> None:
        self._in_flight: list[int] = []
        shape = ArenaShape.for_budget(host.size)
        self.planner = Planner(
            layout,
            owner,
            shape,
            lambda plan: self._in_flight.append(plan.id),
            pack=host.pack,
            eviction=host.eviction,
        )
        self.storage: StorageLink | None = None
        self._overdue = self.waits = 0
        self.overlaps = Overlaps()
        self._running: dict[End, None] = {}

    def serve(self, key: Key, answer: Tokens, hints: Hints, overlap: int) -> int:
        """Returns the hit, or raises `NeverFitsError`."""
        self.overlaps.arrive()
        if len(self._running) == _MOST_RUNNING:
            self._end(next(iter(self._running)))
        if self.storage:
            self.storage.tier.prefetch(key, self.planner.longest_hit(key), False)
            self._wait_for_storage()
        try:
            hit, end = self._run(key, answer, hints)
            self._running[end] = None
            self.overlaps.end_after(overlap, partial(self._end, end))
            return hit
        finally:
            self._wait_for_storage()
            self._retire(self._overdue)
            self._overdue = len(self._in_flight)

    def flush(self) -> None:
        self.planner.flush()

    def finish(self) -> None:
        for end in list(self._running):
            self._end(end)
        self.retire_all()

    def retire_all(self) -> None:
        while self._in_flight:
            self._retire(len(self._in_flight))
        self._overdue = 0

    @abstractmethod
    def _run(self, key: Key, answer: Tokens, hints: Hints) -> tuple[int, End]:
        """From the request's match to its last token. Returns its hit, and what releases it."""

    def _end(self, end: End) -> None:
        if end in self._running:
            del self._running[end]
            end()
            self._wait_for_storage()

    def _wait_for_pages(self) -> None:
        if self._in_flight:
            self.waits += 1
            self.retire_all()
        else:
            self._end(next(iter(self._running)))

    def _wait_for_storage(self) -> None:
        while self.storage and self.storage.tier.pending:
            self.retire_all()  # A write follows its backup.
            self.storage.advance()

    def _retire(self, copies: int) -> None:
        if copies:
            ended, self._in_flight = self._in_flight[:copies], self._in_flight[copies:]
            self.planner.retire(map(CopyResult, ended))
