"""Takes a server's requests through the planner. Read this first, then `server.py`.

    a request   arrive ─▶ match ... ─▶ admit ─▶ advance ... ─▶ finish
                            ▲                      │
                            └─────── preempt ◀─────┘
    a step      any of those ─▶ end_step ─▶ the workers run it ─▶ retire, take_answers

The server calls a restore a load. It admits a request with a hit on the host twice: before the
load and after it. Arguments and results are in tokens, but the planner's positions are in pages.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hiradix._base.errors import CopyError, CorruptionError, HiradixError, InvariantError, Violation
from hiradix._base.keys import Key, Namespace
from hiradix._base.layout import FULL
from hiradix._base.options import Eviction
from hiradix._base.plans.copies import ArenaShape, CopyResult, merge_results
from hiradix._base.plans.orders import AdapterReport, Answer, CopyReport, DeletionReport, StepOrders
from hiradix._base.plans.storage import StoragePlan, StorageResult, Write, merge_storage_results
from hiradix._base.stats import Capacity
from hiradix._planner.frontends.host_only.adapters import Adapters
from hiradix._planner.frontends.host_only.bundles import BlockTables, Bundles
from hiradix._planner.frontends.host_only.copies import OrderedCopies, PageHeads
from hiradix._planner.frontends.host_only.deletions import Deletions, OnEnd
from hiradix._planner.frontends.host_only.doubt import Doubt
from hiradix._planner.frontends.host_only.reports import Reports
from hiradix._planner.frontends.host_only.server import ServerCache, ServerRequest, StateBlocks
from hiradix._planner.frontends.host_only.staleness import Staleness
from hiradix._planner.frontends.waiting import Patience, WaitingFetches
from hiradix._planner.owners.host_only import HostOnlyOwner
from hiradix._planner.owners.loans import Loans
from hiradix._planner.planner import Planner
from hiradix._planner.request import Request
from hiradix._planner.tree.node import Node, Part
from hiradix._planner.tree.radix import Lookup


class Load(NamedTuple):
    """A request's tokens [start, end) on their way to the device. They lie on the path to `tip`."""

    request: ServerRequest
    start: int
    end: int
    tip: Node


class HostOnlyFrontend:
    """`digests` has the digest of each worker's weights, by rank, and a worker has room for so
    many `adapters`. `heads` turns the canary on."""

    def __init__(
        self,
        cache: ServerCache,
        bundles: Bundles,
        shape: ArenaShape,
        digests: Mapping[int, str],
        *,
        pack: bool,
        eviction: Eviction,
        ttl: float | None = None,
        adapters: int = 0,
        heads: PageHeads | None = None,
        logger_name: str = "hiradix",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._cache, self._bundles, self._size = cache, bundles, bundles.layout.page_size
        self._logger, self._clock = logging.getLogger(logger_name), clock
        self._copies = OrderedCopies(cache, len(digests), self._size, heads)
        self.planner = planner = Planner(
            bundles.layout,
            HostOnlyOwner(),
            shape,
            self._copies.submit,
            pack=pack,
            members=[len(members) for members in bundles.members],
            eviction=eviction,
        )
        planner.set_ttl(ttl)
        self._loans: Loans[ServerRequest] = Loans(planner, cache.pages)
        self._doubt, self._staleness = Doubt(digests), Staleness()
        self._fetches = WaitingFetches(planner, Patience())
        self._storage_plans: list[StoragePlan] = []
        self._storage_reports = Reports[StorageResult](len(digests))
        self._deletions = Deletions(len(digests))
        self._adapters = Adapters(adapters, len(digests), self._name_adapter, self._drop_label)
        self._announced: set[tuple[str, str]] = set()
        self._has_held_back = False
        self.requests: dict[Hashable, ServerRequest] = {}
        """The requests that have arrived and not finished, by name."""
        self.loads: dict[int, Load] = {}
        """The restores in flight, by id."""
        self.on_new_pages: Callable[[Key], None] | None = None
        """A callback that gets each key whose pages may just have entered the tree."""

    def attach_storage(self, span: int, patience: Patience) -> None:
        """Start to use storage. No request may have arrived yet."""
        self.planner.attach_storage(self._storage_plans.append, span, patience.prefetch_threshold)
        self._fetches = WaitingFetches(self.planner, patience)

    @property
    def busy(self) -> bool:
        """Whether the server must take steps even without requests."""
        return bool(self._copies.in_flight or self.planner.storage_pending or self._deletions)

    @property
    def in_doubt(self) -> bool:
        """Whether the weights may have changed, so that no cache may give a hit."""
        return bool(self._doubt)

    def capacity(self) -> Capacity:
        is_on = self.planner.storage and self._doubt.weights and not self.planner.stats.violations
        return replace(self.planner.capacity(), storage_on=bool(is_on))

    # A request

    def arrive(self, request: ServerRequest) -> None:
        self.planner.pass_time(self._clock())
        self.requests[request.name] = request
        if request.key.root[0] in self._deletions.barred:
            self._outdate([request])
        if request.lora:
            self._adapters.arrive(request, request.lora)
        else:
            self._expect(request)

    def holds_back(self, request: ServerRequest) -> bool:
        """Whether the request's weights are not known yet, so that no cache may give it a hit."""
        lora = request.lora
        return self.in_doubt or bool(lora and self._adapters.must_wait(request, lora))

    def host_hit(self, request: ServerRequest, local: int) -> int | None:
        """Return the tokens that the host adds to the server's `local` hit, or None if the server
        should ask again later. This changes nothing in the planner."""
        if not self._may_load(request):
            return 0
        if self._fetches.must_wait(request.name, self._clock(), local):
            return None
        found = self._look_up(request)
        if self.planner.must_wait(found, local // self._size):
            return None
        return max(0, found.hit * self._size - local)

    def match(self, request: ServerRequest, local: int) -> int | None:
        """Return the `host_hit` of a request that the server is ready to admit."""
        if self._doubt:
            self._has_held_back = True
        if self.holds_back(request):
            if request.lora and not (request.may_load() or request.outdated):
                self._outdate([request])  # A server makes no request wait that cannot load.
            return None
        request.local, request.fetched = local, self._fetches.fetched(request.name)
        return self.host_hit(request, local)

    def wanted_states(self, request: ServerRequest) -> list[int] | None:
        """Return the lengths at which a new request's prefill should leave a state, or None if the
        host takes no states from it. A server must know them before the request's first step."""
        if request.preemptions is not None or not self._is_cached(request):
            return None
        key, planner = request.key, self.planner
        snapshots = planner.retention.snapshots(len(key.tokens), planner.match(key))
        return [snapshot.page * self._size for snapshot in snapshots]

    def admit(self, request: ServerRequest, external: int, preemptions: int = 0) -> bool:
        """Admit a request, start to load `external` tokens, and return whether a new life began.

        The request must have blocks for those tokens. `preemptions` is its count so far.
        """
        self._fetches.leave(request.name, self._clock())
        if request.adapter is not None:
            self._staleness.use_adapter(request.adapter)
        if external or request.preemptions != preemptions:
            self._end_life(request)
        if request.life is not None or not self._is_cached(request):
            return False
        planner, found = self.planner, self._look_up(request)
        start = found.hit - external // self._size
        life = Request(request.key, found, request.hints, end=start)
        tables = BlockTables(self._bundles, request.tables)
        targets = planner.owner.targets(life, tables.read) if external else None
        if refusal := planner.restore(life, targets=targets):
            raise InvariantError(f"the server loads a hit that it was not given: {refusal.reason}")
        served = _served(found, request.local // self._size, external // self._size)
        planner.admit(life, request.preemptions is not None, served, request.name)
        request.life, request.preemptions = life, preemptions
        if external:
            tip = life.hold.tip
            load = Load(request, start * self._size, tip.end * self._size, tip)
            self.loads[self._copies.restore(request, tables, tip.end)] = load
        return True

    def due(self, request: ServerRequest) -> int:
        """Return the token before which `advance` backs up nothing unless a state is offered."""
        return self.planner.owner.due(request.life) if request.life else 0

    def advance(
        self, request: ServerRequest, reached: int | None, offered: Mapping[int, StateBlocks]
    ) -> None:
        """Back up what is due, as this step computes up to token `reached`, or nothing if None.

        The server has `offered` these states, by page, in this step or an earlier one.
        """
        if (life := request.life) is None:
            return
        if reached is None:
            reached = max(offered, default=0) * self._size
        else:
            request.computing = True
        if request.computing and (offered or reached >= self.planner.owner.due(life)):
            self.save(request, reached, offered)

    def save(
        self, request: ServerRequest, reached: int, offered: Mapping[int, StateBlocks]
    ) -> None:
        """Give the host the running request's KV up to `reached` now, whether it is due or not."""
        life = request.life
        assert life is not None
        request.catch_up()
        # Beyond the known tokens lie drafts, and tokens that a step in flight will sample.
        end = min(reached, len(request.key.tokens)) // self._size
        self._publish(request, life, BlockTables(self._bundles, request.tables), end)
        if self.planner.geometry.states:
            hit = request.local // self._size
            request.last_state = {life.end: request.state_blocks(life.end)}
            states = {hit: request.state_blocks(hit), **request.last_state, **offered}
            self._save_states(request, states)

    def preempt(self, request: ServerRequest, preemptions: int) -> None:
        """End the life that the server preempted in this step, unless `admit` already has.

        The request is back in the queue, so storage may fetch what the host loses of it.
        """
        if request.preemptions != preemptions:
            self._save_states(request, request.last_state)
            self._end_life(request)
            if self._may_load(request):
                self._prefetch(request)

    def finish(self, request: ServerRequest, reached: int) -> None:
        """End a request that has KV up to `reached`. The server must not have freed its blocks."""
        self.planner.pass_time(self._clock())
        del self.requests[request.name]
        self._fetches.leave(request.name, self._clock())
        if request.lora:
            self._adapters.leave(request, request.lora)
        if request.computing:
            self.save(request, reached, {})
        life = request.life
        self._end_life(request)
        if life is not None:
            self._loans.lend(life, request, partial(self._cached_blocks, request))
        self.planner.forget(request.name)

    # A step

    def end_step(self, has_requests: bool) -> StepOrders:
        """Return the workers' orders. The server must have allocated all blocks for the step."""
        self.planner.pass_time(self._clock())
        adapters = self._adapters.take_orders()
        self._copies.fence_reused_sources()
        self._reclaim()
        if self.planner.storage_pending:
            self.planner.advance_storage(())
        plans = tuple(map(self._bundles.for_workers, self._storage_plans))
        self._storage_plans.clear()
        needs_answer = has_requests or self._has_held_back or adapters
        question = self._doubt.question() if needs_answer else 0
        self._has_held_back = False
        deletions = self._deletions.take_orders(self._plans_in_flight())
        copies, weights = self._copies.take_orders(), self._doubt.weights
        return StepOrders(*copies, plans, weights, question, deletions, adapters)

    def retire(
        self, reports: Iterable[CopyReport], stored: Iterable[StorageResult] = ()
    ) -> list[Violation]:
        """Take in the workers' reports of copies and of storage. Returns what the canary found."""
        violations: list[Violation] = []
        if ended := list(self._copies.complete(reports)):
            self.planner.retire([self._end_copy(of_one_copy, violations) for of_one_copy in ended])
        if results := [*map(merge_storage_results, self._storage_reports.complete(stored))]:
            self._advance_storage(results)
        return violations

    # A tenant

    def delete_tenant(self, salt: str, on_end: OnEnd) -> None:
        """Drop the salt's KV from memory now, and from storage in the steps that follow.

        No cache takes anything from the tenant's present requests, or from those that arrive
        before a deletion has succeeded. They run on with the KV that they have.
        """
        self._outdate(request for request in self._live() if request.key.root[0] == salt)
        self._cache.forget_namespace(namespace := Namespace(salt))
        self.planner.flush(namespace)
        self._deletions.begin(salt, self._plans_in_flight(), on_end)

    def take_deletions(self, reports: Iterable[DeletionReport]) -> None:
        self._deletions.take(reports)

    # The weights

    def doubt_weights(self, encoded_media: Iterable[Hashable] | None = None) -> None:
        """Note that the weights may change, while the encoder's cache has `encoded_media`."""
        if encoded_media is not None:
            self._staleness.note_encoded(encoded_media)
        self.doubt_adapters()
        self._doubt.begin()

    def take_answers(self, answers: Sequence[Answer]) -> None:
        if self._doubt.take(answers):
            self._logger.info(
                "hiradix: the weights have changed, so nothing that was cached is served"
            )
            self.flush()
            self._fail_unsent_plans()
            self._staleness.weights_changed()
            self._outdate(request for request in self._live() if request.has_kv())
            self._cache.forget()
        for request in self.requests.values() if answers else ():
            if not request.has_kv() and self._may_load(request):
                self._prefetch(request)

    def doubt_adapters(self) -> None:
        """Note that the workers may load or remove adapters before the next step."""
        self._adapters.doubt()

    def take_adapters(self, reports: Iterable[AdapterReport]) -> None:
        """Call this before `retire`, which may store KV that these reports show to be wrong."""
        self._adapters.take(reports)

    def load_adapter(self, name: str | bytes) -> None:
        """Drop the adapter's KV, because the server is about to load weights under its name."""
        if self._staleness.load_adapter(name):
            self.planner.flush(Namespace(adapter=name))

    def reset(self, reset_server: Callable[[], bool], *, zeroes_blocks: bool) -> bool:
        """Try to empty the server's cache, which the server refuses while any block is in use.

        A server that `zeroes_blocks` does so before any fence, and may spoil a backup in flight.
        """
        if self._copies.let_go() and zeroes_blocks:
            self.flush()
        self._doubt.begin()
        if was_reset := reset_server():
            # The reset may be for an adapter's new weights, which no digest shows.
            for name in self._staleness.reset():
                self.planner.flush(Namespace(adapter=name))
        return was_reset

    def flush(self) -> None:
        self.planner.flush()
        self._loans.forget()

    def _live(self) -> list[ServerRequest]:
        """Return the requests that can still add to the server's cache, as an aborted load does."""
        aborted = (load.request for load in self.loads.values())
        return [*self.requests.values(), *(r for r in aborted if r.name not in self.requests)]

    def _outdate(self, requests: Iterable[ServerRequest]) -> None:
        for request in requests:
            request.outdated = True
            request.hide()

    def _plans_in_flight(self) -> Collection[int]:
        return self.planner.storage.jobs.in_flight if self.planner.storage else ()

    def _name_adapter(self, request: ServerRequest, content: str | None) -> None:
        assert request.lora is not None
        if content is None:
            self._outdate([request])
            return
        request.label = label = request.lora.label
        salt, _, *rest = request.key.root
        request.key.root = (salt, content, *rest)
        if (label, content) not in self._announced:
            self._announced.add((label, content))
            self._logger.info("hiradix: the LoRA adapter %s is %s in storage", label, content)
        self._expect(request)

    def _drop_label(self, label: str, former: str | None) -> None:
        """Drop the KV of an adapter whose weights have changed, or may have."""
        self._outdate(r for r in self._live() if r.label == label and not r.outdated)
        self._cache.forget_namespace(Namespace(adapter=label))
        if former is not None:
            self.planner.flush(Namespace(adapter=former))
            self._loans.forget()  # They would be reclaimed from the new weights' blocks.

    def _expect(self, request: ServerRequest) -> None:
        if self._may_load(request):
            self.planner.expect(request.key)
            self._prefetch(request)

    def _is_cached(self, request: ServerRequest) -> bool:
        if request.lora and request.label is None:
            return False
        return request.cacheable and not (request.outdated or self._staleness.is_stale(request))

    def _may_load(self, request: ServerRequest) -> bool:
        return self._is_cached(request) and request.may_load()

    def _look_up(self, request: ServerRequest) -> Lookup:
        request.catch_up()
        return self.planner.match(request.key, request.limit)

    def _prefetch(self, request: ServerRequest) -> None:
        """Start the request's fetch, unless the weights are in doubt: `take_answers` then does."""
        if self.planner.storage and request.hints.store and not self._doubt:
            request.catch_up()
            self._fetches.arrive(request.name, request.key, self._clock())

    def _end_life(self, request: ServerRequest) -> None:
        if request.life is not None:
            self.planner.finish(request.life)
            self.planner.release(request.life)
        request.life, request.computing, request.last_state = None, False, {}

    def _publish(
        self, request: ServerRequest, life: Request, tables: BlockTables, end: int
    ) -> None:
        if pages := self.planner.owner.computed(life, end, tables.read):
            self.planner.publish(life, pages)
            if self.on_new_pages:
                self.on_new_pages(request.key)
        self._copies.back_up(request, tables, end)

    def _save_states(self, request: ServerRequest, states: Mapping[int, StateBlocks]) -> None:
        """Offer the planner those of `states`, by page, that the blocks really have."""
        tables = BlockTables(self._bundles, request.tables)
        for page in sorted(states):
            if request.life is not None and request.holds_state(page, states[page]):
                for component in self.planner.geometry.states:
                    slot = tables.read_state(component, page, states[page])
                    self.planner.snapshot(request.life, page, component, slot)
                    self._copies.back_up(request, tables, page)

    def _cached_blocks(self, request: ServerRequest, part: Part) -> list[int] | None:
        """Return the blocks in which the server's cache has the part, or None if it lacks any."""
        members, node = self._bundles.members[part.component], part.node
        blocks = [block for c in members for block in request.cached(c, node.start, node.end)]
        return blocks if all(blocks) else None

    def _reclaim(self) -> None:
        """Save lent pages again from the server's cache, before it gives their blocks away."""
        for life, request, end in self._loans.reclaim(self._cache.coldest() if self._loans else ()):
            if life.end < end:
                tables = BlockTables(self._bundles, partial(self._cached_tables, request))
                full = tables.read(life.end, end)[FULL].tolist()
                self._publish(request, life, tables, life.end + [*full, 0].index(0))

    def _cached_tables(self, request: ServerRequest, start: int, end: int) -> list[Sequence[int]]:
        return [request.cached(c, start, end) for c in self._bundles.components]

    def _end_copy(self, reports: Sequence[CopyReport], reported: list[Violation]) -> CopyResult:
        """Merge the workers' reports of a copy, and add their violations to `reported`."""
        result = merge_results([report.result for report in reports])
        violations = [violation for report in reports for violation in report.violations]
        for problem in filter(None, (result.error, *violations)):
            self._logger.error("hiradix: copy %d failed: %s", result.id, problem)
        self.planner.stats.violations += len(violations)
        reported += violations
        if load := self.loads.pop(result.id, None):
            error: HiradixError | None = None
            if result.error is not None:
                error, position = CopyError(f"a restore failed: {result.error}"), load.start
            elif violations:
                error = CorruptionError(violations)
                position = min(violation.expected_position for violation in violations)
            if error:  # Otherwise the request's next match would get the same pages.
                self.planner.condemn(load.tip, position // self._size, error)
                self._end_life(load.request)
            load.request.load_ended(load.end, error)
        return result

    def _fail_unsent_plans(self) -> None:
        """Fail the storage plans that the workers do not have yet. A plan runs under the weights of
        the step that carries it, so it would store old KV under the name of the new weights."""
        unsent = [plan for plan in self._storage_plans if not _cancels(plan)]
        self._storage_plans[:] = filter(_cancels, self._storage_plans)
        self.planner.advance_storage([StorageResult(plan.id, failed=True) for plan in unsent])

    def _advance_storage(self, results: Sequence[StorageResult]) -> None:
        if self.on_new_pages is None or (storage := self.planner.storage) is None:
            self.planner.advance_storage(results)
            return
        for result in results:
            key = storage.fetches.key_read_by(result.id)
            self.planner.advance_storage([result])
            if key is not None:
                self.on_new_pages(key)


def _cancels(plan: StoragePlan) -> bool:
    """Whether the plan only withdraws an earlier one, and so has no result of its own."""
    return not isinstance(plan, Write) and plan.cancel


def _served(found: Lookup, local: int, external: int) -> Lookup:
    """Return the hit as the counters see it, where the server's own cache is the device."""
    hit = local + external
    # A hit that the request may not use says nothing about what the cache lacks.
    stored, seen = (hit, hit) if found.hit > hit else (max(found.stored, hit), max(found.seen, hit))
    return found._replace(device_hit=local, hit=hit, stored=stored, seen=seen)
