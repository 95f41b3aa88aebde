"""Where the connector reaches into vLLM, for what vLLM does not tell a connector.

Each hook does nothing unless its engine has this connector.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.worker_base import WorkerWrapperBase

from hiradix.integrations._patching import call_before
from hiradix.integrations.vllm._server import adapter_name
from hiradix.integrations.vllm._support import checked_options
from hiradix.integrations.vllm._worker import begin_warm_up

logger = logging.getLogger("vllm.hiradix")

# Methods of vLLM's workers that only read the weights, so a call raises no doubt about them.
# Every readiness probe calls `has_incomplete_weight_update`.
_READING = (
    "has_incomplete_weight_update",
    "compute_weight_checksums",
    "get_model_inspection",
    "synchronize_device",
)


def hook_start_up() -> None:
    """vLLM imports the connector in time for these hooks, while it builds its configuration."""
    call_before(VllmConfig, "_verify_kv_transfer_compat", _check_early)
    _before_worker_call(
        "compile_or_warm_up_model",
        lambda worker: begin_warm_up(worker, checked_options(worker.vllm_config).host_memory),
    )
    # An idle data-parallel engine runs only dummy batches, for which vLLM calls no connector.
    _before_worker_call("execute_dummy_batch", lambda _: get_kv_transfer_group().digests.poll())


@functools.cache
def announce_updates() -> None:
    """Make the connector doubt the weights whenever vLLM may be about to update them.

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

    def before_adapter(core: Any, lora_request: Any) -> None:
        if _is_ours(core.vllm_config):
            core.scheduler.connector.frontend.load_adapter(adapter_name(lora_request))

    call_before(Scheduler, "reset_prefix_cache", before_reset)
    call_before(EngineCore, "collective_rpc", before_call)
    call_before(EngineCore, "add_lora", before_adapter)


def _is_ours(config: Any) -> bool:
    transfer = config.kv_transfer_config
    return bool(transfer and transfer.kv_connector == "HiradixConnector" and config.model_config)


def _check_early(config: Any) -> None:
    """Check the configuration before the weights load, which is before a connector sees it."""
    if not _is_ours(config):
        return
    # A program may still add the options. The connector's constructor checks them in any case.
    if "host_memory" in config.kv_transfer_config.kv_connector_extra_config:
        checked_options(config)
    # An unknown name passes: vLLM's older names are all compact, and it refuses a wrong one.
    layout, cache = KVCacheLayout.__members__.get(envs.VLLM_KV_CACHE_LAYOUT), config.cache_config
    if layout is not None and cache.enable_extensible_kv_cache and not layout.is_block_compact:
        logger.warning(
            "hiradix: the extensible KV cache is off, as vLLM has none for a connector with the "
            "layout %s",
            layout.name,
        )
        cache.enable_extensible_kv_cache = False


def _before_worker_call(name: str, hook: Callable[[Any], None]) -> None:
    """Give `hook` vLLM's worker before each call of its method `name`, which takes no arguments.

    The worker's class is only known later, but every executor calls it through this wrapper.
    """

    def call(wrapper: Any) -> Any:
        if _is_ours(wrapper.vllm_config):
            hook(wrapper.worker)
        return getattr(wrapper.worker, name)()

    setattr(WorkerWrapperBase, name, call)
