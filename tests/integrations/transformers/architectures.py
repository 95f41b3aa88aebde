"""Shrinks any architecture of transformers to a few thousand random weights."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)
from transformers.models.auto import modeling_auto
from transformers_support import VOCABULARY, WINDOW, with_long_memory

CLASSES = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM),
    **dict.fromkeys(
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, AutoModelForImageTextToText
    ),
}
_LAYERS = 4
# The default sections of these models' M-RoPE are in their code, and fit heads of 128.
_SECTIONS = (
    "glm4v",
    "glm46v",
    "glmga",
    "glm_ocr",
    "paddleocr",
    "qwen2_vl",
    "qwen2_5_",
    "qwen3_omni",
)
_SECTIONS += ("hunyuan_vl", "ernie4_5_vl")
_SIZES = {
    field: size
    for size, fields in {
        VOCABULARY: "vocab_size vocab_size_per_layer_input",
        64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim "
        "out_hidden_size",
        32: "intermediate_size ffn_dim ffn_hidden_size n_inner dff decoder_ffn_dim mlp_dim "
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
        16: "d_head head_dim global_head_dim v_head_dim kv_channels kv_lora_rank q_lora_rank",
        8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input "
        "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim ssm_state_size",
        4: "num_hidden_layers num_layers n_layer n_layers decoder_layers depth "
        "encoder_attention_heads num_attention_heads_per_layer "
        "linear_num_key_heads linear_num_value_heads linear_num_heads mamba_num_heads "
        "num_attention_heads num_key_value_heads num_heads n_head n_heads attention_heads "
        "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
        2: "num_experts_per_tok moe_k moe_topk top_k_experts n_groups",
        1: "n_shared_experts n_group topk_group",
        0: "num_kv_shared_layers",
    }.items()
    for field in fields.split()
}


_NEEDED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")
_NEEDED += ("n_shared_experts",)


def _shrink(fields):
    layers = fields.get("num_hidden_layers")
    small = {}
    for name, value in fields.items():
        if name in ("per_layer_config", "qk_head_dim", "transformers_version"):
            continue
        if isinstance(value, dict):
            value = _shrink(value)
        elif name in _SIZES and (type(value) is int or (value is None and name in _NEEDED)):
            value = _SIZES[name]
        elif name == "vocabulary_map":
            value = {"<image>": VOCABULARY - 1}
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            value = 0
        elif name == "mrope_section":
            value = [3, 3, 2]
        elif isinstance(value, list) and len(value) == layers:
            value = value[: _LAYERS // 2] + value[-_LAYERS // 2 :]
            value = [_SIZES[name]] * _LAYERS if name in _SIZES else value
        small[name] = value
    if "kv_lora_rank" in small:
        small.pop("head_dim", None)
    if "fullatt_block_indexes" in small:
        small["fullatt_block_indexes"] = [0]
    for name in ("initializer_range", "init_std"):
        if name in small:
            small[name] = 0.1
    return small


def small_model(kind, *, window=False, **changes):
    """With `window`, the text model has one wherever its config allows it. Raises anything."""
    default = AutoConfig.for_model(kind)
    fields = _shrink(default.to_dict())
    text = fields.get("text_config") or fields
    if "is_decoder" in text:
        text["is_decoder"] = True
    if "sliding_window" in text and (window or text["sliding_window"]):
        text["sliding_window"] = WINDOW
        if "use_sliding_window" in text:
            text["use_sliding_window"] = True
        if window and text.get("layer_types"):
            text["layer_types"] = ["sliding_attention", "full_attention"] * (_LAYERS // 2)
    if isinstance(rope := text.get("rope_parameters"), dict) and kind.startswith(_SECTIONS):
        rope |= {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
    if kind.endswith("_thinker"):
        fields["vision_start_token_id"] = VOCABULARY - 2
    text.update(changes)
    config = type(default).from_dict(fields)
    with torch.device("meta"):
        weights = CLASSES[kind].from_config(config).num_parameters()
    if weights > 30e6:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = CLASSES[kind].from_config(config, dtype=torch.float32).eval()
    model.generation_config = GenerationConfig()
    return with_long_memory(model)
