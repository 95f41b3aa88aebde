"""The slots through which a request of the library carries its recurrent state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hiradix._base.plans.copies import Handles

SLOTS = 3
"""A request owns so many: for a step to read, for it to write, and for the last page boundary."""


@dataclass(eq=False, slots=True)
class StateSlots:
    """A step reads one slot and writes another, so a cached state is never written, and a step
    that is cancelled leaves the request's state as it was."""

    component: int
    own: list[int]
    source: int
    """Has the state after the request's tokens. It is its own, the tree's, or the empty slot 0."""
    saved: int = 0
    """Its own slot with the state after `saved_page` pages, not yet offered to the tree."""
    saved_page: int = 0

    @property
    def target(self) -> int:
        return next(slot for slot in self.own if slot != self.source and slot != self.saved)

    def handles(self) -> Handles:
        return np.array(self.own, np.int32)

    def advance(self, page: int) -> None:
        """A step was committed. It ended after `page` whole pages, or within one if that is 0."""
        self.source = self.target
        if page:
            self.saved, self.saved_page = self.source, page
