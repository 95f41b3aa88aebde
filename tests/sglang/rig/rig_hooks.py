"""Entry points that make an unmodified SGLang serve small models, and plant the tests' faults."""

import inspect
import os
from importlib import import_module

import torch

_ATTENTION = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"


def platform():
    return "rig_platform.TorchOnly" if _on_the_cpu() else None


def install():
    """`RIG_FEATURES` lists what a test needs: pinning alone, or the name after `rig_` of a file."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hook(target, function):
        HookRegistry.register(target, function, HookType.AROUND)

    features = os.environ.get("RIG_FEATURES", "").split()
    if _on_the_cpu():
        _serve_on_the_cpu(hook, features)
    for feature in sorted(set(features) - {"pinning"}):
        import_module(f"rig_{feature}").install(hook)
    hook("hiradix._planner.planner.Planner.flush", _start_as_lru)
    if os.environ.get("RIG_FAULT") == "translation":
        hook("hiradix.integrations.sglang._allocator.SglangAllocator.link", _rotate_pages)


def _on_the_cpu():
    return os.environ.get("SGLANG_PLATFORM") == "hiradix_rig"


def _serve_on_the_cpu(hook, features):
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        hook(f"{_ATTENTION}.{name}", _read_swa_slots)
    if features:
        for name in ("tensor", "zeros", "empty", "full", "arange"):  # Pinning needs a GPU.
            setattr(torch, name, _unpinned(getattr(torch, name)))
        torch.Tensor.pin_memory = torch.Tensor.clone
    if {"ranks", "drafts", "states"}.intersection(features):
        _serve_triton_in_torch(hook)


def _serve_triton_in_torch(hook):
    """SGLang's own torch backend knows neither drafts nor context parallelism."""
    import rig_attention
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    register_attention_backend("triton")(rig_attention.PlainAttention)
    DraftBackendFactory._create_triton_decode_backend = rig_attention.for_draft_steps
    DraftBackendFactory._create_triton_prefill_backend = rig_attention.for_draft_extend
    hook("sglang.srt.platforms.interface.reject_out_of_tree_path", lambda *_, **__: None)


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


def _read_swa_slots(attend, *args, **kwargs):
    """This backend writes SWA layers through the translation, but reads them without it."""
    call = inspect.signature(attend).bind(*args, **kwargs)
    backend = call.arguments["self"]
    if backend.use_sliding_window_kv_pool and call.arguments.get("sliding_window_size"):
        table = backend.token_to_kv_pool.full_to_swa_index_mapping
        call.arguments["req_to_token"] = table[call.arguments["req_to_token"]]
    return attend(*call.args, **call.kwargs)


def _start_as_lru(flush, planner, *namespace):
    """Tests that share a server begin with a flush, and push pages out with a flood of prompts.
    An order that has learned from the earlier tests would evict the flood instead."""
    flush(planner, *namespace)
    vars(planner.policy).update(_losses=0, _rates=[])


def _rotate_pages(link, allocator, component, full, swa):
    """After a restore, each FULL page leads to its neighbour's SWA page."""
    link(allocator, component, full, swa.roll(1))
