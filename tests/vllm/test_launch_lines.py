"""The launch lines of today's large models, through vLLM's own parser and hiradix's checks.

Each model is transformers' default configuration of its kind, with no weights.
"""

import json

import pytest
import transformers
from scheduled import configure, recurrent
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hiradix import UnsupportedError
from hiradix.integrations.vllm._support import checked_options

OURS = {
    "kv_connector": "HiradixConnector",
    "kv_connector_module_path": "hiradix.integrations.vllm",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"host_memory": "64GiB"},
}
MODELS = {
    "DeepSeek-V4": ("deepseek_v4", "DeepseekV4ForCausalLM"),
    "DeepSeek-V3.2": ("deepseek_v32", "DeepseekV32ForCausalLM"),
    "GLM-5.2": ("glm_moe_dsa", "GlmMoeDsaForCausalLM"),
    "Kimi-K2.6": ("kimi_k25", "KimiK25ForConditionalGeneration"),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM"),
    "Gemma-4": ("gemma4", "Gemma4ForConditionalGeneration"),
    "MiMo-V2.5": ("mimo_v2_flash", "MiMoV2FlashForCausalLM"),
    "MiniMax-M2.7": ("minimax_m2", "MiniMaxM2ForCausalLM"),
    "Step-3.7": ("step3p5", "Step3p5ForCausalLM"),
    "Llama-3.3": ("llama", "LlamaForCausalLM"),
    "Llama-4": ("llama4", "Llama4ForConditionalGeneration"),
    "Qwen3.5": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    "Qwen3.6": ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "Qwen3-Next": ("qwen3_next", "Qwen3NextForCausalLM"),
    "Kimi-K3": ("kimi_linear", "KimiLinearForCausalLM"),
    "Nemotron-3": ("nemotron_h", "NemotronHForCausalLM"),
    "an EAGLE3 draft": ("llama", "LlamaForCausalLMEagle3"),
}
SERVED = [
    ("DeepSeek-V4", "--kv-cache-dtype fp8 --block-size 256 -tp 8 --enable-expert-parallel"),
    ("DeepSeek-V3.2", "-tp 8"),
    ("GLM-5.2", "--kv-cache-dtype fp8 -tp 8"),
    ("Kimi-K2.6", "-tp 8 EAGLE3"),
    ("gpt-oss", ""),
    ("Gemma-4", ""),
    ("MiMo-V2.5", "-tp 4"),
    ("MiniMax-M2.7", "-tp 4"),
    ("Step-3.7", "--enable-expert-parallel"),  # This vLLM has no --disable-cascade-attn.
    ("Llama-4", "--async-scheduling"),
    ("Qwen3.5", "-tp 8"),
    ("Qwen3.6", ""),
    ("Qwen3-Next", "-tp 4"),
    ("Kimi-K3", "-tp 8"),
    ("Nemotron-3", "-tp 8"),
]
NO_CACHE = "--async-scheduling --no-enable-prefix-caching"
NGRAM = '{"method":"ngram","num_speculative_tokens":3}'
REFUSED = [
    ("Qwen3-Next", f"-pp 2 --speculative-config {NGRAM}", "recurrent state with drafts in a pipe"),
    ("Llama-3.3", NO_CACHE, "drop --no-enable-prefix-caching"),
    ("Llama-4", NO_CACHE, "drop --no-enable-prefix-caching"),
]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    # The CPU platform would turn off prefix caching for MLA, and refuse drafts.
    platform = type(current_platform)
    monkeypatch.setattr(platform, "check_and_update_config", lambda *_: None)
    monkeypatch.setattr(platform, "uses_standalone_cpu_model_runner", lambda *_: False)
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())

    def saved(name):
        kind, architecture = MODELS[name]
        config = transformers.AutoConfig.for_model(kind, architectures=[architecture])
        if kind == "gemma4":
            config.vision_config = transformers.Gemma4VisionConfig()
        config.save_pretrained(folder := tmp_path / architecture)
        return str(folder)

    def launch(model, flags):
        line = ["--model", saved(model), "--kv-transfer-config", json.dumps(OURS)]
        line += ["--skip-tokenizer-init", "--distributed-executor-backend", "mp", *flags.split()]
        if line[-1] == "EAGLE3":
            draft = {"method": "eagle3", "model": saved("an EAGLE3 draft")}
            line[-1:] = "--speculative-config", json.dumps(draft | {"num_speculative_tokens": 3})
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        config = EngineArgs.from_cli_args(parser.parse_args(line)).create_engine_config()
        _, cache = configure([recurrent(), None] if config.model_config.is_hybrid else [None])
        checked_options(config, cache)
        return config

    return launch


@pytest.mark.parametrize(("model", "flags"), SERVED)
def test_a_line_passes(launch, model, flags):
    config = launch(model, flags)
    assert config.cache_config.enable_prefix_caching
    assert config.num_hash_lookahead_tokens == ("EAGLE3" in flags)


@pytest.mark.parametrize(("model", "flags", "cause"), REFUSED)
def test_a_line_is_refused(launch, model, flags, cause):
    with pytest.raises(UnsupportedError, match=f"(?s)HiradixConnector.*{cause}"):
        launch(model, flags)


def test_all_causes_are_named_at_once(launch):
    with pytest.raises(UnsupportedError, match=r"prefix caching.*\n- recurrent state"):
        launch("Qwen3-Next", f"{NO_CACHE} -pp 2 --speculative-config {NGRAM}")
