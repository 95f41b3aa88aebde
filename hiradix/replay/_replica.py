"""Takes requests through a planner whose copies move nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hiradix._base.keys import Key, Tokens
from hiradix._base.options import Eviction
from hiradix._base.plans.copies import CopyResult
from hiradix._base.plans.objects import span_pages
from hiradix._base.plans.storage import StoragePlan, StorageResult
from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Hints
from hiradix.replay._overlaps import Overlaps
from hiradix.replay._storage import SizeStorage, SizeStore

End = Callable[[], None]
_MOST_RUNNING = 1024


class Host(NamedTuple):
    """The options of a planner that the device's owner has no say in."""

    size: int
    pack: bool
    eviction: Eviction


class Replica(ABC):
    """Copies are retired one request late: they stay in flight through the next request.

    A request that needs the pages which they hold waits for them, as it would in a server. If
    running requests hold them, those end early.
    """

    def __init__(self, planner: Planner[Owner]) -> None:
        self.planner, self.overlaps = planner, Overlaps()
        self._in_flight: list[int] = []
        self._storage_plans: list[StoragePlan] = []
        self._storage: SizeStorage | None = None
        self._overdue = self.waits = 0
        self._running: dict[End, None] = {}

    def attach_storage(self, store: SizeStore, least_tokens: int) -> None:
        self._storage = SizeStorage(store, self.planner.host_page_bytes)
        self._attach(span_pages(self.planner.geometry), least_tokens)

    def serve(self, key: Key, answer: Tokens, hints: Hints, overlap: int) -> int:
        """Returns the hit, or raises `NeverFitsError`."""
        self.overlaps.arrive()
        if len(self._running) == _MOST_RUNNING:
            self._end(next(iter(self._running)))
        try:
            hit, end = self._run(key, answer, hints)
            self._running[end] = None
            self.overlaps.end_after(overlap, partial(self._end, end))
            return hit
        finally:
            self._wait_for_storage()
            self._retire(self._overdue)
            self._overdue = len(self._in_flight)

    @abstractmethod
    def flush(self) -> None: ...

    def finish(self) -> None:
        for end in list(self._running):
            self._end(end)
        self.retire_all()

    def retire_all(self) -> None:
        while self._in_flight:
            self._retire(len(self._in_flight))
        self._overdue = 0

    @abstractmethod
    def _attach(self, span: int, least_tokens: int) -> None:
        """Give the planner a storage tier whose plans go to `_storage_plans`."""

    @abstractmethod
    def _report(self, copies: Sequence[CopyResult], stored: Sequence[StorageResult]) -> None:
        """Tell the planner of copies that have ended, or else let its storage tier go on."""

    @abstractmethod
    def _run(self, key: Key, answer: Tokens, hints: Hints) -> tuple[int, End]:
        """From the request's arrival to its last token. Returns its hit, and what releases it."""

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
        while self._storage and self.planner.storage_pending:
            self.retire_all()  # A write follows its backup.
            results = list(map(self._storage.run, self._storage_plans))
            self._storage_plans.clear()
            self._report((), results)

    def _retire(self, copies: int) -> None:
        if copies:
            ended, self._in_flight = self._in_flight[:copies], self._in_flight[copies:]
            self._report(list(map(CopyResult, ended)), ())
