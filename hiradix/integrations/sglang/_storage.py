"""The calls of `BasePrefixCache` for storage: prefetches, endpoints and weight updates."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sglang.srt import runtime_context as config
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache

from hiradix._base.errors import HiradixError
from hiradix._planner.frontends.engine.storage import PREFETCH_POLICIES
from hiradix._planner.request import Request
from hiradix.integrations._identical import gather_over
from hiradix.integrations._identity import announce
from hiradix.integrations.sglang._identity import Weights
from hiradix.integrations.sglang._ranks import server_groups
from hiradix.integrations.sglang._reports import ReadingCalls
from hiradix.integrations.sglang._storage_options import read_options

logger = logging.getLogger("hiradix")


class StorageCalls(ReadingCalls):
    hicache_storage_pass_prefix_keys = False
    identical: int
    """The length of each run of ranks that have the same KV."""
    _backend = ""

    def start_storage(self, runners: Callable[[], Sequence[Any]]) -> None:
        """Begin to follow the weights. All the server's ranks call this together as it starts."""
        memory, self._weights = config.get_memory(), Weights(self.context.server_args, runners)
        self.requests.storage.policy = memory.hicache_storage_prefetch_policy
        self.follow_adapters(partial(gather_over, groups=server_groups(self.context)))
        if memory.hicache_storage_backend is not None:
            self._attach(
                memory.hicache_storage_backend, memory.hicache_storage_backend_extra_config
            )
            gather_over(None, server_groups(self.context))  # All have posted their digests.
            self.turn_storage_on()

    def follow_adapters(self, gather: Callable[[Any], Sequence[Any]]) -> None:
        """The ranks that `gather` reaches call this together, after each load or unload."""
        context = self.context
        if (manager := context.tp_worker.model_runner.lora_manager) is not None:
            self.adapters.follow(manager, gather, context.params.pp_size * context.tp_size)

    def turn_storage_on(self) -> None:
        """Each rank turns storage on by itself, and a plan fails while it is off on any of them."""
        if self.requests.storage.turn_on(self._identify_weights):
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
        most = len(matched_prefix_tokens) + len(new_tokens)
        self.requests.storage.arrive(handle, request.key, most)

    def check_prefetch_progress(self, handle: Any) -> bool:
        return not self.requests.storage.must_wait(handle)

    def pop_prefetch_loaded_span(self, handle: Any) -> tuple[int, int]:
        tokens = self.requests.storage.fetched(handle)
        return len(tokens), tokens.start

    def _abandon_attempt(self, handle: Any) -> None:
        self.requests.abort(handle.rid, handle)

    def transfers_in_flight(self) -> bool:
        """While this is true SGLang neither sleeps nor flushes, and a weight update must flush."""
        return self.runtime.storage_busy and not self.requests.storage.weights_are_changing

    def storage_kv_hint_sources(self) -> list[Any]:
        return []

    def begin_weight_update(self) -> None:
        self._weights.begin_update()
        self.requests.storage.begin_weight_update()
        clear_mm_embedding_cache()  # Or new KV would rest on the former encoder's outputs.
        self.publish_metrics()

    def end_weight_update(self) -> None:
        self.requests.storage.end_weight_update()
        if self.runtime.storage is not None:
            self._weights.post()

    def attach_storage_backend(
        self,
        storage_backend: str,
        storage_backend_extra_config_json: str | None = None,
        hicache_storage_prefetch_policy: str | None = None,
        **_: Any,
    ) -> tuple[bool, str]:
        """SGLang calls this only while the server is idle."""
        policy = hicache_storage_prefetch_policy or self.requests.storage.policy
        if policy not in (known := tuple(PREFETCH_POLICIES)):
            return False, f"The prefetch policy must be one of {known}, got {policy!r}."
        if self.runtime.storage is not None:
            if storage_backend != self._backend:
                return False, f"The backend {self._backend!r} is attached: detach it first."
            self.requests.storage.policy = policy
            return True, "The backend is attached already, and now has this prefetch policy."
        # The stages do not get the call at the same time, so they cannot open a store together.
        if self.context.params.pp_size > 1:
            return False, "In a pipeline, hiradix needs its storage from the server's start."
        try:
            self._attach(storage_backend, storage_backend_extra_config_json)
        except HiradixError as error:
            return False, str(error)
        self.requests.storage.policy = policy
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
        """The ranks that take a control request in the same step must call this together."""
        if cause := self.requests.storage.clear(_first_failure):
            logger.error("hiradix: storage was not cleared, as %s", cause)
            if self.runtime.storage is not None:
                logger.warning("hiradix: storage is off until a clear succeeds")
        self.turn_storage_on()
        self.publish_metrics()
        return cause is None

    def _attach(self, backend: str, extra_config: str | None) -> None:
        self._weights.require_visible()
        context = self.context
        folder = context.server_args.file_storage_path
        ranks = context.params.pp_size * context.tp_size
        storage, patience = read_options(backend, extra_config, folder, context.tp_rank, ranks)
        if not self.requests.storage.weights_are_changing:
            self._weights.post()
        executor = self.runtime.attach_storage(storage, self.identical, patience.prefetch_threshold)
        self.requests.storage.attached(patience)
        self._backend = backend
        self.cache_controller.storage_backend = executor.store  # SGLang reports its class's name.

    def _identify_weights(self) -> str | None:
        executor = self.runtime.storage
        assert executor is not None
        if (identity := self._weights.identity(executor.storage.model)) is None:
            return None
        announce(identity, executor, logger)
        return identity.name


def _first_failure(cause: str | None) -> str | None:
    return next(filter(None, control_request_all_gather_object(cause)), None)
