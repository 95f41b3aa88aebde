"""The CUDA extension, if it was built, and the small uploads that feed its kernels."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._transfer.device.gpu import current_stream, on_device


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


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)  # numpy works the name out in Python, each time.


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy of `array` on `device`, made in stream order without waiting for the GPU."""
    if device.type == "cpu":
        return torch.from_numpy(array.copy())
    dtype = _torch_dtype(array.dtype)
    tensor = on_device(device, lambda: torch.empty(array.shape, dtype=dtype, device=device))
    upload_into(tensor, array)
    return tensor


def upload_into(tensor: torch.Tensor, array: NDArray[Any]) -> None:
    """Copy `array`, which may then be reused at once, to a contiguous `tensor` that is like it."""
    device, array = tensor.device, np.ascontiguousarray(array)
    if (native := extension(device)) is not None:
        source = array.__array_interface__["data"][0]
        native.upload(device.index, current_stream(device), tensor.data_ptr(), source, array.nbytes)
    elif tensor.is_cuda:  # torch reuses a pinned block only after the copy from it has run.
        on_device(device, lambda: tensor.copy_(torch.tensor(array).pin_memory(), non_blocking=True))
    else:
        tensor.numpy()[...] = array
