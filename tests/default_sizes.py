"""What both servers must do on a GPU, started as the manual says and with no size for their KV.

Each takes the whole GPU, so these tests must run one at a time and alone.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import transformers
from transformers_support import with_long_memory

VOCABULARY, PROMPT, LOAD = 32000, 5200, 4000
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 1024, "intermediate_size": 2048}
# Their KV is wide for their size, so that little traffic fills a GPU with it.
_SHAPES = {
    "gemma3_text": {
        "num_hidden_layers": 12,
        "sliding_window": 1024,
        "head_dim": 128,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 8,
        "head_dim": 256,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M-*M*M*",
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
    },
}


class Answer(NamedTuple):
    device: int
    host: int
    storage: int
    logprobs: list[float]


def save_model(kind, folder, seed):
    config = transformers.AutoConfig.for_model(
        kind, **_COMMON, **_SHAPES[kind], max_position_embeddings=8192
    )
    if kind == "qwen3_5_text":
        config.full_attention_interval = 4  # SGLang does not read `layer_types`.
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        with_long_memory(model).save_pretrained(folder)


def text(seed, length=PROMPT):
    return random.Random(seed).choices(range(10, VOCABULARY), k=length)


def fill(generate, tokens):
    """Many requests at once, which together have so many tokens and share none."""
    with ThreadPoolExecutor(256) as pool:
        list(pool.map(lambda n: generate(text(f"load {n}", LOAD)), range(tokens // LOAD + 1)))


def require_every_tier_is_right(kind, folder, start):
    """`start()` serves `folder / "model"` under one name, with storage in `folder`.

    Its server can `ask` for an `Answer`, and `evict` all that the GPU has under a full load.
    """
    prompt = text(0)
    save_model(kind, folder / "model", seed=0)
    with start() as server:
        # With pages of one token, a device hit would go on with the cold run's page for an equal
        # last token. That is rounded otherwise than the page that each hit computes for itself.
        cold, device = server.ask([*prompt[:-1], prompt[-1] ^ 1]), server.ask(prompt)
        assert cold[:3] == (0, 0, 0) and (hit := device.device) > PROMPT - 1024
        server.evict()
        assert server.ask(prompt) == (0, hit, 0, device.logprobs)
    with start() as server:
        assert server.ask(prompt) == (0, 0, hit, device.logprobs)
    save_model(kind, folder / "model", seed=1)
    with start() as server:
        other, again = server.ask(prompt), server.ask(prompt)
    assert other[:3] == (0, 0, 0)
    assert again.device == hit and again.logprobs != device.logprobs
