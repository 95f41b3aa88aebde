"""Slow and failed copies, aborts, preemption and resets, under vLLM's real scheduler."""

import pytest
import torch
from deployments import DEPLOYMENTS
from fake_model import WILD
from scheduled import BLOCK_BYTES, HYBRID, WINDOW, Engine, layer, traffic
from support import prompt
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from hiradix import CorruptionError

A, B = prompt(1, 300), prompt(2, 300)
OVERLAP = pytest.mark.parametrize("overlap", [False, True])


def loading(engine, tokens):
    """A request whose restore has started."""
    engine.empty_device()
    turn = engine.add(tokens)
    engine.step()
    assert turn.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    return turn


def test_other_requests_run_while_one_loads():
    engine = Engine(delay=30)
    engine.serve(A)
    waiting, other = loading(engine, A), engine.add(B, prompt(3, 10))
    engine.run(until=other.request.is_finished)
    assert waiting.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.run()
    assert waiting.prefill.num_external_cached_tokens == 288
    engine.assert_idle()


@pytest.mark.parametrize("pinned", [True, False])
def test_blocks_that_vllm_frees_outlive_their_backup(pinned, monkeypatch):
    engine = Engine(delay=20, blocks=64)
    if not pinned:  # The control: without the pins, later chunks overwrite the sources.
        monkeypatch.setattr(engine.connector._device, "retain", lambda _: list)
    engine.serve(prompt(1, 500))
    assert engine.preemptions == 0
    if pinned:
        assert engine.host_hit(prompt(1, 130)) == 128
    else:
        with pytest.raises(AssertionError, match="wrong KV"):
            engine.host_hit(prompt(1, 130))


def test_a_hit_on_a_backup_in_flight_is_asked_for_again():
    engine = Engine(delay=20)
    engine.run(until=engine.add(A).request.is_finished)
    assert engine.scheduler.reset_prefix_cache()
    turn = engine.add(A)
    assert engine.scheduler.connector.get_num_new_matched_tokens(turn.request, 0) == (None, False)
    engine.run()
    assert turn.prefill.num_external_cached_tokens == 288


@OVERLAP
def test_a_preempted_request_resumes_from_the_host(overlap):
    engine = Engine(blocks=72, chunk=64, overlap=overlap, verify="raise")
    turns = [engine.add(prompt(tag, 60), prompt(9, 500)) for tag in range(3)]
    engine.run()
    assert engine.preemptions and engine.stats.restores
    assert all(list(turn.request.all_token_ids) == turn.script for turn in turns)
    engine.assert_idle()


@OVERLAP
def test_an_abort_during_a_load_frees_its_blocks_only_afterwards(overlap):
    engine = Engine(delay=10, blocks=80, overlap=overlap)
    engine.serve(A)
    backups = engine.stats.backups
    engine.abort(loading(engine, [*A, *B[:100]]))
    assert engine.stats.backups == backups and not engine.frontend._copies._orders
    engine.serve(B, prompt(3, 30))
    assert engine.host_hit([*A, *B[:100]]) == 288


def test_an_abort_during_another_connectors_load_saves_nothing(monkeypatch):
    engine = Engine()
    connector = engine.scheduler.connector
    admit = connector.update_state_after_alloc
    monkeypatch.setattr(connector, "get_num_new_matched_tokens", lambda *_: (288, True))
    monkeypatch.setattr(connector, "update_state_after_alloc", lambda *ours: admit(*ours[:2], 0))
    engine.abort(loading(engine, A))
    assert not engine.frontend.busy


@OVERLAP
def test_an_abort_in_mid_prefill_keeps_what_was_computed(overlap):
    engine = Engine(overlap=overlap)
    turn = engine.add(A)
    engine.step()
    engine.abort(turn)
    engine.run()
    assert engine.host_hit(A) == 128


def test_only_a_request_with_a_host_hit_asks_for_an_early_load():
    engine = Engine()
    engine.serve(A)
    requests = [engine.add(tokens).request for tokens in (A, B)]
    assert list(map(engine.scheduler.connector.may_load_async, requests)) == [True, False]


def test_a_failed_backup_is_no_hit():
    engine = Engine(ranks=2)
    engine.workers[1].set_copies(failing="backup")
    engine.serve(A)
    engine.set_copies(failing=None)
    assert engine.stats.failed_copies
    assert [engine.host_hit(A), engine.host_hit(A)] == [0, 288]


@OVERLAP
def test_a_load_that_fails_on_one_rank_is_recomputed(overlap):
    engine = Engine(ranks=2, overlap=overlap)
    engine.serve(A)
    engine.workers[0].set_copies(delay=9)
    engine.workers[1].set_copies(failing="restore")
    engine.host_hit(A)
    assert (engine.stats.failed_copies, engine.stats.restores) == (1, 0)
    engine.set_copies(failing=None)
    assert engine.host_hit(A) == 288


def test_with_vllms_default_policy_a_failed_load_fails_its_request():
    engine = Engine(policy="fail")
    engine.serve(A)
    engine.set_copies(failing="restore")
    turn = loading(engine, A)
    engine.run()
    assert turn.request.status == RequestStatus.FINISHED_ERROR
    assert engine.host_hit(A) == 0


def test_the_canary_turns_damage_into_a_miss(caplog):
    engine = Engine(ranks=2, verify="log")
    engine.serve(A)
    engine.workers[1].damage_host()
    engine.host_hit(A)
    assert engine.stats.violations == 1
    assert "buffer 'model.layers.2.attn' is damaged" in caplog.text and "rank 1" in caplog.text
    assert (engine.host_hit(A), engine.stats.violations) == (288, 1)


def test_the_canary_can_stop_the_engine():
    engine = Engine(verify="raise")
    engine.serve(A)
    engine.workers[0].damage_host()
    turn = loading(engine, A)
    with pytest.raises(CorruptionError, match="expected 0"):
        engine.run()
    assert not turn.request.output_token_ids


def test_the_canary_finds_a_restore_of_other_pages():
    engine = Engine(verify="raise")
    engine.serve(A[:100])
    engine.serve(B[:100])
    (root,) = engine.planner.radix.roots.values()
    a, b = (node.parts[0] for node in root.children.values())
    a.host, b.host = b.host, a.host
    with pytest.raises(CorruptionError, match="belongs to other tokens"):
        engine.host_hit(A[:100])


SHARING = {
    "a block shorter than a page": [(A[:40], None), (A[:16] + B[:24], None)],
    "an adapter with a new id": [(A[:40], LoRARequest("x", id_, "path")) for id_ in (1, 2)],
}


@pytest.mark.parametrize("case", SHARING)
def test_a_block_that_vllm_shares_between_two_pages_raises_no_alarm(case):
    engine = Engine([layer(WINDOW, num_kv_heads=2), layer(None)], delay=9, verify="raise")
    for tokens, lora in SHARING[case]:
        engine.serve(tokens, lora_request=lora)
    assert engine.scheduler.reset_connector_cache()
    engine.serve([1, 2])  # This one waits for the workers' digests.
    for tokens, lora in SHARING[case]:  # Both hit in vLLM's cache, and are saved in one step.
        engine.add(tokens, lora_request=lora)
    engine.run()
    hits = [engine.host_hit(text, reset=False, lora_request=lora) for text, lora in SHARING[case]]
    assert hits == [32, 32]


def test_a_page_that_overflows_on_one_rank_is_a_hit():
    engine, tokens = Engine(ranks=3, pack=True, verify="raise"), [*A[:200], WILD, *A[201:]]
    engine.serve(B)
    assert engine.stats.packed_pages and engine.host_hit(B) == 288
    engine.serve(tokens)
    assert engine.stats.spilled_pages == 3
    assert engine.host_hit(tokens) == 288


@OVERLAP
def test_a_reset_under_running_requests_leaves_nothing_of_the_old_weights(overlap):
    engine = Engine(delay=8, overlap=overlap)
    engine.serve(B)
    turn = engine.add(A, prompt(3, 100))
    engine.run(until=lambda: turn.request.num_output_tokens > 1)
    engine.pause()
    assert engine.frontend.busy
    engine.workers[0].update_weights()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.run()
    assert [engine.host_hit(B), engine.host_hit(turn.script)] == [0, 384]


def test_what_a_request_computes_after_a_reset_of_the_host_alone_is_not_saved():
    engine = Engine()
    turn = engine.add(A, prompt(3, 100))
    engine.run(until=lambda: turn.request.num_output_tokens > 1)
    assert engine.scheduler.reset_connector_cache()
    before = engine.workers[0].copied()
    engine.run()
    engine.assert_idle()
    assert engine.workers[0].copied() == before
    assert engine.host_hit(turn.script) == 0


def test_a_reset_of_vllms_cache_succeeds_during_backups_and_does_not_spoil_them():
    engine, answer = Engine(delay=500, blocks=72), prompt(3, 21)
    engine.run(until=engine.add(A, answer).request.is_finished)
    assert engine.frontend._copies._orders, "the last backup has not even been sent"
    engine.set_copies(delay=2)
    assert engine.host_hit(B) == 0
    assert engine.host_hit(A + answer) == 320


def test_where_vllm_zeroes_blocks_such_a_reset_empties_the_host():
    engine = Engine([layer(None), layer(WINDOW, dtype=torch.float16)], delay=50)
    engine.serve(A)
    assert engine.host_hit(A) == 288
    engine.run(until=engine.add(B).request.is_finished)
    assert engine.host_hit(B) == 0


SETUPS = {
    "plain": (HYBRID, {}),
    "overlap, packed": (HYBRID, {"overlap": True, "pack": True}),
    "drafts, two ranks": (HYBRID, {"overlap": True, "drafts": 2, "ranks": 2, "verify": "raise"}),
    "two FULL groups": ([None, None, 40], {"overlap": True, "blocks": 160}),
    "two block sizes": ([layer(WINDOW), layer(None, num_kv_heads=2)], {"verify": "raise"}),
    "only SWA": ([WINDOW, 40], {"blocks": 60}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_random_traffic(setup):
    layers, options = SETUPS[setup]
    host = len(layers) * 30 * BLOCK_BYTES
    engine = Engine(layers, **{"blocks": 100, "chunk": 64, "host_memory": host, **options})
    traffic(engine, seed=1, steps=500)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_random_traffic_on_large_deployments(name):
    layers, options = DEPLOYMENTS[name]
    common = {"chunk": 64, "host_memory": "6MiB", "verify": "raise"}
    blocks = 120 if "V4" in name else 24 if name in ("DSA", "context parallelism") else 100
    traffic(Engine(layers, **common | options | {"blocks": blocks}), seed=1, steps=300)


def test_workers_in_other_processes():
    options = {"overlap": True, "pack": True, "verify": "raise", "host_memory": 160 * BLOCK_BYTES}
    engine = Engine(ranks=2, remote=True, blocks=100, chunk=64, **options)
    try:
        traffic(engine, seed=2, steps=300)
    finally:
        for worker in engine.workers:
            worker.stop()
    assert [worker.process.exitcode for worker in engine.workers] == [0, 0]
