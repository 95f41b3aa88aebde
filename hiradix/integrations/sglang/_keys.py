"""Translates SGLang's keys to hiradix's.

A deletion finds KV by its salt or its adapter, so these must be the user's own `cache_salt` and the
adapter's content. But SGLang folds media into the salt, and appends an adapter's id to the user's
`extra_key`. Such a key is narrowed by a text that has SGLang's `Names`. No request can imitate that
text, as the identities of SGLang's media are bytes.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_spec

from hiradix._base.keys import Key, Media, Namespace, narrowed
from hiradix._planner.request import Request
from hiradix.integrations.sglang._adapters import Adapter


class Names(NamedTuple):
    """What SGLang keeps a request's KV apart by, with an `Adapter`'s text in place of its id."""

    cache_salt: str | None
    extra_key: str | None
    adapter: str | None = None
    adapter_use: str | None = None

    @classmethod
    def of(cls, root: Sequence[Any], media: Sequence[Media]) -> Names:
        """The names of the key that has this root, and these media in its first page."""
        first = root[3] if len(root) > 2 else media  # A lookahead moves them to the root.
        if first and isinstance(first[0].identity, str):
            return cls(*json.loads(first[0].identity))
        return cls(*root[:2])


def lookahead_of(params: Any) -> int:
    """SGLang feeds a standalone draft the next token too, though it asks for no bigrams then."""
    return int(params.is_eagle or get_spec().speculative_algorithm == "STANDALONE")


def key_for(
    theirs: Any, lookahead: int, adapter: Adapter | None = None, last_match: object = None
) -> Key:
    """The key of the whole sequence, whatever the limit of the match.

    A waiting request is matched on every step, so the key of its `last_match` is used again.
    """
    names, salt = Names(theirs.cache_salt, theirs.extra_key), theirs.request_cache_salt
    if adapter:
        before, _, after = theirs.extra_key.rpartition(adapter.id)
        names = Names(theirs.cache_salt, before + adapter.text + after, adapter.text, adapter.use)
    if isinstance(last_match, Request) and not last_match.admitted:
        key = last_match.key
        same_length = len(key.tokens) + lookahead == len(theirs.token_ids)
        if same_length and Names.of(key.root, key.media) == names:
            return key
    media = [Media(*boundary) for boundary in theirs.media_identity.boundaries]
    namespace = Namespace(salt, names.adapter or names.extra_key, media)
    if adapter or names.cache_salt != salt:
        namespace = narrowed(namespace, json.dumps(names))
    return Key(np.array(theirs.token_ids, np.int64), namespace, lookahead)


def of_request(req: Any) -> Any:
    """SGLang's key for all of a request's tokens so far."""
    return RadixKey.from_req(req, req.full_untruncated_fill_ids)
