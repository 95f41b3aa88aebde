"""Follows each deletion of a tenant until every worker has reported on its store.

    begin ── the storage plans of that moment have ended ──▶ ordered ── every report ──▶ on_end

The order waits, so that no worker's write lands while another worker empties the same store.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from itertools import count
from typing import TypeAlias

from hiradix._base.keys import Namespace
from hiradix._base.plans.objects import tags_covered
from hiradix._base.plans.orders import DeletionOrder, DeletionReport
from hiradix._planner.frontends.host_only.reports import Reports

OnEnd: TypeAlias = Callable[[str | None], None]
"""A callback that gets None if nothing of the tenant is left, and otherwise the cause."""


class Deletions:
    """The object is true while any deletion is open."""

    def __init__(self, workers: int) -> None:
        self._reports, self._ids = Reports[DeletionReport](workers), count(1)
        self._open: dict[int, tuple[str, OnEnd]] = {}
        self._unsent: dict[int, set[int]] = {}
        """For each deletion that has not been ordered, the storage plans that it waits for."""
        self.barred: set[str] = set()
        """The salts that no cache may serve or take, until their deletion has succeeded."""

    def __bool__(self) -> bool:
        return bool(self._open)

    def begin(self, salt: str, plans: Collection[int], on_end: OnEnd) -> None:
        id_ = next(self._ids)
        self._open[id_], self._unsent[id_] = (salt, on_end), set(plans)
        self.barred.add(salt)

    def take_orders(self, plans: Collection[int]) -> tuple[DeletionOrder, ...]:
        """Return the orders that can go out while these storage plans are in flight."""
        ready = [id_ for id_, before in self._unsent.items() if before.isdisjoint(plans)]
        for id_ in ready:
            del self._unsent[id_]
        return tuple(DeletionOrder(n, tags_covered(Namespace(self._open[n][0]))) for n in ready)

    def take(self, reports: Iterable[DeletionReport]) -> None:
        for of_all_workers in self._reports.complete(reports):
            salt, on_end = self._open.pop(of_all_workers[0].id)
            failure = next(filter(None, (report.failure for report in of_all_workers)), None)
            if failure is None and all(salt != other for other, _ in self._open.values()):
                self.barred.discard(salt)
            on_end(failure)
