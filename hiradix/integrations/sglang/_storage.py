"""The part of `BasePrefixCache` that concerns storage: prefetches, endpoints and weight updates."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt import runtime_context as config
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache

from hiradix._base.errors import HiradixError, StorageError
from hiradix._planner.frontends.waiting import Patience, WaitingFetches
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import Request
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix.integrations._identical import gather_over
from hiradix.integrations._identity import announce
from hiradix.integrations.sglang._identity import Weights
from hiradix.integrations.sglang._ranks import server_groups
from hiradix.integrations.sglang._reports import Reports
from hiradix.integrations.sglang._storage_options import read_options

logger = logging.getLogger("hiradix")

_POLICIES = ("best_effort", "wait_complete", "timeout")


class StorageCalls(Reports):
    """Each run of `identical` ranks has the same KV."""

    hicache_storage_pass_prefix_keys = False

    def __init__(
        self, context: Any, runtime: Runtime[EngineOwner], pages: EnginePages, identical: int
    ) -> None:
        super().__init__(context.params, runtime, pages)
        self._context, self._identical = context, identical
        self._queue, self._backend, self._policy = (
            WaitingFetches(self.planner, Patience()),
            "",
            "timeout",
        )
        self._weights: Weights | None = None
        self._trusted_at: int | None = 0
        """The canary's findings when the store was last attached or cleared, or None after a clear
        that failed. With any more of them, it may have wrong KV."""

    @property
    def weights_are_changing(self) -> bool:
        return self._weights is not None and self._weights.are_changing

    def start_storage(self, runners: Callable[[], Sequence[Any]]) -> None:
        """A collective call of all the server's ranks, as it starts."""
        memory, self._weights = config.get_memory(), Weights(self._context.server_args, runners)
        self._policy = memory.hicache_storage_prefetch_policy
        if memory.hicache_storage_backend is not None:
            self._attach(
                memory.hicache_storage_backend, memory.hicache_storage_backend_extra_config
            )
            gather_over(None, server_groups(self._context))  # All have posted their digests.
            self.turn_storage_on()

    def turn_storage_on(self) -> None:
        """Turn this rank's storage on once all ranks have posted digests of their weights. A plan
        fails while storage is off on any of its ranks."""
        storage, weights = self.runtime.storage, self._weights
        if storage is None or storage.is_on or self._trusted_at != self.planner.stats.violations:
            return
        if identity := weights and weights.identity(storage.storage.model):
            storage.rename(identity.name)
            announce(identity, storage, logger)
            self.publish_metrics()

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
        self.turn_storage_on()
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
        return self.runtime.storage_busy and not self.weights_are_changing

    def storage_kv_hint_sources(self) -> list[Any]:
        return []

    def begin_weight_update(self) -> None:
        """Before each call that may write weights. Even one that fails may have written some."""
        assert self._weights is not None
        self._weights.begin_update()
        if self.runtime.storage is not None:
            self.runtime.storage.turn_off(None)
        self.planner.flush()
        clear_mm_embedding_cache()  # Or new KV would rest on the former encoder's outputs.
        self.publish_metrics()

    def end_weight_update(self) -> None:
        """After the last such call, when the weights are whole again."""
        assert self._weights is not None
        self._weights.are_changing = False
        if self.runtime.storage is not None:
            self._weights.post()

    def attach_storage_backend(
        self,
        storage_backend: str,
        storage_backend_extra_config_json: str | None = None,
        hicache_storage_prefetch_policy: str | None = None,
        **_: Any,
    ) -> tuple[bool, str]:
        """The server is idle."""
        policy = hicache_storage_prefetch_policy or self._policy
        if policy not in _POLICIES:
            return False, f"The prefetch policy must be one of {_POLICIES}, got {policy!r}."
        if self.runtime.storage is not None:
            if storage_backend != self._backend:
                return False, f"The backend {self._backend!r} is attached: detach it first."
            self._policy = policy
            return True, "The backend is attached already, and now has this prefetch policy."
        # The stages do not get the call at the same time, so they cannot open a store together.
        if self._context.params.pp_size > 1:
            return False, "In a pipeline, hiradix needs its storage from the server's start."
        try:
            self._attach(storage_backend, storage_backend_extra_config_json)
        except HiradixError as error:
            return False, str(error)
        self._policy = policy
        self.turn_storage_on()
        return True, "The backend is attached."

    def detach_storage_backend(self) -> tuple[bool, str]:
        if self.runtime.storage_busy:
            return False, "Storage still has work in flight: try again."
        self.runtime.detach_storage()
        self.cache_controller.storage_backend = None
        self.publish_metrics()
        return True, "The backend is detached."

    def clear_store(self) -> bool:
        """A collective call of the ranks that take a control request in the same step."""
        executor, tier, cause = self.runtime.storage, self.planner.storage, None
        try:
            if executor is None or tier is None:
                raise StorageError("no backend is attached")
            executor.delete("", tier.flush)
        except StorageError as error:
            cause = str(error)
        if cause := next(filter(None, control_request_all_gather_object(cause)), None):
            logger.error("hiradix: storage was not cleared, as %s", cause)
            if executor is not None:
                executor.turn_off(None)
                logger.warning("hiradix: storage is off until a clear succeeds")
        self._trusted_at = None if cause else self.planner.stats.violations
        self.turn_storage_on()
        self.publish_metrics()
        return cause is None

    def _attach(self, backend: str, extra_config: str | None) -> None:
        context, weights = self._context, self._weights
        assert weights is not None
        weights.require_visible()
        folder = context.server_args.file_storage_path
        ranks = context.params.pp_size * context.tp_size
        storage, patience = read_options(backend, extra_config, folder, context.tp_rank, ranks)
        weights.post()
        executor = self.runtime.attach_storage(
            storage, self._identical, patience.prefetch_threshold
        )
        executor.turn_off(None)  # Until all ranks' weights are known.
        self._trusted_at = self.planner.stats.violations
        self._queue, self._backend = WaitingFetches(self.planner, patience), backend
        self.cache_controller.storage_backend = executor.store  # SGLang reports its class's name.
