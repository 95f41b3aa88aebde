"""The trace that the connector records under vLLM's real scheduler."""

from itertools import product

import pytest
from recorded import Chats, lines, replayed, requests_in
from scheduled import BLOCK, BLOCK_BYTES, HYBRID, Engine, _engine_config, recurrent

from hiradix import InvalidArgumentError


def stop(engine):
    engine.scheduler.connector.shutdown()


def run(engine, chats, turns, together=4):
    """Returns the hit rate as vLLM counts it."""
    running, hits, tokens = {}, 0, 0
    while turns or running:
        if turns and len(running) < together:
            chat, prompt, answer = chats.next_turn()
            running[engine.add(prompt, answer)], turns = chat, turns - 1
        engine.step()
        for turn in [turn for turn in running if turn.request.is_finished()]:
            chats.end_turn(running.pop(turn), turn.script)
            hits += turn.prefill.num_local_cached_tokens + turn.prefill.num_external_cached_tokens
            tokens += turn.request.num_prompt_tokens
    engine.run()
    return hits / tokens


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


MODELS = {"windows": HYBRID, "full": (None, None), "state": (recurrent(), None, None)}
CASES = list(product(MODELS, (0.5, 1, 2), (4, 20)))  # Of 20 requests, 12 wait.
QUICK = "windows", 2, 20


@pytest.mark.parametrize(
    ("name", "host", "together"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case != QUICK)) for case in CASES],
)
def test_the_replay_is_within_one_point(name, host, together, path):
    """The host has `host` times the bytes of vLLM's own cache."""
    blocks = 1000 if name != "full" else 500
    size = int(host * blocks * BLOCK_BYTES) // (2 if name == "state" else 1)
    engine = Engine(MODELS[name], blocks=blocks, host_memory=size, record=str(path))
    # With a queue and a small host, a few hundred requests are a point and a half off either way.
    turns = 4000 if host <= 1 and together == 20 else 800
    live = run(engine, Chats(250, longest=400), turns, together)
    stop(engine)
    stats, result = engine.stats, replayed(path)
    assert min(stats.hit_device, stats.host_evicted_pages) > 0 and (stats.hit_host or host < 2)
    assert (result["requests"], result["prompt_tokens"]) == (turns, stats.prompt_tokens)
    assert result["hit_rate"] == pytest.approx(live, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"drafts": 2, "lookahead": 1}])
def test_a_preempted_request_is_one_record_with_its_whole_answer(options, path):
    engine = Engine((None, None, None), blocks=24, record=str(path), **options)
    turns = [engine.add(range(n * 1000, n * 1000 + 40 + n), range(10, 130)) for n in range(4)]
    engine.run(until=lambda: engine.scheduler.waiting and engine.preemptions > 1)
    engine.abort(aborted := next(t for t in turns if t.request.status.name == "PREEMPTED"))
    engine.run()
    assert not engine.planner.recorder._open
    stop(engine)
    for turn, record in zip(turns, requests_in(path), strict=True):
        assert record["input_length"] == turn.request.num_prompt_tokens
        cached = record["input_length"] + record["output_length"]
        assert len(record["hash_ids"]) == cached // BLOCK
        if turn is not aborted:  # The last token has no KV.
            assert cached // BLOCK >= (len(turn.script) - 1 - options.get("lookahead", 0)) // BLOCK
            assert options or cached // BLOCK == (len(turn.script) - 1) // BLOCK


def test_salts_and_a_reset_are_recorded(path):
    engine = Engine(record=str(path), ranks=2)
    for salt in "aab":
        engine.serve(range(40), cache_salt=salt)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.serve(range(40), cache_salt="a")
    stop(engine)
    setting = lines(path)[0]["setting"]
    assert (setting["ranks"], setting["host_bytes"]) == (2, 64 << 20)
    assert replayed(path)["hits"]["device"] == engine.stats.hit_device == 32


def test_each_replica_has_its_own_file(path, monkeypatch):
    for replica in range(2):
        monkeypatch.setattr(_engine_config(128).parallel_config, "data_parallel_index", replica)
        engine = Engine(record=str(path))
        engine.serve(range(40 + replica))
        stop(engine)
    files = path, path.with_name("trace.dp1.jsonl")
    assert [[r["input_length"] for r in requests_in(file)] for file in files] == [[40], [41]]


@pytest.mark.parametrize(
    ("given", "cause"), [(".", "cannot record to"), (True, "must be the path")]
)
def test_a_bad_path_stops_the_start(given, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        Engine(record=given)
