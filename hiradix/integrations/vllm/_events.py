"""KV events for the host tier, with vLLM's own block hashes."""

from __future__ import annotations

from typing import Any, cast

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from hiradix._base.keys import Key
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Node
from hiradix._planner.tree.placement import Change
from hiradix.integrations.vllm._server import RequestKey


class Events:
    """Describes the blocks of the FULL group `group`. `manager` is vLLM's `KVCacheManager`."""

    def __init__(self, planner: Planner[Any], manager: Any, group: int) -> None:
        page_size = planner.layout.page_size
        self._pool, self._group, self._page_size = manager.block_pool, group, page_size
        self._block_size = manager.coordinator.single_type_managers[group].block_size
        self._kind, _ = manager.kv_cache_event_metadata[group]
        self._placement = planner.watch_placement(self._hash)
        self._request: Any = None
        self._events: list[Any] = []

    def arrived(self, key: Key) -> None:
        """Make the events for the key's new pages now, as only its request knows their hashes."""
        self._request = cast(RequestKey, key).request
        self._note_changes()
        self._request = None

    def take(self) -> list[Any]:
        self._note_changes()
        events, self._events = self._events, []
        return events

    def _note_changes(self) -> None:
        for change in self._placement.drain():
            hashes = [hash_ for page in change.hashes for hash_ in page]
            self._events.append(
                self._stored(change, hashes)
                if change.present
                else BlockRemoved(block_hashes=hashes, medium=MEDIUM_CPU, group_idx=self._group)
            )

    def _hash(self, root: Any, node: Node, prior: Any) -> list[tuple[Any, ...]]:
        """Return for each page the hashes of its blocks."""
        hashes, step = self._block_hashes(), self._page_size // self._block_size
        return [
            tuple(map(kv_cache_utils.maybe_convert_block_hash, hashes[first : first + step]))
            for first in range(node.start * step, node.end * step, step)
        ]

    def _block_hashes(self) -> Any:
        return kv_cache_utils.resolve_block_hashes(
            self._request.block_hashes, self._pool.hash_block_size, self._block_size
        )

    def _stored(self, change: Change, hashes: list[Any]) -> Any:
        request, pool, size = self._request, self._pool, self._block_size
        start, end = change.node.start * self._page_size, change.node.end * self._page_size
        extra_keys, ahead, media, lora = [], [], 0, request.lora_request
        for first in range(start, end, size):
            keys, media = pool.generate_event_extra_keys(request, first, first + size, media)
            extra_keys.append(keys)
            ahead.append(pool.get_lookahead_token_ids(request, first + size))
        # The pages before may have been announced for the same adapter under another name.
        parent = start and self._block_hashes()[start // size - 1]
        return BlockStored(
            block_hashes=hashes,
            parent_block_hash=kv_cache_utils.maybe_convert_block_hash(parent) if start else None,
            token_ids=request.all_token_ids[start:end],
            block_size=size,
            lora_id=lora and lora.adapter_id,
            medium=MEDIUM_CPU,
            lora_name=lora and lora.name,
            extra_keys=kv_cache_utils.to_event_extra_keys(extra_keys),
            group_idx=self._group,
            kv_cache_spec_kind=self._kind,
            session_id=request.session_id,
            lookahead_token_ids=ahead if pool.num_hash_lookahead_tokens else None,
        )
