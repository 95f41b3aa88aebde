"""Reads a layout from a transformers config, and refuses models whose KV cannot be reused."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from hiradix._base.errors import InvalidArgumentError, UnsupportedError
from hiradix._base.layout import Buffer, Component, Layout, group_by_window
from hiradix.integrations._identity import rope_types

_FULL, _SLIDING = "full_attention", "sliding_attention"
_RECURRENT = "linear_attention"  # transformers uses this type of layer for Mamba too.
_TYPES_WITH_STATE = frozenset({_RECURRENT, "conv", "hybrid", "hybrid_sliding"})
_FEED_FORWARD = ("mlp", "moe")  # Nemotron-H counts these as layers. They keep nothing.
_CROSS_FIELDS = ("add_cross_attention", "cross_attention_layers", "cross_layer_interval")
_STATE_FIELDS = (
    "state_size",
    "ssm_state_size",
    "mamba_d_state",
    "linear_attn_config",
    "lru_width",
    "rescale_every",
    "qk_dim_factor",
)
_ACTIVATION_DTYPES = ("float64", "float32", "bfloat16", "float16")


def layout_from_config(config: Any, *, page_size: int = 16, dtype: Any = None) -> Layout:
    """Buffers "k" and "v" for each layer that owns KV, as transformers hands them to its cache.

    A recurrent layer has buffers "conv" and "recurrent" in the component "state". `dtype` is by
    default the config's, or else float32. Raises `UnsupportedError`.
    """
    if not isinstance(config, PreTrainedConfig):
        raise InvalidArgumentError(
            f"config must be a transformers config, got {type(config).__name__}"
        )
    text = config.get_text_config(decoder=True)
    name = config.model_type or type(config).__name__
    try:
        for problem in _problems(config, text):
            raise UnsupportedError(f"{name} cannot be served: it has {problem}")
        dtype = dtype or text.dtype or config.dtype or "float32"
        buffers = [
            (window, Buffer(layer, buffer, shape, dtype))
            for layer, window in _windows(text).items()
            for buffer, shape in zip("kv", _rows(text.per_layer_config[layer], window), strict=True)
        ]
        states = [
            buffer
            for layer, kind in enumerate(_layer_types(text))
            if kind == _RECURRENT
            for buffer in _state_buffers(text, layer, dtype)
        ]
    except AttributeError as error:
        raise UnsupportedError(
            f"{name} cannot be served: its config does not describe its attention ({error})"
        ) from None
    if not buffers:
        raise UnsupportedError(f"{name} cannot be served: it has no KV of its own")
    state = [Component("state", states, state=True)] if states else []
    return Layout([*group_by_window(buffers), *state], page_size)


def has_one_mask(config: Any) -> bool:
    """Whether the model's SWA layers want keys from position 0, and apply the window themselves."""
    return bool(config.model_type == "gpt_neo")


def _problems(config: Any, text: Any) -> Iterator[str]:
    if config.is_encoder_decoder:
        yield "an encoder-decoder architecture"
    if any(getattr(text, field, None) for field in _CROSS_FIELDS):
        yield "cross-attention"
    if _has_unserved_state(text):
        yield (
            "recurrent state, which is served only for transformers' own Qwen3.5, Qwen3-Next, "
            "Nemotron-H and Kimi-Linear"
        )
    if getattr(text, "compress_rates", None):
        yield "compressed attention"
    if getattr(text, "index_topk", None):
        yield "sparse attention with an indexer"
    if other := sorted(set(_layer_types(text)) - {_FULL, _SLIDING, _RECURRENT, *_FEED_FORWARD}):
        yield f"layers of type {', '.join(other)}"
    if not getattr(text, "is_causal", True) or getattr(
        text, "use_bidirectional_attention", None
    ) in (True, "all"):
        yield "bidirectional attention"
    for layer in text.per_layer_config if text.is_heterogeneous else [text]:
        for kind in rope_types(getattr(layer, "rope_parameters", None), in_rope=True):
            if "dynamic" in kind or kind == "longrope":
                yield f"{kind} RoPE, whose keys depend on the length of the whole sequence"


def _layer_types(text: Any) -> list[str]:
    if has_one_mask(text):
        return [_SLIDING if kind == "local" else _FULL for kind in text.attention_layers]
    if (types := getattr(text, "layer_types", None)) is not None:
        return list(types)

    def kind(layer: Any) -> str:
        if getattr(layer, "sliding_window", None) is not None:
            return _SLIDING
        return "chunked_attention" if getattr(layer, "attention_chunk_size", None) else _FULL

    return list(map(kind, text.per_layer_config))


def _windows(text: Any) -> dict[int, int | None]:
    """The window of each layer that owns KV. Layers that share another's KV come last."""
    types = _layer_types(text)
    owners = len(types) - (getattr(text, "num_kv_shared_layers", None) or 0)
    field = "window_size" if has_one_mask(text) else "sliding_window"
    if _SLIDING in types and not hasattr(type(text), field) and field not in text.attribute_map:
        # transformers' cache would then drop keys that the model's mask still attends to.
        raise UnsupportedError(
            f"{text.model_type} cannot be served: its config has a {field} that the architecture "
            "does not declare; set it to None"
        )
    return {
        layer: getattr(text.per_layer_config[layer], field) if kind == _SLIDING else None
        for layer, kind in enumerate(types[:owners])
        if kind in (_FULL, _SLIDING)
    }


def _rows(layer: Any, window: int | None) -> tuple[tuple[int, int], tuple[int, int]]:
    """(heads, size) of one token's K and V. For MLA they are the latent and its RoPE part."""
    if rank := getattr(layer, "kv_lora_rank", None):
        return (1, rank), (1, layer.qk_rope_head_dim)
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    if getattr(layer, "multi_query", False) and not getattr(layer, "new_decoder_architecture", 0):
        heads = 1
    if layer.model_type == "mimo_v2_flash" and window is not None:
        heads *= 2  # Only its modelling code says so.
    size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return (heads, size), (heads, getattr(layer, "v_head_dim", None) or size)


def _gated_delta_net(text: Any) -> tuple[tuple[int, ...], ...]:
    heads = text.linear_num_value_heads
    key, value = text.linear_key_head_dim, text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * key + heads * value
    return (channels, text.linear_conv_kernel_dim), (heads, key, value)


def _mamba2(text: Any) -> tuple[tuple[int, ...], ...]:
    heads, size, state = text.mamba_num_heads, text.mamba_head_dim, text.ssm_state_size
    return (heads * size + 2 * text.n_groups * state, text.conv_kernel), (heads, size, state)


def _kimi_delta_attention(text: Any) -> tuple[tuple[int, ...], ...]:
    heads, size = text.linear_num_heads, text.linear_head_dim
    return (3 * heads * size, text.linear_conv_kernel_dim), (heads, size, size)


# The shapes of the two states of each recurrent architecture that is served. Each is listed because
# its code was read and tested: given several new tokens, it continues from the state in its cache.
# Others may start from zeros, or keep a part of their state elsewhere.
_SHAPES = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _gated_delta_net),
    "nemotron_h": _mamba2,
    "kimi_linear": _kimi_delta_attention,
}


def _has_unserved_state(text: Any) -> bool:
    types = getattr(text, "layer_types", None)
    # A checkpoint's own code may use one of these names, but it lists its layers in another way.
    if text.model_type in _SHAPES and types is not None:
        return False
    listed = not _TYPES_WITH_STATE.isdisjoint(types or ())
    return any(hasattr(text, field) for field in _STATE_FIELDS) or listed


def _state_buffers(text: Any, layer: int, dtype: Any) -> list[Buffer]:
    """The convolution's last inputs, in the model's dtype, and the recurrence's float32 matrix."""
    if str(dtype).removeprefix("torch.") not in _ACTIVATION_DTYPES:
        dtype = "bfloat16"  # Servers quantize KV, and leave the state as it is.
    conv, recurrent = _SHAPES[text.model_type](text)
    return [Buffer(layer, "conv", conv, dtype), Buffer(layer, "recurrent", recurrent, "float32")]
