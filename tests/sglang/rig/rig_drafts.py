"""Drafts on a CPU."""

from importlib import import_module

import torch


def install(hook):
    torch.Tensor.record_stream = torch.cpu.empty_cache = lambda *_: None
    # SGLang takes its Triton kernels on an XPU, and Triton's interpreter runs those.
    for name in ("spec_tree", "cache_locs"):
        import_module(f"sglang.kernels.ops.speculative.{name}")._is_xpu = True
