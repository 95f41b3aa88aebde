"""Reads vLLM's cache groups from its configuration."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from hiradix.integrations.vllm._block_map import Group, Layer
from hiradix.integrations.vllm._support import CHUNK_MANAGER, FULL_MANAGER, STATE_MANAGER


def groups_of(config: Any, cache: Any, identical: Collection[str] = ()) -> list[Group]:
    """In a pipeline the groups have one stage's layers. The scheduler sees the first stage."""
    whole_blocks = config.cache_config.get_resolved_kv_cache_layout().is_block_compact
    shards = config.parallel_config.decode_context_parallel_size
    # A layer that reads another's KV has no tensor of its own.
    places = {
        name: (tensor.offset, tensor.layer_stride, tensor.block_stride, index)
        for tensor in cache.kv_cache_tensors
        for index, name in enumerate(tensor.layers)
    }

    def layer(name: str, spec: Any) -> Layer:
        if type(spec).__name__ == "MambaSpec":  # Its states lie side by side, before any padding.
            return Layer(name, torch.int8, spec.state_content_size_bytes, 1, places.get(name))
        runs = 1 if whole_blocks else spec.num_heads
        return Layer(
            name, spec.dtype, spec.page_size_bytes, runs, places.get(name), name in identical
        )

    def largest(group: Any) -> tuple[int, int] | None:
        if len(cache.pipeline_stages) < 2:
            return None
        size = max(stage.bytes_per_block for stage in cache.pipeline_stages)
        kinds = [layer("", spec) for spec in group.distinct_specs]
        return size, size // min(kind.block_bytes // kind.runs for kind in kinds)

    return [
        Group(
            [layer(name, spec) for name, spec in group.kv_cache_specs.items() if name in places],
            # Under context parallelism each rank's block has its share of a longer one.
            group.block_size * (shards if group.dcp_sharded else 1),
            _window(group),
            largest(group),
            chunked=group.manager_cls.__name__ == CHUNK_MANAGER,
            state=group.manager_cls.__name__ == STATE_MANAGER,
        )
        for group in cache.kv_cache_groups
    ]


def _window(group: Any) -> int | None:
    if (manager := group.manager_cls.__name__) == CHUNK_MANAGER:
        return int(group.manager_config.params.attention_chunk_size)
    return None if manager in (FULL_MANAGER, STATE_MANAGER) else int(group.sliding_window_reach + 1)
