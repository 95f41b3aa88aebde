"""No state of a model's PEFT adapters hits the KV of another."""

import pytest
import torch
from transformers_support import ask, checked_ask, text, tiny_cache, tiny_model

from hiradix import UnsupportedError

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
    ],
)
def test_adapters_whose_kv_is_no_function_of_the_prefix(config, cause):
    model = peft.get_peft_model(tiny_model(), config).eval()
    with tiny_cache(model) as cache, pytest.raises(UnsupportedError, match=cause):
        ask(model, cache, PROMPT)
