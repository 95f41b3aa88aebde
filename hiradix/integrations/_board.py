"""Where a server's ranks leave the digests of their weights for each other.

Pipeline stages and data-parallel ranks hear of new weights at different steps, so a collective call
would hang. They use their group's key-value store instead, in which nobody waits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch.distributed as dist

_CALLS = "hiradix/calls"


class Posted(NamedTuple):
    """A rank's latest `digest`, and the `number` of the occasion for which it took it."""

    number: int
    digest: str


class Board:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store, self.rank = group.get_group_store(), group.rank()
        self._keys = [f"hiradix/digest/{rank}" for rank in range(group.size())]

    def post(self, number: int, digest: str) -> None:
        self._store.set(self._keys[self.rank], f"{number} {digest}")

    def read(self) -> list[Posted]:
        """Return what each rank has posted, or an empty list until all have."""
        values = self._store.multi_get(self._keys) if self._store.check(self._keys) else []
        pairs = (value.decode().split(" ", 1) for value in values)
        return [Posted(int(number), digest) for number, digest in pairs]

    def call(self) -> int:
        """Ask all ranks for a new digest. Returns the number to post it with."""
        return self._store.add(_CALLS, 1)

    def latest_call(self) -> int:
        return self._store.add(_CALLS, 0)
