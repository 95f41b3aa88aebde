"""Tiny random models, and log-probabilities from transformers alone to compare with."""

import math
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from hiradix.integrations.transformers import cache_for, generate

WINDOW, PAGE, VOCABULARY, TOLERANCE = 8, 4, 128, 1e-4

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # Large enough that one wrong key shows.
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_HYBRID = {
    **_COMMON,
    "head_dim": 8,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CONFIGS = {
    "gemma2": {**_HYBRID, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": {**_HYBRID, "query_pre_attn_scalar": 4},
    "gpt_oss": {**_HYBRID, "num_local_experts": 2, "num_experts_per_tok": 2},
    "olmo3": _HYBRID,
    "llama": _COMMON,
    "mistral": {**_COMMON, "sliding_window": WINDOW},
    "gemma4_text": {
        **_HYBRID,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "mimo_v2_flash": {**_HYBRID, "head_dim": 12, "v_head_dim": 4, "mlp_layer_types": ["dense"] * 4},
    "deepseek_v3": {
        **_COMMON,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 4,
        "kv_lora_rank": 12,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "gpt_neo": {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_layers": 4,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 2]],
        "window_size": WINDOW,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": None,
    },
}
_DELTA = {
    **_COMMON,
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_MOE = {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16}
RECURRENT_CONFIGS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA_MOE,
    "qwen3_next": _DELTA_MOE,
    "nemotron_h": {
        **_COMMON,
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "ME*M*-",
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
        "n_routed_experts": 2,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "kimi_linear": {
        **CONFIGS["deepseek_v3"],
        "layer_types": _DELTA["layer_types"],
        "linear_num_heads": 4,
        "linear_head_dim": 6,
        "linear_conv_kernel_dim": 3,
    },
}


def tiny_config(kind, **changes):
    return AutoConfig.for_model(kind, **(CONFIGS | RECURRENT_CONFIGS).get(kind, _COMMON) | changes)


def tiny_model(kind="gemma3_text", device="cpu", dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    # Only eager attention applies Gemma-2's softcap.
    options = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    if kind == "gpt_oss" or kind in RECURRENT_CONFIGS:
        options["experts_implementation"] = "eager"
    model = AutoModelForCausalLM.from_config(tiny_config(kind, **changes), dtype=dtype, **options)
    model.generation_config = GenerationConfig()
    return with_long_memory(model).to(device).eval()


@torch.no_grad()
def with_long_memory(model):
    """As initialised, a state fades within a few tokens, and a wrong one would hardly show."""
    for module in model.modules():
        if hasattr(module, "A_log"):
            module.A_log.uniform_(-5, -3)
            module.dt_bias.uniform_(-1, 1)
        if hasattr(module, "time_step_limit"):  # As the config says, which 5.17 ignores.
            module.time_step_limit = (0.0, math.inf)
    return model


def tiny_tokenizer():
    """Its words are the token ids."""
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def tiny_cache(model, full=64, swa=64, host_memory="4MiB", page_size=PAGE, **options):
    kind = model.config.model_type
    windows = kind == "gpt_neo" or ("sliding_window" in vars(model.config) and kind != "nemotron_h")
    tokens = {"full": full, "swa": swa} if windows and swa != full else full
    return cache_for(
        model, page_size=page_size, device_tokens=tokens, host_memory=host_memory, **options
    )


def text(seed, length):
    return random.Random(seed).choices(range(1, VOCABULARY), k=length)


def ask(model, cache, prompt, new_tokens=3, **options):
    """The hit, all tokens, and the log-probabilities behind each new one."""
    hits = []
    output = generate(
        model,
        cache,
        torch.tensor([prompt], device=model.device),
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
        on_hit=hits.append,
        **options,
    )
    return hits[0], output.sequences[0].tolist(), torch.cat(output.logits).log_softmax(-1)


def plain_logprobs(model, prompt, new_tokens):
    """Those of the model's own `generate`."""
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return torch.cat(output.logits).log_softmax(-1)


@torch.no_grad()
def error_against_plain(model, tokens, logprobs):
    """Against one forward pass over all tokens, with no cache of any kind."""
    logits = model(input_ids=torch.tensor([tokens[:-1]], device=model.device), use_cache=False)
    plain = logits.logits[0, -len(logprobs) :].float().log_softmax(-1)
    return (plain - logprobs.to(plain.device)).abs().max().item()


def checked_ask(model, cache, prompt, new_tokens=3, **options):
    hit, tokens, logprobs = ask(model, cache, prompt, new_tokens, **options)
    assert error_against_plain(model, tokens, logprobs) <= TOLERANCE, (len(prompt), hit)
    return hit, tokens
