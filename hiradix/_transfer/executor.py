"""Owns the bytes: takes copy plans, orders streams after them, and returns their results."""

from __future__ import annotations

import contextlib
import warnings
import weakref

import torch

from hiradix._native import current_stream, extension_problem, upload
from hiradix._plans import PLANES, ArenaShape, CopyPlan, CopyResult, Direction, last_planes
from hiradix._store.pools import Pools
from hiradix._transfer.cuda_engine import CudaEngine
from hiradix._transfer.engine import Engine, Job, MakeEngine, Memory, Resolve
from hiradix._transfer.host import HostMemory, load_cupy
from hiradix._transfer.torch_engine import CpuEngine, FinishedJob, TorchEngine

_warned: set[str] = set()


def gpu_problems(device: torch.device, *, host_tier: bool = True) -> list[str]:
    """What keeps this GPU off the fast path, each with its remedy."""
    problems = [extension_problem(device), load_cupy()[1] if host_tier else None]
    return [problem for problem in problems if problem]


class Executor:
    def __init__(
        self,
        pools: Pools,
        shape: ArenaShape,
        resolve: Resolve | None = None,
        engine: MakeEngine | None = None,
    ) -> None:
        self.device = device = pools.device
        self._planes = last_planes(pools.layout)
        self._jobs: dict[Direction, dict[int, Job]] = {"backup": {}, "restore": {}}
        self._streams: dict[int, torch.cuda.Stream] = {}
        host = HostMemory(shape)
        self.memory = Memory(pools, host, resolve or (lambda _, pages: upload(pages, device)))
        # Unmapping memory under a running copy would corrupt whatever takes its place.
        self._engines: list[Engine] = []
        self.close = weakref.finalize(self, _shut_down, self._jobs, self._engines, host)
        default: MakeEngine = CpuEngine
        if device.type == "cuda":
            problems = gpu_problems(device, host_tier=shape.chunks > 0)
            _warn_once(problems)
            if shape.chunks and (cupy := load_cupy()[0]):
                host.pin(cupy, device)
            default = CudaEngine if shape.chunks and not problems else TorchEngine
        self._engines.append((engine or default)(self.memory))

    @property
    def engine(self) -> Engine:
        return self._engines[0]

    def follow(self, stream: torch.cuda.Stream | None = None) -> None:
        """From now on, every copy waits for the work that is queued on this stream."""
        if stream is not None:
            self._streams[stream.cuda_stream] = stream
        elif self.device.type == "cuda" and current_stream(self.device) not in self._streams:
            self.follow(torch.cuda.current_stream(self.device))

    def submit(self, plan: CopyPlan) -> None:
        self.follow()
        try:
            job = self.engine.submit(
                plan, self._job_up_to("backup", plan.after), [*self._streams.values()]
            )
        except RuntimeError as error:
            job = FinishedJob(error=error)
        self._jobs[plan.direction][plan.id] = job

    def wait(self, restore: int, fence: int, layer: int | None = None) -> None:
        """Order the current stream after two copies, as far as `layer` needs. 0 is no copy."""
        plane = PLANES - 1 if layer is None else self._planes[layer]
        for job in (self._job_up_to("restore", restore), self._job_up_to("backup", fence)):
            if job is not None:
                job.wait(plane)

    def finished(self, direction: Direction, *, wait: bool = False) -> list[CopyResult]:
        """The results that have come in, in order. Each is returned once."""
        jobs, results = self._jobs[direction], []
        for id_, job in jobs.items():
            try:
                if wait:
                    job.synchronize()
                if not job.done():
                    break
                results.append(CopyResult(id_, None, job.seconds(), job.overflowed()))
            except RuntimeError as error:
                results.append(CopyResult(id_, str(error)))
        for result in results:
            del jobs[result.id]
        return results

    def drain(self) -> None:
        """Wait for every copy, and forget its result. If this is interrupted, call it again."""
        self.engine.drain()
        for jobs in self._jobs.values():
            jobs.clear()

    def _job_up_to(self, direction: Direction, id_: int) -> Job | None:
        """The job whose end implies that of all up to `id_`. One that never ran implies none."""
        for other, job in reversed(self._jobs[direction].items()):
            if other <= id_ and not isinstance(job, FinishedJob):
                return job
        return None


def _warn_once(problems: list[str]) -> None:
    message = "hiradix uses its slow torch path on this GPU, because " + "; and ".join(problems)
    if problems and message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _shut_down(
    jobs: dict[Direction, dict[int, Job]], engines: list[Engine], host: HostMemory
) -> None:
    for lane in jobs.values():
        for job in lane.values():
            with contextlib.suppress(RuntimeError):
                job.synchronize()
    engines.clear()
    host.unpin()
