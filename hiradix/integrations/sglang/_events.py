"""KV events for cache-aware routers, with SGLang's own hashes and formats."""

from __future__ import annotations

from array import array
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.kv_events import StorageMedium
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_event_hash_str
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity

from hiradix._base.keys import TOKEN_BYTES
from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Node
from hiradix._planner.tree.placement import Change
from hiradix.integrations.sglang._keys import lookahead_of

_MEDIA = {"device": StorageMedium.GPU, "host": StorageMedium.CPU}


class KVEvents:
    def __init__(self, planner: Planner[Owner], params: Any) -> None:
        self._page_size, self._lookahead = params.page_size, lookahead_of(params)
        # Beside recurrent state, SGLang's own keys are single tokens even with a draft.
        has_states = params.token_to_kv_pool_allocator.state_slots is not None
        self._bigrams: bool = params.is_eagle and not has_states
        self._recorder = KVCacheEventRecorder(
            enabled=True,
            page_size=params.page_size,
            dynamo_format=params.dynamo_kv_event_format,
            lora_names=params.kv_event_lora_names,
        )
        self._placement = planner.watch_placement(self._hash)
        # SGLang compiles its hash on first use: at start-up, not under the first request.
        get_event_hash_str(RadixKey(token_ids=array("q", [0])), None, 1)
        self.cleared()

    def cleared(self) -> None:
        self._placement.forget()
        self._recorder.record_all_cleared()

    def take(self) -> list[Any]:
        for change in self._placement.drain():
            record = self._recorder.record_store if change.present else self._recorder.record_remove
            record(self._as_node(change), _MEDIA[change.tier])
        return list(self._recorder.take())

    def _hash(self, root: Any, node: Node, prior: str | None) -> list[str]:
        key, size, ahead = self._key(root, node), self._page_size, self._lookahead
        media = [(m.position, m.identity) for m in (root[3] if ahead else ())]
        for above in reversed(list(node.ancestry())):
            media += [(m.position + ahead, m.identity) for m in above.media]
        whole = MediaPrefixIdentity(boundaries=tuple(media))
        key.media_identity = whole.slice(node.start * size, node.end * size + self._bigrams)
        return list(get_event_hash_str(key, prior, size))

    def _key(self, root: Any, node: Node, *, live: bool = True) -> Any:
        """With a lookahead, a key starts with the parent's last token, which a removal can omit."""
        before = bytes(TOKEN_BYTES * self._lookahead)
        if before and live:
            assert node.parent is not None
            before = node.parent.tokens[-TOKEN_BYTES:] or root[2]
        tokens = array("q", before + node.tokens)[: node.pages * self._page_size + self._bigrams]
        return RadixKey(
            token_ids=tokens, extra_key=root[1], cache_salt=root[0], is_bigram=self._bigrams
        )

    def _as_node(self, change: Change) -> SimpleNamespace:
        """Return the node as SGLang's recorder reads it, which takes a None parent for the root."""
        parent = None
        if change.parent is not None:
            last = [change.parent]
            parent = SimpleNamespace(parent=True, hash_value=last, event_hash_value=last)
        return SimpleNamespace(
            key=self._key(change.root, change.node, live=change.present),
            parent=parent,
            hash_value=change.hashes,
            event_hash_value=change.hashes,
        )
