"""The contract of a copy engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from hiradix.plans import CopyPlan, Handles
from hiradix.store.pools import Pools
from hiradix.transfer.host import HostMemory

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


MakeEngine = Callable[[Memory], Engine]
