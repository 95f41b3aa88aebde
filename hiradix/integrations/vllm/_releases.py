"""What differs between vLLM's releases, and where in its source hiradix looks for changes."""

from typing import Any

from hiradix.integrations._releases.server import Server, below


def specs_of_all_stages(cache: Any, group: int) -> list[Any]:
    """The kinds of layer in a cache group, in every stage of a pipeline."""
    if hasattr(cache, "global_kv_cache_groups"):  # From 0.36 on.
        return list(cache.global_kv_cache_groups[group].kv_cache_specs.values())
    return list(cache.kv_cache_groups[group].distinct_specs)


SERVER = Server(
    name="vLLM",
    base="distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1",
    receivers=r"(?<!ec_)(?<!output_)connector(?:_cls)?|transfer_group\(\)",
    patches="""
        add_lora cache_full_blocks cache_partial_block collective_rpc compile_or_warm_up_model
        execute_dummy_batch get_computed_blocks_for_connector move_block_hashes remove_lora
        reset_prefix_cache _load_adapter
    """,
    other_caches=below("distributed/kv_transfer/kv_connector/v1/", "*_connector.py */**/*.py")
    + " distributed/ec_transfer/**/*.py benchmarks/**/*.py",
    objects="""
        distributed.parallel_state.GroupCoordinator
        lora.model_manager.LoRAModelManager lora.model_manager.LRUCacheLoRAModelManager
        lora.request.LoRARequest lora.worker_manager.WorkerLoRAManager
        multimodal.inputs.MultiModalFeatureSpec v1.engine.core_client.AsyncMPClient
        multimodal.inputs.PlaceholderRange v1.outputs.KVConnectorOutput v1.request.Request
        v1.worker.gpu_worker.Worker model_executor.layers.linear.QKVParallelLinear
    """
    + below(
        "config.",
        """
        VllmConfig AttentionConfig AuxOutputConfig CacheConfig CompilationConfig DeviceConfig
        EngramConfig KVTransferConfig LoRAConfig ModelConfig OffloadConfig PrefetchOffloadConfig
        ParallelConfig SchedulerConfig SpeculativeConfig
        """,
    )
    + below(
        "v1.core.",
        """
        block_pool.BlockPool encoder_cache_manager.EncoderCacheManager
        kv_cache_coordinator.HybridKVCacheCoordinator kv_cache_manager.KVCacheBlocks
        kv_cache_manager.KVCacheManager kv_cache_utils.FreeKVCacheBlockQueue
        kv_cache_utils.KVCacheBlock kv_cache_utils.KVCacheBlockCopy
        sched.output.KVConnectorBlockState sched.output.SchedulerOutput
        """,
    )
    + below(
        "v1.core.single_type_kv_cache_manager.",
        """
        ChunkedLocalAttentionManager ChunkedLocalAttentionManager.Params FullAttentionManager
        MambaManager SlidingWindowManager
        """,
    )
    + below(
        "v1.kv_cache_interface.",
        """
        AttentionSpec KVCacheConfig KVCacheGroup KVCacheStage KVCacheTensor MambaSpec
        ManagerConfig MLAAttentionSpec
        """,
    ),
    rules=below(
        "v1.core.kv_cache_utils.",
        "generate_block_hash_extra_keys _gen_lora_extra_hash_keys _gen_mm_extra_hash_keys",
    ),
    options="config/*.py v1/kv_cache_interface.py v1/core/single_type_kv_cache_manager.py",
    flags="engine/arg_utils.py",
    variables="envs.py",
    kinds="v1/kv_cache_interface.py v1/core/single_type_kv_cache_manager.py",
    kind_names=r"\w+(Spec|Manager)",
)
