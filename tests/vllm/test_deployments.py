"""Drafts, compressed KV, chunked attention and parallelism. Every forward checks every byte."""

import pytest
from deployments import DEPLOYMENTS, EAGLE, LLAMA_4, V4
from scheduled import BLOCK, HYBRID, Engine
from support import prompt

from hiradix.integrations.vllm import _server

A = prompt(1, 600)


def start(name, **more):
    layers, options = DEPLOYMENTS[name]
    return Engine(layers, **{**options, **more})


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_a_host_hit_is_as_long_as_vllms_own(name):
    engine, answer = start(name, verify="raise"), prompt(2, 190)
    engine.serve(A, answer)
    local, _ = engine.serve(A)
    assert engine.host_hit(A) == local >= 512
    assert engine.host_hit(A + answer) >= 768


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_damage_on_the_last_rank_is_seen(name):
    engine = start(name)
    engine.serve(A)
    engine.workers[-1].executor.memory.host.bytes[:] = 0
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.host_hit(A)


@pytest.mark.parametrize(
    ("name", "shared", "hit"),
    [
        ("EAGLE", 160, 144),
        ("EAGLE", 161, 160),
        ("MTP of three modules", 162, 144),
        ("MTP of three modules", 163, 160),
    ],
)
def test_a_page_is_shared_only_if_the_tokens_after_it_are(name, shared, hit):
    engine = start(name)
    engine.serve(A)
    assert engine.host_hit(A[:shared] + prompt(2, 40)) == hit


def test_keys_that_do_not_look_ahead_give_the_draft_wrong_kv(monkeypatch):
    key_for = _server.key_for
    monkeypatch.setattr(_server, "key_for", lambda request, name, _: key_for(request, name, 0))
    engine = Engine([*HYBRID, None], **EAGLE)
    engine.serve(A)
    with pytest.raises(AssertionError, match=r"draft.* has wrong KV"):
        engine.host_hit(A[:160] + prompt(2, 40))


def test_a_prompt_shorter_than_the_lookahead_shares_nothing():
    engine = start("MTP of three modules")
    engine.serve(A[:2], A[2:60])
    assert engine.host_hit([*A[:2], 9, *A[3:60]]) == 0
    engine.serve(A[:3], A[3:60])
    assert engine.host_hit(A[:60]) == 48


def test_only_the_state_that_a_hit_can_read_is_copied():
    engine = Engine(V4, layout="BLHNC", blocks=400)
    engine.serve(A)
    (worker,) = engine.workers
    for_a_hit = sum(-(-group.sliding_window_reach // group.block_size) for group in worker.groups)
    assert [group.sliding_window_reach for group in worker.groups].count(0) == 1
    assert engine.host_hit(A) == 512
    assert worker.copied() == {"backup": 2 * (1 + for_a_hit), "restore": 2 + for_a_hit}


@pytest.mark.parametrize(("hit", "of_the_chunk"), [(192, 0), (208, 1), (272, 5)])
def test_a_load_moves_only_the_last_chunk(hit, of_the_chunk):
    engine = Engine(LLAMA_4)
    engine.serve(A)
    assert engine.host_hit(A[: hit + 1]) == hit
    assert engine.workers[0].copied()["restore"] == hit // BLOCK + 3 * of_the_chunk


def test_a_load_waits_for_the_slowest_stage():
    engine = start("unequal stages", delay=0)
    assert [len(group.layer_names) for group in engine.workers[0].groups].count(0) == 2
    engine.workers[-1].set_copies(delay=20)
    engine.serve(A)
    assert engine.host_hit(A) == 592
