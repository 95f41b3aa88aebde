"""The servers that hiradix refuses to run in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sglang.srt import runtime_context as config

from hiradix._errors import UnsupportedError

_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")


def require_supported(context: Any) -> None:
    """Names all that stands in the way, so that one restart is enough."""
    if found := [*_options(context), *_model(context)]:
        raise UnsupportedError(
            f"--radix-cache-backend hiradix does not support {'; '.join(found)}. "
            "Drop that, or use SGLang's own cache."
        )


def _options(context: Any) -> Iterator[str]:
    memory, parallel, disagg = config.get_memory(), config.get_parallel(), config.get_disagg()
    algorithm = config.get_spec().speculative_algorithm
    refused = {
        "a disabled prefix cache (--disable-radix-cache, or an option that implies it)": (
            context.disable_radix_cache
        ),
        "a storage backend (--hicache-storage-backend)": memory.hicache_storage_backend,
        "--enable-lmcache": memory.enable_lmcache,
        "--enable-flexkv": memory.enable_flexkv,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-session-radix-cache": memory.enable_session_radix_cache,
        "--enable-streaming-session": config.get_serving().enable_streaming_session,
        "--hicache-host-memory-mode buffer_only": memory.hicache_host_memory_mode == "buffer_only",
        f"--radix-eviction-policy {memory.radix_eviction_policy}": (
            memory.radix_eviction_policy != "lru"
        ),
        "--kv-canary (HIRADIX_VERIFY turns on hiradix's own)": (
            config.get_observability().kv_canary != "none"
        ),
        f"a separate draft pool (--speculative-algorithm {algorithm}; NGRAM works)": (
            algorithm not in (None, "NGRAM")
        ),
        "pipeline parallelism (--pp-size)": parallel.pp_size > 1,
        "DP attention (--attn-dp-size)": parallel.attn_dp_size > 1,
        "context parallelism (--attn-cp-size, --dcp-size)": (
            parallel.attn_cp_size > 1 or parallel.dcp_size > 1
        ),
        "prefill/decode disaggregation (--disaggregation-mode)": (
            disagg.disaggregation_mode != "null"
        ),
        "host-pool retraction (--disaggregation-decode-retraction-backup)": (
            disagg.disaggregation_decode_retraction_backup == "host_pool"
        ),
        "diffusion models (--dllm-algorithm)": config.get_exec().dllm.dllm_algorithm,
    }
    return (what for what, present in refused.items() if present)


def _model(context: Any) -> Iterator[str]:
    params = context.params
    allocator = params.token_to_kv_pool_allocator
    pool, kind = allocator.get_kvcache(), type(allocator).__name__
    device = str(allocator.device).partition(":")[0]
    refused = {
        "Mamba and other models with recurrent state": context.is_hybrid_ssm,
        "DeepSeek-V4": type(pool).__name__ == "DeepSeekV4TokenToKVPool",
        "a separate draft pool": params.mtp_draft_device_pools or params.sidecar_draft_device_pools,
        f"the allocator {kind}": kind not in _ALLOCATORS,
        f"the device {device}": device not in ("cuda", "cpu"),
        "SWA pages that the tree does not own (a ring for each request, or bounded replay)": (
            not params.swa_gates_prefix_match or params.decoder_swa_bounded_replay
        ),
        "prefill-aware SWA": context.tp_worker.model_runner.prefill_aware_swa,
        "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": pool.post_capture_active,
    }
    return (what for what, present in refused.items() if present)
