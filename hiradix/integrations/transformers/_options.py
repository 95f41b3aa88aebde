"""Checks the arguments of `model.generate`, and separates the prompt from the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

from hiradix._base.errors import InvalidArgumentError, UnsupportedError
from hiradix._base.keys import Tokens, as_tokens
from hiradix._base.options import require_type
from hiradix._base.units import whole_number

# These arguments only choose tokens. Any other that is no generation setting would reach the
# model's forward, and could change the KV of the same tokens.
_HARMLESS = frozenset(
    {
        "generation_config",
        "logits_processor",
        "negative_prompt_attention_mask",
        "negative_prompt_ids",
        "prefix_allowed_tokens_fn",
        "stopping_criteria",
        "streamer",
        "tokenizer",
    }
)
_SETTINGS = frozenset(vars(GenerationConfig()))
_OWN_CACHE = "hiradix supplies the model's cache"
_SPECULATION = "assisted decoding rolls the cache back"
_REASONS = {
    **dict.fromkeys(("cache", "past_key_values", "cache_params"), _OWN_CACHE),
    **dict.fromkeys(("assistant_model", "assistant_tokenizer"), _SPECULATION),
    **dict.fromkeys(("position_ids", "cache_position"), "cached KV starts at position 0"),
    **dict.fromkeys(("custom_generate", "synced_gpus"), "it changes the decoding loop"),
}
_REFUSED_IF_SET = {
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"), _SPECULATION),
    **dict.fromkeys(("constraints", "force_words_ids"), "it needs beam search"),
    **dict.fromkeys(("penalty_alpha", "dola_layers"), "it changes the decoding loop"),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), "cached tokens have none"),
    "token_healing": "it rewrites the prompt",
}


def read_call(
    base: Any, inputs: Any, arguments: dict[str, Any]
) -> tuple[torch.Tensor, Tokens, int | None, dict[str, Any]]:
    """Return a call's `input_ids`, their tokens on the host, its chunk and its other arguments."""
    options = dict(arguments)
    if (given := options.get("generation_config")) is not None:
        require_type(given, GenerationConfig, "generation_config")

    def chosen(name: str) -> Any:
        return options[name] if name in options else getattr(given, name, None)

    def setting(name: str) -> Any:
        value = chosen(name)
        inherited = value is None and name not in options
        return getattr(base.generation_config, name, None) if inherited else value

    input_ids, mask = options.pop("input_ids", None), options.pop("attention_mask", None)
    if inputs is not None and input_ids is not None:
        raise InvalidArgumentError("the prompt was given twice, as inputs and as input_ids")
    input_ids = input_ids if inputs is None else inputs
    _drop_text_markers(base, options)
    _refuse_arguments(options)
    _refuse_settings(setting)
    if chosen("use_cache") is False or chosen("cache_implementation") not in (None, "dynamic"):
        name = "use_cache=False" if chosen("use_cache") is False else "cache_implementation"
        raise UnsupportedError(f"{name} is not supported: {_OWN_CACHE}")
    prompt = _read_prompt(base, input_ids)
    _refuse_padding(input_ids, prompt, mask, setting)

    chunk = setting("prefill_chunk_size")
    if chunk is not None:
        chunk = whole_number(chunk, "prefill_chunk_size", 1)
    # A checkpoint's own defaults for these describe the cache that hiradix replaces.
    for name in ("prefill_chunk_size", "cache_implementation"):
        if setting(name) is not None:
            options[name] = None
    if setting("use_cache") is False:
        options["use_cache"] = True
    return input_ids, prompt, chunk, options


def _drop_text_markers(base: Any, options: dict[str, Any]) -> None:
    """Drop token types that are all zeros, by which a multimodal processor marks text. Other models
    embed their token types, so theirs stay."""
    for name in ("token_type_ids", "mm_token_type_ids"):
        types = options.get(name)
        if types is not None and base.config.model_type == "paligemma":
            raise UnsupportedError(f"{name} is not supported: they make the prompt bidirectional")
        if base.config.sub_configs and isinstance(types, torch.Tensor) and not types.any():
            del options[name]


def _refuse_arguments(options: dict[str, Any]) -> None:
    for name in sorted(options.keys() - _HARMLESS - _SETTINGS):
        value = options.pop(name)
        if value is not None and not (value is False and name in _REASONS):
            reason = _REASONS.get(
                name, "it is no generation setting, and a prefix is matched by its token ids alone"
            )
            raise UnsupportedError(f"{name} is not supported: {reason}")


def _refuse_settings(setting: Callable[[str], Any]) -> None:
    for name in ("num_beams", "num_return_sequences"):
        if setting(name) not in (None, 1):
            raise UnsupportedError(
                f"{name}={setting(name)!r} is not supported: a call serves one sequence"
            )
    for name, reason in _REFUSED_IF_SET.items():
        if setting(name):
            raise UnsupportedError(f"{name} is not supported: {reason}")


def _read_prompt(base: Any, input_ids: Any) -> Tokens:
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2:
        got = tuple(input_ids.shape) if torch.is_tensor(input_ids) else type(input_ids).__name__
        raise InvalidArgumentError(f"input_ids must be a tensor of shape (1, tokens), got {got}")
    if len(input_ids) != 1:
        raise UnsupportedError(
            f"a batch of {len(input_ids)} prompts is not supported: make one call for each"
        )
    prompt = as_tokens(input_ids[0])
    if not len(prompt):
        raise InvalidArgumentError("the prompt is empty")
    # On a GPU, an id beyond the embedding would end the process's CUDA context.
    size = getattr(base.get_input_embeddings(), "num_embeddings", None)
    if size is not None and prompt.max() >= size:
        raise InvalidArgumentError(f"token id {prompt.max()} is beyond the vocabulary of {size}")
    return prompt


def _refuse_padding(
    input_ids: torch.Tensor, prompt: Tokens, mask: Any, setting: Callable[[str], Any]
) -> None:
    if mask is None:
        pad, ends = setting("pad_token_id"), setting("eos_token_id")
        ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
        if pad is not None and int(pad) not in ends and int(pad) in prompt:
            raise UnsupportedError(
                f"padding is not supported, and transformers would mask the prompt's token {pad} "
                "as padding: remove it, or pass an attention_mask of ones"
            )
    elif not isinstance(mask, torch.Tensor) or mask.shape != input_ids.shape:
        raise InvalidArgumentError(
            f"attention_mask must be a tensor of the prompt's shape {tuple(input_ids.shape)}"
        )
    elif not (mask == 1).all():
        raise UnsupportedError("an attention_mask with zeros (padding) is not supported")
