"""Finds the blocks that hold a request's recurrent state, and has vLLM leave states where needed.

A Mamba group's table does not say what a block holds. The block at a position may have the running
state, a draft's, or one from the middle of a page. Only a block that vLLM has hashed for n tokens
has the state after n tokens, and keeps it until vLLM gives the block away, which removes the hash.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from vllm.v1.core import kv_cache_utils

from hiradix._planner.tree.node import Snapshot
from hiradix.integrations.vllm._support import STATE_MANAGER

StateBlocks: TypeAlias = dict[int, Any]
"""A block for each Mamba group, by the group's index."""


class States:
    """`manager` is vLLM's `KVCacheManager`."""

    def __init__(self, manager: Any, page_size: int) -> None:
        self._manager, self._pool, self._size = manager, manager.block_pool, page_size
        self._groups = {
            index: group
            for index, group in enumerate(manager.coordinator.single_type_managers)
            if type(group).__name__ == STATE_MANAGER
        }

    def offered(self, offers: Iterable[tuple[int, int, int]]) -> dict[int, StateBlocks]:
        """By page, those of a step's `boundary_state_offloads` that lie at the end of one."""
        states: dict[int, StateBlocks] = {}
        for group, block, tokens in offers:
            if tokens % self._size == 0:
                states.setdefault(tokens // self._size, {})[group] = self._pool.blocks[block]
        return states

    def in_table(self, request: Any, page: int) -> StateBlocks:
        """The blocks in which the request would have its state after `page` pages."""
        tables = self._manager.get_blocks(request.request_id).blocks
        return {
            index: block
            for index, group in self._groups.items()
            for block in tables[index][page * self._size // group.block_size - 1 :][:1]
        }

    def holds(self, request: Any, page: int, blocks: Mapping[int, Any]) -> bool:
        """Whether they have the request's state after `page` pages. Even an offer may not: vLLM
        can free its block and use it again before the connector sees it."""
        last = page * self._size // self._pool.hash_block_size - 1
        if len(blocks) < len(self._groups) or not 0 <= last < len(request.block_hashes):
            return False
        hash_ = request.block_hashes[last]
        return all(
            block.block_hash == kv_cache_utils.make_block_hash_with_group_id(hash_, group)
            for group, block in blocks.items()
        )

    def hash_answer(self, request: Any) -> None:
        """vLLM hashes an answer's last state as it frees the request, and offers it to nobody."""
        for group in self._groups.values():
            group.cache_blocks_on_free(request)

    def stops(self, request: Any, snapshots: Sequence[Snapshot], hit: int) -> list[int]:
        """The tokens after `hit` at which vLLM or the host wants a state that vLLM would not
        leave unasked."""
        stops = {snapshot.page * self._size for snapshot in snapshots}
        stops.discard(self._manager.get_state_checkpoint_tokens(request.num_prompt_tokens))
        return sorted(stop for stop in {*stops, request.shared_prefix_boundary} if stop > hit)


def steer(request: Any, stops: list[int], reached: int) -> None:
    """vLLM ends a prefill chunk at a request's shared prefix and keeps the state there. It knows
    only one such place, so this moves it to the first of `stops` after `reached`."""
    stops[:] = [stop for stop in stops if stop > reached]
    if stops:
        request.shared_prefix_boundary = stops[0]
