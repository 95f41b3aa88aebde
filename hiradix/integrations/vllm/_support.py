"""Refuses the servers that hiradix cannot serve."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hiradix._base.errors import UnsupportedError

FULL_MANAGER, CHUNK_MANAGER = "FullAttentionManager", "ChunkedLocalAttentionManager"
STATE_MANAGER = "MambaManager"

# Classes must match exactly, because a subclass may have other rules or keep other data.
_MANAGERS = (FULL_MANAGER, "SlidingWindowManager", CHUNK_MANAGER, STATE_MANAGER)
_SPECS = ("AttentionSpec", "MLAAttentionSpec", "MambaSpec")
_MODEL = "serve this model without the connector"
# The first stages learn what was accepted steps later, and only then write the state at a boundary.
_LATE_STATES = "recurrent state with drafts in a pipeline: drop --speculative-config"
_ADVICE = {
    "DFlashSlidingWindowManager": "a DFlash draft with a sliding window: choose another draft",
}


def require_supported(config: Any, cache: Any = None) -> None:
    """Raise one error that names every unsupported option, so that one restart is enough.

    `cache` is known only once the weights have loaded.
    """
    causes = [*_options(config, cache), *(() if cache is None else _groups(cache))]
    if lines := "".join(f"\n- {cause}" for cause in dict.fromkeys(causes)):
        raise UnsupportedError(f"HiradixConnector does not support{lines}")


def _options(config: Any, cache: Any) -> Iterator[str]:
    parallel, model, transfer = (
        config.parallel_config,
        config.model_config,
        config.kv_transfer_config,
    )
    method = config.speculative_config and config.speculative_config.method
    device, role = config.device_config.device_type, transfer.kv_role
    refused = {
        f"the kv_role {role!r}: set it to 'kv_both'": role != "kv_both",
        # vLLM turns it off for models whose KV is not a function of the prefix.
        "running without prefix caching: drop --no-enable-prefix-caching, or, if the model "
        "implies it, the connector": not config.cache_config.enable_prefix_caching,
        f"the device {device}: use CUDA or the CPU": device not in ("cuda", "cpu"),
        'packing in a pipeline, whose stages must store pages alike: drop "pack"': (
            parallel.pipeline_parallel_size > 1
            and transfer.kv_connector_extra_config.get("pack") is True
        ),
        "a scheduler on every rank: drop --distributed-executor-backend external_launcher": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
        "elastic expert parallelism: drop --enable-elastic-ep": parallel.enable_elastic_ep,
        "fault tolerance: drop --enable-fault-tolerance": parallel.enable_fault_tolerance,
        "sleep mode: drop --enable-sleep-mode": model.enable_sleep_mode,
        "the speculative method 'extract_hidden_states': drop --speculative-config": (
            method == "extract_hidden_states"
        ),
        "auxiliary outputs such as routed experts, which shorten a hit: turn them off": (
            config.aux_output_config.enabled
        ),
        "HiSparse, which has a host tier of its own: drop hisparse_config": (
            config.attention_config.hisparse_config is not None
        ),
        _LATE_STATES: (
            (
                model.is_hybrid or model.is_attention_free
                if cache is None
                else cache.has_mamba_layers
            )
            and method
            and parallel.pipeline_parallel_size > 1
        ),
        "ReplaySSM and RecoverSSM, which keep part of a state outside its block: drop "
        "--use-replayssm": config.cache_config.use_replayssm,
        f"diffusion models: {_MODEL}": model.is_diffusion,
    }
    return (what for what, present in refused.items() if present)


def _groups(cache: Any) -> Iterator[str]:
    if not cache.kv_cache_groups:
        yield f"a model without a KV cache: {_MODEL}"
    for group in cache.kv_cache_groups:
        if (manager := group.manager_cls.__name__) not in _MANAGERS:
            yield _ADVICE.get(manager, f"cache groups of the kind {manager}: {_MODEL}")
        elif not group.prefix_cacheable:
            yield f"a sliding window that is replayed instead of cached: {_MODEL}"
        elif group.host_resident or not group.enable_kv_transfer:
            yield f"a cache group that connectors may not copy: {_MODEL}"
        else:
            for kind in (type(spec).__name__ for spec in group.distinct_specs):
                if kind not in _SPECS:
                    yield f"layers of the kind {kind}: {_MODEL}"
