"""SGLang's `BasePrefixCache`, in the order in which its scheduler calls it.

SGLang's node handles are `Prefix` records, and its lock receipts carry a `Hold`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.mem_cache import base_prefix_cache as base
from sglang.srt.runtime_context import get_exec

from hiradix._errors import CopyError
from hiradix._layout import FULL
from hiradix._planner.driven import Driven, Prefix
from hiradix._planner.packing import UnconfirmedError
from hiradix._planner.planner import full_pages
from hiradix._runtime import Runtime
from hiradix._store.slots import EnginePages
from hiradix._tree.node import Hold
from hiradix.integrations.sglang._allocator import SglangAllocator
from hiradix.integrations.sglang._keys import key_for, of_request
from hiradix.integrations.sglang._pools import SWA
from hiradix.integrations.sglang._reports import Reports
from hiradix.integrations.sglang._rows import Rows
from hiradix.integrations.sglang._streams import Controller, Streams

if TYPE_CHECKING:
    from hiradix.metrics import Publisher


class HiradixCache(Reports):
    def __init__(
        self, context: Any, runtime: Runtime, allocator: SglangAllocator, pages: EnginePages
    ) -> None:
        super().__init__(context.params, runtime, pages)
        worker, pool = context.tp_worker, self.token_to_kv_pool_allocator.get_kvcache()
        self.driven = Driven(runtime.planner, max(0, context.params.chunked_prefill_size or 0))
        self.streams = Streams(runtime, worker.model_runner.forward_stream, pool.layer_num)
        self.rows = Rows(runtime, allocator, pages, self.streams)
        self.publisher: Publisher | None = None
        self._changed = False
        self._generates = context.model_config.is_generation
        if context.enable_hierarchical_cache:
            self.cache_controller = Controller()
            pool.register_layer_transfer_counter(self.streams)
            worker.register_hicache_layer_transfer_counter(self.streams)

    def check_hicache_events(self) -> None:
        """Before each batch. SGLang skips `flush_pending_backups` after the first of a burst."""
        self._back_up()
        # Every rank has the same copies in flight, so all of them skip the collective or none.
        if self.planner.ledger.in_flight:
            self._poll()
            if not self.planner.ledger.in_flight:  # There may be no next batch.
                self._publish_metrics()

    def match_prefix(self, params: Any) -> Any:
        key = key_for(params.key, params.req and params.req.last_node)
        prefix, size = self.driven.match(key, len(params.key)), self.page_size
        windows = {}
        if prefix.on_host and self.window:
            windows[self.window] = self.driven.restore_pages(prefix, SWA) * size
        return base.MatchResult(
            device_prefix_len=prefix.end * size,
            last_device_node=prefix,
            last_host_node=prefix,
            best_match_node=prefix,
            host_hit_length=prefix.on_host * size,
            window_host_hit_lengths=windows,
            full_kv_hit_length=prefix.found.stored * size,
        )

    def inc_lock_ref(self, node: Any) -> Any:
        hold = self.driven.lock(node) if isinstance(node, Prefix) and node.end else None
        return base.IncLockRefResult(node_id=hold)

    def dec_lock_ref(self, node: Any, params: Any = None) -> Any:
        if params.node_id is not None:
            self.planner.release(params.node_id)
            self.streams.fence()
        return base.DecLockRefResult()

    def init_load_back(self, params: Any) -> tuple[int, Prefix] | None:
        prefix = params.best_match_node
        try:
            with self.pages.batched():
                restored = self.driven.restore(prefix)
        except UnconfirmedError:  # Rare: its pages left the device moments ago.
            self._poll(wait=True)
            return self.init_load_back(params)
        self.streams.fence()
        return (params.host_hit_length, prefix) if restored else None

    def ready_to_load_host_cache(self) -> int:
        if not self._generates:  # An embedding forward does not call the layer counter.
            self.streams.after_restore(self.driven.last_restore)
        return self.streams.announce(self.driven.last_restore)

    def path_device_indices(self, node: Prefix) -> torch.Tensor:
        assert node.node is not None
        return self.rows.slots(full_pages(self.planner.radix.cut(node.node, node.end)))

    def evict(self, params: Any) -> Any:
        wanted = [params.num_tokens, params.window_num_tokens.get(self.window, 0)]
        owned = self.pages.owned
        before = [owned(c) for c in self.planner.components]
        with self.pages.batched():
            self.driven.evict(wanted)
        self.streams.fence()
        self._changed = True
        freed = [(count - owned(c)) * self.page_size for c, count in enumerate(before)]
        windows = {self.window: freed[SWA]} if self.window else {}
        return base.EvictResult(freed[FULL], window_num_tokens_evicted=windows)

    def maybe_hand_to_session(self, req: Any) -> None:
        """SGLang's one call for each request of a prefill batch once its row is written."""
        prefix, hold = self._place(req)
        self.driven.admit(prefix, hold)
        if self.runtime.canary is not None:
            self.rows.check(self._row(req), prefix.key, hold, self.driven.last_restore)
        self._changed = True

    def lease_checkpoint_state_slots(self, reqs: Sequence[Any]) -> AbstractContextManager[None]:
        """A prefill has ended and its tokens are not sent yet: the time for its verdicts."""
        if self.runtime.canary is not None or self.planner.ledger.in_flight:
            self._poll()
        return nullcontext()

    def checkpoint(self, req: Any, *, up_to: int, **_: Any) -> None:
        (prefix, hold), size = self._place(req), self.page_size
        tokens = of_request(req).token_ids
        if req.bidir_prefix_len >= 0:  # What follows it attends to later tokens.
            up_to = min(up_to, req.bidir_prefix_len)
        start, end = hold.tip.end, min(up_to, len(tokens)) // size
        if end > start:
            prefix.key.extend(tokens[len(prefix.key.tokens) : end * size])
            row, starts = self._row(req), [start]
            if self.window:  # A decoding request has freed its own old SWA pages.
                starts.append(min(end, max(start, req.kv.get_evicted_seqlen(self.window) // size)))
            own = self.rows.take(row, prefix.key, starts, end)
            with self.pages.batched():
                shared = self.driven.publish(prefix, hold, own)
            if shared is not None:
                row[start * size : end * size] = self.rows.slots(shared)
            req.kv.protect_prefix(end * size)
            req.kv.record_insert(end * size)
        if req.finished():
            self.driven.finish(hold)
        else:
            self.driven.slide(hold, up_to)
        self.streams.fence()
        self._changed = True

    def release_swa_prefix_lock(self, req: Any) -> None:
        if req.lock is not None and (hold := req.lock.receipt.node_id) is not None:
            self.driven.slide(hold, req.seqlen - 1)
            self.streams.fence()

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        self._changed = True

    def flush_pending_backups(self) -> None:
        """After each batch's results."""
        self._back_up()
        if self._changed:
            self._publish_metrics()

    def wait_fenced_writes(self) -> None:
        """When idle. `reset` drains the copies, unless SGLang has unmapped the pools by then."""
        if (
            self.planner.ledger.in_flight
            and self.runtime.pools.device.type == "cuda"
            and get_exec().features.enable_memory_saver
        ):
            torch.cuda.synchronize()

    def reset(self) -> None:
        """For /flush_cache and weight updates. SGLang clears its allocators next."""
        self._poll(wait=True)
        for hold in list(self.planner.holds):
            self.planner.release(hold)
        with self.pages.batched():
            self.planner.flush()
        if self.events is not None:
            self.events.cleared()
        self._publish_metrics()

    def release_host_resources(self) -> None:
        self.runtime.executor.close()

    def _place(self, req: Any) -> tuple[Prefix, Hold]:
        """A miss has no hold until it runs, and one that SGLang forced has no key either."""
        if not isinstance(req.last_node, Prefix):
            req.last_node = self.driven.match(key_for(of_request(req)), 0)
        receipt = req.lock.receipt
        if receipt.node_id is None:
            receipt.node_id = self.driven.lock(req.last_node)
        return req.last_node, receipt.node_id

    def _row(self, req: Any) -> torch.Tensor:
        row: torch.Tensor = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        return row

    def _back_up(self) -> None:
        self.driven.back_up()
        self.streams.fence()

    def _poll(self, *, wait: bool = False) -> None:
        failed, in_flight = self.planner.stats.failed_copies, len(self.planner.ledger.in_flight)
        self._changed |= bool(self.runtime.poll(copies=wait, checks=wait))
        self.streams.fence()
        self._changed |= len(self.planner.ledger.in_flight) < in_flight
        if self.planner.stats.failed_copies > failed:
            for hold in self.planner.holds:
                # A running request has read pages that were never written.
                if isinstance(hold.tip.error, CopyError):
                    raise hold.tip.error

    def _publish_metrics(self) -> None:
        self._changed = False
        if self.publisher is not None:
            self.publisher.update()
