"""The trace that a live server records."""

import time

import cpu_server
import pytest
from cpu_server import Model, prompt
from in_process import Scheduler, configured, mha
from recorded import Chats, lines, replayed, requests_in
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.runtime_context import get_parallel

from hiradix import InvalidArgumentError

HOST = "--enable-hierarchical-cache --hicache-ratio 1.5"
UNCHECKED = {
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "0",
    "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "0",
    "HIRADIX_VERIFY": "off",
}


def converse(server, chats, rounds, together=8):
    """Each request's prompt tokens and hit. A round is one batch, so that the traffic repeats."""
    served = []
    for _ in range(rounds):
        turns = [chats.next_turn() for _ in range(together)]
        sampling = {"temperature": 0, "ignore_eos": True}
        body = {
            "input_ids": [tokens for _, tokens, _ in turns],
            "sampling_params": [{"max_new_tokens": len(turn[2]), **sampling} for turn in turns],
        }
        replies = server.call("POST", "/generate", body).json()
        for (chat, tokens, _), reply in zip(turns, replies, strict=True):
            chats.end_turn(chat, tokens + reply["output_ids"])
            served.append((len(tokens), reply["meta_info"]["cached_tokens"]))
    return served


def wait_for(path, count):
    """The server goes on running."""
    for _ in range(600):
        if path.read_bytes().count(b'"hash_ids"') >= count and path.read_text().endswith("\n"):
            return
        time.sleep(0.1)


@pytest.mark.parametrize(("page", "scale"), [(4, 1), pytest.param(1, 3, marks=pytest.mark.slow)])
def test_the_replay_of_a_killed_servers_trace_is_within_one_point(page, scale, tmp_path):
    """Pages of one token need longer prompts, as the trace hides a few tokens of each hit."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model, path = (
        Model(tmp_path / "model", max_position_embeddings=2048, **layers),
        tmp_path / "trace.jsonl",
    )
    flags = f"--page-size {page} --max-total-tokens {4096 * scale} --context-length 2048 {HOST}"
    flags += f" --chunked-prefill-size {64 * scale}"
    env = {"HIRADIX_RECORD": str(path), **UNCHECKED}
    with cpu_server.start(model, tmp_path / "log", flags, **env) as server:
        served = converse(server.wait_until_ready(), Chats(70, 400 * scale, scale), 75)
        metric = server.metrics()
        wait_for(path, len(served))
    assert metric("hiradix_miss_tokens_total", reason="evicted") > 0
    assert min(metric("hiradix_hit_tokens_total", tier=tier) for tier in ("device", "host")) > 0
    (tokens, hits), result = map(sum, zip(*served, strict=True)), replayed(path)
    assert (result["requests"], result["prompt_tokens"]) == (len(served), tokens)
    assert any("waited" in request for request in requests_in(path))
    assert result["hit_rate"] == pytest.approx(hits / tokens, abs=0.01)


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.setenv("HIRADIX_RECORD", str(path := tmp_path / "trace.jsonl"))
    with configured(), get_parallel().override(dp_rank=None):
        yield path


def retracted(scheduler, tokens):
    req = scheduler.match(tokens)
    scheduler.admit(req)
    release_kv_cache(req, scheduler.cache, checkpoint=False)
    req.reset_for_retract()
    return req


def test_a_retracted_request_is_one_record_and_counts_once(recording):
    scheduler = Scheduler(mha("cpu"))
    resumed, aborted = retracted(scheduler, prompt(1, 40)), retracted(scheduler, prompt(2, 50))
    scheduler.cache.finish(aborted.cache_request_handle, CacheRequestOutcome.ABORT)
    scheduler.run(prompt(3, 60))
    resumed.init_next_round_input(scheduler.cache)
    scheduler.admit(resumed)
    scheduler.finish(resumed)
    scheduler.run(prompt(4, 70))
    scheduler.cache.reset()
    scheduler.cache.release_host_resources()
    ended = [(line["order"], line.get("input_length")) for line in lines(recording)[1:]]
    assert ended == [(1, 50), (2, 60), (0, 40), (3, 70), (4, None)]
    assert scheduler.cache.runtime.planner.stats.requests == 4


def test_each_replica_has_its_own_file(recording):
    for replica in range(2):
        with get_parallel().override(dp_rank=replica):
            scheduler = Scheduler(mha("cpu"))
        scheduler.run(prompt(1, 40 + replica))
        scheduler.cache.release_host_resources()
    files = recording, recording.with_name("trace.dp1.jsonl")
    assert [[r["input_length"] for r in requests_in(file)] for file in files] == [[40], [41]]


def test_a_path_that_cannot_be_written_stops_the_start(recording):
    recording.mkdir()
    with pytest.raises(InvalidArgumentError, match=r"cannot record to .*trace\.jsonl"):
        Scheduler(mha("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "files", "ranks"),
    [("--tp-size 2", 1, 2), ("--pp-size 2", 1, 2), ("--tp-size 2 --attn-dp-size 2", 2, 1)],
)
def test_one_rank_of_each_group_writes(flags, files, ranks, tmp_path):
    model, folder = Model(tmp_path / "model", "qwen3"), tmp_path / "traces"
    folder.mkdir()
    env = {"HIRADIX_RECORD": str(folder / "trace.jsonl"), **cpu_server.one_core_each(2)}
    flags += " --page-size 4 --chunked-prefill-size 128 --max-running-requests 8"
    with cpu_server.start_with(
        "ranks", model, tmp_path / "log", flags, RIG_LATE_RANK="1", **env
    ) as server:
        served = converse(server.wait_until_ready(), Chats(8, longest=200), 5)
        server.shut_down()
    paths = list(folder.iterdir())
    assert [lines(path)[0]["setting"]["ranks"] for path in paths] == [ranks] * files
    recorded = [request["input_length"] for path in paths for request in requests_in(path)]
    assert sorted(recorded) == sorted(tokens for tokens, _ in served)
