import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from replaying import (
    KINDS,
    chats,
    planner_of,
    pools,
    real_cache,
    replica_of,
    run_for_real,
    small,
    tokens,
    with_state,
)

from hiradix import (
    InvalidArgumentError,
    Layout,
    PrefixCache,
)
from hiradix._planner.invariants import check_own_pages
from hiradix.replay import Replayer, Setting, Trace, uniform_layout
from hiradix.replay._setting import sizes_of
from hiradix.testing._manual_copies import ManualCopies

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SAMPLE = EXAMPLES / "sample_trace.jsonl"


def serve_for_real(setting, requests):
    """Through the public interface, with copies that move bytes and end a request late."""
    copies, hits = ManualCopies(), []
    with real_cache(setting, engine=copies) as cache:
        for request in requests:
            if request == "flush":
                cache.flush()
                continue
            overdue = {plan.id for plan in copies.pending}
            hits.append(run_for_real(cache, sizes_of(setting).chunk, **request))
            while copies.pending and copies.pending[0].id in overdue:
                copies.complete_next()
            cache.poll()
        cache.synchronize()
        return hits, cache.stats()


@pytest.mark.parametrize(
    ("windows", "state"),
    [([None, 1024, 1024], False), ([None], False), ([None, 128, 2048], False), ([None], True)],
)
def test_replay_equals_a_real_cache(windows, state):
    layout = Layout.for_attention(windows, kv_heads=1, head_dim=4, dtype="uint8", page_size=64)
    tokens = pools(layout, 120_000, 30_000)
    if state:
        layout = with_state(layout, (3000, 8))
    setting = Setting(layout, device_tokens=tokens)
    setting = replace(setting, host_memory=2 * setting.device_bytes)
    replayer = Replayer(setting)
    with Trace(SAMPLE, limit=200) as trace:
        replayed = list(map(replayer.serve, trace))
        hits, stats = serve_for_real(setting, ({"prompt": prompt} for prompt in trace))
    report = replayer.finish()
    assert replayed == hits
    assert min(stats.hit_device, stats.hit_host, stats.host_evicted_pages) > 0
    assert report["hit_rate"] == stats.hit_rate
    assert report["hits"] == {"device": stats.hit_device, "host": stats.hit_host}
    assert list(report["misses"].values()) == [
        *(stats.miss_unseen, stats.miss_evicted, stats.miss_window, stats.miss_state, 0)
    ]
    assert list(report["bytes_copied"].values()) == [stats.backup_bytes, stats.restore_bytes]


@pytest.mark.parametrize("kind", KINDS)
def test_answers_namespaces_hints_and_flushes_equal_a_real_caches(kind):
    setting = replace(KINDS[kind], host_memory=2 * KINDS[kind].device_bytes)
    requests = list(chats(120))
    replayer = Replayer(setting)
    replayed = [replayer.serve(**request) for request in requests[:100]]
    replayer.flush()
    replayed += [replayer.serve(**request) for request in requests[100:]]
    hits, stats = serve_for_real(setting, [*requests[:100], "flush", *requests[100:]])
    assert replayed == hits
    assert hits[100] == 0 < min(stats.hit_device, stats.hit_host, stats.host_evicted_pages)
    assert replayer.finish()["hits"]["host"] == stats.hit_host


def test_an_answer_takes_few_steps(monkeypatch):
    replayer, steps = Replayer(small(4096, layers=(1, 0))), []
    step = replica_of(replayer)._step
    monkeypatch.setattr(replica_of(replayer), "_step", lambda *given: steps.append(step(*given)))
    replayer.serve(tokens(0, 10), answer=tokens(10, 2000))
    assert len(steps) < 2000 / 15
    assert replayer.serve(tokens(0, 2020)) == 2008


@pytest.mark.parametrize("host", [0, 1 << 20])
def test_an_answer_that_outgrows_the_pool_ends_there(host):
    replayer = Replayer(small(200, layers=(1, 0), host_memory=host))
    replayer.serve(tokens(0, 10), answer=tokens(10, 500))
    assert replayer.serve(tokens(0, 200)) == 196
    assert replayer.finish()["never_fit_requests"] == 0
    check_own_pages(planner_of(replayer))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"answer": [1, -1]}, "negative"),
        ({"namespace": "salt"}, "must be a Namespace"),
        ({"priority": -1}, "priority must be"),
        ({"keep": 0}, "keep must be"),
    ],
)
def test_a_bad_request_is_refused_and_not_counted(given, cause):
    replayer = Replayer(small())
    with pytest.raises(InvalidArgumentError, match=cause):
        replayer.serve(tokens(0, 21), **given)
    assert replayer.finish()["requests"] == 0


def test_copies_end_one_request_late():
    replayer = Replayer(small(256, 256, host_memory=1 << 20))
    planner = planner_of(replayer)
    replayer.serve(tokens(0, 17))
    first = set(planner.copies.in_flight)
    assert first and planner.stats.backups == 0
    replayer.serve(tokens(100, 17))
    assert planner.stats.backups == len(first)
    assert planner.copies.in_flight and first.isdisjoint(planner.copies.in_flight)
    replayer.finish()
    assert not planner.copies.in_flight


def test_a_request_waits_for_the_copy_that_holds_its_pages():
    replayer = Replayer(small(host_memory=1 << 20))
    a, b = tokens(0, 61), tokens(100, 61)
    assert list(map(replayer.serve, [a, b, a, b])) == [0, 0, 60, 60]
    assert replayer.finish()["waits_for_copies"] > 0
    check_own_pages(planner_of(replayer))


def test_a_request_that_never_fits_is_counted_as_a_miss():
    replayer = Replayer(small())
    assert list(map(replayer.serve, [tokens(0, 21), tokens(0, 65), tokens(0, 21)])) == [0, 0, 20]
    report = replayer.finish()
    assert (report["requests"], report["never_fit_requests"]) == (3, 1)
    assert (report["prompt_tokens"], report["misses"]["never_fit"]) == (107, 65)
    assert report["hit_rate"] == 20 / 107
    assert sum(report["hits"].values()) + sum(report["misses"].values()) == 107


@pytest.mark.parametrize("page", [1, 4])
@pytest.mark.parametrize("window", [1, 8, 9, 10])
@pytest.mark.parametrize("chunk", [1, 7, 8, 8192])
def test_the_chunk_shrinks_until_the_swa_pool_holds_it(page, window, chunk):
    setting = small(128, 16, window=window, page=page, chunk=chunk, host_memory=1 << 16)
    replayer = Replayer(setting)
    for start, length in ((0, 50), (500, 127), (0, 128), (500, 90)):
        replayer.serve(tokens(start, length))
    assert replayer.finish()["never_fit_requests"] == 0
    assert sizes_of(setting).chunk <= chunk
    assert sizes_of(replace(setting, device_tokens=36_000)).chunk == chunk


@pytest.mark.parametrize("layers", [(2, 0), (0, 2)])
def test_one_kind_of_layer_is_enough(layers):
    replayer = Replayer(small(layers=layers))
    assert [replayer.serve(tokens(0, 21)) for _ in range(2)] == [0, 20]


@pytest.mark.parametrize(
    "given", [list(range(21)), np.arange(21, dtype=np.int32), np.arange(21).repeat(2)[::2]]
)
def test_a_prompt_may_come_in_any_form_that_a_cache_takes(given):
    replayer = Replayer(small())
    assert list(map(replayer.serve, [given, tokens(0, 21), given])) == [0, 20, 20]
    check_own_pages(planner_of(replayer))


@pytest.mark.parametrize("given", [[], [1, -1], np.arange(21) / 2, "text"])
def test_a_bad_prompt_is_refused_and_not_counted(given):
    replayer = Replayer(small())
    with pytest.raises(InvalidArgumentError):
        replayer.serve(given)
    assert replayer.finish()["requests"] == 0


def test_device_bytes_count_all_pools():
    assert small(64, 32, layers=(2, 5)).device_bytes == 64 * (128 + 160)


@pytest.mark.parametrize(
    "size",
    [{"device_memory": "1MiB"}, {"device_memory": 300_000}, {"device_tokens": 1001}],
)
def test_a_setting_is_sized_as_a_cache_is(size):
    layout = small().layout
    report = Replayer(Setting(layout, **size, host_memory="2MiB")).finish()
    with PrefixCache(layout, device="cpu", **size, host_memory="2MiB") as cache:
        capacity = cache.capacity()
    assert report["device_tokens"] == {name: pool.total for name, pool in capacity.device.items()}
    assert report["host_bytes"] == capacity.host.total == 2 << 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layout": "1:5"}, "must be a Layout"),
        ({"device_tokens": None}, "exactly one"),
        ({"device_memory": "1GiB"}, "exactly one"),
        ({"device_tokens": {"full": 64}}, "no count for"),
        ({"device_tokens": 0}, "device_tokens must be"),
        ({"host_memory": "lots"}, "host_memory must be"),
        ({"host_memory": 300}, "host_memory is 300 B, but one page"),
        ({"chunk": 0}, "chunk must be"),
        ({"pack": "no"}, "pack must be"),
    ],
)
def test_a_bad_setting_is_refused(change, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        replace(small(), **change)


@pytest.mark.parametrize(
    "change",
    [{"full": "1:5"}, {"swa": -1}, {"full": 0, "swa": 0}, {"window": None}, {"layer_bytes": 0.5}],
)
def test_a_uniform_layout_takes_whole_numbers(change):
    with pytest.raises(InvalidArgumentError, match=next(iter(change))):
        uniform_layout(**{"full": 1, "swa": 5} | change)


@pytest.mark.parametrize("installed", [False, True])
def test_the_live_comparison_says_that_it_needs_a_gpu(tmp_path, installed):
    if installed:
        (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nexit 6\n")
        tool.chmod(0o755)
    (tmp_path / "requests.py").touch()  # It comes with SGLang, and no server is reached.
    command = [sys.executable, ROOT / "bench" / "sglang_compare.py", tmp_path, "--only", "soak"]
    env = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs an NVIDIA GPU" in done.stderr


def test_the_sample_is_what_its_generator_writes():
    made = subprocess.check_output([sys.executable, EXAMPLES / "make_trace.py"], text=True)
    assert made == SAMPLE.read_text()
