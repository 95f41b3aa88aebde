"""The demo's model and its prompt."""

from __future__ import annotations

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from hiradix._base.errors import HiradixError, InvalidArgumentError
from hiradix._transfer.device.pools import resolve_device
from hiradix.integrations.transformers import layout_from_config

PAGE_SIZE = 16
QUESTION = "\nWhose log? It is kept by"

_TOKENS, _QUESTION_TOKENS = 1536, 8
_LARGE, _LARGE_TOKENS = "random:gemma3-4b", 32768
_SHAPES: dict[str, dict[str, int]] = {
    "random:tiny": {
        "num_hidden_layers": 6,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 64,
        "vocab_size": 512,
    },
    _LARGE: {
        "num_hidden_layers": 34,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 1024,
        "vocab_size": 32000,
    },
}


@dataclass(frozen=True)
class Subject:
    """A model, and a prompt of a document and a question. Random weights have no tokenizer."""

    name: str
    model: Any
    tokenizer: Any
    prompt: list[int]
    new_tokens: int

    def inputs(self, tokens: list[int]) -> dict[str, Any]:
        input_ids = torch.tensor([tokens], device=self.model.device)
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    def decode(self, tokens: tuple[int, ...]) -> str | None:
        if self.tokenizer is None:
            return None
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


def load(
    name: str, tokens: int | None, new_tokens: int, dtype: str | None, device: str | None
) -> Subject:
    where = resolve_device(device)
    dtype = dtype or ("bfloat16" if name == _LARGE else "float32")
    config = read_config(name)
    layout_from_config(config)  # Refuse before any weights are fetched.
    text = config.get_text_config(decoder=True)
    tokenizer = None if name in _SHAPES else _fetch(AutoTokenizer, name)
    if tokenizer is None:
        question = random_tokens(text.vocab_size, _QUESTION_TOKENS, "question")
    else:
        question = tokenizer(QUESTION, add_special_tokens=False).input_ids
        if not question:
            raise InvalidArgumentError(f"cannot load the model {name!r}: it has no tokenizer")

    positions = getattr(text, "max_position_embeddings", None) or 2**31
    room = positions // PAGE_SIZE * PAGE_SIZE - len(question) - new_tokens
    if tokens is None:
        usual = _LARGE_TOKENS if name == _LARGE and where.type == "cuda" else _TOKENS
        tokens = max(PAGE_SIZE, min(usual, room))
    if tokens > room:
        raise InvalidArgumentError(
            f"{name} has {positions} positions, too few for a document of {tokens} tokens, "
            f"a question of {len(question)} and an answer of {new_tokens}"
        )

    if tokenizer is None:
        document = random_tokens(text.vocab_size, tokens, "document")
        torch.manual_seed(0)
        with where:  # Initialising billions of weights on a CPU takes minutes.
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    else:
        document = tokenizer(_harbour_log(tokens), truncation=True, max_length=tokens).input_ids
        model = _fetch(AutoModelForCausalLM, name, dtype=getattr(torch, dtype))
    # Answers are greedy and of a fixed length, whatever the checkpoint prefers.
    model.generation_config = GenerationConfig()
    return Subject(name, model.to(where).eval(), tokenizer, document + question, new_tokens)


def read_config(name: str) -> Any:
    if name in _SHAPES:
        shape = _SHAPES[name]
        kinds = [
            "full_attention" if layer % 6 == 5 else "sliding_attention"
            for layer in range(shape["num_hidden_layers"])
        ]
        return AutoConfig.for_model(
            "gemma3_text", **shape, layer_types=kinds, max_position_embeddings=131072
        )
    if name.startswith("random:"):
        raise InvalidArgumentError(f"{name!r} is not one of {', '.join(_SHAPES)}")
    path = Path(name)
    if (name.startswith(("/", ".")) or path.exists()) and not (path / "config.json").is_file():
        raise InvalidArgumentError(f"{name!r} is not a folder with a config.json")
    return _fetch(AutoConfig, name)


def random_tokens(vocabulary: int, count: int, seed: str) -> list[int]:
    return random.Random(seed).choices(range(vocabulary), k=count)


def _fetch(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, the tokenizers and safetensors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise HiradixError(
            f"cannot load the model {name!r}: {cause} (--model random:tiny needs no download)"
        ) from error


def _harbour_log(tokens: int) -> str:
    """Returns a text of at least `tokens` tokens. Only its first line answers the question."""
    pick = random.Random(0)
    ships = ("Heron", "Marigold", "North Star", "Patience", "Silver Eel", "Two Sisters")
    goods = ("salt", "timber", "wool", "lamp oil", "barley", "slate", "rope", "apples")
    skies = ("calm", "foggy", "wet", "bright", "stormy", "cold")
    lines = ["This harbour log is kept by Martha Quill, the harbour master of Greywater."]
    lines += [
        f"Day {day} was {pick.choice(skies)}. The {pick.choice(ships)} landed "
        f"{pick.randrange(2, 90)} loads of {pick.choice(goods)} and left with {pick.choice(goods)}."
        for day in range(1, tokens // 10 + 2)
    ]
    return "\n".join(lines)
