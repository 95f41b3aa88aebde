"""KV events for cache-aware routers, with SGLang's own hashes and formats."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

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
from hiradix.integrations.sglang._keys import Names, lookahead_of

_MEDIA = {"device": StorageMedium.GPU, "host": StorageMedium.CPU}


class _Page(NamedTuple):
    """What is noted of a page. Once it has left the tree, its names could not be found again."""

    hash: str
    names: Names


class KVEvents:
    def __init__(self, planner: Planner[Owner], params: Any, adapters: Mapping[str, str]) -> None:
        """`adapters` is a live view of the name for each adapter's text."""
        self._adapters = adapters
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
            if adapter := (names := change.hashes[0].names).adapter:
                req = SimpleNamespace(extra_key=names.extra_key, lora_id=adapter)
                self._recorder.lora_names.register(req, self._adapters.get(adapter))
            record = self._recorder.record_store if change.present else self._recorder.record_remove
            record(self._as_node(change), _MEDIA[change.tier])
        return list(self._recorder.take())

    def _hash(self, root: Any, node: Node, prior: _Page | None) -> list[_Page]:
        names = prior.names if prior else Names.of(root, node.media)
        key, size, ahead = self._key(root, names, node), self._page_size, self._lookahead
        media = [(m.position, m.identity) for m in (root[3] if ahead else ())]
        for above in reversed(list(node.ancestry())):
            media += [(m.position + ahead, m.identity) for m in above.media]
        whole = MediaPrefixIdentity(boundaries=tuple(m for m in media if isinstance(m[1], bytes)))
        key.media_identity = whole.slice(node.start * size, node.end * size + self._bigrams)
        return [_Page(one, names) for one in get_event_hash_str(key, prior and prior.hash, size)]

    def _key(self, root: Any, names: Names, node: Node, *, live: bool = True) -> Any:
        """With a lookahead, a key starts with the parent's last token, which a removal can omit."""
        before = bytes(TOKEN_BYTES * self._lookahead)
        if before and live:
            assert node.parent is not None
            before = node.parent.tokens[-TOKEN_BYTES:] or root[2]
        tokens = array("q", before + node.tokens)[: node.pages * self._page_size + self._bigrams]
        return RadixKey(
            token_ids=tokens,
            extra_key=names.extra_key,
            cache_salt=names.cache_salt,
            is_bigram=self._bigrams,
        )

    def _as_node(self, change: Change) -> SimpleNamespace:
        """Return the node as SGLang's recorder reads it, which takes a None parent for the root."""
        parent, hashes = None, [page.hash for page in change.hashes]
        if change.parent is not None:
            last = [change.parent.hash]
            parent = SimpleNamespace(parent=True, hash_value=last, event_hash_value=last)
        return SimpleNamespace(
            key=self._key(change.root, change.hashes[0].names, change.node, live=change.present),
            parent=parent,
            hash_value=hashes,
            event_hash_value=hashes,
        )
