"""The connector's half in each worker. It owns the host memory, and imports nothing of vLLM."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from hiradix._base.errors import Violation
from hiradix._base.plans.copies import CopyResult
from hiradix._base.plans.storage import LANES, StorageResult
from hiradix._runtime.canary import Canary, Heads
from hiradix._runtime.shared_arena import start_executor
from hiradix._storage.config import Storage
from hiradix._storage.encoding import Shard
from hiradix._storage.executor import FOUND_DAMAGE, StorageExecutor
from hiradix._transfer.cuda_engine import CudaEngine, Tuning
from hiradix._transfer.device.native import upload
from hiradix._transfer.executor import gpu_problems
from hiradix.integrations._identity import Identity, announce
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._messages import CopyOrder, CopyReport, StepOrders
from hiradix.integrations.vllm._options import Options

logger = logging.getLogger("vllm.hiradix")

# The GPU's staging buffers can be small, because no forward waits for a load under vLLM.
TUNING = Tuning(stage_bytes=80 << 20, stages=2)


@dataclass
class _Restored:
    """A restore that has ended, and waits for `checks` verdicts of the canary."""

    request: str
    result: CopyResult
    checks: int
    violations: list[Violation] = field(default_factory=list)


class Worker:
    """Call it on the stream that runs the model. It never waits for the GPU."""

    def __init__(
        self,
        block_map: BlockMap,
        options: Options,
        caches: Mapping[str, torch.Tensor],
        blocks: int,
        rank: int = 0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        pools = block_map.pools(caches, blocks)
        engine = None
        if pools.device.type == "cuda" and not gpu_problems(pools.device):
            engine = partial(CudaEngine, tuning=TUNING)
        self.executor = start_executor(
            pools, block_map.arena(options.host_memory), group, engine=engine
        )
        self._canary = None if options.verify == "off" else Canary(pools, rank)
        self._last_backups = np.zeros((len(pools.pages), blocks), np.int64)
        """With the canary on, the last backup to read each component's tag of each block."""
        self._restoring: dict[int, CopyOrder] = {}
        self._restored: deque[_Restored] = deque()
        self._reports: list[CopyReport] = []
        self._pack = options.pack
        self.storage: StorageExecutor | None = None
        self._identity_of: Callable[[str], Identity]
        self._weights: str | None = None
        """The digest of the weights for which storage was last on."""
        self._found_damage = False

    def attach_storage(
        self, storage: Storage, shard: Shard, identity_of: Callable[[str], Identity], weights: str
    ) -> None:
        """`identity_of` takes a digest of the engine's weights, which is `weights` for now."""
        self._identity_of = identity_of
        layout, host = self.executor.memory.pools.layout, self.executor.memory.host
        arena = host.bytes.numpy(), host.shape.plane_bytes
        self.storage = StorageExecutor(storage, layout, *arena, shard, pack=self._pack)
        self.storage.warn_of_problems()
        self._store_for(weights)

    def storage_results(self) -> list[StorageResult]:
        return [r for lane in LANES for r in self.storage.finished(lane)] if self.storage else []

    def close(self) -> None:
        if (storage := self.storage) is not None:
            deadline = time.monotonic() + storage.storage.close_timeout
            while storage.is_writing and time.monotonic() < deadline:
                storage.finished("write")
                storage.workers.pause()
            storage.close()
        self.storage = None
        self.executor.close()

    def before_forward(self, batch: StepOrders) -> None:
        """Restores start now, so that they run beside this forward and not after it."""
        self._store_for(batch.weights)
        for plan in batch.storage:
            assert self.storage is not None
            self.storage.submit(plan)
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

    def finished_loads(self) -> dict[str, bool]:
        """The requests whose restore has ended since the last call, and whether it succeeded."""
        for result in self.executor.finished("restore"):
            order, checks = self._restoring.pop(result.id), 0
            if self._canary is not None and result.error is None:
                for component, pages, heads in self._tagged(order):
                    self._canary.check_as(component, [heads], pages, read_bytes=True)
                    checks += 1
            self._restored.append(_Restored(order.request, result, checks))
        for verdict in self._canary.finished() if self._canary else ():
            restored = next(restored for restored in self._restored if restored.checks)
            restored.checks -= 1
            restored.violations += (finding.violation for finding in verdict.problems)
        loads = {}
        while self._restored and not self._restored[0].checks:
            restored = self._restored.popleft()
            self._reports.append(report := CopyReport(restored.result, tuple(restored.violations)))
            loads[restored.request] = not report.failed
            if report.violations and self.storage is not None:
                self._found_damage = True
                self.storage.turn_off(FOUND_DAMAGE)
        return loads

    def take_reports(self) -> list[CopyReport]:
        """The backups that have ended, and the restores that `finished_loads` has returned."""
        reports, self._reports = self._reports, []
        return [*map(CopyReport, self.executor.finished("backup")), *reports]

    def _store_for(self, weights: str | None) -> None:
        if self.storage is None or self._found_damage:
            return
        if weights is None:
            self.storage.turn_off(None)
        elif weights != self._weights or not self.storage.is_on:
            self.storage.rename((identity := self._identity_of(weights)).name)
            if weights != self._weights:
                announce(identity, self.storage, logger)
            self._weights = weights

    def _back_up(self, order: CopyOrder) -> None:
        if self._canary is not None:
            # vLLM shares blocks by a rule of its own, so one may be in two pages with two tags.
            for component, blocks, _ in order.plan.transfers:
                self.executor.wait(0, int(self._last_backups[component, blocks].max()))
                self._last_backups[component, blocks] = order.plan.id
            for component, pages, heads in self._tagged(order):
                self._canary.seal_as(component, heads, pages)
        self.executor.submit(order.plan)

    def _tagged(self, order: CopyOrder) -> Iterator[tuple[int, torch.Tensor, Heads]]:
        for transfer, heads in zip(order.plan.transfers, order.heads, strict=True):
            yield transfer.component, upload(transfer.handles, self.executor.device), heads
