"""Calls of `generate` that each fit the pools, but not together."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_idle
from transformers_support import TOLERANCE, ask, error_against_plain, text, tiny_cache, tiny_model

from hiradix import CacheFullError, Lease, NeverFitsError


@pytest.mark.parametrize(
    ("kind", "host"), [("gemma3_text", "4MiB"), ("llama", 0), ("nemotron_h", "4MiB")]
)
def test_they_are_preempted_and_give_plain_log_probabilities(kind, host, device, monkeypatch):
    model, barrier, preempted = tiny_model(kind, device), threading.Barrier(3), []
    preempt = Lease.preempt

    def noting(lease):
        preempted.append(lease.length)
        barrier.abort()
        preempt(lease)

    def level(input_ids, scores):
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(60)
        return scores

    monkeypatch.setattr(Lease, "preempt", noting)
    states = {"device_states": 16} if kind == "nemotron_h" else {}
    with tiny_cache(model, 64, 64, host, **states) as cache, ThreadPoolExecutor(3) as pool:
        prompts = [text(seed, 9 + seed) for seed in range(3)]
        calls = [pool.submit(ask, model, cache, p, 30, logits_processor=[level]) for p in prompts]
        results = [call.result() for call in calls]
        assert preempted and min(preempted) > 11 and cache.stats().requests == 3
        assert_idle(cache)
    assert max(error_against_plain(model, *result[1:]) for result in results) <= TOLERANCE


def test_a_prompt_waits_until_another_call_has_ended():
    model, started = tiny_model("llama"), threading.Event()
    with tiny_cache(model, 64) as cache, ThreadPoolExecutor(1) as pool:
        first = pool.submit(
            ask,
            model,
            cache,
            text(0, 40),
            20,
            logits_processor=[lambda _, scores: started.set() or scores],
        )
        assert started.wait(60)
        results = [ask(model, cache, text(1, 40), 4), first.result()]
    assert max(error_against_plain(model, *result[1:]) for result in results) <= TOLERANCE


def test_a_call_with_nobody_to_wait_for_is_refused():
    model = tiny_model("llama")
    with tiny_cache(model, 64) as cache:
        with cache.acquire(text(0, 40)):
            assert len(ask(model, cache, text(1, 20), 5)[1]) == 25  # Its last token needs no page.
            for length, new in ((30, 1), (20, 6)):
                with pytest.raises(CacheFullError):
                    ask(model, cache, text(1, length), new)
        with pytest.raises(NeverFitsError):
            ask(model, cache, text(1, 60), 6)
        assert_idle(cache)
