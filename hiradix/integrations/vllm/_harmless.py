"""The options of vLLM that do not change KV, beyond the rounding that any other batch brings too.

Every other option, and every one that a later release adds, is part of the identity of KV.
"""

# What these decide shows in the weights, the model's configuration or the layout, which the
# identity has as they turn out. The others are about sizes, scheduling, sampling, the network and
# reporting. Requests with prompt embeddings are not stored. `lora_config` changes only the KV of
# adapters, so it is part of each adapter's digest instead.
OPTIONS = {
    "VllmConfig": """
        load_config offload_config lora_config compilation_config optimization_level
        performance_mode aux_output_config watermark_config structured_outputs_config
        reasoning_config observability_config logging_config profiler_config watchdog_config
        kv_transfer_config kv_events_config ec_events_config ec_manager_config
        weight_transfer_config model_share_config instance_id shutdown_timeout quant_config
    """,
    "ModelConfig": """
        model model_weights served_model_name revision hf_config hf_text_config hf_config_path
        hf_overrides hf_token config_format tokenizer tokenizer_mode tokenizer_revision
        skip_tokenizer_init seed max_model_len spec_target_max_model_len enforce_eager
        allow_deprecated_quantization allowed_local_media_path allowed_media_domains
        enable_prompt_embeds generation_config override_generation_config masked_token_ids
        logits_processors return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel
        enable_trace_replay enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend
        sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
        enable_cumem_allocator io_processor_plugin renderer_num_workers pooler_config
    """,
    "MultiModalConfig": """
        limit_per_prompt mm_processor_cache_gb mm_processor_cache_type
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name skip_mm_profiling mm_tensor_ipc
        mm_ipc_gpu_memory_gb mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_every_wrap interleave_mm_strings
    """,
    "CacheConfig": """
        gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override num_gpu_blocks
        num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency enable_extensible_kv_cache
        _extensible_kv_cache_resolved kv_offloading_size kv_offloading_backend block_size
        user_specified_block_size _block_size_resolved effective_attention_block_size
        mamba_block_size hash_block_size cache_hit_alignment_tokens prefix_match_unit
        enable_prefix_caching prefix_caching_hash_algo prefix_cache_retention_interval
        enable_mamba_shared_prefix_checkpoint
    """,
    "ParallelConfig": """
        rank world_size node_rank nnodes master_addr master_port data_parallel_size
        data_parallel_size_local data_parallel_rank data_parallel_rank_local data_parallel_index
        data_parallel_master_ip data_parallel_master_port data_parallel_rpc_port
        data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb
        data_parallel_coordinator_startup_timeout_seconds _data_parallel_master_port_list
        _coord_store_port _api_process_count _api_process_rank dp_sync_interval
        disable_nccl_for_dp_synchronization distributed_executor_backend
        distributed_timeout_seconds cpu_distributed_timeout_seconds ray_workers_use_nsight
        ray_runtime_env placement_group worker_extension_cls numa_bind _numa_bind_auto
        numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids max_parallel_loading_workers
        enable_ep_weight_filter enable_batch_sharded_sampling disable_custom_all_reduce
        enable_shm_tensor_arena enable_dbo ubatch_size dbo_decode_token_threshold
        dbo_prefill_token_threshold dbo_schedule enable_elastic_ep elastic_ep_max_dp_size
        enable_fault_tolerance fault_tolerance_config eplb_config _all2all_backend_auto_one_sided
        _allow_auto_resolve_cp_interleave_size all2all_timeout_seconds
    """,
    "SchedulerConfig": """
        max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
        max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold
        long_prefill_token_threshold_adaptive pp_microbatch_min_tokens max_num_queued_reqs
        max_num_queued_tokens enable_chunked_prefill max_num_encoder_input_tokens
        encoder_cache_size policy scheduler_cls disable_hybrid_kv_cache_manager
        scheduler_reserve_full_isl watermark prefill_schedule_interval
        cache_aware_admission_window cache_aware_admission_threshold async_scheduling
        async_scheduling_depth stream_interval enable_prefill_hold prefill_hold_max_wait
        prefill_hold_ttft_weight
    """,
    "LoRAConfig": """
        max_loras max_cpu_loras max_lora_rank max_expert_lora_rank max_lora_cls_labels
        default_mm_loras specialize_active_lora split_k_reduction
    """,
    "DeviceConfig": "device",
    "AttentionConfig": """
        flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv
        tq_max_kv_splits_for_cuda_graph sparse_mla_prefill_workspace_factor
    """,
    "KernelConfig": """
        ir_op_priority enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
        enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup
        enable_jit_warmup deepep_v2_do_cpu_sync deepep_v2_do_expand
    """,
    "EngramConfig": """
        cpu_offload disk_offload dp_shared_memory use_thp peer_group_transport peer_group_fetch
        peer_group_rdma_inflight peer_group_thp_dir peer_group_store
    """,
    "ECTransferConfig": "engine_id ec_buffer_device ec_buffer_size ec_ip ec_port",
    "SpeculativeConfig": """
        model subfolder revision draft_load_config target_model_config target_parallel_config
        max_model_len enforce_eager prompt_lookup_max prompt_lookup_min
        suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
        suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor
        suffix_decoding_min_token_prob num_speculative_tokens_per_batch_size
        rejection_sample_method synthetic_acceptance_rates synthetic_acceptance_length
        enable_adaptive_verification draft_sample_method use_local_argmax_reduction
        fly_window_size fly_entropy_threshold fly_entropy_top_k draft_temperature_scale
    """,
}

# Patterns of the environment variables that vLLM reads. A variable counts only if it is set.
VARIABLES = """
    MAX_JOBS NVCC_THREADS CMAKE_BUILD_TYPE VERBOSE CUDA_HOME LD_LIBRARY_PATH LOCAL_RANK
    CUDA_VISIBLE_DEVICES NO_COLOR FORCE_COLOR S3_* AZURE_*
    VLLM_BUILD_* VLLM_IMAGE_TAG VLLM_DOCKER_*
    VLLM_*PRECOMPILED* VLLM_*_ROOT VLLM_*_PATH VLLM_*_DIR VLLM_*_IP VLLM_*_HOST VLLM_PORT
    VLLM_*_PORT VLLM_*TIMEOUT* VLLM_*USAGE* VLLM_DO_NOT_TRACK VLLM_*LOGGING* VLLM_LOG_*
    VLLM_*_LOG_* VLLM_DEBUG_* VLLM_*_FOR_PROFILING VLLM_TRACE_FUNCTION VLLM_GC_DEBUG
    VLLM_GPU_SYNC_CHECK VLLM_API_KEY VLLM_SERVER_DEV_MODE VLLM_ALLOW_INSECURE_SERIALIZATION
    VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_HTTP_* VLLM_MAX_*
    VLLM_MEDIA_* VLLM_ASSETS_* VLLM_LORA_* VLLM_DP_* VLLM_RAY_* VLLM_P2P_* VLLM_MOONCAKE_*
    VLLM_*NIC_* VLLM_*_RUST_* VLLM_*COMPILE* VLLM_*_AOT_* VLLM_*CUDAGRAPH* VLLM_*_WARMUP*
    VLLM_WORKER_MULTIPROC_METHOD VLLM_ENABLE_V1_MULTIPROCESSING VLLM_PROCESS_NAME_PREFIX
    VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_USE_MODELSCOPE
    VLLM_USE_FLASHINFER_SAMPLER VLLM_CPU_KVCACHE_SPACE VLLM_CPU_OMP_THREADS_BIND
    VLLM_CPU_NUM_OF_RESERVED_CPU VLLM_ENABLE_CUDA_COMPATIBILITY VLLM_KV_EVENTS_*
    VLLM_KV_CACHE_LAYOUT VLLM_ENABLE_STARTUP_PLAN VLLM_SKIP_P2P_CHECK VLLM_*TOOL_*
"""
