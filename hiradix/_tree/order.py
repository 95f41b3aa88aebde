"""The eviction order: which parts may leave each tier, and which go first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from sortedcontainers import SortedList

from hiradix._layout import FULL
from hiradix._tree.node import DUPLICATE, Node, Part

Entry: TypeAlias = tuple[int, int, int, int, int, Part]


class Queue:
    """Parts in eviction order. `weight` is their total in the queue's unit."""

    def __init__(self) -> None:
        self.entries: SortedList[Entry] = SortedList()
        self.weight = 0

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __iter__(self) -> Iterator[Part]:
        return (entry[-1] for entry in self.entries)

    def first(self) -> Part:
        return self.entries[0][-1]


class EvictionOrder:
    """Least recently used first. Call `requeue` after every change to a part.

    A use stamps a whole path, and deeper FULL parts go first among equals, so a FULL part never
    comes before a descendant. SWA parts go from the top, which shortens the slack before a
    window rather than the window itself.
    """

    def __init__(self, components: int) -> None:
        self.device = [Queue() for _ in range(components)]  # in pages
        self.host = Queue()  # in bytes of one plane
        self.ghosts = Queue()  # in pages
        self.spare_host_bytes = 0
        self.touched: dict[Node, None] | None = None
        """If set, it gathers every node whose FULL part may have entered or left a tier."""

    def requeue(self, part: Part) -> None:
        self.dequeue(part)
        node = part.node
        if node.dead:
            return
        if part.device is not None and not part.locks:
            part.device_entry = _add(self.device[part.component], entry(part), node.pages)
        if part.host:
            needed = part.locks and part.device is None
            if not needed and part.backup is None and part.restore is None and part.pin is None:
                self._queue_on_host(part)
        elif part.component == FULL and not part.resident and not part.locks and node.end:
            part.host_entry = _add(self.ghosts, entry(part), node.pages)

    def dequeue(self, part: Part) -> None:
        if self.touched is not None and part.component == FULL:
            self.touched[part.node] = None
        if part.device_entry:
            _remove(*part.device_entry)
            part.device_entry = None
        if part.host_entry:
            queue, place, weight = part.host_entry
            _remove(queue, place, weight)
            if queue is self.host and place[0] < DUPLICATE:
                self.spare_host_bytes -= weight
            part.host_entry = None

    def _queue_on_host(self, part: Part) -> None:
        place, size = entry(part), part.host_bytes
        if not part.kept:
            self.spare_host_bytes += size
        elif part.device is not None and not part.cold:
            # The hottest duplicate is the one that the device will keep longest.
            place = (DUPLICATE, -part.used, -place[2], *place[3:])
        part.host_entry = _add(self.host, place, size)


def entry(part: Part) -> Entry:
    """The part's place in line once it is in one tier only."""
    node = part.node
    depth = -node.end if part.component == FULL else node.end
    return (part.worth, part.used, depth, node.serial, part.component, part)


def _add(queue: Queue, place: Entry, weight: int) -> tuple[Queue, Entry, int]:
    queue.entries.add(place)
    queue.weight += weight
    return queue, place, weight


def _remove(queue: Queue, place: Entry, weight: int) -> None:
    queue.entries.remove(place)
    queue.weight -= weight
