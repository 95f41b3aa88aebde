"""The part of `BasePrefixCache` that concerns storage: prefetches, endpoints and weight updates."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sglang
from sglang.srt import runtime_context as config
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.radix_attention import RadixAttention

from hiradix._errors import HiradixError, StorageError
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import Request
from hiradix._runtime import Runtime
from hiradix._store.slots import EnginePages
from hiradix.integrations._identical import gather_over
from hiradix.integrations._queue import Patience, Queue
from hiradix.integrations._weights import describe_model, models_with, weights_digest
from hiradix.integrations.sglang._ranks import server_groups
from hiradix.integrations.sglang._reports import Reports
from hiradix.integrations.sglang._storage_options import read_options

logger = logging.getLogger("hiradix")

_POLICIES = ("best_effort", "wait_complete", "timeout")
# Besides the weights and the pools' shapes, these decide what a page's bytes mean.
_KV_OPTIONS = (
    "served_model_name",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "context_length",
    "speculative_algorithm",
    "speculative_draft_model_path",
    "dcp_size",
    "attn_cp_size",
    "pp_size",
)


class StorageCalls(Reports):
    """Each run of `identical` ranks has the same KV."""

    hicache_storage_pass_prefix_keys = False

    def __init__(
        self, context: Any, runtime: Runtime[EngineOwner], pages: EnginePages, identical: int
    ) -> None:
        super().__init__(context.params, runtime, pages)
        self._context, self._identical = context, identical
        self._queue, self._backend, self._policy = Queue(self.planner, Patience()), "", "timeout"
        self._models: list[Any] = []
        self._weights: list[str] = []
        self._updated = False

    def start_storage(self) -> None:
        """A collective call of all the server's ranks, as it starts."""
        memory = config.get_memory()
        # Later, SGLang may have hidden its objects from the garbage collector.
        self._models = models_with(lambda module: isinstance(module, RadixAttention))
        self._policy = memory.hicache_storage_prefetch_policy
        if memory.hicache_storage_backend is not None:
            self._attach(
                memory.hicache_storage_backend, memory.hicache_storage_backend_extra_config
            )

    def is_backuped(self, node: Any) -> bool:
        """Whether SGLang should go on to `prefetch_from_storage`."""
        return isinstance(node, Request) and node.hold.hints.store

    def is_root(self, node: Any) -> bool:
        return False

    def get_last_hash_value(self, node: Any) -> None:
        return None

    def prefetch_from_storage(
        self,
        handle: Any,
        request: Request,
        new_tokens: Sequence[int],
        *_: Any,
        matched_prefix_tokens: Sequence[int],
        **__: Any,
    ) -> None:
        tokens = len(matched_prefix_tokens) + len(new_tokens) - request.key.lookahead
        self._queue.arrive(
            handle, request.key, max(0, tokens) // self.page_size, self.runtime.seconds
        )

    def check_prefetch_progress(self, handle: Any) -> bool:
        """Ranks may ask about different requests, so this only reads what they have agreed on."""
        now = {"best_effort": math.inf, "wait_complete": -math.inf}.get(self._policy)
        return not self._queue.must_wait(handle, now or self.runtime.seconds)

    def pop_prefetch_loaded_span(self, handle: Any) -> tuple[int, int]:
        tokens = self._queue.fetched(handle)
        return len(tokens), tokens.start

    def _abandon_attempt(self, handle: Any) -> None:
        self._queue.leave(handle)
        self.planner.forget(handle.rid)  # It may have been waiting since a retraction.

    def transfers_in_flight(self) -> bool:
        """SGLang does not sleep meanwhile. Nor does it flush, which a weight update must."""
        return self.runtime.storage_busy and not self._updated

    def storage_kv_hint_sources(self) -> list[Any]:
        return []

    def weights_are_changing(self) -> None:
        self._weights, self._updated = [], True
        if self.runtime.storage and self.planner.storage:
            self.runtime.storage.turn_off("the weights were updated. Attach it again to go on")
            self.planner.storage.flush()

    def attach_storage_backend(
        self,
        storage_backend: str,
        storage_backend_extra_config_json: str | None = None,
        hicache_storage_prefetch_policy: str | None = None,
        **_: Any,
    ) -> tuple[bool, str]:
        """The server is idle."""
        parallel, policy = config.get_parallel(), hicache_storage_prefetch_policy or self._policy
        if policy not in _POLICIES:
            return False, f"The prefetch policy must be one of {_POLICIES}, got {policy!r}."
        if self.runtime.storage is not None and not self._updated:
            if storage_backend != self._backend:
                return False, f"The backend {self._backend!r} is attached: detach it first."
            self._policy = policy
            return True, "The backend is attached already, and now has this prefetch policy."
        # These ranks do not get the call at the same time, so they cannot tell each other anything.
        if self._context.params.pp_size > 1 or (parallel.attn_dp_enabled and not self._weights):
            return False, "With these ranks, hiradix needs its storage from the server's start."
        if not (detached := self.detach_storage_backend())[0]:
            return detached
        try:
            self._attach(storage_backend, storage_backend_extra_config_json)
        except HiradixError as error:
            return False, str(error)
        if self._updated:  # The update may have kept the KV of the old weights.
            self.planner.flush()
        self._policy, self._updated = policy, False
        return True, "The backend is attached."

    def detach_storage_backend(self) -> tuple[bool, str]:
        if self.runtime.storage_busy:
            return False, "Storage still has work in flight: try again."
        self.runtime.detach_storage()
        self.cache_controller.storage_backend = None
        return True, "The backend is detached."

    def clear_storage_backend(self) -> None:
        if (executor := self.runtime.storage) is not None:
            try:
                executor.call(lambda store: store.clear(), executor.storage.close_timeout)
            except StorageError as error:  # SGLang would stop.
                logger.error("hiradix: storage was not cleared, as %s", error)

    def _read_weights(self) -> None:
        if not self._weights:
            context = self._context
            ours = weights_digest({context.tp_worker.model_runner.model, *self._models})
            self._weights = gather_over(ours, server_groups(context))

    def _attach(self, backend: str, extra_config: str | None) -> None:
        context, view = self._context, resolving_view(self._context.server_args)
        ranks = context.tp_size * context.params.pp_size
        storage, patience = read_options(backend, extra_config, context.tp_rank, ranks)
        self._read_weights()
        options = [sglang.__version__, *(getattr(view, name) for name in _KV_OPTIONS)]
        model = describe_model(
            context.model_config.hf_config, storage.model, self._weights, options
        )
        storage = replace(storage, model=model)
        executor = self.runtime.attach_storage(
            storage, self._identical, patience.prefetch_threshold
        )
        logger.info("hiradix: storage is on, in %r", storage._place)
        self._queue, self._backend = Queue(self.planner, patience), backend
        self.cache_controller.storage_backend = executor.store  # SGLang reports its class's name.
