"""`generate` notices that its model has changed, and keeps no KV under another model's name."""

import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from transformers_support import ask, checked_ask, text, tiny_cache, tiny_config, tiny_model

from hiradix import Namespace, Storage, UnsupportedError
from hiradix.integrations.transformers import _watch
from hiradix.integrations.transformers._callers import Callers
from hiradix.integrations.transformers._model_identity import Scan

PROMPT = text(0, 13)


def small(seed=0, device="cpu"):
    return tiny_model("llama", device, seed=seed, num_hidden_layers=2)


def stored_cache(model, folder):
    return tiny_cache(model, storage=folder and Storage(folder, model="m"))


def hit(model, cache, prompt=PROMPT, **options):
    """`checked_ask` compares its log-probabilities with plain transformers'."""
    return checked_ask(model, cache, prompt, 1, **options)[0].hit


def swap(model, seed=1):
    """As an EMA does, which moves no tensor's version."""
    for ours, theirs in zip(model.parameters(), small(seed).parameters(), strict=True):
        ours.data.copy_(theirs)


def step(model, **options):
    model(torch.tensor([PROMPT], device=model.device)).logits.square().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, **options).step()


def fused_step_of_one_value(model):
    weight = model.model.embed_tokens.weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[PROMPT[0], 1] = 1
    torch.optim.AdamW([weight], lr=1, weight_decay=0, fused=True).step()


def exchange_layers(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


CHANGES = {
    "a step": step,
    "a fused step": lambda m: step(m, fused=True),
    "a fused step of one value": fused_step_of_one_value,
    "a load": lambda m: m.load_state_dict(small(1).state_dict()),
    "an assignment": lambda m: m.load_state_dict(small(1, m.device).state_dict(), assign=True),
    "a swap": swap,
    "one matrix": lambda m: m.model.layers[0].mlp.up_proj.weight.data.neg_(),
    "one value": lambda m: m.model.embed_tokens.weight.detach()[PROMPT[0], 1].add_(1),
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.data.mul_(2),
    "a module": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the order": exchange_layers,
    "a number": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 2.0),
    "a hook": lambda m: m.model.embed_tokens.register_forward_hook(lambda *call: call[2] + 1),
    "a forward": lambda m: setattr(m.model.layers[0].mlp, "forward", lambda hidden: hidden),
    "the configuration": lambda m: m.config.rope_parameters.update(rope_theta=5.0),
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls(change, stored, device, tmp_path):
    model = small(device=device)
    with stored_cache(model, tmp_path if stored else None) as cache:
        assert hit(model, cache) == 0
        cache.synchronize()
        CHANGES[change](model)
        assert [hit(model, cache) for _ in range(2)] == [0, 12]
    if stored:
        with stored_cache(model := small(device=device), tmp_path) as cache:
            assert hit(model, cache) == 12


@pytest.mark.parametrize("second", [False, True])
def test_storage_hits_again_once_a_change_is_undone(second, tmp_path):
    model, hits = small(), []
    with stored_cache(owner := small(7) if second else model, tmp_path) as cache:
        for seed in (0, 1, 0, 1):
            swap(model, seed)
            hits.append(hit(model, cache, namespace=Namespace(adapter="candidate")))
            cache.synchronize()
        assert hits == [0, 0, 12, 12] and hit(owner, cache) == 0


def test_a_second_models_change_spares_the_first_models_kv():
    first, second, space = small(), small(1), Namespace(adapter="candidate")
    with tiny_cache(first) as cache:
        assert [hit(m, cache, namespace=space) for m in (first, second) * 2] == [0, 0, 12, 12]
        swap(second, 2)
        assert [hit(m, cache, namespace=space) for m in (first, second, small(3))] == [12, 0, 0]


@pytest.mark.parametrize("second", [False, True])
def test_a_flush_tells_of_a_change_that_no_glance_shows(second, tmp_path):
    model = small()
    with stored_cache(owner := small(7) if second else model, tmp_path) as cache:
        hit(model, cache)
        cache.synchronize()
        model.model.embed_tokens.weight.data[PROMPT[0], 1] += 1
        assert ask(model, cache, PROMPT, 1)[0].hit == 12
        cache.flush(model="m")
        assert [hit(model, cache), hit(owner, cache)] == [0, 0 if second else 12]


def test_a_flush_during_a_swap_does_not_leave_its_name_behind(tmp_path):
    with stored_cache(model := small(), tmp_path) as cache:
        hit(model, cache, text(1, 5))
        swap(model)
        cache.flush(model="m")
        swap(model, 0)
        hit(model, cache)
    with stored_cache(model := small(1), tmp_path) as cache:
        assert hit(model, cache) == 0


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("forward", [1, 3], ids=["prefill", "decode"])
def test_a_change_during_a_call(forward, stored, tmp_path, monkeypatch):
    model, forwards, folder = small(), [], tmp_path if stored else None
    original = type(model).forward

    @functools.wraps(original)
    def changing(self, *arguments, **options):
        forwards.append(None)
        if len(forwards) == forward:
            swap(model)
        return original(self, *arguments, **options)

    def let_storage_write(input_ids, scores):
        cache.synchronize()
        return scores

    monkeypatch.setattr(type(model), "forward", changing)
    with stored_cache(model, folder) as cache:
        tokens = ask(model, cache, PROMPT, 8, logits_processor=[let_storage_write])[1]
        swap(model, 0)
        # Only a prompt that was stored before the change is left.
        assert hit(model, cache, tokens) == (12 if stored and forward > 1 else 0)


@pytest.mark.parametrize("second", [False, True])
def test_a_change_that_another_thread_has_seen_and_undone(second, tmp_path):
    model, paused, resumed = small(), threading.Semaphore(0), threading.Semaphore(0)

    def pause(input_ids, scores):
        if input_ids.shape[1] in (14, 20):
            paused.release()
            assert resumed.acquire(timeout=60)
        return scores

    owner = small(7) if second else model
    with stored_cache(owner, tmp_path) as cache, ThreadPoolExecutor(1) as pool:
        call = pool.submit(ask, model, cache, PROMPT, 8, logits_processor=[pause])
        assert paused.acquire(timeout=60)
        cache.synchronize()
        swap(model)
        assert hit(model, cache) == 0
        resumed.release()
        assert paused.acquire(timeout=60)
        swap(model, 0)
        resumed.release()
        tokens = call.result()[1]
        assert hit(model, cache, tokens) == 12


def test_a_call_that_is_preempted_after_a_change_stores_nothing_of_it(tmp_path, monkeypatch):
    model, prompts = small(), []

    def crowded(self, cache, attempt, give_way):
        if not prompts or len(prompts[-1]) != 18:
            return attempt()
        give_way()
        cache.synchronize()
        raise KeyboardInterrupt

    def change(input_ids, scores):
        swap(model)
        prompts.append(input_ids[0].tolist())
        return scores

    with stored_cache(model, tmp_path) as cache, monkeypatch.context() as patch:
        patch.setattr(Callers, "try_or_wait", crowded)
        with pytest.raises(KeyboardInterrupt):
            ask(model, cache, PROMPT, 8, logits_processor=[change])
    with stored_cache(model := small(), tmp_path) as cache:
        assert hit(model, cache, prompts[-1]) <= 12


def test_a_change_during_the_digest(tmp_path, monkeypatch):
    identity_of = _watch.identity_of

    def swapped_meanwhile(base, tag):
        monkeypatch.undo()
        swap(base, 2)
        return identity_of(base, tag)

    with stored_cache(model := small(), tmp_path) as cache:
        swap(model, 1)
        monkeypatch.setattr(_watch, "identity_of", swapped_meanwhile)
        hit(model, cache)
        swap(model, 1)
        hit(model, cache)
    with stored_cache(model := small(2), tmp_path) as cache:
        assert hit(model, cache) == 0


def test_a_configuration_that_cannot_be_served_any_more():
    with tiny_cache(model := small()) as cache:
        hit(model, cache)
        model.config.is_causal = False
        with pytest.raises(UnsupportedError, match="bidirectional"):
            hit(model, cache)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode(), tiny_cache(model := small()) as cache:
        assert [hit(model, cache) for _ in range(2)] == [0, 12]
        model.load_state_dict(small(1).state_dict())
        assert hit(model, cache) == 0


def test_the_cache_keeps_no_old_weights_alive(tmp_path):
    with stored_cache(model := small(), tmp_path) as cache:
        hit(model, cache)
        old = weakref.ref(model.lm_head.weight.untyped_storage())
        model.lm_head.weight.data = model.lm_head.weight.data.clone()
        assert old() is None
        gone = weakref.ref(model)
        del model
        gc.collect()
        assert gone() is None


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda t: t.T, lambda t: t),
        (lambda t: t[:1].expand(64, 64), lambda t: t[0]),
        (lambda t: t.to(torch.float8_e4m3fn), lambda t: t.view(torch.uint8)),
        (lambda t: t.to_sparse(), lambda t: t._values()),
        (lambda t: TwoTensor(t, t.clone()), lambda t: t.b),
        (lambda t: t[0, 0], lambda t: t),
    ],
    ids=["transposed", "expanded", "fp8", "sparse", "wrapped", "a scalar"],
)
def test_a_scan_sees_into_any_kind_of_tensor(make, values, device):
    module = torch.nn.Module()
    module.weight = torch.nn.Buffer(make(torch.ones(64, 64, device=device)))
    module.empty = torch.nn.Buffer(torch.ones(0, device=device))
    scan = Scan(tiny_config("llama"), [module])
    assert scan.holds()
    values(module.weight).data.zero_()
    assert not scan.holds()
