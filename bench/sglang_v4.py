"""A small DeepSeek-V4 with random weights, and what SGLang needs to serve it on one GPU."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file

VOCABULARY = 512
RIG = Path(__file__).parents[1] / "tests" / "sglang" / "rig"

FLAGS = "--dsa-topk-backend torch --moe-runner-backend triton --disable-shared-experts-fusion"
DSPARK = "--speculative-algorithm DSPARK --speculative-num-steps 1 --speculative-num-draft-tokens 6"

# Each of these would need tilelang or DeepGEMM, which the random model gains nothing from.
_TURNED_OFF = """DSV4_FP4_EXPERTS ENABLE_JIT_DEEPGEMM OPT_DEEPGEMM_HC_PRENORM
OPT_DSV4_NONPAGED_INDEXER OPT_FLASHMLA_SPARSE_PREFILL OPT_FP8_WO_A_GEMM OPT_FUSE_MHC_POST_PRE
OPT_USE_TILELANG_MHC_POST OPT_USE_TILELANG_MHC_PRE OPT_USE_TOPK_V2"""

# With a draft, an SWA page of these layers weighs ten FULL pages, as in the real model.
_RATIOS = (0, 4, 128, 4, 4)
_WIDTH, _RANK, _STREAMS, _EXPERTS, _MARKOV_RANK = 1024, 128, 4, 8, 64
_HEADS, _HEAD, _INDEX_HEAD, _GROUPS = 64, 512, 128, 8  # FlashMLA takes no fewer heads.

_CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": _WIDTH,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": len(_RATIOS),
    "num_nextn_predict_layers": 1,
    "num_hash_layers": 0,
    "compress_ratios": [*_RATIOS, 0],
    "sliding_window": 128,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": 1,
    "head_dim": _HEAD,
    "qk_rope_head_dim": 64,
    "q_lora_rank": _RANK,
    "o_lora_rank": _RANK,
    "o_groups": _GROUPS,
    "index_n_heads": _HEADS,
    "index_head_dim": _INDEX_HEAD,
    "index_topk": 512,
    "n_routed_experts": _EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": _RANK,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "hc_mult": _STREAMS,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "max_position_embeddings": 65536,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
_DSPARK_CONFIG = {
    "dspark_block_size": 5,
    "dspark_markov_rank": _MARKOV_RANK,
    "dspark_noise_token_id": 9,
    "dspark_target_layer_ids": [2],
}


def environment(features="gpu"):
    """For a server that loads the test rig with these features."""
    return {
        **{f"SGLANG_{name}": "0" for name in _TURNED_OFF.split()},
        "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(RIG), os.environ.get("PYTHONPATH")])),
        "RIG_FEATURES": features,
    }


def save_v4(folder, draft="DSPARK", answers=VOCABULARY):
    """The `draft`, DSPARK or MTP, is in the same file. Only `answers` tokens have logits."""
    torch.manual_seed(0)
    tensors = {
        "embed.weight": torch.randn(VOCABULARY, _WIDTH).bfloat16(),
        **_matrices(head=(VOCABULARY, _WIDTH)),
        **_output(),
        **_under("mtp.0", _layer(0) | _output() | _draft_inputs(draft)),
    }
    for number, ratio in enumerate(_RATIOS):
        tensors |= _under(f"layers.{number}", _layer(ratio))
    tensors["head.weight"][answers:] = 0
    folder.mkdir(parents=True)
    config = _CONFIG | (_DSPARK_CONFIG if draft == "DSPARK" else {})
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def _under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _matrices(gain=1.0, **shapes):
    return {
        f"{name}.weight": torch.normal(0, gain * shape[1] ** -0.5, shape).bfloat16()
        for name, shape in shapes.items()
    }


def _norms(**sizes):
    return {f"{name}.weight": torch.ones(size).bfloat16() for name, size in sizes.items()}


def _hyper_connection(name, outputs, scales):
    inputs = _STREAMS * _WIDTH
    return {
        f"hc_{name}_fn": torch.normal(0, inputs**-0.5, (outputs, inputs)),
        f"hc_{name}_base": torch.zeros(outputs),
        f"hc_{name}_scale": torch.ones(scales),
    }


def _output():
    return _norms(norm=_WIDTH) | _hyper_connection("head", _STREAMS, 1)


def _draft_inputs(draft):
    square, table = (_WIDTH, _WIDTH), (VOCABULARY, _MARKOV_RANK)
    if draft == "MTP":
        return _matrices(e_proj=square, h_proj=square) | _norms(enorm=_WIDTH, hnorm=_WIDTH)
    markov = _under("markov_head", _matrices(0.1, markov_w1=table, markov_w2=table))
    return _matrices(main_proj=square) | _norms(main_norm=_WIDTH) | markov


def _layer(ratio):
    tensors = _norms(attn_norm=_WIDTH, ffn_norm=_WIDTH)
    for name in ("attn", "ffn"):
        tensors |= _hyper_connection(name, _STREAMS * (2 + _STREAMS), 3)
    return tensors | _under("attn", _attention(ratio)) | _under("ffn", _experts())


def _attention(ratio):
    heads = _HEADS * _HEAD
    tensors = {
        "attn_sink": torch.zeros(_HEADS),
        **_norms(q_norm=_RANK, kv_norm=_HEAD),
        **_matrices(wq_a=(_RANK, _WIDTH), wq_b=(heads, _RANK), wkv=(_HEAD, _WIDTH)),
        # Attention averages many rows, and wrong KV must still move the answer.
        **_matrices(3, wo_a=(_GROUPS * _RANK, heads // _GROUPS), wo_b=(_WIDTH, _GROUPS * _RANK)),
    }
    if ratio:
        tensors |= _compressor(ratio, _HEAD)
    if ratio == 4:
        indexer = _matrices(wq_b=(_HEADS * _INDEX_HEAD, _RANK), weights_proj=(_HEADS, _WIDTH))
        tensors |= _under("indexer", indexer | _compressor(ratio, _INDEX_HEAD))
    return tensors


def _compressor(ratio, size):
    rows = 2 * size if ratio == 4 else size  # Groups of four overlap.
    tensors = _matrices(wkv=(rows, _WIDTH), wgate=(rows, _WIDTH)) | _norms(norm=size)
    return _under("compressor", tensors | {"ape": torch.randn(ratio, rows)})


def _experts():
    # Every token takes the last two, so that rounding never changes the route.
    tensors = _matrices(gate=(_EXPERTS, _WIDTH)) | {"gate.bias": 10.0 * torch.arange(_EXPERTS)}
    for name in ("shared_experts", *(f"experts.{number}" for number in range(_EXPERTS))):
        up, down = (_RANK, _WIDTH), (_WIDTH, _RANK)
        tensors |= _under(name, _matrices(w1=up, w3=up, w2=down))
    return tensors
