"""Live servers for the options that need a GPU, with CUDA graphs, overlap and the canary."""

import contextlib
import random

import pytest
import torch
import transformers
from sglang_server import HIRADIX, Chat, Server, random_tokens, save_gemma

pytestmark = pytest.mark.gpu

VOCABULARY, PROMPT = 32000, 3073
OPTIONS = {
    "fp8": "--page-size 16 --kv-cache-dtype fp8_e4m3",
    "ngram": "--page-size 1 --speculative-algorithm NGRAM --speculative-num-draft-tokens 8",
    "mla": "--page-size 64 --disable-prefill-cuda-graph",
}
COMMON = (
    "--attention-backend triton --context-length 8000 --max-running-requests 8 "
    "--max-total-tokens 16384 --swa-full-tokens-ratio 0.75 --chunked-prefill-size 2048 "
    "--mem-fraction-static 0.97 --cuda-graph-bs-decode 1 4 8 --cuda-graph-bs-prefill 64 2048 "
    f"--enable-metrics --enable-hierarchical-cache --hicache-ratio 3 {HIRADIX}"
)


def save_deepseek(folder):
    """DeepSeek-V3's latent attention, in a few dense layers."""
    config = transformers.DeepseekV3Config(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=1024,
        num_hidden_layers=3,
        first_k_dense_replace=3,
        moe_layer_freq=1,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        max_position_embeddings=8192,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """They start together, as each takes minutes."""
    folder = tmp_path_factory.mktemp("gpu")
    save_gemma(folder / "gemma", layers=6, vocabulary=VOCABULARY)
    save_deepseek(folder / "deepseek")
    models = {name: folder / ("deepseek" if name == "mla" else "gemma") for name in OPTIONS}
    env = {"HIRADIX_VERIFY": "raise"}
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                Server(models[name], f"{COMMON} {flags}", folder / f"{name}.log", env, 900)
            )
            for name, flags in OPTIONS.items()
        }


@pytest.mark.parametrize("option", OPTIONS)
def test_a_host_hit_equals_a_device_hit(servers, option):
    server, rng = servers[option].wait_until_ready(), random.Random(0)
    prompt, *others = (random_tokens(rng, PROMPT, VOCABULARY) for _ in range(8))
    server.generate(prompt)
    device = server.generate(prompt)
    # They end alike, so only the KV before the last token can tell them apart.
    evicting = [server.generate(other[:-1] + prompt[-1:]) for other in others]
    assert device.logprobs not in [reply.logprobs for reply in evicting]
    host = server.generate(prompt)
    assert (device.device, host.host) == (PROMPT - 1, PROMPT - 1)
    assert host.logprobs == device.logprobs

    chat = Chat(VOCABULARY, 64, (1000, 2500), (20, 100), (8, 40), turns=3, abort_within=0.3)
    replies = chat.run(server, 16, 8, logprobs=False)
    assert any(reply.host for reply in replies)
    server.flush()
    metric = server.metrics()
    assert metric("hiradix_failed_copies_total") == 0
    assert metric("hiradix_canary_violations_total") == 0
    assert metric("hiradix_device_tokens") == metric("hiradix_device_tokens", state="free")
