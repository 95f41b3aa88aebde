"""hiradix's `generate` in the place of the model's, where a pipeline finds it."""

import functools
import threading

import pytest
import torch
from transformers import pipeline
from transformers_support import (
    TOLERANCE,
    checked_ask,
    plain_logprobs,
    text,
    tiny_cache,
    tiny_model,
    tiny_tokenizer,
)

from hiradix.integrations.transformers import generate

PROMPT = text(0, 13)


def by_partial(model, cache):
    model.generate = functools.partial(generate, model, cache)


def by_a_function_that_must_not_run_twice(model, cache):
    lock = threading.Lock()

    @torch.no_grad()
    @functools.wraps(model.generate)
    def replacement(**options):
        assert lock.acquire(blocking=False)
        try:
            return generate(model, cache, do_sample=False, **options)
        finally:
            lock.release()

    model.generate = replacement


def by_an_object(model, cache):
    class Replacement:
        def __call__(self, **options):
            return generate(model, cache, do_sample=False, **options)

    model.generate = Replacement()


def by_a_subclass(model, cache):
    class Cached(type(model)):
        def generate(self, **options):
            return generate(self, cache, do_sample=False, **options)

    model.__class__ = Cached


def on_the_class(model, cache):
    members = {"generate": functools.partial(generate, model, cache)}
    model.__class__ = type("Cached", (type(model),), members)


def assert_cached_and_plain(model, cache, expected):
    for hits in (0, 12):
        assert (plain_logprobs(model, PROMPT, 3) - expected).abs().max() <= TOLERANCE
        assert cache.stats().hit_device == hits


@pytest.mark.parametrize(
    "replace",
    [by_partial, by_a_function_that_must_not_run_twice, by_an_object, by_a_subclass, on_the_class],
)
def test_ways_to_replace_it(replace):
    model = tiny_model()
    expected = plain_logprobs(model, PROMPT, 3)
    with tiny_cache(model) as cache:
        replace(model, cache)
        assert_cached_and_plain(model, cache, expected)


@pytest.mark.parametrize("served", ["wrapper", "base"])
@pytest.mark.parametrize("replaced", ["wrapper", "base"])
def test_under_peft(replaced, served):
    peft, base = pytest.importorskip("peft"), tiny_model()
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False
    )
    models = {"base": base, "wrapper": peft.get_peft_model(base, config).eval()}
    expected = plain_logprobs(models["wrapper"], PROMPT, 3)
    with tiny_cache(base) as cache:
        models[replaced].generate = functools.partial(generate, models[served], cache)
        assert_cached_and_plain(models["wrapper"], cache, expected)


def test_a_direct_call_uses_its_own_cache_and_not_the_replacements():
    model = tiny_model()
    with tiny_cache(model) as installed, tiny_cache(model) as given:
        model.generate = lambda **options: generate(model, installed, **options)
        assert [checked_ask(model, given, PROMPT)[0].hit for _ in "12"] == [0, 12]
        assert installed.match(PROMPT).hit == 0


def test_a_replacement_that_is_not_hiradix_stays_in_force():
    model = tiny_model()
    model.generate = functools.partial(model.generate, sequence_bias={(7,): 1e4})
    with tiny_cache(model) as cache:
        assert checked_ask(model, cache, PROMPT)[1][-3:] == [7, 7, 7]


def test_a_pipeline():
    model, seen = tiny_model(), []
    model.lm_head.register_forward_hook(lambda *call: seen.append(call[2][0, -1].log_softmax(-1)))
    pipe = pipeline("text-generation", model=model, tokenizer=tiny_tokenizer(), device="cpu")
    ask = functools.partial(pipe, " ".join(map(str, PROMPT)), max_new_tokens=3, do_sample=False)
    expected = ask()
    with tiny_cache(model) as cache:
        by_partial(model, cache)
        assert ask() == ask() == expected
        assert cache.stats().hit_device == 12
    plain, *ours = torch.stack(seen).view(3, 3, -1)
    assert (torch.stack(ours) - plain).abs().max() <= TOLERANCE
