"""What the operating system says about memory and about the GPU's place."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

# Limit, usage, and the prefix of the totals in memory.stat.
_CGROUP_V2 = ("memory.max", "memory.current", "")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class Headroom(NamedTuple):
    bytes: int
    limited_by: str


def available_memory(root: Path = Path("/")) -> Headroom:
    """What this process can take without swapping or being killed."""
    machine = Headroom(psutil.virtual_memory().available, "the machine's free memory")
    return min([machine, *_cgroup_headrooms(root)])


def _cgroup_headrooms(root: Path) -> Iterator[Headroom]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        # Any ancestor may set the limit. In a container only the mount's root may exist.
        group = Path(path.lstrip("/"))
        for folder in (mount / name for name in (group, *group.parents)):
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                cached = sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                yield Headroom(max(0, int(limit) - int(usage) + cached), "the cgroup's limit")


def cpus_near(device: torch.device, root: Path = Path("/")) -> set[int]:
    """The usable CPUs on the GPU's NUMA node. Empty if there is no choice to make."""
    gpu: Any = torch.cuda.get_device_properties(device)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    cpus: set[int] = set()
    for span in _read(root / "sys/bus/pci/devices" / address / "local_cpulist").split(","):
        if span:
            first, _, last = span.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
    allowed = os.sched_getaffinity(0)
    return set() if allowed <= cpus else cpus & allowed


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
