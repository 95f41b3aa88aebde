"""A copy engine that moves bytes as late as its contract allows, or when a test says so."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._base.errors import InvalidArgumentError, UnsupportedError
from hiradix._base.plans.copies import PACKED, PLANES, CopyPlan, CopyResult, Direction, Extent
from hiradix._transfer.codec import pack, unpack
from hiradix._transfer.copy_engine import Job, Memory, report_sizes, slice_sizes

_Pages: TypeAlias = NDArray[np.intp]
_Sizes: TypeAlias = NDArray[np.int32]

GARBAGE = 0xEE
"""What a failed copy leaves in the pages that it did not reach."""


class ManualJob:
    """A held copy. `landed` counts the planes that it has moved."""

    def __init__(
        self, copies: ManualCopyEngine, plan: CopyPlan, pages: list[_Pages], after: ManualJob | None
    ) -> None:
        self.plan, self.pages, self.after = plan, pages, after
        self.landed, self.failed = 0, False
        self.slices = slice_sizes(plan, torch.device("cpu"))
        self._copies = copies

    def wait(self, plane: int) -> None:
        self._copies.land(self, plane + 1)

    def done(self) -> bool:
        return self not in self._copies.lanes[self.plan.direction]

    def synchronize(self) -> None:
        while not self.done():
            self._copies.complete_next(self.plan.direction)

    def result(self) -> CopyResult:
        if self.failed:
            return CopyResult(self.plan.id, "the test failed this copy")
        return CopyResult(self.plan.id, sizes=report_sizes(self.plan, self.slices))


class ManualCopyEngine:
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
        return [job.plan for job in self._held(None)]

    def complete(self, direction: Direction | None = None) -> None:
        """End all copies, or those of one direction and the backups that they follow."""
        while self._held(direction):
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

    def _held(self, direction: Direction | None) -> list[ManualJob]:
        if direction is not None and direction not in self.lanes:
            raise InvalidArgumentError(f"a direction is 'backup' or 'restore', got {direction!r}")
        if direction:
            return list(self.lanes[direction])
        return sorted(chain(*self.lanes.values()), key=lambda job: job.plan.id)

    def _oldest(self, direction: Direction | None) -> ManualJob:
        if not (jobs := self._held(direction)):
            raise InvalidArgumentError(f"no {direction or 'copy'} is pending")
        return jobs[0]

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
                self.land(other.after, upto)  # It follows plane by plane, as on a GPU.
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
                elif ours:
                    self._back_up(component, extent, pages, ours, sizes[:, first:][:, : len(pages)])
                first += extent.pages
        job.landed = planes

    def _restore(self, component: int, extent: Extent, pages: _Pages, planes: list[int]) -> None:
        page, whole = self._formats[component], self._gather(component, pages)
        slices = np.concatenate([self._view(range_)[:, planes] for range_ in extent.ranges], 2)
        if extent.format == PACKED:
            rows = torch.from_numpy(slices).flatten(0, 1)
            slices = unpack(rows, page.slice_bytes, page.kinds).numpy()
        whole[:, planes] = slices.reshape(len(pages), len(planes), -1)
        for raw, start in self._pieces[component]:
            raw[pages] = whole.reshape(len(pages), -1)[:, start : start + raw.shape[1]]

    def _back_up(
        self, component: int, extent: Extent, pages: _Pages, planes: list[int], sizes: _Sizes
    ) -> None:
        """Note the `sizes` of packed slices. As the kernels do, write no more of a slice."""
        slices = self._gather(component, pages)[:, planes]
        if extent.format == PACKED:
            rows = torch.from_numpy(slices).flatten(0, 1)
            packed, needed = pack(rows, self._formats[component].kinds)
            packed.masked_fill_(torch.arange(packed.shape[1]) >= needed[:, None], GARBAGE)
            slices = packed.numpy().reshape(len(pages), len(planes), -1)
            sizes[planes] = needed.numpy().reshape(len(pages), -1).T
        for range_, part in zip(extent.ranges, np.split(slices, [extent.stride], 2), strict=False):
            self._view(range_)[:, planes] = part

    def _gather(self, component: int, pages: _Pages) -> NDArray[np.uint8]:
        """Return a copy of device pages as (pages, planes, slice bytes)."""
        whole = np.zeros((len(pages), PLANES * self._formats[component].slice_bytes), np.uint8)
        for raw, start in self._pieces[component]:
            whole[:, start : start + raw.shape[1]] = raw[pages]
        return whole.reshape(len(pages), PLANES, -1)

    def _view(self, extent: Extent) -> NDArray[np.uint8]:
        """Return the extent's bytes as (pages, planes, slice bytes)."""
        offset, pages, stride, *_ = extent
        strides = (stride, self._plane_bytes, 1)
        return np.ndarray((pages, PLANES, stride), np.uint8, self._host.data, offset, strides)


class ManualCopies(ManualCopyEngine):
    """A `ManualCopyEngine` that the test makes first: `PrefixCache(..., engine=copies)`."""

    def __init__(self) -> None:
        super().__init__()
        self._attached = False

    def __call__(self, memory: Memory) -> ManualCopyEngine:
        if self._attached:
            raise InvalidArgumentError("a ManualCopies serves one cache: make another")
        self._attach(memory)
        self._attached = True
        return self
