"""What the cache does with packed pages, and with those that overflow."""

import pytest
from engines import ENGINES
from support import (
    WILD,
    assert_idle,
    overwrite_pools,
    packable_layout,
    prompt,
    serve,
    small_cache,
    small_layout,
)

from hiradix import InvalidArgumentError
from hiradix.testing import LAYOUTS, Machine, ManualCopies, Setup

A = prompt(1, 24)


def wild(tokens, *positions):
    return [WILD + token if i in positions else token for i, token in enumerate(tokens)]


def packing_cache(windows=(None, 8), **options):
    return small_cache(packable_layout(windows), **{"pack": True, "host": "4MiB", **options})


def overflows(cache):
    stats = cache.stats()
    return stats.overflow_redone_pages, stats.overflow_dropped_pages


def host_used(cache):
    host = cache.capacity().host
    return host.total - host.free


@ENGINES
@pytest.mark.parametrize("verify", ["off", "raise"])
def test_packed_and_redone_pages_give_the_written_bytes(where, engine, verify):
    tokens = wild(A, 5, 9, 21)
    with packing_cache(device=where, engine=engine, verify=verify) as cache:
        serve(cache, tokens)
        cache.synchronize()
        assert overflows(cache) == (6, 0)
        assert (cache.stats().packed_pages, cache.capacity().copies_in_flight) == (6, 0)
        overwrite_pools(cache)
        assert serve(cache, [*tokens, 0]).host_hit == 24
        assert_idle(cache)


def test_the_same_budget_holds_more_tokens(device):
    held = {}
    for pack in (False, True):
        with packing_cache([None], pack=pack, full=16, host="3MiB", device=device) as cache:
            for tag in range(400):
                serve(cache, prompt(tag, 4))
            overwrite_pools(cache)
            held[pack] = sum(cache.match(prompt(tag, 5)).hit for tag in range(400))
            assert serve(cache, prompt(399, 5)).host_hit == 4
    assert held[True] >= 1.28 * held[False] > 0


def test_it_is_on_by_default_only_for_bf16_on_a_gpu(device):
    for layout, packs in (
        (packable_layout(), device == "cuda"),
        (small_layout([None] * 99), False),
    ):
        with small_cache(layout, device=device, host="4MiB") as cache:
            serve(cache, A)
            cache.synchronize()
            assert bool(cache.stats().packed_pages) == packs


def test_no_restore_reads_a_page_that_may_have_overflowed(device):
    tokens = wild(A, 13)
    engine = ManualCopies() if device == "cpu" else None
    with packing_cache(device=device, engine=engine) as cache:
        serve(cache, tokens)
        cache._context.requests.owner.evict(0, 99)  # Without the public call's poll.
        lease = serve(cache, [*tokens, 0])
        assert (lease.host_hit, lease.error, overflows(cache)[1]) == (12, None, 2)
        assert_idle(cache)


def test_a_device_hit_and_a_raw_page_wait_for_no_backup():
    for pack in (True, False):
        with packing_cache(engine=(copies := ManualCopies()), pack=pack) as cache:
            serve(cache, A)
            if not pack:
                cache.evict_device()
            with cache.acquire([*A, 0]) as lease:
                assert (lease.hit, copies.pending[0].direction) == (24, "backup")


def test_a_page_that_overflowed_is_not_packed_again():
    tokens = wild(A, 1)
    with packing_cache() as cache:
        serve(cache, tokens)
        cache.synchronize()
        cache.evict_host()
        overwrite_pools(cache)
        assert overflows(cache) == (2, 0)
        assert serve(cache, [*tokens, 0]).host_hit == 24


def test_an_overflow_after_a_flush_leaks_nothing():
    with packing_cache(engine=ManualCopies()) as cache:
        serve(cache, wild(A, 1))
        cache.flush()
        assert_idle(cache)
        assert (host_used(cache), cache.stats().backups) == (0, 1)


def test_a_model_that_keeps_overflowing_falls_back_to_raw_and_says_so(caplog):
    with packing_cache([None]) as cache:
        for tag in range(12):
            serve(cache, wild(prompt(tag, 8), 0, 4))
            cache.synchronize()
        assert overflows(cache) == (16, 0)
        assert ["stored raw" in record.getMessage() for record in caplog.records] == [True]
        overwrite_pools(cache)
        assert serve(cache, wild(prompt(11, 9), 0, 4)).host_hit == 8


def test_rare_overflows_leave_packing_on(caplog):
    with packing_cache([None]) as cache:
        for tag in range(120):
            serve(cache, wild(prompt(tag, 4), 4 * (tag % 10)))
            cache.synchronize()
        assert (overflows(cache), caplog.records) == ((12, 0), [])


def test_cutting_out_a_full_page_does_not_hide_an_swa_page_that_overflowed():
    with Machine(Setup(LAYOUTS["packed"], (24, 20), 1637376, pack=True)) as machine:
        machine.serve(decode=1)
        machine.acquire(space=3)
        machine.acquire(grow=31)
        machine.serve(base=4, grow=14821, token=2)
        machine.forward(more=1, draft=6)
        machine.serve(base=5, grow=6, token=2)
    assert machine.totals["overflow_dropped_pages"] == 1


def test_pack_must_be_a_bool():
    with pytest.raises(InvalidArgumentError, match="pack must be"):
        packing_cache(pack="off")
