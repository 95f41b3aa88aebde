"""Gathers parts into copies, submits their plans, and tracks them until they end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count

import numpy as np

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.geometry import Geometry
from hiradix._base.plans.copies import (
    PACKED,
    PLANES,
    CopyPlan,
    CopyResult,
    Extent,
    Handles,
    Transfer,
)
from hiradix._base.stats import Stats, add_at_once
from hiradix._planner.tree.node import Backup, Copy, Part

# A backup starts once it has this size, so that its bytes move while planning goes on.
BATCH_BYTES = 64 << 20


class CopyTracker:
    """Has the copies in flight by their ids, and the next backup while it is being gathered."""

    def __init__(
        self, geometry: Geometry, stats: Stats, submit: Callable[[CopyPlan], None]
    ) -> None:
        self.in_flight: dict[int, Copy] = {}
        self.fence = 0
        """The last backup whose source was freed. Every writer of device pages waits for it."""
        self.new_id = count(1).__next__
        self.on_end: list[Callable[[Copy, CopyResult], None]] = []
        self._page_bytes, self._stats, self._submit = geometry.page_bytes, stats, submit
        self._early: dict[int, CopyResult] = {}
        self._next_backup: Backup | None = None
        self._next_backup_bytes = 0

    def add_to_backup(
        self, part: Part, pages: Handles, extents: Sequence[Extent], *, survey: bool
    ) -> Backup:
        backup = self._next_backup = self._next_backup or Backup(self.new_id())
        backup.parts.append(part)
        backup.pieces.append((part.component, pages, extents))
        if extents[0].format == PACKED:
            backup.packed_pages += len(pages)
            backup.survey |= survey
        self._next_backup_bytes += len(pages) * extents[0].stride * PLANES
        if self._next_backup_bytes >= BATCH_BYTES:
            self.start_backup()
        return backup

    def start_backup(self) -> None:
        if (backup := self._next_backup) is not None:
            self._next_backup, self._next_backup_bytes = None, 0
            self.start(backup)

    def start(self, copy: Copy) -> None:
        transfers = []
        for component, page_bytes in enumerate(self._page_bytes):
            if ours := [piece for piece in copy.pieces if piece[0] == component]:
                handles = np.concatenate([p[1] for p in ours]) if len(ours) > 1 else ours[0][1]
                extents = tuple(chain.from_iterable(piece[2] for piece in ours))
                transfers.append(Transfer(component, handles, extents))
                copy.bytes += len(handles) * page_bytes
        if copy.after not in self.in_flight:
            copy.after = 0
        self.in_flight[copy.id] = copy
        self._submit(CopyPlan(copy.id, copy.direction, tuple(transfers), copy.after, copy.survey))

    def by_id(self, results: Iterable[CopyResult]) -> dict[int, CopyResult]:
        checked: dict[int, CopyResult] = {}
        for result in results:
            if result.id not in self.in_flight or result.id in self._early or result.id in checked:
                raise InvalidArgumentError(f"copy {result.id} is not in flight")
            checked[result.id] = result
        return checked

    def finish(self, results: dict[int, CopyResult]) -> Iterator[tuple[Copy, CopyResult]]:
        """Yield the copies that `results` end, each with its result.

        A restore may have read what an earlier backup wrote, so it ends only after that backup
        has, and never succeeds before the backup is known to have failed.
        """
        self._early.update(results)
        for id_ in sorted(self._early):
            copy = self.in_flight[id_]
            if copy.after and any(
                other.id <= copy.after and isinstance(other, Backup)
                for other in self.in_flight.values()
            ):
                continue
            del self.in_flight[id_]
            self._count(copy, result := self._early.pop(id_))
            for observe in self.on_end:
                observe(copy, result)
            yield copy, result

    def _count(self, copy: Copy, result: CopyResult) -> None:
        stats = self._stats
        if result.error is not None:
            stats.failed_copies += 1
        elif copy.direction == "backup":
            add_at_once(stats, backups=1, backup_bytes=copy.bytes, backup_seconds=result.seconds)
        else:
            add_at_once(stats, restores=1, restore_bytes=copy.bytes, restore_seconds=result.seconds)
