"""SGLang's allocators and translation, in pages. Nothing here reads a slot back from the GPU."""

from __future__ import annotations

from typing import Any

import torch

from hiradix._base.layout import FULL


class SglangAllocator:
    """An `Allocator`. A page's slots are consecutive, and start at a multiple of the page size.

    A state's page is its one slot.
    """

    def __init__(self, allocator: Any) -> None:
        self._allocator = allocator
        self._size: int = allocator.page_size
        self._sides = [allocator]
        if allocator.has_window_pool:
            self._sides = [allocator.full_attn_allocator, allocator.swa_attn_allocator]
        self._sizes, self._states = [self._size] * len(self._sides), allocator.state_slots
        self.has_states = self._states is not None
        if self.has_states:
            self._sides.append(self._states)
            self._sizes.append(1)
        self.components = len(self._sides)
        self._offsets = torch.arange(self._size, device=allocator.device)

    def capacity(self, component: int) -> int:
        return int(self._sides[component].size // self._sizes[component])

    def free_pages(self, component: int) -> int:
        return int(self._sides[component].available_size() // self._sizes[component])

    def allocate(self, component: int, pages: int) -> torch.Tensor:
        slots: torch.Tensor = self._sides[component].alloc(pages * self._sizes[component])
        return slots if self._sides[component] is self._states else self.pages(FULL, slots)

    def free(self, component: int, pages: torch.Tensor) -> None:
        if (side := self._sides[component]) is self._states:
            side.free(pages)
        else:  # `free` would take slots and look for duplicates, which waits for the GPU.
            side.free_page_ids(pages)

    def link(self, component: int, full: torch.Tensor, swa: torch.Tensor) -> None:
        self._allocator.set_full_to_swa_mapping(self.slots(full), self.slots(swa))

    def unlink(self, component: int, full: torch.Tensor) -> None:
        self._allocator.clear_full_to_swa_mapping(self.slots(full))

    def slots(self, pages: torch.Tensor) -> torch.Tensor:
        if self._size == 1:
            return pages
        return torch.add(self._offsets, pages[:, None], alpha=self._size).view(-1)

    def pages(self, component: int, full_slots: torch.Tensor) -> torch.Tensor:
        """A new tensor of the component's pages for whole pages of FULL slots."""
        if self._size == 1:
            return (
                full_slots.clone() if component == FULL else self._translate(component, full_slots)
            )
        return self._translate(component, full_slots[:: self._size]) // self._size

    def pages_as_read(self, component: int, full_slots: torch.Tensor) -> torch.Tensor:
        """Like `pages`, with 0 for a page of which any slot is out of place."""
        slots = self._translate(component, full_slots).view(-1, self._size)
        pages = slots[:, 0] // self._size
        return pages * (slots == self.slots(pages).view_as(slots)).all(1)

    def _translate(self, component: int, slots: torch.Tensor) -> torch.Tensor:
        if component == FULL:
            return slots
        table: torch.Tensor = self._allocator.full_to_swa_index_mapping
        return table.index_select(0, slots)
