"""The connector's half in the scheduler: takes vLLM's requests through the planner's life."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from hiradix._base.errors import CopyError, CorruptionError, HiradixError, InvariantError, Violation
from hiradix._base.keys import Key, Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import merge_results
from hiradix._base.plans.objects import span_pages
from hiradix._base.plans.storage import Reports, StoragePlan, StorageResult
from hiradix._base.stats import Capacity
from hiradix._planner.frontends.waiting import Patience, WaitingFetches
from hiradix._planner.owners.host_only import HostOnlyOwner
from hiradix._planner.owners.loans import Loans
from hiradix._planner.planner import Planner
from hiradix._planner.request import Request
from hiradix._planner.storage_tier.tier import StorageTier
from hiradix._planner.tree.node import Hints, Node
from hiradix._planner.tree.radix import Lookup
from hiradix.integrations.vllm._adapters import Adapters, adapter_name
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._bundles import Blocks, Bundles
from hiradix.integrations.vllm._copies import Copies
from hiradix.integrations.vllm._device_cache import DeviceCache
from hiradix.integrations.vllm._doubt import Doubt
from hiradix.integrations.vllm._encoded_media import EncodedMedia
from hiradix.integrations.vllm._events import Events
from hiradix.integrations.vllm._keys import RequestKey, cacheable, catch_up, key_for
from hiradix.integrations.vllm._messages import Answer, CopyReport, StepOrders
from hiradix.integrations.vllm._options import Options
from hiradix.integrations.vllm._room import Room
from hiradix.integrations.vllm._sharing import Load, Sharing
from hiradix.integrations.vllm._states import StateBlocks, States, steer

logger = logging.getLogger("vllm.hiradix")


@dataclass(eq=False)
class _Tracked:
    theirs: Any
    key: Key
    life: Request | None = None
    """From its admission until it ends or is preempted."""
    preemptions: int | None = None
    """vLLM's count when the last life began."""
    computing: bool = False
    """It has been in a forward. Until then, vLLM counts what any connector has yet to load."""
    local: int = 0
    """The tokens that vLLM's own cache had when it last looked."""
    fetched: range = range(0)
    """The tokens that storage had brought by then."""
    stops: list[int] = field(default_factory=list)
    """The tokens at which its prefill has yet to leave a state."""
    last_state: dict[int, StateBlocks] = field(default_factory=dict)
    """The blocks for its last published page. They get their hash if vLLM preempts it."""
    reclaimed: bool = False
    """It has ended, and its pages are saved again from vLLM's own cache."""


class _Restore(NamedTuple):
    request: _Tracked
    tip: Node
    load: Load


class Scheduler:
    """`manager` is vLLM's `KVCacheManager`."""

    def __init__(
        self, block_map: BlockMap, options: Options, manager: Any, doubt: Doubt, drafts: int
    ) -> None:
        self.doubt, workers = doubt, doubt.workers
        self._verify, self._size = options.verify, block_map.layout.page_size
        self.copies = Copies(manager.block_pool, workers, self._size, canary=self._verify != "off")
        self._bundles, arena = Bundles(block_map), block_map.arena(options.host_memory)
        self.planner = Planner(
            self._bundles.layout,
            HostOnlyOwner(),
            arena,
            self.copies.submit,
            pack=options.pack,
            members=[len(members) for members in self._bundles.members],
            eviction=options.eviction,
        )
        self._manager = manager
        self._requests: dict[str, _Tracked] = {}
        self._restores: dict[int, _Restore] = {}
        self._room, self._sharing = Room(manager, drafts), Sharing(manager, self._size)
        self._states = States(manager, self._size) if self.planner.geometry.states else None
        self._device = DeviceCache(manager, self._bundles)
        self._loans: Loans[_Tracked] = Loans(self.planner, self._device.pages)
        self._lookahead: int = manager.block_pool.num_hash_lookahead_tokens
        self._storage_plans: list[StoragePlan] = []
        self._storage_reports = Reports(workers)
        self._adapters, self.media = Adapters(), EncodedMedia()
        self._arrived: dict[str, Any] = {}
        """All of vLLM's requests that have not ended, also those that are not cached."""
        self._outdated: set[str] = set()
        """Those of them that have KV of former weights."""
        self._has_held_back = False
        patience = options.storage.patience if options.storage else Patience()
        self._queue = WaitingFetches(self.planner, patience)
        if options.storage:
            span, least = span_pages(self.planner.geometry), patience.prefetch_threshold
            self.planner.attach_storage(self._storage_plans.append, span, least)
        self.events = None
        if manager.enable_kv_cache_events and block_map.full_group is not None:
            self.events = Events(self.planner.radix, manager, block_map.full_group, self._size)

    @property
    def busy(self) -> bool:
        storage = self.planner.storage
        return bool(self.copies.in_flight or (storage and storage.pending))

    def capacity(self) -> Capacity:
        is_on = self.planner.storage and self.doubt.weights and not self.planner.stats.violations
        return replace(self.planner.capacity(), storage_on=bool(is_on))

    def arrive(self, request: Any) -> None:
        self._arrived[request.request_id] = request
        if request.lora_request and request.lora_request.load_inplace:
            self.load_adapter(request.lora_request)
        if self._may_load(request):
            self.planner.expect(self._track(request).key)
            self._prefetch(request)

    def flush(self) -> None:
        self.planner.flush()
        self._loans.forget()

    def load_adapter(self, lora_request: Any) -> None:
        if self._adapters.load(lora_request):
            self.planner.flush(Namespace(adapter=adapter_name(lora_request)))

    def after_reset(self) -> None:
        """vLLM's cache is empty, perhaps for an adapter's new weights, which no digest shows."""
        self.media.reset()
        for name in self._adapters.reset():
            self.planner.flush(Namespace(adapter=name))

    def fetched(self, request: Any, external: int) -> int:
        """How many of the `external` tokens of its last match have come from storage."""
        ours = self._requests[request.request_id]
        start, end = ours.fetched.start, ours.fetched.stop
        return len(range(max(start, ours.local), min(end, ours.local + external)))

    def host_hit(self, request: Any, local: int) -> int | None:
        """The tokens that the host adds to vLLM's `local` hit. None means ask again."""
        if not self._may_load(request):
            return 0
        if self._queue.must_wait(request.request_id, time.monotonic(), local):
            return None
        key = self._track(request).key
        asked = Request(key, self.planner.match(key), end=local // self._size)
        hit = asked.found.hit * self._size
        return None if self.planner.must_wait(asked) else max(0, hit - local)

    def local_hit(self, request: Any, limit: int | None) -> tuple[Any, int, int, bool]:
        """vLLM's own hit: its blocks, its tokens, where FULL goes further, and whether it counts
        on a load for its windows."""
        if self.doubt:
            return self._manager.empty_kv_cache_blocks, 0, 0, False
        blocks, local, junction = self._manager.get_computed_blocks(request, limit)
        if junction and (external := self.host_hit(request, local - local % self._size)):
            hit = local - local % self._size + external
            full, tokens = self._sharing.full_blocks(request, hit)
            if local < tokens:
                return full, tokens, junction, True
        return blocks, local, junction, False

    def match(self, request: Any, local: int) -> int | None:
        """`host_hit`, or None while the weights are in doubt, another request loads some of it,
        or the GPU has no room."""
        if self.doubt:
            self._has_held_back = True
            return None
        external = self.host_hit(request, local)
        if self._is_cached(request):
            ours = self._track(request)
            ours.local, ours.fetched = local, self._queue.fetched(request.request_id)
            if external is not None:
                self._choose_stops(ours, local + external)
        if not external:
            return external
        wanted = Load(request, local, local + external)
        if any(self._sharing.overlap(wanted, other.load) for other in self._restores.values()):
            return None
        return external if self._room.grants(request, wanted.end) else None

    def admit(self, request: Any, external: int) -> None:
        """vLLM has given the request its blocks. This comes a second time after a restore."""
        self._queue.leave(request.request_id)
        if not external:
            self._room.run(request)
        if request.lora_request:
            self._adapters.use(request.lora_request)
        if not self._is_cached(request):
            return
        ours = self._track(request)
        if external or ours.preemptions != request.num_preemptions:
            self._end(ours)
        if ours.life is not None:
            return
        planner, found = self.planner, self.planner.match(ours.key)
        start = found.hit - external // self._size
        life = Request(ours.key, found, _hints(request), end=start)
        blocks = self._blocks(ours)
        targets = planner.owner.targets(life, blocks.read) if external else None
        if refusal := planner.restore(life, targets=targets):
            raise InvariantError(f"vLLM loads a hit that it was not given: {refusal.reason}")
        served = _served(found, ours.local // self._size, external // self._size)
        planner.admit(life, ours.preemptions is not None, served, request.request_id)
        ours.life, ours.preemptions = life, request.num_preemptions
        self._device.count(ours.local + external)
        if external:
            tip = life.hold.tip
            load = Load(request, start * self._size, tip.end * self._size)
            id_ = self.copies.restore(request, ours.key, blocks, tip.end)
            self._restores[id_] = _Restore(ours, tip, load)
            self._room.park(request, load.end)

    def step(self, output: Any) -> StepOrders:
        """Save what the step is about to compute. vLLM has not counted the step yet."""
        for id_ in output.preempted_req_ids or ():
            # It may have been admitted again within the step.
            ours = self._requests.get(id_)
            if ours and ours.preemptions != ours.theirs.num_preemptions:
                self._save_states(ours, ours.last_state)
                self._end(ours)
        offers = output.kv_connector_block_state.boundary_state_offloads
        for id_ in {**output.num_scheduled_tokens, **offers}:
            if (ours := self._requests.get(id_)) and ours.life is not None:
                self._advance(
                    ours, ours.life, output.num_scheduled_tokens.get(id_, 0), offers.get(id_, ())
                )
        self._device.count(output.total_num_scheduled_tokens)
        self._reclaim()
        self._room.end_step(output.num_scheduled_tokens)
        if self.planner.storage and self.planner.storage.pending:
            self.planner.storage.advance(())
        plans = tuple(map(self._bundles.for_workers, self._storage_plans))
        self._storage_plans.clear()
        has_requests = output.total_num_scheduled_tokens or self._has_held_back
        question = self.doubt.question() if has_requests else 0
        self._has_held_back = False
        copies = self.copies.take_orders()
        return StepOrders(*copies, plans, self.doubt.weights, question)

    def finish(self, request: Any) -> None:
        """vLLM is about to free the request's blocks."""
        self._arrived.pop(request.request_id, None)
        self._outdated.discard(request.request_id)
        self._room.leave(request)
        self._queue.leave(request.request_id)
        if ours := self._requests.pop(request.request_id, None):
            if (life := ours.life) is not None and ours.computing:
                reached = request.num_computed_tokens - request.num_in_flight_tokens
                if self._states is not None:
                    self._states.hash_answer(request)
                self._save(ours, life, reached, {})
            self._end(ours)
            if life is not None:
                self._loans.lend(life, ours, partial(self._device.ids, request))
            self.planner.forget(request.request_id)

    def retire(self, reports: Iterable[CopyReport], stored: Iterable[StorageResult]) -> None:
        violations: list[Violation] = []
        for of_one_copy in self.copies.complete(reports):
            violations += self._retire(of_one_copy)
        if self.planner.storage and (results := self._storage_reports.complete(stored)):
            self._advance_storage(self.planner.storage, results)
        if violations and self._verify == "raise":
            raise CorruptionError(violations)

    def take_answers(self, answers: Sequence[Answer]) -> None:
        if self.doubt.take(answers):
            logger.info("hiradix: the weights have changed, so nothing that was cached is served")
            self.flush()
            self.media.outdate()
            running = [r for r in self._arrived.values() if r.num_computed_tokens]
            self._outdated.update(request.request_id for request in running)
            self._device.forget(running)
        for request in self._arrived.values() if answers else ():
            if not request.num_computed_tokens and self._may_load(request):
                self._prefetch(request)

    def _advance_storage(self, storage: StorageTier, results: Sequence[StorageResult]) -> None:
        if self.events is None:
            storage.advance(results)
            return
        for result in results:
            key = storage.fetches.key_read_by(result.id)
            storage.advance([result])
            if isinstance(key, RequestKey):
                self.events.arrived(key.request)

    def _prefetch(self, request: Any) -> None:
        """Look for the request's prompt in storage. While the weights are in doubt this does
        nothing, and `take_answers` calls it again."""
        if self.planner.storage and _hints(request).store and not self.doubt:
            key = self._track(request).key
            limit = self.planner.longest_hit(key)
            self._queue.arrive(request.request_id, key, limit, time.monotonic())

    def _is_cached(self, request: Any) -> bool:
        lora = request.lora_request
        stale = request.request_id in self._outdated or (lora and self._adapters.is_stale(lora))
        return cacheable(request, self._lookahead) and not (stale or self.media.is_stale(request))

    def _may_load(self, request: Any) -> bool:
        # A parked request is asked about only after a failed load. vLLM still reserves its whole
        # prompt then, and would hold a second load against that reservation for ever.
        barred = request.skip_reading_external_kv or self._room.is_parked(request)
        return self._is_cached(request) and not barred

    def _track(self, request: Any) -> _Tracked:
        if (ours := self._requests.get(request.request_id)) is None:
            ours = self._requests[request.request_id] = _Tracked(
                request, key_for(request, self._lookahead)
            )
        catch_up(ours.key, request)
        return ours

    def _end(self, ours: _Tracked) -> None:
        if ours.life is not None:
            self.planner.finish(ours.life)
            self.planner.release(ours.life)
        ours.life, ours.computing, ours.last_state = None, False, {}

    def _blocks(self, ours: _Tracked) -> Blocks:
        return Blocks(self._bundles, self._manager.get_blocks(ours.theirs.request_id).blocks)

    def _choose_stops(self, ours: _Tracked, hit: int) -> None:
        """vLLM cuts the first chunk before it admits the request."""
        ours.stops = []
        if self._states is not None and ours.preemptions is None:
            found = self.planner.match(ours.key)
            snapshots = self.planner.retention.snapshots(len(ours.key.tokens), found)
            ours.stops = self._states.stops(ours.theirs, snapshots, hit)
            steer(ours.theirs, ours.stops, hit)

    def _advance(
        self, ours: _Tracked, life: Request, tokens: int, offers: Iterable[tuple[int, int, int]]
    ) -> None:
        """The step computes `tokens` of the request. An offer may also come from an earlier one."""
        offered = self._states.offered(offers) if self._states is not None else {}
        reached = max(offered, default=0) * self._size
        if tokens:
            ours.computing, reached = True, ours.theirs.num_computed_tokens + tokens
        if ours.stops:
            steer(ours.theirs, ours.stops, reached)
        if ours.computing and (offered or reached >= self.planner.owner.due(life)):
            self._save(ours, life, reached, offered)

    def _save(
        self, ours: _Tracked, life: Request, reached: int, offered: Mapping[int, StateBlocks]
    ) -> None:
        # Beyond the known tokens lie drafts, and tokens that a step in flight will sample.
        end = min(reached, len(catch_up(ours.key, ours.theirs).tokens)) // self._size
        self._publish(ours, life, self._blocks(ours), end)
        if self._states is not None:
            hit, in_table = ours.local // self._size, self._states.in_table
            ours.last_state = {life.end: in_table(ours.theirs, life.end)}
            self._save_states(ours, {hit: in_table(ours.theirs, hit), **ours.last_state, **offered})

    def _publish(self, ours: _Tracked, life: Request, blocks: Blocks, end: int) -> None:
        if pages := self.planner.owner.computed(life, end, blocks.read):
            self.planner.publish(life, pages)
            if self.events is not None:
                self.events.arrived(ours.theirs)
        self._back_up(ours, blocks, end)

    def _reclaim(self) -> None:
        self.copies.fence_reused_sources()
        for life, ours, end in self._loans.reclaim(self._device.coldest() if self._loans else ()):
            if life.end < end:
                blocks = Blocks(self._bundles, self._device.blocks(ours.theirs, end))
                full = blocks.read(life.end, end)[FULL].tolist()
                ours.reclaimed = True
                self._publish(ours, life, blocks, life.end + [*full, 0].index(0))

    def _save_states(self, ours: _Tracked, states: Mapping[int, StateBlocks]) -> None:
        """Offer the planner those of `states`, by page, that are what they seem."""
        if self._states is None or ours.life is None:
            return
        blocks = Blocks(self._bundles, ())
        for page in sorted(states):
            if self._states.holds(ours.theirs, page, states[page]):
                for component in self.planner.geometry.states:
                    slot = blocks.read_state(component, page, states[page])
                    self.planner.snapshot(ours.life, page, component, slot)
                    self._back_up(ours, blocks, page)

    def _back_up(self, ours: _Tracked, blocks: Blocks, end: int) -> None:
        self.copies.back_up(ours.theirs, ours.key, blocks, end, pin=not ours.reclaimed)

    def _retire(self, reports: Sequence[CopyReport]) -> list[Violation]:
        result = merge_results([report.result for report in reports])
        violations = [violation for report in reports for violation in report.violations]
        for problem in filter(None, (result.error, *violations)):
            logger.error("hiradix: copy %d failed: %s", result.id, problem)
        self.planner.stats.violations += len(violations)
        restore, failed = self._restores.pop(result.id, None), any(r.failed for r in reports)
        if restore is not None and not failed:
            self._sharing.publish(restore.load)
        if restore is not None and failed:
            # Otherwise vLLM, which looks the request up again, would get the same pages.
            error: HiradixError = CopyError(f"a restore failed: {result.error}")
            position = restore.load.start
            if result.error is None:
                error = CorruptionError(violations)
                position = min(violation.expected_position for violation in violations)
            self.planner.condemn(restore.tip, position // self._size, error)
            self._end(restore.request)
        self.planner.retire([result])
        return violations


def _hints(request: Any) -> Hints:
    """An adapter's name and path say nothing of its weights."""
    return Hints(store=request.lora_request is None)


def _served(found: Lookup, local: int, external: int) -> Lookup:
    hit = local + external
    # A hit that the request may not use says nothing about what the cache lacks.
    stored, seen = (hit, hit) if found.hit > hit else (max(found.stored, hit), max(found.seen, hit))
    return found._replace(device_hit=local, hit=hit, stored=stored, seen=seen)
