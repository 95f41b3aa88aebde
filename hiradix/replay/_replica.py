"""Takes requests through a planner whose copies move nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from hiradix._base.keys import Key, Tokens
from hiradix._base.plans.copies import CopyResult
from hiradix._base.plans.storage import StoragePlan, StorageResult
from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Hints
from hiradix.replay._storage import SizeStore

End = Callable[[], None]
_MOST_RUNNING = 1024


class Overlaps:
    """Ends each request after so many others have arrived, at any replica of the fleet."""

    def __init__(self) -> None:
        self._arrivals = 0
        self._ends: dict[int, list[End]] = {}

    def arrive(self) -> None:
        for end in self._ends.pop(self._arrivals, ()):
            end()
        self._arrivals += 1

    def end_after(self, arrivals: int, end: End) -> None:
        if arrivals:
            self._ends.setdefault(self._arrivals + arrivals, []).append(end)
        else:
            end()


class Replica(ABC):
    """One cache of a fleet. Its copies stay in flight through its next request, and end after it.

    A request that needs the pages of such copies waits for them, as it would in a server. If it
    needs those of running requests, these end early.
    """

    def __init__(self, planner: Planner[Owner], overlaps: Overlaps, store: SizeStore) -> None:
        self.planner, self._overlaps, self._store = planner, overlaps, store
        self._in_flight: list[int] = []
        self._storage_plans: list[StoragePlan] = []
        self._overdue = self.waits = 0
        self._running: dict[End, None] = {}

    @abstractmethod
    def attach_storage(self, span: int, least_tokens: int) -> None:
        """Gives the planner a storage tier, whose plans go to `_storage_plans`."""

    def serve(self, key: Key, answer: Tokens, hints: Hints, overlap: int) -> int:
        """Returns the hit, or raises `NeverFitsError`."""
        self._overlaps.arrive()
        if len(self._running) == _MOST_RUNNING:
            self._end(next(iter(self._running)))
        try:
            hit, end = self._run(key, answer, hints)
            self._running[end] = None
            self._overlaps.end_after(overlap, partial(self._end, end))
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
        self._retire_all()

    def _retire_all(self) -> None:
        while self._in_flight:
            self._retire(len(self._in_flight))
        self._overdue = 0

    @abstractmethod
    def _report(self, copies: Sequence[CopyResult], stored: Sequence[StorageResult]) -> None:
        """Tells the planner of copies that have ended, or else let its storage tier go on."""

    @abstractmethod
    def _run(self, key: Key, answer: Tokens, hints: Hints) -> tuple[int, End]:
        """Runs a request to its last token. Returns its hit, and the call that releases it."""

    def _end(self, end: End) -> None:
        if end in self._running:
            del self._running[end]
            end()
            self._wait_for_storage()

    def _wait_for_pages(self) -> None:
        if self._in_flight:
            self.waits += 1
            self._retire_all()
        else:
            self._end(next(iter(self._running)))

    def _wait_for_storage(self) -> None:
        while self._store.budget and self.planner.storage_pending:
            self._retire_all()  # A write follows its backup.
            page_bytes = self.planner.host_page_bytes()
            results = [self._store.run(plan, page_bytes) for plan in self._storage_plans]
            self._storage_plans.clear()
            self._report((), results)

    def _retire(self, copies: int) -> None:
        if copies:
            ended, self._in_flight = self._in_flight[:copies], self._in_flight[copies:]
            self._report(list(map(CopyResult, ended)), ())
