"""Copies by plain torch indexing: the CPU engine, and the fallback on a GPU."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

import torch

from hiradix._gpu import on_device, private_stream
from hiradix._plans import PACKED, PLANES, CopyPlan, Extent
from hiradix._transfer.codec import from_slices, to_slices
from hiradix._transfer.engine import Job, Memory, flagged_offsets, overflow_flags

_STEP_BYTES = 8 << 20  # Bounds the temporary tensors.


@torch.inference_mode()
def copy_pages(memory: Memory, plan: CopyPlan, pages: Sequence[torch.Tensor]) -> torch.Tensor:
    """Carry out `plan` on the current stream. `pages` are its transfers' resolved handles.

    Returns its overflow flags.
    """
    pools, flags, first = memory.pools, overflow_flags(memory, plan), 0
    for transfer, numbers in zip(plan.transfers, pages, strict=True):
        page = pools.formats[transfer.component]
        pieces, planes = pools.pieces[transfer.component], page.planes(plan.direction)
        done = 0
        for extent in _short_extents(transfer.extents):
            index = numbers[done : (done := done + extent.pages)].long()
            host = memory.host.view(extent)
            if plan.direction == "restore":
                staged = torch.empty(host.shape, dtype=torch.uint8, device=pools.device)
                _copy_planes(staged, host, planes)
                whole = from_slices(staged.transpose(0, 1), page, packed=extent.format == PACKED)
                for raw, start in pieces:
                    raw.index_copy_(0, index, whole[:, start : start + raw.shape[1]])
            else:
                shape = (extent.pages, PLANES * page.slice_bytes)
                whole = torch.zeros(shape, dtype=torch.uint8, device=pools.device)
                for raw, start in pieces:
                    whole[:, start : start + raw.shape[1]] = raw.index_select(0, index)
                slices, overflowed = to_slices(whole, page, packed=extent.format == PACKED)
                if overflowed is not None:
                    flags[first : first + extent.pages].copy_(overflowed, non_blocking=True)
                _copy_planes(host, slices.transpose(0, 1), planes)
            first += extent.pages
    return flags


def _copy_planes(target: torch.Tensor, source: torch.Tensor, planes: range) -> None:
    target, source = (side[planes.start :: planes.step] for side in (target, source))
    if target.device == source.device:
        target.copy_(source)
    else:  # Only contiguous copies cross the link asynchronously.
        for to, plane in zip(target, source, strict=True):
            to.copy_(plane.contiguous(), non_blocking=True)


def _short_extents(extents: Sequence[Extent]) -> Iterator[Extent]:
    for extent in extents:
        most = max(1, _STEP_BYTES // (extent.stride * PLANES))
        for first in range(0, extent.pages, most):
            yield extent.piece(first, min(most, extent.pages - first))


class FinishedJob:
    """A copy that ended within `submit`."""

    def __init__(
        self,
        seconds: float = 0.0,
        error: RuntimeError | None = None,
        overflowed: tuple[int, ...] = (),
    ) -> None:
        self._seconds, self._error, self._overflowed = seconds, error, overflowed

    def wait(self, plane: int) -> None:
        pass

    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def seconds(self) -> float:
        if self._error is not None:
            raise self._error
        return self._seconds

    def overflowed(self) -> tuple[int, ...]:
        return self._overflowed


class CpuEngine:
    name = "cpu"

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        started = time.perf_counter()
        pages = [self._memory.resolve(t.component, t.handles) for t in plan.transfers]
        overflowed = flagged_offsets(plan, copy_pages(self._memory, plan, pages).numpy())
        return FinishedJob(time.perf_counter() - started, overflowed=overflowed)

    def drain(self) -> None:
        pass


class _StreamJob:
    flags: torch.Tensor

    def __init__(self, device: torch.device, plan: CopyPlan, pages: Sequence[torch.Tensor]) -> None:
        self._plan = plan
        self._device, self._pages = device, pages  # Kept, as another stream reads them.
        self.start = torch.cuda.Event(enable_timing=True)
        self.end = torch.cuda.Event(enable_timing=True)

    def wait(self, plane: int) -> None:
        torch.cuda.current_stream(self._device).wait_event(self.end)

    def done(self) -> bool:
        return bool(self.end.query())

    def synchronize(self) -> None:
        self.end.synchronize()

    def seconds(self) -> float:
        return float(self.start.elapsed_time(self.end)) / 1e3

    def overflowed(self) -> tuple[int, ...]:
        return flagged_offsets(self._plan, self.flags.numpy())


class TorchEngine:
    """One side stream for both directions, and no overlap between layers."""

    name = "torch"

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.stream = private_stream(memory.pools.device)
        self._latest: _StreamJob | None = None
        """An interrupt may lose a job while it runs."""

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        device = self._memory.pools.device
        pages = [self._memory.resolve(t.component, t.handles) for t in plan.transfers]
        job = self._latest = _StreamJob(device, plan, pages)
        for stream in streams:
            self.stream.wait_stream(stream)

        def queue() -> None:
            job.start.record(self.stream)
            job.flags = copy_pages(self._memory, plan, pages)
            job.end.record(self.stream)

        try:
            on_device(device, queue, self.stream)
        except RuntimeError:
            self.drain()
            raise
        return job

    def drain(self) -> None:
        self.stream.synchronize()
