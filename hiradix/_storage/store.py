"""The contract of a store: named bytes that it may lose or damage at any time."""

from __future__ import annotations

import contextlib
import mmap
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hiradix._base.errors import StorageError
from hiradix._base.plans.copies import round_up

Bytes: TypeAlias = NDArray[np.uint8]
Filled: TypeAlias = tuple[str, Bytes, int]
"""An object to write: its name, the store's buffer that starts with it, and its size."""

BLOCK = 4096
"""Direct I/O needs addresses and lengths that are multiples of this."""


class Unusable(StorageError):
    """The store answers, but it is of a kind that cannot work, so waiting will not help."""


class Store(ABC):
    """Objects by name, for any thread. A call may hang or raise. Names are 64 hexadecimal digits.

    A store exchanges bytes only with its own `buffers`, so an answer that comes late harms nothing.
    """

    def __init__(self) -> None:
        self._thread = threading.local()

    def buffers(self, sizes: Sequence[int]) -> list[Bytes]:
        """Buffers for this thread's next `get` or `put`, with sizes rounded up to whole blocks."""
        *starts, total = accumulate((round_up(size, BLOCK) for size in sizes), initial=0)
        if len(getattr(self._thread, "memory", ())) < total:
            self._thread.memory = self._new_memory(total)
        return np.split(self._thread.memory[:total], starts[1:])

    @abstractmethod
    def exists(self, names: Sequence[str]) -> list[bool]: ...

    @abstractmethod
    def touch(self, names: Sequence[str]) -> list[bool]:
        """Return which objects exist, and count them as used, in this order."""

    @abstractmethod
    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        """Read objects into the buffers. Returns the size of each, or None if it is missing."""

    @abstractmethod
    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        """Write objects, and return whether all had room. The store should not make that room by
        evicting the objects of their `chain`, without which they are of no use."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def clear(self, ending: str = "") -> None:
        """Delete hiradix's objects whose names have this ending, in which `?` is any digit. Raises
        if any of those objects may be left."""

    @abstractmethod
    def problems(self) -> list[str]:
        """The store's wrong settings, each with its remedy. Raises if the store does not answer."""

    def close(self) -> None:  # noqa: B027
        """Close the connections. No other call may be running."""

    def _new_memory(self, size: int) -> Bytes:
        """Allocate the memory from which this thread's `buffers` are cut."""
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Only speed depends on it.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)
