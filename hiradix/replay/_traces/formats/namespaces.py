"""The fields of a request that keep its KV apart from that of others."""

from __future__ import annotations

import json

from hiradix._base.keys import Namespace
from hiradix.replay._traces.messages import digest
from hiradix.replay._traces.records import Record, get

SALTS = ("model", "cache_salt", "extra_key")
ADAPTERS = ("lora_path", "lora_name", "lora_id", "lora_request")
MEDIA = ("image_data", "audio_data", "video_data", "multi_modal_data")


def namespace_of(fields: Record) -> Namespace | None:
    """As JSON, no two sets of fields are spelled alike."""
    salts, adapters, media = (_given(fields, keys) for keys in (SALTS, ADAPTERS, MEDIA))
    if media:  # Nothing says which tokens stand for them.
        salts["media"] = digest(media)
    if not (salts or adapters):
        return None
    salt, adapter = (json.dumps(d, sort_keys=True) if d else None for d in (salts, adapters))
    return Namespace(salt, adapter)


def _given(fields: Record, keys: tuple[str, ...]) -> Record:
    return {key: value for key in keys if (value := get(fields, key)) not in (None, [], {})}
