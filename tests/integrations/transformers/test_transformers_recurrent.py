"""Models with recurrent state give plain `generate`'s log-probabilities, from every tier."""

import functools
import math
import threading

import pytest
import torch
from architectures import small_model
from support import assert_idle, overwrite_pools
from transformers import Cache, DynamicCache
from transformers_support import (
    PAGE,
    RECURRENT_CONFIGS,
    TOLERANCE,
    ask,
    plain_logprobs,
    text,
    tiny_cache,
    tiny_model,
)

from hiradix import CorruptionError, Match, UnsupportedError
from hiradix._transfer.executor import Executor
from hiradix.integrations.transformers import cache_for

FAMILIES = ("qwen3_5_text", "nemotron_h", "kimi_linear")
shared_model = functools.cache(tiny_model)


def measured_ask(model, cache, prompt, new_tokens=3, **options):
    """The hit, all tokens, and the largest error against `model.generate`."""
    hit, tokens, logprobs = ask(model, cache, prompt, new_tokens, **options)
    return hit, tokens, (logprobs - plain_logprobs(model, prompt, new_tokens)).abs().max().item()


def exact_ask(model, cache, prompt, new_tokens=3, **options):
    hit, tokens, error = measured_ask(model, cache, prompt, new_tokens, **options)
    assert error <= TOLERANCE, (len(prompt), hit)
    return hit, tokens


def hits_state(cache, prompt):
    """By layer and buffer name, the state from which `prompt` would resume. They are views."""
    found = {}
    with cache.acquire(prompt) as lease:
        assert lease.hit
        step = cache.prepare([(lease, prompt[lease.hit :])])
        for layer in {buffer.layer for buffer in cache.layout.components[-1].buffers}:
            pools, sources, _ = step.states(layer)
            for name, pool in zip(("conv", "recurrent"), pools, strict=True):
                found[layer, name] = pool[int(sources[0])]
        step.cancel()
    return found


def record_chunks(model):
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
    return sizes


@pytest.mark.parametrize("kind", RECURRENT_CONFIGS)
def test_cold_device_and_host_match_plain_generate(kind):
    model, prompt = shared_model(kind), text(0, 27)
    with tiny_cache(model, verify="raise") as cache:
        assert exact_ask(model, cache, prompt, 8)[0] == Match(0, 0)
        for _ in range(2):  # The first hit leaves the cached state as it was.
            assert exact_ask(model, cache, prompt, 8)[0] == Match(24, 24)
        overwrite_pools(cache)
        assert exact_ask(model, cache, prompt, 8)[0] == Match(24, 0)
        assert_idle(cache)


@pytest.mark.parametrize("kind", RECURRENT_CONFIGS)
def test_each_turn_resumes_from_a_state_inside_the_last_answer(kind):
    model, chat = shared_model(kind), []
    with tiny_cache(model, 128) as cache:
        for turn in range(4):
            hit = max(len(chat) - 1, 0) // PAGE * PAGE  # The last token was never fed back.
            match, chat = exact_ask(model, cache, chat + text(turn, 6), 11)
            assert match == Match(hit, 0 if turn == 2 else hit)
            if turn == 1:
                overwrite_pools(cache)
        assert_idle(cache)


@pytest.mark.parametrize("kind", RECURRENT_CONFIGS)
def test_the_second_request_at_a_branch_point_leaves_a_state_for_the_next(kind):
    model, shared = shared_model(kind), text(0, 18)
    with tiny_cache(model, 256, device_states=16) as cache:
        hits = [exact_ask(model, cache, shared + text(seed, 13))[0] for seed in (1, 2, 3)]
        assert hits == [Match(0, 0), Match(0, 0), Match(16, 16)]
        assert cache.stats().miss_state == 16
        overwrite_pools(cache)
        assert exact_ask(model, cache, shared + text(4, 13))[0] == Match(16, 0)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("name", ["conv", "recurrent"])
@pytest.mark.parametrize("fault", ["zeros", "a page later"])
def test_control_one_wrong_state_fails_the_comparison(kind, name, fault):
    model, prompt = shared_model(kind), text(0, 31)
    with tiny_cache(model) as cache, tiny_cache(model) as other:
        ask(model, cache, prompt[:27], 1)
        ask(model, other, prompt, 1)
        ours, later = hits_state(cache, prompt[:27]), hits_state(other, prompt)
        for key in (key for key in ours if key[1] == name):
            right = ours[key].clone()
            ours[key][:] = 0 if fault == "zeros" else later[key]
            hit, _, error = measured_ask(model, cache, prompt[:27], 1)
            assert hit.hit == 24 and error > 100 * TOLERANCE, key
            ours[key][:] = right
        exact_ask(model, cache, prompt[:27], 1)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("page_size", [1, 3])
def test_prefixes_and_rests_shorter_than_the_convolution(kind, page_size):
    model = shared_model(kind)
    with tiny_cache(model, page_size=page_size) as cache:
        for length, rest in ((1, 1), (2, 2), (3, 1), (3, 2), (7, 5)):
            cache.flush()
            prefix, hit = text(length, length), length // page_size * page_size
            exact_ask(model, cache, prefix, 1)
            overwrite_pools(cache)
            assert exact_ask(model, cache, prefix + text(9, rest), 2)[0] == Match(hit, 0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_chunks_longer_than_those_of_the_models_own_scan(kind):
    model, prompt = shared_model(kind), text(0, 170)
    with tiny_cache(model, 256, page_size=16) as cache:
        exact_ask(model, cache, prompt[:85], 1)
        assert exact_ask(model, cache, prompt)[0].hit == 80


@pytest.mark.parametrize(
    ("length", "chunk", "expected"),
    [
        (27, None, [24, 3]),
        (24, None, [20, 4]),
        (27, 10, [8, 8, 8, 3]),
        (10, 3, [3, 1, 3, 1, 2]),
        (3, 10, [3]),
    ],
)
def test_chunks_end_where_a_state_can_be_cached(length, chunk, expected):
    model = tiny_model("qwen3_5_text")
    sizes = record_chunks(model)
    with tiny_cache(model) as cache:
        exact_ask(model, cache, text(0, length), 1, prefill_chunk_size=chunk)
    assert sizes == [*expected, length]  # The last is plain `generate`'s.


def test_a_fork_inside_a_prompt_resumes_from_the_end_of_a_chunk():
    model, prompt = shared_model("nemotron_h"), text(0, 40)
    with tiny_cache(model, 128, device_states=16) as cache:
        ask(model, cache, prompt, prefill_chunk_size=10)
        assert exact_ask(model, cache, prompt[:22] + text(1, 5))[0].hit == 16


@pytest.mark.parametrize("kind", FAMILIES)
def test_bfloat16_equals_transformers_own_cache_bit_for_bit(device, kind):
    model, prompt = tiny_model(kind, device, torch.bfloat16), text(0, 27)
    ids, theirs = torch.tensor([prompt], device=device), DynamicCache(config=model.config)
    with torch.no_grad():
        model(input_ids=ids[:, :24], past_key_values=theirs, use_cache=True)
    with tiny_cache(model, verify="raise") as cache:
        cold = ask(model, cache, prompt, 6)
        on_device = ask(model, cache, prompt, 6)
        overwrite_pools(cache)
        from_host = ask(model, cache, prompt, 6)
        states = hits_state(cache, prompt)
        for (layer, name), state in states.items():
            kept = getattr(theirs.layers[layer], f"{name}_states")[0][0]
            assert state.dtype == kept.dtype and torch.equal(state, kept)
    assert {state.dtype for state in states.values()} == {torch.bfloat16, torch.float32}
    assert (on_device[0], from_host[0]) == (Match(24, 24), Match(24, 0))
    assert torch.equal(on_device[2], from_host[2])
    # After the prompt's page, a hit reads the pages that the cold run's answer has left.
    assert torch.equal(cold[2], on_device[2])


def test_text_through_a_multimodal_qwen3_5():
    model, prompt = small_model("qwen3_5"), [token % 90 + 5 for token in text(0, 27)]
    with tiny_cache(model) as cache:
        assert [exact_ask(model, cache, prompt)[0].hit for _ in range(2)] == [0, 24]


def test_each_layer_waits_only_for_its_own_state_or_pages(monkeypatch):
    model, prompt, events = tiny_model("qwen3_5_text"), text(0, 27), []
    with tiny_cache(model) as cache:
        for i, layer in enumerate(model.model.layers):
            layer.register_forward_pre_hook(lambda *_, i=i: events.append(f"run {i}"))
        ask(model, cache, prompt)
        cache.evict_device()
        wait = Executor.wait
        monkeypatch.setattr(Executor, "wait", lambda *args: (events.append(args[-1]), wait(*args)))
        events.clear()
        assert ask(model, cache, prompt, 1)[0].host_hit
    assert list(dict.fromkeys(events)) == ["run 0", 0, "run 1", 1, "run 2", 2, "run 3", 3, None]


@pytest.mark.parametrize("forward", [0, 1, 2, 5, 6])
def test_an_interrupt_between_two_layers_caches_no_half_advanced_state(forward):
    model, prompt, calls = tiny_model("qwen3_5_text"), text(0, 18), iter(range(99))
    answer = prompt + plain_logprobs(model, prompt, 8).argmax(-1).tolist()

    def interrupt(*_):
        if next(calls) == forward:
            raise KeyboardInterrupt

    model.model.layers[2].register_forward_pre_hook(interrupt)
    with tiny_cache(model) as cache:
        with pytest.raises(KeyboardInterrupt):
            ask(model, cache, prompt, 8, prefill_chunk_size=8)
        assert_idle(cache)
        assert exact_ask(model, cache, answer)[0].hit == min(8 * forward, 20)


def test_threads_share_a_model_and_one_cached_state():
    model, shared, results = shared_model("nemotron_h"), text(0, 20), []
    with tiny_cache(model, 256, device_states=16) as cache:
        ask(model, cache, shared, 1)

        def work(seed):
            results.append(measured_ask(model, cache, shared + text(seed, 5), 8))

        threads = [threading.Thread(target=work, args=(seed,)) for seed in range(1, 4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [(hit.hit, error <= TOLERANCE) for hit, _, error in results] == [(20, True)] * 3
        assert_idle(cache)


def test_the_smallest_pool_of_states_serves_traffic_that_evicts_them():
    model, prompts = shared_model("nemotron_h"), [text(seed, 14) for seed in range(5)]
    with tiny_cache(model, 256, device_states=4) as cache:
        hits = [exact_ask(model, cache, prompt, 4)[0] for prompt in prompts * 2]
        assert hits == [Match(0, 0)] * 5 + [Match(12, 0)] * 5
        assert_idle(cache)


def test_the_canary_sees_a_damaged_state(device):
    model, prompt = tiny_model("nemotron_h", device), text(0, 27)
    with tiny_cache(model, verify="raise") as cache:
        ask(model, cache, prompt, 1)
        hits_state(cache, prompt)[0, "recurrent"].add_(1)
        with pytest.raises(CorruptionError, match="damaged"):
            ask(model, cache, prompt, 1)
        assert exact_ask(model, cache, prompt)[0].hit == 0


@pytest.mark.parametrize("limit", [(0.5, math.inf), (0.0, 0.5)])
def test_a_limit_on_the_time_step_is_refused(limit):
    model, prompt = tiny_model("nemotron_h"), text(0, 9)
    model.model.layers[3].mixer.time_step_limit = limit
    with pytest.raises(UnsupportedError, match="time_step_limit"):
        cache_for(model, device_tokens=64)
    # The reason: transformers then disagrees with itself on the tokens that it has generated.
    decoded = plain_logprobs(model, prompt, 6)
    prefilled = plain_logprobs(model, prompt + decoded[:5].argmax(-1).tolist(), 1)
    assert (decoded[5] - prefilled[0]).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no cache", r"layers \[2\] do not use"), ("bfloat16", "state is not as its config says")],
)
def test_a_model_that_keeps_its_state_otherwise_caches_nothing(fault, cause, monkeypatch):
    model, prompt = tiny_model("qwen3_5_text"), text(0, 9)
    if fault == "no cache":
        model.model.layers[2].forward = lambda hidden, *_, **__: hidden
    else:
        update = Cache.update_recurrent_state
        monkeypatch.setattr(
            Cache,
            "update_recurrent_state",
            lambda self, state, layer: update(self, state.bfloat16(), layer),
        )
    with tiny_cache(model) as cache:
        with pytest.raises(UnsupportedError, match=cause):
            ask(model, cache, prompt)
        assert cache.match(prompt).hit == 0
        assert_idle(cache)
