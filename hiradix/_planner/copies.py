"""The ledger of copies in flight."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count

import numpy as np

from hiradix._errors import InvalidArgumentError
from hiradix._layout import Layout
from hiradix._plans import CopyPlan, CopyResult, Direction, Extent, Handles, Transfer
from hiradix._stats import Stats
from hiradix._tree.node import Copy

Piece = tuple[int, Handles, Sequence[Extent]]
"""A component, device pages, and the host pages that they pair with."""


class Ledger:
    def __init__(self, layout: Layout, stats: Stats, submit: Callable[[CopyPlan], None]) -> None:
        self.in_flight: dict[int, Copy] = {}
        self.fence = 0
        """The last backup whose source was freed. Every writer of device pages waits for it."""
        self._page_bytes = layout.page_bytes
        self._stats = stats
        self._submit = submit
        self._ids = count(1)
        self._early: dict[int, CopyResult] = {}

    def open(self, direction: Direction) -> Copy:
        copy = Copy(next(self._ids), direction)
        self.in_flight[copy.id] = copy
        return copy

    def start(self, copy: Copy, pieces: Sequence[Piece]) -> None:
        transfers = []
        for component, page_bytes in enumerate(self._page_bytes):
            ours = [piece for piece in pieces if piece[0] == component]
            if ours:
                handles = np.concatenate([p[1] for p in ours]) if len(ours) > 1 else ours[0][1]
                extents = tuple(chain.from_iterable(piece[2] for piece in ours))
                transfers.append(Transfer(component, handles, extents))
                copy.bytes += len(handles) * page_bytes
        if copy.after not in self.in_flight:
            copy.after = 0
        self._submit(CopyPlan(copy.id, copy.direction, tuple(transfers), copy.after))

    def finish(self, results: Iterable[CopyResult]) -> Iterator[tuple[Copy, CopyResult]]:
        """The copies that `results` end, each with its result.

        A restore may have read what an earlier backup wrote, so it ends only after that backup
        has, and never succeeds before the backup is known to have failed.
        """
        fresh: dict[int, CopyResult] = {}
        for result in results:
            if result.id not in self.in_flight or result.id in self._early or result.id in fresh:
                raise InvalidArgumentError(f"copy {result.id} is not in flight")
            fresh[result.id] = result
        self._early.update(fresh)
        for id_ in sorted(self._early):
            copy = self.in_flight[id_]
            if copy.after and any(
                other.id <= copy.after and other.direction == "backup"
                for other in self.in_flight.values()
            ):
                continue
            del self.in_flight[id_]
            result = self._early.pop(id_)
            self._count(copy, result)
            yield copy, result

    def _count(self, copy: Copy, result: CopyResult) -> None:
        stats = self._stats
        if result.error is not None:
            stats.failed_copies += 1
        elif copy.direction == "backup":
            stats.backups += 1
            stats.backup_bytes += copy.bytes
            stats.backup_seconds += result.seconds
        else:
            stats.restores += 1
            stats.restore_bytes += copy.bytes
            stats.restore_seconds += result.seconds
