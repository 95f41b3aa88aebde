"""Where the rig must imitate each release of vLLM in its own way."""

import vllm
from packaging.version import Version
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

NEWEST = Version(vllm.__version__) >= Version("0.36")


def runner_hooks(config, cache, caches):
    """The object through which vLLM's GPU runner calls a connector."""
    if NEWEST:
        return ActiveKVConnector(config, cache, caches, output_copy_stream=None)
    hooks = ActiveKVConnector(config, caches)
    hooks.handle_preemptions = lambda _: None  # `pre_forward` does that, after blocks are zeroed.
    return hooks


def checkpoint_block(scheduled, work, group, rule, table, cache, lookahead):
    """Where a kernel writes a state from the middle of a prefill, and after how many tokens."""
    if NEWEST:
        offset, block = (
            (scheduled.mamba_prefill_checkpoints or {}).get(group, {}).get(work.request, (0, 0))
        )
        return {block: work.start + offset} if block else {}
    from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints

    if work.drafts or not rule.num_prefill_checkpoint_blocks:
        return {}
    (offset,), (column,) = compute_mamba_prefill_checkpoints(
        [len(work.tokens)],
        [len(work.tokens) - work.start],
        cache.hash_block_size,
        cache.kv_cache_groups[group].block_size,
        rule.prefill_checkpoint_alignment,
        cache.cache_hit_alignment_tokens,
        lookahead,
    )
    return {table[column]: work.start + offset} if offset and table[column] else {}
