"""Names the blocks of a sequence without giving its tokens away."""

from __future__ import annotations

import hashlib
import secrets
from collections import defaultdict

import numpy as np

from hiradix._base.keys import TOKEN_BYTES, Key, Media

# A block has at least so many tokens. Each block costs a call to the hash, and a replayed hit loses
# half a block on average.
_LEAST_TOKENS = 4
_NO_TOKEN = b"\xff" * TOKEN_BYTES


def pages_per_block(page_size: int) -> int:
    return -(-_LEAST_TOKENS // page_size)


class BlockIds:
    """Gives two blocks the same id if their sequences are equal up to the blocks' end.

    The ids are keyed with a secret that never leaves this object.
    """

    def __init__(self, page_size: int) -> None:
        self.size = pages_per_block(page_size) * page_size
        self._keyed = hashlib.blake2b(key=secrets.token_bytes(32), digest_size=8)

    def ids(self, key: Key, tokens: int) -> list[int]:
        """Return the ids of the whole blocks among the first `tokens` of the key's sequence."""
        data, media = _sequence(key)
        step, chain, digests = self.size * TOKEN_BYTES, self._keyed.copy(), []
        # The salt and the adapter are hashed before the first block, and media before their own.
        before = defaultdict[int, bytes](bytes, {0: _spell(key.root[:2])})
        for item in media:
            before[item.position // self.size * step] += _spell(item)
        for start in range(0, tokens // self.size * step, step):
            if start in before:
                chain.update(before[start])
            chain.update(data[start : start + step])
            digests.append(chain.digest())
        # A replay takes ids below 2^62 as they are, and would have to remember any other.
        ids: list[int] = (np.frombuffer(b"".join(digests), np.uint64) >> np.uint64(2)).tolist()
        return ids


def _sequence(key: Key) -> tuple[bytes, tuple[Media, ...]]:
    """Return the tokens and media at the request's own positions, undoing any lookahead."""
    if not key.lookahead:
        return key.tokens.tobytes(), key.media
    first_tokens, early = key.root[2:]
    later = (Media(item.position + key.lookahead, item.identity) for item in key.media)
    return first_tokens + key.tokens.tobytes(), (*early, *later)


def _spell(value: object) -> bytes:
    """Encode a value so that its bytes cannot be mistaken for tokens or for another value."""
    return _NO_TOKEN + ascii(value).encode() + _NO_TOKEN
