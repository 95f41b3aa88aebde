"""A whole vLLM engine on the CPU, beside transformers. `make test-slow` builds its kernels."""

import copy
import os
import random

import pytest
import torch
import transformers
from scheduled import transfer_config
from transformers_support import with_long_memory
from vllm import LLM, SamplingParams, TokensPrompt

pytestmark = pytest.mark.slow

VOCABULARY, TOLERANCE = 512, 1e-4
SAMPLING = SamplingParams(
    max_tokens=40, temperature=0, logprobs=0, ignore_eos=True, detokenize=False
)


SHAPES = {
    "gemma3_text": {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "sliding_window": 64,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M-*M*M",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
}


def tiny(kind, **shape):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=1024,
        initializer_range=0.15,  # Large enough that wrong KV moves the log-probabilities.
        **shape,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module", params=SHAPES)
def model(request, tmp_path_factory):
    torch.manual_seed(0)
    model = with_long_memory(tiny(request.param, num_hidden_layers=6, **SHAPES[request.param]))
    model.folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(model.folder)
    return model


@pytest.fixture
def start(monkeypatch):
    """The scheduler and each worker get a process of their own."""
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert os.environ["HIRADIX_VLLM_KERNELS"], "run `make vllm-kernels` first"
    engines = []

    def start(folder, ranks=1, stages=1, **options):
        llm = LLM(
            str(folder),
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            block_size=32,
            max_model_len=640,
            max_num_batched_tokens=128,
            max_num_seqs=4,
            num_gpu_blocks_override=64,
            kv_cache_memory_bytes=64 << 20,
            tensor_parallel_size=ranks,
            pipeline_parallel_size=stages,
            worker_extension_cls="vllm_rig.Tools",
            kv_transfer_config=transfer_config(host_memory="32MiB", **options),
        )
        engines.append(llm)
        return llm

    yield start
    for llm in engines:
        llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts):
    return llm.generate(
        [TokensPrompt(prompt_token_ids=p) for p in prompts], SAMPLING, use_tqdm=False
    )


@torch.inference_mode()
def error(model, reply):
    """The reply's largest distance from transformers' log-probabilities."""
    (output,), prompt = reply.outputs, reply.prompt_token_ids
    logits = model(torch.tensor([[*prompt, *output.token_ids]]), use_cache=False).logits[0]
    expected = logits[len(prompt) - 1 : -1].log_softmax(-1)
    rows = zip(expected, output.token_ids, output.logprobs, strict=True)
    return max(abs(row[token].item() - theirs[token].logprob) for row, token, theirs in rows)


def text(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


@pytest.mark.parametrize("stages", [1, 2])
def test_conversations_that_outgrow_vllms_cache(model, start, stages, monkeypatch):
    if stages > 1:  # The first stage then has no FULL layer.
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "2,4")
    llm, prompts = (
        start(model.folder, 1, stages, verify="raise"),
        [text(i, 100 + 20 * i) for i in range(8)],
    )
    worst, cached, expected = 0, [], [0] * len(prompts)
    for turn in range(3):
        replies = generate(llm, prompts)
        worst = max(worst, *(error(model, reply) for reply in replies))
        cached += [reply.num_cached_tokens for reply in replies]
        assert cached[-len(prompts) :] == expected
        prompts = [[*reply.prompt_token_ids, *reply.outputs[0].token_ids] for reply in replies]
        expected = [(len(prompt) - 1) // 32 * 32 for prompt in prompts]
        prompts = [prompt + text(100 + turn, 30) for prompt in prompts]
        # The first hits compete with vLLM's own cache. The last can only come from the host.
        assert turn != 1 or llm.reset_prefix_cache()
    print(f"cached tokens: {cached}; largest error: {worst:.2g}")
    assert worst < TOLERANCE

    assert llm.reset_prefix_cache(reset_connector=True)
    assert generate(llm, prompts[:1])[0].num_cached_tokens == 0


@pytest.mark.parametrize(("verify", "ranks"), [("off", 1), ("log", 2)])
def test_damage_on_the_host_shows_unless_the_canary_is_on(model, start, verify, ranks):
    llm, prompts = start(model.folder, ranks, verify=verify), [text(0, 300)]
    generate(llm, prompts)
    assert llm.reset_prefix_cache()
    (sound,) = generate(llm, prompts)
    assert sound.num_cached_tokens == 288
    assert llm.reset_prefix_cache()
    llm.collective_rpc("damage_host_tier")
    (damaged,) = generate(llm, prompts)
    errors = error(model, sound), error(model, damaged)
    print(f"errors before and after the damage: {errors[0]:.2g}, {errors[1]:.2g}")
    assert errors[0] < TOLERANCE
    assert errors[1] > 10 * TOLERANCE if verify == "off" else errors[1] < TOLERANCE


@pytest.mark.parametrize("heads", [1, 2])
def test_ranks_share_a_host_tier_only_if_they_have_the_same_head(model, start, heads, tmp_path):
    config = copy.deepcopy(model.config)
    config.num_key_value_heads = heads
    ours = with_long_memory(transformers.AutoModelForCausalLM.from_config(config).eval())
    ours.save_pretrained(tmp_path)
    llm, prompts = start(tmp_path, 2, verify="raise"), [text(0, 300)]
    assert llm.collective_rpc("host_tier_bytes") == [(64 << 20) // heads] * 2
    generate(llm, prompts)
    assert llm.reset_prefix_cache()
    (reply,) = generate(llm, prompts)
    assert reply.num_cached_tokens == 288 and error(ours, reply) < TOLERANCE


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 1), (1, 2)])
def test_a_second_engine_hits_from_storage_unless_its_weights_differ(
    model, start, ranks, stages, tmp_path
):
    def hit(ours, llm):
        (reply,) = generate(llm, [text(0, 300)])
        assert error(ours, reply) < TOLERANCE
        return reply.num_cached_tokens

    def restart(ours):
        ours.save_pretrained(tmp_path / "model")
        storage = {"url": str(tmp_path), "prefetch_timeout_base": 60}
        return start(tmp_path / "model", ranks, stages, verify="raise", storage=storage)

    other = copy.deepcopy(model)
    next(other.base_model.layers[0].parameters()).data += 0.1
    assert [hit(ours, restart(ours)) for ours in (model, other)] == [0, 0]
    llm = restart(model)
    assert hit(model, llm) == 288
    other.save_pretrained(tmp_path / "model")
    llm.collective_rpc("reload_weights")
    assert hit(other, llm) == 288, "from storage, under the name of the new weights"
    third = copy.deepcopy(other)
    third.base_model.layers[0].get_parameter(name := first_norm(third)).data += 0.1
    llm.collective_rpc("add_to_weight", args=(f"layers.0.{name}", 0.1))
    assert llm.reset_prefix_cache()
    assert hit(third, llm) == 0
    assert llm.reset_prefix_cache()
    assert hit(third, llm) == 288


def first_norm(model):
    names = (name for name, _ in model.base_model.layers[0].named_parameters())
    return next(name for name in names if name in ("input_layernorm.weight", "norm.weight"))


def test_checkpoints_that_differ_only_in_a_buffer_do_not_share(start, tmp_path):
    torch.manual_seed(0)
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 64}
    widths = {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
    gemma = tiny("gemma4_text", num_hidden_layers=4, **layers, **widths)
    storage, hits = {"url": str(tmp_path), "prefetch_timeout_base": 60}, []
    for scalar in (1, 0.25, 1):
        gemma.model.layers[0].layer_scalar.fill_(scalar)
        gemma.save_pretrained(tmp_path / "model")
        (reply,) = generate(start(tmp_path / "model", storage=storage), [text(0, 300)])
        assert error(gemma, reply) < 100 * TOLERANCE
        hits.append(reply.num_cached_tokens)
    assert hits == [0, 0, 288]
