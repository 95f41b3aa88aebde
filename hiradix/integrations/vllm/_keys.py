"""vLLM's requests as hiradix's keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from hiradix._base.keys import Key, Media, Namespace


class RequestKey(Key):
    """A key that keeps its `request`, as the events of a late read need its block hashes."""

    __slots__ = ("request",)
    request: Any


def adapter_name(lora_request: Any) -> str:
    """vLLM knows a LoRA adapter by its id, its name and its path."""
    return repr((lora_request.lora_int_id, lora_request.lora_name, lora_request.lora_path))


def is_cacheable(request: Any, lookahead: int) -> bool:
    """Whether the request can have a key. Embeddings have no token ids, a streaming input takes
    tokens back, and a key needs at least `lookahead` tokens."""
    plain = request.prompt_embeds is None and not request.resumable
    return plain and bool(request.num_prompt_tokens >= lookahead)


def key_for(request: Any, lookahead: int) -> RequestKey:
    adapter = request.lora_request and adapter_name(request.lora_request)
    media = [Media(item.mm_position.offset, item.identifier) for item in request.mm_features]
    # The public view of this int32 array would make a Python object of every token.
    tokens = np.array(request._all_token_ids, np.int64)  # noqa: SLF001
    key = RequestKey(tokens, Namespace(request.cache_salt or None, adapter, media), lookahead)
    key.request = request
    return key
