"""SGLang's `BasePrefixCache`, translated to the front end in the order of the calls.

SGLang's node handles, and the ids in its lock receipts, are `Request` records.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from sglang.srt.mem_cache import base_prefix_cache as base
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.runtime_context import get_exec

from hiradix._base.errors import CopyError
from hiradix._base.layout import FULL
from hiradix._planner.frontends.engine.requests import EngineRequests
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import Request
from hiradix._planner.tree.node import NO_HINTS, Hints
from hiradix._runtime.engine_device import EngineDevice
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix._runtime.streams import Streams
from hiradix.integrations._releases import trial
from hiradix.integrations.sglang._allocator import SglangAllocator
from hiradix.integrations.sglang._deletions import DeletionSteps
from hiradix.integrations.sglang._keys import key_for, lookahead_of, of_request
from hiradix.integrations.sglang._pools import STATE, SWA, draft_pools, layer_count
from hiradix.integrations.sglang._states import TrackingSlots
from hiradix.integrations.sglang._storage import StorageCalls


class _Controller:
    """What SGLang reads from a `cache_controller`.

    Having one tells SGLang that copies wait for the forward stream themselves, which lets the
    scheduler's stream run ahead of a prefill.
    """

    storage_backend: object = None
    storage_backend_type = pp_prefetch_command_group = None


class _DraftCounter:
    """A draft's buffers come with the model's last layer, which need not read KV itself."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    def wait_until(self, layer: int) -> None:
        self._streams.wait_until(self._streams.num_layers - 1)


def _stop_server(error: CopyError) -> None:
    raise error


class HiradixCache(StorageCalls):
    """The calls that take a request through its life. The base classes have all the others."""

    def __init__(
        self,
        context: Any,
        runtime: Runtime[EngineOwner],
        allocator: SglangAllocator,
        pages: EnginePages,
        identical: int,
    ) -> None:
        params, worker = context.params, context.tp_worker
        pool = params.token_to_kv_pool_allocator.get_kvcache()
        self._streams = Streams(runtime, worker.model_runner.forward_stream, layer_count(pool))
        self._tracking = TrackingSlots(params) if allocator.has_states else None
        device = EngineDevice(runtime, pages, allocator, self._streams)
        requests = EngineRequests(runtime, device, self._tracking, _stop_server)
        super().__init__(context, runtime, pages, requests)
        self.identical, self.deletion_steps = identical, DeletionSteps(requests.storage.deletions)
        self._allocator, self._generates = allocator, context.model_config.is_generation
        self._lookahead = lookahead_of(params)
        self._by_priority = params.eviction_policy == "priority"
        if context.enable_hierarchical_cache:
            self.cache_controller = _Controller()
            pool.register_layer_transfer_counter(self._streams)
            worker.register_hicache_layer_transfer_counter(self._streams)
            for draft in draft_pools(params):
                draft.register_layer_transfer_counter(_DraftCounter(self._streams))

    def check_hicache_events(self) -> None:
        """SGLang calls this before each batch, but `flush_pending_backups` only once in a burst."""
        self.requests.back_up()
        if self.runtime.storage is not None:
            self.turn_storage_on()
        # Every rank has the same work in flight, so all of them skip the collective or none.
        if (busy := self.runtime.busy) or self.runtime.time_needs_poll:
            self.requests.poll()
            # There may be no next batch. With a ttl, an idle server comes here all the time.
            if not self.runtime.busy and (busy or self.requests.changed):
                self.publish_metrics()

    def match_prefix(self, params: Any) -> Any:
        req = params.req
        key = key_for(params.key, self._lookahead, self.adapters.of(req), req and req.last_node)
        request = self.requests.match(key, len(params.key), self._hints(req))
        windows, on_host, size = {}, request.found.hit - request.end, self.page_size
        if on_host and self.window:
            windows[self.window] = self.requests.restore_pages(request, SWA) * size
        wanted = None
        if self.requests.states and params.cow_mamba:  # Other matches only sort the queue.
            wanted = self.requests.states.next_wanted(request, request.found.hit * size)
        return base.MatchResult(
            device_prefix_len=request.end * size,
            last_device_node=request,
            last_host_node=request,
            best_match_node=request,
            host_hit_length=on_host * size,
            window_host_hit_lengths=windows,
            mamba_branching_seqlen=wanted,
            full_kv_hit_length=request.found.stored * size,
        )

    def touch_prefix(self, key: Any) -> None:
        """SGLang calls this as a request arrives, and now and then while it waits."""
        self.requests.expect(key_for(key, self._lookahead, self.adapters.guess(key.extra_key)))

    def inc_lock_ref(self, node: Any) -> Any:
        locked = isinstance(node, Request) and self.requests.lock(node)
        return base.IncLockRefResult(node_id=node if locked else None)

    def dec_lock_ref(self, node: Any, params: Any = None) -> Any:
        if params.node_id is not None:
            self.requests.unlock(params.node_id)
        return base.DecLockRefResult()

    def init_load_back(self, params: Any) -> tuple[int, Request] | None:
        if self._tracking:
            self._tracking.return_spares()
        request = params.best_match_node
        return (params.host_hit_length, request) if self.requests.restore(request) else None

    def ready_to_load_host_cache(self) -> int:
        """Only a generating model's forward calls the layer counter, so others wait here."""
        return self._streams.announce(self.requests.last_restore, self._generates)

    def path_device_indices(self, node: Request) -> torch.Tensor:
        return self._allocator.slots(self.pages.resolve(FULL, node.hold.full_pages()[: node.end]))

    def evict(self, params: Any) -> Any:
        states, owned, started = self._tracking, self.pages.owned, time.perf_counter()
        others = params.mamba_num if states else params.window_num_tokens.get(self.window, 0)
        before = [owned(c) for c in range(self._allocator.components)]
        self.requests.evict([params.num_tokens, others])
        freed, size = [count - owned(c) for c, count in enumerate(before)], self.page_size
        self.update_eviction_metrics(freed[FULL] * size, started)
        windows = {self.window: freed[SWA] * size} if self.window else {}
        return base.EvictResult(
            num_tokens_evicted=freed[FULL] * size,
            mamba_num_evicted=freed[STATE] if states else 0,
            window_num_tokens_evicted=windows,
        )

    def evict_pool_shortfalls(self, demand: Any) -> Any:
        """SGLang would evict as many states as it needs, however many slots are free."""
        if demand.state_slots:
            missing = self.requests.missing_slots(STATE, demand.state_slots)
            demand = KVDemand(
                full_tokens=demand.full_tokens,
                window_tokens=demand.window_tokens,
                state_slots=missing,
            )
        return super().evict_pool_shortfalls(demand)

    def maybe_hand_to_session(self, req: Any) -> None:
        """Admit a prefill's request. SGLang makes no other call once its row is written."""
        request, attempt = self._locked(req), req.cache_request_handle
        again, outdated = req.retracted_stain, req in self.deletion_steps.outdated
        if sources := self.requests.admit(request, req.rid, attempt, again, outdated):
            assert req.prefix_len == request.end * self.page_size
            (req.kv.mamba_cow_src_index,) = sources
        self.requests.verify(request, req, sources)

    def lease_checkpoint_state_slots(self, reqs: Sequence[Any]) -> AbstractContextManager[None]:
        """SGLang calls this when a prefill has ended, before its tokens are sent."""
        self.requests.after_prefill()
        return nullcontext()

    def checkpoint(self, req: Any, *, up_to: int, **_: Any) -> None:
        request, tokens = self._locked(req), of_request(req).token_ids
        if req.bidir_prefix_len >= 0:  # The tokens from there on attend to later ones.
            up_to = min(up_to, req.bidir_prefix_len)
        freed = [req.kv.get_evicted_seqlen(self.window)] if self.window else []
        self.requests.checkpoint(request, req, tokens, up_to, freed, req.finished())
        if self.requests.states:
            req.mamba_branching_seqlen = self.requests.states.next_wanted(request, up_to)

    def release_swa_prefix_lock(self, req: Any) -> None:
        if req.lock is not None and (request := req.lock.receipt.node_id) is not None:
            self.requests.slide(request, req.seqlen - 1)

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        if self._tracking:
            self._tracking.release(req)
        self.requests.end(req.rid, req.finished())

    def flush_pending_backups(self) -> None:
        """SGLang calls this after each batch's results."""
        self.requests.back_up()
        if self.requests.changed:
            self.publish_metrics()

    def wait_fenced_writes(self) -> None:
        """An idle SGLang calls this. Its memory saver may then unmap the pools before `reset`."""
        if self.runtime.planner.copies_in_flight and get_exec().features.enable_memory_saver:
            self.runtime.executor.synchronize()

    def reset(self) -> None:
        """SGLang calls this for /flush_cache and for weight updates."""
        self.requests.reset()
        if self.kv_events is not None:
            self.kv_events.cleared()
        self.publish_metrics()

    def overwrite_device(self) -> bool:
        """For the doctor: evict and overwrite every device page, unless some are still in use."""
        self.requests.back_up()
        self.runtime.executor.synchronize()
        self.requests.poll()
        self.requests.evict([sys.maxsize, sys.maxsize])
        if any(map(self.pages.owned, range(self._allocator.components))):
            return False
        self.runtime.executor.synchronize()
        trial.overwrite(self.runtime.pools)
        return True

    def release_host_resources(self) -> None:
        """SGLang calls this after SIGTERM, once the requests have ended."""
        self.runtime.stop_recording()
        self.requests.storage.finish()
        self.runtime.close()

    def _locked(self, req: Any) -> Request:
        """The record of a running request. A miss that SGLang has forced has none yet."""
        receipt = req.lock.receipt
        if receipt.node_id is None:
            if not (isinstance(req.last_node, Request) and len(req.last_node.key.tokens)):
                key = key_for(of_request(req), self._lookahead, self.adapters.of(req))
                req.last_node = self.requests.match(key, 0, self._hints(req))
            self.requests.lock(req.last_node, runs=True)
            receipt.node_id = req.last_node
        return cast(Request, receipt.node_id)

    def _hints(self, req: Any) -> Hints:
        if req is None:
            return NO_HINTS
        # An adapter that is known only by its id may have other weights in another process.
        store = (adapter := self.adapters.of(req)) is None or adapter.text != adapter.id
        return Hints((self._by_priority and req.priority) or 0, store=store)
