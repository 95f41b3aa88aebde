"""The slots through which a request of the library carries its recurrent state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hiradix._base.plans.copies import Handles

SLOTS = 3
"""A request owns three slots: one that a step reads, one that it writes, and one for the state at
the last page boundary."""


@dataclass(eq=False, slots=True)
class StateSlots:
    """One request's slots in one recurrent component.

    A step reads one slot and writes another, so a cached state is never written, and a step that is
    cancelled leaves the request's state as it was.
    """

    component: int
    own: list[int]
    source: int
    """The slot with the state after the request's tokens: its own, the tree's, or the empty 0."""
    saved: int = 0
    """The request's own slot with the state after `saved_page` pages, not yet offered."""
    saved_page: int = 0

    @property
    def target(self) -> int:
        """The slot that the next step writes."""
        return next(slot for slot in self.own if slot != self.source and slot != self.saved)

    def handles(self) -> Handles:
        return np.array(self.own, np.int32)

    def advance(self, page: int) -> None:
        """Commit a step that ended after `page` whole pages, or within a page if that is 0."""
        self.source = self.target
        if page:
            self.saved, self.saved_page = self.source, page
