"""The executor takes copy plans, orders streams after them, and returns their results."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
import weakref
from collections import defaultdict

import torch

from hiradix._base.errors import ClosedError
from hiradix._base.plans.copies import PLANES, ArenaShape, CopyPlan, CopyResult, Direction
from hiradix._base.plans.host_pages import last_planes
from hiradix._transfer.copy_engine import CopyEngine, Job, MakeCopyEngine, Memory, Resolve
from hiradix._transfer.cuda_copy_engine import CudaCopyEngine
from hiradix._transfer.device.gpu import is_inherited, leave_to_parent, on_device
from hiradix._transfer.device.native import extension_problem, upload
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.host.memory import HostMemory, load_cupy
from hiradix._transfer.torch_copy_engine import CpuCopyEngine, FinishedJob, TorchCopyEngine

_FORKED = "the cache's GPU belongs to the process that this one was forked from"

_unreleased: set[_Resources] = set()
"""Keeps resources whose finalizer was interrupted, as a leak is better than an early unmapping."""


def gpu_problems(device: torch.device, *, host_tier: bool = True) -> list[str]:
    """What keeps this GPU off the fast path, each with its remedy."""
    problems = [extension_problem(device), load_cupy()[1] if host_tier else None]
    return [problem for problem in problems if problem]


class _Resources:
    """All that a running copy needs. Any method can be repeated after an interrupt."""

    def __init__(self, memory: Memory) -> None:
        self.memory: Memory | None = memory
        self.copy_engine: CopyEngine | None = None
        self.jobs: dict[Direction, dict[int, Job]] = defaultdict(dict)
        self.parents_jobs: list[dict[int, Job]] = []
        """The jobs that a forked child has given up. Freeing them would call CUDA."""
        self._device = memory.pools.device
        if self._device.type == "cuda":
            leave_to_parent(self)

    def synchronize(self) -> None:
        if self.copy_engine is not None and not is_inherited(self):
            on_device(self._device, self.copy_engine.drain)

    def release(self) -> None:
        if is_inherited(self):
            return
        # Unmapping memory under a running copy would corrupt whatever takes its place.
        with contextlib.suppress(RuntimeError):  # The GPU has stopped, and so have its copies.
            self.synchronize()
        self.jobs.clear()
        self.copy_engine = None
        if self.memory is not None:
            self.memory.host.unpin()
        self.memory = None
        _unreleased.discard(self)


class Executor:
    """Runs copy plans. After an exception from any method, call `drain` or `close` first."""

    def __init__(
        self,
        pools: Pools,
        arena: ArenaShape | HostMemory,
        resolve: Resolve | None = None,
        copy_engine: MakeCopyEngine | None = None,
    ) -> None:
        self.device = device = pools.device
        self._planes, self.users = last_planes(pools.layout), pools.users
        host = arena if isinstance(arena, HostMemory) else HostMemory(arena)
        shape = host.shape
        memory = Memory(pools, host, resolve or (lambda _, pages: upload(pages, device)))
        self._resources = _Resources(memory)
        self._jobs = self._resources.jobs
        weakref.finalize(self, self._resources.release)
        _unreleased.add(self._resources)
        default: MakeCopyEngine = CpuCopyEngine
        if device.type == "cuda":
            problems = gpu_problems(device, host_tier=shape.chunks > 0)
            if problems:
                _warn_once("; and ".join(problems))
            if shape.chunks and (cupy := load_cupy()[0]):
                host.pin(cupy, device)
            default = CudaCopyEngine if shape.chunks and not problems else TorchCopyEngine
        self._resources.copy_engine = on_device(device, lambda: (copy_engine or default)(memory))

    @property
    def copy_engine(self) -> CopyEngine:
        if self._resources.copy_engine is None:
            raise ClosedError("the cache is closed")
        return self._resources.copy_engine

    @property
    def memory(self) -> Memory:
        if self._resources.memory is None:
            raise ClosedError("the cache is closed")
        return self._resources.memory

    def submit(self, plan: CopyPlan) -> None:
        copy_engine, after = self.copy_engine, self._job_up_to("backup", plan.after)
        started: list[Job] = []

        def start() -> None:
            started.append(copy_engine.submit(plan, after, self.users.stand_ins()))

        try:
            if is_inherited(self._resources):
                raise RuntimeError(_FORKED)
            self.users.outside_capture(start)
        except RuntimeError as error:
            if started:  # The copy is running, so it must not be reported as failed.
                raise
            started.append(FinishedJob(CopyResult(plan.id, str(error))))
        self._jobs[plan.direction][plan.id] = started[0]

    def wait(self, restore: int, fence: int, layer: int | None = None) -> None:
        """Order the current stream after two copies, as far as `layer` needs. 0 is no copy."""
        plane = PLANES - 1 if layer is None else self._planes[layer]
        for job in (self._job_up_to("restore", restore), self._job_up_to("backup", fence)):
            if job is not None:
                job.wait(plane)

    def finished(
        self, direction: Direction, *, wait: bool = False, up_to: float = math.inf
    ) -> list[CopyResult]:
        """The results that have come in, in order, `up_to` an id. Each is returned once."""
        if not (jobs := self._jobs[direction]):
            return []
        if is_inherited(self._resources):
            self._resources.parents_jobs.append(jobs)
            del self._jobs[direction]
            return [CopyResult(id_, _FORKED) for id_ in jobs]
        return on_device(self.device, lambda: self._take_finished(jobs, wait, up_to))

    def finish_queueing(self) -> None:
        """Wait until the GPU has been given every copy, so that synchronising it ends them."""
        if isinstance(self.copy_engine, CudaCopyEngine) and not is_inherited(self._resources):
            self.copy_engine.finish_queueing()

    def synchronize(self) -> None:
        """Wait for every copy. `finished` still returns their results."""
        self._resources.synchronize()

    def synchronize_backup(self, id_: int) -> None:
        """Wait for the backups up to this one."""
        if (job := self._job_up_to("backup", id_)) and not is_inherited(self._resources):
            on_device(self.device, job.synchronize)

    def drain(self) -> None:
        """Wait for every copy, and forget its result. If this is interrupted, call it again."""
        if not is_inherited(self._resources):
            self.synchronize()
            self._jobs.clear()

    def close(self) -> None:
        """Drain, unpin, and let go of both tiers' memory. If interrupted, call it again."""
        self._resources.release()

    def _take_finished(self, jobs: dict[int, Job], wait: bool, up_to: float) -> list[CopyResult]:
        results = []
        for id_, job in jobs.items():
            if id_ > up_to:
                break
            try:
                if wait:
                    job.synchronize()
                if not job.done():
                    break
                results.append(job.result())
            except RuntimeError as error:
                # The copy may still be running, and the planner reuses both ends of a failed copy.
                with contextlib.suppress(RuntimeError):
                    self.synchronize()
                results.append(CopyResult(id_, str(error)))
        for result in results:
            del jobs[result.id]
        return results

    def _job_up_to(self, direction: Direction, id_: int) -> Job | None:
        """The last job up to `id_` that was queued. Once it has ended, all earlier ones have."""
        for other, job in reversed(self._jobs[direction].items()):
            if other <= id_ and not isinstance(job, FinishedJob):
                return job
        return None


@functools.cache
def _warn_once(cause: str) -> None:
    message = f"hiradix uses its slow torch path on this GPU, because {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=5)
