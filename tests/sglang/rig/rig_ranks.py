"""What SGLang's kinds of parallelism need on gloo, and copies that end late on one rank."""

import os
import time
from importlib import import_module
from unittest import mock

import torch
import torch.distributed as dist

_STATE = "sglang.srt.distributed.parallel_state"
_DELAY = 0.05


def install(hook):
    state, attention = import_module(_STATE), import_module("sglang.srt.layers.dp_attention")
    attention.memcpy_func = attention.memcpy_cpu
    # These are torch operators for CUDA only, around functions that work on any device.
    for name in ("inplace_all_reduce", "reg_all_gather_into_tensor", "reg_reduce_scatter_tensor"):
        setattr(state, name, getattr(state, name).__wrapped__)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = lambda: None
    hook(f"{_STATE}.initialize_model_parallel", _as_if_on_a_gpu)
    # For its AMX kernels, SGLang would give each rank KV heads of its own.
    hook("sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp", _keep_the_heads)
    if "RIG_LATE_RANK" in os.environ:
        hook("hiradix._transfer.torch_copy_engine.CpuCopyEngine.submit", _end_late)


def _as_if_on_a_gpu(initialize, *arguments, **options):
    """Only its first question about the platform, which guards context parallelism."""
    answers = iter([options.get("decode_context_parallel_size", 2) > 1])
    with mock.patch(f"{_STATE}.is_hip", lambda: next(answers, False)):
        return initialize(*arguments, **options)


def _keep_the_heads(_, model_config, *arguments, **options):
    return model_config


def _end_late(submit, *arguments):
    job, end = submit(*arguments), time.monotonic() + _DELAY
    if dist.get_rank() == int(os.environ["RIG_LATE_RANK"]):
        job.done = lambda: time.monotonic() >= end
        job.synchronize = lambda: time.sleep(max(0, end - time.monotonic()))
    return job
