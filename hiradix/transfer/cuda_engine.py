"""Copies by the extension: staged DMA for long runs, and a kernel for fragments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hiradix.native import current_stream, extension
from hiradix.plans import ALIGN, PLANES, CopyPlan
from hiradix.transfer.engine import Job, Memory, flagged_offsets, overflow_flags


@dataclass(frozen=True)
class Tuning:
    stage_bytes: int = 48 << 20
    stages: int = 4
    """The ring in each direction. It lets DMA run on while a kernel waits behind a GEMM."""
    dma_bytes: int = 128 << 10
    """Runs shorter than this, in one plane, cost DMA too much host time."""
    wave_bytes: int = 32 << 20
    """Planes go together until a wave has this much."""


class _Job:
    def __init__(
        self,
        native: Any,
        device: torch.device,
        plan: CopyPlan,
        flags: torch.Tensor,
        tensors: list[torch.Tensor],
    ) -> None:
        self.native, self._device, self._plan, self._flags = native, device, plan, flags
        self._tensors = tensors  # Kept, as the copy streams read them.

    def wait(self, plane: int) -> None:
        self.native.wait(plane, current_stream(self._device))

    def done(self) -> bool:
        return bool(self.native.done())

    def synchronize(self) -> None:
        self.native.synchronize()

    def seconds(self) -> float:
        return float(self.native.seconds())

    def overflowed(self) -> tuple[int, ...]:
        return flagged_offsets(self._plan, self._flags.numpy())


class CudaEngine:
    name = "cuda"

    def __init__(self, memory: Memory, tuning: Tuning | None = None) -> None:
        self._memory, self._tuning = memory, tuning or Tuning()
        self._device = device = memory.pools.device
        self._native = extension(device)
        self._formats = [
            (table.data_ptr(), len(table), page.slice_bytes, page.value_bytes)
            for table, page in zip(memory.pools.tables, memory.pools.formats, strict=True)
        ]
        host, stages = memory.host, self._tuning.stages
        self._stage_bytes = min(self._tuning.stage_bytes, host.shape.total_bytes) // ALIGN * ALIGN
        self._rings = torch.empty((2, stages, self._stage_bytes), dtype=torch.uint8, device=device)
        # torch may have given the ring memory that queued work still uses.
        torch.cuda.current_stream(device).synchronize()
        self.streams: dict[str, list[torch.cuda.Stream]] = {}
        self._movers = {}
        for direction, ring in zip(("backup", "restore"), self._rings, strict=True):
            # High priority: a short kernel that waits behind compute leaves the link idle.
            dma, kernels, detour = (torch.cuda.Stream(device, priority=-1) for _ in range(3))
            self.streams[direction] = [dma, kernels]
            self._movers[direction] = self._native.Mover(
                device=device.index,
                restore=direction == "restore",
                streams=[stream.cuda_stream for stream in (dma, kernels, detour)],
                ring=ring.data_ptr(),
                stage_bytes=self._stage_bytes,
                stages=stages,
                dma_bytes=self._tuning.dma_bytes,
                host=host.bytes.data_ptr(),
                plane_bytes=host.shape.plane_bytes,
            )

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        formats = self._memory.pools.formats
        plane = sum(len(t.handles) * formats[t.component].slice_bytes for t in plan.transfers)
        planes = 1
        while planes < PLANES and planes * plane < self._tuning.wave_bytes:
            planes *= 2
        flags = overflow_flags(self._memory, plan)
        tensors: list[torch.Tensor] = []

        def resolve() -> list[int]:
            tensors.extend(
                self._memory.resolve(t.component, t.handles).int() for t in plan.transfers
            )
            size = self._native.run_bytes * sum(len(t.extents) for t in plan.transfers)
            tensors.append(torch.empty(size, dtype=torch.uint8, device=self._device))
            return [tensor.data_ptr() for tensor in tensors]

        native = self._movers[plan.direction].submit(
            [(*self._formats[t.component], t.extents) for t in plan.transfers],
            flags.data_ptr() if len(flags) else 0,
            planes,
            [stream.cuda_stream for stream in streams],
            after.native if isinstance(after, _Job) else None,
            resolve,
        )
        return _Job(native, self._device, plan, flags, tensors)
