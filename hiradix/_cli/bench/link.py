"""Timing, and the machine's own speeds: the link, and pinning."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from hiradix._base.plans.copies import ArenaShape
from hiradix._transfer.host.memory import HostMemory, load_cupy


class Link(NamedTuple):
    to_device_gbps: float
    to_host_gbps: float


def settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """Returns the time until the device is idle again. A first run is not counted."""
    times = []
    for _ in range(repeats + 1):
        settle(device)
        started = time.perf_counter()
        work()
        settle(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def random_host_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Returns random bytes on the host, which cudaHostAlloc has pinned if `device` is a GPU."""
    host = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return host.copy_(torch.empty_like(host, device=device).random_())


def measure_link(host: torch.Tensor, device: torch.device) -> Link:
    """Time one contiguous copy in each direction."""
    there = torch.empty_like(host, device=device)
    up = median_seconds(lambda: there.copy_(host, non_blocking=True), device)
    down = median_seconds(lambda: host.copy_(there, non_blocking=True), device)
    return Link(len(host) / up / 1e9, len(host) / down / 1e9)


def measure_pinning(size: int, device: torch.device, repeats: int = 3) -> dict[str, float]:
    """Time the pinning of an arena and cudaHostAlloc, alternately."""
    cupy, ours, theirs = load_cupy()[0], [], []
    for _ in range(repeats):
        started = time.perf_counter()
        memory = HostMemory(ArenaShape.for_budget(size))
        memory.pin(cupy, device)
        ours.append(time.perf_counter() - started)
        memory.unpin()
        del memory
        started = time.perf_counter()
        address = cupy.cuda.runtime.hostAlloc(size, 0)
        theirs.append(time.perf_counter() - started)
        cupy.cuda.runtime.freeHost(address)
    return {
        "bytes": size,
        "hiradix_seconds": statistics.median(ours),
        "cuda_host_alloc_seconds": statistics.median(theirs),
    }
