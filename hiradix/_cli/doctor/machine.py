"""Examines the machine and a store."""

import resource
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from packaging.version import Version

from hiradix._base.errors import HostMemoryError, StorageError
from hiradix._base.units import format_size
from hiradix._cli.doctor.diagnosis import Diagnosis
from hiradix._cli.servers import SERVERS
from hiradix.integrations._releases.release import Release
from hiradix.integrations._releases.server import Server

if TYPE_CHECKING:
    import torch

_PROBE_BYTES = 256 << 20
PATHS = {
    "cpu": "plain torch copies, on CPU tensors",
    "torch": "plain torch copies: correct, but slow",
    "cuda": "the CUDA extension, over pinned memory",
}


def examine_machine() -> tuple[str, list[Diagnosis]]:
    """Return which of the `PATHS` copies will take, and what the machine has."""
    import torch

    from hiradix._transfer.device.native import extension_problem
    from hiradix._transfer.device.pools import resolve_device
    from hiradix._transfer.executor import gpu_problems
    from hiradix._transfer.host.machine import available_memory
    from hiradix._transfer.host.memory import load_cupy

    device = resolve_device(None)
    on_gpu = device.type == "cuda"
    if on_gpu:
        gpu = torch.cuda.get_device_properties(device)
        first = Diagnosis("GPU", f"{gpu.name}, {format_size(gpu.total_memory)}")
    elif torch.version.cuda is None:
        first = Diagnosis("GPU", "none", "to use one, install a CUDA build of torch")
    else:
        first = Diagnosis("GPU", "none", "check nvidia-smi, and CUDA_VISIBLE_DEVICES")
    problem = extension_problem(device if on_gpu else None)
    cupy, no_cupy = load_cupy()
    memory = available_memory()
    probe = min(_PROBE_BYTES, memory.bytes // 4)
    findings = [
        Diagnosis("torch", torch.__version__),
        first,
        Diagnosis("Extension", "not usable" if problem else "built", problem),
        Diagnosis("CuPy", "not usable" if no_cupy else cupy.__version__, no_cupy),
        Diagnosis("Host memory", f"{format_size(memory.bytes)}, by {memory.limited_by}"),
        _lockable(device, probe),
        _link(device, probe),
        *map(_server, SERVERS.values()),
    ]
    return "cpu" if not on_gpu else "torch" if gpu_problems(device) else "cuda", findings


def examine_storage(url: str) -> list[Diagnosis]:
    from hiradix._storage.backend import StorageBackend
    from hiradix._storage.round_trip import round_trip

    storage = StorageBackend(url, model="doctor")
    try:
        trial = round_trip(storage)
    except StorageError as error:
        return [Diagnosis("Storage", "does not work", str(error))]
    tried = "one object" if trial.objects == 1 else f"an object for each of {trial.objects} servers"
    speeds = f"went at {trial.write:.2f} GB/s, and came back at {trial.read:.2f}"
    return [
        Diagnosis("Storage", f"{storage.address.place} works: {tried} {speeds}"),
        *(Diagnosis("Storage", "has a problem", problem) for problem in trial.problems),
        *(Diagnosis("Storage", caution) for caution in trial.cautions),
    ]


def _server(server: Server) -> Diagnosis:
    try:
        release = Release(server, Version(version(server.package)))
    except PackageNotFoundError:
        return Diagnosis(server.name, "not installed")
    state, fix = "is supported", None
    if release.version < server.releases[0]:
        state = "is not supported"
        fix = f"to serve with it, install {server.package}=={server.releases[-1]}"
    elif not release.is_supported and release.pass_file.is_file():
        state = "is untested, but has passed its check"
    elif not release.is_supported:
        state, fix = "is untested", f"to serve with it, run `{release.command}`"
    return Diagnosis(server.name, f"{release.version}, which {state}", fix)


def _lockable(device: "torch.device", size: int) -> Diagnosis:
    """Try to pin memory, since only some drivers are bound by the limit on locked memory."""
    from hiradix._base.plans.copies import ArenaShape
    from hiradix._transfer.host.memory import HostMemory, load_cupy

    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    found = "ulimit -l is " + (
        "unlimited" if limit == resource.RLIM_INFINITY else format_size(limit)
    )
    if device.type == "cuda" and (cupy := load_cupy()[0]):
        try:
            memory = HostMemory(ArenaShape.for_budget(size))
            memory.pin(cupy, device)
            memory.unpin()
        except HostMemoryError as error:
            fix = "run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1"
            return Diagnosis("Lockable memory", f"{found}; {error}", fix)
        found += f"; pinning {format_size(size)} works"
    return Diagnosis("Lockable memory", found)


def _link(device: "torch.device", size: int) -> Diagnosis:
    from hiradix._cli.bench.link import measure_link, random_host_bytes

    if device.type != "cuda":
        return Diagnosis("Link", "not measured without a GPU")
    try:
        up, down = measure_link(random_host_bytes(size, device), device)
    except RuntimeError as error:
        return Diagnosis("Link", f"not measured: {error}", "free some GPU or host memory")
    return Diagnosis("Link", f"{up:.1f} GB/s to the GPU, {down:.1f} GB/s to the host")
