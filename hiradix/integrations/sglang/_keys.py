"""Translates SGLang's keys to hiradix's."""

from __future__ import annotations

from typing import Any

import numpy as np
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_spec

from hiradix._base.keys import Key, Media, Namespace
from hiradix._planner.request import Request


def lookahead_of(params: Any) -> int:
    """SGLang feeds a standalone draft the next token too, though it asks for no bigrams then."""
    return int(params.is_eagle or get_spec().speculative_algorithm == "STANDALONE")


def key_for(theirs: Any, lookahead: int, last_match: object = None) -> Key:
    """The key of the whole sequence, whatever the limit of the match.

    A waiting request is matched on every step, so the key of its `last_match` is used again.
    """
    if isinstance(last_match, Request) and not last_match.admitted:
        key = last_match.key
        if (len(key.tokens) + lookahead, *key.root[:2]) == (
            len(theirs.token_ids),
            theirs.cache_salt,
            theirs.extra_key,
        ):
            return key
    # SGLang puts the LoRA adapter's id in `extra_key`.
    media = [Media(*boundary) for boundary in theirs.media_identity.boundaries]
    namespace = Namespace(theirs.cache_salt, theirs.extra_key, media)
    return Key(np.array(theirs.token_ids, np.int64), namespace, lookahead)


def of_request(req: Any) -> Any:
    """SGLang's key for all of a request's tokens so far."""
    return RadixKey.from_req(req, req.full_untruncated_fill_ids)
