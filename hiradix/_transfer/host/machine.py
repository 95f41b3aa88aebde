"""What the operating system says about memory and about the GPU's place."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

# The limits with their names, the usage, and the prefix of the totals in memory.stat. Above
# memory.high the kernel stalls a process until it has reclaimed memory, and it cannot take pinned
# pages.
_CGROUP_V2 = ({"memory.max": "limit", "memory.high": "memory.high"}, "memory.current", "")
_CGROUP_V1 = ({"memory.limit_in_bytes": "limit"}, "memory.usage_in_bytes", "total_")
_FREE_ON_A_NODE = re.compile(r" (?:MemFree|(?:Ina|A)ctive\(file\)|SReclaimable): +(\d+) kB")


class Headroom(NamedTuple):
    bytes: int
    limited_by: str


class Binding(NamedTuple):
    """The only NUMA nodes that a process may take memory from, and what they have left."""

    nodes: frozenset[int]
    headroom: Headroom


def available_memory(root: Path = Path("/")) -> Headroom:
    """What this process can take without swapping, stalling or being killed."""
    shared, binding = shared_memory(root), numa_binding(root)
    return shared if binding is None else min(shared, binding.headroom)


def shared_memory(root: Path = Path("/")) -> Headroom:
    """What the ranks of a server can take together, whichever nodes they are bound to."""
    machine = Headroom(psutil.virtual_memory().available, "the machine's free memory")
    return min([machine, *_cgroup_headrooms(root)])


def numa_binding(root: Path = Path("/")) -> Binding | None:
    """The binding that a cpuset or `numactl --membind` has set. A mere preference gives None."""
    folder, task = root / "sys/devices/system/node", root / "proc/thread-self"
    nodes = everywhere = _numbers(_read(folder / "has_memory"))
    for found in (
        re.search(r"^Mems_allowed_list:\s*(\S+)", _read(task / "status"), re.M),
        re.match(r"\w+ bind[^: ]*:(\S+)", _first_mapping(task / "numa_maps")),
    ):
        if found:
            nodes = nodes & _numbers(found[1])
    reports = [_read(folder / f"node{node}/meminfo") for node in nodes]
    if nodes == everywhere or not reports or not all(reports):
        return None
    free = sum(map(int, _FREE_ON_A_NODE.findall("\n".join(reports)))) << 10
    names = ("node " if len(nodes) == 1 else "nodes ") + ",".join(map(str, sorted(nodes)))
    return Binding(frozenset(nodes), Headroom(free, f"the binding to NUMA {names}"))


def _cgroup_headrooms(root: Path) -> Iterator[Headroom]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limits, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        # Any ancestor may set the limit. In a container only the mount's root may exist.
        group = Path(path.lstrip("/"))
        for folder in (mount / name for name in (group, *group.parents)):
            for limit_file, name in limits.items():
                limit, usage = _read(folder / limit_file), _read(folder / usage_file)
                if limit.isdigit() and usage.isdigit():
                    room = int(limit) - int(usage) + _file_cache(folder, prefix)
                    yield Headroom(max(0, room), f"the cgroup's {name}")


def _file_cache(cgroup: Path, prefix: str) -> int:
    stat = dict(row.split() for row in _read(cgroup / "memory.stat").splitlines())
    return sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def cpus_near(device: torch.device, root: Path = Path("/")) -> set[int]:
    """The usable CPUs on the GPU's NUMA node. Empty if there is no choice to make."""
    gpu: Any = torch.cuda.get_device_properties(device)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    cpus = _numbers(_read(root / "sys/bus/pci/devices" / address / "local_cpulist"))
    allowed = os.sched_getaffinity(0)
    return set() if allowed <= cpus else cpus & allowed


def _numbers(ranges: str) -> set[int]:
    """The numbers in a list of the kernel's, such as "0-3,8"."""
    numbers: set[int] = set()
    for range_ in filter(None, ranges.split(",")):
        first, _, last = range_.partition("-")
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers


def _first_mapping(numa_maps: Path) -> str:
    """Read only the first line, which has the thread's policy. Each line costs a walk of pages."""
    try:
        with numa_maps.open("rb", buffering=0) as file:
            return file.readline().decode(errors="replace")
    except OSError:
        return ""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
