"""The contract of a copy engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._plans import PACKED, CopyPlan, Handles
from hiradix._store.pools import Pools
from hiradix._transfer.host import HostMemory

Resolve = Callable[[int, Handles], torch.Tensor]
"""From a component and handles to a new device tensor of page numbers."""


@dataclass(frozen=True)
class Memory:
    """The two ends of every copy."""

    pools: Pools
    host: HostMemory
    resolve: Resolve


class Job(Protocol):
    """A submitted copy. A failed one raises `RuntimeError` from `seconds`."""

    def wait(self, plane: int) -> None:
        """Order the current stream after the copy's planes up to `plane`."""

    def done(self) -> bool:
        """Whether it has stopped touching both ends. Never blocks."""

    def synchronize(self) -> None: ...

    def seconds(self) -> float:
        """How long a finished copy took."""

    def overflowed(self) -> tuple[int, ...]:
        """The host offsets of a finished backup's pages that did not pack."""


class Engine(Protocol):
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


MakeEngine = Callable[[Memory], Engine]


def flagged_offsets(plan: CopyPlan, flags: NDArray[np.bool_]) -> tuple[int, ...]:
    """`flags` has an item for each page of the plan, in order."""
    if not flags.any():
        return ()
    extents = [extent for transfer in plan.transfers for extent in transfer.extents]
    offsets = np.concatenate([first + np.arange(n) * stride for first, n, stride, _ in extents])
    return tuple(offsets[flags].tolist())


def overflow_flags(memory: Memory, plan: CopyPlan) -> torch.Tensor:
    """A cleared flag for each page, which a GPU can set. Empty unless the plan packs any."""
    packs = plan.direction == "backup" and any(
        extent.format == PACKED for t in plan.transfers for extent in t.extents
    )
    pages = sum(len(t.handles) for t in plan.transfers) if packs else 0
    pinned = packs and memory.pools.device.type == "cuda"
    return torch.zeros(pages, dtype=torch.bool, device="cpu", pin_memory=pinned)
