"""A small Qwen3.5 with random weights, whose state weighs as much as 393 tokens of its KV.

That is an eighth of the real model's 3,100, for a trace whose lengths are divided by 8.
"""

import torch
import transformers

VOCABULARY = 512

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 65536,
}


def save_qwen(folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_SHAPE)
    config.full_attention_interval = 4  # SGLang does not read `layer_types`.
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
