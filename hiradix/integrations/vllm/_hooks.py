"""Where the connector reaches into vLLM, for what vLLM does not tell a connector.

Each hook looks up whether its engine has this connector, and does nothing for another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.worker_base import WorkerWrapperBase

from hiradix.integrations._patching import call_before

NAME = "HiradixConnector"

# Methods of vLLM's workers that only read the weights, so a call raises no doubt about them.
# Every readiness probe calls `has_incomplete_weight_update`.
_READING = (
    "has_incomplete_weight_update",
    "compute_weight_checksums",
    "get_model_inspection",
    "synchronize_device",
)


def is_ours(config: Any) -> bool:
    transfer = config.kv_transfer_config
    return bool(transfer and transfer.kv_connector == NAME and config.model_config)


def before_configuration_ends(hook: Callable[[Any], object]) -> None:
    """Call `hook` with the configuration before the weights load, which is earlier than vLLM shows
    it to a connector. vLLM imports the connector in time, while it builds the configuration."""
    call_before(VllmConfig, "_verify_kv_transfer_compat", lambda c: is_ours(c) and hook(c))


def before_worker_call(name: str, hook: Callable[[Any], None]) -> None:
    """Give `hook` vLLM's worker before each call of its method `name`, which takes no arguments.

    The worker's class is only known later, but every executor calls it through this wrapper.
    """

    def call(wrapper: Any) -> Any:
        if is_ours(wrapper.vllm_config):
            hook(wrapper.worker)
        return getattr(wrapper.worker, name)()

    setattr(WorkerWrapperBase, name, call)


@functools.cache
def announce_updates() -> None:
    """Make the connector doubt the weights whenever vLLM may be about to update them.

    An update from outside the engine's process is a call of all workers, and nothing shows which
    such calls write weights. One from inside shows only by the reset that vLLM's cache then needs.
    """
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    def before_reset(scheduler: Any, *_: Any, **__: Any) -> None:
        if is_ours(scheduler.vllm_config):
            scheduler.connector.doubt_weights(scheduler.encoder_cache_manager.cached)

    def before_call(core: Any, method: object, *_: Any, **__: Any) -> None:
        if method not in _READING and hasattr(core, "scheduler"):  # A starting core has none.
            before_reset(core.scheduler)

    def before_adapter(core: Any, lora_request: Any) -> None:
        if is_ours(core.vllm_config):
            core.scheduler.connector.load_adapter(lora_request)

    call_before(Scheduler, "reset_prefix_cache", before_reset)
    call_before(EngineCore, "collective_rpc", before_call)
    call_before(EngineCore, "add_lora", before_adapter)
