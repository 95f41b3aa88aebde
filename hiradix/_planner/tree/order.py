"""The eviction order: which parts may leave each tier, and in which queue they wait."""

from __future__ import annotations

from collections.abc import Iterable

from hiradix._base.layout import FULL
from hiradix._planner.tree.node import DUPLICATE, KEPT, SPARE, Node, Part
from hiradix._planner.tree.queue import Queue, Scores, SetPoints, entry_of


class EvictionOrder:
    """Queues each evictable part by its worth, then its score, and then its last use.

    Each device pool, the host and the ghosts have a queue, which `PartWriter` keeps up to date.
    """

    def __init__(self, components: int, set_points: SetPoints) -> None:
        self.scores = Scores()
        self.device = [Queue(set_points) for _ in range(components)]  # Weighed in pages.
        self.host = Queue(set_points, on_host=True)  # Weighed in bytes of one plane.
        self.ghosts = Queue(set_points)  # Weighed in pages.
        self.spare_host_bytes = 0
        """The bytes of one plane that parts worth less than DUPLICATE take on the host."""
        self.touched: dict[Node, None] | None = None
        """With events on, the nodes whose FULL part may have entered or left a tier."""

    def score_by(self, scores: Scores) -> None:
        self.scores = scores
        for queue in (*self.device, self.host):
            queue.scores = scores

    def requeue(self, part: Part) -> None:
        """Put the part where it now belongs in each queue, which may be nowhere."""
        if part.device_entry or part.host_entry or self.touched is not None:
            self.dequeue(part)
        if (node := part.node).dead or (part.locks and not part.host):
            return
        pages = node.end - node.start  # This is the hottest function, so it calls no property.
        if part.device is not None and not part.locks:
            entry = entry_of(part)
            if part.cold and part.worth == KEPT:  # Parts leave in the order of their backups.
                entry = (DUPLICATE, part.cold, *entry[2:])
            part.device_entry = self.device[part.component].add(entry, pages)
        if part.host:
            needed = part.claims or (part.locks and part.device is None)
            if not needed and part.backup is None and part.restore is None and part.guard is None:
                self._queue_on_host(part)
        elif part.component == FULL and part.device is None and part.host is None and node.end:
            entry = (SPARE, part.used, -node.end, node.serial, FULL, part)
            part.host_entry = self.ghosts.add(entry, pages)

    def dequeue(self, part: Part) -> None:
        if self.touched is not None and part.component == FULL:
            self.touched[part.node] = None
        if part.device_entry:
            queue, entry, weight, cohort = part.device_entry
            queue.remove(entry, weight, cohort)
            part.device_entry = None
        if part.host_entry:
            queue, entry, weight, cohort = part.host_entry
            queue.remove(entry, weight, cohort)
            if queue is self.host and entry[0] < DUPLICATE:
                self.spare_host_bytes -= weight
            part.host_entry = None

    def recompute(self, parts: Iterable[Part]) -> None:
        """Queue the parts anew. The invariant check makes sure that this changes nothing."""
        for part in parts:
            self.requeue(part)

    def _queue_on_host(self, part: Part) -> None:
        entry, size = entry_of(part), part.host_bytes
        # The hottest duplicate leaves the host first, because the device will keep it longest.
        if part.worth < DUPLICATE:
            self.spare_host_bytes += size
        elif part.worth == DUPLICATE:
            entry = (DUPLICATE, -part.used, *entry[2:])
        elif part.device is not None and not part.cold:
            entry = (DUPLICATE, -part.used, -entry[2], *entry[3:])
        part.host_entry = self.host.add(entry, size)
