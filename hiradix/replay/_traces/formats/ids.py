"""The ids of blocks, as tokens."""

from __future__ import annotations

import numpy as np

from hiradix._base.keys import Tokens

_RENAMED = 1 << 62


class Ids:
    def __init__(self) -> None:
        self._renamed: dict[bytes, int] = {}  # By bytes, as large ints can all have the same hash.
        self._next = _RENAMED

    def as_tokens(self, ids: list[int]) -> Tokens:
        """Ids that are no valid tokens, such as 64-bit hashes, get unused ones."""
        if ids and (min(ids) < 0 or max(ids) >= _RENAMED):
            ids = [id_ if 0 <= id_ < _RENAMED else self._rename(id_) for id_ in ids]
        return np.array(ids, np.int64)

    def unused(self, count: int) -> int:
        """The first of so many tokens that equal no others."""
        self._next += count
        return self._next - count

    def with_rest(self, ids: Tokens) -> Tokens:
        """Adds an id for the tokens past these blocks, which then equal nothing else."""
        return np.append(ids, self.unused(1))

    def _rename(self, id_: int) -> int:
        if (key := b"%x" % id_) not in self._renamed:
            self._renamed[key] = self.unused(1)
        return self._renamed[key]
