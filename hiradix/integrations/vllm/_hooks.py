"""Where the connector reaches into vLLM, for what vLLM does not tell a connector.

Each hook does nothing unless its engine has this connector.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.executor.abstract import Executor
from vllm.v1.worker.worker_base import WorkerWrapperBase

from hiradix.integrations._patching import call_before, target_of
from hiradix.integrations.vllm._route import ENGINE_METHOD
from hiradix.integrations.vllm._server import adapter_name
from hiradix.integrations.vllm._support import options_of
from hiradix.integrations.vllm._worker import begin_warm_up

# Methods of vLLM's workers that only read the weights, so a call raises no doubt about them.
# Every readiness probe calls `has_incomplete_weight_update`.
_READING = (
    "has_incomplete_weight_update",
    "compute_weight_checksums",
    "get_model_inspection",
    "synchronize_device",
)


def hook_workers() -> None:
    """A worker imports the connector in time for these hooks, before its warm-up."""
    _before_worker_call(
        "compile_or_warm_up_model",
        lambda worker: begin_warm_up(worker, options_of(worker.vllm_config).host_memory),
    )
    # An idle data-parallel engine runs only dummy batches, for which vLLM calls no connector.
    _before_worker_call("execute_dummy_batch", lambda _: get_kv_transfer_group().digests.poll())


@functools.cache
def hook_engine() -> None:
    """Let the route delete a tenant, and make the connector doubt the weights whenever vLLM may be
    about to update them.

    An update from outside the engine's process is a call of all workers, and nothing shows which
    such calls write weights. One from inside shows only by the reset that vLLM's cache then needs.
    """
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    def before_reset(scheduler: Any, *_: Any, **__: Any) -> None:
        if _is_ours(scheduler.vllm_config):
            scheduler.connector.frontend.doubt_weights(scheduler.encoder_cache_manager.cached)

    def before_call(core: Any, method: object, *_: Any, **__: Any) -> None:
        if method not in _READING and hasattr(core, "scheduler"):  # A starting core has none.
            before_reset(core.scheduler)

    def before_removal(core: Any, *_: Any, **__: Any) -> None:
        if _is_ours(core.vllm_config):
            core.scheduler.connector.frontend.doubt_adapters()

    def before_adapter(core: Any, lora_request: Any) -> None:
        before_removal(core)  # Loading one may evict another.
        if _is_ours(core.vllm_config):
            core.scheduler.connector.frontend.load_adapter(adapter_name(lora_request))

    def delete_tenant(core: Any, salt: str) -> Future[str | None]:
        """vLLM goes on with its steps, and answers the caller once the future has a result."""
        outcome: Future[str | None] = Future()
        core.scheduler.connector.frontend.delete_tenant(salt, outcome.set_result)
        return outcome

    setattr(EngineCore, ENGINE_METHOD, delete_tenant)
    call_before(Scheduler, "reset_prefix_cache", before_reset)
    call_before(EngineCore, "collective_rpc", before_call)
    call_before(EngineCore, "add_lora", before_adapter)
    call_before(EngineCore, "remove_lora", before_removal)


def _is_ours(config: Any) -> bool:
    transfer = config.kv_transfer_config
    return bool(transfer and transfer.kv_connector == "HiradixConnector" and config.model_config)


def _before_worker_call(name: str, hook: Callable[[Any], None]) -> None:
    """Give `hook` vLLM's worker before each call of its method `name`.

    The worker's class is only known later, but every executor calls it through this wrapper.
    """
    target_of(Executor, name)

    def call(wrapper: Any, *arguments: Any, **options: Any) -> Any:
        if _is_ours(wrapper.vllm_config):
            hook(wrapper.worker)
        return getattr(wrapper.worker, name)(*arguments, **options)

    setattr(WorkerWrapperBase, name, call)
