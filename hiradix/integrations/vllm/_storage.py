"""What a worker's storage depends on in vLLM: which weights it has, and when they change."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import vllm
from vllm.distributed import parallel_state

from hiradix._storage.config import Storage
from hiradix.integrations._identical import gather_over
from hiradix.integrations._patching import call_before
from hiradix.integrations._weights import describe_model, models_with, weights_digest

_UPDATES = ("reload_weights", "reset_weights", "_start_weight_update")


def for_these_weights(storage: Storage, config: Any, cache: Any) -> Storage:
    """A collective call of all workers. A page also depends on other ranks' layers and experts."""
    layers = {id(layer) for layer in config.compilation_config.static_forward_context.values()}
    groups = []
    if parallel_state.model_parallel_is_initialized():
        names = ("tp", "pcp", "pp", "dp")
        groups = [getattr(parallel_state, f"get_{name}_group")().cpu_group for name in names]
    weights = gather_over(weights_digest(models_with(lambda m: id(m) in layers)), groups)
    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    backends = {
        layer.get_attn_backend().__name__
        for layer in config.compilation_config.static_forward_context.values()
        if hasattr(layer, "get_attn_backend")
    }
    options = [
        [vllm.__version__, model.served_model_name, model.dtype, model.quantization],
        # Some rotary embeddings scale by the longest context.
        [model.max_model_len, config.cache_config.cache_dtype, config.cache_config.kv_cache_layout],
        [sorted(backends), drafts and drafts.method, parallel.tensor_parallel_size],
        [parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size],
        [group.layer_names for group in cache.kv_cache_groups],
    ]
    return replace(storage, model=describe_model(model.hf_config, storage.model, weights, options))


def before_weight_updates(call: Callable[[], None]) -> None:
    """vLLM tells a connector of them only if its user remembers to."""
    if module := sys.modules.get("vllm.v1.worker.gpu_worker"):
        for name in _UPDATES:
            call_before(module.Worker, name, lambda *_, **__: call())
