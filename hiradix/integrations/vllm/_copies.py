"""Takes each copy from its plan to the last worker's report, and keeps a backup's sources alive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hiradix._base.keys import Key
from hiradix._base.plans.copies import CopyPlan
from hiradix._runtime.canary import Heads, page_heads
from hiradix.integrations.vllm._bundles import Blocks
from hiradix.integrations.vllm._messages import CopyOrder, CopyReport


@dataclass(eq=False)
class _Copy:
    pinned: list[Any] = field(default_factory=list)
    """A backup's source blocks."""
    watched: list[tuple[Any, Any]] = field(default_factory=list)
    """Sources that keep their place in vLLM's order of eviction instead, with their hashes."""
    reports: list[CopyReport] = field(default_factory=list)


class Copies:
    """`pool` is vLLM's `BlockPool`. A copy has ended once all `workers` report it."""

    def __init__(self, pool: Any, workers: int, page_size: int, *, canary: bool) -> None:
        self._pool, self._workers, self._size, self._canary = pool, workers, page_size, canary
        self.in_flight: dict[int, _Copy] = {}
        self._plans: list[CopyPlan] = []
        self._orders: list[CopyOrder] = []
        self._fence = 0

    def submit(self, plan: CopyPlan) -> None:
        """For the planner. `restore` or `back_up` follows, with the request that it was for."""
        self._plans.append(plan)

    def restore(self, request: Any, key: Key, blocks: Blocks, end: int) -> int:
        """Order the restore that was just planned for the pages before `end`. Returns its id."""
        (order,) = self._order(request, key, blocks, end)
        self.in_flight[order.plan.id] = _Copy()
        return order.plan.id

    def back_up(self, request: Any, key: Key, blocks: Blocks, end: int, *, pin: bool) -> None:
        """Order the backups that were just planned for the pages before `end`."""
        for _, plan, _ in self._order(request, key, blocks, end):
            ids = [id_ for transfer in plan.transfers for id_ in transfer.handles.tolist()]
            sources = [self._pool.blocks[id_] for id_ in ids]
            if pin:
                self._pool.touch(sources)
                self.in_flight[plan.id] = _Copy(pinned=sources)
            else:
                self.in_flight[plan.id] = _Copy(watched=[(b, b.block_hash) for b in sources])

    def fence_reused_sources(self) -> None:
        """This step may write to the watched blocks that vLLM has given to a request."""
        for id_, copy in self.in_flight.items():
            if any(block.ref_cnt or block.block_hash != hash_ for block, hash_ in copy.watched):
                self._fence, copy.watched = max(self._fence, id_), []

    def take_orders(self) -> tuple[tuple[CopyOrder, ...], int]:
        """A step's orders, and its fence."""
        taken = tuple(self._orders), self._fence
        self._orders, self._fence = [], 0
        return taken

    def complete(self, reports: Iterable[CopyReport]) -> Iterator[list[CopyReport]]:
        """All workers' reports of each copy that has now ended."""
        for report in reports:
            copy = self.in_flight[report.result.id]
            copy.reports.append(report)
            if len(copy.reports) == self._workers:
                self._unpin(self.in_flight.pop(report.result.id))
                yield copy.reports

    def pins_free_blocks(self) -> bool:
        """Whether a backup is all that keeps some block from being free."""
        return any(block.ref_cnt == 1 for copy in self.in_flight.values() for block in copy.pinned)

    def unpin(self) -> bool:
        """Give vLLM the sources of all backups back, and make its next forward wait for them."""
        pinning = {id_: copy for id_, copy in self.in_flight.items() if copy.pinned}
        for copy in pinning.values():
            self._unpin(copy)
        self._fence = max([self._fence, *pinning])
        return bool(pinning)

    def _order(self, request: Any, key: Key, blocks: Blocks, end: int) -> list[CopyOrder]:
        orders = [
            CopyOrder(request.request_id, blocks.for_workers(plan), self._heads(key, plan, end))
            for plan in self._plans
        ]
        self._plans.clear()
        self._orders += orders
        return orders

    def _heads(self, key: Key, plan: CopyPlan, end: int) -> tuple[Heads, ...]:
        """A position picks both a block and its head, so the canary also checks the plan."""
        if not self._canary:
            return ()
        heads = page_heads(key, self._size, 0, end)
        return tuple(heads[transfer.handles - 1] for transfer in plan.transfers)

    def _unpin(self, copy: _Copy) -> None:
        self._pool.free_blocks(reversed(copy.pinned))  # vLLM evicts the ends of prefixes first.
        copy.pinned = []
