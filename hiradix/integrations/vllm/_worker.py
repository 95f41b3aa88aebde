"""Starts a worker's half of the connector. This module imports nothing of vLLM.

vLLM shows a connector neither its worker nor its model. And by default it gives its KV cache all
the GPU memory that is free after the warm-up, and only then makes the connector. So what the
connector needs of those is taken as the warm-up begins.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hiradix._runtime.host_only_worker import HostOnlyWorker
from hiradix._runtime.shared_arena import start_executor
from hiradix._transfer.cuda_copy_engine import CudaCopyEngine, Tuning, gpu_bytes
from hiradix._transfer.executor import gpu_problems
from hiradix.integrations._weights import weights_of
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._options import Options

# The GPU's staging buffers can be small, because no forward waits for a load under vLLM.
TUNING = Tuning(staging_bytes=80 << 20, staging_buffers=2)


class _WarmUp(NamedTuple):
    worker: weakref.ref[Any]
    set_aside: torch.Tensor


_begun: list[_WarmUp] = []


def begin_warm_up(worker: Any, host_memory: int) -> None:
    """Remember the worker, and set GPU memory aside for the copies before vLLM takes it all."""
    size = gpu_bytes(TUNING, host_memory) if worker.device.type == "cuda" else 0
    set_aside = torch.empty(size, dtype=torch.uint8, device=worker.device)
    _begun[:] = [_WarmUp(weakref.ref(worker), set_aside)]


def end_warm_up() -> Callable[[], Any]:
    """Free the memory set aside. Return a function that gives vLLM's worker, if there is one."""
    if not _begun:
        return lambda: None
    worker = _begun.pop().worker
    torch.cuda.empty_cache()
    return worker


def weights_elsewhere(config: Any) -> list[str]:
    """The options that are set and keep some weights where a digest of the model misses them."""
    engram = config.engram_config
    options = {
        "--offload-group-size": config.offload_config.prefetch.offload_group_size,
        "engram_config's disk_offload": engram and engram.disk_offload,
        "engram_config's peer_group_size": engram and engram.peer_group_size,
    }
    return [name for name, is_set in options.items() if is_set]


def models_of(worker: Callable[[], Any]) -> list[torch.nn.Module]:
    """The worker's model and draft, or an empty list if some weights are kept outside them."""
    if (theirs := worker()) is None:
        return []
    model, draft = theirs.get_model(), theirs.get_draft_model()
    if model is None or not weights_of(model) or weights_elsewhere(theirs.vllm_config):
        return []
    return [model] if draft is None else [model, draft]


def start_worker(
    block_map: BlockMap,
    options: Options,
    caches: Mapping[str, torch.Tensor],
    blocks: int,
    rank: int = 0,
    group: dist.ProcessGroup | None = None,
) -> HostOnlyWorker:
    pools, copy_engine = block_map.pools(caches, blocks), None
    if pools.device.type == "cuda" and not gpu_problems(pools.device):
        copy_engine = partial(CudaCopyEngine, tuning=TUNING)
    executor = start_executor(
        pools, block_map.arena(options.host_memory), group, copy_engine=copy_engine
    )
    return HostOnlyWorker(executor, rank, canary=options.verify != "off", pack=options.pack)
