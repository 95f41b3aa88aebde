"""The calls that the vLLM integration makes, in its order. Positions are in pages.

There is one planner, and an executor and a canary for each rank.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

from hiradix._base.errors import CopyError, CorruptionError, HiradixError, Violation
from hiradix._base.keys import Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import PLANES, CopyPlan, CopyResult, Handles, merge_results
from hiradix._base.plans.host_pages import arena_shape
from hiradix._base.plans.storage import LANES, Reports, StoragePlan
from hiradix._planner.owners.host_only import HostOnlyOwner
from hiradix._planner.owners.loans import Loans
from hiradix._planner.planner import Planner
from hiradix._planner.recording.file import TraceFile
from hiradix._planner.recording.recorder import Recorder
from hiradix._planner.request import Request
from hiradix._planner.tree.node import Node, Part
from hiradix._runtime.canary import Canary, Heads, page_heads
from hiradix._runtime.shared_arena import memory_file
from hiradix._storage.encoding import Shard
from hiradix._storage.executor import FOUND_DAMAGE, StorageExecutor
from hiradix._transfer.executor import Executor
from hiradix._transfer.host.memory import HostMemory
from hiradix.testing._allocator import ServerPages
from hiradix.testing._internals import Internals
from hiradix.testing._model import Arrival
from hiradix.testing._oracle import require
from hiradix.testing._testbed import Testbed


@dataclass(eq=False)
class Ticket:
    """A request as the connector knows it. `tables` are the engine's, with 0 for a freed page."""

    request: Request
    tables: list[list[int]]
    loading: bool = False
    error: HiradixError | None = None
    """Why its load failed."""

    @property
    def saving(self) -> bool:
        """Not after a flush, nor after the loss of a page that it had saved."""
        return not self.request.hold.tip.dead


@dataclass(eq=False)
class _Order:
    """A copy, which pins its device pages. A load covers the path to `tip` from `start`."""

    plan: CopyPlan
    ticket: Ticket
    heads: list[Heads]
    tip: Node | None = None
    start: int = 0
    results: list[CopyResult] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)


class HostOnlyCache(Internals):
    _planner: Planner[HostOnlyOwner]

    def __init__(self, beds: Sequence[Testbed], pages: ServerPages, trace: Path | None) -> None:
        self._setup = setup = beds[0].setup
        self._beds, self._pages, self._size = beds, pages, setup.layout.page_size
        pools = [bed.server_pools() for bed in beds]
        shape = arena_shape(pools[0].layout, setup.host_bytes)
        with memory_file(shape.total_bytes) as file:
            hosts = [HostMemory(shape, file.path if setup.identical else None) for _ in beds]
        self._executors = [Executor(pools[b.rank], hosts[b.rank], engine=b.attach) for b in beds]
        self._canaries = [Canary(pools[b.rank], b.rank) for b in beds if setup.verify != "off"]
        self._plans: list[CopyPlan] = []
        self._orders: dict[int, _Order] = {}
        self.unsent: list[_Order] = []
        planner = Planner(
            pools[0].layout,
            HostOnlyOwner(),
            shape,
            self._plans.append,
            pack=setup.pack,
            eviction=setup.eviction,
        )
        self._loans: Loans[Ticket] = Loans(planner, 1 << 30)
        self._stores, self._reports = [], Reports(len(beds))
        for bed, host in zip(beds, hosts, strict=True) if setup.span else ():
            arena = pools[bed.rank].layout, host.bytes.numpy(), shape.plane_bytes
            shard = Shard(bed.rank, len(beds), 1 + setup.identical)
            self._stores.append(StorageExecutor(bed.storage(), *arena, shard, pack=setup.pack))
        if setup.span:
            planner.attach_storage(self._submit_to_stores, setup.span, 0)
        if trace:
            planner.recorder = Recorder(TraceFile(trace), self._size, {})
        super().__init__(planner, beds)

    def hit(self, prompt: list[int], namespace: Namespace, local: int) -> int | None:
        """For an engine that has `local` pages. None means ask again."""
        key = self._key(prompt, namespace)
        request = Request(key, self._planner.match(key), end=local)
        return None if self._planner.must_wait(request) else max(local, request.found.hit)

    def begin(self, arrival: Arrival, tables: list[list[int]], *, load_from: int | None) -> Ticket:
        planner, key = self._planner, self._key(arrival.prompt, arrival.namespace)
        found = planner.match(key)
        request = Request(key, found, end=found.hit if load_from is None else load_from)
        ticket, targets = Ticket(request, tables, loading=load_from is not None), None
        if load_from is not None:
            targets = planner.owner.targets(request, partial(self._tables, ticket))
        require(not planner.restore(request, targets=targets), "refusal", "a load was refused")
        planner.admit(request, arrival.again, None, arrival.name)
        if load_from is not None:
            (order,) = self._order(ticket, request.end)
            order.tip, order.start = request.hold.tip, load_from
        return ticket

    def save(self, ticket: Ticket, known: list[int], reached: int, *, last: bool = False) -> None:
        """The request has the tokens `known`, and its step ends at the token `reached`.

        A step that ends on a page boundary, and has no draft to reject, offers its states.
        """
        request, owner = ticket.request, self._planner.owner
        exact = 0 < reached <= len(known) and not reached % self._size
        states = self._setup.geometry.states if exact else ()
        if last or states or reached >= owner.due(request):
            request.key.extend(known[len(request.key.tokens) :])
            end = min(reached, len(known)) // self._size
            if pages := owner.computed(request, end, partial(self._tables, ticket)):
                self._planner.publish(request, pages)
            for c in states if end <= request.end else ():
                self._planner.snapshot(request, end, c, self._tables(ticket, end - 1, end)[c])
            self._order(ticket, end)

    def end(self, ticket: Ticket) -> None:
        if ticket.error is None:  # A failed load has ended its request.
            self._planner.finish(ticket.request)
            self._planner.release(ticket.request)

    def lend_and_reclaim(self, ticket: Ticket) -> None:
        """In between, the host drops a part. The engine still has the ended request's pages."""

        def blocks(part: Part) -> list[tuple[int, int]] | None:
            pages = ticket.tables[part.component][part.node.start : part.node.end]
            return [(part.component, page) for page in pages] if all(pages) else None

        self._loans.lend(ticket.request, ticket, blocks)
        self.evict_host(self._planner.radix.order.spare_host_bytes * PLANES + 1)
        for request, _, end in self._loans.reclaim((FULL, page) for page in ticket.tables[FULL]):
            if pages := self._planner.owner.computed(request, end, partial(self._tables, ticket)):
                self._planner.publish(request, pages)
            self._order(ticket, end)

    def forget(self, name: object) -> None:
        self._planner.forget(name)

    def send(self) -> None:
        """Start the copies that were ordered: a backup, once its forward is queued."""
        orders, self.unsent = self.unsent, []
        for order in orders:
            for rank, executor in enumerate(self._executors):
                if order.tip is None:
                    for canary, component, heads, pages in self._tagged(order, rank):
                        canary.seal_as(component, heads, pages)
                executor.submit(order.plan)

    def wait_for_loads(self) -> None:
        """Order the current stream after the loads, which no forward of vLLM's needs."""
        for executor in self._executors:
            executor.wait(max(self._orders, default=0), 0)

    def poll(self, *, backups: bool = False, loads: bool = False) -> list[Violation]:
        """Retire what every rank has reported, after waiting for all `backups` or `loads`."""
        violations: list[Violation] = []
        for rank, executor in enumerate(self._executors):
            ended = executor.finished("backup", wait=backups)
            for result in ended + executor.finished("restore", wait=loads):
                order = self._orders[result.id]
                order.results.append(result)
                if order.tip is not None and result.error is None:
                    for canary, component, heads, pages in self._tagged(order, rank):
                        canary.check_as(component, [heads], pages, read_bytes=True)
                        (verdict,) = canary.finished(wait=True)
                        order.violations += (finding.violation for finding in verdict.problems)
                if len(order.results) == len(self._executors):
                    self._retire(self._orders.pop(result.id))
                    violations += order.violations
        for store in self._stores if violations else ():
            store.turn_off(FOUND_DAMAGE)
        if self._planner.storage:
            reported = (r for store in self._stores for lane in LANES for r in store.finished(lane))
            self._planner.storage.advance(self._reports.complete(reported))
        if violations and self._setup.verify == "raise":
            raise CorruptionError(violations)
        return violations

    verdict = poll

    def synchronize(self) -> list[Violation]:
        violations = self.poll(backups=True, loads=True)
        for _ in range(200):
            if not self.capacity().storage_pending:
                break
            for store in self._stores:
                store.workers.pause()
            self.poll()
        return violations

    def flush(self) -> None:
        self._planner.flush()

    def storage_executors(self) -> Sequence[StorageExecutor]:
        return self._stores

    def close(self) -> None:
        if self._planner.recorder:
            self._planner.recorder.close()
        for store in self._stores:
            store.close()
        for executor in self._executors:
            executor.close()

    def _submit_to_stores(self, plan: StoragePlan) -> None:
        for store in self._stores:
            store.submit(plan)

    def _tables(self, ticket: Ticket, start: int, end: int) -> list[Handles]:
        """A component without buffers has no pages in vLLM."""
        pairs = zip(ticket.tables, self._setup.layout.components, strict=True)
        return [np.array(table[start:end], np.int32) * bool(c.buffers) for table, c in pairs]

    def _order(self, ticket: Ticket, end: int) -> list[_Order]:
        """Queue the plans that were just made for the request's pages before `end`."""
        orders = [_Order(plan, ticket, []) for plan in self._plans]
        self._plans.clear()
        for order in orders:
            self._orders[order.plan.id] = order
            for component, handles, _ in order.plan.transfers:
                pages = self._pages.share(component, handles.tolist())
                if self._canaries:
                    places = list(map(ticket.tables[component].index, pages))
                    order.heads.append(page_heads(ticket.request.key, self._size, 0, end)[places])
        self.unsent += orders
        return orders

    def _tagged(
        self, order: _Order, rank: int
    ) -> Iterator[tuple[Canary, int, Heads, torch.Tensor]]:
        for (component, pages, _), heads in zip(order.plan.transfers, order.heads, strict=False):
            yield self._canaries[rank], component, heads, self._beds[rank].upload(pages)

    def _retire(self, order: _Order) -> None:
        cause = (result := merge_results(order.results)).error
        self.live_stats.violations += len(order.violations)
        for component, handles, _ in order.plan.transfers:
            self._pages.give(component, handles.tolist())
        if order.tip is not None:
            order.ticket.loading = False
            if cause is not None or order.violations:
                error: HiradixError = CopyError(f"a restore failed: {cause}")
                page = order.start
                if cause is None:
                    error = CorruptionError(order.violations)
                    page = min(v.expected_position for v in order.violations) // self._size
                self._planner.condemn(order.tip, page, error)
                self.end(order.ticket)
                order.ticket.error = error
        self._planner.retire([result])
