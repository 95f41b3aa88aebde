"""The ids of blocks, as tokens."""

from __future__ import annotations

from array import array
from contextlib import suppress

import numpy as np

from hiradix._base.keys import Tokens

_RENAMED = 1 << 62


class Ids:
    """Turns the ids of a trace's blocks into tokens, which are equal only for equal ids."""

    def __init__(self) -> None:
        self._renamed: dict[bytes, int] = {}  # Large ints as keys could all have the same hash.
        self._next = _RENAMED

    def as_tokens(self, ids: list[int]) -> Tokens:
        """Returns a token for each id. An id out of range, such as a hash, gets an unused one."""
        with suppress(OverflowError):
            if (tokens := np.frombuffer(array("Q", ids), np.uint64)).max(initial=0) < _RENAMED:
                return tokens.view(np.int64)
        return np.array([i if 0 <= i < _RENAMED else self._rename(i) for i in ids], np.int64)

    def unused(self, count: int) -> int:
        """Reserves `count` tokens that equal no others, and returns the first."""
        self._next += count
        return self._next - count

    def with_rest(self, ids: Tokens) -> Tokens:
        """Adds an id for the tokens past these blocks, which then equal nothing else."""
        return np.append(ids, self.unused(1))

    def _rename(self, id_: int) -> int:
        if (key := b"%x" % id_) not in self._renamed:
            self._renamed[key] = self.unused(1)
        return self._renamed[key]
