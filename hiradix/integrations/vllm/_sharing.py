"""Lets requests share one load, through vLLM's own cache.

The first request loads. The others wait until its blocks are in vLLM's cache, and then take from
there what they have in common with it. vLLM alone would give a request that branches off nothing,
as it has no window at the branch. But the request needs only the window at the end of its hit:

    loaded by the first   FULL |===============|=======|
    the second            FULL | from vLLM     | loaded        |
                          SWA                          |loaded |
                               0             branch           hit
"""

from __future__ import annotations

from typing import Any

from hiradix.integrations.vllm._support import FULL_MANAGER


class Sharing:
    """`manager` is vLLM's `KVCacheManager`. Positions are in tokens, at the edges of pages."""

    def __init__(self, manager: Any, page_size: int) -> None:
        self._manager, self._size = manager, page_size
        self._groups = manager.coordinator.single_type_managers

    def overlap(self, a: Any, b: Any, start: int, end: int) -> bool:
        """Whether the requests `a` and `b` have a page of the tokens [start, end) in common.
        vLLM's hashes are chained, so comparing the first page is enough."""
        last = (start + self._size) // self._manager.block_pool.hash_block_size - 1
        return start + self._size <= end and bool(a.block_hashes[last] == b.block_hashes[last])

    def publish(self, request: Any, end: int) -> None:
        """Put a load that has succeeded into vLLM's cache. vLLM would do so only once the request
        can run, never after an abort, and without the window unless the prompt ends there."""
        junction, request.shared_prefix_boundary = request.shared_prefix_boundary, end
        self._manager.cache_blocks(request, end)
        request.shared_prefix_boundary = junction

    def full_blocks(self, request: Any, hit: int) -> tuple[Any, int]:
        """Return vLLM's FULL blocks that lie before every window at `hit`, and their tokens. They
        are a hit only together with a load of the rest."""
        skipped = [group.get_num_skipped_tokens(hit) for group in self._groups]
        sliding = [type(group).__name__ != FULL_MANAGER for group in self._groups]
        if all(sliding):
            return self._manager.empty_kv_cache_blocks, 0
        cached, lengths = self._manager.coordinator.find_longest_cache_hit_per_group(
            request.block_hashes, hit - self._size, request.num_tokens
        )
        limits = (
            s if slides else n for slides, s, n in zip(sliding, skipped, lengths, strict=True)
        )
        tokens = min(hit - self._size, *limits) // self._size * self._size
        null = self._manager.block_pool.null_block
        blocks = tuple(
            [null] * (tokens // group.block_size) if slides else own[: tokens // group.block_size]
            for group, slides, own in zip(self._groups, sliding, cached, strict=True)
        )
        return self._manager.create_kv_cache_blocks(blocks), tokens
