"""Moves recurrent states between a request's slots in SGLang and the tree, past the canary.

A request works in one slot, which SGLang fills from the hit's as the first forward starts. Forwards
also write snapshots to its tracking slots: one in each prefill, and one at each multiple of the
tracking grid in an answer. With overlap scheduling it has two of those, and otherwise one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt import runtime_context as config
from sglang.srt.mem_cache.kv.advance import TrackingAdvance, tracking_up_to
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import Request
from hiradix._planner.tree.node import Snapshot
from hiradix._runtime.canary import Span
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix.integrations.sglang._pools import STATE
from hiradix.integrations.sglang._streams import Streams


class States:
    """`req` is SGLang's record of a request, and `request` the planner's."""

    def __init__(
        self, params: Any, runtime: Runtime[EngineOwner], pages: EnginePages, streams: Streams
    ) -> None:
        self._planner, self._canary = runtime.planner, runtime.canary
        self._pages, self._streams = pages, streams
        self._table, allocator = params.req_to_token_pool, params.token_to_kv_pool_allocator
        self._storage, self._slots = kv_storage_of(self._table, allocator), allocator.state_slots
        self._size: int = params.page_size
        self._prefill_grid: int = config.mamba_checkpoint_grid(self._size)
        self._tracking_grid: int = config.mamba_track_grid(self._size)
        # Only the results of a draft's verification always swap the two tracking slots.
        speculates = config.get_spec().speculative_algorithm is not None
        self._alternates = speculates and self._table.mamba_ping_pong_track_buffer_size > 1

    def next_wanted(self, snapshots: Iterable[Snapshot], start: int) -> int | None:
        """For SGLang's branching length: a prefill from token `start` then leaves a state there.

        It counts its grid from `start`, and ends early if it would miss the prompt's end otherwise.
        """
        for snapshot in snapshots:
            ahead = snapshot.page * self._size - start
            if ahead >= self._prefill_grid:
                return start + ahead - ahead % self._prefill_grid
        return None

    def return_spare_slots(self) -> None:
        """While it admits, SGLang sets aside a slot for each waiting request. It needs none."""
        self._slots.alloc_group_end()

    def resume(self, req: Any, request: Request) -> None:
        """Have the next forward start from the hit's state. The hold keeps it until then."""
        tip = request.hold.tip
        part = tip.parts[STATE]
        assert part.device is not None and req.prefix_len == tip.end * self._size
        req.kv.mamba_cow_src_index = source = self._pages.resolve(STATE, part.device)
        restore = 0 if part.restore is None else part.restore.id
        self._streams.before_next_forward(restore)
        if self._canary is not None and tip.error is None:
            self._streams.after_restore(restore)
            span = Span(request.key, tip, tip.end - 1, tip.end)
            self._canary.check(STATE, [span], source, read_bytes=True)

    def last_snapshot(self, req: Any, request: Request, limit: int) -> int:
        """The page of the request's last snapshot within `limit` tokens, or else 0."""
        if req.finished():  # A draft's accepted tokens may go on past the answer's end.
            self._storage.advance(req, tracking=tracking_up_to(self._table, req.kv, limit))
        tokens: int | None = req.kv.mamba_last_track_seqlen
        if tokens is None or tokens > limit or tokens % self._size:
            return 0
        if req.finished() and self._may_be_overwritten(req, request, tokens):
            return 0
        return tokens // self._size

    def donate(self, req: Any, request: Request, page: int) -> None:
        """Give up the slot of the last snapshot. A request that goes on needs another for it."""
        owner, position = self._planner.owner, req.kv.mamba_last_track_idx
        if not (req.finished() or owner.available(STATE)):
            return
        slot = req.kv.mamba_ping_pong_track_buffer[position : position + 1].clone()
        self._offer(request, page, slot)
        if req.finished():
            self._storage.release_state(self._table.state_sub_pool, req, keep=position)
        else:
            owner.evict_tokens([0, int(not self._slots.available_size())])
            self._table.set_mamba_ping_pong_slot(req, position, self._slots.alloc(1)[0])
            self._storage.advance(req, tracking=TrackingAdvance(boundary=None))

    def release(self, req: Any) -> None:
        """SGLang leaves it to the cache to free a request's slots."""
        if req.kv.holds_mamba:
            self._storage.release_state(self._table.state_sub_pool, req)

    def _may_be_overwritten(self, req: Any, request: Request, tokens: int) -> bool:
        """A forward in flight, or one whose tokens were cut off, tracks without SGLang's saying so.

        No forward has gone further than the request's allocated KV.
        """
        grid, prompt = self._tracking_grid, request.prompt_tokens + request.key.lookahead
        later: int = req.kv.kv_allocated_len // grid - max(tokens, prompt) // grid
        return later > self._alternates

    def _offer(self, request: Request, page: int, slot: torch.Tensor) -> None:
        if self._canary is not None:
            self._streams.after_forward()  # With overlap, a chunk may still be writing it.
            self._canary.seal(STATE, request.key, page - 1, slot)
        handle = self._pages.adopt(STATE, slot)
        if not self._planner.snapshot(request, page, STATE, handle):
            self._pages.free(STATE, handle)
            self._pages.flush()
