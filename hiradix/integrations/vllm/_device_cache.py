"""vLLM's pool of blocks, as the front end sees it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from vllm.v1.core.kv_cache_utils import resolve_block_hashes

from hiradix._base.geometry import Geometry
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import CopyPlan
from hiradix._planner.frontends.host_only.server import ServerCache, ServerRequest
from hiradix._planner.owners.loans import COLD_SHARE
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._request import VllmRequest
from hiradix.integrations.vllm._room import Room
from hiradix.integrations.vllm._sharing import Sharing
from hiradix.integrations.vllm._states import StateGroups


class DeviceCache(ServerCache):
    """`manager` is vLLM's `KVCacheManager`. A step may add `drafts` speculative tokens."""

    def __init__(self, manager: Any, block_map: BlockMap, drafts: int) -> None:
        self._manager, self._block_map, layout = manager, block_map, block_map.layout
        self._pool, self._groups = manager.block_pool, manager.coordinator.single_type_managers
        self.room, self.sharing = Room(manager, drafts), Sharing(manager, layout.page_size)
        self.states = StateGroups(manager, block_map) if Geometry(layout).states else None
        self.lookahead: int = self._pool.num_hash_lookahead_tokens
        self._retained: dict[int, list[Any]] = {}
        self._cold, self._taken = self._pool.num_gpu_blocks // COLD_SHARE, 0.0
        self.pages = 0
        if manager.enable_caching and (full := block_map.tracks[FULL]):
            self.pages = (self._pool.num_gpu_blocks - 1) // full.step  # One is the null block.

    def tables(self, request: Any, start: int, end: int) -> list[list[int]]:
        blocks = self._manager.get_blocks(request.request_id).blocks
        return self._block_map.tables(blocks, start, end)

    def cached(self, request: Any, component: int, start: int, end: int) -> list[int]:
        track = self._block_map.tracks[component]
        assert track is not None
        pool, size = self._pool, self._groups[track.group].block_size
        hashes = resolve_block_hashes(request.block_hashes, pool.hash_block_size, size)
        found = (
            index < len(hashes) and pool.get_cached_block(hashes[index], [track.group])
            for index in range(start * track.step + track.first, end * track.step, track.step)
        )
        return [blocks[0].block_id if blocks else 0 for blocks in found]

    def count(self, tokens: int) -> None:
        """Note that requests have taken blocks for these tokens, which `coldest` goes by."""
        self._taken += sum(tokens / group.block_size for group in self._groups)

    def coldest(self) -> Iterator[int]:
        """Yield the coldest blocks, but only once a quarter as many were taken since last time."""
        if 4 * self._taken >= self._cold:
            self._taken, block = 0, self._pool.free_block_queue.fake_free_list_head
            for _ in range(min(self._cold, self._pool.get_num_free_blocks())):
                yield (block := block.next_free_block).block_id

    def retain(self, backup: CopyPlan) -> Callable[[], None]:
        self._retained[backup.id] = sources = self._sources(backup)
        self._pool.touch(sources)
        # In reverse, so that vLLM evicts the end of a prefix before its start.
        return lambda: self._pool.free_blocks(reversed(self._retained.pop(backup.id)))

    def retains_free_blocks(self) -> bool:
        """Whether a backup is all that keeps some block from being free."""
        return any(block.ref_cnt == 1 for sources in self._retained.values() for block in sources)

    def watch(self, backup: CopyPlan) -> Callable[[], bool]:
        hashed = [(block, block.block_hash) for block in self._sources(backup)]
        return lambda: any(block.ref_cnt or block.block_hash != hash_ for block, hash_ in hashed)

    def forget(self, running: Sequence[ServerRequest]) -> None:
        """Evict all and salt the requests anew, as vLLM refuses a reset while blocks are in use."""
        self._pool.evict_blocks(set(range(self._pool.num_gpu_blocks)))
        for request in (cast(VllmRequest, ours).theirs for ours in running):
            request.cache_salt = uuid.uuid4().hex
            request.block_hashes.clear()
            request.update_block_hashes()

    def _sources(self, backup: CopyPlan) -> list[Any]:
        ids = (id_ for transfer in backup.transfers for id_ in transfer.handles.tolist())
        return [self._pool.blocks[id_] for id_ in ids]
