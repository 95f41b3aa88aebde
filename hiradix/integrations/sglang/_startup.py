"""Builds the cache from a server's options."""

from __future__ import annotations

import logging
import time
from functools import partial
from typing import Any

from sglang.srt import runtime_context as config

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.plans.host_pages import shared
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.recording.file import for_replica
from hiradix._planner.recording.setting import USUAL_CHUNK
from hiradix._runtime.canary import stored_layout
from hiradix._runtime.pipeline import StageRuntime
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix._transfer.device.pools import Pools
from hiradix.integrations._identical import agree_on_sharers, describe_room
from hiradix.integrations._releases import trial
from hiradix.integrations._releases.release import Release
from hiradix.integrations.sglang._allocator import SglangAllocator
from hiradix.integrations.sglang._cache import HiradixCache
from hiradix.integrations.sglang._options import Environment
from hiradix.integrations.sglang._pools import Replicas, adopt
from hiradix.integrations.sglang._ranks import (
    agree_on_budget,
    pad_to_largest_stage,
    replicas_of,
    same_requests,
    server_groups,
)
from hiradix.integrations.sglang._releases import SERVER
from hiradix.integrations.sglang._support import require_supported

logger = logging.getLogger("hiradix")

_POLLS_OF_A_STEP = 2
_LAPS = 2  # A copy gets one lap of a pipeline for the forwards ahead of it, and one to end in.


def create(context: Any) -> HiradixCache:
    ours, params = Environment(context.server_args), context.params
    require_supported(context)
    allocator = SglangAllocator(params)
    capacities = [allocator.capacity(c) for c in range(allocator.components)]
    may_share = ours.share and context.enable_hierarchical_cache
    replicas = replicas_of(context) if may_share else Replicas()
    theirs, run = adopt(params, capacities, replicas)
    layout, group = stored_layout(theirs.layout, ours.verify), same_requests(params)
    pipelined, host_bytes = params.pp_size > 1, 0
    if context.enable_hierarchical_cache:
        sized = pad_to_largest_stage(layout, group) if pipelined else theirs.layout
        host_bytes = _host_budget(theirs.pages, sized)
    host_bytes = agree_on_budget(host_bytes, server_groups(context), config.get_parallel().dp_size)
    if replicas.latent > 1:
        layout = shared(layout, agree_on_sharers(run, params.attn_tp_cache_group, [group]))
    make: Any = partial(Runtime, pack=ours.pack)
    if pipelined:
        layout = pad_to_largest_stage(layout, group)
        lag = _LAPS * (params.pp_size + params.pp_async_batch_depth) * _POLLS_OF_A_STEP
        make = partial(StageRuntime, lag=lag, stage=params.attn_tp_cache_group)
    logger.info("hiradix: setting up a host tier of %.2f GB", host_bytes / 1e9)
    started = time.perf_counter()
    pools = Pools(layout, theirs.device, theirs.pages, theirs.tensors)
    pages = EnginePages(allocator, allocator.components, pools.device)
    grid = config.mamba_checkpoint_grid(params.page_size) if Geometry(layout).states else 0
    chunk = max(0, params.chunked_prefill_size or 0)
    owner = EngineOwner(pages, chunk, grid)
    runtime = make(
        pools,
        owner,
        host_bytes,
        verify=ours.verify,
        eviction=ours.eviction,
        group=group,
        resolve=pages.resolve,
    )
    runtime.set_ttl(ours.ttl)
    logger.info(
        "hiradix: ready in %.2f s, with the %s copy engine, packing %s and the canary set to %r",
        time.perf_counter() - started,
        runtime.executor.copy_engine.name,
        "on" if runtime.planner.packs else "off",
        ours.verify,
    )
    if host_bytes:
        logger.info("hiradix: %s", describe_room(runtime.planner))
    Release.running(SERVER).warn_if_untested(logger)
    answer_grid = grid and config.mamba_track_grid(params.page_size)
    trial.report_lengths(layout, context.model_config.context_len, max(grid, answer_grid))
    trace = ours.record and for_replica(ours.record, _replica())
    runtime.start_recording(trace, "sglang", chunk or USUAL_CHUNK)
    cache = HiradixCache(context, runtime, allocator, pages, run)
    if params.enable_metrics:
        cache.start_metrics(_labels(context))
    return cache


def _host_budget(pages: tuple[int, ...], layout: Layout) -> int:
    memory = config.get_memory()
    if memory.hicache_size > 0:
        return int(memory.hicache_size * 1e9)
    if not memory.hicache_ratio > 0:
        raise InvalidArgumentError(f"--hicache-ratio must be above 0, got {memory.hicache_ratio}")
    sizes = zip(pages, layout.page_bytes, strict=True)
    return int(memory.hicache_ratio * sum(count * size for count, size in sizes))


def _replica() -> int:
    parallel = config.get_parallel()
    return int(parallel.attn_dp_rank if parallel.attn_dp_enabled else parallel.dp_rank or 0)


def _labels(context: Any) -> dict[str, object]:
    params = context.params
    return {
        **(config.get_observability().extra_metric_labels or {}),
        "model_name": config.get_serving().served_model_name,
        "tp_rank": context.tp_rank,
        "dp_rank": _replica(),
        **({"pp_rank": params.pp_rank} if params.pp_size > 1 else {}),
    }
