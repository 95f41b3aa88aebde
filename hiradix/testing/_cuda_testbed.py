"""The testbed on a GPU: the real extension, on streams that are made to run late."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._base.errors import UnsupportedError
from hiradix._base.layout import Buffer
from hiradix._base.plans.copies import CopyPlan, Direction
from hiradix._transfer.copy_engine import CopyEngine, Job, Memory
from hiradix._transfer.cuda_copy_engine import CudaCopyEngine
from hiradix._transfer.device.native import upload
from hiradix._transfer.device.pools import resolve_device
from hiradix._transfer.executor import gpu_problems
from hiradix.testing._oracle import BrokenPromise
from hiradix.testing._setups import Setup
from hiradix.testing._store import Shelf
from hiradix.testing._testbed import Testbed

_LATE_COPIES = 0.25
_DELAY_CYCLES = (1_000_000, 4_000_000)  # About 0.5 to 2 ms, which outlasts a few rules.
_MAX_UNJUDGED_BYTES = 64 << 20


class _SampledJob:
    """A copy that is done only between rules, so that the machine knows what a call has seen."""

    def __init__(self, real: Job) -> None:
        self.real, self.ended = real, False
        self.wait, self.result = real.wait, real.result

    def done(self) -> bool:
        return self.ended

    def synchronize(self) -> None:
        self.real.synchronize()
        self.ended = True


class CudaTestbed(Testbed):
    """A testbed that clones each read and judges it much later, as waiting would hide races."""

    on_cpu = False

    def __init__(self, setup: Setup, rank: int, failed: set[int], shelf: Shelf) -> None:
        if problems := "; ".join(gpu_problems(resolve_device(setup.device))):
            raise UnsupportedError(f"the stress machine needs the fast path: {problems}")
        self._random = Random(rank)
        self._running: list[_SampledJob] = []
        self._unjudged: list[tuple[Callable[..., None], list[torch.Tensor]]] = []
        self._unjudged_bytes = 0
        super().__init__(setup, rank, failed, shelf)

    def attach(self, memory: Memory) -> CopyEngine:
        self._memory = memory
        if memory.host.shape.chunks:  # Without a host tier nothing is ever submitted.
            self._copy_engine = CudaCopyEngine(memory, self.setup.tuning)
        return self

    def drain(self) -> None:
        if self._memory.host.shape.chunks:
            self._copy_engine.drain()

    def let_run(self, direction: Direction, copies: int, planes: int) -> None:
        """Real copies run by themselves. They get ahead when the compute stream is late."""
        if planes % 2:
            self._delay(torch.cuda.current_stream(self._memory.pools.device))

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return upload(array, self._memory.pools.device)

    def store(self, buffer: Buffer, at: tuple[NDArray[Any], ...], rows: NDArray[Any]) -> None:
        if len(rows):
            pool = self.as_bytes(self.pool(buffer))
            pool.index_put_(tuple(map(self.upload, at)), self.upload(rows))

    def observe(self, judge: Callable[..., None], *tensors: torch.Tensor) -> None:
        clones = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self._unjudged.append((judge, clones))
        self._unjudged_bytes += sum(clone.nbytes for clone in clones)

    def settle(self) -> None:
        unjudged, self._unjudged, self._unjudged_bytes = self._unjudged, [], 0
        by_type: dict[torch.dtype, list[torch.Tensor]] = {}
        for _, clones in unjudged:
            for clone in clones:
                by_type.setdefault(clone.dtype, []).append(clone)
        arrays = {dtype: _download(clones) for dtype, clones in by_type.items()}
        for judge, clones in unjudged:
            judge(*[next(arrays[clone.dtype]) for clone in clones])

    def between_rules(self) -> None:
        for job in self._running:
            job.ended = job.ended or job.real.done()
        self._running = [job for job in self._running if not job.ended]
        super().between_rules()
        if self._unjudged_bytes > _MAX_UNJUDGED_BYTES:
            self.settle()

    def _start(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        if self._random.random() < _LATE_COPIES:
            self._delay(self._random.choice(self._copy_engine.streams[plan.direction]))
        real_after = after.real if isinstance(after, _SampledJob) else after
        try:
            self._running.append(_SampledJob(self._copy_engine.submit(plan, real_after, streams)))
        except RuntimeError as error:  # The cache would only log it.
            raise BrokenPromise("failure", f"a {plan.direction} did not start: {error}") from error
        return self._running[-1]

    def _delay(self, stream: torch.cuda.Stream) -> None:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(self._random.randint(*_DELAY_CYCLES))  # noqa: SLF001


def _download(tensors: Sequence[torch.Tensor]) -> Iterator[NDArray[np.generic]]:
    """Yield the tensors as arrays, after one copy of them all to the host."""
    flat, start = torch.cat([tensor.view(-1) for tensor in tensors]).cpu().numpy(), 0
    for tensor in tensors:
        yield flat[start : (start := start + tensor.numel())].reshape(tuple(tensor.shape))
