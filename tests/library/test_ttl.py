"""Prefixes expire, on a clock that the tests move."""

import time

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import join_group
from support import Request, assert_idle, prompt, serve, small_cache

from hiradix import InvalidArgumentError, Pipeline
from hiradix._library.cache import context_of
from hiradix._runtime.ranks import gather

A, B, HOUR = prompt(1, 17), prompt(2, 17), 3600


def wait(cache, hours):
    context_of(cache).runtime.born -= hours * HOUR


@pytest.mark.parametrize("on_host", [False, True])
def test_a_prefix_goes_once_its_ttl_is_over(on_host):
    with small_cache(ttl="1h") as cache:
        serve(cache, A)
        if on_host:
            cache.evict_device()
            cache.synchronize()
        wait(cache, 0.9)
        assert cache.match(A).hit == 16
        wait(cache, 0.1)
        assert cache.match(A).hit == 0
        cache.synchronize()
        pools = [*cache.capacity().device.values(), cache.capacity().host]
        assert all(pool.free == pool.total for pool in pools)


def test_a_hit_renews_only_what_it_has_used():
    with small_cache(ttl=HOUR) as cache:
        serve(cache, longer := A[:16] + B[:9])
        serve(cache, A)
        wait(cache, 0.6)
        assert serve(cache, A).hit == 16
        wait(cache, 0.6)
        assert serve(cache, longer).hit == 16


def test_a_running_request_counts_as_a_use_until_it_ends():
    with small_cache(ttl=HOUR) as cache:
        request = Request(cache, A)
        request.prefill()
        wait(cache, 5)
        request.decode([1, 2, 3])
        request.lease.release()
        wait(cache, 0.9)
        assert serve(cache, A).hit == 16
        assert_idle(cache)


def test_the_real_clock_counts():
    with small_cache(ttl=0.05) as cache:
        serve(cache, A)
        time.sleep(0.05)
        assert serve(cache, A).hit == 0


@pytest.mark.parametrize("ttl", [0, -1, "soon", float("nan"), True])
def test_a_bad_ttl_is_refused(ttl):
    with pytest.raises(InvalidArgumentError, match="ttl"):
        small_cache(ttl=ttl)


def test_a_pipeline_needs_a_group_to_agree_on_the_time():
    with pytest.raises(InvalidArgumentError, match="a ttl needs the group"):
        small_cache(ttl=HOUR, pipeline=Pipeline(lambda ours: [ours]))


def run_rank(rank, folder):
    group, hits = dist.group.WORLD, []
    with pytest.raises(InvalidArgumentError, match="differ in ttl"):
        small_cache(ttl=1 + rank, group=group)
    for pipeline in (None, Pipeline(lambda ours: gather(group, ours), lag=2)):
        with small_cache(ttl=HOUR, group=group, pipeline=pipeline) as cache:
            serve(cache, A)
            for late in range(2):  # One rank's clock passes the ttl before the other's.
                wait(cache, rank == late)
                for _ in range(3):
                    cache.poll()
                hits.append(cache.match(A).hit)
    torch.save(hits, folder / str(rank))


def test_ranks_expire_together_whatever_their_clocks_say(tmp_path):
    torch.multiprocessing.spawn(join_group, (2, tmp_path, run_rank), nprocs=2)
    assert [torch.load(tmp_path / str(rank)) for rank in range(2)] == [[16, 0, 16, 0]] * 2
