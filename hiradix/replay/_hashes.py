"""Hashes of a request's prefixes, for the router and the model of vLLM, which have no tree."""

from __future__ import annotations

import numpy as np
from xxhash import xxh3_64_intdigest

from hiradix._base.keys import TOKEN_BYTES, Key, Tokens


def block_hashes(key: Key, answer: Tokens, block: int) -> list[int]:
    """Returns for each whole block a hash of the salt, the adapter and all tokens to its end."""
    view, size = np.concatenate([key.tokens, answer]).data.cast("B"), block * TOKEN_BYTES
    hashes, last = [], xxh3_64_intdigest(ascii(key.root).encode())
    for end in range(size, len(view) + 1, size):
        hashes.append(last := xxh3_64_intdigest(view[end - size : end], last))
    return hashes
