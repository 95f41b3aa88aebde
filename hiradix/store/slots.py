"""A backend over an engine's allocator, whose page numbers exist only as device tensors."""

from __future__ import annotations

from typing import Protocol

import torch

from hiradix.native import upload
from hiradix.plans import Handles
from hiradix.store.pages import FreeList


class Allocator(Protocol):
    """Like `Backend`, but pages are int64 tensors of page numbers, which nobody reads back."""

    def capacity(self, component: int) -> int: ...

    def free_pages(self, component: int) -> int: ...

    def allocate(self, component: int, pages: int) -> torch.Tensor: ...

    def free(self, component: int, pages: torch.Tensor) -> None: ...

    def link(self, component: int, full: torch.Tensor, swa: torch.Tensor) -> None: ...

    def unlink(self, component: int, full: torch.Tensor) -> None: ...


class EnginePages:
    """A `Backend` with a device table from handle to page. The CPU knows only counts."""

    def __init__(self, allocator: Allocator, components: int, device: torch.device) -> None:
        self._allocator, self._device = allocator, device
        self.free_lists = [FreeList(allocator.capacity(c)) for c in range(components)]
        self._pages = [
            torch.zeros(handles.capacity + 1, dtype=torch.int64, device=device)
            for handles in self.free_lists
        ]

    def adopt(self, component: int, pages: torch.Tensor) -> Handles:
        """Handles for pages that the engine allocated and now hands to the tree."""
        handles = self.free_lists[component].take(len(pages))
        self._pages[component].index_copy_(0, upload(handles, self._device).long(), pages.long())
        return handles

    def resolve(self, component: int, handles: Handles) -> torch.Tensor:
        """The pages that `handles` stand for now, in stream order."""
        return self._pages[component].index_select(0, upload(handles, self._device))

    def capacity(self, component: int) -> int:
        return self.free_lists[component].capacity

    def free_pages(self, component: int) -> int:
        return self._allocator.free_pages(component)

    def allocate(self, component: int, pages: int) -> Handles:
        return self.adopt(component, self._allocator.allocate(component, pages))

    def free(self, component: int, handles: Handles) -> None:
        self._allocator.free(component, self.resolve(component, handles))
        self.free_lists[component].give(handles)

    def link(self, component: int, full: Handles, swa: Handles) -> None:
        self._allocator.link(component, self.resolve(0, full), self.resolve(component, swa))

    def unlink(self, component: int, full: Handles) -> None:
        self._allocator.unlink(component, self.resolve(0, full))
