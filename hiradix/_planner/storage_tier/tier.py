"""The planner's operations on storage. Storage only fills host pages, and nothing waits for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hiradix._base.keys import Key, Namespace, covers
from hiradix._base.plans.storage import StoragePlan, StorageResult
from hiradix._base.stats import Stats
from hiradix._planner.copies import CopyTracker
from hiradix._planner.holds import Holds
from hiradix._planner.residency import Residency
from hiradix._planner.scope import operation
from hiradix._planner.storage_tier.fetches import Fetches, StorageFetch
from hiradix._planner.storage_tier.jobs import Jobs
from hiradix._planner.storage_tier.saves import Saves


class StorageTier:
    """Sends plans to `submit`, for fetches and saves of at least `least_tokens`."""

    def __init__(
        self,
        residency: Residency,
        holds: Holds,
        copies: CopyTracker,
        stats: Stats,
        submit: Callable[[StoragePlan], None],
        span: int,
        least_tokens: int,
    ) -> None:
        self.scope, self.jobs = residency.scope, Jobs(stats, submit)
        least = max(1, residency.radix.geometry.pages_for(least_tokens))
        self.fetches = Fetches(residency, holds, self.jobs, stats, span, least)
        self.saves = Saves(
            residency, copies, self.jobs, stats, span, least, self.fetches.end_computed
        )

    @property
    def pending(self) -> int:
        return len(self.fetches.running) + self.saves.pending + len(self.jobs.in_flight)

    @operation
    def prefetch(self, key: Key, limit: int, awaited: bool) -> StorageFetch:
        """Start a fetch of at most `limit` pages. `Planner.prefetch` has the preconditions."""
        return self.fetches.begin(key, limit, awaited=awaited)

    @operation
    def end_fetch(self, fetch: StorageFetch) -> None:
        self.fetches.end(fetch)

    @operation
    def end_fetches(self) -> None:
        for fetch in list(self.fetches.running):
            self.fetches.end(fetch)

    @operation
    def advance(self, results: Iterable[StorageResult], checks: range = range(0)) -> None:
        """Do the work of `Planner.advance_storage`, which may evict from the host."""
        for result in results:
            self.jobs.retire(result)
        self.fetches.advance()
        self.saves.advance(checks)

    def abandon(self) -> None:
        """Tell whoever waits for a fetch that it has ended, without touching the other records."""
        for fetch in self.fetches.running:
            fetch.ready = True

    @operation
    def flush(self, namespace: Namespace | None = None) -> None:
        """Keep the namespace's running reads out of the tree, and start no more of its writes."""

        def dropped(key: Key) -> bool:
            return not namespace or covers(namespace, key.root)

        self.fetches.flush(dropped)
        self.saves.flush(dropped)
