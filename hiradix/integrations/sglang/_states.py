"""The slots in which SGLang keeps a request's recurrent states.

A request works in one slot, which SGLang fills from the hit's as the first forward starts. Forwards
also write snapshots to its tracking slots: one in each prefill, and one at each multiple of the
tracking grid in an answer. With overlap scheduling it has two of those, and otherwise one.
"""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt import runtime_context as config
from sglang.srt.mem_cache.kv.advance import TrackingAdvance, tracking_up_to
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of


class TrackingSlots:
    """The front end's `SnapshotSlots`. `req` is SGLang's record of a request."""

    def __init__(self, params: Any) -> None:
        self._table, allocator = params.req_to_token_pool, params.token_to_kv_pool_allocator
        self._storage, self._slots = kv_storage_of(self._table, allocator), allocator.state_slots
        self.answer_grid: int = config.mamba_track_grid(params.page_size)
        # Only the results of a draft's verification always swap the two tracking slots.
        speculates = config.get_spec().speculative_algorithm is not None
        self.alternates: bool = speculates and self._table.mamba_ping_pong_track_buffer_size > 1

    def last(self, req: Any, most_tokens: int) -> tuple[int, int]:
        """A forward never goes further than the request's allocated KV, so that is the bound."""
        if req.finished():  # A draft's accepted tokens may go on past the answer's end.
            self._storage.advance(req, tracking=tracking_up_to(self._table, req.kv, most_tokens))
        return req.kv.mamba_last_track_seqlen or 0, req.kv.kv_allocated_len

    def slots(self, req: Any) -> list[torch.Tensor]:
        position = req.kv.mamba_last_track_idx
        return [req.kv.mamba_ping_pong_track_buffer[position : position + 1].clone()]

    def give_up(self, req: Any) -> None:
        position = req.kv.mamba_last_track_idx
        if req.finished():
            self._storage.release_state(self._table.state_sub_pool, req, keep=position)
        else:
            self._table.set_mamba_ping_pong_slot(req, position, self._slots.alloc(1)[0])
            self._storage.advance(req, tracking=TrackingAdvance(boundary=None))

    def return_spares(self) -> None:
        """While it admits, SGLang sets aside a slot for each waiting request. None needs one."""
        self._slots.alloc_group_end()

    def release(self, req: Any) -> None:
        """SGLang leaves it to the cache to free a request's slots."""
        if req.kv.holds_mamba:
            self._storage.release_state(self._table.state_sub_pool, req)
