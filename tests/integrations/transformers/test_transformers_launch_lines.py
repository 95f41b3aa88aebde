"""`layout_from_config` for the models that the servers' makers recommend launch lines for.

Each config is transformers' default for the architecture, with the changes that are listed.
"""

import pytest
import torch
from architectures import small_model
from transformers import AutoConfig, PreTrainedConfig
from transformers_support import RECURRENT_CONFIGS, text, tiny_config, tiny_model

from hiradix import UnsupportedError
from hiradix.integrations.transformers import layout_from_config

KIB, MIB = 2**10, 2**20
# transformers has no config of its own for Kimi-K3 and for MiMo after V2-Flash.
WITHOUT_STATE = {
    "DeepSeek-R1": "deepseek_v3",
    "GLM-4.7": "glm4_moe",
    "Kimi-K2.5, Kimi-K2.6": "kimi_k25",
    "gpt-oss": "gpt_oss",
    "Gemma-4": "gemma4_text",
    "MiMo-V2-Flash": "mimo_v2_flash",
    "MiniMax-M2.7": "minimax_m2",
    "Llama-3.3": "llama",
    "Step-3.5, Step-3.7": "step3p7",
}
REFUSED = {
    "DeepSeek-V4": ("deepseek_v4", "compressed attention"),
    "DeepSeek-V3.2": ("deepseek_v32", "sparse attention with an indexer"),
    "GLM-5.1, GLM-5.2": ("glm_moe_dsa", "sparse attention with an indexer"),
    "Llama-4-Scout": ("llama4", "chunked_attention"),
}


def described(layout):
    """Each buffer's window, or "state", and its shape and dtype."""
    return {
        (b.layer, b.name): ("state" if c.state else c.window, b.shape, b.dtype)
        for c in layout.components
        for b in c.buffers
    }


def kept_by_transformers(model):
    """The same, from the cache that the model makes for itself."""
    ids = torch.tensor([[token % 90 + 5 for token in text(0, 5)]])
    output = model.generate(input_ids=ids, max_new_tokens=2, return_dict_in_generate=True)
    (cache,) = (value for value in output.values() if hasattr(value, "layers"))
    kept = {}
    for index, layer in enumerate(cache.layers):
        for name, field in (("k", "keys"), ("v", "values")):
            if (kv := getattr(layer, field, None)) is not None:
                window = getattr(layer, "sliding_window", None)
                kept[index, name] = window, (kv.shape[1], kv.shape[3]), kv.dtype
        for name in ("conv", "recurrent"):
            if (state := getattr(layer, f"{name}_states", {}).get(0)) is not None:
                kept[index, name] = "state", tuple(state.shape[1:]), state.dtype
    return {key: (*rest, str(dtype)[len("torch.") :]) for key, (*rest, dtype) in kept.items()}


@pytest.mark.parametrize("kind", WITHOUT_STATE.values())
def test_kv_is_as_transformers_keeps_it(kind):
    layout = layout_from_config(AutoConfig.for_model(kind))
    assert not any(component.state for component in layout.components)
    if kind in ("gemma4_text", "mimo_v2_flash", "gpt_oss", "deepseek_v3"):
        model = tiny_model(kind)
    else:
        model = small_model(kind, window=kind == "step3p7")
    assert described(layout_from_config(model.config)) == kept_by_transformers(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", RECURRENT_CONFIGS)
def test_state_is_as_transformers_keeps_it(kind, dtype):
    model = tiny_model(kind, dtype=dtype)
    assert described(layout_from_config(model.config, dtype=dtype)) == kept_by_transformers(model)


@pytest.mark.parametrize(("kind", "cause"), REFUSED.values())
def test_refusals_name_the_cause(kind, cause):
    with pytest.raises(UnsupportedError, match=f"{kind} cannot be served: .*{cause}"):
        layout_from_config(AutoConfig.for_model(kind))


_KIMI_LAYERS = {
    "full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
    "kda_layers": [layer for layer in range(1, 27) if layer % 4],
}


@pytest.mark.parametrize(
    ("kind", "changes", "layers", "state_mib", "token_kib", "state_tokens"),
    [
        ("qwen3_5_moe", {}, (30, 10), 61, 20, 3100),
        ("qwen3_next", {}, (36, 12), 74, 24, 3100),
        ("kimi_linear", {"linear_attn_config": _KIMI_LAYERS}, (20, 7), 41, 7.9, 5400),
        ("nemotron_h", {"hybrid_override_pattern": "M-M-M-*M-M-M-" * 4}, (24, 4), 97, 16, 6200),
    ],
    ids=["Qwen3.5-35B-A3B", "Qwen3-Next-80B", "Kimi-Linear-48B", "Nemotron-H-8B"],
)
def test_sizes(kind, changes, layers, state_mib, token_kib, state_tokens):
    layout = layout_from_config(
        AutoConfig.for_model(kind, **changes), page_size=1, dtype="bfloat16"
    )
    (full, state), (token_bytes, state_bytes) = layout.components, layout.page_bytes
    assert tuple(len({b.layer for b in c.buffers}) for c in (state, full)) == layers
    # The figures are the servers', which keep one input less for each convolution.
    state_bytes -= sum(b.row_bytes // b.shape[-1] for b in state.buffers if b.name == "conv")
    assert (round(state_bytes / MIB), round(token_bytes / KIB, 1)) == (state_mib, token_kib)
    assert round(state_bytes / token_bytes, -2) == state_tokens


def test_a_dense_qwen3_5_is_read_through_its_multimodal_config():
    config = AutoConfig.for_model("qwen3_5", text_config=RECURRENT_CONFIGS["qwen3_5_text"])
    assert layout_from_config(config) == layout_from_config(tiny_config("qwen3_5_text"))


def test_fp8_is_for_kv_only():
    layout = layout_from_config(tiny_config("qwen3_next"), dtype=torch.float8_e4m3fn)
    assert {(b.name, b.dtype) for b in layout.buffers} == {
        ("k", "float8_e4m3fn"),
        ("v", "float8_e4m3fn"),
        ("conv", "bfloat16"),
        ("recurrent", "float32"),
    }


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("kimi_linear", {"linear_attn_config": _KIMI_LAYERS}), ("nemotron_h", {"ssm_state_size": 8})],
)
def test_a_checkpoints_own_config_class_is_not_taken_for_plain_attention(kind, fields):
    class Theirs(PreTrainedConfig):
        model_type = kind

    config = Theirs(num_hidden_layers=27, num_attention_heads=4, hidden_size=32, **fields)
    with pytest.raises(UnsupportedError, match="recurrent state"):
        layout_from_config(config)
