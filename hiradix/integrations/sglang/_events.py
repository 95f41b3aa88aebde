"""KV events for cache-aware routers, with SGLang's own hashes and formats."""

from __future__ import annotations

from array import array
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.kv_events import StorageMedium
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_event_hash_str

from hiradix._keys import TOKEN_BYTES
from hiradix._tree.placement import Change, Placement
from hiradix._tree.radix import Radix

_MEDIA = {"device": StorageMedium.GPU, "host": StorageMedium.CPU}


class Events:
    def __init__(self, radix: Radix, params: Any) -> None:
        self._page_size = params.page_size
        self._recorder = KVCacheEventRecorder(
            enabled=True,
            page_size=params.page_size,
            dynamo_format=params.dynamo_kv_event_format,
            lora_names=params.kv_event_lora_names,
        )
        self._placement = Placement(radix, self._hash)
        # SGLang compiles its hash on first use: at start-up, not under the first request.
        self._hash((None, None), bytes(TOKEN_BYTES * self._page_size), None)
        self.cleared()

    def cleared(self) -> None:
        self._placement.forget()
        self._recorder.record_all_cleared()

    def take(self) -> list[Any]:
        for change in self._placement.drain():
            record = self._recorder.record_store if change.present else self._recorder.record_remove
            record(_as_node(change), _MEDIA[change.tier])
        return list(self._recorder.take())

    def _hash(self, root: Any, tokens: bytes, prior: str | None) -> list[str]:
        return list(get_event_hash_str(_key(root, tokens), prior, self._page_size))


def _key(root: Any, tokens: bytes) -> Any:
    salt, adapter = root
    return RadixKey(array("q", tokens), extra_key=adapter, cache_salt=salt)


def _as_node(change: Change) -> SimpleNamespace:
    """What the recorder reads of a node. It takes a parent without a parent for the root."""
    parent = None
    if change.parent is not None:
        last = [change.parent]
        parent = SimpleNamespace(parent=True, hash_value=last, event_hash_value=last)
    return SimpleNamespace(
        key=_key(change.root, change.tokens),
        parent=parent,
        hash_value=change.hashes,
        event_hash_value=change.hashes,
    )
