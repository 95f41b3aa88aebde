"""Random models that any release of a server can load, and whose answers show wrong KV."""

from __future__ import annotations

from pathlib import Path
from typing import Any

_COMMON: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # With the usual 0.02, the context would hardly move an answer.
}
TINY_MODELS: dict[str, dict[str, Any]] = {
    "Hybrid model": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 64,
    },
    "Recurrent model": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*M-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 16,
        "n_groups": 8,  # SGLang does not read this, and takes 8.
        "chunk_size": 64,
    },
}


def save_tiny_model(name: str, folder: Path) -> Path:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**_COMMON, **TINY_MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for path, weight in model.named_parameters():
        if path.endswith("A_log"):  # The state then fades slowly, so that a wrong one shows.
            weight.data.fill_(-5)
    model.save_pretrained(folder)
    return folder
