"""Carries out a host-only front end's orders on one rank, in the order that keeps bytes right."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from hiradix._base.errors import StorageError
from hiradix._base.plans.copies import CopyResult
from hiradix._base.plans.orders import CopyOrder, CopyReport, DeletionReport, Heads, StepOrders
from hiradix._base.plans.storage import LANES, StorageResult
from hiradix._runtime.canary import BadPage, Canary
from hiradix._storage.config import Storage
from hiradix._storage.encoding import Shard
from hiradix._storage.executor import FOUND_DAMAGE, StorageExecutor
from hiradix._transfer.device.native import upload
from hiradix._transfer.executor import Executor


class _Restored(NamedTuple):
    """A restore that has ended, with the ids of the canary's checks of its pages."""

    request: Hashable
    result: CopyResult
    checks: list[int]


class HostOnlyWorker:
    """A worker is called on the model's stream. Only `close` and `wait=True` wait for the GPU."""

    def __init__(self, executor: Executor, rank: int, *, canary: bool, pack: bool) -> None:
        self.executor, pools = executor, executor.memory.pools
        self._canary = Canary(pools, rank) if canary else None
        self._last_backups = np.zeros((len(pools.pages), max(pools.pages) + 1), np.int64)
        """With the canary on, the id of the last backup that read a tag, by component and block."""
        self._restoring: dict[int, CopyOrder] = {}
        self._restored: deque[_Restored] = deque()
        self._bad_pages: dict[int, tuple[BadPage, ...]] = {}
        """What each check of those restores has found, once it has ended."""
        self._reports: list[CopyReport] = []
        self._pack = pack
        self.storage: StorageExecutor | None = None
        self._name_of: Callable[[StorageExecutor, str], str]
        self._name = ""
        self._weights: str | None = None
        """The digest of the weights for which storage was last on."""
        self._found_damage = False
        self._deletions: dict[int, Iterator[bool]] = {}

    def attach_storage(
        self,
        storage: Storage,
        shard: Shard,
        name_of: Callable[[StorageExecutor, str], str],
        weights: str,
        ttl: float | None = None,
    ) -> None:
        """Start to use storage. `name_of` names the KV for a digest of weights, now `weights`."""
        self._name_of = name_of
        layout, host = self.executor.memory.pools.layout, self.executor.memory.host
        arena = host.bytes.numpy(), host.shape.plane_bytes
        self.storage = StorageExecutor(storage, layout, *arena, shard, pack=self._pack, ttl=ttl)
        self._store_for(weights)

    def storage_results(self) -> list[StorageResult]:
        return [r for lane in LANES for r in self.storage.finished(lane)] if self.storage else []

    def finished_deletions(self) -> list[DeletionReport]:
        reports = []
        for id_, steps in self._deletions.items():
            try:
                if next(steps):
                    reports.append(DeletionReport(id_))
            except StorageError as error:
                reports.append(DeletionReport(id_, str(error)))
        for report in reports:
            del self._deletions[report.id]
        return reports

    def close(self) -> None:
        if self.storage is not None:
            self.storage.finish_writes()
            self.storage.close()
        self.storage = None
        self.executor.close()

    def before_forward(self, batch: StepOrders) -> None:
        """Start storage plans, fenced backups and then restores, which run beside this forward."""
        self._store_for(batch.weights)
        for plan in batch.storage:
            assert self.storage is not None
            self.storage.submit(plan)
        for id_, tags in batch.deletions:
            self._deletions[id_] = self.storage.deletion(tags) if self.storage else iter([True])
        for order in batch.orders:
            if order.plan.direction == "backup" and order.plan.id <= batch.fence:
                self._back_up(order)
        if batch.fence:
            self.executor.wait(0, batch.fence)
        for order in batch.orders:
            if order.plan.direction == "restore":
                self._restoring[order.plan.id] = order
                self.executor.submit(order.plan)

    def after_forward(self, batch: StepOrders) -> None:
        for order in batch.orders:
            if order.plan.direction == "backup" and order.plan.id > batch.fence:
                self._back_up(order)

    def finished_loads(self, *, wait: bool = False) -> dict[Hashable, bool]:
        """Return for each request whose restore has ended and been checked whether it succeeded."""
        for result in self.executor.finished("restore", wait=wait):
            order, checks = self._restoring.pop(result.id), []
            if self._canary is not None and result.error is None:
                for component, pages, heads in self._tagged(order):
                    checks.append(self._canary.check_as(component, [heads], pages, read_bytes=True))
            self._restored.append(_Restored(order.request, result, checks))
        for verdict in self._canary.finished(wait=wait) if self._canary else ():
            self._bad_pages[verdict.id] = verdict.problems
        loads = {}
        while self._restored and all(id_ in self._bad_pages for id_ in self._restored[0].checks):
            request, result, checks = self._restored.popleft()
            violations = (bad.violation for check in checks for bad in self._bad_pages.pop(check))
            self._reports.append(report := CopyReport(result, tuple(violations)))
            loads[request] = not report.failed
            if report.violations and self.storage is not None:
                self._found_damage = True
                self.storage.turn_off(FOUND_DAMAGE)
        return loads

    def take_reports(self, *, wait: bool = False) -> list[CopyReport]:
        """Report the ended backups, and the restores that `finished_loads` has returned."""
        reports, self._reports = self._reports, []
        return [*map(CopyReport, self.executor.finished("backup", wait=wait)), *reports]

    def _store_for(self, weights: str | None) -> None:
        if self.storage is None or self._found_damage:
            return
        if weights is None:
            self.storage.turn_off(None)
        elif weights != self._weights or not self.storage.is_on:
            if weights != self._weights:
                self._name, self._weights = self._name_of(self.storage, weights), weights
            self.storage.rename(self._name)

    def _back_up(self, order: CopyOrder) -> None:
        if self._canary is not None:
            # A server may share a block between two pages, so the old tag's backup must end first.
            for component, blocks, _ in order.plan.transfers:
                self.executor.wait(0, int(self._last_backups[component, blocks].max()))
                self._last_backups[component, blocks] = order.plan.id
            for component, pages, heads in self._tagged(order):
                self._canary.seal_as(component, heads, pages)
        self.executor.submit(order.plan)

    def _tagged(self, order: CopyOrder) -> Iterator[tuple[int, torch.Tensor, Heads]]:
        for transfer, heads in zip(order.plan.transfers, order.heads, strict=True):
            yield transfer.component, upload(transfer.handles, self.executor.device), heads
