"""examples/engine.py gives plain transformers' log-probabilities under memory pressure."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from support import assert_idle
from transformers_support import TOLERANCE, text, tiny_cache, tiny_model

from hiradix import InvalidArgumentError, NeverFitsError, UnsupportedError

PATH = Path(__file__).parents[1] / "examples" / "engine.py"
Engine = runpy.run_path(str(PATH))["Engine"]


@torch.no_grad()
def worst_error(kind, device, requests):
    """Each answer's tokens must be plain transformers' likeliest, with its log-probabilities."""
    plain, errors = tiny_model(kind, device), []
    for request in requests:
        tokens, ours = torch.tensor(request.tokens, device=device), torch.tensor(request.logprobs)
        theirs = plain(input_ids=tokens[None, :-1]).logits[0, -len(ours) :].log_softmax(-1)
        chosen = theirs.gather(1, tokens[-len(ours) :, None])[:, 0]
        errors += [(other.cpu() - ours).abs().max() for other in (chosen, theirs.amax(1))]
    return max(errors)


@pytest.mark.parametrize(
    ("kind", "device"),
    [(kind, "cpu") for kind in ("gemma2", "gemma3_text", "gpt_oss", "olmo3", "llama", "mistral")]
    + [pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in ("gemma3_text", "llama")],
)
def test_batches_with_chunks_hits_restores_and_preemption(kind, device):
    model, shared = tiny_model(kind, device), text(0, 24)
    with tiny_cache(model, 72, 40) as cache:
        engine = Engine(model, cache, budget=10, length=64)
        assert (engine.graph is not None) == (device == "cuda")
        prompts = [shared + text(1, 3), shared + text(2, 1), text(3, 5), text(4, 2), text(5, 50)]
        requests = [engine.submit(prompt, 20) for prompt in prompts]
        engine.run()
        requests.append(engine.submit(requests[0].tokens + text(6, 2), 4))
        engine.run()
        assert [len(r.logprobs) for r in requests] == [20] * 5 + [4]
        assert requests[1].lease.hit >= 20
        assert requests[-1].lease.hit == 44 and requests[-1].lease.host_hit
        assert any(r.preemptions for r in requests)
        assert cache.stats().requests == len(requests)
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


def test_a_stop_token_ends_a_request_whose_next_step_is_already_running(device):
    model = tiny_model("llama", device)
    with tiny_cache(model, 128) as cache:
        engine = Engine(model, cache, length=64)
        whole = engine.submit(text(0, 9), 12)
        engine.run()
        cache.flush()
        stop = whole.tokens[14]
        short, other = engine.submit(text(0, 9), 12, stop), engine.submit(text(1, 5), 12)
        engine.run()
        assert short.tokens == whole.tokens[: whole.tokens.index(stop, 9) + 1]
        assert_idle(cache)
    assert worst_error("llama", device, [short, other]) <= TOLERANCE


@pytest.mark.gpu
def test_the_next_step_is_launched_while_a_forward_runs():
    model = tiny_model("llama", "cuda")
    with tiny_cache(model, 128) as cache:
        engine, busy = Engine(model, cache, length=64), []
        launch = engine.launch

        def slow_launch(batch):
            previous = engine.in_flight
            torch.cuda._sleep(100_000_000)
            launched = launch(batch)
            busy.append(previous is not None and not previous[1].query())
            return launched

        engine.launch = slow_launch
        requests = [engine.submit(text(seed, 6), 12) for seed in range(3)]
        engine.run()
    assert all(busy[4:]) and len(busy) == 12
    assert worst_error("llama", "cuda", requests) <= TOLERANCE


def test_it_uses_only_public_names():
    source = PATH.read_text().replace("config._attn_implementation", "")
    assert not re.search(r"\._[a-z]|import _", source)


def test_refusals():
    for kind, cause in (("gpt_neo", "AttentionInterface"), ("gemma4_text", "share KV")):
        model = tiny_model(kind)
        with tiny_cache(model) as cache, pytest.raises(UnsupportedError, match=cause):
            Engine(model, cache)
    model = tiny_model()
    with tiny_cache(model, 64, 16) as cache:
        engine = Engine(model, cache, budget=16)
        for length, pool in ((70, "full"), (12, "swa")):
            with pytest.raises(NeverFitsError, match=pool):
                engine.submit(text(0, length), 8)
        with pytest.raises(InvalidArgumentError, match="prompt"):
            engine.submit([], 8)
        assert not engine.waiting
