"""Drops the prefixes that no request has used for the `ttl`.

Time counts in periods, so that the tree is searched only when a new one begins. A prefix goes up to
one period before its `ttl` is over, and never after it.
"""

from __future__ import annotations

from hiradix._base.layout import FULL
from hiradix._planner.residency import Residency
from hiradix._planner.tree.node import Node

PERIODS_IN_A_TTL = 16


class Expiry:
    """Without a `ttl`, the period stays 0 and nothing expires."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self.ttl: float | None = None
        self.period = 0

    def is_due(self, seconds: float) -> bool:
        """Whether a new period has begun by this time."""
        return self._period_at(seconds) > self.period

    def has_expired(self, used: int) -> bool:
        return self.period - used >= PERIODS_IN_A_TTL

    def note_use(self, tip: Node, period: int | None = None) -> None:
        """Count the path to `tip` as used now, or in an earlier `period`."""
        for node in tip.ancestry() if self.ttl else ():
            node.last_use = max(node.last_use, self.period if period is None else period)

    def expire(self, seconds: float) -> None:
        """Begin the period of this time. What a request holds stays, as it is in use."""
        self.period = max(self.period, self._period_at(seconds))
        roots = self._residency.radix.roots.values()
        nodes = [node for root in roots for node in root.children.values()]
        for node in nodes:
            if self.has_expired(node.last_use) and not node.parts[FULL].locks:
                self._residency.discard(node)
            else:
                nodes += node.children.values()

    def _period_at(self, seconds: float) -> int:
        return int(seconds * PERIODS_IN_A_TTL / self.ttl) if self.ttl else 0
