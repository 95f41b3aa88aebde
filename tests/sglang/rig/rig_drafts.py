"""Drafts on a CPU, a record of what they compute, and a fault that only that record shows."""

import json
import os
from importlib import import_module
from pathlib import Path

import torch


def install(hook):
    torch.Tensor.record_stream = torch.cpu.empty_cache = lambda *_: None
    # SGLang takes its Triton kernels on an XPU, and Triton's interpreter runs those.
    for name in ("spec_tree", "cache_locs"):
        import_module(f"sglang.kernels.ops.speculative.{name}")._is_xpu = True
    hook("sglang.srt.model_executor.model_runner.ModelRunner.forward", _record)
    hook("hiradix._transfer.torch_engine.copy_pages", _leave_out_drafts)


def _record(forward, runner, batch, *arguments, **options):
    """The draft's logits after each prefill chunk. Wrong draft KV leaves the answer right."""
    result = forward(runner, batch, *arguments, **options)
    if runner.is_draft_worker and batch.forward_mode.is_extend_without_speculative():
        with Path(os.environ["RIG_DRAFTS"], "logits.jsonl").open("a") as file:
            print(json.dumps(result.logits_output.next_token_logits[-1, :32].tolist()), file=file)
    return result


def _leave_out_drafts(copy_pages, memory, plan, pages):
    """While the file `fault` exists, a restore does not write the drafts' buffers."""
    drafts = [tensor for (_, name), tensor in memory.pools.tensors.items() if "draft" in name]
    before = [draft.clone() for draft in drafts]
    flags = copy_pages(memory, plan, pages)
    if Path(os.environ["RIG_DRAFTS"], "fault").exists():
        for draft, old in zip(drafts, before, strict=True):
            draft.copy_(old)
    return flags
