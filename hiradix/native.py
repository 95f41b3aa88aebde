"""The CUDA extension, if it was built, and the small uploads that feed its kernels."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from numpy.typing import NDArray


@functools.cache
def _load() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("hiradix._cuda"), None
    except ModuleNotFoundError:
        return None, "the CUDA extension was not built: reinstall hiradix with nvcc on the PATH"
    except ImportError as error:
        return None, f"the CUDA extension does not load ({error}): reinstall hiradix"


@functools.cache
def extension_problem(device: torch.device | None = None) -> str | None:
    """Why the extension cannot be used, on `device` if one is given, and the remedy."""
    module, problem = _load()
    if module is None or device is None:
        return problem
    try:
        module.probe(device.index)
    except RuntimeError as error:
        return (
            f"the CUDA extension does not run on this GPU ({error}): reinstall hiradix here, with "
            "CUDAARCHS=native and an nvcc that the driver supports"
        )
    return None


def extension(device: torch.device) -> Any:
    """The extension if it serves `device`, else None."""
    return None if device.type != "cuda" or extension_problem(device) else _load()[0]


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy of `array` on `device`, made in stream order without waiting for the GPU."""
    if device.type == "cpu":
        return torch.from_numpy(array.copy())
    # torch reuses a pinned block only after the copy from it has run.
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)
