"""Takes each copy from its plan to the last worker's report, and protects a backup's sources."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from hiradix._base.keys import Key
from hiradix._base.plans.copies import CopyPlan
from hiradix._base.plans.orders import CopyOrder, CopyReport, Heads
from hiradix._planner.frontends.host_only.bundles import BlockTables
from hiradix._planner.frontends.host_only.reports import Reports
from hiradix._planner.frontends.host_only.server import ServerCache, ServerRequest

PageHeads: TypeAlias = Callable[[Key, int, int, int], Heads]
"""The canary's `page_heads`, which is passed in because its module imports torch."""


@dataclass(eq=False, slots=True)
class _Ordered:
    """A copy in flight. A backup has `let_go` if its blocks are retained, or else `is_reused`."""

    let_go: Callable[[], None] | None = None
    is_reused: Callable[[], bool] | None = None


class OrderedCopies:
    """A copy has ended once all `workers` have reported it. Without `heads` the canary is off."""

    def __init__(
        self, cache: ServerCache, workers: int, page_size: int, heads: PageHeads | None
    ) -> None:
        self._cache, self._page_size, self._heads = cache, page_size, heads
        self._reports = Reports[CopyReport](workers)
        self.in_flight: dict[int, _Ordered] = {}
        self._plans: list[CopyPlan] = []
        self._orders: list[CopyOrder] = []
        self._fence = 0

    def submit(self, plan: CopyPlan) -> None:
        """Keep the planner's new plan until `restore` or `back_up` names its request."""
        self._plans.append(plan)

    def restore(self, request: ServerRequest, tables: BlockTables, end: int) -> int:
        """Order the restore that was just planned for the pages before `end`. Returns its id."""
        (plan,) = self._order(request, tables, end)
        self.in_flight[plan.id] = _Ordered()
        return plan.id

    def back_up(self, request: ServerRequest, tables: BlockTables, end: int) -> None:
        """Order the backups that were just planned for the pages before `end`.

        An ended request's free blocks are only watched, as retaining them would reorder eviction.
        """
        for plan in self._order(request, tables, end):
            if request.life is None:
                self.in_flight[plan.id] = _Ordered(is_reused=self._cache.watch(plan))
            else:
                self.in_flight[plan.id] = _Ordered(let_go=self._cache.retain(plan))

    def fence_reused_sources(self) -> None:
        """Make this step wait for each backup whose watched blocks have gone to a request."""
        for id_, copy in self.in_flight.items():
            if copy.is_reused and copy.is_reused():
                self._fence, copy.is_reused = max(self._fence, id_), None

    def let_go(self) -> bool:
        """Give the server all retained blocks back, and make its next step wait for their backups.

        Returns whether any blocks were retained.
        """
        retaining = [id_ for id_, copy in self.in_flight.items() if _let_go(copy)]
        self._fence = max([self._fence, *retaining])
        return bool(retaining)

    def take_orders(self) -> tuple[tuple[CopyOrder, ...], int]:
        """Return the orders and the fence that have been gathered for this step."""
        taken = tuple(self._orders), self._fence
        self._orders, self._fence = [], 0
        return taken

    def complete(self, reports: Iterable[CopyReport]) -> Iterator[list[CopyReport]]:
        """Take in reports, and yield all workers' reports of each copy that has now ended."""
        for of_one_copy in self._reports.complete(reports):
            _let_go(self.in_flight.pop(of_one_copy[0].id))
            yield of_one_copy

    def _order(self, request: ServerRequest, tables: BlockTables, end: int) -> Iterator[CopyPlan]:
        plans, self._plans = self._plans, []
        for plan in plans:
            heads: tuple[Heads, ...] = ()
            if self._heads:  # A position picks both block and tag, so the canary checks the plan.
                of_all_pages = self._heads(request.key, self._page_size, 0, end)
                heads = tuple(of_all_pages[transfer.handles - 1] for transfer in plan.transfers)
            self._orders.append(order := CopyOrder(request.name, tables.for_workers(plan), heads))
            yield order.plan


def _let_go(copy: _Ordered) -> bool:
    let_go, copy.let_go = copy.let_go, None
    if let_go:
        let_go()
    return let_go is not None
