"""Waits until every worker has reported on a plan, as workers report in different steps."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from hiradix._base.plans.orders import CopyReport, DeletionReport
from hiradix._base.plans.storage import StorageResult

Report = TypeVar("Report", CopyReport, DeletionReport, StorageResult)


class Reports(Generic[Report]):
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._early: dict[int, list[Report]] = {}

    def complete(self, reports: Iterable[Report]) -> Iterator[list[Report]]:
        """Take in reports, and yield all workers' reports of each plan that has now ended."""
        for report in reports:
            self._early.setdefault(report.id, []).append(report)
            if len(self._early[report.id]) == self._workers:
                yield self._early.pop(report.id)
