"""Checks that a model can be served, and that a cache fits it."""

from __future__ import annotations

import inspect
import math
from types import CodeType
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from hiradix._base.errors import InvalidArgumentError, UnsupportedError
from hiradix._base.layout import Layout
from hiradix._base.options import require_type
from hiradix._library.cache import PrefixCache
from hiradix.integrations.transformers._config import has_one_mask, layout_from_config

_WINDOW_MASKS = frozenset({"create_sliding_window_causal_mask", "create_masks_for_generate"})


def base_model(model: Any) -> Any:
    """The transformers model inside torch.compile's and PEFT's wrappers."""
    model = getattr(model, "_orig_mod", model)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(base, PreTrainedModel):
        raise InvalidArgumentError(
            f"model must be a transformers model, got {type(model).__name__}"
        )
    return base


def require_inference(base: Any, cache: PrefixCache) -> None:
    require_type(cache, PrefixCache, "cache")
    if base.training:
        raise UnsupportedError("the model is in training mode, where KV is random: call eval()")
    if torch.is_autocast_enabled(cache.device.type):
        raise UnsupportedError("autocast changes the KV's dtype: load the model in that dtype")


def require_fit(base: Any, cache: PrefixCache) -> None:
    """Check that the cache can hold this model's KV. It walks the model, so it is slow."""
    text = base.config.get_text_config(decoder=True)
    attention = str(text._attn_implementation)  # noqa: SLF001
    # FlashAttention takes no mask, and these models do not tell it of their window.
    ignores_window = text.model_type in ("phimoe", "qwen2_moe") and "flash" in attention
    if ignores_window and any(component.window for component in cache.layout.components):
        raise UnsupportedError(
            f"{attention} does not apply the sliding_window of {text.model_type}: use sdpa"
        )
    dtype = str(base.dtype).removeprefix("torch.")
    layout = served_layout(base, cache.layout.page_size)
    if base.device != cache.device:
        raise InvalidArgumentError(f"the model is on {base.device}, the cache on {cache.device}")
    if layout != cache.layout:
        raise InvalidArgumentError(
            f"the cache's layout is not that of this {dtype} model: make it with cache_for(model)"
        )


def served_layout(base: Any, page_size: int) -> Layout:
    """The model's layout. This also refuses a model for what its config does not show."""
    layout = layout_from_config(base.config, page_size=page_size, dtype=base.dtype)
    devices = sorted({str(parameter.device) for parameter in base.parameters()})
    problem = None
    if not base.can_generate():
        problem = "it has no language-model head that generates"
    elif not _takes_a_cache(base):
        problem = "its forward takes no KV cache"
    elif _has_its_own_loop(base):
        problem = "it has a generate of its own, for images or sound"
    elif not base._supports_default_dynamic_cache():  # noqa: SLF001
        problem = "it keeps state outside transformers' KV cache"
    elif any(getattr(module, "is_decoder", None) is False for module in _text_modules(base)):
        problem = "it has bidirectional attention"
    elif any(c.window for c in layout.components) and not _masks_its_window(base):
        problem = (
            "its config declares a sliding_window that its attention mask does not apply, so a "
            "token's KV depends on where the prompt ended"
        )
    elif limit := _time_step_limit(base):
        problem = (
            f"its Mamba layers have the time_step_limit {limit}, which transformers applies to a "
            "prompt but not to a single token, so a state depends on where the prompt ended. Set "
            "it to (0, inf) on each mixer, or in the config of a transformers later than 5.17"
        )
    elif len(devices) > 1 or devices == ["meta"]:
        problem = f"it is split over devices or offloaded ({', '.join(devices)})"
    elif (getattr(base, "tp_size", None) or 1) > 1:
        problem = "it is split over devices by tensor parallelism"
    if problem:
        raise UnsupportedError(f"{type(base).__name__} cannot be served: {problem}")
    return layout


def _takes_a_cache(base: Any) -> bool:
    """Whether the model's forward takes a cache, or hands `**kwargs` to a parent's that does."""
    forwards = (vars(kind).get("forward") for kind in type(base).__mro__)
    return any(
        inspect.signature(forward).parameters.keys() & {"cache", "past_key_values"}
        for forward in forwards
        if callable(forward)
    )


def _has_its_own_loop(base: Any) -> bool:
    """Whether the model has its own `generate`. That of Janus hands text to the usual one."""
    return base.config.model_type != "janus" and any(
        getattr(vars(kind).get("generate"), "__module__", "").startswith("transformers.models.")
        for kind in type(base).__mro__
    )


def _masks_its_window(base: Any) -> bool:
    """Whether the code of the text model builds a window's mask.

    Without one, a prefill attends to every key, and only transformers' cache drops old ones.
    """
    models = {type(module) for module in _text_modules(base) if isinstance(module, PreTrainedModel)}
    # By class, as one file can hold models with and without a window.
    methods = (
        inspect.unwrap(member)
        for model in models
        for kind in model.__mro__
        if kind not in (*PreTrainedModel.__mro__, GenerationMixin)
        for member in vars(kind).values()
        if inspect.isfunction(member)
    )
    return has_one_mask(base.config) or any(_builds_a_window(m.__code__) for m in methods)


def _builds_a_window(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not _WINDOW_MASKS.isdisjoint(code.co_names) or any(map(_builds_a_window, inner))


def _time_step_limit(base: Any) -> tuple[float, float] | None:
    """A limit on Mamba-2's time step, which transformers skips in a forward pass of one token.

    Version 5.17 gives every Nemotron-H one, whatever its config says.
    """
    for module in base.modules():
        lowest, highest = getattr(module, "time_step_limit", (0, math.inf))
        if lowest > 0 or highest < math.inf:
            return lowest, highest
    return None


def _text_modules(base: Any) -> Any:
    """The modules that run on text. A vision tower does not, so it may be bidirectional."""
    return base.get_decoder().modules() if base.config.sub_configs else base.modules()
