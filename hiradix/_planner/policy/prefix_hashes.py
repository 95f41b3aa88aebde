"""Short hashes of prefixes, by which the policy recognises one that the tree has forgotten.

They only steer eviction. A hit never rests on them.
"""

from __future__ import annotations

import copy

import numpy as np

from hiradix._base.keys import Key, Tokens

_ODD = np.int64(0x5851F42D4C957F2D)


class PrefixHashes:
    """A hash of a key's prefix after each interval of `len(weights)` tokens, in `values`."""

    def __init__(self, key: Key, weights: Tokens) -> None:
        self._key, self._weights = key, weights
        self.values = [hash(key.root)]
        self._rest, self._read = key.tokens[:0], 0
        self.catch_up(len(key.tokens))

    def for_copy(self, key: Key) -> PrefixHashes:
        other: PrefixHashes = copy.copy(self)
        other._key, other.values = key, self.values.copy()
        return other

    def catch_up(self, end: int) -> None:
        """Hash the key up to token `end`. No token is read twice, as `own_tokens` drops some."""
        interval, done = len(self._weights), len(self.values) - 1
        tokens = self._key.tokens[self._read : end]
        self._read += len(tokens)
        if len(self._rest):
            tokens = np.concatenate([self._rest, tokens])
        whole = len(tokens) // interval
        self._rest = tokens[whole * interval :].copy()
        sums = np.einsum("ij,j", tokens[: whole * interval].reshape(whole, interval), self._weights)
        for media in self._key.media_in(done * interval, (done + whole) * interval):
            sums[media.position // interval - done] ^= hash(media)
        sums += np.arange(done, done + whole)
        sums ^= sums >> 29  # Without this mixing, the order of the intervals would not matter.
        sums *= _ODD
        sums ^= sums >> 32
        self.values += (sums.cumsum() + self.values[-1]).tolist()


def weights_for(interval: int) -> Tokens:
    return np.full(interval, _ODD).cumprod()
