"""What the planner asks of an order of eviction, and the plainest answer."""

from __future__ import annotations

from typing import Literal, get_args

from hiradix._base.errors import InvalidArgumentError
from hiradix._planner.request import Request
from hiradix._planner.tree.queue import Scores

Eviction = Literal["learned", "lru"]


def require_eviction(eviction: object, name: str = "eviction") -> None:
    if eviction not in get_args(Eviction):
        raise InvalidArgumentError(f"{name} must be 'learned' or 'lru', got {eviction!r}")


class Policy(Scores):
    """It scores all parts alike, so the least recently used go first."""

    def admitted(self, request: Request, again: bool, clock: int, slack: int) -> int:
        """Give the request, which is about to run, its `points`. `clock` is that of the holds.

        Returns a page to which an earlier request came with it, though the tree may not know.
        """
        return 0

    def forked(self, request: Request, fork: Request) -> None:
        """The `fork` goes on from where the admitted request is."""

    def ended(self, request: Request) -> None:
        """The admitted request has published all that it will."""
