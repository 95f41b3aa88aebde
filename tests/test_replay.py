import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hiradix import CacheFullError, InvalidArgumentError, Layout, PrefixCache
from hiradix._verify.invariants import check_requests
from hiradix.replay import Replayer, Setting, Trace
from hiradix.replay._layouts import device_pages, uniform_layout
from hiradix.testing._engine import ManualCopies

EXAMPLES = Path(__file__).parents[1] / "examples"
SAMPLE = EXAMPLES / "sample_trace.jsonl"


def small(full=64, swa=32, *, layers="1:1", window=8, page=4, **more):
    layout = uniform_layout(layers, window, page, layer_bytes=64)
    return Setting(layout, device_pages(layout, full, swa), **more)


def tokens(start, length):
    return np.arange(start, start + length)


def serve_for_real(setting, prompts):
    """Through the public interface, with copies that move bytes and end a request late."""
    layout, chunk, copies, hits = setting.layout, setting.fitting_chunk, ManualCopies(), []
    sizes = zip(layout.components, setting.pages, strict=True)
    with PrefixCache(
        layout,
        device="cpu",
        device_tokens={component.name: pages * layout.page_size for component, pages in sizes},
        host_memory=setting.host_bytes,
        engine=copies,
    ) as cache:

        def patiently(call, *arguments, **options):
            try:
                return call(*arguments, **options)
            except CacheFullError:
                cache.synchronize()
                return call(*arguments, **options)

        for prompt in prompts:
            overdue = {plan.id for plan in copies.pending}
            with patiently(cache.acquire, prompt, chunk=chunk) as lease:
                for start in range(lease.hit, len(prompt), chunk):
                    patiently(cache.prepare, [(lease, prompt[start : start + chunk])]).commit()
            hits.append(lease.hit)
            while copies.pending and copies.pending[0].id in overdue:
                copies.complete_next()
            cache.poll()
        cache.synchronize()
        return hits, cache.stats()


@pytest.mark.parametrize("windows", [[None, 1024, 1024], [None], [None, 128, 2048]])
def test_replay_equals_a_real_cache(windows):
    layout = Layout.for_attention(windows, kv_heads=1, head_dim=4, dtype="uint8", page_size=64)
    setting = Setting(layout, device_pages(layout, 120_000, 30_000)).with_host_ratio(2)
    replayer = Replayer(setting)
    with Trace(SAMPLE, limit=200) as trace:
        replayed = list(map(replayer.serve, trace))
        hits, stats = serve_for_real(setting, trace)
    report = replayer.finish()
    assert replayed == hits
    assert min(stats.hit_device, stats.hit_host, stats.host_evicted_pages) > 0
    assert report["hit_rate"] == stats.hit_rate
    assert report["hits"] == {"device": stats.hit_device, "host": stats.hit_host}
    assert list(report["misses"].values()) == [
        *(stats.miss_unseen, stats.miss_evicted, stats.miss_window, 0)
    ]
    assert list(report["bytes_copied"].values()) == [stats.backup_bytes, stats.restore_bytes]


def test_copies_end_one_request_late():
    replayer = Replayer(small(256, 256, host_bytes=1 << 20))
    planner = replayer._requests.planner
    replayer.serve(tokens(0, 17))
    first = set(planner.ledger.in_flight)
    assert first and planner.stats.backups == 0
    replayer.serve(tokens(100, 17))
    assert planner.stats.backups == len(first)
    assert planner.ledger.in_flight and first.isdisjoint(planner.ledger.in_flight)
    replayer.finish()
    assert not planner.ledger.in_flight


def test_a_request_waits_for_the_copy_that_holds_its_pages():
    replayer = Replayer(small(host_bytes=1 << 20))
    a, b = tokens(0, 61), tokens(100, 61)
    assert list(map(replayer.serve, [a, b, a, b])) == [0, 0, 60, 60]
    assert replayer.finish()["waits_for_copies"] > 0
    check_requests(replayer._requests)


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
    setting = small(128, 16, window=window, page=page, chunk=chunk, host_bytes=1 << 16)
    replayer = Replayer(setting)
    for start, length in ((0, 50), (500, 127), (0, 128), (500, 90)):
        replayer.serve(tokens(start, length))
    assert replayer.finish()["never_fit_requests"] == 0
    assert setting.fitting_chunk <= chunk
    assert replace(setting, pages=[9000, 9000]).fitting_chunk == chunk


@pytest.mark.parametrize("layers", ["2:0", "0:2"])
def test_one_kind_of_layer_is_enough(layers):
    replayer = Replayer(small(layers=layers))
    assert [replayer.serve(tokens(0, 21)) for _ in range(2)] == [0, 20]


@pytest.mark.parametrize(
    "given", [list(range(21)), np.arange(21, dtype=np.int32), np.arange(21).repeat(2)[::2]]
)
def test_a_prompt_may_come_in_any_form_that_a_cache_takes(given):
    replayer = Replayer(small())
    assert list(map(replayer.serve, [given, tokens(0, 21), given])) == [0, 20, 20]
    check_requests(replayer._requests)


@pytest.mark.parametrize("given", [[], [1, -1], np.arange(21) / 2, "text"])
def test_a_bad_prompt_is_refused_and_not_counted(given):
    replayer = Replayer(small())
    with pytest.raises(InvalidArgumentError):
        replayer.serve(given)
    assert replayer.finish()["requests"] == 0


def test_a_host_ratio_counts_the_bytes_of_all_pools():
    assert small(64, 32, layers="2:5").with_host_ratio(1.5).host_bytes == 1.5 * 64 * (128 + 160)


@pytest.mark.parametrize("change", [{"pages": [1]}, {"pages": [1, 0]}, {"chunk": 0}])
def test_a_bad_setting_is_refused(change):
    with pytest.raises(InvalidArgumentError):
        replace(small(), **change)


def test_the_sample_is_what_its_generator_writes():
    made = subprocess.check_output([sys.executable, EXAMPLES / "make_trace.py"], text=True)
    assert made == SAMPLE.read_text()
