"""Entry points that make an unmodified SGLang serve on a CPU, and plant the tests' faults."""

import inspect
import os

import torch

_ATTENTION = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"


def platform():
    return "rig_platform.TorchOnly"


def install():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        HookRegistry.register(f"{_ATTENTION}.{name}", _read_swa_slots, HookType.AROUND)
    if os.environ.get("RIG_LORA"):  # SGLang's LoRA code pins memory, which needs a GPU.
        for name in ("tensor", "zeros", "empty"):
            setattr(torch, name, _unpinned(getattr(torch, name)))
        torch.Tensor.pin_memory = torch.Tensor.clone
    if os.environ.get("RIG_FAULT") == "translation":
        link = "hiradix.integrations.sglang._allocator.SglangAllocator.link"
        HookRegistry.register(link, _rotate_pages, HookType.AROUND)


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


def _rotate_pages(link, allocator, component, full, swa):
    """After a restore, each FULL page leads to its neighbour's SWA page."""
    link(allocator, component, full, swa.roll(1))
