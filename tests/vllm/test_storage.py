"""Engines with vLLM's real scheduler that share a folder. Their workers compare every byte."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from deployments import latent
from scheduled import BLOCK, HYBRID, WINDOW, Engine, recurrent, traffic
from vllm.lora.request import LoRARequest

from hiradix import InvalidArgumentError
from hiradix.integrations.vllm._options import parse_options
from hiradix.integrations.vllm._storage import _UPDATES, before_weight_updates

A = list(range(10, 10 + 25 * BLOCK + 3))
HIT = 25 * BLOCK


class StoringEngine(Engine):
    def __init__(self, folder, *layers, storage=None, **options):
        patient = {"url": str(folder), "prefetch_threshold": 32, "prefetch_timeout_base": 60}
        super().__init__(*layers, storage=patient | (storage or {}), **options)

    def step(self):
        super().step()
        if self.planner.storage.pending:
            time.sleep(0.002)  # Or the rig's limit on steps would come before the disk's answer.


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


def test_after_a_reset_of_the_connector_storage_is_off(tmp_path, caplog):
    engine, other = StoringEngine(tmp_path), [5, *A]
    engine.serve(A)
    engine.workers[0].update_weights()
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert [engine.serve(tokens) for tokens in (A, other)] == [(0, 0)] * 2
    assert "storage is off" in caplog.text
    assert [StoringEngine(tmp_path).serve(tokens) for tokens in (A, other)] == [(0, HIT), (0, 0)]


@pytest.mark.parametrize("update", _UPDATES)
def test_an_update_of_the_weights_is_announced_before_it_runs(update, monkeypatch):
    told = []
    worker = type("Worker", (), dict.fromkeys(_UPDATES, lambda _, *a, **k: (len(told), a, k)))
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu_worker", SimpleNamespace(Worker=worker))
    before_weight_updates(lambda: told.append(update))
    assert getattr(worker(), update)(7, name="w") == (1, (7,), {"name": "w"})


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


def test_options(monkeypatch):
    def parse(storage):
        return parse_options({"host_memory": 1 << 20, "storage": storage}, "cpu").storage

    assert parse("/kv").where.url == "/kv"
    for storage, cause in (({"path": "/kv"}, "its options are url"), ({}, "url"), (3, "url")):
        with pytest.raises(InvalidArgumentError, match=cause):
            parse(storage)
    monkeypatch.setenv("HIRADIX_STORAGE", "valkey://:secret@127.0.0.1")
    options = parse({"prefetch_threshold": 7})
    assert options.patience.prefetch_threshold == 7
    assert options.where._password == "secret" and "secret" not in repr(options)
