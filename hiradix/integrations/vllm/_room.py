"""Admits a load only if every admitted request can still finish its prompt on the GPU.

A request is parked from the start of its load until its first forward. It holds blocks, and vLLM
cannot preempt it. vLLM does reserve what parked requests have yet to allocate, but counts nothing
for a sliding window once a hit is longer than that window's budget. And a request whose load has
failed starts from nothing, at the head of the queue, in front of the others and their blocks.

So each prompt must fit, from its first token, beside the blocks of all other parked requests.
Whatever else holds a block can finish or be preempted, or is a copy that ends by itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hiradix.integrations.vllm._support import STATE_MANAGER


class Room:
    """Counts the blocks of `manager`, vLLM's `KVCacheManager`. A step may add `drafts` tokens."""

    def __init__(self, manager: Any, drafts: int) -> None:
        groups = manager.coordinator.single_type_managers
        states = [group for group in groups if type(group).__name__ == STATE_MANAGER]
        self._groups = [group for group in groups if group not in states]
        # A state takes one block and one for each draft. A step also writes the next state, and
        # perhaps a checkpoint and a copy of a partial hit.
        self._held_states: int = sum(1 + group.num_speculative_blocks for group in states)
        self._peak_states = self._held_states + 3 * len(states)
        self._blocks: int = manager.block_pool.num_gpu_blocks - 1  # One is the null block.
        self._drafts = drafts
        self._prompts: dict[str, tuple[Any, int]] = {}
        """Each admitted request that is still in its prompt, and the most blocks that it needs."""
        self._parked: dict[str, int] = {}
        """The blocks of each parked request. A shared block counts for each of its users."""
        self._closed = False

    def is_parked(self, request: Any) -> bool:
        return request.request_id in self._parked

    def grants(self, request: Any, hit: int) -> bool:
        """Whether the request may park with `hit` tokens. A refusal holds for those behind it in
        this step's queue too, or short loads could keep a long one waiting for ever."""
        parked, more = sum(self._parked.values()), self._held(hit)
        needs = [peak - self._parked.get(id_, 0) + more for id_, (_, peak) in self._prompts.items()]
        if parked:  # vLLM itself decides whether the request fits alone.
            needs.append(self._peak(request))
        self._closed |= parked + max(needs, default=0) > self._blocks
        return not self._closed

    def park(self, request: Any, hit: int) -> None:
        self._prompts[request.request_id] = request, self._peak(request)
        self._parked[request.request_id] = self._held(hit)

    def run(self, request: Any) -> None:
        self._prompts[request.request_id] = request, self._peak(request)
        self._parked.pop(request.request_id, None)

    def end_step(self, scheduled: Mapping[str, int]) -> None:
        """Forget the requests that were preempted, or whose prompt ends in this step."""
        self._closed = False
        for id_, (request, _) in list(self._prompts.items()):
            reached = request.num_computed_tokens + scheduled.get(id_, 0)
            if id_ not in self._parked and not 0 < reached < request.num_tokens:
                del self._prompts[id_]

    def leave(self, request: Any) -> None:
        self._prompts.pop(request.request_id, None)
        self._parked.pop(request.request_id, None)

    def _held(self, hit: int) -> int:
        return self._held_states + sum(
            hit // group.block_size - group.get_num_skipped_tokens(hit) // group.block_size
            for group in self._groups
        )

    def _peak(self, request: Any) -> int:
        tokens, peak = request.num_tokens + 1 + self._drafts, self._peak_states
        for group in self._groups:
            blocks = -(-tokens // group.block_size)
            peak += min(blocks, group.max_admission_blocks_per_request or blocks)
        return peak
