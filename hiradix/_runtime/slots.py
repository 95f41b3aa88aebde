"""A backend over an engine's allocator, whose page numbers exist only as device tensors."""

from __future__ import annotations

from typing import Protocol

import numpy as np
import torch

from hiradix._base.plans.copies import Handles
from hiradix._planner.device_pages import FreeList
from hiradix._transfer.device.native import upload


class Allocator(Protocol):
    """An engine's allocator. It is like a `Backend`, but its pages are int64 tensors on the GPU."""

    def capacity(self, component: int) -> int: ...

    def free_pages(self, component: int) -> int: ...

    def allocate(self, component: int, pages: int) -> torch.Tensor: ...

    def free(self, component: int, pages: torch.Tensor) -> None: ...

    def link(self, component: int, full: torch.Tensor, swa: torch.Tensor) -> None: ...

    def unlink(self, component: int, full: torch.Tensor) -> None: ...


class EnginePages:
    """A `Backend` with a device table from handle to page. The CPU knows only counts.

    Small launches cost the engine's scheduler more than the bookkeeping does, so writes to the
    table wait for its next read, and frees for `flush`.
    """

    def __init__(self, allocator: Allocator, components: int, device: torch.device) -> None:
        self._allocator, self._device = allocator, device
        self.free_lists = [FreeList(allocator.capacity(c)) for c in range(components)]
        self._pages = [
            torch.zeros(handles.capacity + 1, dtype=torch.int64, device=device)
            for handles in self.free_lists
        ]
        self._unwritten: list[list[tuple[Handles, torch.Tensor]]] = [[] for _ in self._pages]
        self._unlinks: list[list[Handles]] = [[] for _ in self._pages]
        self._frees: list[list[Handles]] = [[] for _ in self._pages]

    def adopt(self, component: int, pages: torch.Tensor) -> Handles:
        """Return handles for pages that the engine allocated. `pages` must not change later."""
        handles = self.free_lists[component].take(len(pages))
        self._unwritten[component].append((handles.copy(), pages))
        return handles

    def resolve(self, component: int, handles: Handles) -> torch.Tensor:
        """Return the pages that `handles` stand for now, in stream order."""
        table = self._pages[component]
        if unwritten := self._unwritten[component]:
            index = np.concatenate([new for new, _ in unwritten], dtype=np.int64)
            pages = torch.cat([pages for _, pages in unwritten]).long()
            table.index_copy_(0, upload(index, self._device), pages)
            unwritten.clear()
        return table.index_select(0, upload(handles, self._device))

    def owned(self, component: int) -> int:
        """Return the number of the component's pages that have a handle."""
        return self.capacity(component) - self.free_lists[component].count

    def capacity(self, component: int) -> int:
        return self.free_lists[component].capacity

    def free_pages(self, component: int) -> int:
        return self._allocator.free_pages(component) + sum(map(len, self._frees[component]))

    def allocate(self, component: int, pages: int) -> Handles:
        self.flush()
        return self.adopt(component, self._allocator.allocate(component, pages))

    def free(self, component: int, handles: Handles) -> None:
        self._frees[component].append(handles)

    def link(self, component: int, full: Handles, swa: Handles) -> None:
        self.flush()
        self._allocator.link(component, self.resolve(0, full), self.resolve(component, swa))

    def unlink(self, component: int, full: Handles) -> None:
        self._unlinks[component].append(full)

    def flush(self) -> None:
        for component, pieces in enumerate(self._unlinks):
            if pieces:
                self._allocator.unlink(component, self.resolve(0, np.concatenate(pieces)))
                pieces.clear()
        for component, pieces in enumerate(self._frees):
            if pieces:
                handles = np.concatenate(pieces)
                pieces.clear()
                self._allocator.free(component, self.resolve(component, handles))
                self.free_lists[component].give(handles)
