"""Two real gloo processes make the same calls, and their copies end at different steps."""

import contextlib
from dataclasses import astuple, replace

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import join_group
from support import (
    Request,
    assert_idle,
    overwrite_pools,
    packable_layout,
    prompt,
    serve,
    small_cache,
    small_layout,
)

from hiradix import InvalidArgumentError, RestartError
from hiradix.testing._manual_copies import ManualCopies

A = prompt(1, 16)


def state(cache):
    stats = replace(cache.stats(), backup_seconds=0, restore_seconds=0)
    return astuple(cache.capacity()), astuple(stats), cache.match([*A, 0]).hit


def late_copy(rank, cache, copies):
    serve(cache, A)
    states = []
    for step in range(8):
        if step == (3, 6)[rank]:
            copies.complete()  # From step 3 to step 6, rank 0 has nothing queued.
        cache.poll()
        cache.evict_host()
        states.append((cache.capacity().copies_in_flight, state(cache)))
    return states


def one_sided_failure(rank, cache, copies):
    serve(cache, A)
    overwrite_pools(cache)
    with cache.acquire([*A, 0]) as lease:
        copies.fail() if rank else copies.complete()
        cache.poll()
        return type(lease.error).__name__, state(cache)


def one_sided_damage(rank, cache, copies):
    serve(cache, A)
    with Request(cache, [*A, 0]).lease as lease:
        step = cache.prepare([(lease, [0])])
        pages = step.pages(0)
        pages.kv[0].view(torch.uint8)[pages.table[0, 2], 0, 0, 0] ^= rank
        step.commit()
        before = cache.match([*A, 0]).hit
        found = [(v.rank, v.expected_position) for v in cache.verdict()]
        return before, found, type(lease.error).__name__, state(cache)


def overflow_on_one_rank(rank, cache, copies):
    """Page 2 of A does not pack on rank 1. Returns A's FULL bytes."""
    with cache.acquire(A) as lease:
        step = cache.prepare([(lease, A)])
        values = torch.ones((16, 1, 768), dtype=torch.bfloat16).cumsum(0)
        if rank:
            values[9].view(torch.uint8).random_()
        for layer in (0, 1):
            step.write(layer, values, values)
        step.commit()
    return values.view(torch.uint8)


def one_sided_overflow(rank, cache, copies):
    written = overflow_on_one_rank(rank, cache, copies)
    overwrite_pools(cache)
    with cache.acquire([*A, 0]) as lease:
        pages = cache.prepare([(lease, [0])]).pages(0)
        found = pages.kv[0].view(torch.uint8)[pages.table[0, :4]].flatten(0, 1)
        return torch.equal(found, written), cache.stats().spilled_pages, state(cache)


def one_sided_interrupt(rank, cache, copies):
    serve(cache, A)
    running = Request(cache, [*A, 0])
    if rank:
        cache._context.runtime.planner.residency.evict_host = lambda size: 1 / 0
    with contextlib.suppress(ZeroDivisionError):
        cache.evict_host()
    with pytest.raises(RestartError):
        cache.poll()
    running.lease.release()
    hits = [serve(cache, A).hit, serve(cache, [*A, 0]).hit]
    return type(running.lease.error).__name__, hits, cache.synchronize(), astuple(cache.capacity())


def one_sided_call(rank, cache, copies):
    serve(cache, A)
    if rank:
        serve(cache, prompt(2, 8))
    with pytest.raises(RestartError, match="same calls"):
        cache.poll()
    return cache.match([*A, 0]).hit


DIFFERENCES = {
    "page_size": {"layout": small_layout(page_size=8)},
    "windows": {"layout": small_layout((None, 12))},
    "bytes of a page": {"layout": small_layout((None, 8, 8))},
    "device pool": {"swa": 36},
    "host tier": {"host": "2MiB"},
    "pack": {"pack": True},
    "verify": {"verify": "log"},
    "eviction": {"eviction": "lru"},
}


def refusals(rank):
    messages = {}
    for name, options in DIFFERENCES.items():
        with pytest.raises(InvalidArgumentError) as refusal:
            small_cache(group=dist.group.WORLD, **(options if rank else {}))
        messages[name] = str(refusal.value)
    return messages


def run_rank(rank, folder):
    results = {"refusals": refusals(rank)}
    packed = (one_sided_overflow,)
    one_sided = (one_sided_failure, one_sided_damage, one_sided_interrupt, one_sided_call)
    for scenario in (late_copy, *one_sided, *packed):
        copies, layout = ManualCopies(), packable_layout() if scenario in packed else None
        options = {"engine": copies, "group": dist.group.WORLD, "verify": "log", "pack": True}
        with small_cache(layout, **options) as cache:
            results[scenario.__name__] = scenario(rank, cache, copies)
            assert_idle(cache)
    torch.save(results, f"{folder}/{rank}")


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(join_group, (2, folder, run_rank), nprocs=2)
    first, second = (torch.load(folder / str(rank)) for rank in (0, 1))
    assert first == second
    return first


def test_07_ranks_diverge(agreed):
    assert [in_flight for in_flight, _ in agreed["late_copy"]] == [1] * 6 + [0] * 2


def test_a_copy_that_fails_on_one_rank_fails_on_all(agreed):
    error, (*_, hit) = agreed["one_sided_failure"]
    assert (error, hit) == ("CopyError", 0)


def test_a_verdict_is_agreed_before_the_tree_changes(agreed):
    before, found, error, (*_, hit) = agreed["one_sided_damage"]
    assert (before, found, error, hit) == (16, [(1, 8)], "CorruptionError", 8)


def test_a_page_that_overflows_on_one_rank_keeps_its_spill_on_all(agreed):
    assert agreed["one_sided_overflow"][:2] == (True, 2)


def test_a_call_that_is_cut_short_on_one_rank_starts_all_of_them_again(agreed):
    assert agreed["one_sided_interrupt"][:3] == ("RestartError", [0, 16], [])


def test_ranks_that_make_different_calls_are_told_and_start_again(agreed):
    assert agreed["one_sided_call"] == 0


@pytest.mark.parametrize("name", DIFFERENCES)
def test_ranks_that_differ_are_refused_by_name(agreed, name):
    assert name in agreed["refusals"][name].partition(":")[0]


def test_a_group_must_be_a_gloo_group():
    with pytest.raises(InvalidArgumentError, match="gloo"):
        small_cache(group="world")
