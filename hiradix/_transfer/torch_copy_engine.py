"""Copies by plain torch indexing: the CPU's copy engine, and the fallback on a GPU."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

import torch

from hiradix._base.plans.copies import PACKED, PLANES, CopyPlan, CopyResult, Extent
from hiradix._transfer.codec import pack, unpack
from hiradix._transfer.copy_engine import Job, Memory, report_sizes, slice_sizes
from hiradix._transfer.device.gpu import on_device, private_stream

_STEP_BYTES = 8 << 20  # Bounds the temporary tensors.


@torch.inference_mode()
def copy_pages(memory: Memory, plan: CopyPlan, pages: Sequence[torch.Tensor]) -> torch.Tensor:
    """Carry out `plan` on the current stream. `pages` are its transfers' resolved handles.

    Returns its `slice_sizes`.
    """
    pools, sizes, first = memory.pools, slice_sizes(plan, memory.pools.device), 0
    for transfer, numbers in zip(plan.transfers, pages, strict=True):
        page, pieces = pools.formats[transfer.component], pools.pieces[transfer.component]
        planes, size, done = page.planes(plan.direction), page.slice_bytes, 0
        ours = slice(planes.start, None, planes.step)
        for extent in _short_extents(transfer.extents):
            index = numbers[done : (done := done + extent.pages)].long()
            hosts = [memory.host.view(range_)[ours] for range_ in extent.ranges]
            whole = torch.zeros((len(index), PLANES * size), dtype=torch.uint8, device=pools.device)
            slices = whole.view(-1, PLANES, size).transpose(0, 1)[ours]
            if plan.direction == "restore":
                staged = torch.cat([_copy(slices.new_empty(h.shape), h) for h in hosts], 2)
                if extent.format == PACKED:
                    staged = unpack(staged.flatten(0, 1), size, page.kinds).view(slices.shape)
                slices.copy_(staged)
                for raw, start in pieces:
                    raw.index_copy_(0, index, whole[:, start : start + raw.shape[1]])
            else:
                for raw, start in pieces:
                    whole[:, start : start + raw.shape[1]] = raw.index_select(0, index)
                if extent.format == PACKED:
                    packed = pack(slices.flatten(0, 1), page.kinds)
                    slices, needed = (rows.unflatten(0, (len(planes), -1)) for rows in packed)
                    _copy(sizes[ours, first : first + extent.pages], needed)
                for host, rows in zip(hosts, slices.tensor_split([extent.stride], 2), strict=False):
                    _copy(host, rows)
            first += extent.pages
    return sizes


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if target.device == source.device:
        return target.copy_(source)
    for to, plane in zip(target, source, strict=True):
        to.copy_(plane.contiguous(), non_blocking=True)  # Only contiguous copies are asynchronous.
    return target


def _short_extents(extents: Sequence[Extent]) -> Iterator[Extent]:
    for extent in extents:
        most = max(1, _STEP_BYTES // (extent.stride * PLANES))
        for first in range(0, extent.pages, most):
            yield extent.piece(first, min(most, extent.pages - first))


class FinishedJob:
    """A copy that ended within `submit`."""

    def __init__(self, result: CopyResult) -> None:
        self._result = result

    def wait(self, plane: int) -> None:
        pass

    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def result(self) -> CopyResult:
        return self._result


class CpuCopyEngine:
    name = "cpu"

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        started = time.perf_counter()
        pages = [self._memory.resolve(t.component, t.handles) for t in plan.transfers]
        sizes = report_sizes(plan, copy_pages(self._memory, plan, pages))
        return FinishedJob(CopyResult(plan.id, None, time.perf_counter() - started, sizes))

    def drain(self) -> None:
        pass


class _StreamJob:
    slices: torch.Tensor

    def __init__(self, device: torch.device, plan: CopyPlan, pages: Sequence[torch.Tensor]) -> None:
        self._plan = plan
        # The pages must stay alive while the side stream reads them.
        self._device, self._pages = device, pages
        self.start = torch.cuda.Event(enable_timing=True)
        self.end = torch.cuda.Event(enable_timing=True)

    def wait(self, plane: int) -> None:
        torch.cuda.current_stream(self._device).wait_event(self.end)

    def done(self) -> bool:
        return bool(self.end.query())

    def synchronize(self) -> None:
        self.end.synchronize()

    def result(self) -> CopyResult:
        seconds = self.start.elapsed_time(self.end) / 1e3
        return CopyResult(self._plan.id, None, seconds, report_sizes(self._plan, self.slices))


class TorchCopyEngine:
    """Copies on one side stream for both directions, without overlap between layers."""

    name = "torch"

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.stream = private_stream(memory.pools.device)
        self._latest: _StreamJob | None = None
        """Keeps the last job alive, as an interrupt may lose it while it runs."""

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
            job.slices = copy_pages(self._memory, plan, pages)
            job.end.record(self.stream)

        try:
            on_device(device, queue, self.stream)
        except RuntimeError:
            self.drain()
            raise
        return job

    def drain(self) -> None:
        self.stream.synchronize()
