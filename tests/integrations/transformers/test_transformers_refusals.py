"""Layouts from configs, and all that is refused by name."""

import pytest
import torch
from support import assert_idle, small_cache
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, GenerationConfig
from transformers_support import ask, checked_ask, text, tiny_cache, tiny_config, tiny_model

from hiradix import InvalidArgumentError, Stats, UnsupportedError
from hiradix.integrations.transformers import cache_for, generate, layout_from_config

IDS = torch.tensor([[5, 6, 7, 8, 9]])


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llama", {None: ([0, 1, 2, 3], {(2, 8)})}),
        ("mistral", {None: ([], set()), 8: ([0, 1, 2, 3], {(2, 8)})}),
        ("gpt_neo", {None: ([0, 2], {(4, 8)}), 8: ([1, 3], {(4, 8)})}),
        ("gemma4_text", {None: ([1], {(2, 16)}), 8: ([0], {(2, 8)})}),
        ("deepseek_v3", {None: ([0, 1, 2, 3], {(1, 12), (1, 4)})}),
    ],
)
def test_layouts(kind, expected):
    layout = layout_from_config(tiny_config(kind), page_size=2, dtype=torch.bfloat16)
    assert {
        c.window: (sorted({b.layer for b in c.buffers}), {b.shape for b in c.buffers})
        for c in layout.components
    } == expected
    assert (layout.page_size, {b.dtype for b in layout.buffers}) == (2, {"bfloat16"})


def test_the_dtype_defaults_to_the_configs():
    assert layout_from_config(tiny_config("llama", dtype="float16")).buffers[0].dtype == "float16"
    assert layout_from_config(tiny_config("llama")).buffers[0].dtype == "float32"
    with pytest.raises(InvalidArgumentError, match="got dict"):
        layout_from_config({"model_type": "llama"})


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("t5", {}, "encoder-decoder"),
        ("mamba", {}, "recurrent"),
        ("jamba", {}, "recurrent"),
        ("recurrent_gemma", {}, "recurrent"),
        ("olmo_hybrid", {}, "recurrent"),
        ("minimax", {}, "recurrent"),
        ("lfm2", {"full_attn_idxs": [2]}, "recurrent"),
        ("nemotron_h", {"hybrid_override_pattern": "M-M-"}, "no KV of its own"),
        ("llama4_text", {}, "chunked_attention"),
        ("mllama", {}, "cross-attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("llama", {"rope_parameters": {**LONGROPE, "factor": 2.0}}, "longrope RoPE"),
        ("llama", {"sliding_window": 8}, "does not declare"),
        ("gemma4_text", {"num_hidden_layers": 6, "num_kv_shared_layers": 6}, "no KV of its own"),
        ("resnet", {}, "resnet cannot be served"),
    ],
)
def test_configs(kind, changes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        layout_from_config(AutoConfig.for_model(kind, **changes))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"num_return_sequences": 2, "do_sample": True},
        {"inputs_embeds": torch.zeros(1, 5, 32)},
        {"pixel_values": torch.zeros(1, 3, 4, 4)},
        {"token_type_ids": torch.zeros_like(IDS)},
        {"position_ids": IDS},
        {"past_key_values": DynamicCache()},
        {"cache": DynamicCache()},
        {"assistant_model": object()},
        {"prompt_lookup_num_tokens": 3},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"custom_generate": print},
        {"adapter_names": ["a"]},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"keep": False},
        {"token_healing": True},
        {"output_attentions": True},
        {"output_hidden_states": True},
        {"attention_mask": torch.tensor([[0, 1, 1, 1, 1]])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_arguments(model, options):
    with tiny_cache(model) as cache:
        with pytest.raises(UnsupportedError, match=next(iter(options))):
            generate(model, cache, IDS, max_new_tokens=1, **options)
        assert cache.stats() == Stats()


@pytest.mark.parametrize(
    ("inputs", "options", "error", "cause"),
    [
        (IDS.repeat(2, 1), {}, UnsupportedError, "batch of 2"),
        (IDS, {"pad_token_id": 7}, UnsupportedError, "padding"),
        (IDS, {"generation_config": GenerationConfig(num_beams=2)}, UnsupportedError, "num_beams"),
        (IDS, {"generation_config": {}}, InvalidArgumentError, "GenerationConfig"),
        (None, {}, InvalidArgumentError, "input_ids must be a tensor"),
        ("Hello", {}, InvalidArgumentError, "got str"),
        (IDS[0], {}, InvalidArgumentError, r"got \(5,\)"),
        (IDS[:, :0], {}, InvalidArgumentError, "empty"),
        (IDS.float(), {}, InvalidArgumentError, "integers"),
        (-IDS, {}, InvalidArgumentError, "negative"),
        (IDS * 100, {}, InvalidArgumentError, "vocabulary"),
        (IDS, {"input_ids": IDS}, InvalidArgumentError, "twice"),
        (IDS, {"attention_mask": torch.ones(1, 2)}, InvalidArgumentError, "shape"),
        (IDS, {"prefill_chunk_size": 0}, InvalidArgumentError, "prefill_chunk_size"),
        (IDS, {"namespace": "salt"}, InvalidArgumentError, "Namespace"),
        (IDS, {"on_hit": []}, InvalidArgumentError, "callable"),
    ],
)
def test_bad_calls_change_nothing(model, inputs, options, error, cause):
    with tiny_cache(model) as cache:
        with pytest.raises(error, match=cause):
            generate(model, cache, inputs, **options)
        assert cache.stats() == Stats()


def test_a_checkpoint_that_prefers_beams():
    model = tiny_model()
    model.generation_config.num_beams = 2
    with tiny_cache(model) as cache:
        with pytest.raises(UnsupportedError, match="num_beams=2"):
            ask(model, cache, text(0, 9))
        checked_ask(model, cache, text(0, 9), num_beams=1)


def test_models():
    split = tiny_model()
    split.model.layers[1].to("meta")
    for bad, cause in [
        (split, "split over devices"),
        (tiny_model().model, "no language-model head"),
        (AutoModelForCausalLM.from_config(tiny_config("bert")), "bidirectional"),
    ]:
        with pytest.raises(UnsupportedError, match=cause):
            cache_for(bad, device_tokens=16)
    with pytest.raises(InvalidArgumentError, match="got Linear"):
        cache_for(torch.nn.Linear(1, 1), device_tokens=16)


def test_a_cache_serves_only_the_model_that_it_fits():
    model, other, prompt = tiny_model(), tiny_model("llama"), text(0, 9)
    with small_cache() as cache, pytest.raises(InvalidArgumentError, match="layout"):
        ask(model, cache, prompt)
    with pytest.raises(InvalidArgumentError, match="PrefixCache"):
        generate(model, None, IDS)
    with tiny_cache(model) as cache:
        ask(model, cache, prompt)
        with pytest.raises(InvalidArgumentError, match="layout"):
            ask(other, cache, prompt)
        with torch.autocast("cpu"), pytest.raises(UnsupportedError, match="autocast"):
            ask(model, cache, prompt)
        with pytest.raises(UnsupportedError, match="training mode"):
            ask(model.train(), cache, prompt)
        with pytest.raises(InvalidArgumentError, match="bfloat16"):
            ask(model.eval().bfloat16(), cache, prompt)


@pytest.mark.parametrize(
    ("index", "cause"), [(3, r"layer 3 twice"), (None, r"layers \[2\] do not use")]
)
def test_a_model_that_uses_its_cache_otherwise_caches_nothing(index, cause):
    model, prompt = tiny_model("llama"), text(0, 9)
    if index is None:
        model.model.layers[2].forward = lambda hidden, *_, **__: hidden
    else:
        model.model.layers[2].self_attn.layer_idx = index
    with tiny_cache(model) as cache:
        with pytest.raises(UnsupportedError, match=cause):
            ask(model, cache, prompt)
        assert cache.match(prompt).hit == 0
        assert_idle(cache)
