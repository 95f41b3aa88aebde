"""The recurrent architectures that are served, and the shapes of their states.

Each is listed because its code was read and tested: given several new tokens, it continues from
the state in its cache. Others may start from zeros, or keep a part of their state elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from hiradix._base.layout import Buffer

RECURRENT = "linear_attention"
"""The layer type, which transformers uses for Mamba too."""

_FIELDS = (
    "state_size",
    "ssm_state_size",
    "mamba_d_state",
    "linear_attn_config",
    "lru_width",
    "rescale_every",
    "qk_dim_factor",
)
_LAYER_TYPES = frozenset({RECURRENT, "conv", "hybrid", "hybrid_sliding"})
_ACTIVATION_DTYPES = ("float64", "float32", "bfloat16", "float16")

_Shapes = tuple[tuple[int, ...], tuple[int, ...]]


def _gated_delta_net(text: Any) -> _Shapes:
    heads = text.linear_num_value_heads
    key, value = text.linear_key_head_dim, text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * key + heads * value
    return (channels, text.linear_conv_kernel_dim), (heads, key, value)


def _mamba2(text: Any) -> _Shapes:
    heads, size, state = text.mamba_num_heads, text.mamba_head_dim, text.ssm_state_size
    return (heads * size + 2 * text.n_groups * state, text.conv_kernel), (heads, size, state)


def _kimi_delta_attention(text: Any) -> _Shapes:
    heads, size = text.linear_num_heads, text.linear_head_dim
    return (3 * heads * size, text.linear_conv_kernel_dim), (heads, size, size)


_SHAPES: dict[str, Callable[[Any], _Shapes]] = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _gated_delta_net),
    "nemotron_h": _mamba2,
    "kimi_linear": _kimi_delta_attention,
}


def has_unserved_state(text: Any) -> bool:
    types = getattr(text, "layer_types", None)
    # A checkpoint's own code may use one of these names, but it lists its layers in another way.
    if text.model_type in _SHAPES and types is not None:
        return False
    return any(hasattr(text, field) for field in _FIELDS) or bool(_LAYER_TYPES & set(types or ()))


def state_buffers(text: Any, layer: int, dtype: Any) -> list[Buffer]:
    """The convolution's last inputs, in the model's dtype, and the recurrence's float32 matrix."""
    if str(dtype).removeprefix("torch.") not in _ACTIVATION_DTYPES:
        dtype = "bfloat16"  # Servers quantize KV, and leave the state as it is.
    conv, recurrent = _SHAPES[text.model_type](text)
    return [Buffer(layer, "conv", conv, dtype), Buffer(layer, "recurrent", recurrent, "float32")]


def time_step_limit(base: Any) -> tuple[float, float] | None:
    """A limit on Mamba-2's time step, which transformers skips in a forward pass of one token.

    Version 5.17 gives every Nemotron-H one, whatever its config says.
    """
    for module in base.modules():
        lowest, highest = getattr(module, "time_step_limit", (0, math.inf))
        if lowest > 0 or highest < math.inf:
            return lowest, highest
    return None
