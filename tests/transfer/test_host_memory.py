"""The host budget: its limits, pinning, and the allocator that shares it out."""

import os
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import small_cache

from hiradix import HostMemoryError
from hiradix._base.plans import copies as plans
from hiradix._base.plans.copies import ArenaShape
from hiradix._planner.host_allocator import Arena
from hiradix._transfer.host import machine
from hiradix._transfer.host import memory as host
from hiradix._transfer.host.machine import available_memory, cpus_near, numa_binding, shared_memory
from hiradix._transfer.host.memory import HostMemory

MIB = 1 << 20


class FakeCupy:
    def __init__(self, fail_at=None):
        self.locked, self.fail_at = {}, fail_at
        self.cuda = SimpleNamespace(runtime=self)

    def hostRegister(self, address, size, flags):
        if len(self.locked) == self.fail_at:
            raise RuntimeError("out of memory")
        self.locked[address] = size

    def hostUnregister(self, address):
        if self.locked.pop(address, None) is None:
            raise RuntimeError("not registered")


def test_12_pinned_memory(monkeypatch):
    """With real registrations on a GPU: test_streams.py."""
    monkeypatch.setattr(plans, "_MAX_CHUNK", 500 * MIB)
    monkeypatch.setattr(host, "cpus_near", lambda _: set())
    asked, device = int(1.2 * 1024 * MIB), torch.device("cpu")
    memory = HostMemory(ArenaShape.for_budget(asked))

    failing = FakeCupy(fail_at=2)
    with pytest.raises(HostMemoryError, match=r"1\.2 GiB failed after 819.*out of memory"):
        memory.pin(failing, device)
    assert failing.locked == {}

    memory.pin(cupy := FakeCupy(), device)
    assert len(cupy.locked) == 3
    assert asked - MIB < sum(cupy.locked.values()) <= asked
    memory.unpin()
    assert cupy.locked == {}


def test_a_budget_above_the_available_memory_is_refused():
    with pytest.raises(HostMemoryError, match=r"host_memory is 900 TiB, but .* leaves only"):
        small_cache(host="900TiB")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/app/memory.current": 5,
            "sys/fs/cgroup/pod/memory.max": 100,
            "sys/fs/cgroup/pod/memory.current": 70,
            "sys/fs/cgroup/pod/memory.stat": "anon 60\ninactive_file 6\nactive_file 4",
        },
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/outside",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 100,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 70,
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 10",
        },
    ],
    ids=["v2-limit-on-a-parent", "v1-in-a-container"],
)
def test_a_cgroup_limit_counts_but_its_file_cache_does_not(tmp_path, files, monkeypatch):
    write_files(tmp_path, files)
    assert available_memory(tmp_path) == (40, "the cgroup's limit")
    monkeypatch.setattr(host, "available_memory", lambda: available_memory(tmp_path))
    with pytest.raises(HostMemoryError, match="cgroup's limit leaves only 40 B"):
        small_cache(host=41)


@pytest.mark.parametrize(
    ("high", "limit", "expected"),
    [
        (80, 100, (10, "the cgroup's memory.high")),
        (80, "max", (10, "the cgroup's memory.high")),
        (60, 100, (0, "the cgroup's memory.high")),
        ("max", 100, (30, "the cgroup's limit")),
    ],
)
def test_the_lower_of_a_cgroups_two_limits_counts(tmp_path, high, limit, expected):
    files = {"memory.high": high, "memory.max": limit, "memory.current": 70}
    write_files(tmp_path / "sys/fs/cgroup/pod", files)
    write_files(tmp_path, {"proc/self/cgroup": "0::/pod/app"})
    assert available_memory(tmp_path) == expected


@pytest.mark.parametrize(
    ("policy", "cpuset", "nodes"),
    [
        ("bind:1", "0-2", "node 1"),
        ("bind=static:0,2", "0-2", "nodes 0,2"),
        ("default", "2", "node 2"),
        ("bind:0-1", "1-2", "node 1"),
        ("bind:0-2", "0-2", None),
        ("prefer:1", "0-2", None),
        ("interleave:0-1", "0-2", None),
    ],
)
def test_a_process_bound_to_numa_nodes_is_checked_against_them(tmp_path, policy, cpuset, nodes):
    files = {
        "proc/thread-self/numa_maps": f"55d0 {policy} file=/opt/bind:0/python mapped=1 N0=1",
        "proc/thread-self/status": f"Mems_allowed:\t7\nMems_allowed_list:\t{cpuset}",
        "sys/devices/system/node/has_memory": "0-2",
    }
    sizes = {"MemTotal": 900, "MemFree": 5, "Active(anon)": 800, "Active(file)": 2}
    for node in range(3):
        lines = [f"Node {node} {name}:   {size} kB" for name, size in sizes.items()]
        files[f"sys/devices/system/node/node{node}/meminfo"] = "\n".join(lines)
    write_files(tmp_path, files)
    if nodes is None:
        assert numa_binding(tmp_path) is None
    else:
        free = (7 << 10) * len(nodes.split(","))
        assert available_memory(tmp_path) == (free, f"the binding to NUMA {nodes}")
    assert shared_memory(tmp_path).limited_by == "the machine's free memory"


def test_a_forked_child_neither_gets_nor_unmaps_pinned_memory():
    script = """
import gc, os, sys, weakref, torch
from types import SimpleNamespace
from hiradix._base.plans.copies import ArenaShape
from hiradix._transfer.host import memory as host

host.cpus_near = lambda _: set()
pinned, plain = (host.HostMemory(ArenaShape.for_budget(1 << 20)) for _ in range(2))
runtime = SimpleNamespace(hostRegister=lambda *_: None)
pinned.pin(SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)), torch.device("cpu"))
addresses = [memory.bytes.data_ptr() for memory in (pinned, plain)]
if (child := os.fork()) == 0:
    spans = [[int(n, 16) for n in line.split()[0].split("-")] for line in open("/proc/self/maps")]
    assert [any(a <= at < b for a, b in spans) for at in addresses] == [False, True]
    kept = weakref.ref(pinned)
    del pinned
    gc.collect()
    assert kept() is not None
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    ("local", "expected"),
    [("0-1,4,6-9", {1, 4, 6}), ("0-15", set()), ("12-15", set()), ("", set())],
)
def test_the_cpus_near_a_gpu_come_from_its_pci_device(tmp_path, monkeypatch, local, expected):
    gpu = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x3B, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: {1, 2, 4, 6})
    write_files(tmp_path, {"sys/bus/pci/devices/0000:3b:00.0/local_cpulist": local})
    assert cpus_near(torch.device("cuda", 0), tmp_path) == expected


def test_only_the_touching_threads_move_to_the_gpus_node(monkeypatch):
    allowed, seen, move = os.sched_getaffinity(0), [], os.sched_setaffinity
    monkeypatch.setattr(host, "cpus_near", lambda _: {min(allowed)})
    monkeypatch.setattr(os, "sched_setaffinity", lambda *a: (move(*a), seen.append(a[1])))
    HostMemory(ArenaShape.for_budget(MIB)).pin(FakeCupy(), torch.device("cpu"))
    assert (seen, os.sched_getaffinity(0)) == ([{min(allowed)}] * plans.PLANES, allowed)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 12), st.sampled_from([16, 48, 80]), st.integers(-9, 9))))
def test_the_arena_never_overlaps_and_coalesces_again(requests):
    shape = ArenaShape(chunks=3, plane_bytes=512)
    arena, taken = Arena(shape), []
    empty = arena.holes()
    for pages, stride, victim in requests:
        room = arena.room(stride)
        extents = arena.allocate(pages, stride, scraps=True)
        assert (extents is not None) == (room >= pages)
        if extents:
            assert sum(extent.pages for extent in extents) == pages
            taken.append(extents)
        spans = sorted((o, o + n * s) for extents in taken for o, n, s, *_ in extents)
        assert all(a[1] <= b[0] for a, b in pairwise(spans))
        assert all((end - 1) % shape.chunk_bytes < 512 for _, end in spans)
        assert arena.free == arena.capacity - sum(end - start for start, end in spans)
        if 0 <= victim < len(taken):
            arena.release(taken.pop(victim))
    for extents in taken:
        arena.release(extents)
    assert arena.holes() == empty


def test_runs_stay_long_as_a_full_arena_turns_over():
    arena, random, taken = Arena(ArenaShape.for_budget(4 << 30)), np.random.default_rng(0), []
    for _ in range(6000):
        pages, stride = int(np.exp(random.uniform(2, 8))), int(random.choice([1024, 5120]))
        while (extents := arena.allocate(pages, stride, scraps=False)) is None:
            arena.release(taken.pop(random.integers(len(taken) // 2 + 1)))
        taken.append(extents)
    runs = np.array([n * s for extents in taken for _, n, s, *_ in extents])
    assert runs[runs >= 512 << 10].sum() > 0.8 * arena.capacity
    assert arena.free < 0.1 * arena.capacity
