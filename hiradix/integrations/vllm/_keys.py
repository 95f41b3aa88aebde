"""vLLM's requests as hiradix's keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from hiradix._keys import Key, Media, Namespace


def cacheable(request: Any, lookahead: int) -> bool:
    """Embeddings have no token ids, a streaming input takes tokens back, and a key is made with
    its first `lookahead` tokens."""
    plain = request.prompt_embeds is None and not request.resumable
    return plain and bool(request.num_prompt_tokens >= lookahead)


def key_for(request: Any, lookahead: int) -> Key:
    lora = request.lora_request
    # A server gives a new id to an adapter that is unloaded and loaded again.
    adapter = lora and repr((lora.lora_int_id, lora.lora_name, lora.lora_path))
    media = [Media(item.mm_position.offset, item.identifier) for item in request.mm_features]
    # The public view of this int32 array would make a Python object of every token.
    tokens = np.array(request._all_token_ids, np.int64)
    return Key(tokens, Namespace(request.cache_salt or None, adapter, media), lookahead)


def catch_up(key: Key, request: Any) -> Key:
    """Add the tokens that the request has generated since."""
    key.extend(request.all_token_ids[len(key.tokens) + key.lookahead :])
    return key
