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


def pages_of_a_block(page_size: int) -> int:
    return -(-_LEAST_TOKENS // page_size)


class BlockIds:
    """Gives two blocks the same id if their sequences are equal up to the blocks' end.

    The ids are keyed with a secret that never leaves this object.
    """

    def __init__(self, page_size: int) -> None:
        self.size = pages_of_a_block(page_size) * page_size
        self._keyed = hashlib.blake2b(key=secrets.token_bytes(32), digest_size=8)

    def ids(self, key: Key, tokens: int) -> list[int]:
        """Return the ids of the whole blocks among the first `tokens` of the key's sequence."""
        data, media = _sequence(key)
        step, chain, digests = self.size * TOKEN_BYTES, self._keyed.copy(), []
        before = defaultdict[int, bytes](bytes, {0: _spell(key.root[:2])})
        for item in media:
            before[item.position // self.size * step] += _spell(item)
        for start in range(0, tokens // self.size * step, step):
            if start in before:
                chain.update(before[start])
            chain.update(data[start : start + step])
            digests.append(chain.digest())
        ids: list[int] = (np.frombuffer(b"".join(digests), np.uint64) >> np.uint64(2)).tolist()
        return ids


def _sequence(key: Key) -> tuple[bytes, tuple[Media, ...]]:
    """Return the tokens and media at the request's own positions, undoing any lookahead."""
    if not key.lookahead:
        return key.tokens.tobytes(), key.media
    first, early = key.root[2:]
    later = (Media(item.position + key.lookahead, item.identity) for item in key.media)
    return first + key.tokens.tobytes(), (*early, *later)


def _spell(value: object) -> bytes:
    """Return bytes for the value that no tokens and no other value start with."""
    return _NO_TOKEN + ascii(value).encode() + _NO_TOKEN
