"""The planner's records of storage. Storage only fills host pages, and nothing waits for it."""

from __future__ import annotations

from collections.abc import Callable

from hiradix._base.keys import Key, Namespace, covers
from hiradix._base.plans.storage import StoragePlan
from hiradix._planner.expiry import Expiry
from hiradix._planner.holds import Holds
from hiradix._planner.scope import operation
from hiradix._planner.storage_tier.fetches import Fetches
from hiradix._planner.storage_tier.jobs import Jobs
from hiradix._planner.storage_tier.saves import Saves


class StorageTier:
    """Sends plans to `submit`, for fetches and saves of at least `least` pages."""

    def __init__(
        self,
        holds: Holds,
        expiry: Expiry,
        submit: Callable[[StoragePlan], None],
        span: int,
        least: int,
    ) -> None:
        residency = holds.residency
        self.scope, self.jobs = residency.scope, Jobs(residency.stats, submit)
        self.fetches = Fetches(holds, expiry, self.jobs, span, least)
        self.saves = Saves(residency, self.jobs, span, least, self.fetches.end_computed)

    @property
    def pending(self) -> int:
        return len(self.fetches.running) + self.saves.pending + len(self.jobs.in_flight)

    @operation
    def flush(self, namespace: Namespace | None = None) -> None:
        """Keep the namespace's running reads out of the tree, and start no more of its writes."""

        def dropped(key: Key) -> bool:
            return not namespace or covers(namespace, key.root)

        self.fetches.flush(dropped)
        self.saves.flush(dropped)
