"""The contract of a store: named bytes that it may lose or damage at any time."""

from __future__ import annotations

import contextlib
import mmap
import re
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hiradix._base.errors import StorageError
from hiradix._base.plans.copies import round_up

Bytes: TypeAlias = NDArray[np.uint8]
Filled: TypeAlias = tuple[str, Bytes, int]
"""An object to write: its name, the store's buffer that starts with it, and its size."""

BLOCK = 4096
"""Direct I/O needs addresses and lengths that are multiples of this."""
NAME = re.compile("[0-9a-f]{64}")
NAMES_IN_A_DELETE = 1000


class Unusable(StorageError):
    """The store answers, but it is of a kind that cannot work, so waiting will not help."""


@dataclass(frozen=True)
class StoreSettings:
    """What a store is opened with. Sizes are in bytes, and times in seconds."""

    url: str = field(repr=False)
    timeout: float = 10.0
    size: int | None = None
    min_free: int = 0
    ttl: float | None = None
    """An object that was last used longer ago must be missing, and should be deleted."""


class StoredObject(NamedTuple):
    """An object as a listing shows it."""

    name: str
    size: int
    used: float | None
    """The Unix time of its last use, or of its write where the store keeps no other."""


class Store(ABC):
    """Objects by name, for any thread. A call may hang or raise. Names are 64 hexadecimal digits.

    A store exchanges bytes only with its own `buffers`, so an answer that comes late harms nothing.
    It connects at its first call, so that a server can start while its store is down.
    """

    slow_to_ask = False
    """Whether each name in `exists` or `touch` costs a round trip. A lookup then asks about only
    some of a prefix's objects, and a chain is not touched again after each write."""

    def __init__(self, settings: StoreSettings) -> None:
        self.settings = settings
        self._thread = threading.local()

    def buffers(self, sizes: Sequence[int]) -> list[Bytes]:
        """Buffers for this thread's next `get` or `put`, with sizes rounded up to whole blocks."""
        *starts, total = accumulate((round_up(size, BLOCK) for size in sizes), initial=0)
        if len(getattr(self._thread, "memory", ())) < total:
            self._thread.memory = self._new_memory(total)
        return np.split(self._thread.memory[:total], starts[1:])

    @abstractmethod
    def exists(self, names: Sequence[str]) -> list[bool]:
        """Return which objects exist."""

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Return which objects exist, and count them as used, in this order."""
        return self.exists(names)

    @abstractmethod
    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        """Read objects into the buffers. Returns the bytes that each has brought, which are at
        most those of its buffer, or None if it is missing."""

    @abstractmethod
    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        """Write objects, and return whether all had room. The store should not make that room by
        evicting the objects of their `chain`, without which they are of no use."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Delete the objects that exist. Raises if any of them may be left."""

    @abstractmethod
    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        """Yield hiradix's objects whose names have this ending, in which `?` is any digit, also
        those past the `ttl`. This is no use of them. They may be deleted while it goes on.

        A store that cannot list raises `UnsupportedError`, and has a `clear` of its own.
        """

    def clear(self, ending: str = "") -> None:
        """Delete the objects that `scan` would yield. Raises if any of them may be left."""
        names = (item.name for item in self.scan(ending))
        while batch := list(islice(names, NAMES_IN_A_DELETE)):
            self.delete(batch)

    def problems(self) -> list[str]:
        """The store's wrong settings, each with its remedy. Raises if the store does not answer."""
        self.exists(["0" * 64])
        return []

    def cautions(self) -> list[str]:
        """What `doctor` tells of a store that works as it should. It calls `problems` first."""
        return []

    def trial_names(self) -> list[str]:
        """New random names for `doctor` to try, one for each server that has some objects."""
        return [secrets.token_hex(32)]

    def close(self) -> None:  # noqa: B027
        """Close the connections. No other call may be running."""

    def _new_memory(self, size: int) -> Bytes:
        """Allocate the memory from which this thread's `buffers` are cut."""
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Only speed depends on it.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)
