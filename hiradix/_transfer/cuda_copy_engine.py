"""Copies by the extension: DMA through staging buffers, or for fragments a kernel alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch

from hiradix._base.errors import InvariantError
from hiradix._base.plans.codes import KINDS, longest_packed
from hiradix._base.plans.copies import ALIGN, PLANES, CopyPlan, CopyResult, Direction, Transfer
from hiradix._base.plans.host_pages import PageFormat
from hiradix._transfer.copy_engine import Job, Memory, report_sizes, slice_sizes
from hiradix._transfer.device.gpu import current_stream, private_stream
from hiradix._transfer.device.native import extension

_SCRATCH_BYTES = 32 << 20  # For the tables of the copies in flight, and a digest of the weights.
_PINNED_BYTES_PER_GPU_BYTE = 512  # The GPU maps each pinned page of 4 KiB with 8 bytes of its own.


@dataclass(frozen=True)
class Tuning:
    """The sizes by which the CUDA copy engine cuts up a copy."""

    staging_bytes: int = 136 << 20
    staging_buffers: int = 2
    """Restores pass through a ring of so many staging buffers on the GPU, each of `staging_bytes`.
    The DMA that fills one must outlast the GEMM that a kernel waits behind."""
    dma_bytes: int = 128 << 10
    """Runs shorter than this, in one plane, cost DMA too much host time."""
    wave_bytes: int = 32 << 20
    """A copy moves in waves of planes. The first has about this many bytes, and the others double
    until they fill a staging buffer."""


def gpu_bytes(tuning: Tuning, host_bytes: int) -> int:
    """The most GPU memory that a host tier of this size takes, for a server to leave free."""
    rings = tuning.staging_buffers * sum(_staging_bytes(tuning.staging_bytes).values())
    return rings + _SCRATCH_BYTES + host_bytes // _PINNED_BYTES_PER_GPU_BYTE


def _staging_bytes(restore: int) -> dict[Direction, int]:
    """A staging buffer's size in each direction. Backups get half, as nothing waits for most."""
    return {"backup": restore // 2, "restore": restore}


@dataclass(eq=False)
class _NativeJob:
    """The extension's job, with the `tensors` that must stay alive while its streams read them."""

    native: Any
    device: torch.device
    plan: CopyPlan
    sizes: torch.Tensor
    tensors: list[torch.Tensor]

    def wait(self, plane: int) -> None:
        self.native.wait(plane, current_stream(self.device))

    def done(self) -> bool:
        return bool(self.native.done())

    def synchronize(self) -> None:
        self.native.synchronize()

    def result(self) -> CopyResult:
        try:
            seconds = self.native.seconds()
        except RuntimeError as error:  # A later wave could not be queued.
            return CopyResult(self.plan.id, str(error))
        return CopyResult(self.plan.id, None, seconds, report_sizes(self.plan, self.sizes))


def _native_format(page: PageFormat, direction: Direction) -> tuple[int, ...]:
    kinds = sum(1 << KINDS.index(kind) for kind in page.kinds)
    planes = sum(1 << plane for plane in page.planes(direction))
    return page.slice_bytes, longest_packed(page.slice_bytes), kinds, planes


class CudaCopyEngine:
    name = "cuda"

    def __init__(self, memory: Memory, tuning: Tuning | None = None) -> None:
        self._memory, self._tuning = memory, tuning or Tuning()
        self._device = device = memory.pools.device
        self._native = extension(device)
        self._formats = {
            direction: [
                (table.data_ptr(), len(table), *_native_format(page, direction))
                for table, page in zip(memory.pools.piece_tables, memory.pools.formats, strict=True)
            ]
            for direction in get_args(Direction)
        }
        host, count = memory.host, self._tuning.staging_buffers
        size = min(self._tuning.staging_bytes, host.shape.total_bytes)
        self._rings = {
            direction: torch.empty((count, n // ALIGN * ALIGN), dtype=torch.uint8, device=device)
            for direction, n in _staging_bytes(size).items()
        }
        # torch may have given the ring memory that queued work still uses.
        torch.cuda.current_stream(device).synchronize()
        self.streams: dict[str, list[torch.cuda.Stream]] = {}
        self._movers = {}
        self._latest: object = None
        """Keeps the last copy's tensors alive, as an interrupt may lose its job while it runs."""
        for direction, ring in self._rings.items():
            dma, kernels = (private_stream(device) for _ in range(2))
            self.streams[direction] = [dma, kernels]
            self._movers[direction] = self._native.Mover(
                device=device.index,
                restore=direction == "restore",
                dma=dma.cuda_stream,
                kernels=kernels.cuda_stream,
                ring=ring.data_ptr(),
                staging_bytes=ring.shape[1],
                staging_buffers=count,
                dma_bytes=self._tuning.dma_bytes,
                host=host.bytes.data_ptr(),
                chunks=host.shape.chunks,
                plane_bytes=host.shape.plane_bytes,
            )

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        sizes = slice_sizes(plan, self._device)
        tensors: list[torch.Tensor] = []
        self._latest = (sizes, tensors)

        def resolve() -> list[int]:
            tensors.extend(
                self._memory.resolve(t.component, t.handles).int() for t in plan.transfers
            )
            size = self._native.extent_bytes * sum(len(t.extents) for t in plan.transfers)
            tensors.append(torch.empty(size, dtype=torch.uint8, device=self._device))
            return [tensor.data_ptr() for tensor in tensors]

        try:
            native = self._movers[plan.direction].submit(
                [self._native_transfer(plan.direction, transfer) for transfer in plan.transfers],
                sizes.data_ptr(),
                sizes.shape[1],
                self._waves(plan),
                [stream.cuda_stream for stream in streams],
                after.native if isinstance(after, _NativeJob) else None,
                resolve,
            )
        except ValueError as error:
            raise InvariantError(f"the {plan.direction} {plan.id} is refused: {error}") from None
        return _NativeJob(native, self._device, plan, sizes, tensors)

    def finish_queueing(self) -> None:
        for mover in self._movers.values():
            mover.finish_queueing()

    def drain(self) -> None:
        for mover in self._movers.values():
            mover.drain()

    def _native_transfer(self, direction: Direction, transfer: Transfer) -> tuple[object, ...]:
        """Raises `ValueError` for a page that the pools lack. The extension checks the host's."""
        (component, handles, extents), pages = transfer, self._memory.pools.pages
        if not 0 <= component < len(pages):
            raise ValueError(f"the pools have no component {component}")
        if handles.astype(np.uint32).max(initial=0) > pages[component]:  # Negative ones wrap.
            raise ValueError(f"component {component} has only the pages 1 to {pages[component]}")
        return *self._formats[direction][component], len(handles), extents

    def _waves(self, plan: CopyPlan) -> list[int]:
        """How many planes each wave has: few at first, so that the first layer comes early, and
        then many, so that there are few launches."""
        pages = [(len(t.handles), self._memory.pools.formats[t.component]) for t in plan.transfers]
        size = sum(n * page.slice_bytes * len(page.planes(plan.direction)) for n, page in pages)
        plane = size // PLANES or 1
        least = -(-self._tuning.wave_bytes // plane)
        most = self._rings[plan.direction].shape[1] // plane
        waves: list[int] = []
        while (done := sum(waves)) < PLANES:
            waves.append(min(max(least, min(done, most)), PLANES - done))
        return waves
