"""vLLM's own planning of its KV cache at start-up, with the defaults that it has on a GPU."""

import copy
import dataclasses
import os
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.platforms import current_platform
from vllm.v1.core import kv_cache_planning
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker import extensible_kv_cache, utils
from vllm.v1.worker.worker_base import CompilationTimes

_GRANULE = 2 << 20


class _Executor:
    """Answers the engine for workers with these `layers`, whose memory has room for `blocks`."""

    def __init__(self, config, layers, blocks):
        self._config, self._layers, self._blocks = config, layers, blocks

    def get_kv_cache_layer_configs(self):
        return self._layers

    def get_supported_kv_cache_layouts(self):
        return [list(KVCacheLayout.__members__)] * len(self._layers)

    def determine_available_memory(self):
        """An extensible cache reserves more addresses than it later gets memory for."""
        config, planning = self._config, kv_cache_planning
        blocks = self._blocks * (1 + config.cache_config.enable_extensible_kv_cache)
        groups = planning.get_global_kv_cache_groups(config, self._layers)
        builder = planning.get_kv_cache_config_builder(config)
        own = ([_on_stage(group, ours) for group in groups] for ours in self._layers)
        size = planning._pool_bytes_per_block_from_builder
        return [blocks * size(builder, config, ours) for ours in own]

    def initialize_from_config(self, caches):
        self.caches = copy.deepcopy(caches)

    def compile_or_warm_up_model(self):
        return [CompilationTimes(0, 0, self._blocks)]

    def _nothing(self, *_, **__):
        return None

    extensible_kv_cache_unsupported_reason = set_kv_cache_layout = _nothing
    extend_kv_cache = collective_rpc = _nothing


def _on_stage(group, layers):
    specs = {name: spec for name, spec in group.kv_cache_specs.items() if name in layers}
    return dataclasses.replace(group, kv_cache_specs=specs)


def start_up(config, layers, blocks, layout, extensible=None):
    """Returns the cache's configuration for each worker, and for the scheduler."""
    cache = config.cache_config
    cache.enable_extensible_kv_cache, cache._extensible_kv_cache_resolved = extensible, False
    executor = _Executor(config, layers, blocks)
    core = SimpleNamespace(model_executor=executor, collective_rpc=executor.collective_rpc)
    with mock.patch.dict(os.environ, VLLM_KV_CACHE_LAYOUT=layout):
        cache.kv_cache_memory_bytes = None  # The CPU's platform has set it.
        with mock.patch.object(type(current_platform), "is_cuda_alike", lambda _: True):
            config._resolve_extensible_kv_cache()
        # The tests' caches are too small for the longest context, and so are their requests.
        with mock.patch.object(kv_cache_planning, "_check_enough_kv_cache_memory"):
            for_scheduler = EngineCore._initialize_kv_caches(core, config)
    return executor.caches, for_scheduler


class _PlainMemory:
    """In place of the GPU's virtual memory, whose segments each have a storage of their own."""

    physical_bytes = 0

    def __init__(self, size, *, segment_capacities, **_):
        self._segments = [torch.empty(0)] * len(segment_capacities)

    def resize_segments_(self, sizes, zero_new):
        self._segments = [torch.zeros(size, dtype=torch.uint8) for size in sizes]

    def segment_view(self, index):
        return self._segments[index]


def allocate_kv_cache(config, cache, kernel_blocks):
    """A worker's tensors. An extensible `cache` is changed to its final size, as vLLM's is."""
    layout, cpu = config.cache_config.get_resolved_kv_cache_layout(), torch.device("cpu")
    if not config.cache_config.enable_extensible_kv_cache:
        return utils.allocate_kv_cache(cache, cpu, layout, kernel_blocks)
    padded = extensible_kv_cache.pad_kv_cache_segments(cache, layout, _GRANULE)
    with mock.patch.object(extensible_kv_cache, "ExtensibleTensor", _PlainMemory):
        memory = extensible_kv_cache.ExtensibleKVCache(padded, cpu, layout)
    cache.num_blocks = padded.num_blocks = blocks = config.cache_config.num_gpu_blocks
    memory.commit(blocks)
    tensors = memory.committed_views(padded, layout, kernel_blocks)
    cache.kv_cache_tensors = memory.committed_kv_cache_tensors(padded, layout, blocks)
    return tensors
