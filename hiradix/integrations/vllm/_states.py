"""Finds the blocks that hold a request's recurrent state, and has vLLM leave states where needed.

A Mamba group's table does not say what a block holds. The block at a position may have the running
state, a draft's, or one from the middle of a page. Only a block that vLLM has hashed for n tokens
has the state after n tokens, and keeps it until vLLM gives the block away, which removes the hash.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.v1.core import kv_cache_utils

from hiradix._base.geometry import Geometry
from hiradix._planner.frontends.host_only.server import StateBlocks
from hiradix.integrations.vllm._block_map import BlockMap


class StateGroups:
    """`manager` is vLLM's `KVCacheManager`. Each Mamba group is one component."""

    def __init__(self, manager: Any, block_map: BlockMap) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self._groups = manager.coordinator.single_type_managers
        self._size, states = block_map.layout.page_size, Geometry(block_map.layout).states
        self._component_of = {t.group: c for c in states if (t := block_map.tracks[c])}

    def offered(self, offers: Iterable[tuple[int, int, int]]) -> dict[int, dict[int, int]]:
        """Return the step's `boundary_state_offloads` that end a page, by page and component."""
        states: dict[int, dict[int, int]] = {}
        for group, block, tokens in offers:
            if tokens % self._size == 0:
                states.setdefault(tokens // self._size, {})[self._component_of[group]] = block
        return states

    def in_table(self, request: Any, page: int) -> StateBlocks:
        tables = self._manager.get_blocks(request.request_id).blocks
        found = {}
        for group, component in self._component_of.items():
            last = page * self._size // self._groups[group].block_size - 1
            for block in tables[group][last:][:1]:
                found[component] = block.block_id
        return found

    def holds(self, request: Any, page: int, blocks: StateBlocks) -> bool:
        """Whether the blocks have the request's state after `page` pages. Even an offer may not:
        vLLM can free its block and use it again before the connector sees it."""
        last = page * self._size // self._pool.hash_block_size - 1
        if len(blocks) < len(self._component_of) or not 0 <= last < len(request.block_hashes):
            return False
        return all(
            self._pool.blocks[blocks[component]].block_hash
            == kv_cache_utils.make_block_hash_with_group_id(request.block_hashes[last], group)
            for group, component in self._component_of.items()
        )

    def hash_answer(self, request: Any) -> None:
        """Hash the answer's last state now. vLLM would on freeing the request, without an offer."""
        for group in self._component_of:
            self._groups[group].cache_blocks_on_free(request)

    def stops(self, request: Any, wanted: Sequence[int], hit: int) -> list[int]:
        """Return the lengths after `hit` at which vLLM or the host wants a state, and at which vLLM
        leaves one only if it is steered there."""
        stops = set(wanted)
        stops.discard(self._manager.get_state_checkpoint_tokens(request.num_prompt_tokens))
        return sorted(stop for stop in {*stops, request.shared_prefix_boundary} if stop > hit)


def steer(request: Any, stops: list[int], reached: int) -> None:
    """Move the request's shared prefix boundary to the first of `stops` after `reached`. vLLM ends
    a prefill chunk at that boundary and keeps the state there, but knows only one boundary."""
    stops[:] = [stop for stop in stops if stop > reached]
    if stops:
        request.shared_prefix_boundary = stops[0]
