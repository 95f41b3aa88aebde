"""LoRA requests with storage. The workers' KV depends on what they have loaded, and they compare
every byte that they read."""

import logging
import random
import threading

import pytest
import torch
from fake_lora import adapter
from scheduled import BLOCK_BYTES, StoringEngine
from support import prompt

from hiradix import Namespace
from hiradix._base.plans.objects import tags_covered
from hiradix.integrations.vllm import _adapters

A, B, HIT = prompt(1, 300), prompt(2, 300), 288
PIPELINE = {"stages": [2, 4], "ranks": 2, "overlap": True}
deployments = pytest.mark.parametrize("options", [{}, PIPELINE], ids=["one rank", "a pipeline"])


def start(folder, loras=None, **options):
    return StoringEngine(folder, loras=loras or {}, **options)


@deployments
def test_the_first_request_after_a_restart_hits_by_content_alone(tmp_path, options):
    def first_request(*lora):
        return start(tmp_path, **options).serve(A, lora_request=adapter(tmp_path, *lora))

    assert first_request("a", 1, 5) == (0, 0)
    assert first_request("b", 2, 5) == (0, HIT)
    assert first_request("a", 1, 6) == (0, 0)
    assert start(tmp_path, **options).serve(A) == (0, 0)


def test_the_log_names_the_adapter_once_as_the_store_tags_it(tmp_path, caplog):
    engine = start(tmp_path)
    with caplog.at_level(logging.INFO, "vllm.hiradix"):
        for tokens in (A, B):
            engine.serve(tokens, lora_request=adapter(tmp_path, "a", 1, 5))
    (name,) = (line.split()[-3] for line in caplog.messages if "the LoRA adapter" in line)
    store = engine.workers[0].connector.worker.storage.store
    assert set(store.scan(tags_covered(Namespace(adapter=name)))) == set(store.scan()) != set()
    assert engine.workers[0].loras.loads == 1


@pytest.mark.parametrize(
    ("option", "hit"), [({"max_loras": 3}, HIT), ({"target_modules": ["o_proj"]}, 0)]
)
def test_options_that_apply_an_adapter_count_only_for_adapters(tmp_path, option, hit):
    lora, first = adapter(tmp_path, "a", 1, 5), start(tmp_path)
    first.serve(A, lora_request=lora)
    first.serve(A)
    engine = start(tmp_path, option)
    assert [engine.serve(A, lora_request=lora), engine.serve(A)] == [(0, hit), (0, HIT)]


def test_the_key_is_of_what_is_loaded_and_not_of_the_files(tmp_path):
    engine = start(tmp_path)
    engine.add_lora(lora := adapter(tmp_path, "a", 1, 5))
    adapter(tmp_path, "a", 1, 6)
    engine.serve(A, lora_request=lora)
    engine.serve(B, lora_request=adapter(tmp_path, "b", 1, 7))  # vLLM goes by the id.
    later = start(tmp_path)
    assert later.serve(A, lora_request=lora) == (0, 0)
    former = adapter(tmp_path, "c", 2, 5)
    assert [later.serve(tokens, lora_request=former) for tokens in (A, B)] == [(0, HIT)] * 2


@pytest.mark.parametrize(("value", "hit"), [(5, HIT), (6, 0)])
def test_an_evicted_adapter_hits_only_if_its_files_are_the_same(tmp_path, value, hit):
    engine = start(tmp_path)
    engine.serve(A, lora_request=adapter(tmp_path, "a", 1, 5))
    engine.serve(B, lora_request=adapter(tmp_path, "b", 2, 9))
    assert engine.serve(A, lora_request=adapter(tmp_path, "a", 1, value)) == (hit, 0)


def by_a_call(engine, folder):
    engine.add_lora(adapter(folder, "a", 1, 6, load_inplace=True))


def by_a_request(engine, folder):
    """It runs the longest, as vLLM takes a batch's adapter from any one of its requests."""
    turn = engine.add(A, B[:60], lora_request=adapter(folder, "a", 1, 6, load_inplace=True))
    engine.run(turn.request.is_finished)


def by_a_removal(engine, folder):
    engine.remove_lora(adapter(folder, "a", 1, 6).lora_int_id)


def by_an_eviction(engine, folder):
    adapter(folder, "a", 1, 6)
    engine.add_lora(adapter(folder, "b", 2, 9))


def behind_vllms_back(engine, folder):
    for worker in engine.workers:
        worker.loras.add_adapter(adapter(folder, "a", 1, 6, load_inplace=True))
    for _ in range(4):
        engine.step()


@deployments
@pytest.mark.parametrize(
    "replace", [by_a_call, by_a_request, by_a_removal, by_an_eviction, behind_vllms_back]
)
def test_an_adapter_that_is_replaced_under_a_request_spoils_neither_content(
    tmp_path, options, replace
):
    engine, lora = start(tmp_path, chunk=64, **options), adapter(tmp_path, "a", 1, 5)
    engine.serve(A, lora_request=lora)
    running = engine.add(B, prompt(3, 40), lora_request=lora)
    engine.run(lambda: running.request.num_computed_tokens)
    replace(engine, tmp_path)
    new = engine.add(A, lora_request=lora)
    engine.run()
    assert replace is by_a_request or engine.workers[0].loras.mixed == {running.request.request_id}
    assert new.prefill.num_local_cached_tokens == new.prefill.num_external_cached_tokens == 0
    assert engine.serve(A, lora_request=lora) == (HIT, 0)
    hits = [engine.serve(tokens, lora_request=lora) for tokens in (B, running.script)]
    assert hits == [(0, 0), (HIT, 0)]
    former = adapter(tmp_path, "former", 3, 5)
    assert [engine.serve(t, lora_request=former) for t in (A, B)] == [(0, HIT), (0, 0)]


@deployments
@pytest.mark.parametrize("by_reset", [False, True])
def test_a_write_into_a_loaded_adapter_spoils_no_tier(tmp_path, options, by_reset):
    engine, lora = start(tmp_path, chunk=64, **options), adapter(tmp_path, "a", 1, 5)
    engine.serve(A, lora_request=lora)
    if not by_reset:
        running = engine.add(B, lora_request=lora)
        engine.run(lambda: running.request.num_computed_tokens)
        engine.pause()
    for worker in engine.workers:
        with torch.inference_mode():
            worker.loras._adapter_manager.list_adapters()[1].loras["layer"].lora_a.fill_(6)
    engine.scheduler.reset_prefix_cache() if by_reset else engine.call_workers("version")
    engine.run()
    assert [engine.serve(A, lora_request=lora) for _ in range(2)] == [(0, 0), (HIT, 0)]
    engine.serve(B, lora_request=lora)
    later = start(tmp_path, **options)
    assert [later.serve(tokens, lora_request=lora) for tokens in (A, B)] == [(0, HIT), (0, 0)]


def test_a_request_that_is_preempted_after_a_replacement_has_lost_its_key(tmp_path):
    engine = start(tmp_path, chunk=64)
    turn = engine.add(A, lora_request=adapter(tmp_path, "a", 1, 5))
    engine.run(lambda: turn.request.num_computed_tokens)
    by_a_call(engine, tmp_path)
    engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.run()
    assert engine.serve(A, lora_request=adapter(tmp_path, "former", 2, 5)) == (0, 0)


def test_pages_that_a_small_host_has_lent_are_not_reclaimed_from_new_content(tmp_path):
    engine = start(tmp_path, blocks=200, host_memory=200 * BLOCK_BYTES)
    engine.serve(A, lora_request=adapter(tmp_path, "a", 1, 5))
    by_a_call(engine, tmp_path)
    engine.serve(A, lora_request=adapter(tmp_path, "a", 1))
    for seed in range(3, 13):
        engine.serve(prompt(seed, 100))
    assert engine.serve(A, lora_request=adapter(tmp_path, "former", 2, 5)) == (0, HIT)


def test_other_requests_run_while_an_adapter_is_hashed(tmp_path, monkeypatch):
    gate, digest = threading.Event(), _adapters._digest_of
    monkeypatch.setattr(_adapters, "_digest_of", lambda *a: gate.wait(60) and digest(*a))
    engine = start(tmp_path)
    waiting, other = engine.add(A, lora_request=adapter(tmp_path, "a", 1, 5)), engine.add(B)
    engine.run(other.request.is_finished)
    assert not waiting.request.num_computed_tokens
    gate.set()
    engine.run()
    assert waiting.request.is_finished()


def test_a_request_that_vllm_admits_before_its_adapter_is_known_is_not_cached(tmp_path):
    engine = start(tmp_path)
    engine.serve(A, lora_request=adapter(tmp_path, "a", 1, 5))
    engine.remove_lora(1)
    turn = engine.add(A, lora_request=(lora := adapter(tmp_path, "a", 1, 6)))
    turn.request.prefix_cache_hit_limit = HIT  # As for the prompt's log-probabilities.
    engine.step()
    assert turn.request.num_computed_tokens
    engine.run()
    assert engine.serve(A, lora_request=lora) == (0, 0)


def test_an_adapter_that_cannot_be_loaded_is_left_to_vllm(tmp_path):
    engine = start(tmp_path)
    turn = engine.add(A, lora_request=adapter(tmp_path, "missing", 1))
    with pytest.raises(RuntimeError, match="missing"):
        engine.run()
    assert turn.request.num_computed_tokens


def test_the_encoders_adapters_stay_out_of_storage(tmp_path):
    engine = start(tmp_path, {"enable_tower_connector_lora": True})
    engine.serve(A, lora_request=(lora := adapter(tmp_path, "a", 1, 5)))
    assert engine.host_hit(A, reset=False, lora_request=lora) == HIT
    assert not engine.stats.storage_writes


@pytest.mark.parametrize(("places", "options"), [(1, {}), (2, PIPELINE)])
def test_random_traffic_with_evicted_adapters_whose_files_change(tmp_path, places, options):
    sizes = {"blocks": 100, "chunk": 64, "host_memory": 150 * BLOCK_BYTES, "events": True}
    engine, draw = start(tmp_path, {"max_loras": places}, **sizes, **options), random.Random(1)
    loras, turns = [adapter(tmp_path, str(n), n, 1) for n in (1, 2, 3, 4)], []
    while len(turns) < 60:
        live = [turn for turn in turns if not turn.request.is_finished()]
        if len(live) < 6 and draw.random() < 0.4:
            tokens = draw.choice([A, B])[: draw.choice([150, 300])]
            turns.append(engine.add(tokens, prompt(3, 12), lora_request=draw.choice(loras)))
        if draw.random() < 0.1:
            engine.pause()  # All ranks read the same files.
            adapter(tmp_path, draw.choice("1234"), 1, draw.choice([1, 2, 3]))
        if live and draw.random() < 0.02:
            engine.abort(draw.choice(live))
        engine.step()
    engine.run()
    engine.assert_idle()
    assert not engine.workers[0].loras.mixed and engine.workers[0].loras.loads > 10
    assert engine.stats.hit_storage and engine.stats.hit_host
