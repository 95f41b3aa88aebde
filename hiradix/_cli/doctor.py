"""`hiradix doctor`, which examines the machine and says how to fix what is missing."""

import json
import resource
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hiradix._base.errors import HostMemoryError, StorageError
from hiradix._base.units import format_size
from hiradix.integrations._support import SUPPORTED, is_supported

if TYPE_CHECKING:
    import torch

_PROBE_BYTES = 256 << 20
_PATHS = {
    "cpu": "plain torch copies, on CPU tensors",
    "torch": "plain torch copies: correct, but slow",
    "cuda": "the CUDA extension, over pinned memory",
}


@dataclass(frozen=True)
class Diagnosis:
    name: str
    found: str
    fix: str | None = None


def doctor(
    storage: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Also write to this folder or store, and read it back."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what this machine has, which copy path will run, and how to fix what is missing."""
    stored = [] if storage is None else _storage(storage)
    path, findings = _examine()
    findings += stored
    if as_json:
        print(json.dumps({"path": path, "findings": [asdict(f) for f in findings]}, indent=2))
    else:
        _show(path, findings)
    if any(finding.fix for finding in stored):
        raise typer.Exit(1)


def _show(path: str, findings: list[Diagnosis]) -> None:
    table = Table(show_header=False, box=None)
    for finding in findings:
        table.add_row(finding.name, Text(finding.found))
        if finding.fix:
            table.add_row("", Text(f"Fix: {finding.fix}", "yellow"))
    table.add_row("Path", _PATHS[path], style="bold")
    Console().print(table)


def _examine() -> tuple[str, list[Diagnosis]]:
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
        *map(_server, SUPPORTED),
    ]
    return "cpu" if not on_gpu else "torch" if gpu_problems(device) else "cuda", findings


def _storage(url: str) -> list[Diagnosis]:
    from hiradix._storage.backend import StorageBackend
    from hiradix._storage.round_trip import round_trip

    storage = StorageBackend(url, model="doctor")
    try:
        (write, read), problems = round_trip(storage)
    except StorageError as error:
        return [Diagnosis("Storage", "does not work", str(error))]
    place = storage.address.place
    found = f"{place} works: one object went at {write:.2f} GB/s, and came back at {read:.2f}"
    return [
        Diagnosis("Storage", found),
        *(Diagnosis("Storage", "has a problem", p) for p in problems),
    ]


def _server(name: str) -> Diagnosis:
    try:
        installed = version(name)
    except PackageNotFoundError:
        return Diagnosis(name, "not installed")
    if is_supported(name, installed):
        return Diagnosis(name, f"{installed}, which is supported")
    fix = f"to serve with it, install {name.lower()}=={SUPPORTED[name]}"
    return Diagnosis(name, f"{installed}, which is not supported", fix)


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
