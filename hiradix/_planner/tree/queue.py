"""The parts that may leave one pool or tier, and which of them goes first."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TypeAlias

from hiradix._base.layout import FULL
from hiradix._planner.tree.node import EXPECTED, KEPT, Node, Part, Point

QueueEntry: TypeAlias = tuple[int, int, int, int, int, Part]
"""A part's sort key, which ends in the part itself. See `entry_of`."""
Cohort: TypeAlias = tuple[int, int]
"""A `Point.cohort` and a component. The parts that have both in common wait in one list."""
SetPoints: TypeAlias = Callable[[Part, Point | None, Point | None, int], None]
"""`PartWriter.set_points`, through which a queue moves one of its parts."""


class Scores:
    """What a queue needs of an eviction policy. These defaults score all parts alike."""

    epoch = 0
    """A number that changes whenever the scores may have changed."""
    expected: Point | None = None
    """The point of parts that a request is about to use, or is still using."""

    def score(self, point: Point | None, component: int, on_host: bool = True) -> float:
        """Return the score of a part with this point. The lowest score is evicted first.

        Within a cohort, the oldest or the newest point should have the lowest score.
        """
        return 0.0

    def renewed(self, part: Part) -> Point | None:
        """Return a later request's point on the same prefix as the part's point, if any."""
        return None


class Queue:
    """The evictable parts of one pool or tier. `weight` is their total size, in pages or bytes.

    Only KEPT parts are scored. The others go first, in the order of their entries. Scored parts
    wait in cohorts, by their last use, so that only the two ends of each cohort need a score. Plain
    lists are quicker than a `SortedList` up to tens of thousands of entries.
    """

    def __init__(self, set_points: SetPoints, *, on_host: bool = False) -> None:
        self.weight, self.scores = 0, Scores()
        self._set_points, self._on_host, self._epoch = set_points, on_host, 0
        self._unscored: list[QueueEntry] = []
        self._cohorts: dict[Cohort, list[QueueEntry]] = {}
        self._lowest: dict[Cohort, tuple[float, QueueEntry]] = {}
        self._changed: set[Cohort] = set()

    def __bool__(self) -> bool:
        return bool(self._unscored or self._cohorts)

    def entries(self) -> list[QueueEntry]:
        """Return all entries, in the order that they would have without scores."""
        return [*self._unscored, *sorted(chain.from_iterable(self._cohorts.values()))]

    def first(self) -> Part:
        """Return the part to evict next. The queue must not be empty."""
        part = self._unscored[0][-1] if self._unscored else self.lowest()
        assert part is not None
        return part

    def unscored_head(self, pages: int) -> list[Part]:
        """Return the first unscored parts, until together they have `pages` pages."""
        parts = []
        for entry in self._unscored:
            if pages <= 0:
                break
            parts.append(part := entry[-1])
            pages -= part.node.pages
        return parts

    def lowest(self) -> Part | None:
        """Return the scored part to evict next, if there is one.

        A candidate that a deeper part depends on borrows that part's point and is queued again, so
        a FULL part never goes before its children.
        """
        while self._cohorts:
            self._score_ends()
            part = min(self._lowest.values())[1][-1]
            if later := self._dependant(part):
                self._set_points(part, later.point, part.own_point or part.point, later.used)
            elif part.own_point and self._beats(part.own_point, part):
                self._set_points(part, part.own_point, None, part.used)
            elif (newer := self.scores.renewed(part)) and self._beats(newer, part):
                self._set_points(part, newer, part.own_point, part.used)
            else:
                return part
        return None

    def yields_to(self, entry: QueueEntry) -> bool:
        """Whether the first part should be evicted to make room for a part with this entry."""
        if self._unscored:
            return self._unscored[0] < entry
        if entry[0] != KEPT:
            return False
        part, first = entry[-1], self.first()
        theirs = self.scores.score(first.point, first.component)
        # A part that is not leaving the device is new or wanted for storage, so it needs no score.
        if theirs and not part.cold:
            return True
        best = (part.component != FULL and self._dependant(part)) or part
        ours = self.scores.score(best.point, part.component)
        return (theirs, entry_of(first)) < (ours, entry)

    def add(self, entry: QueueEntry, weight: int) -> Queued:
        self.weight += weight
        if entry[0] != KEPT:
            insort(self._unscored, entry)
            return self, entry, weight, None
        point = entry[-1].point
        cohort = (EXPECTED, FULL) if point is None else (point.cohort, entry[4])
        insort(self._cohorts.setdefault(cohort, []), entry)
        self._changed.add(cohort)
        return self, entry, weight, cohort

    def remove(self, entry: QueueEntry, weight: int, cohort: Cohort | None) -> None:
        self.weight -= weight
        if cohort is None:
            del self._unscored[bisect_left(self._unscored, entry)]
        elif len(entries := self._cohorts[cohort]) > 1:
            del entries[bisect_left(entries, entry)]
            self._changed.add(cohort)
        else:
            del self._cohorts[cohort]
            self._lowest.pop(cohort, None)
            self._changed.discard(cohort)

    def _score_ends(self) -> None:
        """Find the lowest entry of each cohort whose entries or scores have changed."""
        score, on_host = self.scores.score, self._on_host
        for cohort in self._changed if self._epoch == self.scores.epoch else self._cohorts:
            entries = self._cohorts[cohort]
            oldest, newest = entries[0], entries[-1]
            lowest = score(oldest[-1].point, cohort[1], on_host), oldest
            if newest[-1].point is not oldest[-1].point:
                young = score(newest[-1].point, cohort[1], on_host)
                if young < lowest[0]:
                    tied = entries[bisect_left(entries, newest[:2]) :]
                    if cohort[1] != FULL:  # FULL parts go deepest first, whatever their points.
                        tied = [entry for entry in tied if entry[-1].point is newest[-1].point]
                    lowest = young, tied[0]
            self._lowest[cohort] = lowest
        self._epoch = self.scores.epoch
        self._changed.clear()

    def _beats(self, point: Point, part: Part) -> bool:
        """Whether the part would score higher with this point than with the one that it has."""
        score, where = self.scores.score, (part.component, self._on_host)
        return score(point, *where) > score(part.point, *where)

    def _dependant(self, part: Part) -> Part | None:
        """Find a deeper part that needs this one, and scores higher or is a scored FULL part."""
        nodes, c = [part.node], part.component
        for child in chain.from_iterable(map(_children, nodes)):
            below = child.parts[c]
            queued = below.host_entry if self._on_host else below.device_entry
            if c == FULL and queued and queued[3]:
                return below
            if (point := below.point) and below.kept and (c == FULL or point.reach < part.node.end):
                if below.resident and self._beats(point, part):
                    return below
                if c != FULL:
                    nodes.append(child)
        return None


Queued: TypeAlias = tuple[Queue, QueueEntry, int, Cohort | None]
"""A part's record of where it waits: the queue, its entry, its weight and its cohort."""


def entry_of(part: Part) -> QueueEntry:
    """Return the part's sort key for a tier in which it has its only copy.

    One use gives a whole path the same time, so depth breaks ties. The deepest FULL part goes
    first. The shallowest SWA part does, which shortens the slack rather than the window after it.
    """
    node = part.node
    depth = -node.end if part.component == FULL else node.end
    return (part.worth, part.used, depth, node.serial, part.component, part)


def _children(node: Node) -> Iterator[Node]:
    """Yield the node's children, the newest first, as those are most often still cached."""
    return reversed(node.children.values()) if node.live_children else iter(())
