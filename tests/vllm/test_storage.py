"""Engines with vLLM's real scheduler that share a folder. Their workers compare every byte."""

import threading
import time

import pytest
import torch
from deployments import latent
from scheduled import BLOCK, BLOCK_BYTES, HYBRID, WINDOW, StoringEngine, recurrent, traffic
from support import prompt
from vllm.lora.request import LoRARequest

from hiradix import InvalidArgumentError
from hiradix._storage.url import StoreUrl
from hiradix.integrations.vllm._options import parse_options

A = list(range(10, 10 + 25 * BLOCK + 3))
HIT = 25 * BLOCK


DEPLOYMENTS = {
    "hybrid": ((), {}),
    "packed, with the canary": ((), {"pack": True, "verify": "raise"}),
    "two ranks": ((), {"ranks": 2}),
    "a pipeline": ((), {"stages": [2, 4]}),
    "overlap": ((), {"overlap": True}),
    "a draft": (((*HYBRID, None),), {"drafts": 2, "lookahead": 1}),
    "recurrent state": (((recurrent(), None, recurrent(), None),), {}),
    "only windows": (((WINDOW, WINDOW),), {}),
}


@pytest.mark.parametrize(("layers", "options"), DEPLOYMENTS.values(), ids=DEPLOYMENTS)
def test_a_second_engine_hits_what_the_first_computed(tmp_path, layers, options):
    first, second = (StoringEngine(tmp_path, *layers, **options) for _ in range(2))
    assert first.serve(A) == (0, 0)
    assert second.serve(A) == (0, HIT)
    assert (second.stats.hit_storage, second.stats.hit_host) == (HIT, 0)
    assert second.host_hit(A) == second.stats.hit_host == HIT
    assert first.stats.storage_errors == second.stats.storage_errors == 0


def test_traffic_that_another_engine_has_had(tmp_path):
    first, second = (StoringEngine(tmp_path, host_memory="6MiB", overlap=True) for _ in range(2))
    traffic(first, 1, 300)
    for turn in first.turns.values():
        second.serve(turn.request.prompt_token_ids, cache_salt=turn.request.cache_salt)
    assert second.stats.hit_storage > second.stats.prompt_tokens / 10
    assert not first.stats.storage_errors + second.stats.storage_errors


@pytest.mark.slow
def test_identical_workers_store_one_copy(tmp_path):
    layers = [latent(None, BLOCK, 576, torch.bfloat16, max_tp_shards=1)] * 2
    engine = StoringEngine(tmp_path, layers, ranks=2, remote=True)
    try:
        engine.serve(A)
        engine.planner.flush()
        assert engine.host_hit(A) == engine.stats.hit_storage == HIT
    finally:
        for worker in engine.workers:
            worker.stop()
    assert 1 <= engine.stats.storage_write_bytes / (HIT * 2 * 576 * 2) < 1.01


@pytest.mark.parametrize("asked_before", [False, True])
def test_a_preempted_request_that_has_left_the_host_returns_from_storage(tmp_path, asked_before):
    sizes = {"blocks": 48, "host_memory": 128 * BLOCK_BYTES}
    engine = StoringEngine(tmp_path, (None, None), scheduling={"policy": "priority"}, **sizes)
    patient = engine.add(A, prompt(2, 200), priority=1)
    engine.run(lambda: patient.request.num_output_tokens and not engine.planner.storage_pending)
    urgent = engine.add(prompt(3, 300), prompt(4, 300))
    engine.run(lambda: patient.request.num_preemptions)
    if asked_before:  # vLLM asks with every step, while the GPU has no room for the request.
        engine.run(lambda: urgent.request.num_output_tokens > 150)
    for seed in range(5, 13):
        engine.add(prompt(seed, 600), prompt(4, 3))
    engine.run(lambda: patient.request.num_computed_tokens)
    assert patient.request.num_computed_tokens >= HIT
    assert engine.stats.storage_read_bytes >= 25 * BLOCK_BYTES
    engine.run()
    engine.assert_idle()


def test_vllms_metrics_say_that_the_disk_served(tmp_path):
    StoringEngine(tmp_path).serve(A)
    engine = StoringEngine(tmp_path)
    connector, seen = engine.scheduler.connector, []
    sources = connector.get_external_cache_hit_sources
    connector.get_external_cache_hit_sources = lambda *a: seen.append(sources(*a)) or seen[-1]
    engine.serve(A)
    engine.host_hit(A)
    assert [found for found in seen if found] == [{"disk": HIT}, {"host": HIT}]


def test_other_salts_tags_and_adapters_miss(tmp_path):
    lora = {"lora_request": LoRARequest("a", 1, "/a")}
    first = StoringEngine(tmp_path)
    first.serve(A)
    written = first.stats.storage_write_bytes
    first.serve(A, **lora)
    assert first.stats.storage_write_bytes == written
    assert StoringEngine(tmp_path).serve(A, cache_salt="x") == (0, 0)
    assert StoringEngine(tmp_path).serve(A, **lora) == (0, 0)
    assert StoringEngine(tmp_path, storage={"model": "other"}).serve(A) == (0, 0)


@pytest.mark.parametrize("abort", [False, True])
def test_a_request_does_not_outwait_its_deadline_or_its_abort(tmp_path, abort):
    StoringEngine(tmp_path).serve(A)
    patience = {"prefetch_timeout_base": 60 if abort else 0.2, "timeout": 120}
    engine, gate = StoringEngine(tmp_path, storage=patience), threading.Event()
    store = engine.workers[0].connector._worker.storage.store
    store.get = lambda *arguments, get=store.get: gate.wait(60) and get(*arguments)
    turn = engine.add(A)
    engine.run(lambda: engine.planner.storage.fetches.reading)
    if abort:
        engine.abort(turn)
    engine.run(turn.request.is_finished)
    assert engine.planner.storage.fetches.reading and not engine.stats.hit_storage
    gate.set()
    engine.run()
    engine.assert_idle()
    assert engine.planner.capacity().host.held == 0


def test_the_ttl_reaches_the_host_and_the_store_but_not_the_identity(tmp_path):
    StoringEngine(tmp_path).serve(A)
    engine, now = StoringEngine(tmp_path, ttl="1h"), time.monotonic()
    assert engine.serve(A) == (0, HIT)
    assert engine.workers[0].connector.worker.storage.store.settings.ttl == 3600
    for seconds, from_the_host in ((3000, HIT), (6000, 2 * HIT), (10_000, 2 * HIT)):
        engine.frontend._clock = lambda seconds=seconds: now + seconds
        engine.host_hit(A, reset=False)
        assert engine.stats.hit_host == from_the_host


def test_options(monkeypatch):
    def parse(storage):
        return parse_options({"host_memory": 1 << 20, "storage": storage}, "cpu")

    assert parse("/kv").storage.url == "/kv"
    for storage, cause in (({"path": "/kv"}, "its options are url"), ({}, "url"), (3, "url")):
        with pytest.raises(InvalidArgumentError, match=cause):
            parse(storage)
    for url in ("valkey://:secret@127.0.0.1", "valkey://127.0.0.1?password=secret"):
        with pytest.raises(InvalidArgumentError, match="set HIRADIX_STORAGE") as refusal:
            parse(url)
        assert "secret" not in str(refusal.value)
    monkeypatch.setenv("HIRADIX_STORAGE", "valkey://:secret@127.0.0.1")
    options = parse({"prefetch_threshold": 7})
    assert options.patience.prefetch_threshold == 7
    assert StoreUrl(options.storage.url).secrets == ["secret"] and "secret" not in repr(
        vars(options)
    )
