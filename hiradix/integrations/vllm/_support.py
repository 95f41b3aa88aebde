"""Reads vLLM's configuration, and refuses the servers that hiradix cannot serve."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hiradix._errors import UnsupportedError
from hiradix.integrations.vllm._geometry import Group, Layer

# By exact class: a subclass may have other rules or other state.
_MANAGERS = ("FullAttentionManager", "SlidingWindowManager")
_SPECS = ("AttentionSpec", "MLAAttentionSpec")
_DRAFTS_WITHOUT_KV = (None, "ngram", "ngram_gpu", "suffix")


def require_supported(config: Any, cache: Any) -> None:
    """Names all that stands in the way, so that one restart is enough."""
    if found := list(dict.fromkeys([*_options(config), *_groups(cache)])):
        raise UnsupportedError(
            f"HiradixConnector does not support {'; '.join(found)}. Drop that, or the connector."
        )


def groups_of(config: Any, cache: Any) -> list[Group]:
    whole_blocks = config.cache_config.get_resolved_kv_cache_layout().is_block_compact
    # A layer that reads another's KV has no tensor of its own.
    owners = {name for tensor in cache.kv_cache_tensors for name in tensor.layers}
    return [
        Group(
            [
                Layer(name, spec.dtype, spec.page_size_bytes, 1 if whole_blocks else spec.num_heads)
                for name, spec in group.kv_cache_specs.items()
                if name in owners
            ],
            group.block_size,
            group.sliding_window_reach + 1
            if group.manager_cls.__name__ == "SlidingWindowManager"
            else None,
        )
        for group in cache.kv_cache_groups
    ]


def _options(config: Any) -> Iterator[str]:
    parallel, role = config.parallel_config, config.kv_transfer_config.kv_role
    method = config.speculative_config and config.speculative_config.method
    device = config.device_config.device_type
    refused = {
        f"the kv_role {role!r} (it must be 'kv_both')": role != "kv_both",
        # vLLM turns it off for models whose KV is not a function of the prefix.
        "running without prefix caching (--no-enable-prefix-caching, or implied by the model)": (
            not config.cache_config.enable_prefix_caching
        ),
        f"the device {device}": device not in ("cuda", "cpu"),
        "pipeline parallelism (--pipeline-parallel-size)": parallel.pipeline_parallel_size > 1,
        "context parallelism (--decode-context-parallel-size, --prefill-context-parallel-size)": (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        ),
        "a scheduler on every rank (--distributed-executor-backend external_launcher)": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        f"a draft model (the speculative method {method!r}; 'ngram' and 'suffix' work)": (
            method not in _DRAFTS_WITHOUT_KV
        ),
        "auxiliary outputs such as routed experts, which shorten a hit": (
            config.aux_output_config.enabled
        ),
        "diffusion models": config.model_config.is_diffusion,
    }
    return (what for what, present in refused.items() if present)


def _groups(cache: Any) -> Iterator[str]:
    if not cache.kv_cache_groups:
        yield "a model without a KV cache"
    for group in cache.kv_cache_groups:
        if (manager := group.manager_cls.__name__) not in _MANAGERS:
            yield f"cache groups of the kind {manager}"
        elif not group.prefix_cacheable:
            yield "a sliding window that is replayed instead of cached"
        elif group.host_resident or not group.enable_kv_transfer:
            yield "a cache group that connectors may not copy"
        else:
            for spec in group.kv_cache_specs.values():
                if type(spec).__name__ not in _SPECS:
                    yield f"layers of the kind {type(spec).__name__}"
                elif spec.tokens_per_state != 1:
                    yield "compressed KV, with one row for several tokens"
