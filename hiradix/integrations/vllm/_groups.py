"""Reads vLLM's cache groups, and finds the workers that have the same KV in their layers."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention

from hiradix._base.options import Verify
from hiradix._base.plans.host_pages import ALONE, Sharers
from hiradix.integrations._identical import agree_on_sharers, best_run, head_replicas
from hiradix.integrations.vllm._block_map import BlockMap, Group, Layer
from hiradix.integrations.vllm._releases import specs_of_all_stages
from hiradix.integrations.vllm._support import CHUNK_MANAGER, FULL_MANAGER, STATE_MANAGER

Places = Mapping[str, Hashable]
"""Where each of a worker's layers lies in its memory."""


@dataclass(frozen=True)
class Identical:
    """The `sharers` have the same KV in these `layers`, and each `run` of ranks in all layers."""

    sharers: Sharers = ALONE
    layers: frozenset[str] = frozenset()
    run: int = 1


def find_identical(
    config: Any, cache: Any, models: Iterable[torch.nn.Module], group: Any, *others: Any
) -> Identical:
    """This is a collective call in the tensor-parallel `group` and in the engine's `others`."""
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
    by_heads = {layer.layer_name: count for layer, count in head_replicas(models, Attention)}
    replicas = {n: max(1, ranks // s) if s else by_heads.get(n, 1) for n, s in shards.items()}
    run = best_run([(spec.page_size_bytes, replicas[name]) for name, spec in specs.items()])
    in_all_layers = math.gcd(ranks, *replicas.values())
    if parallel.pipeline_parallel_size > 1:
        # The stages' pages are padded as if all their layers were identical.
        run = in_all_layers
    sharers = agree_on_sharers(run, group, others)
    layers = (name for name, count in replicas.items() if count % sharers.ranks == 0)
    return Identical(sharers, frozenset(layers), in_all_layers)


def places_of(cache: Any) -> Places:
    """Only a worker's `cache` has tensors. A layer that reads another's KV has none of its own."""
    return {
        name: (tensor.offset, tensor.layer_stride, tensor.block_stride, index)
        for tensor in cache.kv_cache_tensors
        for index, name in enumerate(tensor.layers)
    }


def block_map_of(
    config: Any, cache: Any, places: Places, verify: Verify, identical: Identical
) -> BlockMap:
    groups = groups_of(config, cache, places, identical.layers)
    return BlockMap(groups, config.model_config.max_model_len, verify, identical.sharers)


def groups_of(
    config: Any, cache: Any, places: Places, identical: Collection[str] = ()
) -> list[Group]:
    """Return the cache's groups, with those of their layers that have one of the `places`."""
    whole_blocks = config.cache_config.get_resolved_kv_cache_layout().is_block_compact
    shards = config.parallel_config.decode_context_parallel_size

    def layer(name: str, spec: Any) -> Layer:
        if type(spec).__name__ == "MambaSpec":  # Its states lie side by side, before any padding.
            return Layer(name, torch.int8, spec.state_content_size_bytes, 1, places.get(name))
        runs = 1 if whole_blocks else spec.num_heads
        return Layer(
            name, spec.dtype, spec.page_size_bytes, runs, places.get(name), name in identical
        )

    def largest(index: int) -> tuple[int, int] | None:
        if len(cache.pipeline_stages) < 2:
            return None
        size = max(stage.bytes_per_block for stage in cache.pipeline_stages)
        kinds = [layer("", spec) for spec in specs_of_all_stages(cache, index)]
        return size, size // min(kind.block_bytes // kind.runs for kind in kinds)

    return [
        Group(
            [layer(name, spec) for name, spec in group.kv_cache_specs.items() if name in places],
            # Under context parallelism each rank's block has its share of a longer one.
            group.block_size * (shards if group.dcp_sharded else 1),
            _window(group),
            largest(index),
            chunked=group.manager_cls.__name__ == CHUNK_MANAGER,
            state=group.manager_cls.__name__ == STATE_MANAGER,
        )
        for index, group in enumerate(cache.kv_cache_groups)
    ]


def _window(group: Any) -> int | None:
    if (manager := group.manager_cls.__name__) == CHUNK_MANAGER:
        return int(group.manager_config.params.attention_chunk_size)
    return None if manager in (FULL_MANAGER, STATE_MANAGER) else int(group.sliding_window_reach + 1)
