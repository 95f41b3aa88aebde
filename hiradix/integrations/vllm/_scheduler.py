"""The connector's half in the scheduler: translates vLLM's requests and steps for the front end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

from hiradix._base.errors import CorruptionError
from hiradix._base.plans.objects import span_pages
from hiradix._base.plans.orders import CopyReport, StepOrders
from hiradix._base.plans.storage import StorageResult
from hiradix._planner.frontends.host_only.bundles import Bundles
from hiradix._planner.frontends.host_only.frontend import HostOnlyFrontend
from hiradix._runtime.canary import page_heads
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._device_cache import DeviceCache
from hiradix.integrations.vllm._events import Events
from hiradix.integrations.vllm._keys import adapter_name
from hiradix.integrations.vllm._options import Options
from hiradix.integrations.vllm._request import VllmRequest
from hiradix.integrations.vllm._states import steer


class Scheduler:
    """`manager` is vLLM's `KVCacheManager`, and `digests` are those of the workers' weights.

    A step may add up to `drafts` speculative tokens to a request.
    """

    def __init__(
        self,
        block_map: BlockMap,
        options: Options,
        manager: Any,
        digests: Mapping[int, str],
        drafts: int,
    ) -> None:
        self._manager, self._verify = manager, options.verify
        self._size = block_map.layout.page_size
        self.device = device = DeviceCache(manager, block_map, drafts)
        self.frontend = frontend = HostOnlyFrontend(
            device,
            Bundles(block_map.layout, block_map.alike),
            block_map.arena(options.host_memory),
            digests,
            pack=options.pack,
            eviction=options.eviction,
            heads=None if options.verify == "off" else page_heads,
            logger_name="vllm.hiradix",
        )
        self._requests = cast(Mapping[str, VllmRequest], frontend.requests)
        if options.storage:
            frontend.attach_storage(span_pages(frontend.planner.geometry), options.storage.patience)
        self.events = None
        if manager.enable_kv_cache_events and block_map.full_group is not None:
            self.events = Events(frontend.planner, manager, block_map.full_group)
            frontend.on_new_pages = self.events.arrived

    def arrive(self, request: Any) -> None:
        if request.lora_request and request.lora_request.load_inplace:
            self.frontend.load_adapter(adapter_name(request.lora_request))
        self.frontend.arrive(VllmRequest(request, self.device))

    def fetched(self, request: Any, external: int) -> int:
        """Return how many of the last match's `external` tokens came from storage."""
        ours = self._requests[request.request_id]
        start, end = ours.fetched.start, ours.fetched.stop
        return len(range(max(start, ours.local), min(end, ours.local + external)))

    def host_hit(self, request: Any, local: int) -> int | None:
        return self.frontend.host_hit(self._requests[request.request_id], local)

    def local_hit(self, request: Any, limit: int | None) -> tuple[Any, int, int, bool]:
        """Return vLLM's own hit: its blocks, its tokens, the length to which FULL alone goes
        further, and whether the hit is valid only with a load of its windows."""
        if self.frontend.in_doubt:
            return self._manager.empty_kv_cache_blocks, 0, 0, False
        blocks, local, junction = self._manager.get_computed_blocks(request, limit)
        if junction and (external := self.host_hit(request, local - local % self._size)):
            hit = local - local % self._size + external
            full, tokens = self.device.sharing.full_blocks(request, hit)
            if local < tokens:
                return full, tokens, junction, True
        return blocks, local, junction, False

    def match(self, request: Any, local: int) -> int | None:
        """Return the tokens to load after vLLM's `local` hit. None tells vLLM to ask again, for
        example while another request loads some of those tokens or the GPU has no room."""
        ours, device = self._requests[request.request_id], self.device
        if (external := self.frontend.match(ours, local)) is None:
            return None
        hit = local + external
        if device.states is not None:  # vLLM cuts the first chunk before it admits the request.
            wanted = self.frontend.wanted_states(ours)
            ours.stops = [] if wanted is None else device.states.stops(request, wanted, hit)
            steer(request, ours.stops, hit)
        if not external:
            return 0
        for other, start, end, _ in self.frontend.loads.values():
            both = request, cast(VllmRequest, other).theirs
            if device.sharing.overlap(*both, max(local, start), min(hit, end)):
                return None
        return external if device.room.grants(request, hit) else None

    def admit(self, request: Any, external: int) -> None:
        ours = self._requests[request.request_id]
        if self.frontend.admit(ours, external, request.num_preemptions):
            self.device.count(ours.local + external)
        if external:
            self.device.room.park(request, ours.local + external)
        else:
            self.device.room.run(request)

    def step(self, output: Any) -> StepOrders:
        """Back up what the step will compute, which `num_computed_tokens` does not count yet."""
        frontend, states, scheduled = self.frontend, self.device.states, output.num_scheduled_tokens
        for id_ in output.preempted_req_ids or ():
            if ours := self._requests.get(id_):
                frontend.preempt(ours, ours.theirs.num_preemptions)
        offers = output.kv_connector_block_state.boundary_state_offloads
        for id_ in {**scheduled, **offers}:
            if ours := self._requests.get(id_):
                offered = states.offered(offers.get(id_, ())) if states is not None else {}
                reached = None
                if tokens := scheduled.get(id_):
                    reached = ours.theirs.num_computed_tokens + tokens
                    if ours.stops:
                        steer(ours.theirs, ours.stops, reached)
                frontend.advance(ours, reached, offered)
        self.device.count(output.total_num_scheduled_tokens)
        self.device.room.end_step(scheduled)
        return frontend.end_step(bool(output.total_num_scheduled_tokens))

    def finish(self, request: Any) -> None:
        """End the request, just before vLLM frees its blocks."""
        self.device.room.leave(request)
        if ours := self._requests.get(request.request_id):
            if ours.computing and self.device.states is not None:
                self.device.states.hash_answer(request)
            self.frontend.finish(ours, request.num_computed_tokens - request.num_in_flight_tokens)

    def retire(self, reports: Iterable[CopyReport], stored: Iterable[StorageResult]) -> None:
        if (violations := self.frontend.retire(reports, stored)) and self._verify == "raise":
            raise CorruptionError(violations)
