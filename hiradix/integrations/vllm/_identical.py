"""The workers find out which of them can share an arena, and tell the scheduler."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import Attention

from hiradix._base.plans.host_pages import ALONE, Sharers
from hiradix.integrations._identical import agree_on_sharers, best_run, head_replicas


@dataclass(frozen=True)
class Identical:
    """The `sharers` have the same KV in these `layers`, and each `run` of ranks in all layers."""

    sharers: Sharers = ALONE
    layers: frozenset[str] = frozenset()
    run: int = 1


def find_identical(config: Any, cache: Any, models: Iterable[torch.nn.Module]) -> Identical:
    """Find the workers that have the same KV. This is a collective call of all workers."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size
    if ranks == 1 or parallel.decode_context_parallel_size > 1:
        return Identical()
    specs = {
        name: spec
        for group in cache.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
        if type(spec).__name__ != "MambaSpec"
    }
    # Only some layers, such as MLA, declare their shards. The others are judged by their heads.
    shards = {name: spec.max_tp_shards for name, spec in specs.items()}
    by_heads = {} if all(shards.values()) else _head_replicas(models)
    replicas = {n: max(1, ranks // s) if s else by_heads.get(n, 1) for n, s in shards.items()}
    run = best_run([(spec.page_size_bytes, replicas[name]) for name, spec in specs.items()])
    if parallel.pipeline_parallel_size > 1:
        # The stages' pages are padded as if all their layers were identical.
        run = math.gcd(ranks, *replicas.values())
    others = [parallel_state.get_pcp_group(), parallel_state.get_pp_group()]
    group = parallel_state.get_tp_group().cpu_group
    sharers = agree_on_sharers(run, group, [other.cpu_group for other in others])
    layers = (name for name, count in replicas.items() if count % sharers.ranks == 0)
    return Identical(sharers, frozenset(layers), math.gcd(ranks, *replicas.values()))


def _head_replicas(models: Iterable[torch.nn.Module]) -> dict[str, int]:
    modules = (module for model in models for module in model.modules())
    return {layer.layer_name: count for layer, count in head_replicas(modules, Attention)}
