"""A copy engine that moves bytes as late as its contract allows, or when a test says so."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._base.errors import InvalidArgumentError, UnsupportedError
from hiradix._base.plans.copies import PACKED, PLANES, CopyPlan, Direction, Extent
from hiradix._transfer.codec import pack, unpack
from hiradix._transfer.engine import Job, Memory, report_sizes, slice_sizes

GARBAGE = 0xEE
"""What a failed copy leaves in the pages that it did not reach."""


class ManualJob:
    """A held copy. `landed` counts the planes that it has moved."""

    def __init__(
        self,
        engine: ManualEngine,
        plan: CopyPlan,
        pages: Sequence[NDArray[np.intp]],
        after: ManualJob | None,
    ) -> None:
        self.plan, self.pages, self.after = plan, pages, after
        self.landed, self.failed = 0, False
        self.slices = slice_sizes(plan, torch.device("cpu"))
        self._engine = engine

    def wait(self, plane: int) -> None:
        self._engine.land(self, plane + 1)

    def done(self) -> bool:
        return self not in self._engine.lanes[self.plan.direction]

    def synchronize(self) -> None:
        while not self.done():
            self._engine.complete_next(self.plan.direction)

    def seconds(self) -> float:
        if self.failed:
            raise RuntimeError("the test failed this copy")
        return 0.0

    def sizes(self) -> bytes:
        return report_sizes(self.plan, self.slices)


class ManualEngine:
    """Holds every copy. The CPU stands for the compute stream, so a wait moves bytes at once.

    A wait lands the planes that it names and whatever the copy follows, and nothing else. So a
    wait that is missing, or is for too early a plane, gives wrong bytes every time.

    Each change is noted by one line, after its bytes have moved. So whatever is interrupted can be
    done again.
    """

    name = "manual"

    def __init__(self, memory: Memory | None = None) -> None:
        self.lanes: dict[Direction, deque[ManualJob]] = {"backup": deque(), "restore": deque()}
        self._rejections = 0
        if memory is not None:
            self._attach(memory)

    @property
    def pending(self) -> list[CopyPlan]:
        """The copies that have not ended, oldest first."""
        return [job.plan for job in self._jobs]

    @property
    def _jobs(self) -> list[ManualJob]:
        return sorted((*self.lanes["backup"], *self.lanes["restore"]), key=lambda j: j.plan.id)

    def complete(self, direction: Direction | None = None) -> None:
        """End all copies, or those of one direction and the backups that they follow."""
        while self._has(direction):
            self.complete_next(direction)

    def complete_next(self, direction: Direction | None = None) -> CopyPlan:
        """End the oldest copy, or the oldest of one direction."""
        return self._end(self._oldest(direction)).plan

    def advance(self, direction: Direction | None = None, planes: int = PLANES) -> CopyPlan:
        """Move the first `planes` of the oldest copy, without ending it."""
        job = self._oldest(direction)
        self.land(job, min(planes, PLANES))
        return job.plan

    def fail(self, direction: Direction | None = None, pages: int = 0) -> CopyPlan:
        """End the oldest copy with an error: it moves `pages` pages and ruins the others."""
        job = self._end(self._oldest(direction))
        job.failed = True
        for transfer, numbers in zip(job.plan.transfers, job.pages, strict=True):
            if job.plan.direction == "restore":
                for raw in self._raw[transfer.component]:
                    raw[numbers[pages:]] = GARBAGE
            else:
                good = pages
                for extent in transfer.extents:
                    for view in map(self._view, extent.ranges):
                        view[good:, self._formats[transfer.component].written] = GARBAGE
                    good = max(0, good - extent.pages)
            pages = max(0, pages - len(numbers))
        return job.plan

    def reject_next(self) -> None:
        """Make the next `submit` raise, as a failed launch does."""
        self._rejections += 1

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        if self._rejections:
            self._rejections -= 1
            raise RuntimeError("the test rejected this copy")
        resolved = (self._resolve(t.component, t.handles) for t in plan.transfers)
        pages = [tensor.numpy().astype(np.intp) for tensor in resolved]
        job = ManualJob(self, plan, pages, after if isinstance(after, ManualJob) else None)
        self.lanes[plan.direction].append(job)
        return job

    def drain(self) -> None:
        self.complete()

    def _attach(self, memory: Memory) -> None:
        if memory.pools.device.type != "cpu":
            raise UnsupportedError("the manual copy engine serves only a cache on the CPU")
        self._resolve, self._formats = memory.resolve, memory.pools.formats
        self._raw = [[raw.numpy() for raw in buffers] for buffers in memory.pools.raw]
        self._pieces = [[(raw.numpy(), at) for raw, at in ours] for ours in memory.pools.pieces]
        self._host, self._plane_bytes = memory.host.bytes.numpy(), memory.host.shape.plane_bytes

    def _has(self, direction: Direction | None) -> bool:
        if direction is not None and direction not in self.lanes:
            raise InvalidArgumentError(f"a direction is 'backup' or 'restore', got {direction!r}")
        return bool(self.lanes[direction]) if direction else any(self.lanes.values())

    def _oldest(self, direction: Direction | None) -> ManualJob:
        if not self._has(direction):
            raise InvalidArgumentError(f"no {direction or 'copy'} is pending")
        return self.lanes[direction][0] if direction else self._jobs[0]

    def _end(self, job: ManualJob) -> ManualJob:
        if job.after is not None:
            job.after.synchronize()
        self.land(job, PLANES)
        return self.lanes[job.plan.direction].popleft()

    def land(self, job: ManualJob, planes: int) -> None:
        if planes <= job.landed:
            return
        for other in self.lanes[job.plan.direction]:
            upto = planes if other is job else PLANES
            if other.after is not None:
                self.land(other.after, upto)  # Plane by plane, as on a GPU.
            self._move(other, upto)
            if other is job:
                break

    def _move(self, job: ManualJob, planes: int) -> None:
        if planes <= job.landed:
            return
        sizes, first = job.slices.numpy(), 0
        for (component, _, extents), numbers in zip(job.plan.transfers, job.pages, strict=True):
            wanted, done = self._formats[component].planes(job.plan.direction), 0
            ours = [plane for plane in wanted if job.landed <= plane < planes]
            for extent in extents:
                pages = numbers[done : (done := done + extent.pages)]
                if ours and job.plan.direction == "restore":
                    self._restore(component, extent, pages, ours)
                elif ours and (needed := self._back_up(component, extent, pages, ours)) is not None:
                    sizes[ours, first : first + extent.pages] = needed
                first += extent.pages
        job.landed = planes

    def _restore(
        self, component: int, extent: Extent, pages: NDArray[np.intp], planes: list[int]
    ) -> None:
        page = self._formats[component]
        slices = np.concatenate([self._view(range_)[:, planes] for range_ in extent.ranges], 2)
        if extent.format == PACKED:
            rows = torch.from_numpy(slices).flatten(0, 1)
            slices = unpack(rows, page.slice_bytes, page.kinds).numpy()
        data = np.zeros((len(pages), planes[-1] + 1 - planes[0], page.slice_bytes), np.uint8)
        data[:, np.subtract(planes, planes[0])] = slices.reshape(len(pages), len(planes), -1)
        self._exchange(component, pages, planes[0] * page.slice_bytes, data, restore=True)

    def _back_up(
        self, component: int, extent: Extent, pages: NDArray[np.intp], planes: list[int]
    ) -> NDArray[np.int32] | None:
        """Returns the sizes of packed slices. As the kernels do, it writes no more of them."""
        page, needed = self._formats[component], None
        data = np.zeros((len(pages), planes[-1] + 1 - planes[0], page.slice_bytes), np.uint8)
        self._exchange(component, pages, planes[0] * page.slice_bytes, data, restore=False)
        slices = data[:, np.subtract(planes, planes[0])]
        if extent.format == PACKED:
            packed, sizes = pack(torch.from_numpy(slices).flatten(0, 1), page.kinds)
            packed.masked_fill_(torch.arange(packed.shape[1]) >= sizes[:, None], GARBAGE)
            slices = packed.numpy().reshape(len(pages), len(planes), -1)
            needed = sizes.numpy().reshape(len(pages), -1).T
        for range_, rows in zip(extent.ranges, np.split(slices, [extent.stride], 2), strict=False):
            self._view(range_)[:, planes] = rows
        return needed

    def _exchange(
        self,
        component: int,
        pages: NDArray[np.intp],
        low: int,
        data: NDArray[np.uint8],
        restore: bool,
    ) -> None:
        """Between `data` and the pages' bytes from `low` on."""
        flat = data.reshape(len(pages), -1)
        for raw, start in self._pieces[component]:
            a, b = max(start, low), min(start + raw.shape[1], low + flat.shape[1])
            if a < b and restore:
                raw[pages, a - start : b - start] = flat[:, a - low : b - low]
            elif a < b:
                flat[:, a - low : b - low] = raw[pages, a - start : b - start]

    def _view(self, extent: Extent) -> NDArray[np.uint8]:
        """The extent's bytes as (pages, planes, slice bytes)."""
        offset, pages, stride, *_ = extent
        strides = (stride, self._plane_bytes, 1)
        return np.ndarray((pages, PLANES, stride), np.uint8, self._host.data, offset, strides)


class ManualCopies(ManualEngine):
    """A `ManualEngine` that the test makes first: `PrefixCache(..., engine=copies)`."""

    def __init__(self) -> None:
        super().__init__()
        self._attached = False

    def __call__(self, memory: Memory) -> ManualEngine:
        if self._attached:
            raise InvalidArgumentError("a ManualCopies serves one cache: make another")
        self._attach(memory)
        self._attached = True
        return self
