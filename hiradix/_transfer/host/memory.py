"""The host arena's memory, and pinning it."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from hiradix._base.errors import HostMemoryError
from hiradix._base.plans.copies import PLANES, ArenaShape, Extent
from hiradix._base.units import format_size
from hiradix._transfer.device.gpu import leave_to_parent, on_device
from hiradix._transfer.host.machine import available_memory, cpus_near, shared_memory

_PORTABLE_AND_MAPPED = 3
_TOUCH_BYTES = 32 << 20
_TOUCH_THREADS = 16


def load_cupy() -> tuple[Any, str | None]:
    """CuPy, or else why it is missing and the remedy."""
    extra = f"cuda{(torch.version.cuda or '13').split('.')[0]}"
    try:
        return importlib.import_module("cupy"), None
    except ImportError as error:
        return None, f"CuPy does not load ({error}): install hiradix with its extra [{extra}]"


def require_memory(size: int, what: str = "host_memory", *, all_ranks: bool = False) -> None:
    """Raise unless `size` bytes are available. For `all_ranks`, NUMA binding does not count."""
    headroom = shared_memory() if all_ranks else available_memory()
    if size > headroom.bytes:
        raise HostMemoryError(
            f"{what} is {format_size(size)}, but {headroom.limited_by} leaves only "
            f"{format_size(headroom.bytes)}"
        )


class HostMemory:
    """A mapping of exactly the arena's size, which torch's and CuPy's allocators would round up."""

    def __init__(
        self, shape: ArenaShape, file: str | None = None, planes: range = range(PLANES)
    ) -> None:
        """A shared arena is in a `file`, and this rank writes only its own `planes`."""
        self.shape, self._untouched = shape, planes
        try:
            if file is None:
                require_memory(shape.total_bytes)
                memory = mmap.mmap(-1, max(shape.total_bytes, 1), flags=mmap.MAP_PRIVATE)
            else:
                with open(file, "r+b", buffering=0) as opened:
                    memory = mmap.mmap(opened.fileno(), shape.total_bytes)
        except OSError as error:
            size = format_size(shape.total_bytes)
            raise HostMemoryError(f"{size} of host memory cannot be mapped: {error}") from error
        with contextlib.suppress(OSError, AttributeError):  # Only speed depends on it.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._mapping = memory
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._registered: list[int] = []
        """The chunks that may be pinned. After an interrupt the last one may not be."""
        self._cuda: Any = None
        self._device = torch.device("cpu")

    def view(self, extent: Extent) -> torch.Tensor:
        """The extent's bytes as (planes, pages, slice bytes)."""
        return self.bytes.as_strided(
            (PLANES, extent.pages, extent.stride),
            (self.shape.plane_bytes, extent.stride, 1),
            extent.offset,
        )

    def touch(self, device: torch.device) -> None:
        """Fault our planes in. The driver would do it on one thread, and on any NUMA node."""
        cpus, shape = cpus_near(device), self.shape
        chunks = self.bytes.numpy().reshape(shape.chunks, PLANES, shape.plane_bytes)
        pieces = [
            chunk[plane, start : start + _TOUCH_BYTES]
            for chunk in chunks
            for plane in self._untouched
            for start in range(0, shape.plane_bytes, _TOUCH_BYTES)
        ]

        def touch(piece: np.ndarray[Any, Any]) -> None:
            if cpus:
                os.sched_setaffinity(0, cpus)  # This thread only. A page lands where it is touched.
            piece[:: mmap.PAGESIZE] = 0

        with ThreadPoolExecutor(min(_TOUCH_THREADS, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(touch, pieces))
        self._untouched = range(0)

    def pin(self, cupy: Any, device: torch.device) -> None:
        """Page-lock all chunks, or none."""
        # A fork would copy every pinned page at once, or on an older kernel move it from under
        # the GPU. The child gets a hole, which it must not unmap: it may have filled it by then.
        leave_to_parent(self)
        self._mapping.madvise(mmap.MADV_DONTFORK)
        self.touch(device)
        self._cuda, self._device = cupy.cuda.runtime, device
        # Not CuPy's own device guard, which opens a context on the GPU that it returns to.
        on_device(device, self._register)

    def unpin(self) -> None:
        if self._registered:
            on_device(self._device, self._unregister)

    def _register(self) -> None:
        size = self.shape.chunk_bytes
        for chunk in range(self.shape.chunks):
            self._registered.append(self.bytes.data_ptr() + chunk * size)
            try:
                self._cuda.hostRegister(self._registered[-1], size, _PORTABLE_AND_MAPPED)
            except RuntimeError as error:
                self._registered.pop()
                self._unregister()
                raise HostMemoryError(
                    f"pinning {format_size(self.shape.total_bytes)} failed after "
                    f"{format_size(chunk * size)}: {error}"
                ) from error

    def _unregister(self) -> None:
        while self._registered:
            with contextlib.suppress(RuntimeError):  # It is not pinned, or the GPU has stopped.
                self._cuda.hostUnregister(self._registered[-1])
            self._registered.pop()
