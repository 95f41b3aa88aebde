"""No state of a model's PEFT adapters hits the KV of another."""

import pytest
import torch
from transformers_support import ask, checked_ask, text, tiny_cache, tiny_model

from hiradix import Namespace, Storage, UnsupportedError
from hiradix.integrations import _weights

peft = pytest.importorskip("peft")

PROMPT = text(0, 13)


def lora(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False, **options
    )


def hits(model, cache):
    return [checked_ask(model.eval(), cache, PROMPT, prefill_chunk_size=8)[0].hit for _ in "12"]


def test_a_peft_model():
    model = tiny_model()
    with tiny_cache(model, 256, 256) as cache:
        assert hits(model, cache) == [0, 12]
        model = peft.get_peft_model(model, lora(), adapter_name="a")
        model.add_adapter("b", lora())
        assert hits(model, cache) == [0, 12]
        model.set_adapter("b")
        assert hits(model, cache) == [0, 12]
        with model.disable_adapter():
            assert hits(model, cache) == [12, 12]
        model.set_adapter("a")
        assert hits(model, cache) == [12, 12]
        model.merge_adapter()
        assert hits(model, cache) == [0, 12]


def test_other_weights_or_another_scale_under_the_same_name():
    model = peft.get_peft_model(tiny_model(), lora())
    layer = model.get_base_model().model.layers[0].self_attn.k_proj
    with tiny_cache(model, 256, 256) as cache:
        assert hits(model, cache) == [0, 12]
        layer.lora_B["default"].weight.data.copy_(torch.randn(16, 8))
        assert hits(model, cache) == [0, 12]
        layer.set_scale("default", 0.5)
        assert hits(model, cache) == [0, 12]


@pytest.mark.parametrize(
    ("given", "flushed"),
    [
        (Namespace(adapter="customer"), Namespace(adapter="customer")),
        (Namespace("tenant", "customer"), Namespace("tenant", "customer")),
        (Namespace("tenant"), Namespace("tenant")),
        (None, Namespace(adapter="tuned")),
    ],
)
def test_a_flush_reaches_an_adapters_kv_in_every_tier(given, flushed, tmp_path):
    model = peft.get_peft_model(tiny_model(), lora(), adapter_name="tuned").eval()
    objects, spared = tmp_path / "hiradix" / "objects", Namespace(adapter="another")
    with tiny_cache(model, storage=Storage(tmp_path, model="m")) as cache:
        ask(model, cache, PROMPT, namespace=spared)
        cache.synchronize()
        others = set(objects.iterdir())
        ask(model, cache, PROMPT, namespace=given)
        cache.backup()
        cache.synchronize()
        assert set(objects.iterdir()) > others
        cache.flush(namespace=flushed)
        assert set(objects.iterdir()) == others
        after = [checked_ask(model, cache, PROMPT, namespace=n)[0].hit for n in (given, spared)]
    assert after == [0, 12]


def test_a_merged_and_unloaded_adapter_has_changed_the_model():
    model = tiny_model()
    with tiny_cache(model) as cache:
        assert hits(model, cache) == [0, 12]
        assert hits(peft.get_peft_model(model, lora()).merge_and_unload(), cache) == [0, 12]


def test_training_an_adapter_keeps_the_models_own_kv():
    model = peft.get_peft_model(tiny_model(), lora(modules_to_save=["input_layernorm"]))
    with tiny_cache(model, 256, 256) as cache:
        for own in ([0, 12], [12, 12]):
            assert hits(model, cache) == [0, 12]
            with model.disable_adapter():
                assert hits(model, cache) == own
            model(input_ids=torch.tensor([PROMPT])).logits.sum().backward()
            torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def test_nothing_is_kept_of_a_call_during_which_the_adapter_was_switched():
    model = peft.get_peft_model(tiny_model(), lora()).eval()
    model.add_adapter("other", lora())

    def switch(input_ids, scores):
        model.set_adapter("other")
        return scores

    with tiny_cache(model.eval()) as cache:
        tokens = ask(model, cache, PROMPT, 8, logits_processor=[switch])[1]
        model.set_adapter("default")
        assert checked_ask(model, cache, tokens)[0].hit == 0


def flip(weight):
    weight.copy_(weight.flip(0))


def negate_two(weight):
    weight[0, 0], weight[0, 1] = -weight[0, 0], -weight[0, 1]


def last_bit(weight):
    weight.view(torch.int32)[-1, -1] ^= 1


@pytest.mark.parametrize("change", [flip, negate_two, last_bit])
def test_other_weights_with_the_same_sum(change):
    model = peft.get_peft_model(tiny_model(), lora())
    weight = model.get_base_model().model.layers[0].self_attn.k_proj.lora_B["default"].weight.data
    weight.copy_((weight * 64).round() / 64)
    weight[0, :2] = torch.tensor([1, -1])
    before = weight.clone()
    with tiny_cache(model, 256, 256) as cache:
        assert hits(model, cache) == [0, 12]
        change(weight)
        assert hits(model, cache) == [0, 12]
        weight.copy_(before)
        assert hits(model, cache) == [12, 12]


def test_blocks_of_a_large_weight_that_change_places(monkeypatch):
    monkeypatch.setattr(_weights, "_BLOCK", 128)  # Half of the weight.
    monkeypatch.setattr(_weights, "_keys", _weights._keys.__wrapped__)
    model = peft.get_peft_model(tiny_model(), lora())
    weight = model.get_base_model().model.layers[0].self_attn.k_proj.lora_B["default"].weight.data
    with tiny_cache(model, 256, 256) as cache:
        assert hits(model, cache) == [0, 12]
        weight.copy_(weight.roll(8, 0))
        assert hits(model, cache) == [0, 12]


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (
            peft.VeraConfig(target_modules=["k_proj"], r=4, init_weights=False),
            lambda layer: flip(layer.vera_A["default"]),
        ),
        (
            peft.FourierFTConfig(target_modules=["k_proj"], n_frequency=16),
            lambda layer: layer.fourierft_scaling.update(default=50.0),
        ),
        (lora(bias="all"), lambda layer: layer.base_layer.bias.data.add_(1)),
    ],
    ids=["a buffer", "a setting", "the model's bias"],
)
def test_what_an_adapter_keeps_beside_its_weights(config, change):
    model = peft.get_peft_model(tiny_model(attention_bias=True), config)
    with tiny_cache(model, 256, 256) as cache:
        assert hits(model, cache) == [0, 12]
        change(model.get_base_model().model.layers[0].self_attn.k_proj)
        assert hits(model, cache) == [0, 12]


def test_an_adapter_on_a_part_of_the_model():
    model = tiny_model()
    with tiny_cache(model, 256, 256) as cache:
        assert hits(model, cache) == [0, 12]
        peft.inject_adapter_in_model(lora(), model.model)
        assert hits(model, cache) == [0, 12]


def test_hashing_an_adapter_leaves_the_random_state(device):
    model = peft.get_peft_model(tiny_model(device=device), lora()).eval()
    _weights._keys.cache_clear()
    with tiny_cache(model) as cache:
        state = torch.get_rng_state()
        checked_ask(model, cache, PROMPT)
        assert torch.equal(state, torch.get_rng_state())


def test_adapters_that_transformers_loads_itself():
    model = tiny_model()
    with tiny_cache(model, 256, 256) as cache:
        for name in "ab":
            model.add_adapter(lora(), name)
            model.set_adapter(name)
            assert hits(model, cache) == [0, 12]
        model.disable_adapters()
        assert hits(model, cache) == [0, 12]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "learns a prompt"),
        (lora(alora_invocation_tokens=[1, 2]), "aLoRA"),
        (peft.LilyConfig(target_modules=["k_proj"]), "mixes its experts"),
        (peft.PveraConfig(target_modules=["k_proj"], r=4, sample_at_inference=True), "samples"),
        (peft.ShadowConfig(task_type="CAUSAL_LM"), "shadow model"),
    ],
)
def test_adapters_whose_kv_is_no_function_of_the_prefix(config, cause):
    model = peft.get_peft_model(tiny_model(), config).eval()
    with tiny_cache(model) as cache, pytest.raises(UnsupportedError, match=cause):
        ask(model, cache, PROMPT)
