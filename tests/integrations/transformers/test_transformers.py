"""`generate` gives plain transformers' log-probabilities, from every tier."""

import threading

import numpy as np
import pytest
import torch
from support import assert_idle
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers_support import (
    CONFIGS,
    PAGE,
    TOLERANCE,
    ask,
    checked_ask,
    error_against_plain,
    text,
    tiny_cache,
    tiny_model,
)

from hiradix import CorruptionError, Match, Namespace, NeverFitsError
from hiradix._planner.device_pages import OwnPages
from hiradix._transfer.executor import Executor
from hiradix.integrations.transformers import generate


def held_pages(cache, prompt):
    """For each layer: its K pool, the pages that a hit reads, and a copy of them."""
    with cache.acquire(prompt) as lease:
        step = cache.prepare([(lease, prompt[lease.hit :])])
        found = []
        for layer in cache.layout.layers:
            pages = step.pages(layer)
            table = pages.table[0, : lease.hit // cache.layout.page_size].long()
            table = table[table > 0]
            found.append((pages.kv[0], table, pages.kv[0][table]))
        return found


def overwrite(model, cache, prompt, tokens=64):
    """Serve other prompts until no page of `prompt` is left on the device."""
    before = held_pages(cache, prompt)
    for seed in range(1000, 1008):
        ask(model, cache, text(seed, tokens), 1)
        if all((pool[at] != old).flatten(1).any(1).all() for pool, at, old in before):
            return before
    raise AssertionError("the traffic left some pages as they were")


class Recorder:
    def __init__(self):
        self.tokens, self.ended = [], False

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        self.ended = True


@pytest.mark.parametrize("kind", CONFIGS)
def test_cold_device_and_host_match_plain_transformers(kind):
    model, prompt = tiny_model(kind), text(0, 27)
    with tiny_cache(model) as cache:
        assert checked_ask(model, cache, prompt, 12)[0] == Match(0, 0)
        assert checked_ask(model, cache, prompt, 12)[0] == Match(24, 24)
        before = overwrite(model, cache, prompt)
        # This takes some free pages, or the restore may happen to get its old ones back.
        with cache.acquire(text(1, 5)):
            assert checked_ask(model, cache, prompt, 12)[0] == Match(24, 0)
        after = held_pages(cache, prompt)
        for (_, old_pages, old), (_, new_pages, new) in zip(before, after, strict=True):
            assert not torch.equal(old_pages, new_pages)
            assert torch.equal(old, new)
        assert_idle(cache)


@pytest.mark.parametrize(
    ("kind", "page_size"),
    [(kind, PAGE) for kind in ("gemma2", "gemma3_text", "gpt_oss", "olmo3", "llama", "gpt_neo")]
    + [("gemma3_text", 1), ("gemma3_text", 3), ("gemma3_text", 16)],
)
def test_prefix_lengths_around_the_window_and_page_edges(kind, page_size):
    model = tiny_model(kind)
    with tiny_cache(model, page_size=page_size) as cache:
        for length in (1, 4, 5, 7, 8, 9, 12, 16, 17):
            prefix, hit = text(length, length), length // page_size * page_size
            cache.flush()
            checked_ask(model, cache, prefix, 1)
            assert checked_ask(model, cache, [*prefix, 1, 2], 2)[0] == Match(hit, hit)
            cache.evict_device()
            for pool, _, _ in held_pages(cache, [0]):
                pool[1:] = 100.0
            assert checked_ask(model, cache, [*prefix, 3], 2)[0] == Match(hit, 0)


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "gpt_neo"])
def test_control_a_wrong_translation_fails_the_comparison(kind, monkeypatch):
    model, prompt = tiny_model(kind), text(0, 27)
    with tiny_cache(model) as cache:
        ask(model, cache, prompt)
        overwrite(model, cache, prompt)
        link = OwnPages.link
        monkeypatch.setattr(
            OwnPages, "link", lambda self, c, full, swa: link(self, c, full, np.roll(swa, 1))
        )
        hit, tokens, logprobs = ask(model, cache, prompt)
        assert hit == Match(24, 0)
        assert error_against_plain(model, tokens, logprobs) > 100 * TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_host_hit_equals_a_device_hit_bit_for_bit(device, dtype):
    model, prompt = tiny_model("gemma3_text", device, dtype), text(0, 41)
    with tiny_cache(model, verify="raise") as cache:
        ask(model, cache, prompt)
        device_hit, _, from_device = ask(model, cache, prompt)
        overwrite(model, cache, prompt)
        host_hit, tokens, from_host = ask(model, cache, prompt)
        assert (device_hit, host_hit) == (Match(40, 40), Match(40, 0))
        assert torch.equal(from_device, from_host)
        if dtype == torch.float32:
            assert error_against_plain(model, tokens, from_host) <= TOLERANCE


@pytest.mark.slow
def test_the_real_gpt_neo():
    name = "EleutherAI/gpt-neo-125m"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    story = " ".join(f"On day {day} the ferry took {day * 7 % 31} sheep." for day in range(40))
    prompt = tokenizer(story).input_ids[:288]  # Beyond the window of 256.
    plain = model.generate(
        torch.tensor([prompt]), max_new_tokens=2, return_dict_in_generate=True, output_logits=True
    )
    with tiny_cache(model, 304, 304, "128MiB", page_size=16) as cache:
        for expected in (Match(0, 0), Match(272, 272), Match(272, 0)):
            if expected.host_hit:
                overwrite(model, cache, prompt, 304)
            hit, _, logprobs = ask(model, cache, prompt, 2)
            assert hit == expected
            assert (logprobs - torch.cat(plain.logits).log_softmax(-1)).abs().max() <= TOLERANCE


@pytest.mark.parametrize("kind", ["gemma3_text", "mistral"])
def test_each_turn_reuses_the_tokens_that_the_last_one_generated(kind):
    model, chat = tiny_model(kind), []
    with tiny_cache(model, 128, 128) as cache:
        for turn in range(4):
            computed = max(len(chat) - 1, 0)  # The last token was never fed back.
            hit, chat = checked_ask(model, cache, chat + text(turn, 6), 13)
            assert hit.hit == computed // PAGE * PAGE
            assert bool(hit.host_hit) == (turn == 2)
            if turn == 1:
                cache.evict_device()


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_neo", "mistral", "gemma4_text"])
def test_a_prompt_longer_than_the_swa_pool_goes_in_chunks(kind):
    model, prompt = tiny_model(kind), text(0, 90)
    with tiny_cache(model, 128, 20) as cache:
        assert checked_ask(model, cache, prompt)[0].hit == 0
        assert checked_ask(model, cache, prompt + text(1, 30))[0].hit == 92 - PAGE
        assert_idle(cache)


def test_prefill_chunk_size_counts_from_the_hit():
    model, prompt, sizes = tiny_model(), text(0, 30), []
    with tiny_cache(model) as cache:
        model.model.embed_tokens.register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
        ask(model, cache, prompt[:12], 1)
        sizes.clear()
        checked_ask(model, cache, prompt, 2, prefill_chunk_size=7)
    assert sizes[:4] == [7, 7, 4, 1]


def test_each_layer_waits_only_for_its_own_pages(monkeypatch):
    model, prompt, events = tiny_model(), text(0, 27), []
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


@pytest.mark.gpu
def test_no_layer_waits_for_the_gpu():
    model, prompt = tiny_model(device="cuda"), text(0, 27)
    (first, *_, last), mode = model.model.layers, "default"
    first.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode(mode))
    last.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    with tiny_cache(model) as cache:
        ask(model, cache, prompt)
        cache.evict_device()
        mode = "error"
        try:
            assert checked_ask(model, cache, prompt)[0] == Match(24, 0)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_sampling_with_a_config_a_streamer_and_the_users_own_hooks():
    model, ids = tiny_model(), torch.tensor([text(0, 21)])
    config = GenerationConfig(
        do_sample=True,
        top_k=20,
        repetition_penalty=1.3,
        max_new_tokens=12,
        return_dict_in_generate=True,
        output_scores=True,
    )
    options = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "generation_config": config,
        "logits_processor": [lambda _, scores: scores * 0.5],
        "stopping_criteria": [lambda tokens, _, **__: torch.tensor([tokens.shape[1] == 30])],
    }
    torch.manual_seed(1)
    plain = model.generate(**options)
    with tiny_cache(model) as cache:
        for _ in range(2):
            streamer = Recorder()
            torch.manual_seed(1)
            ours = generate(model, cache, streamer=streamer, **options)
            assert type(ours) is type(plain)
            assert list(ours) == ["sequences", "scores"]
            torch.testing.assert_close(ours.scores, plain.scores, atol=TOLERANCE, rtol=0)
            assert streamer.ended and streamer.tokens == plain.sequences[0].tolist()
        assert cache.stats().hit_device == 20
        assert torch.equal(
            generate(model, cache, ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4)
        )


def test_a_checkpoints_cache_defaults_are_replaced():
    model = tiny_model()
    model.generation_config.update(cache_implementation="static")
    with tiny_cache(model) as cache:
        checked_ask(model, cache, text(0, 9))
        model.generation_config.update(cache_implementation=None, use_cache=False)
        assert checked_ask(model, cache, text(0, 9))[0].hit == 8


def test_text_through_a_multimodal_model():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=CONFIGS["gemma3_text"],
        vision_config={**vision, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model, prompt = AutoModelForImageTextToText.from_config(config).eval(), text(0, 27)
    options = {"token_type_ids": torch.zeros(1, 27, dtype=torch.long), "prefill_chunk_size": 10}
    with tiny_cache(model) as cache:
        hits = [checked_ask(model, cache, prompt, **options)[0].hit for _ in range(2)]
    assert hits == [0, 24]


def test_namespaces_do_not_share():
    model, prompt = tiny_model(), text(0, 13)
    spaces = [None, Namespace(salt="a"), Namespace(adapter="a")]
    with tiny_cache(model) as cache:
        hits = [checked_ask(model, cache, prompt, namespace=s)[0].hit for s in spaces * 2]
    assert hits == [0, 0, 0, 12, 12, 12]


def test_threads_share_a_model_and_a_cache():
    model, results = tiny_model(), []
    with tiny_cache(model, 256, 256) as cache:

        def work(seed):
            results.append(ask(model, cache, text(0, 20) + text(seed, 5), 8))

        threads = [threading.Thread(target=work, args=(seed,)) for seed in range(1, 4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(results) == 3
        assert max(error_against_plain(model, *result[1:]) for result in results) <= TOLERANCE
        assert_idle(cache)


@pytest.mark.parametrize("forward", [0, 2, 4])
def test_an_interrupt_in_any_forward_releases_the_lease_and_caches_nothing_wrong(forward):
    model, prompt, calls = tiny_model(), text(0, 23), iter(range(99))

    def interrupt(*_):
        if next(calls) == forward:
            raise KeyboardInterrupt

    model.model.layers[2].register_forward_pre_hook(interrupt)
    with tiny_cache(model) as cache:
        with pytest.raises(KeyboardInterrupt):
            ask(model, cache, prompt, 8, prefill_chunk_size=8)
        assert_idle(cache)
        assert checked_ask(model, cache, prompt)[0].hit == min(8 * forward, 20)


def test_a_request_that_outgrows_the_pools_is_refused():
    model = tiny_model()
    with tiny_cache(model, 16, 16) as cache:
        for length in (17, 14):
            with pytest.raises(NeverFitsError, match="full"):
                ask(model, cache, text(0, length), 8)
            assert_idle(cache)


@pytest.mark.parametrize("verify", ["raise", "log"])
def test_the_canary_is_asked_before_a_token_leaves(device, verify):
    model, prompt, streamer = tiny_model(device=device), text(0, 27), Recorder()
    with tiny_cache(model, verify=verify) as cache:
        ask(model, cache, prompt)
        pool, pages, _ = held_pages(cache, prompt)[0]
        pool[pages[-1]] += 1
        if verify == "raise":
            with pytest.raises(CorruptionError, match="damaged"):
                ask(model, cache, prompt, 1, streamer=streamer)
        else:
            ask(model, cache, prompt, 1, streamer=streamer)
        assert len(streamer.tokens) == len(prompt) + (verify == "log")
        assert cache.stats().violations
        assert checked_ask(model, cache, prompt)[0].hit < 24
