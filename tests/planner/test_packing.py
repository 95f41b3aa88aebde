"""What the cache does with packed pages, with those that overflow, and with its strides."""

import pytest
import torch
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

from hiradix import Buffer, Component, InvalidArgumentError, Layout
from hiradix._base.plans.codes import longest_packed
from hiradix._base.plans.copies import PLANES
from hiradix.testing import ManualCopies

A = prompt(1, 24)


def wild(tokens, *positions):
    return [WILD + token if i in positions else token for i, token in enumerate(tokens)]


def packing_cache(windows=(None, 8), **options):
    return small_cache(packable_layout(windows), **{"pack": True, "host": "4MiB", **options})


def overflows(cache):
    return cache.stats().spilled_pages


def host_used(cache):
    host = cache.capacity().host
    return host.total - host.free


@ENGINES
@pytest.mark.parametrize("verify", ["off", "raise"])
def test_pages_that_fit_and_pages_that_overflow_give_the_written_bytes(where, engine, verify):
    tokens = wild(A, 5, 9, 21)
    with packing_cache(device=where, engine=engine, verify=verify) as cache:
        serve(cache, tokens)
        cache.synchronize()
        assert (overflows(cache), cache.stats().packed_pages) == (6, 6)
        overwrite_pools(cache)
        assert serve(cache, [*tokens, 0]).host_hit == 24
        assert_idle(cache)


def test_the_same_budget_holds_more_tokens(device):
    held = {}
    for pack in (False, True):
        with packing_cache([None], pack=pack, full=16, host="3MiB", device=device) as cache:
            for tag in range(480):
                serve(cache, prompt(tag, 4))
                cache.synchronize()
            overwrite_pools(cache)
            held[pack] = sum(cache.match(prompt(tag, 5)).hit for tag in range(480))
            assert serve(cache, prompt(479, 5)).host_hit == 4
    assert held[True] >= 1.28 * held[False] > 0


def test_it_is_on_by_default_only_for_short_floats_on_a_gpu(device):
    for layout, packs in (
        (packable_layout(), device == "cuda"),
        (small_layout([None] * 99), False),
    ):
        with small_cache(layout, device=device, host="4MiB") as cache:
            serve(cache, A)
            cache.synchronize()
            assert bool(cache.stats().packed_pages) == packs


def test_a_page_that_overflows_after_its_source_was_freed_is_restored_at_once(device):
    tokens = wild(A, 13)
    engine = ManualCopies() if device == "cpu" else None
    with packing_cache(device=device, engine=engine) as cache:
        serve(cache, tokens)
        cache._context.requests.owner.evict(0, 99)  # Without the public call's poll.
        with cache.acquire([*tokens, 0]):
            assert engine is None or engine.pending[0].direction == "backup"
        assert serve(cache, [*tokens, 0]).hit == 24
        cache.synchronize()
        overwrite_pools(cache)
        assert (serve(cache, [*tokens, 0]).host_hit, overflows(cache)) == (24, 2)
        assert_idle(cache)


def test_only_a_page_that_overflows_keeps_its_spill():
    with packing_cache([None], engine=ManualCopies()) as cache:
        page, longest = cache._context.runtime.pools.formats[0], longest_packed(768)
        serve(cache, wild(A, 13))
        assert host_used(cache) == PLANES * 6 * longest
        cache.synchronize()
        assert host_used(cache) == PLANES * (5 * page.usual_bytes + longest)


def test_synchronize_frees_a_backups_spills_while_the_next_backup_runs(monkeypatch):
    copies, used = ManualCopies(), []
    with packing_cache([None], engine=copies) as cache:
        for tag in range(3):
            serve(cache, prompt(tag, 4))
        assert len(copies.pending) == 3
        complete, page = copies.complete_next, cache._context.runtime.pools.formats[0]
        monkeypatch.setattr(
            copies, "complete_next", lambda lane: (used.append(host_used(cache)), complete(lane))
        )
        cache.synchronize()
        spill = longest_packed(768) - page.usual_bytes
        assert used == [PLANES * (3 * page.usual_bytes + n * spill) for n in (3, 2, 1)]


def test_an_overflow_after_a_flush_leaks_nothing():
    with packing_cache(engine=ManualCopies()) as cache:
        serve(cache, wild(A, 1))
        cache.flush()
        assert_idle(cache)
        assert (host_used(cache), cache.stats().backups) == (0, 1)


def test_a_host_with_no_room_for_spills_stores_pages_raw():
    with packing_cache([None], host=6 * packable_layout([None]).page_bytes[0]) as cache:
        serve(cache, A)
        overwrite_pools(cache)
        assert (serve(cache, [*A, 0]).host_hit, cache.stats().packed_pages) == (24, 0)


class Feed:
    """Requests of 16 pages whose bytes the test chooses."""

    def __init__(self, dtype):
        self._dtype = dtype
        layout = Layout(
            [Component("full", [Buffer(0, "kv", (32768 // dtype.itemsize,), dtype)])], 1
        )
        self.cache = small_cache(layout, full=64, host="8MiB", pack=True)
        self._random = torch.Generator().manual_seed(0)

    def normal(self, dtype, spread=0.0):
        values, scales = torch.randn((2, 16, 32768 // dtype.itemsize), generator=self._random)
        return (values * 2 ** (spread * scales)).to(dtype).view(self._dtype)

    def random(self):
        return torch.randint(256, (16, 32768), generator=self._random).byte().view(self._dtype)

    def ratio(self, rows, requests=1):
        """Of the last request. Returns it with the pages that it had overflow."""
        for _ in range(requests):
            self.cache.flush()
            before, tokens = overflows(self.cache), list(range(16))
            with self.cache.acquire(tokens) as lease:
                step = self.cache.prepare([(lease, tokens)])
                step.write(0, rows)
                step.commit()
            self.cache.evict_device()
            self.cache.synchronize()
        return rows.nbytes / host_used(self.cache), overflows(self.cache) - before


@pytest.mark.parametrize(
    ("dtype", "least"),
    [(torch.bfloat16, 1.4), (torch.float8_e4m3fn, 1.11), (torch.float8_e5m2, 1.28)],
)
def test_plain_bytes_get_the_stride_of_what_they_hold(dtype, least):
    feed = Feed(torch.uint8)
    ratio, overflowed = feed.ratio(feed.normal(dtype), 20)
    assert ratio > least and not overflowed


def test_the_stride_grows_at_once_for_values_that_spread_widely():
    feed = Feed(torch.bfloat16)
    rows = feed.normal(torch.bfloat16, spread=2)
    assert feed.ratio(rows)[1] == 16
    ratio, overflowed = feed.ratio(rows)
    assert 1.25 < ratio < 1.4 and not overflowed


def test_data_that_does_not_shrink_is_stored_raw_until_it_does(caplog, monkeypatch):
    monkeypatch.setattr("hiradix._planner.packing._SAMPLES", 256)
    monkeypatch.setattr("hiradix._planner.packing._SURVEY_EVERY", 2)
    feed = Feed(torch.bfloat16)
    assert feed.ratio(feed.random(), 34) == (1, 0)
    assert ["stored raw" in record.getMessage() for record in caplog.records] == [True]
    assert feed.ratio(feed.normal(torch.bfloat16), 34)[0] > 1.4


def test_rare_pages_that_do_not_shrink_leave_the_stride_alone(caplog):
    feed = Feed(torch.bfloat16)
    rows = feed.normal(torch.bfloat16)
    rows[3] = feed.random()[0]
    ratio, overflowed = feed.ratio(rows, 20)
    assert ratio > 1.36 and (overflowed, caplog.records) == (1, [])


def test_pack_must_be_a_bool():
    with pytest.raises(InvalidArgumentError, match="pack must be"):
        packing_cache(pack="off")
