"""The planner's view of device memory, and the backend for pages that hiradix allocates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hiradix._base.plans.copies import Handles


class Backend(Protocol):
    """Device pages by component, and the FULL-to-SWA translation. No call waits for the GPU."""

    def capacity(self, component: int) -> int: ...

    def free_pages(self, component: int) -> int: ...

    def allocate(self, component: int, pages: int) -> Handles:
        """Take so many pages. The caller has made sure with `free_pages` that they are there."""

    def free(self, component: int, handles: Handles) -> None:
        """Give pages back. The caller has cleared every translation from or to them."""

    def link(self, component: int, full: Handles, swa: Handles) -> None:
        """Translate `full` to the pages `swa` of an SWA component."""

    def unlink(self, component: int, full: Handles) -> None:
        """Clear the translation of these FULL pages to an SWA component."""

    def flush(self) -> None:
        """Carry out the frees and unlinks that were put off."""


class FreeList:
    """A stack of the numbers 1 to `capacity`. It grows downwards, as reversed copies are slow."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.count = capacity
        self._stack = np.arange(1, capacity + 1, dtype=np.int32)

    def take(self, count: int) -> Handles:
        assert count <= self.count
        top = self.capacity - self.count
        self.count -= count
        return self._stack[top : top + count].copy()

    def give(self, handles: Handles) -> None:
        self.count += len(handles)
        top = self.capacity - self.count
        self._stack[top : top + len(handles)] = handles

    def remove(self, handles: Handles) -> None:
        free = self.take(self.count)
        self.give(free[np.isin(free, handles, invert=True)])

    def contents(self) -> Handles:
        return self._stack[self.capacity - self.count :]


class OwnPages:
    """A `Backend` whose handles are page numbers. Page 0 is reserved and means no page."""

    def __init__(self, pages: Sequence[int]) -> None:
        self.free_lists = [FreeList(count) for count in pages]
        self._to_swa = np.zeros((len(pages) - 1, pages[0] + 1), np.int32)

    def capacity(self, component: int) -> int:
        return self.free_lists[component].capacity

    def free_pages(self, component: int) -> int:
        return self.free_lists[component].count

    def allocate(self, component: int, pages: int) -> Handles:
        return self.free_lists[component].take(pages)

    def free(self, component: int, handles: Handles) -> None:
        self.free_lists[component].give(handles)

    def link(self, component: int, full: Handles, swa: Handles) -> None:
        self._to_swa[component - 1][full] = swa

    def unlink(self, component: int, full: Handles) -> None:
        self._to_swa[component - 1].put(full, 0)  # Twice as fast as indexing with int32.

    def flush(self) -> None:
        pass

    def translate(self, component: int, full: Handles) -> Handles:
        """Return a new array of the component's pages for these FULL pages."""
        return self._to_swa[component - 1].take(full) if component else full.copy()
