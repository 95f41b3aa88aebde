"""Joins the real front end for vLLM to a real worker on each rank, as vLLM's steps do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hiradix._base.errors import CorruptionError, Violation
from hiradix._base.keys import Key, Namespace
from hiradix._base.plans.host_pages import arena_shape
from hiradix._base.plans.orders import AdapterReport, Answer, StepOrders
from hiradix._base.stats import Capacity
from hiradix._planner.frontends.host_only.adapters import content_name
from hiradix._planner.frontends.host_only.bundles import Bundles
from hiradix._planner.frontends.host_only.frontend import HostOnlyFrontend
from hiradix._planner.frontends.waiting import Patience
from hiradix._planner.recording.file import TraceFile
from hiradix._planner.recording.recorder import Recorder
from hiradix._runtime.canary import page_heads
from hiradix._runtime.host_only_worker import HostOnlyWorker
from hiradix._runtime.shared_arena import memory_file
from hiradix._storage.encoding import Shard
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.executor import Executor
from hiradix._transfer.host.memory import HostMemory
from hiradix.testing._block_pool import BlockPool
from hiradix.testing._internals import Internals
from hiradix.testing._setups import alike_components
from hiradix.testing._testbed import Testbed


class HostOnlyCache(Internals):
    """The front end and its workers. `now` is its clock, and `open` the step that has not ended.

    With storage, adapters go by their content. The workers then have one id for all of them, and
    what a namespace calls its adapter stands for the content that is `loaded` under it.
    """

    def __init__(self, beds: Sequence[Testbed], pool: BlockPool, trace: Path | None) -> None:
        self._setup = setup = beds[0].setup
        self._beds, size = beds, setup.layout.page_size
        pools = [_overlaid(bed.server_pools(), pool.allocator.pool_of) for bed in beds]
        shape, canary = arena_shape(pools[0].layout, setup.host_bytes), setup.verify != "off"
        with memory_file(shape.total_bytes) as file:
            hosts = [HostMemory(shape, file.path if setup.identical else None) for _ in beds]
        executors = [Executor(pools[b.rank], hosts[b.rank], copy_engine=b.attach) for b in beds]
        self._workers = [
            HostOnlyWorker(executor, rank, canary=canary, pack=setup.pack)
            for rank, executor in enumerate(executors)
        ]
        self._bundles, self.now = Bundles(pools[0].layout, alike_components(setup)), 0.0
        self.frontend = frontend = HostOnlyFrontend(
            pool,
            self._bundles,
            shape,
            {bed.rank: bed.shelf.model for bed in beds},
            pack=setup.pack,
            eviction=setup.eviction,
            adapters=1,
            heads=page_heads if canary else None,
            clock=lambda: self.now,
        )
        if setup.span:
            frontend.attach_storage(setup.span, Patience(prefetch_threshold=0))
            for bed, worker in zip(beds, self._workers, strict=True):
                shard = Shard(bed.rank, len(beds), 1 + setup.identical)
                worker.attach_storage(bed.storage(), shard, lambda _, weights: weights, "")
        self._recorder = Recorder(TraceFile(trace), size, {}) if trace else None
        frontend.planner.record_to(self._recorder)
        self.open: StepOrders | None = None
        self._answers: list[Answer] = []
        self.loaded: str | bytes | None = None
        self._kept: list[AdapterReport] = []
        self._adapter_reports: list[AdapterReport] = []
        super().__init__(frontend.planner, beds)
        self.pass_time = self._move_clock
        if setup.record:  # vLLM too makes its events at once, while their request is at hand.
            frontend.on_new_pages = lambda _: self.router.audit()

    def capacity(self) -> Capacity:
        return self.frontend.capacity()

    def begin_step(self, *, has_requests: bool = True) -> None:
        self.open = orders = self.frontend.end_step(has_requests)
        if orders.adapters is not None:
            self._kept = [
                AdapterReport(question, id_, rank, digest)
                for question, id_, _ in orders.adapters
                for rank, digest in self._digests(self.loaded).items()
            ]
            self._adapter_reports += self._kept
        for bed, worker in zip(self._beds, self._workers, strict=True):
            if orders.question:
                self._answers.append(Answer(orders.question, bed.rank, bed.shelf.model))
            worker.before_forward(orders)

    def end_step(self) -> None:
        orders, self.open = self.open, None
        assert orders is not None
        for worker in self._workers:
            worker.after_forward(orders)

    def idle_step(self) -> None:
        """Take a step without a forward, unless a step is open: workers take steps in order."""
        if self.open is None:
            self.begin_step(has_requests=False)
            self.end_step()

    def load_adapter(self, content: str | bytes) -> None:
        """Replace the workers' adapter between two steps."""
        self.frontend.doubt_adapters()
        self._adapter_reports += [report._replace(digest=None) for report in self._kept]
        self.loaded, self._kept = content, []

    def keyed(self, namespace: Namespace) -> Namespace:
        """Return the namespace as the tree has it."""
        if namespace.adapter is None or not self._setup.span:
            return namespace
        return replace(namespace, adapter=content_name(self._digests(namespace.adapter)))

    @property
    def unsent(self) -> int:
        """The number of backups that wait for the open step's forward."""
        orders, fence = self.open[:2] if self.open else ((), 0)
        return sum(plan.direction == "backup" and plan.id > fence for _, plan, _ in orders)

    def drop_a_lent_part(self) -> None:
        self.evict_host(self.probe.spare_host_bytes + 1)

    def wait_for_loads(self) -> None:
        """Order the current stream after the loads, which no forward of vLLM's needs."""
        for worker in self._workers:
            worker.executor.wait(max(self.frontend.loads, default=0), 0)

    def poll(
        self, *, backups: bool = False, loads: bool = False, answers: bool = False
    ) -> list[Violation]:
        """Retire what every rank has reported, after waiting for all `backups` or `loads`.

        The workers' digests come with the same reports if `answers` says so.
        """
        self.idle_step()
        while self._adapter_reports:
            self.frontend.take_adapters([self._adapter_reports.pop(0)])
        violations: list[Violation] = []
        for worker in self._workers:
            reports = worker.take_reports(wait=backups)
            worker.finished_loads(wait=loads)
            reports += worker.take_reports()
            violations += self.frontend.retire(reports, worker.storage_results())
            self.frontend.take_deletions(worker.finished_deletions())
        while answers and self._answers:
            self.frontend.take_answers([self._answers.pop(0)])
        self.idle_step()
        if violations and self._setup.verify == "raise":
            raise CorruptionError(violations)
        return violations

    verdict = poll

    def synchronize(self) -> list[Violation]:
        violations = self.poll(backups=True, loads=True)
        for _ in range(200):
            if not self.frontend.busy:
                break
            for bed in self._beds if self._setup.span else ():
                bed.shelf.workers.pause()
            violations += self.poll(backups=True)
        return violations

    def flush(self) -> None:
        self.frontend.flush()

    def tiers(self, tokens: Sequence[int], namespace: Namespace) -> list[str]:
        tiers = super().tiers(tokens, self.keyed(namespace))
        pairs = zip(self._bundles.members, tiers, strict=True)
        by_member = {member: letters for members, letters in pairs for member in members}
        return [by_member[c] for c in self._bundles.components]

    def moved_by_workers(self, pages: Sequence[int]) -> list[int]:
        """Recount pages as a worker does, which gives a bundle's all to its first member."""
        sums = {members[0]: sum(pages[c] for c in members) for members in self._bundles.members}
        return [sums.get(c, 0) for c in self._bundles.components]

    def _key(self, prompt: list[int], namespace: Namespace) -> Key:
        return super()._key(prompt, self.keyed(namespace))

    def _digests(self, content: str | bytes | None) -> dict[int, str]:
        return {bed.rank: repr(content) for bed in self._beds}

    def _move_clock(self, seconds: float) -> None:
        self.now = max(self.now, seconds)

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
        for worker in self._workers:
            worker.close()


def _overlaid(pools: Pools, pool_of: dict[int, int]) -> Pools:
    """Return pools in which each component lies over the memory of the one whose pool it shares."""
    if len(set(pool_of.values())) == len(pool_of):
        return pools
    components = pools.layout.components
    tensors = {
        (ours.layer, ours.name): pools.tensors[first.layer, first.name]
        for c, component in enumerate(components)
        for ours, first in zip(component.buffers, components[pool_of[c]].buffers, strict=True)
    }
    pages = [pools.pages[pool_of[c]] for c in range(len(components))]
    return Pools(pools.layout, pools.device, pages, tensors)
