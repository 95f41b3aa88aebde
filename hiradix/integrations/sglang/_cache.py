"""SGLang's `BasePrefixCache`, in the order in which its scheduler calls it.

SGLang's node handles, and the ids in its lock receipts, are `Request` records.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from sglang.srt.mem_cache import base_prefix_cache as base
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.runtime_context import get_exec

from hiradix._base.errors import CopyError
from hiradix._base.layout import FULL
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import Request
from hiradix._planner.tree.node import NO_HINTS, Hints
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix.integrations.sglang._allocator import SglangAllocator
from hiradix.integrations.sglang._keys import key_for, lookahead_of, of_request
from hiradix.integrations.sglang._pools import STATE, SWA, draft_pools, layer_count
from hiradix.integrations.sglang._rows import Rows
from hiradix.integrations.sglang._states import States
from hiradix.integrations.sglang._stock_metrics import record_copy
from hiradix.integrations.sglang._storage import StorageCalls
from hiradix.integrations.sglang._streams import Controller, DraftCounter, Streams


class HiradixCache(StorageCalls):
    def __init__(
        self,
        context: Any,
        runtime: Runtime[EngineOwner],
        allocator: SglangAllocator,
        pages: EnginePages,
        identical: int,
    ) -> None:
        super().__init__(context, runtime, pages, identical)
        worker, pool = context.tp_worker, self.token_to_kv_pool_allocator.get_kvcache()
        self.owner, self._last_restore = runtime.planner.owner, 0
        self.streams = Streams(runtime, worker.model_runner.forward_stream, layer_count(pool))
        self.rows = Rows(runtime, allocator, pages, self.streams)
        self.states: States | None = None
        if self.supports_mamba():
            self.states = States(context.params, runtime, pages, self.streams)
        self._generates = context.model_config.is_generation
        self._lookahead = lookahead_of(context.params)
        self._by_priority = context.params.eviction_policy == "priority"
        if context.enable_hierarchical_cache:
            self.cache_controller = Controller()
            pool.register_layer_transfer_counter(self.streams)
            worker.register_hicache_layer_transfer_counter(self.streams)
            for draft in draft_pools(context.params):
                draft.register_layer_transfer_counter(DraftCounter(self.streams))

    def start_metrics(self, labels: Mapping[str, object]) -> None:
        from hiradix.metrics import Publisher

        self.publisher = Publisher(self, labels)
        self.init_metrics_collector()
        observe = partial(record_copy, self.metrics_collector, self.planner.layout)
        self.planner.ledger.on_end.append(observe)

    def check_hicache_events(self) -> None:
        """Before each batch. SGLang skips `flush_pending_backups` after the first of a burst."""
        self.owner.back_up()
        self.turn_storage_on()
        # Every rank has the same work in flight, so all of them skip the collective or none.
        if self.runtime.busy:
            self._poll()
            if not self.runtime.busy:  # There may be no next batch.
                self.publish_metrics()

    def match_prefix(self, params: Any) -> Any:
        key = key_for(params.key, self._lookahead, params.req and params.req.last_node)
        tokens = 0 if self.weights_are_changing else len(params.key) - self._lookahead
        found = self.planner.match(key, max(0, tokens))
        request, size = Request(key, found, self._hints(params.req)), self.page_size
        windows, on_host = {}, request.found.hit - request.end
        if on_host and self.window:
            windows[self.window] = self.owner.restore_pages(request, SWA) * size
        wanted = None
        if self.states and params.cow_mamba:  # Other matches only sort the queue.
            snapshots = self.planner.retention.snapshots(request.prompt_tokens, found)
            wanted = self.states.next_wanted(snapshots, found.hit * size)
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
        """As a request arrives, and now and then while it waits."""
        self.planner.expect(key_for(key, self._lookahead))

    def inc_lock_ref(self, node: Any) -> Any:
        if not (isinstance(node, Request) and node.end):
            return base.IncLockRefResult(node_id=None)
        self.planner.hold(node)
        return base.IncLockRefResult(node_id=node)

    def dec_lock_ref(self, node: Any, params: Any = None) -> Any:
        if params.node_id is not None:
            self.planner.release(params.node_id)
        return base.DecLockRefResult()

    def init_load_back(self, params: Any) -> tuple[int, Request] | None:
        """The copy holds the pages until it is retired, and SGLang locks them before a poll."""
        request = params.best_match_node
        if self.states:
            self.states.return_spare_slots()
        self.planner.hold(request)
        while (refusal := self.planner.restore(request)) and refusal.copies:
            self._poll(wait=True)  # Rare: its pages left the device moments ago.
        self._last_restore = max(self._last_restore, request.hold.restore)
        self.planner.release(request)
        return None if refusal else (params.host_hit_length, request)

    def ready_to_load_host_cache(self) -> int:
        if not self._generates:  # An embedding forward does not call the layer counter.
            self.streams.after_restore(self._last_restore)
        return self.streams.announce(self._last_restore)

    def path_device_indices(self, node: Request) -> torch.Tensor:
        return self.rows.slots(node.hold.full_pages()[: node.end])

    def evict(self, params: Any) -> Any:
        others = params.mamba_num if self.states else params.window_num_tokens.get(self.window, 0)
        owned, started = self.pages.owned, time.perf_counter()
        before = [owned(c) for c in self.planner.components]
        self.owner.evict_tokens([params.num_tokens, others])
        self._changed = True
        freed, size = [count - owned(c) for c, count in enumerate(before)], self.page_size
        self.update_eviction_metrics(freed[FULL] * size, started)
        windows = {self.window: freed[SWA] * size} if self.window else {}
        return base.EvictResult(freed[FULL] * size, freed[STATE] if self.states else 0, windows)

    def evict_pool_shortfalls(self, demand: Any) -> Any:
        """SGLang would evict as many states as it needs, however many slots are free."""
        if demand.state_slots:
            # It does not count slots as it admits, so copies must not keep what it needs.
            if self.owner.available(STATE) < demand.state_slots:
                self._poll(wait=True)
            short = max(0, demand.state_slots - self.pages.free_pages(STATE))
            demand = KVDemand(demand.full_tokens, demand.window_tokens, short)
        return super().evict_pool_shortfalls(demand)

    def maybe_hand_to_session(self, req: Any) -> None:
        """SGLang's one call for each request of a prefill batch once its row is written."""
        request = self._held(req)
        if self.states and request.end and not request.admitted:
            self.states.resume(req, request)
        self._queue.leave(req.cache_request_handle)
        self.planner.admit(request, req.retracted_stain, None, req.rid)
        if self.runtime.canary is not None:
            self.rows.check(self._row(req), request, self._last_restore)
        self._changed = True

    def lease_checkpoint_state_slots(self, reqs: Sequence[Any]) -> AbstractContextManager[None]:
        """A prefill has ended and its tokens are not sent yet: the time for its verdicts."""
        if self.runtime.canary is not None or self.planner.ledger.in_flight:
            self._poll()
        return nullcontext()

    def checkpoint(self, req: Any, *, up_to: int, **_: Any) -> None:
        request, size = self._held(req), self.page_size
        tokens = of_request(req).token_ids
        if req.bidir_prefix_len >= 0:  # What follows it attends to later tokens.
            up_to = min(up_to, req.bidir_prefix_len)
        ahead = self._lookahead  # The last position's draft KV waits for the token after it.
        start, end = request.end, (min(up_to, len(tokens)) - ahead) // size
        snapshot = 0
        if self.states:  # At the end of a chunk, the draft has had the prompt's next token.
            snapshot = self.states.last_snapshot(req, request, min(up_to, len(tokens) - ahead))
            end = max(end, snapshot)
        if end > start:
            request.key.extend(tokens[len(request.key.tokens) + ahead : end * size + ahead])
            row, starts = self._row(req), [start]
            if self.window:  # A decoding request has freed its own old SWA pages.
                starts.append(min(end, max(start, req.kv.get_evicted_seqlen(self.window) // size)))
            self.planner.publish(request, own := self.rows.take(row, request.key, starts, end))
            if not np.array_equal(shared := request.hold.full_pages(start), own.tables[FULL]):
                row[start * size : end * size] = self.rows.slots(shared)
            req.kv.protect_prefix(end * size)
            req.kv.record_insert(end * size)
        self.planner.slide(request, up_to - ahead)  # Also at the end: what is behind is older.
        if self.states:
            if snapshot:
                self.states.donate(req, request, snapshot)
            req.mamba_branching_seqlen = self.states.next_wanted(request.snapshots, up_to)
        if req.finished():
            self.planner.finish(request)
        self._changed = True

    def release_swa_prefix_lock(self, req: Any) -> None:
        if req.lock is not None and (request := req.lock.receipt.node_id) is not None:
            self.planner.slide(request, req.seqlen - 1)

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        if self.states:
            self.states.release(req)
        if req.finished():  # Or else it was retracted.
            self.planner.forget(req.rid)
        self._changed = True

    def flush_pending_backups(self) -> None:
        """After each batch's results."""
        self.owner.back_up()
        if self._changed:
            self.publish_metrics()

    def wait_fenced_writes(self) -> None:
        """When idle. With the memory saver, SGLang may unmap the pools next, before `reset`."""
        if self.planner.ledger.in_flight and get_exec().features.enable_memory_saver:
            self.runtime.executor.synchronize()

    def reset(self) -> None:
        """For /flush_cache and weight updates. SGLang clears its allocators next."""
        self.planner.flush()
        self._poll(wait=True)
        self.planner.release_all()
        if self.events is not None:
            self.events.cleared()
        self.publish_metrics()

    def release_host_resources(self) -> None:
        """After SIGTERM, once the requests have ended."""
        self.runtime.stop_recording()
        if self.planner.storage is not None:
            self.planner.storage.end_fetches()
            self.runtime.finish_storage()
        self.runtime.detach_storage()
        self.runtime.executor.close()

    def _held(self, req: Any) -> Request:
        """A miss is not held until it runs, and one that SGLang forced has no key either."""
        receipt = req.lock.receipt
        if receipt.node_id is None:
            if not (isinstance(req.last_node, Request) and len(req.last_node.key.tokens)):
                key = key_for(of_request(req), self._lookahead)
                req.last_node = Request(key, self.planner.match(key, 0), self._hints(req))
            self.planner.hold(req.last_node)
            receipt.node_id = req.last_node
        return cast(Request, receipt.node_id)

    def _hints(self, req: Any) -> Hints:
        if req is None:
            return NO_HINTS
        # An adapter's id says nothing of its weights.
        return Hints((self._by_priority and req.priority) or 0, store=req.lora_id is None)

    def _row(self, req: Any) -> torch.Tensor:
        row: torch.Tensor = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        return row

    def _poll(self, *, wait: bool = False) -> None:
        failed, in_flight = self.planner.stats.failed_copies, len(self.planner.ledger.in_flight)
        errors = self.planner.stats.storage_errors
        self._changed |= bool(self.runtime.poll(copies=wait, checks=wait))
        self._changed |= len(self.planner.ledger.in_flight) < in_flight
        self._changed |= self.planner.stats.storage_errors > errors
        if self.planner.stats.failed_copies > failed:
            for hold in self.planner.holds.taken:
                # A running request has read pages that were never written.
                if isinstance(hold.tip.error, CopyError):
                    raise hold.tip.error
