"""One rank's memory and copy engine, under the machine's control."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._base.layout import Buffer
from hiradix._base.plans.copies import CopyPlan, Direction, Extent, Handles, round_up
from hiradix._base.stats import Stats
from hiradix._runtime.pipeline import host_page_bytes, padded
from hiradix._transfer.copy_engine import CopyEngine, Job, Memory
from hiradix._transfer.device.pools import Pools, Tensors
from hiradix.testing._manual_copies import ManualCopyEngine
from hiradix.testing._oracle import require
from hiradix.testing._setups import Setup, host_layout
from hiradix.testing._store import Shelf

POISON = 0xFF  # NaN in every float type.


class _Backup(NamedTuple):
    sources: dict[int, list[int]]
    targets: list[Extent]
    job: Job


class Testbed:
    """A rank's memory and copies on the CPU, where copies are held and reads are judged at once.

    The ranks share `failed`, the ids of the copies that were made to fail on any of them.
    """

    name = "testbed"
    on_cpu = True
    free_pages: Callable[[int], Iterable[int]]
    """Lists a component's free device pages. Whoever allocates them sets it."""

    def __init__(self, setup: Setup, rank: int, failed: set[int], shelf: Shelf) -> None:
        self.setup, self.rank, self.failed, self.shelf = setup, rank, failed, shelf
        self.submitted = 0
        self.plans_hash = 0
        self.restored = [0] * len(setup.pages)
        self.freed = [set(range(1, count + 1)) for count in setup.pages]
        """By component, the device pages that were freed and are not poisoned yet."""
        self.pages_of: Callable[[int, Handles], NDArray[Any]] = lambda component, handles: handles
        """Maps a component's handles in a plan to its pages."""
        self._backups: list[_Backup] = []
        self._views: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def storage(self) -> Any:
        """Return the cache's `storage` argument."""
        return self.shelf.storage(self.setup.span) if self.setup.span else None

    def attach(self, memory: Memory) -> CopyEngine:
        """Become the copy engine of `memory`. This method is the cache's `engine` argument."""
        self._memory = memory
        self.manual = ManualCopyEngine(memory)
        return self

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        self.submitted += 1
        ends = [(transfer.handles.tobytes(), transfer.extents) for transfer in plan.transfers]
        self.plans_hash = hash((self.plans_hash, plan.id, plan.direction, plan.after, *ends))
        if plan.direction == "restore":
            for transfer in plan.transfers:
                self.restored[transfer.component] += len(transfer.handles)
        try:
            job = self._start(plan, after, streams)
        except RuntimeError:
            self.failed.add(plan.id)
            raise
        if plan.direction == "backup":
            sources = {c: self.pages_of(c, handles).tolist() for c, handles, _ in plan.transfers}
            targets = [range_ for t in plan.transfers for e in t.extents for range_ in e.ranges]
            self._backups.append(_Backup(sources, targets, job))
        return job

    def drain(self) -> None:
        self.manual.drain()

    def restart(self, stats: Stats) -> None:
        """The cache has started empty. It numbers its copies anew, and forgets those in flight."""
        require(not self.manual.pending, "atomic", "a copy outlived a restart")
        self.submitted = stats.backups + stats.restores + stats.failed_copies
        self.failed = set(range(-stats.failed_copies, 0))
        self.freed = [set(range(1, count + 1)) for count in self.setup.pages]

    def let_run(self, direction: Direction, copies: int, planes: int) -> None:
        """End up to `copies` of the direction, and move `planes` of the next."""
        pending = len(self.manual.lanes[direction])
        for _ in range(min(copies, pending)):
            self.manual.complete_next(direction)
        if pending > copies:
            self.manual.advance(direction, planes)

    def fail(self, direction: Direction, pages: int) -> None:
        if self.manual.lanes[direction]:
            self.failed.add(self.manual.fail(direction, pages).id)

    @contextmanager
    def failing_unheard(self, pages: int) -> Iterator[None]:
        """The oldest backup fails and the restores end, just after the cache has asked about it."""
        running = [backup.job for backup in self._backups if not backup.job.done()]
        self.fail("backup", pages)
        self.manual.complete("restore")
        with ExitStack() as patches:
            for job in running:
                patches.enter_context(mock.patch.object(job, "done", lambda: False))
            yield

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array)

    def store(self, buffer: Buffer, at: tuple[NDArray[Any], ...], rows: NDArray[Any]) -> None:
        """Write `rows` to the pages and rows `at`, in stream order."""
        self.as_bytes(self.pool(buffer)).numpy()[at] = rows

    def observe(self, judge: Callable[..., None], *tensors: torch.Tensor) -> None:
        """Show `judge`, as arrays, what the tensors hold at this point of the stream."""
        judge(*[tensor.numpy() for tensor in tensors])

    def settle(self) -> None:
        """Judge whatever `observe` has put off."""

    def interleaved_tensors(self) -> Tensors:
        """Make an engine's pools, in which a component's buffers alternate page by page."""
        layout, pools, device = self.setup.layout, {}, self.setup.device
        for component, pages in zip(layout.components, self.setup.pages, strict=True):
            sizes = [layout.buffer_bytes(buffer) for buffer in component.buffers]
            *starts, width = accumulate((round_up(size, 8) for size in sizes), initial=0)
            block = torch.full((pages + 1, width), POISON, dtype=torch.uint8, device=device)
            for buffer, start, size in zip(component.buffers, starts, sizes, strict=True):
                typed = block[:, start : start + size].view(getattr(torch, buffer.dtype))
                shape = (layout.rows_per_page(buffer), *buffer.shape)
                pools[buffer.layer, buffer.name] = typed.unflatten(1, shape)
        return pools

    def server_pools(self) -> Pools:
        """Make the pools as a server's integration wraps them."""
        setup = self.setup
        tensors = self.interleaved_tensors() if setup.adopt else {}
        for tensor in tensors.values():
            self.as_bytes(tensor)[0].zero_()
        stored = host_layout(setup, self.rank)
        if setup.pipeline:  # As if another stage had more layers.
            stored = padded(stored, [[3 * size for size in host_page_bytes(stored)]])
        return Pools(stored, torch.device(setup.device), setup.pages, tensors)

    def pool(self, buffer: Buffer) -> torch.Tensor:
        """Return a buffer's pool without the wait of `Step.pages`, as its owner has it."""
        return self._memory.pools.tensors[buffer.layer, buffer.name]

    def as_bytes(self, pool: torch.Tensor) -> torch.Tensor:
        """Return a view of a pool as (pages, rows, row bytes)."""
        if id(pool) not in self._views:
            self._views[id(pool)] = pool, pool.view(torch.uint8).view(*pool.shape[:2], -1)
        return self._views[id(pool)][1]

    def host_contents(self) -> bytes:
        return self._memory.host.bytes.numpy().tobytes()

    def poison(self, component: int, pages: Iterable[int]) -> None:
        """Overwrite device pages in stream order, without a word to the cache."""
        index = self.upload(np.fromiter(pages, np.int64))
        for raw in self._memory.pools.raw[component]:
            raw.index_fill_(0, index, POISON)

    def poison_host(self, extent: Extent) -> None:
        """Poison host pages as soon as they are freed, since no copy may touch them any more."""
        for backup in self._backups:
            if any(_overlap(extent, target) for target in backup.targets):
                require(backup.job.done(), "bytes", "host pages were freed under their backup")
        if self.setup.identical and self.setup.span:
            return  # The other rank may have read an object to all planes already.
        # The other rank of a shared arena may have its next backup in its planes already.
        planes = self._memory.pools.formats[0].written
        self._memory.host.view(extent)[planes.start :: planes.step].fill_(POISON)

    def between_rules(self) -> None:
        """Poison the freed device pages that are still free.

        A page under backup may be freed at once, so it is poisoned after that backup has ended.
        Until then only the cache's own writers touch it, which is what tests their fence.
        """
        if not any(self.freed):
            return
        self._backups = [backup for backup in self._backups if not backup.job.done()]
        for c, freed in enumerate(self.freed):
            if freed:
                freed.intersection_update(self.free_pages(c))
                if ready := freed.difference(*(b.sources.get(c, ()) for b in self._backups)):
                    freed -= ready
                    self.poison(c, ready)

    def _start(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        return self.manual.submit(plan, after, streams)


def _overlap(a: Extent, b: Extent) -> bool:
    return a.offset < b.offset + b.pages * b.stride and b.offset < a.offset + a.pages * a.stride
