"""What vLLM's own cache has of a request that has ended, and what it will evict next."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_block_hashes

from hiradix._base.layout import FULL
from hiradix._planner.owners.loans import COLD_SHARE
from hiradix._planner.tree.node import Part
from hiradix.integrations.vllm._bundles import Bundles


class DeviceCache:
    """`manager` is vLLM's `KVCacheManager`."""

    def __init__(self, manager: Any, bundles: Bundles) -> None:
        self._pool, self._groups = manager.block_pool, manager.coordinator.single_type_managers
        self._bundles, self._size = bundles, bundles.layout.page_size
        self._cold, self._taken = self._pool.num_gpu_blocks // COLD_SHARE, 0.0
        self.pages = 0
        """The FULL pages that it has room for."""
        if manager.enable_caching and bundles.layout.page_bytes[FULL]:
            usable = self._pool.num_gpu_blocks - 1  # One is the null block.
            self.pages = usable // sum(map(self._step, self._groups_of(FULL)))

    def blocks(self, request: Any, pages: int) -> list[list[Any]]:
        """The request's table in each group, with the null block where the cache has none."""
        return [self._cached(request, group, 0, pages) for group in range(len(self._groups))]

    def ids(self, request: Any, part: Part) -> Sequence[int] | None:
        """Of the part's blocks, if the cache has them all."""
        span, groups = (part.node.start, part.node.end), self._groups_of(part.component)
        ids = [block.block_id for group in groups for block in self._cached(request, group, *span)]
        return ids if all(ids) else None

    def count(self, tokens: int) -> None:
        """Requests have taken blocks for so many tokens."""
        self._taken += sum(tokens / group.block_size for group in self._groups)

    def coldest(self) -> Iterator[int]:
        """The ids of the blocks that go next, or none if few were taken since they were given."""
        if 4 * self._taken >= self._cold:
            self._taken, block = 0, self._pool.free_block_queue.fake_free_list_head
            for _ in range(min(self._cold, self._pool.get_num_free_blocks())):
                yield (block := block.next_free_block).block_id

    def forget(self, running: Iterable[Any]) -> None:
        """Let no other request hit what the cache has, or what the `running` ones will add to it.

        Unlike vLLM's reset this cannot be refused, and the requests keep their blocks.
        """
        self._pool.evict_blocks(set(range(self._pool.num_gpu_blocks)))
        for request in running:
            request.cache_salt = uuid.uuid4().hex
            request.block_hashes.clear()
            request.update_block_hashes()

    def _groups_of(self, component: int) -> list[int]:
        return sorted(set(map(self._bundles.block_map.group_of, self._bundles.members[component])))

    def _step(self, group: int) -> int:
        return int(self._size // self._groups[group].block_size)

    def _cached(self, request: Any, group: int, start: int, end: int) -> list[Any]:
        pool, step = self._pool, self._step(group)
        size = self._groups[group].block_size
        hashes = resolve_block_hashes(request.block_hashes, pool.hash_block_size, size)
        found = (
            index < len(hashes) and pool.get_cached_block(hashes[index], [group])
            for index in range(start * step, end * step)
        )
        return [blocks[0] if blocks else pool.null_block for blocks in found]
