"""examples/engine.py gives plain transformers' log-probabilities under memory pressure."""

import runpy
from pathlib import Path

import pytest
import torch
from support import assert_idle
from transformers_support import TOLERANCE, error_against_plain, text, tiny_cache, tiny_model

from hiradix import InvalidArgumentError, NeverFitsError, UnsupportedError

Engine = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "engine.py"))["Engine"]


def worst_error(kind, device, requests):
    plain = tiny_model(kind, device)
    return max(error_against_plain(plain, r.tokens, torch.stack(r.logprobs)) for r in requests)


@pytest.mark.parametrize(
    ("kind", "device"),
    [(kind, "cpu") for kind in ("gemma2", "gemma3_text", "gpt_oss", "olmo3", "llama", "mistral")]
    + [pytest.param("gemma3_text", "cuda", marks=pytest.mark.gpu)],
)
def test_batches_with_chunks_hits_restores_and_preemption(kind, device):
    model, shared = tiny_model(kind, device), text(0, 24)
    with tiny_cache(model, 72, 40) as cache:
        engine = Engine(model, cache, budget=10)
        prompts = [shared + text(1, 3), shared + text(2, 1), text(3, 5), text(4, 2), text(5, 50)]
        requests = [engine.submit(prompt, 20) for prompt in prompts]
        engine.run()
        requests.append(engine.submit(requests[0].tokens + text(6, 2), 4))
        engine.run()
        assert [len(r.logprobs) for r in requests] == [20] * 5 + [4]
        assert requests[1].lease.hit >= 20
        assert requests[-1].lease.hit == 44 and requests[-1].lease.host_hit
        assert any(r.preemptions for r in requests)
        assert_idle(cache)
    assert worst_error(kind, device, requests) <= TOLERANCE


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("gemma2", "attn_logit_softcapping", None),
        ("gpt_oss", "sinks", None),
        ("llama", "scaling", 1),
    ],
)
def test_control_the_comparison_sees_softcap_sinks_and_scaling(kind, field, value):
    model = tiny_model(kind)
    for layer in model.model.layers:
        setattr(layer.self_attn, field, value)
    with tiny_cache(model) as cache:
        engine = Engine(model, cache)
        request = engine.submit(text(0, 12), 2)
        engine.run()
    assert worst_error(kind, "cpu", [request]) > 100 * TOLERANCE


def test_refusals():
    for kind, cause in (("gpt_neo", "AttentionInterface"), ("gemma4_text", "share KV")):
        model = tiny_model(kind)
        with tiny_cache(model) as cache, pytest.raises(UnsupportedError, match=cause):
            Engine(model, cache)
    model = tiny_model()
    with tiny_cache(model, 64, 16) as cache:
        engine = Engine(model, cache, budget=16)
        for length, pool in ((60, "full"), (20, "swa")):
            with pytest.raises(NeverFitsError, match=pool):
                engine.submit(text(0, length), 8)
        with pytest.raises(InvalidArgumentError, match="prompt"):
            engine.submit([], 8)
        assert not engine.waiting
