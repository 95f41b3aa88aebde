"""Attention in plain torch for every kind of forward. A draft must be a chain, not a tree."""

import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.cp.base import get_cp_strategy
from sglang.srt.runtime_context import get_parallel


class PlainAttention(AttentionBackend):
    """Each query reads its request's row up to its own position."""

    def __init__(self, runner):
        super().__init__()
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool
        self.max_context_len = runner.model_config.context_len

    def init_forward_metadata(self, forward_batch):
        pass

    def get_cuda_graph_seq_len_fill_value(self):
        return 1

    def forward_extend(self, q, k, v, layer, forward_batch, save_kv_cache=True):
        if forward_batch.attn_cp_metadata is None:
            return self._forward(q, k, v, forward_batch.positions, layer, forward_batch)
        # Under prefill context parallelism each rank has some of the tokens, and stores all KV.
        warnings.warn("the rig has split a prefill", stacklevel=1)
        strategy, batch = get_cp_strategy(), forward_batch
        whole = (strategy.gather_kv_cache(tensor.contiguous(), batch) for tensor in (q, k, v))
        output = self._forward(*whole, batch.positions, layer, batch)
        return strategy.shard_hidden_states(output, batch)

    forward_decode = forward_extend

    def _forward(self, q, k, v, positions, layer, batch):
        pool = self.token_to_kv_pool
        buffers = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
        index, ours = self._locate(batch.out_cache_loc, layer)
        for buffer, new in zip(buffers, (k, v), strict=True):
            buffer[index[ours]] = new.view(-1, *buffer.shape[1:])[: len(ours)][ours].to(buffer)
        q = q.view(len(q), layer.tp_q_head_num, -1)
        output, start = q.new_zeros(*q.shape[:2], layer.v_head_dim), 0
        counts = [len(q) // batch.batch_size] * batch.batch_size
        if batch.forward_mode.is_extend_without_speculative():
            counts = batch.extend_seq_lens_cpu
        for row, count in zip(batch.req_pool_indices, counts, strict=True):
            mine = slice(start, start := start + count)
            output[mine] = self._attend(q[mine], positions[mine], row, buffers, layer)
        return output.flatten(1)

    def _attend(self, q, positions, row, buffers, layer):
        slots = self.req_to_token_pool.req_to_token[row, : int(positions.max()) + 1]
        index, ours = self._locate(slots.long(), layer)
        k, v = (buffer[index].to(q) * ours[:, None, None] for buffer in buffers)
        if get_parallel().dcp_size > 1:
            for shard in (k, v):
                dist.all_reduce(shard, group=get_parallel().dcp_group.cpu_group)
        behind = positions[:, None] - torch.arange(len(slots))
        mask = (behind >= 0) & (behind <= layer.sliding_window_size % 2**31)  # -1 is no window.
        heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads_first, mask, scale=layer.scaling, enable_gqa=True
        ).transpose(0, 1)

    def _locate(self, slots, layer):
        """The rows of this rank's buffers for FULL slots, and which of the tokens it has."""
        pool, parallel = self.token_to_kv_pool, get_parallel()
        if hasattr(pool, "layers_mapping") and pool.layers_mapping[layer.layer_id][1]:
            slots = pool.full_to_swa_index_mapping[slots]
        ranks = parallel.dcp_size
        return slots // ranks, slots % ranks == (
            parallel.dcp_group.rank_in_group if ranks > 1 else 0
        )


def for_draft_steps(factory):
    steps = [PlainAttention(factory.draft_model_runner)] * factory.speculative_num_steps
    return "triton", SimpleNamespace(attn_backends=steps, init_forward_metadata=lambda _: None)


def for_draft_extend(factory):
    return "triton", PlainAttention(factory.draft_model_runner)
