"""The only writer of where a part is, and of its standing: its worth, time of use and points.

Each method moves the part to its new position in the eviction queues, so no caller has to.
`residency.py` decides where a part is. `holds.py` decides its standing and counts its locks, and
calls `use` whenever the first lock is taken or the last is released.
"""

from __future__ import annotations

from itertools import count

import numpy as np

from hiradix._base.plans.copies import Extent, Handles, join_extents, split_extents
from hiradix._planner.tree.node import KEPT, Backup, Claim, Node, Part, Point, Restore, WriteGuard
from hiradix._planner.tree.order import EvictionOrder


class PartWriter:
    def __init__(self, components: int) -> None:
        self.order = EvictionOrder(components, self.set_points)
        self._next_in_line = count(1).__next__

    # The part's standing

    def use(self, part: Part, now: int, worth: int, *, warm: bool = False) -> None:
        """Count the part as used at `now`, and raise it to `worth` if it is worth less.

        With `warm`, the part also drops out of the line to leave the device: see `cold`.
        """
        part.point = part.own_point or part.point or self.order.scores.expected
        part.own_point = None
        if now > part.used:
            part.used = now
        if worth > part.worth:
            part.worth = worth
        if warm:
            part.cold = 0
        # A locked part without a host copy waits in no queue.
        if part.host is not None or part.device_entry or part.host_entry or not part.locks:
            self.order.requeue(part)

    def expect(self, part: Part, now: int) -> None:
        """Make a part that a waiting request needs the last to be evicted."""
        if part.used <= now:  # A time in the future comes from a priority, and protects more.
            part.own_point = part.own_point or part.point
            part.point, part.used = self.order.scores.expected, now
        part.worth, part.cold = KEPT, 0
        self.order.requeue(part)

    def set_worth(self, part: Part, worth: int) -> None:
        """Change the part's worth without counting that as a use."""
        if worth != part.worth:
            part.worth = worth
            self.order.requeue(part)

    def set_points(self, part: Part, point: Point | None, own: Point | None, used: int) -> None:
        """Score the part by `point`, as used at the time `used`. It may later return to `own`."""
        part.point, part.own_point, part.used = point, own, used
        if part.device_entry or part.host_entry:
            self.order.requeue(part)

    def clear_points(self, part: Part) -> None:
        """Forget the points of a part that is in neither tier, and so has no score."""
        part.point = part.own_point = None

    def make_cold(self, part: Part) -> None:
        """Put the part last in the line to leave the device."""
        part.cold = self._next_in_line()
        self.order.requeue(part)

    # The part's place

    def set_device(self, part: Part, pages: Handles | None, restore: Restore | None = None) -> None:
        """Put the part in these device pages, which `restore` may still have to fill."""
        part.device, part.restore = pages, restore
        if restore is not None:
            restore.parts.append(part)
        if restore is None or part.locks:  # A restore is about to lock its parts, with a `use`.
            self.order.requeue(part)

    def set_host(
        self, part: Part, extents: tuple[Extent, ...] | None, backup: Backup | None = None
    ) -> None:
        """Put the part in these host pages, which `backup` may still have to fill."""
        part.host, part.backup = extents, backup
        if extents is None:
            part.guard = None
        self.order.requeue(part)

    def set_guard(self, part: Part, guard: WriteGuard | None) -> None:
        """Keep the part on the host for a write to storage. None lets the part leave again."""
        part.guard = guard
        if guard is not None:
            guard.parts.append(part)
        self.order.requeue(part)

    def claim(self, part: Part, claim: Claim) -> None:
        if claim not in part.claims:
            part.claims += (claim,)
            claim.parts.append(part)
            self.order.requeue(part)

    def end_claim(self, claim: Claim) -> None:
        while claim.parts:
            part = claim.parts.pop()
            part.claims = tuple(other for other in part.claims if other is not claim)
            self.order.requeue(part)

    # Splits and joins

    def split(self, bottom: Part, upper: Node) -> Part:
        """Return a part for `upper`, which has just been split off the top of `bottom`'s node."""
        top = Part(upper, bottom.component, locks=bottom.locks, claims=bottom.claims)
        top.backup, top.restore, top.guard = bottom.backup, bottom.restore, bottom.guard
        top.used, top.worth, top.cold = bottom.used, bottom.worth, bottom.cold
        top.point, top.own_point = bottom.point, bottom.own_point
        for user in (top.backup, top.restore, top.guard, *top.claims):
            if user is not None:
                user.parts.append(top)
        pages = upper.end - upper.start
        if bottom.device is not None:
            top.device, bottom.device = bottom.device[:pages].copy(), bottom.device[pages:].copy()
        if bottom.host is not None:
            top.host, bottom.host = split_extents(bottom.host, pages)
        self.order.requeue(top)
        self.order.requeue(bottom)
        return top

    def join(self, top: Part, bottom: Part, used: int) -> None:
        """Give `bottom` the pages of `top`, after their nodes have been joined."""
        bottom.used, bottom.worth = used, min(top.worth, bottom.worth)
        if top.device is not None and bottom.device is not None:
            bottom.device = np.concatenate([top.device, bottom.device])
        if top.host and bottom.host:
            seam = join_extents((top.host[-1], bottom.host[0]))
            bottom.host = top.host[:-1] + seam + bottom.host[1:]
        self.order.dequeue(top)
        self.order.requeue(bottom)
