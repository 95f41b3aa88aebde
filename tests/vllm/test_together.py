"""Requests that load at the same time: all of them finish, and they share what they can.

Every forward checks every byte that it reads.
"""

import random
from itertools import count

import pytest
import torch
from scheduled import HYBRID, WINDOW, Engine, layer
from support import prompt
from vllm.v1.request import RequestStatus

P = prompt(1, 800)
WINDOWS = 4 + 4
"""The blocks of a window in both SWA groups of `HYBRID`."""
PRIORITY = {"policy": "priority"}
SCHEDULERS = pytest.mark.parametrize(
    "options",
    [
        {},
        {"overlap": True},
        {"scheduling": PRIORITY},
        {"scheduling": {"max_num_inflight_kv_loads": 4}},
    ],
    ids=["plain", "overlap", "priority", "early loads"],
)


def on_host(prompts, *layers, **options):
    engine = Engine(*layers, **{"delay": 3, "verify": "raise", **options})
    for tokens in prompts:
        engine.serve([*tokens, 5])
    engine.empty_device()
    engine.workers[0].set_copies(pages={"backup": 0, "restore": 0})
    return engine


def add_all(engine, prompts, answer=8):
    """Later requests have the higher priority."""
    return [engine.add(tokens, prompt(9, answer), priority=-i) for i, tokens in enumerate(prompts)]


def finish(engine, turns):
    """Returns the tokens that each request got from vLLM's cache and from the host."""
    engine.run()
    engine.assert_idle()
    assert all(list(turn.request.all_token_ids) == turn.script for turn in turns)
    return [
        (t.prefill.num_local_cached_tokens, t.prefill.num_external_cached_tokens) for t in turns
    ]


def loaded(engine):
    return engine.workers[0].copied()["restore"]


def is_loading(turn):
    return turn.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


@SCHEDULERS
def test_hits_that_fit_alone_but_not_together_all_finish(options):
    hits = [prompt(tag, 496) for tag in range(1, 5)]
    engine = on_host(hits, blocks=90, **options)
    turns = add_all(engine, [prompt(8, 600), *(hit + prompt(7, 104) for hit in hits)])
    assert finish(engine, turns) == [(0, 0), *[(0, 496)] * 4]
    assert (engine.preemptions, loaded(engine)) == (0, 4 * (31 + WINDOWS))


def test_hits_that_fit_together_load_together():
    hits = [prompt(tag, 160) for tag in range(1, 5)]
    engine = on_host(hits)
    turns = add_all(engine, [[*hit, 6] for hit in hits])
    engine.step()
    assert all(map(is_loading, turns))
    assert finish(engine, turns) == [(0, 160)] * 4


def test_short_loads_do_not_overtake_one_that_waits_for_room():
    hits = [prompt(1, 320), prompt(2, 640), prompt(3, 32)]
    engine = on_host(hits, blocks=90)
    turns = add_all(engine, [[*hit, 6] for hit in hits])
    engine.step()
    assert list(map(is_loading, turns)) == [True, False, False]
    assert finish(engine, turns) == [(0, 320), (0, 640), (0, 32)]


@SCHEDULERS
def test_a_request_whose_load_failed_has_room_to_compute_instead(options):
    hits = [prompt(tag, 400) for tag in (1, 2)]
    engine = on_host(hits, blocks=76, **options)
    engine.set_copies(failing="restore")
    turns = add_all(engine, [[*hit, 6] for hit in hits])
    engine.step()
    engine.set_copies(failing=None)
    finish(engine, turns)
    assert engine.stats.failed_copies == engine.stats.restores == 1


def test_a_failed_load_is_not_held_against_its_own_reservation():
    engine = on_host([P[:400]], [None, None], blocks=60, verify="log", host_memory="4MiB")
    host = engine.workers[0].executor.memory.host.bytes
    before = torch.as_tensor(host).clone()
    engine.host_hit([*P, 5])
    engine.empty_device()
    # Damage the second half, so that the host still has a long hit after the failure.
    host[int((torch.as_tensor(host) != before).nonzero()[0])] ^= 1
    finish(engine, add_all(engine, [[*P, 6]]))
    assert engine.stats.violations == 1


@SCHEDULERS
@pytest.mark.parametrize("suffix", [10, 100])
def test_a_shared_prefix_is_loaded_once(options, suffix):
    engine = on_host([P], blocks=300, **options)
    turns = add_all(engine, [P + prompt(2 + i, suffix) for i in range(6)])
    assert sorted(finish(engine, turns)) == [(0, 800), *[(800, 0)] * 5]
    assert loaded(engine) == 50 + WINDOWS


MODELS = {
    # The blocks for the prefix with both branches, of 320 and 160 tokens each, and two windows.
    "hybrid": (HYBRID, 40 + 2 * WINDOWS),
    "only FULL": ([None, None], 40),
    "only SWA": ([WINDOW, 40], 2 * (4 + 3)),
    "two FULL groups": ([None, None, 40], 2 * 40 + 2 * 3),
    "two block sizes": ([layer(WINDOW), layer(None, num_kv_heads=2)], 20 + 2 * 4),
}


@pytest.mark.parametrize("model", MODELS)
def test_branches_load_their_common_part_once(model):
    layers, blocks = MODELS[model]
    hits = [P[:320] + prompt(tag, 160) for tag in (2, 3)]
    engine = on_host(hits, layers, blocks=300)
    turns = add_all(engine, [hit + prompt(4, 50) for hit in hits])
    assert finish(engine, turns) == [(0, 480), (0, 480) if model == "only SWA" else (320, 160)]
    assert loaded(engine) == blocks


def test_a_hit_inside_a_longer_one_loads_only_its_last_window():
    engine = on_host([P[:400], P])
    turns = add_all(engine, [[*P, 6], [*P[:400], 6]])
    assert finish(engine, turns) == [(0, 800), (336, 64)]
    assert loaded(engine) == 50 + WINDOWS + 4 + WINDOWS


def test_other_salts_do_not_wait_for_a_load():
    engine = Engine()
    for salt in "ab":
        engine.serve(P[:100], cache_salt=salt)
    engine.empty_device()
    turns = [engine.add(P[:100], cache_salt=salt) for salt in "ab"]
    engine.step()
    assert all(map(is_loading, turns))
    assert finish(engine, turns) == [(0, 96)] * 2


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("aborted", [0, 1], ids=["the loading request", "a waiting one"])
def test_a_shared_load_serves_the_others_after_an_abort(overlap, aborted):
    engine = on_host([P], overlap=overlap)
    turns = add_all(engine, [P + prompt(2 + i, 40) for i in range(3)])
    engine.step()
    assert list(map(is_loading, turns)) == [True, False, False]
    engine.abort(turns.pop(aborted))
    assert list(map(sum, finish(engine, turns))) == [800, 800]
    assert loaded(engine) == 50 + WINDOWS


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_shared_load_that_fails_on_one_rank_reaches_nobody(policy):
    engine = on_host([P[:320]], ranks=2, policy=policy)
    engine.workers[1].set_copies(failing="restore")
    first, *others = add_all(engine, [P[:320] + prompt(2 + i, 10) for i in range(3)])
    assert [host for _, host in finish(engine, others)] == [0, 0]
    assert (first.request.status == RequestStatus.FINISHED_ERROR) == (policy == "fail")
    assert engine.stats.failed_copies == 1


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted_requests_share_a_load_too(overlap):
    engine = on_host([P[:320]], overlap=overlap)
    turns = add_all(engine, [P[:320] + prompt(2 + i, 10) for i in range(3)], answer=5)
    engine.run(until=lambda: all(turn.request.num_output_tokens for turn in turns))
    engine.pause()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    finish(engine, turns)
    assert [turn.request.num_preemptions for turn in turns] == [1, 1, 1]
    assert loaded(engine) == 2 * (20 + WINDOWS)


# Each pool holds the longest request, of 600 tokens, and little more.
TIGHT = {
    "plain": (HYBRID, {"blocks": 68}),
    "overlap, drafts": (HYBRID, {"blocks": 84, "overlap": True, "drafts": 2}),
    "priority": (HYBRID, {"blocks": 68, "scheduling": PRIORITY}),
    "priority, overlap, early loads": (
        HYBRID,
        {"blocks": 84, "overlap": True, "scheduling": {**PRIORITY, "max_num_inflight_kv_loads": 3}},
    ),
    "only FULL, two ranks": ([None], {"blocks": 42, "ranks": 2}),
    "only SWA": ([WINDOW, 40], {"blocks": 28}),
    "two FULL groups": ([None, None, 40], {"blocks": 92}),
    "two block sizes": ([layer(WINDOW), layer(None, num_kv_heads=2)], {"blocks": 36}),
}


@pytest.mark.parametrize("setup", TIGHT)
def test_bursts_of_random_requests_all_finish_in_a_tight_pool(setup, seed=0):
    layers, options = TIGHT[setup]
    draw = random.Random(f"{setup} {seed}")
    hits = [prompt(tag, 400) for tag in (1, 2, 3, 4)]
    hits += [hit[: draw.randrange(50, 350)] + prompt(5, 50) for hit in hits[:2]]
    engine, tags = on_host(hits, layers, **options), count(10)

    def request():
        hit = draw.choice([*hits, []])[: draw.randint(200, 450)]
        tokens = hit + prompt(next(tags), draw.choice([1, 30, 130, 170]))
        answer = prompt(9, draw.choice([1, 1, 3, 3, 20]))
        return engine.add(tokens, answer, priority=draw.randrange(3))

    for _ in range(10):
        engine.empty_device()
        turns = [request() for _ in range(4)]
        for _ in range(10):
            failing = "restore" if draw.random() < 0.15 else None
            draw.choice(engine.workers).set_copies(delay=draw.randrange(4), failing=failing)
            engine.step()
            if draw.random() < 0.1:
                turns.append(request())
            if draw.random() < 0.05:
                engine.abort(turns.pop(draw.randrange(len(turns))))
        engine.set_copies(failing=None)
        finish(engine, turns)
    assert engine.stats.restores >= 10
