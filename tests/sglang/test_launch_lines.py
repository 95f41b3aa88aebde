"""The launch lines of today's large models, through SGLang's own parser and hiradix's checks.

Each model is transformers' default configuration of its kind, with no weights, on a pretended H200.
"""

import json
import os

import in_process  # noqa: F401  It registers the plug-in.
import pytest
import torch
import transformers
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args

from hiradix import UnsupportedError

OURS = "--enable-hierarchical-cache --radix-cache-backend hiradix"
EAGLE = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"
EAGLE += " --speculative-num-draft-tokens 4"
DSPARK = {
    "dspark_block_size": 5,
    "dspark_markov_rank": 64,
    "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [2],
}
V4 = {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
MIMO = {"hybrid_layer_pattern": [0, 1, 1, 1, 1, 1] * 8}
KDA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 32}
KIMI = {"linear_attn_config": KDA | {"short_conv_kernel_size": 4}}
MODELS = {
    "DeepSeek-V4": ("deepseek_v4", "DeepseekV4ForCausalLM", V4),
    "DeepSeek-V4 with DSpark": ("deepseek_v4", "DeepseekV4ForCausalLM", V4 | DSPARK),
    "DeepSeek-V3.2": ("deepseek_v32", "DeepseekV32ForCausalLM", {}),
    "DeepSeek-R1": ("deepseek_v3", "DeepseekV3ForCausalLM", {}),
    "GLM-5.1": ("glm_moe_dsa", "GlmMoeDsaForCausalLM", {}),
    "GLM-4.7": ("glm4_moe", "Glm4MoeForCausalLM", {}),
    "Kimi-K2.5": ("kimi_k25", "KimiK25ForConditionalGeneration", {}),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM", {}),
    "Gemma-4": ("gemma4", "Gemma4ForConditionalGeneration", {}),
    "MiMo-V2": ("mimo_v2_flash", "MiMoV2FlashForCausalLM", MIMO),
    "MiniMax-M2": ("minimax_m2", "MiniMaxM2ForCausalLM", {}),
    "Llama": ("llama", "LlamaForCausalLM", {}),
    "Step-3.5": ("step3p5", "Step3p5ForCausalLM", {}),
    "Qwen3.5": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", {}),
    "Qwen3-Next": ("qwen3_next", "Qwen3NextForCausalLM", {}),
    "Nemotron-3": ("nemotron_h", "NemotronHForCausalLM", {}),
    "Kimi-Linear": ("kimi_linear", "KimiLinearForCausalLM", KIMI),
    "an EAGLE3 draft": ("llama", "LlamaForCausalLMEagle3", {"num_hidden_layers": 1}),
    "a DFLASH draft": ("qwen3", "DFlashDraftModel", {"block_size": 8}),
}
DRAFTS = {"EAGLE3": "an EAGLE3 draft", "DFLASH": "a DFLASH draft"}
SERVED = [
    (
        "DeepSeek-V4 with DSpark",
        "--tp-size 8 --speculative-algorithm DSPARK --hicache-ratio 1.5 --kv-canary log",
    ),
    ("DeepSeek-V4", f"--tp 4 --attn-dp-size 4 {EAGLE}"),
    ("DeepSeek-V4", "--tp 8 --attn-dp-size 8"),
    ("DeepSeek-V3.2", "--tp 8"),
    ("DeepSeek-V3.2", "--tp 8 --ep 8 --attn-dp-size 8"),
    ("DeepSeek-R1", "--tp 8"),
    ("GLM-5.1", f"--tp 8 {EAGLE}"),
    ("GLM-4.7", "--tp 8"),
    ("Kimi-K2.5", "--tp 8"),
    ("Kimi-K2.5", "--tp 8 --speculative-algorithm EAGLE3"),
    ("gpt-oss", "--tp 8"),
    ("Gemma-4", ""),
    ("MiMo-V2", f"--tp-size 8 --attn-dp-size 2 {EAGLE} --enable-multi-layer-eagle"),
    ("MiMo-V2", "--tp 4 --ep 4 --speculative-algorithm DFLASH --swa-full-tokens-ratio 0.03"),
    ("MiniMax-M2", "--tp 4"),
    ("Llama", "--tp 1"),
    ("Step-3.5", "--tp 4 --ep 4"),
    ("Qwen3.5", "--tp 8 --speculative-algorithm NEXTN"),
    ("Qwen3.5", EAGLE),
    ("Qwen3-Next", "--tp 8"),
    ("Nemotron-3", "--tp 4"),
    ("Kimi-Linear", "--tp 4"),
]


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    def save(name):
        kind, architecture, more = MODELS[name]
        config = transformers.AutoConfig.for_model(kind).to_dict()
        config |= {"architectures": [architecture], "dtype": "bfloat16", **more}
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def resolved(name, flags):
        line = [*f"{flags} {OURS} --device cuda".split(), "--model-path", save(name)]
        for algorithm in DRAFTS.keys() & set(line):
            line += ["--speculative-draft-model-path", save(DRAFTS[algorithm])]
        arguments = prepare_server_args(line)
        arguments.resolve_once()
        return arguments

    monkeypatch.setattr("os.environ", dict(os.environ))  # SGLang writes to it.
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    with override_platform(is_cuda=True, is_sm90=True, device_sm=90, device_capability=(9, 0)):
        yield resolved


@pytest.mark.parametrize(("name", "flags"), SERVED)
def test_a_line_is_accepted(name, flags, resolve):
    arguments = resolve(name, flags)
    assert resolving_view(arguments).kv_canary == "none"
    assert arguments.kv_canary == ("log" if "--kv-canary" in flags else "none")


def test_a_variant_of_recurrent_state_is_refused_before_the_weights_load(resolve):
    with pytest.raises(UnsupportedError, match="strategy extra_buffer_lazy: use extra_buffer"):
        resolve("Qwen3-Next", "--mamba-radix-cache-strategy extra_buffer_lazy")


def test_every_cause_is_named_at_once(resolve):
    with pytest.raises(UnsupportedError) as caught:
        resolve("DeepSeek-R1", "--radix-eviction-policy lfu --enable-return-routed-experts")
    assert str(caught.value).count("\n- ") == 2


def test_a_warning_says_that_the_swa_pool_is_off(resolve, monkeypatch):
    warnings = []
    monkeypatch.setattr("hiradix.integrations.sglang._support.logger.warning", warnings.append)
    resolve("gpt-oss", "")
    assert not warnings
    resolve("Step-3.5", "")
    assert "turned off this model's SWA pool" in warnings[0]


def test_the_default_share_for_sglangs_pools_leaves_room_for_the_copies(resolve, monkeypatch):
    def fraction(name, flags):
        return resolving_view(
            resolve(name, f"--tp 4 --hicache-size 64 {flags}")
        ).mem_fraction_static

    for module in ("utils", "arg_groups.memory_hook"):
        monkeypatch.setattr(f"sglang.srt.{module}.get_device_memory_capacity", lambda _: 81920)
    ours = fraction("Nemotron-3", "")
    assert fraction("Kimi-Linear", "--mem-fraction-static 0.7") == 0.7
    monkeypatch.setattr("hiradix.integrations.sglang._options._leave_gpu_memory", lambda _: None)
    assert 408 < (fraction("Nemotron-3", "") - ours) * 81920 < 1024
