"""SGLang's table of requests, in pages. A request's row has a FULL slot for each token."""

from __future__ import annotations

from typing import Any

import torch

from hiradix.integrations.sglang._allocator import SglangAllocator


class SglangRows:
    """The `RequestRows` of an `EngineDevice`."""

    def __init__(self, params: Any, allocator: SglangAllocator) -> None:
        self._table, self._allocator = params.req_to_token_pool, allocator
        self._size: int = params.page_size

    def pages(self, req: Any, component: int, start: int, end: int) -> torch.Tensor:
        return self._allocator.pages(component, self._slots(req, start, end))

    def pages_as_read(self, req: Any, component: int, start: int, end: int) -> torch.Tensor:
        return self._allocator.pages_as_read(component, self._slots(req, start, end))

    def replace(self, req: Any, start: int, end: int, full: torch.Tensor) -> None:
        self._slots(req, start, end).copy_(self._allocator.slots(full))

    def protect(self, req: Any, end: int) -> None:
        req.kv.protect_prefix(end * self._size)
        req.kv.record_insert(end * self._size)

    def _slots(self, req: Any, start: int, end: int) -> torch.Tensor:
        table: torch.Tensor = self._table.req_to_token
        return table[req.kv.req_pool_idx, start * self._size : end * self._size]
