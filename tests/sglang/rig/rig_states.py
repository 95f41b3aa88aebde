"""Recurrent layers in plain torch, token by token, on the slots that SGLang names.

SGLang itself still chooses where a snapshot is taken, copies a hit's state, and says which of a
draft's states are accepted.
"""

import torch
from torch.nn import functional

_ATTENTION = "sglang.srt.layers.attention"
_SCATTER = "sglang.kernels.ops.mamba.mamba_state_scatter_triton"


def install(hook):
    for backend in ("gdn_backend.GDNAttnBackend", "kda_backend.KDAAttnBackend"):
        for name in ("forward_extend", "forward_decode"):
            hook(f"{_ATTENTION}.linear.{backend}.{name}", _delta_rule)
    hook(f"{_ATTENTION}.hybrid_linear_attn_backend.Mamba2AttnBackend.forward", _mamba2)
    hook(f"{_SCATTER}.scatter_mamba_states_after_mtp_verify", _commit)
    fla = "sglang.kernels.ops.attention.fla"
    for norm in ("layernorm_gated.RMSNorm", "fused_norm_gate.FusedRMSNormGated"):
        hook(f"{fla}.{norm}.forward", _gated_norm)
    mla = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"
    hook(f"{mla}.dispatch_attn_forward_method", _always_latent)
    hook("sglang.srt.models.qwen3_5.fused_qkvzba_split_reshape_cat_contiguous", _split)
    for model in ("qwen3_5", "qwen3_next"):
        hook(f"sglang.srt.models.{model}.fused_sigmoid_mul", _gate)


def _delta_rule(_, backend, layer, forward_batch, mixed_qkv, a, b, **__):
    """Gated DeltaNet forgets by head, and KDA by channel of a head's keys."""
    tokens, heads = len(mixed_qkv), layer.num_v_heads
    gate = a.reshape(tokens, heads, 1, -1) + layer.dt_bias.view(heads, 1, -1)
    decay = (-layer.A_log.view(heads, 1, 1).exp() * functional.softplus(gate)).exp()
    rate = b.reshape(tokens, heads, 1).sigmoid()

    def step(state, inputs, token):
        q, k, v = inputs.split([layer.q_dim, layer.k_dim, layer.v_dim])
        q, k = (_unit(x.view(layer.num_k_heads, -1), heads) for x in (q, k))
        state = state * decay[token]
        error = v.view(heads, -1, 1) - state @ k
        state = state + rate[token, :, None] * error * k.mT
        return state, (state @ q)[..., 0] * layer.head_k_dim**-0.5

    convolution = layer.conv_weights, layer.bias
    return _recur(backend, layer.layer_id, forward_batch, mixed_qkv, *convolution, step)[None]


def _unit(x, heads):
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(heads // len(x), 0)[..., None]


def _mamba2(_, backend, mixer, hidden_states, output, layer_id, forward_batch, **__):
    heads, groups = mixer.num_heads // mixer.tp_size, mixer.n_groups // mixer.tp_size
    width, size = heads * mixer.head_dim, groups * mixer.ssm_state_size
    gate, raw, time = mixer.in_proj(hidden_states)[0].split([width, width + 2 * size, heads], -1)
    time = functional.softplus(time + mixer.dt_bias)[..., None, None]

    def step(state, inputs, token):
        x, b, c = inputs.split([width, size, size])
        b, c = (y.view(groups, 1, -1).repeat_interleave(heads // groups, 0) for y in (b, c))
        x = x.view(heads, -1, 1)
        state = state * (time[token] * mixer.A.view(-1, 1, 1)).exp() + time[token] * x * b
        return state, (state @ c.mT + mixer.D.view(-1, 1, 1) * x).flatten()

    convolution = mixer.conv1d.weight[:, 0], mixer.conv1d.bias
    mixed = _recur(backend, layer_id, forward_batch, raw, *convolution, step)
    result = mixer.out_proj(mixer.norm.forward_native(mixed, gate))[0]
    return result if output is None else output.copy_(result)


def _recur(backend, layer_id, batch, raw, weight, bias, step):
    """A causal convolution over `raw`, and then `step` for each token of each request."""
    cache, verifies = backend.state_layer_cache(layer_id), batch.forward_mode.is_target_verify()
    channels_last = cache.conv[0].shape[-1] == raw.shape[-1]
    windows, kept = cache.conv[0] if channels_last else cache.conv[0].mT, weight.shape[-1] - 1
    counts = [len(raw) // batch.batch_size] * batch.batch_size
    tracked = counts
    if batch.forward_mode.is_extend_without_speculative():
        counts, tracked = batch.extend_seq_lens_cpu, batch.mamba_track_aligned_lens()
    outputs, slots = [], backend.forward_metadata.mamba_cache_indices.tolist()
    for row, (slot, count) in enumerate(zip(slots, counts, strict=True)):
        history = torch.cat([windows[slot], raw[len(outputs) :][:count]])
        convolved = (history.unfold(0, kept + 1, 1) * weight).sum(-1)
        stores = {} if verifies else {count: [slot]}
        if batch.mamba_track_mask is not None and batch.mamba_track_mask[row]:
            stores.setdefault(int(tracked[row]), []).append(batch.mamba_track_indices[row])
        state = cache.temporal[slot]
        for done, inputs in enumerate(
            functional.silu(convolved + (0 if bias is None else bias)), 1
        ):
            state, output = step(state, inputs, len(outputs))
            outputs.append(output)
            window = history[done : done + kept]
            if verifies:
                cache.intermediate_ssm[row, done - 1] = state
                drafts = cache.intermediate_conv_window[0]
                drafts[row, done - 1] = window if channels_last else window.T
            for target in stores.get(done, ()):
                cache.temporal[target], windows[target] = state, window
    return torch.stack(outputs)


def _commit(_, caches, slots, steps, tracking_slots, tracking_steps, **__):
    pools = caches.temporal, caches.conv[0]
    drafts = caches.intermediate_ssm, caches.intermediate_conv_window[0]
    for targets, chosen in ((slots, steps), (tracking_slots, tracking_steps)):
        for row, (slot, step) in enumerate(zip(targets.tolist(), chosen.tolist(), strict=True)):
            if min(slot, step) >= 0:
                for pool, states in zip(pools, drafts, strict=True):
                    pool[:, slot] = states[:, row, step]


def _gated_norm(_, norm, x, gate):
    activation = torch.sigmoid if norm.activation == "sigmoid" else functional.silu
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * activation(gate)


def _always_latent(dispatch, *arguments):
    """The rig's attention reads nothing but the pool."""
    return type(dispatch(*arguments)).MLA


def _split(_, qkvz, ba, key_heads, value_heads, key_size, value_size):
    qkv, z = qkvz.tensor_split([-value_heads * value_size], 1)
    return qkv, z.view(len(z), value_heads, -1), *ba.chunk(2, 1)


def _gate(_, x, gate, **__):
    return x * gate.reshape(x.shape).sigmoid()
