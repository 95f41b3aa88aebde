"""The interface of an eviction policy, whose defaults are LRU."""

from __future__ import annotations

from hiradix._planner.request import Request
from hiradix._planner.tree.queue import Scores


class Policy(Scores):
    """Scores all parts alike, so that the least recently used go first."""

    def admitted(self, request: Request, again: bool, clock: int, slack: int) -> int:
        """Give a request that is about to run its resume `points`, at the planner's `clock`.

        Returns how many pages the request shares with an earlier one, even if the tree lost them.
        """
        return 0

    def forked(self, request: Request, fork: Request) -> None:
        """Note that `fork` goes on from where the admitted request is."""

    def ended(self, request: Request) -> None:
        """Note that the admitted request has published all that it will."""
