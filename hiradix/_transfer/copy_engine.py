"""The contract of a copy engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from hiradix._base.plans.copies import PACKED, PLANES, CopyPlan, CopyResult, Handles
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.host.memory import HostMemory

Resolve = Callable[[int, Handles], torch.Tensor]
"""Maps a component's handles to a new device tensor of page numbers."""


@dataclass(frozen=True)
class Memory:
    """The two ends of every copy."""

    pools: Pools
    host: HostMemory
    resolve: Resolve


class Job(Protocol):
    """A submitted copy. If a call raises `RuntimeError`, the copy may still be running."""

    def wait(self, plane: int) -> None:
        """Order the current stream after the copy's planes up to `plane`."""

    def done(self) -> bool:
        """Whether the copy has stopped touching both ends. This never blocks."""

    def synchronize(self) -> None: ...

    def result(self) -> CopyResult:
        """How a copy that is `done` has ended."""


class CopyEngine(Protocol):
    name: str

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        """Start a copy that follows `after`, earlier copies of its direction, and the work
        that is queued on `streams`.

        Handles are resolved before this returns. If it raises `RuntimeError`, nothing of the
        copy is still running.
        """

    def drain(self) -> None:
        """Wait until no copy touches either end, not even one whose `submit` was cut short."""


MakeCopyEngine = Callable[[Memory], CopyEngine]


def slice_sizes(plan: CopyPlan, device: torch.device) -> torch.Tensor:
    """Zeros for the packed size of each plane and page. It is empty unless the plan packs."""
    packs = plan.direction == "backup" and any(
        extent.format == PACKED for t in plan.transfers for extent in t.extents
    )
    shape = PLANES, sum(len(t.handles) for t in plan.transfers) if packs else 0
    pinned = packs and device.type == "cuda"
    return torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=pinned)


def report_sizes(plan: CopyPlan, slices: torch.Tensor) -> bytes:
    """Make a finished copy's `CopyResult.sizes` from its `slice_sizes`."""
    if not slices.shape[1]:
        return b""
    sizes, extents = slices.numpy().max(0), [e for t in plan.transfers for e in t.extents]
    strides = np.repeat([e.stride for e in extents], [e.pages for e in extents])
    return bytes(sizes.tobytes()) if plan.survey or (sizes > strides).any() else b""
