"""SGLang's allocators, translation and request table, in pages. No slot is read back from a GPU."""

from __future__ import annotations

from typing import Any

import torch

from hiradix._base.layout import FULL


class SglangAllocator:
    """The `Allocator` of an `EnginePages`, and the `RequestRows` of an `EngineDevice`.

    A page's slots are consecutive, and start at a multiple of the page size. A state's page is its
    one slot. A request's row has a FULL slot for each token.
    """

    def __init__(self, params: Any) -> None:
        self._allocator = allocator = params.token_to_kv_pool_allocator
        self._table = params.req_to_token_pool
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
        return (
            slots if self._sides[component] is self._states else slots[:: self._size] // self._size
        )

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

    def pages(self, req: Any, component: int, start: int, end: int) -> torch.Tensor:
        row = self._row(req, start, end)
        if self._size == 1:
            return row.clone() if component == FULL else self._translate(component, row)
        return self._translate(component, row[:: self._size]) // self._size

    def pages_as_read(self, req: Any, component: int, start: int, end: int) -> torch.Tensor:
        slots = self._translate(component, self._row(req, start, end)).view(-1, self._size)
        pages = slots[:, 0] // self._size
        return pages * (slots == self.slots(pages).view_as(slots)).all(1)

    def replace(self, req: Any, start: int, end: int, full: torch.Tensor) -> None:
        self._row(req, start, end).copy_(self.slots(full))

    def protect(self, req: Any, end: int) -> None:
        req.kv.protect_prefix(end * self._size)
        req.kv.record_insert(end * self._size)

    def _row(self, req: Any, start: int, end: int) -> torch.Tensor:
        table: torch.Tensor = self._table.req_to_token
        return table[req.kv.req_pool_idx, start * self._size : end * self._size]

    def _translate(self, component: int, slots: torch.Tensor) -> torch.Tensor:
        if component == FULL:
            return slots
        table: torch.Tensor = self._allocator.full_to_swa_index_mapping
        return table.index_select(0, slots)
