"""Locks the parts that requests use, and decides their worth, time of use and resume point."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._planner.request import Request
from hiradix._planner.residency import Residency
from hiradix._planner.tree.joining import shared_start
from hiradix._planner.tree.node import (
    EXPECTED,
    KEPT,
    NO_HINTS,
    SPARE,
    Hints,
    Hold,
    Node,
    Part,
    Point,
    Resume,
)


class Holds:
    """The only writer of parts' locks. Call it only inside an operation."""

    def __init__(self, residency: Residency) -> None:
        self.taken: dict[Hold, None] = {}
        self.clock = 0
        """The logical time. It ticks as a hold is taken or released, and for each new held page."""
        self.residency, self._radix = residency, residency.radix
        self._geometry, self._writer = self._radix.geometry, self._radix.writer

    def frame(self, tip: Node, hints: Hints, starts: Sequence[int] = ()) -> Hold:
        """Make a hold, not yet taken, from `starts` or else on what resuming after `tip` needs."""
        starts = starts or self._geometry.first_pages_to_resume(tip.end)
        for start in starts[1:]:
            self._radix.cut(tip, start)
        return Hold(tip, starts, hints)

    def take(self, hold: Hold) -> Hold:
        """Lock the hold's parts and its root, unless the hold is taken already."""
        if hold not in self.taken:
            self.taken[hold] = None
            self.clock += 1
            self._lock(hold, parts := hold.parts())
            _root(hold, parts).parts[FULL].locks += 1
        return hold

    def release(self, hold: Hold, *, prune: bool = True) -> None:
        """Unlock a taken hold. With `prune`, free its tip if no request can resume there."""
        if hold in self.taken:
            del self.taken[hold]
            self.clock += 1
            self._unlock(hold, parts := hold.parts())
            (root := _root(hold, parts)).parts[FULL].locks -= 1
            self._radix.drop_if_empty(root)
            if prune:
                self.residency.prune_later(hold.tip)

    def grow(self, hold: Hold, key: Key, edges: Collection[int]) -> Iterator[Node]:
        """Extend the hold along `key` to the last of `edges`, and yield each node that it gains.

        No node crosses any of the `edges`.
        """
        end = max(edges)
        self.clock += end - hold.tip.end
        while (top := hold.tip.end) < end:
            hold.tip = self._radix.descend(hold.tip, key, min(e for e in edges if e > top))
            self._lock(hold, hold.tip.parts)
            yield hold.tip

    def retreat(self, hold: Hold) -> None:
        """Give up the node that `grow` has just added."""
        node, parent = hold.tip, hold.tip.parent
        assert parent is not None
        hold.tip = parent
        self._unlock(hold, node.parts[::-1])

    def slide(self, hold: Hold, starts: Sequence[int], *, exactly: bool = False) -> None:
        """Unlock each component's pages before `starts`.

        Without `exactly`, a few more pages stay locked where many holds share a node.
        """
        radix, tip, hold.starts = self._radix, hold.tip, (moved := list(hold.starts))
        for c, start in enumerate(starts):
            start = min(start if exactly else shared_start(radix, tip, c, start), tip.end)
            if start > moved[c]:
                self._unlock(hold, [n.parts[c] for n in radix.cut(tip, start).ancestry(moved[c])])
                moved[c] = start

    def keep(self, hold: Hold, resumes: Iterable[Resume]) -> None:
        """Raise the worth of the windows that `resumes` need, up to the hold's tip."""
        geometry, cut = self._geometry, self._radix.cut
        for resume in resumes if hold.hints.keep and hold.tip.end else ():
            end = min(resume.last, hold.tip.end)
            for c in geometry.windows:
                if (start := geometry.first_page(c, resume.first * geometry.page_size)) < end:
                    cut(hold.tip, start := shared_start(self._radix, hold.tip, c, start))
                    for node in cut(hold.tip, end).ancestry(start):
                        part = node.parts[c]
                        # A locked part counts as used when its last holder lets go.
                        if part.worth < resume.worth or not part.locks or hold.hints.priority:
                            self._writer.use(part, self._now(hold), resume.worth)
            if resume.is_end and end and end == resume.last and len(hold.starts) > 1:
                cut(hold.tip, end).open_end = True

    def keep_states(self, hold: Hold, worths: Iterable[tuple[Part, int]]) -> None:
        """Give states on the hold's path their `worths`. Only the first state counts as used."""
        for index, (part, worth) in enumerate(worths if hold.hints.keep else ()):
            self._writer.set_worth(part, worth)
            if not index:
                self._writer.use(part, self._now(hold), worth)

    def expect(self, tip: Node) -> None:
        """Make what a request needs to resume at the end of `tip` the last to be evicted."""
        self.clock += 1
        for part in self.frame(tip, NO_HINTS).parts():
            self._writer.expect(part, self.clock)

    def assign(self, request: Request, slack: int) -> None:
        """Give each KEPT part on the request's path the first of its points at or after the part.

        A part that already serves a point with a better score keeps that one.
        """
        hold, points, geometry = request.hold, request.points, self._geometry
        for point in points:
            if geometry.windows:  # The windows have already cut the path at each point.
                firsts = geometry.first_pages_to_resume(max(0, point.page - slack))
                point.reach = min(firsts[c] for c in geometry.windows)
            elif 0 < point.page < hold.tip.end:
                self._radix.cut(hold.tip, point.page)
        index = len(points) - 1
        unserved = dict.fromkeys(geometry.states, index)
        for node in hold.tip.ancestry() if points and hold.hints.keep else ():
            while index and points[index - 1].page >= node.end:
                index -= 1
            for c, part in enumerate(node.parts):
                if part.worth != KEPT:
                    continue
                self._assign(part, points[index], request.since)
                if c in unserved and part.resident:
                    # Later points without a state of their own resume from this one.
                    if unserved[c] > index:
                        self._writer.set_points(part, points[unserved[c]], part.point, part.used)
                    unserved[c] = index - 1

    def _assign(self, part: Part, new: Point, since: int) -> None:
        """Replace the part's point if it is obsolete, or no better on a part used `since`."""
        if (old := part.point) is None or old is new:
            return
        score, c = self._radix.order.scores.score, part.component
        obsolete = old.cohort == EXPECTED or (old.spent and old.time <= new.time)
        if obsolete or ((part.locks or part.used >= since) and score(new, c) >= score(old, c)):
            self._writer.set_points(part, new, part.own_point, part.used)

    def _now(self, hold: Hold) -> int:
        """Return the time of a use by this hold, which its priority moves into the future."""
        return self.clock + hold.hints.priority * self.residency.turnover

    def _lock(self, hold: Hold, parts: Sequence[Part]) -> None:
        now = self._now(hold)
        for part in parts:
            part.locks += 1
            if part.restore is not None:
                hold.restore = max(hold.restore, part.restore.id)
            promoted = part.worth != KEPT and part.component == FULL and hold.hints.keep
            if part.locks == 1 or promoted:
                self._writer.use(part, now, KEPT if promoted else SPARE, warm=True)

    def _unlock(self, hold: Hold, parts: Sequence[Part]) -> None:
        now = self._now(hold)
        for part in parts:
            part.locks -= 1
            if not part.locks and part.node.dead:
                self.residency.drop(part)
            elif not part.locks or hold.hints.priority:
                self._writer.use(part, now, SPARE)


def _root(hold: Hold, parts: Sequence[Part]) -> Node:
    return (parts and parts[-1].node.parent) or hold.tip
