"""The conversion of kv-cache-tester's conversations, on made-up ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from hiradix.replay import Trace

SCRIPT = Path(__file__).parents[2] / "bench" / "convert_agent_trace.py"


def request(t, ids):
    return {"t": t, "in": 64 * len(ids) + 9, "out": 5, "hash_ids": ids}


def convert(folder, conversations, count=None):
    for number, conversation in enumerate(conversations):
        if isinstance(conversation, list):
            conversation = {"block_size": 64, "requests": conversation}
        (folder / f"trace_{number:04}.json").write_text(json.dumps(conversation))
    count = len(conversations) if count is None else count
    command = [sys.executable, SCRIPT, folder, "--conversations", str(count)]
    return subprocess.run(command, capture_output=True, text=True)


def test_conversations_share_one_clock_and_no_ids(tmp_path):
    subagent = {"t": 2, "type": "subagent", "requests": [request(3, [9])]}
    first = [request(0, [1]), subagent, request(1000, [1, 2]), request(999, [1, 3])]
    second = [request(0.5, [1, 2]), request(1, list(range(4000))), request(2, [1, 2, 3])]
    done = convert(tmp_path, [first, second, [request(0, [7])]], 2)
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert [(row["timestamp"], row["hash_ids"]) for row in rows] == [
        (0, [0]),
        (10_500, [3, 4]),
        (12_000, [3, 4, 6]),
        (300_000, [0, 1]),
        (300_000, [0, 2]),
    ]
    assert {row["output_length"] for row in rows} == {5}
    (path := tmp_path / "agent.jsonl").write_text(done.stdout)
    with Trace(path, block_size=64) as trace:
        assert list(map(len, trace)) == [64, 128, 192, 128, 128]


def test_a_conversation_is_cut_after_40_requests(tmp_path):
    done = convert(tmp_path, [[request(t, [1]) for t in range(50)]])
    assert len(done.stdout.splitlines()) == 40


@pytest.mark.parametrize(
    ("conversations", "count", "cause"),
    [
        ([], 120, "has 0 .json files, not 120"),
        ([[]], 0, "at least 1"),
        ([{"block_size": 64}], 1, "it lacks 'requests'"),
        ([{"block_size": 256, "requests": []}], 1, "256 tokens"),
        (["text"], 1, "trace_0000.json is no conversation"),
    ],
)
def test_bad_input(tmp_path, conversations, count, cause):
    done = convert(tmp_path, conversations, count)
    assert done.returncode and not done.stdout
    assert cause in done.stderr and "Traceback" not in done.stderr
