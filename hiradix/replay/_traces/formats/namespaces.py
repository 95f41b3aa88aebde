"""The fields of a request that keep its KV apart from that of others."""

from __future__ import annotations

import json

from hiradix._base.keys import Namespace
from hiradix.replay._traces.messages import digest
from hiradix.replay._traces.records import Record, get

_SALTS = ("model", "cache_salt", "extra_key")
_ADAPTERS = ("lora_path", "lora_name", "lora_id", "lora_request")
_MEDIA = ("image_data", "audio_data", "video_data", "multi_modal_data")
KEYS = _SALTS + _ADAPTERS + _MEDIA


def namespace_of(fields: Record) -> Namespace | None:
    """Returns a request's namespace. Its names are JSON, so different fields never share one."""
    if fields.keys().isdisjoint(KEYS):  # Most records have none, and this is much quicker.
        return None
    salts, adapters, media = (_given(fields, keys) for keys in (_SALTS, _ADAPTERS, _MEDIA))
    if media:  # The log does not say which tokens stand for the media.
        salts["media"] = digest(media)
    if not (salts or adapters):
        return None
    salt, adapter = (json.dumps(d, sort_keys=True) if d else None for d in (salts, adapters))
    return Namespace(salt, adapter)


def _given(fields: Record, keys: tuple[str, ...]) -> Record:
    return {key: value for key in keys if (value := get(fields, key)) not in (None, [], {})}
