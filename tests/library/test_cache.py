"""A request's life, and the tiers, through the public API."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    Request,
    assert_idle,
    commit_unwritten,
    forward,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    small_layout,
)

from hiradix import (
    CacheFullError,
    ClosedError,
    Match,
    Namespace,
    NeverFitsError,
    PrefixCache,
    StaleStepError,
)
from hiradix.testing._manual_copies import ManualCopies

A, B = prompt(1, 16), prompt(2, 16)
PAGE_BYTES = 256


@pytest.mark.parametrize(
    "windows", [(None,), (8,), (1, None), (None, 5, 8, 21), (8, 8, 3)], ids=str
)
@pytest.mark.parametrize("page_size", [1, 2, 7, 256])
def test_every_kind_of_model_hits_in_both_tiers(windows, page_size):
    tokens = prompt(1, 2 * page_size + 30)
    cache = small_cache(small_layout(windows, page_size), full=1024, swa=1024, verify="raise")
    whole = (len(tokens) - 1) // page_size * page_size
    assert serve(cache, tokens, chunk=11).hit == 0
    assert cache.match(tokens) == Match(whole, whole)
    assert serve(cache, tokens).hit == whole
    overwrite_pools(cache)
    assert cache.match(tokens) == Match(whole, 0)
    lease = serve(cache, tokens, generate=range(9))
    assert (lease.device_hit, lease.host_hit) == (0, whole)
    assert_idle(cache)


def test_the_hit_is_joint_and_no_minimum_over_components():
    cache, tokens = small_cache(small_layout((None, 4, 8)), swa=64, host=0), prompt(1, 40)
    serve(cache, tokens[:8])
    holder = Request(cache, tokens).prefill().decode(range(4))
    keeper = Request(cache, [*tokens[:8], 0])
    cache.evict_device(component="swa8")  # It keeps [0, 8) and [36, 44); "swa4" keeps all.
    assert [cache.match([*holder.tokens[:n], 0]).hit for n in (8, 36, 40, 44)] == [8, 8, 8, 44]
    keeper.lease.release()


def test_a_match_changes_nothing():
    def evicted_first(probe):
        cache = small_cache(host=0)
        serve(cache, A)
        serve(cache, B)
        if probe:
            assert [cache.match(A[:n]).hit for n in (0, 1, 9, 16)] == [0, 0, 8, 12]
            assert cache.match(A, Namespace(salt="new")).hit == 0
        cache.evict_device(16)
        return cache.match([*A, 0]), cache.match([*B, 0]), cache.stats(), cache.capacity()

    assert evicted_first(True) == evicted_first(False)
    assert evicted_first(True)[:2] == (Match(0, 0), Match(16, 16))


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor, lambda t: np.array(t, "u4")])
def test_tokens_may_be_any_integer_sequence(convert):
    cache = small_cache()
    serve(cache, A)
    with cache.acquire(convert([*A, 3])) as lease:
        assert cache.prepare([(lease, convert([3]))]).tokens.tolist() == [3]


def test_the_caller_may_reuse_its_arrays():
    cache, tokens = small_cache(), np.array(A[:4])
    with cache.acquire(tokens) as lease:
        step = cache.prepare([(lease, tokens)])
        tokens[:] = 0
        step.wait()
        step.commit()
    assert (cache.match(A).hit, cache.match([0] * 5).hit) == (4, 0)


def test_requests_that_computed_the_same_prefix_share_it():
    cache = small_cache()
    a, b = Request(cache, [*A, 1]), Request(cache, [*A[:8], 2])
    forward(cache, [(a, a.prompt), (b, b.prompt)])
    assert cache.capacity().device["full"].held == 16 + 4 + 4
    table = cache.prepare([(a.lease, [0]), (b.lease, [0])]).pages(0).table
    assert table[0, :2].tolist() == table[1, :2].tolist()
    a.decode([5, 6]).lease.release()
    b.decode([5, 6]).lease.release()
    assert_idle(cache)


def test_swa_pages_are_freed_as_the_window_moves_on():
    cache = small_cache(full=512, swa=12, host=0)
    request = Request(cache, prompt(1, 100), chunk=4).prefill().decode(range(300))
    assert cache.capacity().device["swa"].held == 8
    request.lease.release()
    assert cache.match([*request.tokens, 0]).hit == 400


def test_decoded_tokens_are_shared_in_batches_and_at_release():
    cache = small_cache(small_layout((None, 1024), page_size=1), full=256, swa=256)
    request = Request(cache, A).prefill().decode(range(124))
    assert cache.match([*request.tokens, 0]).hit == 128
    request.lease.release()
    assert cache.match([*request.tokens, 0]).hit == 140


@pytest.mark.parametrize("point", range(4))
def test_an_abort_at_any_point_keeps_only_what_was_committed(point):
    cache = small_cache()
    request = Request(cache, A, chunk=8)
    if point >= 2:
        forward(cache, [(request, A[:8])])
    step = cache.prepare([(request.lease, request.next_chunk())]) if point % 2 else None
    request.lease.release()
    if step:
        with pytest.raises(StaleStepError):
            step.commit()
        step.cancel()
    assert serve(cache, A).hit == (8 if point >= 2 else 0)
    assert_idle(cache)


def test_a_cancelled_step_gives_its_pages_back():
    cache = small_cache()
    request = Request(cache, A).prefill()
    before = cache.capacity().device
    cache.prepare([(request.lease, [1] * 9)]).cancel()
    assert (cache.capacity().device, request.lease.length) == (before, 16)


def test_a_restore_moves_only_missing_full_pages_and_the_last_window():
    cache, tokens = small_cache(swa=64), prompt(1, 40)
    serve(cache, tokens)
    cache.evict_device(12)
    cache.evict_device(component="swa")
    assert serve(cache, [*tokens, 0]).host_hit == 40
    cache.synchronize()
    assert cache.stats().restore_bytes == (3 + 2) * PAGE_BYTES


def test_the_host_forgets_the_coldest_prefix():
    cache = small_cache(full=20, swa=20, host=14 * PAGE_BYTES)
    for tag in (1, 2, 3, 4):
        serve(cache, prompt(tag, 16))
    assert [cache.match(prompt(tag, 17)).hit for tag in (1, 3, 4)] == [0, 16, 16]
    assert serve(cache, prompt(3, 17)).host_hit > 0


def test_a_host_too_small_for_a_prompt_keeps_its_head():
    cache = small_cache(small_layout((None,)), host=3 * PAGE_BYTES)
    serve(cache, prompt(1, 40))
    overwrite_pools(cache)
    assert serve(cache, prompt(1, 40)).host_hit == 12


def test_cold_pages_are_backed_up_before_their_room_is_needed():
    copies = ManualCopies()
    cache = small_cache(small_layout((None,)), full=256, host=128 * PAGE_BYTES, engine=copies)
    for tag in range(60):
        serve(cache, prompt(tag, 16))
        cache.synchronize()
    assert cache.stats().host_evicted_pages > 0
    assert cache._context.runtime.planner.copies.fence == 0


def test_stats_say_why_tokens_missed():
    cache = small_cache(host=0)
    with Request(cache, prompt(1, 24)).prefill().lease:
        cache.evict_device(component="swa")
        serve(cache, A)
    cache.evict_device()
    serve(cache, A[:9])
    serve(cache, A[:9])
    stats = cache.stats()
    counts = (stats.hit_device, stats.hit_host, stats.miss_window, stats.miss_evicted)
    assert (stats.requests, stats.prompt_tokens, *counts) == (4, 58, 8, 0, 12, 8)
    assert (stats.miss_unseen, stats.hit_rate) == (24 + 4 + 1 + 1, 8 / 58)


def test_not_now_is_another_error_than_never():
    cache = small_cache(full=32, swa=16)
    with pytest.raises(NeverFitsError, match="9 'full' pages"):
        cache.acquire(prompt(1, 33), chunk=4)
    with pytest.raises(NeverFitsError, match=r"5 'swa' pages .* smaller chunk"):
        cache.acquire(prompt(1, 32), chunk=12)
    request = Request(cache, prompt(1, 32), chunk=8).prefill()
    with pytest.raises(CacheFullError, match="'full'"):
        cache.acquire([1])
    with pytest.raises(NeverFitsError):
        request.decode([1])


def test_a_batch_gets_all_its_pages_or_none():
    cache = small_cache(full=36)
    batch = [(Request(cache, tokens, chunk=8).prefill(), [0]) for tokens in (A, B)]
    cache.synchronize()
    before = cache.capacity()
    with pytest.raises(CacheFullError):
        forward(cache, batch)
    assert cache.capacity() == before
    forward(cache, batch[:1])


def test_a_lone_request_is_not_refused_because_of_its_own_restore():
    cache = small_cache(swa=12, engine=ManualCopies())
    serve(cache, A, chunk=4)
    overwrite_pools(cache)
    assert serve(cache, [*A, *B], chunk=4).host_hit == 16


def test_flushed_twins_in_one_step_keep_the_window_that_one_of_them_has_left():
    cache, tokens = small_cache(swa=64), prompt(1, 24)
    ahead, behind = Request(cache, tokens), Request(cache, tokens, chunk=8)
    cache.flush()
    # The first frees the SWA pages of the first 8 tokens, and the second brings its own.
    forward(cache, [(ahead, tokens), (behind, tokens[:8])])
    cache.check()
    behind.prefill()


def test_a_request_outlives_a_flush_but_its_tokens_do_not():
    cache = small_cache()
    request = Request(cache, A, chunk=8)
    forward(cache, [(request, A[:8])])
    cache.flush()
    request.prefill().decode(range(9)).lease.release()
    assert cache.match(A).hit == 0
    assert_idle(cache)
    capacity = cache.capacity()
    assert all(usage.free == usage.total for usage in (*capacity.device.values(), capacity.host))


def test_close_drains_and_frees(device):
    cache = small_cache(device=device, engine=ManualCopies() if device == "cpu" else None)
    request = Request(cache, A).prefill()
    step = cache.prepare([(request.lease, [0])])
    pool = weakref.ref(step.pages(0).kv[0])
    cache.close()
    cache.close()
    assert cache.stats().backups == 1
    with pytest.raises(ClosedError, match="closed"):
        cache.match(A)
    with pytest.raises(StaleStepError):
        step.commit()
    request.lease.release()
    del step, request
    gc.collect()
    assert pool() is None


def test_many_namespaces_and_prompts_leave_a_bounded_tree():
    cache = small_cache(host=16 * PAGE_BYTES)
    for user in range(300):
        serve(cache, A[:5], Namespace(salt=str(user)))
        serve(cache, A[:2], Namespace(adapter=str(user)))
    assert len(cache._context.runtime.planner.radix.roots) <= 2 * (16 + 16)


def test_a_tree_deeper_than_the_recursion_limit():
    depth = sys.getrecursionlimit() + 100
    cache = small_cache(small_layout((None, 2), page_size=1), full=2 * depth)
    tokens = prompt(1, depth)
    with cache.acquire(tokens, chunk=1) as lease:
        for token in tokens:
            commit_unwritten(cache, lease, [token])
    cache.evict_device()
    with cache.acquire(tokens) as lease:
        assert lease.host_hit == depth - 1
    cache.flush()
    assert_idle(cache)


def test_threads_may_share_a_cache(device):
    def client(seed):
        hits = 0
        for number in range(25):
            tokens = prompt(number % 3, 8) + prompt(3 + seed, 5 + number % 7)
            hits += serve(cache, tokens, chunk=4, generate=[seed]).hit
            if number % 5 == seed:
                cache.evict_device()
        return hits

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with small_cache(full=128, swa=96, device=device, verify="raise") as cache:
            with ThreadPoolExecutor(4) as pool:
                assert min(pool.map(client, range(4))) > 0
            assert_idle(cache)
    finally:
        sys.setswitchinterval(interval)


def test_device_memory_is_shared_out_and_not_exceeded():
    layout = small_layout((None, 1024, 1024), page_size=64)
    for budget, shares in ((1 << 20, 1), (100 << 20, 4)):
        pools = PrefixCache(layout, device="cpu", device_memory=budget).capacity().device
        full, swa = pools["full"].total, pools["swa"].total
        assert swa == full // 64 // shares * 64
        assert 0.98 * budget < (full + 64) * 64 + (swa + 64) * 128 <= budget
