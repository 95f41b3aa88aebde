"""Weights that change while an engine runs. Its workers compare every byte that they read."""

import logging

import pytest
from scheduled import BLOCK_BYTES, HYBRID, Engine, StoringEngine, deployments, traffic
from support import prompt
from vllm.lora.request import LoRARequest

A, B, HIT = prompt(1, 300), prompt(2, 300), 288


def behind_vllms_back(engine, **reset):
    """As a trainer in the engine's process loads weights. Only one rank's differ."""
    engine.workers[-1].update_weights()
    assert engine.scheduler.reset_prefix_cache(**reset)


def after_the_reset(engine):
    assert engine.scheduler.reset_prefix_cache()
    engine.step()
    engine.pause()
    engine.workers[-1].update_weights()


UPDATES = {
    "a plain reset": behind_vllms_back,
    "a reset of the connector": lambda engine: behind_vllms_back(engine, reset_connector=True),
    "a reset first": after_the_reset,
    "a call of the workers, with no reset": Engine.update_weights,
}


@deployments
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_each_weights_get_their_own_kv_from_every_tier(tmp_path, layers, options, update):
    def start():
        return StoringEngine(tmp_path, *layers, **options)

    engine = start()
    engine.serve(A)
    update(engine)
    assert [engine.serve(A), engine.serve(B)] == [(0, 0)] * 2
    assert engine.frontend.capacity().storage_on

    update(later := start())
    assert later.serve(B) == (0, HIT)
    first = start()
    assert [first.serve(A), first.serve(B)] == [(0, HIT), (0, 0)]


def test_a_write_that_is_planned_as_the_answer_comes_is_not_stored_for_the_new_weights(tmp_path):
    engine = StoringEngine(tmp_path)
    worker, held = engine.workers[0].connector._worker, []
    results, turn = worker.storage_results, engine.add(A)
    engine.run(lambda: engine.stats.requests)
    # The store says what it lacks, but that is reported only together with the new digest.
    worker.storage_results = lambda: held.extend(results()) or []
    engine.run(lambda: turn.request.is_finished() and held and not engine.planner.copies_in_flight)
    engine.update_weights()
    worker.storage_results = lambda: [*(held.pop() for _ in held[:]), *results()]
    engine.serve(B)
    assert engine.serve(A) == (0, 0)


def test_unchanged_weights_keep_every_tier(tmp_path):
    StoringEngine(tmp_path).serve(B)
    engine = StoringEngine(tmp_path)
    engine.serve(A)
    engine.call_workers("version")
    assert engine.serve(A) == (HIT, 0)
    assert engine.host_hit(A) == engine.stats.hit_host == HIT
    assert engine.host_hit(B) == engine.stats.hit_storage == HIT


def test_the_gauge_and_the_log_follow_the_weights(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "vllm.hiradix"):
        engine = StoringEngine(tmp_path, overlap=True)
        engine.update_weights()
        engine.add(A)
        engine.step()
        assert not engine.frontend.capacity().storage_on
        engine.run()
    assert engine.frontend.capacity().storage_on
    before, after = (line.split() for line in caplog.messages if "fingerprint" in line)
    assert [before[i - 1] for i, word in enumerate(before) if word != after[i]] == [
        "fingerprint",
        "weights",
    ]


@deployments
@pytest.mark.parametrize("refused_reset", [False, True])
def test_what_a_running_request_goes_on_to_compute_is_never_hit(
    tmp_path, layers, options, refused_reset
):
    engine = StoringEngine(tmp_path, *layers, **options)
    turn = engine.add(A, prompt(3, 100))
    engine.run(lambda: turn.request.num_output_tokens > 1)
    engine.update_weights()
    assert not (refused_reset and engine.scheduler.reset_prefix_cache())
    same = engine.add(A)
    engine.run()
    assert same.prefill.num_local_cached_tokens == same.prefill.num_external_cached_tokens == 0
    assert sum(engine.serve(turn.script)) == HIT


def test_a_load_whose_request_was_aborted_leaves_no_former_kv_in_vllms_cache():
    engine = Engine(delay=8)
    engine.serve(A)
    engine.empty_device()
    turn = engine.add(A)
    engine.run(lambda: engine.frontend.loads)
    engine.abort(turn)
    engine.update_weights()
    engine.serve(B)
    assert engine.serve(A) == (0, 0)


def test_a_readiness_probe_costs_no_digest():
    engine = Engine()
    engine.workers[0].has_incomplete_weight_update = bool
    engine.call_workers("has_incomplete_weight_update")
    assert not engine.frontend.in_doubt


def test_a_reset_drops_adapters_from_the_host_although_the_model_is_unchanged():
    engine, lora = Engine(), {"lora_request": LoRARequest("a", 1, "/a")}
    engine.serve(A, **lora)
    engine.serve(A)
    assert [engine.host_hit(A, **lora), engine.host_hit(A)] == [0, HIT]


@pytest.mark.parametrize("by_request", [False, True])
def test_an_adapter_that_is_reloaded_bypasses_the_host_until_a_reset(by_request):
    """vLLM's own cache keeps the former weights' KV until then."""
    engine, adapter = Engine(), LoRARequest("a", 1, "/a")
    engine.add_lora(adapter)
    engine.serve(A, lora_request=adapter)
    assert engine.planner.capacity().host.evictable
    if by_request:
        engine.serve(B, lora_request=LoRARequest("a", 1, "/a", load_inplace=True))
    else:
        engine.add_lora(adapter)
    engine.serve(A, lora_request=adapter)
    assert not engine.planner.capacity().host.evictable
    assert engine.host_hit(A, lora_request=adapter) == 0
    assert engine.planner.capacity().host.evictable


def test_kv_from_what_the_former_encoder_made_of_an_image_is_not_saved():
    def saves(image):
        engine.serve(A, media={3: image})
        return engine.host_hit(A, media={3: image}) == HIT

    engine = Engine()
    engine.scheduler.encoder_cache_manager.cached["old"] = set()
    assert saves("old")
    behind_vllms_back(engine)
    assert [saves("old"), saves("new")] == [False, True]
    engine.scheduler.reset_encoder_cache()
    assert engine.scheduler.reset_prefix_cache()
    assert saves("old")


@deployments
def test_random_traffic_with_updates(tmp_path, layers, options):
    host = len(layers[0] if layers else HYBRID) * 30 * BLOCK_BYTES
    sizes = {"blocks": 100, "chunk": 64, "host_memory": host}
    engine = StoringEngine(tmp_path, *layers, **sizes, **options)
    traffic(engine, seed=1, steps=400, update_every=45)
    assert engine.workers[0].version() > 1 and engine.stats.storage_writes
