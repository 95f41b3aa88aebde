"""Recurrent state. Every forward checks that it starts from the state of exactly its prefix."""

import pytest
from deployments import RECURRENT
from scheduled import BLOCK, Engine, traffic
from support import prompt

from hiradix._base.plans.copies import CopyResult
from hiradix._planner.frontends.host_only.copies import OrderedCopies
from hiradix.integrations.vllm._states import StateGroups

A, B = prompt(1, 300), prompt(2, 300)
EVERY = pytest.mark.parametrize("name", RECURRENT)


def start(name, **more):
    layers, options = RECURRENT[name]
    return Engine(layers, **{**options, **more})


@EVERY
@pytest.mark.parametrize("verify", ["off", "raise"])
def test_the_ends_of_a_prompt_and_of_its_answer_are_hit(name, verify):
    engine, answer = start(name, verify=verify), prompt(3, 92)
    engine.serve(A, answer)
    assert engine.host_hit(A) == 288
    assert engine.host_hit(A + answer + prompt(4, 30)) == 384


@EVERY
def test_random_traffic(name):
    engine = start(name, blocks=100, chunk=64, host_memory="4MiB", verify="raise")
    traffic(engine, seed=1, steps=300)


def test_a_load_moves_one_state_of_each_group():
    engine = start("plain")
    engine.serve(A)
    assert engine.host_hit(A) == 288
    assert engine.workers[0].copied()["restore"] == 288 // BLOCK + 3


def test_the_second_fork_leaves_a_state_although_vllm_has_forgotten_the_first():
    engine = start("plain")
    hits = [engine.host_hit(A[:100] + prompt(tag, 200)) for tag in (3, 4, 5)]
    assert (hits, engine.stats.miss_state) == ([0, 0, 96], 96)


def test_turns_that_diverge_early_learn_to_leave_their_state_early():
    engine, history, hits = start("plain", chunk=512), A, []
    for turn in range(5):
        hits.append(engine.host_hit(history + prompt(10 + turn, 40)))
        history = history + prompt(20 + turn, 96)
    assert hits == [0, 0, 288, 480, 576]


def wrong_state():
    return pytest.raises(AssertionError, match="has a wrong state")


def test_a_state_past_the_accepted_tokens_is_not_saved(monkeypatch):
    def turns():
        engine = start("n-gram drafts")
        for length in range(1, 2 * BLOCK):
            answer = prompt(length, length)
            engine.serve(tokens := prompt(100 + length, 40), answer)
            engine.host_hit(tokens + answer + prompt(9, 9))

    def after_the_drafts(states, request, page):
        tables = states._manager.get_blocks(request.request_id).blocks
        return {c: tables[group][-1].block_id for group, c in states._component_of.items()}

    turns()
    monkeypatch.setattr(StateGroups, "in_table", after_the_drafts)
    monkeypatch.setattr(StateGroups, "holds", lambda _, request, page, __: page * BLOCK > 40)
    with wrong_state():
        turns()


def test_a_request_waits_for_the_load_of_its_state(monkeypatch):
    def hit(early):
        engine = start("no attention", delay=8)
        engine.serve(A)
        engine.serve(B)
        for words in engine.workers[0]._words.values():
            words[:] = 0
        worker = engine.workers[0].connector._worker
        finished = worker.executor.finished

        def at_once(direction, wait):
            started = map(CopyResult, [*worker._restoring])
            return started if direction == "restore" else finished(direction)

        if early:
            monkeypatch.setattr(worker.executor, "finished", at_once)
        return engine.host_hit(A)

    assert hit(early=False) == 288
    with wrong_state():
        hit(early=True)


def test_a_states_block_is_kept_until_its_backup_has_read_it(monkeypatch):
    def hit():
        engine = start("no attention", delay=60, blocks=10)
        for tag in range(1, 9):
            engine.add(prompt(tag, 300))
        engine.run()
        engine.set_copies(delay=0)
        return engine.host_hit(A)

    assert hit() == 288
    back_up = OrderedCopies.back_up
    monkeypatch.setattr(
        OrderedCopies, "back_up", lambda c, *a, **k: (back_up(c, *a, **k), c.let_go())
    )
    monkeypatch.setattr("hiradix._transfer.executor.Executor.wait", lambda *_: None)
    with wrong_state():
        hit()
