"""The connector's calls in vLLM's scheduler, which translate its requests for the front end."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from hiradix._base.errors import CorruptionError, InvariantError
from hiradix._base.layout import FULL
from hiradix._base.plans.objects import span_pages
from hiradix._base.plans.orders import StepOrders
from hiradix._planner.frontends.host_only.bundles import Bundles
from hiradix._planner.frontends.host_only.frontend import HostOnlyFrontend
from hiradix._planner.recording.recorder import Recorder
from hiradix._runtime.canary import page_heads
from hiradix._storage.url import StoreUrl
from hiradix.integrations._identical import describe_room
from hiradix.integrations._patching import call_instead
from hiradix.integrations._releases import trial
from hiradix.integrations.vllm._adapters import stores_adapters
from hiradix.integrations.vllm._capabilities import Capabilities
from hiradix.integrations.vllm._events import Events
from hiradix.integrations.vllm._groups import block_map_of
from hiradix.integrations.vllm._handshake import Handshake, sizes_of
from hiradix.integrations.vllm._hooks import hook_engine
from hiradix.integrations.vllm._metrics import Changes, Reporter
from hiradix.integrations.vllm._recording import recorder_for
from hiradix.integrations.vllm._server import DeviceCache, VllmRequest, adapter_name
from hiradix.integrations.vllm._states import steer
from hiradix.integrations.vllm._support import checked_options, require_known_options

logger = logging.getLogger("vllm.hiradix")  # vLLM prints only the loggers under its own name.


@dataclass
class Orders(base.KVConnectorMetadata):  # type: ignore[misc]
    batch: StepOrders


class SchedulerCalls(Capabilities):
    """The scheduler's half of the connector, which starts once the workers' handshakes arrive."""

    _events: Events | None = None
    _reporter: Reporter | None = None
    _recorder: Recorder | None = None

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.options = checked_options(vllm_config, kv_cache_config)
        self._by_content = self.options.storage is not None and stores_adapters(vllm_config)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Handshake]) -> None:
        """vLLM calls this before any request. It plans with the first stage's layers."""
        config, cache, options = self._vllm_config, self._kv_cache_config, self.options
        require_known_options(config, cache)
        manager, first = self._kv_cache_manager, metadata[0, 0]
        block_map = block_map_of(config, cache, first.places, options.verify, first.identical)
        blocks = manager.block_pool.num_gpu_blocks
        block_sizes = [group.block_size for group in manager.coordinator.single_type_managers]
        planned = sizes_of(block_map, options.host_memory, blocks, block_sizes)
        for handshake in metadata.values():
            handshake.require_sizes(planned)
        bundles = Bundles(block_map.layout, block_map.alike)
        arena, self._size = block_map.arena(options.host_memory), block_map.layout.page_size
        drafts = config.num_speculative_tokens + config.num_lookahead_tokens
        self._device = DeviceCache(manager, block_map, drafts)
        self.frontend = frontend = HostOnlyFrontend(
            self._device,
            bundles,
            arena,
            {rank: ours for sent in metadata.values() for rank, ours in sent.digests.items()},
            pack=options.pack,
            eviction=options.eviction,
            ttl=options.ttl,
            adapters=config.lora_config.max_cpu_loras if self._by_content else 0,
            heads=None if options.verify == "off" else page_heads,
            logger_name=logger.name,
        )
        self._requests = cast(Mapping[str, VllmRequest], frontend.requests)
        self._reporter = Reporter(frontend)
        if options.storage:
            frontend.attach_storage(span_pages(frontend.planner.geometry), options.patience)
        if manager.enable_kv_cache_events and (full := block_map.tracks[FULL]):
            self._events = Events(frontend.planner, manager, full.group)
            frontend.on_new_pages = self._events.arrived
        if options.record is not None:
            self._recorder = recorder_for(options.record, config, cache, bundles, arena, options)
            frontend.planner.record_to(self._recorder)
        # A load can supply the windows that vLLM's own hit lacks. vLLM's own method finds such hits
        # only for Mamba, and then takes all FULL blocks, which may leave nothing to load.
        call_instead(manager, "get_computed_blocks_for_connector", self._local_hit)
        # vLLM tells a connector of a reset only if its caller asks for that. It also keeps its
        # whole cache if any block is in use, so a reset right after the last request would fail,
        # or not, with the speed of a backup.
        reset = partial(frontend.reset, zeroes_blocks=cache.needs_kv_cache_zeroing)
        call_instead(manager, "reset_prefix_cache", reset)
        hook_engine()
        trial.report_lengths(block_map.layout, config.model_config.max_model_len)
        logger.info("hiradix: %s", describe_room(frontend.planner))

    def on_new_request(self, request: Any) -> None:
        if request.lora_request and request.lora_request.load_inplace:
            self.frontend.load_adapter(adapter_name(request.lora_request))
        self.frontend.arrive(VllmRequest(request, self._device, by_content=self._by_content))

    def may_load_async(self, request: Any) -> bool:
        return self.frontend.host_hit(self._requests[request.request_id], 0) != 0

    def _local_hit(
        self, _theirs: object, request: Any, limit: int | None
    ) -> tuple[Any, int, int, bool]:
        """Return vLLM's own hit: its blocks, its tokens, the length to which FULL alone goes
        further, and whether the hit is valid only with a load of its windows."""
        ours = self._requests[request.request_id]
        # This is the only call that shows the limit, and vLLM does not apply it to a load.
        ours.limit = limit and min(limit, request.num_tokens - 1)
        if self.frontend.holds_back(ours):
            return self._kv_cache_manager.empty_kv_cache_blocks, 0, 0, False
        blocks, local, junction = self._kv_cache_manager.get_computed_blocks(request, limit)
        if junction:
            start = local - local % self._size
            if external := self.frontend.host_hit(ours, start):
                full, tokens = self._device.sharing.full_blocks(request, start + external)
                if local < tokens:
                    return full, tokens, junction, True
        return blocks, local, junction, False

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Return the tokens to load after vLLM's own hit, and whether the request must wait for a
        load. None tells vLLM to ask again, for example while another request loads some of those
        tokens or the GPU has no room."""
        ours, device, local = self._requests[request.request_id], self._device, num_computed_tokens
        if (external := self.frontend.match(ours, local)) is None:
            return None, False
        hit = local + external
        if device.states is not None:  # vLLM cuts the first chunk before it admits the request.
            wanted = self.frontend.wanted_states(ours)
            ours.stops = [] if wanted is None else device.states.stops(request, wanted, hit)
            steer(request, ours.stops, hit)
        if not external:
            return 0, False
        for other, start, end, _ in self.frontend.loads.values():
            both = request, cast(VllmRequest, other).theirs
            if device.sharing.overlap(*both, max(local, start), min(hit, end)):
                return None, False
        return (external, True) if device.room.grants(request, hit) else (None, False)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        """Say how many of the last match's tokens came from the host, and how many from storage."""
        if not num_external_tokens:
            return {}
        ours, storage = self._requests[request.request_id], self.options.storage
        end = min(ours.fetched.stop, ours.local + num_external_tokens)
        fetched = len(range(max(ours.fetched.start, ours.local), end))
        remote = storage and StoreUrl(storage.url).scheme
        store = CacheHitSource.EXTERNAL_UNSPECIFIED if remote else CacheHitSource.DISK
        sources = {CacheHitSource.HOST: num_external_tokens - fetched, store: fetched}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        ours = self._requests[request.request_id]
        hit = ours.local + num_external_tokens
        if self.frontend.admit(ours, num_external_tokens, request.num_preemptions):
            self._device.count(hit)
        if num_external_tokens:
            self._device.room.park(request, hit)
        else:
            self._device.room.run(request)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        """Back up what the step will compute, which `num_computed_tokens` does not count yet."""
        frontend, states = self.frontend, self._device.states
        scheduled = scheduler_output.num_scheduled_tokens
        for id_ in scheduler_output.preempted_req_ids or ():
            if ours := self._requests.get(id_):
                frontend.preempt(ours, ours.theirs.num_preemptions)
        offers = scheduler_output.kv_connector_block_state.boundary_state_offloads
        for id_ in {**scheduled, **offers}:
            if ours := self._requests.get(id_):
                offered = states.offered(offers.get(id_, ())) if states is not None else {}
                reached = None
                if tokens := scheduled.get(id_):
                    reached = ours.theirs.num_computed_tokens + tokens
                    if ours.stops:
                        steer(ours.theirs, ours.stops, reached)
                frontend.advance(ours, reached, offered)
        self._device.count(total := scheduler_output.total_num_scheduled_tokens)
        self._device.room.end_step(scheduled)
        batch = frontend.end_step(bool(total))
        if batch.orders:
            _require_untouched(batch, scheduler_output)
        return Orders(batch)

    def update_connector_output(self, connector_output: Any) -> None:
        if (theirs := connector_output.kv_connector_worker_meta) is not None:
            self.frontend.take_adapters(theirs.adapters)
            violations = self.frontend.retire(theirs.reports, theirs.stored)
            if violations and self.options.verify == "raise":
                raise CorruptionError(violations)
            self.frontend.take_answers(theirs.answers)
            self.frontend.take_deletions(theirs.deletions)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """End the request. vLLM may then free its blocks at once."""
        self._device.room.leave(request)
        if ours := self._requests.get(request.request_id):
            if ours.computing and self._device.states is not None:
                self._device.states.hash_answer(request)
            self.frontend.finish(ours, request.num_computed_tokens - request.num_in_flight_tokens)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self.frontend.busy

    def has_pending_block_frees(self) -> bool:
        return self._device.retains_free_blocks()

    def reset_cache(self) -> bool:
        self.frontend.flush()
        self.frontend.doubt_weights()
        return True

    def shutdown(self) -> None:
        if self._recorder is not None:
            self._recorder.close()

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def get_kv_connector_stats(self) -> Changes | None:
        return self._reporter.changes() if self._reporter else None


def _require_untouched(batch: StepOrders, scheduler_output: Any) -> None:
    """A worker starts a step's loads before vLLM zeroes and copies that step's blocks."""
    touched = set(scheduler_output.new_block_ids_to_zero or ())
    for copy in scheduler_output.kv_cache_block_copies or ():
        touched |= {copy.src_block_id, copy.dst_block_id}
    for order in batch.orders if touched else ():
        for transfer in order.plan.transfers if order.plan.direction == "restore" else ():
            if both := touched.intersection(transfer.handles.tolist()) - {0}:
                raise InvariantError(
                    f"vLLM zeroes or copies block {min(both)} while a load writes to it"
                )
