"""vLLM's pool of blocks and its requests, as the front end sees them."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from vllm.v1.core.kv_cache_utils import resolve_block_hashes

from hiradix._base.errors import HiradixError
from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, Media, Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import CopyPlan
from hiradix._planner.frontends.host_only.server import (
    Lora,
    ServerCache,
    ServerRequest,
    StateBlocks,
)
from hiradix._planner.owners.loans import COLD_SHARE
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._owners import Owners, label_of
from hiradix.integrations.vllm._room import Room
from hiradix.integrations.vllm._sharing import Sharing
from hiradix.integrations.vllm._states import StateGroups


class DeviceCache(ServerCache):
    """The pool of `manager`, vLLM's `KVCacheManager`. A step may add `drafts` drafted tokens."""

    def __init__(self, manager: Any, block_map: BlockMap, drafts: int) -> None:
        self.manager, self.block_map, layout = manager, block_map, block_map.layout
        self._pool, self._groups = manager.block_pool, manager.coordinator.single_type_managers
        self.room, self.sharing = Room(manager, drafts), Sharing(manager, layout.page_size)
        self.states = StateGroups(manager, block_map) if Geometry(layout).states else None
        self._retained: dict[int, list[Any]] = {}
        self._owners = Owners(self._pool)
        self._cold, self._taken = self._pool.num_gpu_blocks // COLD_SHARE, 0.0
        self.pages = 0
        if manager.enable_caching and (full := block_map.tracks[FULL]):
            self.pages = (self._pool.num_gpu_blocks - 1) // full.step  # One is the null block.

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

    def forget(self) -> None:
        """Evict all, as vLLM refuses a reset while blocks are in use."""
        self._pool.evict_blocks(set(range(self._pool.num_gpu_blocks)))

    def forget_namespace(self, namespace: Namespace) -> None:
        self._pool.evict_blocks(self._owners.blocks_of(namespace))

    def _sources(self, backup: CopyPlan) -> list[Any]:
        ids = (id_ for transfer in backup.transfers for id_ in transfer.handles.tolist())
        return [self._pool.blocks[id_] for id_ in ids]


class VllmRequest(ServerRequest):
    """The front end's record of `theirs`, which is vLLM's `Request`. Its adapter goes by its name,
    unless the front end is to name it `by_content`."""

    def __init__(self, theirs: Any, device: DeviceCache, *, by_content: bool) -> None:
        lookahead, lora = device.manager.block_pool.num_hash_lookahead_tokens, theirs.lora_request
        if lora and by_content:
            self.lora = Lora(lora.lora_int_id, label_of(lora), lora, lora.load_inplace)
        adapter = adapter_name(lora) if lora and not by_content else None
        super().__init__(theirs.request_id, key_for(theirs, adapter, lookahead))
        self.theirs, self._device = theirs, device
        # Embeddings have no token ids, and a streaming input takes tokens back.
        is_plain = theirs.prompt_embeds is None and not theirs.resumable
        self.cacheable = is_plain and theirs.num_prompt_tokens >= lookahead
        self.media = [item.identifier for item in theirs.mm_features]
        self.stops: list[int] = []
        """The lengths at which the request's prefill has yet to leave a state."""

    def tables(self, start: int, end: int) -> list[list[int]]:
        blocks = self._device.manager.get_blocks(self.name).blocks
        return self._device.block_map.tables(blocks, start, end)

    def cached(self, component: int, start: int, end: int) -> list[int]:
        manager, track = self._device.manager, self._device.block_map.tracks[component]
        assert track is not None
        pool, group = manager.block_pool, manager.coordinator.single_type_managers[track.group]
        hashes = resolve_block_hashes(
            self.theirs.block_hashes, pool.hash_block_size, group.block_size
        )
        found = (
            index < len(hashes) and pool.get_cached_block(hashes[index], [track.group])
            for index in range(start * track.step + track.first, end * track.step, track.step)
        )
        return [blocks[0].block_id if blocks else 0 for blocks in found]

    def catch_up(self) -> None:
        self.key.extend(self.theirs.all_token_ids[len(self.key.tokens) + self.key.lookahead :])

    def hide(self) -> None:
        self.theirs.cache_salt = uuid.uuid4().hex
        self.theirs.block_hashes.clear()
        self.theirs.update_block_hashes()

    def may_load(self) -> bool:
        # A parked request is asked about only after a failed load. vLLM still reserves its whole
        # prompt then, and would hold a second load against that reservation for ever.
        theirs = self.theirs
        return not (theirs.skip_reading_external_kv or self._device.room.is_parked(theirs))

    def has_kv(self) -> bool:
        return bool(self.theirs.num_computed_tokens)

    def state_blocks(self, page: int) -> StateBlocks:
        return self._device.states.in_table(self.theirs, page) if self._device.states else {}

    def holds_state(self, page: int, blocks: StateBlocks) -> bool:
        states = self._device.states
        return states is not None and states.holds(self.theirs, page, blocks)

    def load_ended(self, end: int, error: HiradixError | None) -> None:
        if error is None:
            self._device.sharing.publish(self.theirs, end)


class RequestKey(Key):
    """A key that keeps its `request`, as the events of a late read need its block hashes."""

    __slots__ = ("request",)
    request: Any


def adapter_name(lora_request: Any) -> str:
    """vLLM knows a LoRA adapter by its id, its name and its path."""
    return repr((lora_request.lora_int_id, lora_request.lora_name, lora_request.lora_path))


def key_for(request: Any, adapter: str | None, lookahead: int) -> RequestKey:
    media = [Media(item.mm_position.offset, item.identifier) for item in request.mm_features]
    # The public view of this int32 array would make a Python object of every token.
    tokens = np.array(request._all_token_ids, np.int64)  # noqa: SLF001
    key = RequestKey(tokens, Namespace(request.cache_salt or None, adapter, media), lookahead)
    key.request = request
    return key
