"""The storage plans in flight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from hiradix._base.plans.copies import PLANES
from hiradix._base.plans.storage import Read, Search, StoragePlan, StorageResult, Write
from hiradix._base.stats import Stats, add_at_once

PLAN_BYTES = (128 << 20) // PLANES
"""The most bytes of one plane in a plan. A plan ends as a whole, so a long prefix takes several."""


def most_in_flight(capacity: int) -> int:
    """Return the bytes of a plane that all running reads may take. Writes may take as many again.

    That is enough to keep storage busy from one step to the next.
    """
    return min(capacity // 4, (2 << 30) // PLANES)


class Jobs:
    def __init__(self, stats: Stats, submit: Callable[[StoragePlan], None]) -> None:
        self.new_id = count(1).__next__
        self.in_flight: dict[int, tuple[StoragePlan, Callable[[StorageResult], None]]] = {}
        self.cancelled: set[int] = set()
        """The plans in flight whose results nobody needs."""
        self._stats, self._submit = stats, submit

    def start(self, plan: StoragePlan, on_end: Callable[[StorageResult], None]) -> None:
        self.in_flight[plan.id] = plan, on_end
        self._submit(plan)

    def cancel(self, id_: int) -> None:
        """Have the executors skip what they can of a search or a read. Its result still comes."""
        plan = self.in_flight[id_][0]
        assert isinstance(plan, Search | Read)
        if id_ not in self.cancelled:
            self.cancelled.add(id_)
            self._submit(replace(plan, cancel=True))

    def retire(self, result: StorageResult) -> None:
        plan, on_end = self.in_flight.pop(result.id)
        self.cancelled.discard(result.id)
        # A write without pages only asks what the store has.
        kind = "lookup" if isinstance(plan, Write) and not plan.pages else plan.lane
        counts: dict[str, float] = {"storage_errors": result.errors}
        if not result.failed:
            counts |= {f"storage_{kind}s": 1, f"storage_{kind}_seconds": result.seconds}
            if kind != "lookup":
                counts[f"storage_{kind}_bytes"] = result.stored_bytes
        add_at_once(self._stats, **counts)
        on_end(result)
