"""The SGLang servers that hiradix refuses to run in, each with what to change."""

from __future__ import annotations

import logging
from typing import Any

import msgspec
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.configs.model_config import is_deepseek_dsa, uses_compressed_kv_attention
from sglang.srt.environ import envs, exportable_env_vars
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.runtime_context import get_observability

from hiradix.integrations._identity import plain, variables_that_matter
from hiradix.integrations._refusal import refuse
from hiradix.integrations._releases.release import Release
from hiradix.integrations.sglang import _harmless
from hiradix.integrations.sglang._options import Environment
from hiradix.integrations.sglang._pools import draft_pools
from hiradix.integrations.sglang._releases import SERVER
from hiradix.integrations.sglang._storage_options import read_options, url_from_environment

logger = logging.getLogger("hiradix")

_WHO = "--radix-cache-backend hiradix"
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
_SHARDED_INDEX = "--dcp-size for a model with a sparse-attention index: drop it"
_SWITCHES = (
    "enable_lmcache",
    "enable_flexkv",
    "enable_hisparse",
    "enable_unified_memory",
    "enable_session_radix_cache",
    "enable_streaming_session",
    "enable_decoder_swa_bounded_replay",
    "enable_pd_role_switch",  # A switch would make this a decode server.
)
_STATE_SWITCHES = (
    "enable_int8_mamba_checkpoint",
    "enable_linear_replayssm",
    "enable_linear_replayssm_spec",
    "enable_page_major_kv_layout",
)
# SGLang files these outputs by device slot, and a restore brings a page back to other slots.
_BY_SLOT = ("enable_return_routed_experts", "enable_return_indexer_topk")


def check_arguments(arguments: Any) -> None:
    """Refuse what the options and the model's configuration rule out, before weights load."""
    options, model = resolving_view(arguments), model_config_of(arguments)
    has_index = is_deepseek_dsa(model.hf_config) or uses_compressed_kv_attention(model.hf_config)
    of_states = _state_options(options) if uses_ssm_state(model) else {}
    sharded = {_SHARDED_INDEX: has_index and options.dcp_size > 1}
    refuse(_WHO, _options(arguments) | of_states | sharded)
    if options.hicache_storage_backend or url_from_environment():
        read_options(options.hicache_storage_backend, options.hicache_storage_backend_extra_config)
    if options.disable_hybrid_swa_memory and not arguments.disable_hybrid_swa_memory:
        logger.warning(
            "hiradix: SGLang has turned off this model's SWA pool, as it does for Step-3.5 under "
            "--enable-hierarchical-cache and for some attention backends. Every sliding-window "
            "layer then keeps KV for all tokens, on the device and on the host, and not for one "
            "window. With three such layers to each FULL one, the same memory holds about a "
            "quarter as many tokens."
        )


def require_supported(context: Any) -> None:
    """Check the pools, and the options again: they may have been resolved without plug-ins."""
    refuse(_WHO, _options(context.server_args) | _model(context))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _options(arguments: Any) -> dict[str, object]:
    options, ours = resolving_view(arguments), Environment(arguments)
    host, policy = options.enable_hierarchical_cache, options.radix_eviction_policy
    draft = options.speculative_algorithm
    return {
        "a disabled prefix cache: drop --disable-radix-cache, or the option that implies it": (
            options.disable_radix_cache
        ),
        "storage without a host tier: add --enable-hierarchical-cache": (
            not host and (options.hicache_storage_backend or url_from_environment())
        ),
        # Time moves on only in a call that SGLang makes for a host tier.
        "HIRADIX_TTL without a host tier: add --enable-hierarchical-cache": ours.ttl and not host,
        # The time on which stages agree lags by some steps, and a sleeping server takes few.
        "HIRADIX_TTL in a pipeline with --sleep-on-idle: drop that flag": (
            ours.ttl and options.pp_size > 1 and options.sleep_on_idle
        ),
        **{f"{_flag(name)}: turn it off": getattr(options, name) for name in _SWITCHES},
        **{
            f"{_flag(name)} with a host tier: drop it, or --enable-hierarchical-cache": (
                host and getattr(options, name)
            )
            for name in _BY_SLOT
        },
        "--hicache-host-memory-mode buffer_only: drop it": (
            options.hicache_host_memory_mode == "buffer_only"
        ),
        f"--radix-eviction-policy {policy}: use lru or priority": policy not in ("lru", "priority"),
        f"--speculative-algorithm {draft} with --dcp-size and a host tier: drop one of the three": (
            host and options.dcp_size > 1 and draft not in (None, "NGRAM", "DSPARK", "DFLASH")
        ),
        "packing in a pipeline: unset HIRADIX_PACK": ours.pack and options.pp_size > 1,
        "the decode side of disaggregation: choose hiradix on the prefill servers only": (
            options.disaggregation_mode == "decode"
        ),
        "host-pool retraction: drop --disaggregation-decode-retraction-backup": (
            options.disaggregation_decode_retraction_backup == "host_pool"
        ),
        "diffusion models (--dllm-algorithm): use SGLang's own cache": options.dllm_algorithm,
        **_unknown_options(arguments),
    }


def _unknown_options(arguments: Any) -> dict[str, bool]:
    if (release := Release.running(SERVER)).is_supported:
        return {}
    known = {option.rpartition(".")[2] for option in release.known.options}
    variables = variables_that_matter(exportable_env_vars(), _harmless.VARIABLES)
    settings = release.unknown_variables(variables)
    for field in msgspec.structs.fields(arguments):
        factory, value = field.default_factory, getattr(arguments, field.name)
        default = field.default if factory is msgspec.NODEFAULT else factory()
        if not (field.name in known or field.name.startswith("_") or value == default):
            settings[_flag(field.name)] = plain(value)
    return release.unknown_options(settings)


def _state_options(options: Any) -> dict[str, object]:
    strategy, drafted = options.mamba_radix_cache_strategy, options.speculative_num_draft_tokens
    return {
        f"--mamba-radix-cache-strategy {strategy}: use extra_buffer, if the model has it": (
            strategy != "extra_buffer" and not options.disable_radix_cache
        ),
        **{f"{_flag(name)}: turn it off": getattr(options, name) for name in _STATE_SWITCHES},
        "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT: unset it": (
            envs.SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT.get()
        ),
        "--pp-size with recurrent state: use SGLang's own cache": options.pp_size > 1,
        # Two verifications in flight could write two snapshots to one slot.
        "a --mamba-track-interval below twice the draft's tokens: raise it": (
            options.mamba_track_interval < 2 * (drafted or 0)
        ),
    }


def _state_pools(params: Any) -> dict[str, object]:
    allocator = params.token_to_kv_pool_allocator
    state, pool = allocator.state, allocator.get_kvcache()
    of_drafts = (draft.layer_router.part_view(STATE_PART) for draft in draft_pools(params))
    return {
        "recurrent state beside sliding-window layers: use SGLang's own cache": (
            allocator.has_window_pool
        ),
        "recurrent state with no attention layer: use SGLang's own cache": (
            not getattr(pool, "full_layer_nums", True)
        ),
        "a draft with recurrent state of its own: choose another draft": (
            params.mtp_draft_mamba_pools or any(own not in (None, state.pool) for own in of_drafts)
        ),
        "a megakernel that keeps recurrent state itself: use SGLang's own cache": (
            state.own_state is not None
        ),
    }


def _model(context: Any) -> dict[str, object]:
    params, options = context.params, resolving_view(context.server_args)
    allocator = params.token_to_kv_pool_allocator
    pool, kind = allocator.get_kvcache(), type(allocator).__name__
    device = str(allocator.device).partition(":")[0]
    return {
        **(_state_options(options) | _state_pools(params) if context.is_hybrid_ssm else {}),
        _SHARDED_INDEX: options.dcp_size > 1
        and type(pool).__name__.startswith(("DSA", "DeepSeek")),
        "a prefix cache that SGLang has disabled for this model": context.disable_radix_cache
        and not options.disable_radix_cache,
        # SGLang would name only the first of their pools.
        "several drafts that are not the model's own MTP layers: drop --enable-multi-layer-eagle": (
            options.enable_multi_layer_eagle and params.sidecar_draft_device_pools
        ),
        f"the allocator {kind}: use SGLang's own cache": kind not in _ALLOCATORS,
        f"the device {device}: use SGLang's own cache": device not in ("cuda", "cpu"),
        "SWA pages in a ring for each request, or a draft's alone: use SGLang's own cache": (
            not params.swa_gates_prefix_match
        ),
        "prefill-aware SWA: use SGLang's own cache": (
            context.tp_worker.model_runner.prefill_aware_swa
        ),
        "--kv-canary, which needs hiradix's hook on SGLang's arguments, but they were resolved "
        "without it: load SGLang's plug-ins first, or set HIRADIX_VERIFY instead": (
            get_observability().kv_canary != "none"
        ),
        "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING: unset it": pool.post_capture_active,
    }
