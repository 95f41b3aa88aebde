"""Builds the cache from a server's options."""

from __future__ import annotations

import logging
import os
import socket
import time
from typing import Any, cast, get_args

import psutil
import torch.distributed as dist
from sglang.srt import runtime_context as config

from hiradix._errors import HostMemoryError, InvalidArgumentError
from hiradix._planner.owners.engine import EngineOwner
from hiradix._plans import PACKED
from hiradix._runtime import Runtime, Verify, stored_layout
from hiradix._store.pools import Pools
from hiradix._store.slots import EnginePages
from hiradix._transfer.machine import numa_binding, shared_memory
from hiradix._units import format_size
from hiradix.integrations.sglang._allocator import SglangAllocator
from hiradix.integrations.sglang._cache import HiradixCache
from hiradix.integrations.sglang._pools import adopt
from hiradix.integrations.sglang._support import require_supported

logger = logging.getLogger("hiradix")


def create(context: Any) -> HiradixCache:
    verify, pack, params = _verify_mode(), _pack_mode(), context.params
    require_supported(context)
    allocator = SglangAllocator(params.token_to_kv_pool_allocator)
    components = range(allocator.components)
    theirs = adopt(
        params.token_to_kv_pool_allocator.get_kvcache(),
        params.page_size,
        [allocator.capacity(c) for c in components],
        # SGLang's window does not count the query.
        params.swa_retain_window + 1 if len(components) > 1 else None,
    )
    host_bytes = _host_budget(theirs) if context.enable_hierarchical_cache else 0
    host_bytes = agree_on_budget(host_bytes, params.tp_cache_group, config.get_parallel().dp_size)
    logger.info("hiradix: setting up a host tier of %.2f GB", host_bytes / 1e9)
    started = time.perf_counter()
    pools = Pools(stored_layout(theirs.layout, verify), theirs.device, theirs.pages, theirs.tensors)
    pages = EnginePages(allocator, len(components), pools.device)
    runtime = Runtime(
        pools,
        EngineOwner(pages, max(0, params.chunked_prefill_size or 0)),
        host_bytes,
        verify=verify,
        pack=pack,
        group=params.tp_cache_group,
        resolve=pages.resolve,
    )
    logger.info(
        "hiradix: ready in %.2f s, with the %s copy engine, packing %s and the canary set to %r",
        time.perf_counter() - started,
        runtime.executor.engine.name,
        "on" if PACKED in runtime.planner.packing.formats else "off",
        verify,
    )
    cache = HiradixCache(context, runtime, allocator, pages)
    if params.enable_metrics:
        from hiradix.metrics import Publisher

        cache.publisher = Publisher(cache, _labels(context))
    return cache


def agree_on_budget(budget: int, group: Any, replicas: int = 1) -> int:
    """The least of the ranks' budgets, if each machine and NUMA node has room for its ranks.

    All ranks look before any of them pins, and all give the same answer. Replicas start on
    their own, so their sum can only be held against the machine's whole memory.
    """
    ranks: list[Any] = [None] * dist.get_world_size(group)
    total = psutil.virtual_memory().total
    mine = (budget, socket.gethostname(), shared_memory(), total, numa_binding())
    dist.all_gather_object(ranks, mine, group)
    budget = int(min(rank[0] for rank in ranks))
    for _, machine, headroom, total, binding in ranks:
        here = [bound for _, other, _, _, bound in ranks if other == machine]
        checks = [(len(here), headroom), (len(here) * replicas, (total, "its memory"))]
        if binding is not None:
            confined = sum(bound is not None and bound.nodes <= binding.nodes for bound in here)
            checks.append((confined, binding.headroom))
        for count, (room, limit) in checks:
            if count * budget > room:
                raise HostMemoryError(
                    f"the host tier needs {format_size(budget)} for each of {count} ranks on "
                    f"{machine}, {format_size(count * budget)} in all, but {limit} leaves only "
                    f"{format_size(room)}: lower --hicache-size or --hicache-ratio"
                )
    return budget


def _verify_mode() -> Verify:
    mode = os.environ.get("HIRADIX_VERIFY") or "off"
    if mode not in get_args(Verify):
        raise InvalidArgumentError(f"HIRADIX_VERIFY must be off, log or raise, got {mode!r}")
    return cast(Verify, mode)


def _pack_mode() -> bool | None:
    modes = {"auto": None, "on": True, "off": False}
    if (mode := os.environ.get("HIRADIX_PACK") or "auto") not in modes:
        raise InvalidArgumentError(f"HIRADIX_PACK must be auto, on or off, got {mode!r}")
    return modes[mode]


def _host_budget(pools: Pools) -> int:
    memory = config.get_memory()
    if memory.hicache_size > 0:
        return int(memory.hicache_size * 1e9)
    if not memory.hicache_ratio > 0:
        raise InvalidArgumentError(f"--hicache-ratio must be above 0, got {memory.hicache_ratio}")
    sizes = zip(pools.pages, pools.layout.page_bytes, strict=True)
    return int(memory.hicache_ratio * sum(pages * size for pages, size in sizes))


def _labels(context: Any) -> dict[str, object]:
    return {
        **(config.get_observability().extra_metric_labels or {}),
        "model_name": config.get_serving().served_model_name,
        "tp_rank": context.tp_rank,
        "dp_rank": config.get_parallel().dp_rank or 0,
    }
