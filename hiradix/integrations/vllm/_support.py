"""The vLLM servers that hiradix refuses to run in, each with what to change."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from hiradix.integrations._refusal import refuse
from hiradix.integrations._releases import trial
from hiradix.integrations._releases.release import Release
from hiradix.integrations.vllm._options import Options, parse_options
from hiradix.integrations.vllm._releases import SERVER, specs_of_all_stages
from hiradix.integrations.vllm._unknown import unknown_settings

FULL_MANAGER, CHUNK_MANAGER = "FullAttentionManager", "ChunkedLocalAttentionManager"
STATE_MANAGER = "MambaManager"

# Classes must match exactly, because a subclass may have other rules or keep other data.
_MANAGERS = (FULL_MANAGER, "SlidingWindowManager", CHUNK_MANAGER, STATE_MANAGER)
_SPECS = ("AttentionSpec", "MLAAttentionSpec", "MambaSpec")
_MODEL = "serve this model without the connector"
# The first stages learn what was accepted steps later, and only then write the state at a boundary.
_LATE_STATES = "recurrent state with drafts in a pipeline: drop --speculative-config"


def checked_options(config: Any, cache: Any) -> Options:
    """Refuse an unsupported server, or return the connector's options."""
    refuse("HiradixConnector", _options(config, cache) | dict.fromkeys(_groups(cache), True))
    return options_of(config)


def options_of(config: Any) -> Options:
    given = config.kv_transfer_config.kv_connector_extra_config
    stages = config.parallel_config.pipeline_parallel_size
    options = parse_options(given, config.device_config.device_type, stages)
    if trial.folder():
        options.verify, options.storage, options.record = "raise", None, None
    elif options.verify == "off" and not Release.running(SERVER).is_supported:
        options.verify = "log"
    return options


def require_known_options(config: Any, cache: Any) -> None:
    if not (release := Release.running(SERVER)).is_supported:
        refuse(
            "HiradixConnector", release.unknown_options(unknown_settings(release, config, cache))
        )
        release.warn_if_untested(logging.getLogger("vllm.hiradix"))


def _options(config: Any, cache: Any) -> dict[str, object]:
    parallel, model, drafts = config.parallel_config, config.model_config, config.speculative_config
    transfer, pipelined = config.kv_transfer_config, parallel.pipeline_parallel_size > 1
    device, role, method = (
        config.device_config.device_type,
        transfer.kv_role,
        drafts and drafts.method,
    )
    return {
        f"the kv_role {role!r}: set it to 'kv_both'": role != "kv_both",
        # vLLM turns prefix caching off for models whose KV is not a function of the prefix.
        "running without prefix caching: drop --no-enable-prefix-caching, or, if the model "
        "implies it, the connector": not config.cache_config.enable_prefix_caching,
        f"the device {device}: use CUDA or the CPU": device not in ("cuda", "cpu"),
        'packing in a pipeline, whose stages must store pages alike: drop "pack"': (
            pipelined and transfer.kv_connector_extra_config.get("pack") is True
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
        _LATE_STATES: cache.has_mamba_layers and method and pipelined,
        "a draft whose KV depends on later tokens than vLLM's num_hash_lookahead_tokens says: drop "
        "--speculative-config": (
            drafts
            and config.num_hash_lookahead_tokens
            < drafts.speculator_config.num_hash_lookahead_tokens
        ),
        "ReplaySSM and RecoverSSM, which keep part of a state outside its block: drop "
        "--use-replayssm": config.cache_config.use_replayssm,
        f"diffusion models: {_MODEL}": model.is_diffusion,
    }


def _groups(cache: Any) -> Iterator[str]:
    if not cache.kv_cache_groups:
        yield f"a model without a KV cache: {_MODEL}"
    for index, group in enumerate(cache.kv_cache_groups):
        if (manager := group.manager_cls.__name__) == "DFlashSlidingWindowManager":
            yield "a DFlash draft with a sliding window: choose another draft"
        elif manager not in _MANAGERS:
            yield f"cache groups of the kind {manager}: {_MODEL}"
        elif not group.prefix_cacheable:
            yield f"a sliding window that is replayed instead of cached: {_MODEL}"
        elif group.host_resident or not group.enable_kv_transfer:
            yield f"a cache group that connectors may not copy: {_MODEL}"
        else:
            for kind in (type(spec).__name__ for spec in specs_of_all_stages(cache, index)):
                if kind not in _SPECS:
                    yield f"layers of the kind {kind}: {_MODEL}"
