"""Makes a worker's half of the connector from its tensors. It imports nothing of vLLM."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist

from hiradix._runtime.host_only_worker import HostOnlyWorker
from hiradix._runtime.shared_arena import start_executor
from hiradix._storage.executor import StorageExecutor
from hiradix._transfer.cuda_engine import CudaEngine, Tuning
from hiradix._transfer.executor import gpu_problems
from hiradix.integrations._identity import Identity, announce
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._options import Options

logger = logging.getLogger("vllm.hiradix")

# The GPU's staging buffers can be small, because no forward waits for a load under vLLM.
TUNING = Tuning(stage_bytes=80 << 20, stages=2)


def start_worker(
    block_map: BlockMap,
    options: Options,
    caches: Mapping[str, torch.Tensor],
    blocks: int,
    rank: int = 0,
    group: dist.ProcessGroup | None = None,
) -> HostOnlyWorker:
    pools, engine = block_map.pools(caches, blocks), None
    if pools.device.type == "cuda" and not gpu_problems(pools.device):
        engine = partial(CudaEngine, tuning=TUNING)
    executor = start_executor(pools, block_map.arena(options.host_memory), group, engine=engine)
    return HostOnlyWorker(executor, rank, canary=options.verify != "off", pack=options.pack)


def name_kv(identity_of: Callable[[str], Identity], storage: StorageExecutor, weights: str) -> str:
    """Log the identity of the KV that the weights with this digest compute, and return its name."""
    announce(identity := identity_of(weights), storage, logger)
    return identity.name
