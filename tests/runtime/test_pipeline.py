"""Stages with different layers, whose copies end at different times and who never confer."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_idle, prompt, serve, small_cache, small_layout

from hiradix import (
    ClosedError,
    CopyError,
    InvalidArgumentError,
    Pipeline,
    PrefixCache,
    RestartError,
    Storage,
    UnsupportedError,
)
from hiradix.testing import ManualCopies

LAYERS = (None, 8), (None, None, None, 8, 8)


def stages(*options, layers=LAYERS, lags=(3, 3)):
    """Futures of the two caches, made in two threads."""
    values, barrier = [None, None], threading.Barrier(2, timeout=20)

    def make(stage):
        def gather(ours):
            values[stage] = ours
            barrier.wait()
            found = list(values)
            barrier.wait()
            return found

        sizes = {"device": "cpu", "device_memory": "256KiB", "host_memory": "96KiB"}
        pipeline = Pipeline(gather, lag=lags[stage])
        ours = sizes | (options[stage] if options else {})
        return PrefixCache(small_layout(layers[stage]), pipeline=pipeline, **ours)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(make, stage) for stage in range(2)]


def traffic(cache, between):
    draw, seen = random.Random(0), []
    for _ in range(150):
        lease = serve(cache, prompt(draw.randrange(30), draw.randrange(30, 90)), chunk=16)
        between()
        cache.poll()
        seen.append((lease.hit, lease.host_hit, cache.capacity()))
    assert_idle(cache)
    return seen


def test_stages_get_the_same_hits():
    fast, slow = ManualCopies(), ManualCopies()
    first, second = (made.result() for made in stages({"engine": fast}, {"engine": slow}))
    with first, second:
        seen = traffic(first, fast.complete)  # All of it, before the second stage has begun.
        assert traffic(second, lambda: None) == seen
    assert min(first.stats().hit_host, first.stats().host_evicted_pages) > 0


def test_a_lag_may_be_a_numpy_integer():
    for made in stages(lags=(3, np.int64(3))):
        with made.result() as cache:
            assert [serve(cache, prompt(0, 41)).hit for _ in range(2)] == [0, 40]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"lags": (3, 4)}, InvalidArgumentError, "differ in lag"),
        ({"layers": ((None, 8), (None, 12))}, InvalidArgumentError, "their windows"),
        ({"layers": ((None, 8), (None,))}, UnsupportedError, "same kinds of layers"),
        ({"layers": ((None, 8), (8,))}, UnsupportedError, "same kinds of layers"),
    ],
)
def test_stages_that_differ_are_all_refused(options, error, cause):
    for made in stages(**options):
        with pytest.raises(error, match=cause):
            made.result()


def test_a_failed_copy_closes_the_stage():
    pipeline, copies = Pipeline(lambda ours: [ours], lag=1), ManualCopies()
    with small_cache(pipeline=pipeline, engine=copies) as cache:
        serve(cache, prompt(1, 20))
        lease = cache.acquire(prompt(2, 20))
        copies.fail()
        with pytest.raises(CopyError):
            cache.synchronize()
        assert isinstance(lease.error, RestartError)
        with pytest.raises(ClosedError):
            cache.acquire(prompt(1, 20))
        lease.release()


def test_options_that_a_pipeline_lacks(tmp_path):
    pipeline = Pipeline(lambda ours: [ours])
    for options, error, cause in [
        ({"pack": True}, UnsupportedError, "does not pack"),
        ({"storage": Storage(tmp_path, model="m")}, InvalidArgumentError, "needs the group"),
        ({"identical_ranks": 2}, InvalidArgumentError, "stage_group"),
        ({"pipeline": 2}, InvalidArgumentError, "must be a Pipeline"),
    ]:
        with pytest.raises(error, match=cause):
            small_cache(**{"pipeline": pipeline} | options)
    for gather, lag, cause in ((None, 1, "gather"), (list, 0, "lag"), (list, 1 << 40, "lag")):
        with pytest.raises(InvalidArgumentError, match=cause):
            Pipeline(gather, lag=lag)
