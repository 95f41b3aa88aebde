"""What differs between SGLang's releases, and where in its source hiradix looks for changes."""

from hiradix.integrations._releases.server import Server, below

SERVER = Server(
    name="SGLang",
    base="srt.mem_cache.base_prefix_cache.BasePrefixCache",
    receivers="tree_cache",
    patches="""
        handle_hicache validate_training_free_loop resolve_hicache_dcp_compatibility
        maybe_register_hicache_draft _prefetch_kvcache clear_hicache_storage_wrapped
        init_weight_updater update_weights_from_disk update_weights_from_distributed
        update_weights_from_tensor update_weights_from_ipc begin_weight_update
        plugin_weight_update end_weight_update release_memory_occupation
        resume_memory_occupation check_weights handle_rpc_request _run_lora_update
        init_communicators
    """,
    other_caches=below(
        "srt/mem_cache/", "*_radix_cache.py radix_cache.py storage/**/*.py unified_cache/**/*.py"
    )
    + " srt/session/*.py multimodal_gen/**/*.py test/**/*.py benchmark/**/*.py",
    objects=below(
        "srt.",
        """
        configs.model_config.ModelConfig managers.req.Req managers.req.ReqKvInfo
        managers.tp_worker.TpModelWorker model_executor.model_runner.ModelRunner
        managers.io_struct.CheckWeightsReqInput managers.io_struct.ReleaseMemoryOccupationReqInput
        distributed.parallel_state.GroupCoordinator lora.lora.LoRAAdapter lora.lora.LoRALayer
        lora.lora_config.LoRAConfig lora.lora_manager.LoRAManager
        managers.tokenizer_manager.TokenizerManager
        observability.metrics_collector.RadixCacheMetricsCollector
        """,
    )
    + below(
        "srt.mem_cache.",
        """
        allocator.mamba.MambaSlotAllocator allocator.paged.PagedTokenToKVPoolAllocator
        allocator.swa.SWATokenToKVPoolAllocator allocator.token.TokenToKVPoolAllocator
        cache_init_params.CacheInitParams deepseek_v4_compress_state.CompressStatePool
        deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool device_pool_info.DevicePoolInfo
        device_pool_info.MambaStateBufferInfo registry.TreeCacheBuildContext
        static_kv_storage.StaticKVStorage swa_memory_pool.SWAKVPool
        """,
    )
    + below(
        "srt.mem_cache.base_prefix_cache.",
        """
        CacheRequestHandle DecLockRefParams EvictParams InitLoadBackParams MatchPrefixParams
        TreeLock
        """,
    )
    + below(
        "srt.mem_cache.memory_pool.",
        """
        DSATokenToKVPool HybridLinearKVPool HybridReqToTokenPool MambaPool MHATokenToKVPool
        MLATokenToKVPool
        """,
    ),
    rules=below("srt.mem_cache.radix_cache.RadixKey.", "__slots__ from_req")
    + " srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager",
    options="srt/arg_groups/fields/*.py",
    flags="srt/arg_groups/fields/*.py srt/server_args.py",
    variables="srt/environ.py",
    kinds="srt/mem_cache/*pool.py srt/mem_cache/allocator/*.py",
    kind_names=r"[A-Z]\w*(Pool|Allocator)",
)
