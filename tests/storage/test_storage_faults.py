"""What has gone wrong in other caches' third tiers. Here each is a miss, or nothing at all."""

import os
import signal
import struct
import threading
import time

import numpy as np
import pytest
import stores
import xxhash
from stored import (
    A,
    B,
    eventually,
    fetch_and_serve,
    hit_after_restart,
    names,
    opened,
    read_object,
    replace_object,
    stored_cache,
    write,
)
from support import Request, assert_idle, overwrite_pools, prompt, serve, small_layout

from hiradix import CorruptionError, Layout, Media, Namespace
from hiradix._base.layout import FULL
from hiradix.testing import ManualCopies

SWA, FULL_ONLY = 1, small_layout((None,))


def _like(**changes):
    shape = {"kv_heads": 1, "head_dim": 8, "dtype": "float32", "page_size": 4} | changes
    return {"layout": Layout.for_attention(shape.pop("windows", (None, 8)), **shape)}


OTHERS = {
    "weights": {"storage": {"model": "m at another revision"}},
    "dtype of the same size": _like(dtype="int32"),
    "heads of the same size": _like(kv_heads=2, head_dim=4),
    "window": _like(windows=(None, 7)),
    "page size": _like(page_size=2),
    "canary": {"verify": "log"},
}


def test_other_weights_dtypes_and_layouts_miss(url):
    write(url, A)
    hits = {name: hit_after_restart(url, A, **options) for name, options in OTHERS.items()}
    assert hits == dict.fromkeys(OTHERS, 0)


@pytest.mark.parametrize("verify", ["off", "log"])
def test_another_context_parallel_rank_misses(url, verify):
    first, second = (
        Layout(small_layout().components, 4, context_parallel=(2, rank)) for rank in (0, 1)
    )
    write(url, A, layout=first, verify=verify)
    assert [hit_after_restart(url, A, layout=x, verify=verify) for x in (second, first)] == [0, 600]


def test_numpy_integers_name_the_same_context_parallel_rank(tmp_path):
    plain, from_numpy = (
        Layout(small_layout().components, 4, context_parallel=(number(2), number(1)))
        for number in (int, np.int64)
    )
    write(tmp_path, A, layout=from_numpy)
    assert hit_after_restart(tmp_path, A, layout=plain) == 600


def test_a_request_from_before_a_weight_update_writes_nothing_under_the_new_name(url):
    with stored_cache(url) as cache:
        request = Request(cache, A, chunk=300)
        serve(cache, B)
        cache.flush(model="new")
        with request.lease:
            request.prefill()
    assert [hit_after_restart(url, p, storage={"model": "new"}) for p in (A, B)] == [0, 0]


def test_other_adapters_salts_and_images_miss(url):
    cat, dog = [Media(590, "cat")], [Media(590, "dog")]
    ours = Namespace("salt", "adapter", cat)
    with stored_cache(url) as cache:
        serve(cache, A, ours)
    others = [
        Namespace("salt", "other", cat),
        Namespace("other", "adapter", cat),
        Namespace(b"salt", "adapter", cat),
        Namespace("salta", "dapter", cat),
        Namespace("salt\ud800", "adapter", cat),
        Namespace("salt", "adapter", dog),
        Namespace("salt", "adapter", [Media(591, "cat")]),
        Namespace("salt", "adapter"),
    ]
    with stored_cache(url, full=8192, swa=8192) as cache:
        assert all(cache.prefetch(A, namespace).wait(60) for namespace in others)
        assert cache.stats().storage_reads == 0
        assert fetch_and_serve(cache, A, ours) == 600


def test_a_missing_window_leaves_the_longest_end_that_has_one(url):
    with stored_cache(url) as cache, opened(url) as store:
        serve(cache, A[:301])
        serve(cache, A)
        cache.synchronize()
        store.delete(names(cache, A, SWA))
    assert hit_after_restart(url, A) == 300
    assert hit_after_restart(url, A) == 600


def test_a_hole_ends_the_hit_and_is_filled_again(url):
    write(url, A + B, layout=FULL_ONLY)
    with stored_cache(url, FULL_ONLY) as cache, opened(url) as store:
        store.delete(names(cache, A + B, FULL)[1:2])
        assert fetch_and_serve(cache, A + B) == 256
    assert cache.stats().storage_write_bytes == 256 * 64 + 80
    assert hit_after_restart(url, A + B, layout=FULL_ONLY) == 1200


def test_an_object_that_vanishes_after_its_lookup_is_computed_again(url):
    write(url, A[:301], A)
    with stored_cache(url) as cache:
        store, (name,) = cache._context.runtime.storage.store, names(cache, A, FULL)[-1:]
        get = store.get
        store.get = lambda *arguments: store.delete([name]) or get(*arguments)
        assert fetch_and_serve(cache, A) == 300
        assert_idle(cache)


def _flip(at):
    return lambda data, _: data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


DAMAGE = {
    "torn": lambda data, _: data[: len(data) // 2],
    "shorter than a header": lambda data, _: data[:10],
    "longer": lambda data, _: data + bytes(20_000),
    "a zeroed block": lambda data, _: data[:4096] + bytes(4096) + data[8192:],
    "a bit of the body": _flip(-2),
    "a bit of the version": _flip(24),
    "a bit of the magic": _flip(0),
    "another object": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_is_a_miss_and_is_replaced(url, damage, caplog):
    write(url, A, layout=FULL_ONLY)
    with stored_cache(url, FULL_ONLY) as cache, opened(url) as store:
        first, second, _ = names(cache, A, FULL)
        sound = read_object(store, second)
        replace_object(store, second, DAMAGE[damage](sound, read_object(store, first)))
        assert fetch_and_serve(cache, A) == 256
        assert_idle(cache)
        assert cache.stats().storage_errors == 1
        assert read_object(store, second) == sound
    assert "is deleted" in caplog.text


def test_an_object_of_a_newer_format_is_a_miss_and_stays(url, caplog):
    write(url, A, layout=FULL_ONLY)
    with stored_cache(url, FULL_ONLY) as cache, opened(url) as store:
        name = names(cache, A, FULL)[1]
        rest = struct.pack("<I", 2) + read_object(store, name)[28:]
        replace_object(store, name, newer := b"hiradix\0" + xxhash.xxh3_128_digest(rest) + rest)
        assert fetch_and_serve(cache, A) == 256
        assert_idle(cache)
        assert read_object(store, name) == newer
    assert "has the format 2" in caplog.text


class Gate:
    """Holds one of a real store's methods: it does its work, and then hangs until it is opened."""

    def __init__(self, cache, method):
        store, self.open, self.reached = cache._context.runtime.storage.store, threading.Event(), 0
        self.passed, real = 0, getattr(store, method)

        def held(*arguments):
            self.reached += 1
            self.open.wait(60)
            try:
                return real(*arguments)
            finally:
                self.passed += 1

        setattr(store, method, held)


def test_a_read_that_hangs_is_given_up_and_its_late_answer_lands_nowhere(url):
    write(url, A)
    with stored_cache(url, storage={"timeout": 1}, host=700 * 128) as cache:
        gate, fetch = Gate(cache, "get"), cache.prefetch(A)
        eventually(lambda: gate.reached)
        assert not fetch.wait(0.01)
        assert serve(cache, A[:41]).hit == 0  # Its caller's deadline has passed.
        assert fetch.wait(60)
        assert cache.stats().storage_errors > 0
        cache.flush(model="other")
        assert_idle(cache)
        serve(cache, B)
        overwrite_pools(cache)  # These host pages are the ones that the read was for.
        gate.open.set()
        eventually(lambda: gate.passed == gate.reached)
        eventually(lambda: not cache._context.runtime.storage._lanes["read"].running)
        assert serve(cache, B).host_hit == 600


def test_nothing_queues_behind_a_store_that_hangs(tmp_path):
    with stored_cache(tmp_path, storage={"timeout": 1}) as cache:
        gate = Gate(cache, "exists")
        assert all(fetch.wait(60) for fetch in [cache.prefetch(A), cache.prefetch(B)])
        assert all(cache.prefetch(prompt(tag, 601)).wait(60) for tag in range(20))
        assert cache._context.runtime.storage.workers._queues["lookup"].empty()
        gate.open.set()


def test_close_does_not_wait_for_a_client_that_hangs_in_its_own(tmp_path):
    cache = stored_cache(tmp_path, storage={"close_timeout": 0.2})
    gate = Gate(cache, "close")
    cache.close()
    assert not gate.passed
    gate.open.set()


def test_an_abort_during_a_prefetch_returns_its_pages_and_its_quota(url):
    write(url, A, B)
    with stored_cache(url, host=700 * 128) as cache:
        context, gate = cache._context, Gate(cache, "get")
        planner, key = context.runtime.planner, cache.prefetch(A)._record.key
        planner.end_fetches()
        # As for a request in a server's queue.
        aborted = context.call(lambda: planner.prefetch(key, awaited=True))
        eventually(lambda: gate.reached)
        assert cache.capacity().host.held > 0
        waiting = cache.prefetch(B)
        assert not waiting.wait(0.2)
        context.call(planner.end_fetch, aborted)
        gate.open.set()
        assert waiting.wait(60) and serve(cache, B).hit == 600
        assert_idle(cache)


def test_slow_writes_are_dropped_and_leave_the_host_to_the_requests(url):
    with stored_cache(url, host="1MiB", storage={"timeout": 120}) as cache:
        gate = Gate(cache, "put")
        for tag in range(300):
            serve(cache, tokens := prompt(tag, 101))
            if not tag:
                eventually(lambda: gate.reached)
            cache.poll()
            assert cache.capacity().host.held < 0.3 * (1 << 20)
        cache.evict_device()
        assert serve(cache, tokens).host_hit == 100
        assert cache.stats().storage_drops > 0
        gate.open.set()
        assert_idle(cache)
    assert hit_after_restart(url, prompt(0, 101)) == 100


def test_close_ends_in_its_time_while_a_write_hangs(url):
    cache = stored_cache(url, storage={"timeout": 120, "close_timeout": 0.3})
    gate = Gate(cache, "put")
    serve(cache, A)
    eventually(lambda: gate.reached)
    cache.close()
    assert not gate.passed
    gate.open.set()
    eventually(lambda: gate.passed == gate.reached)


def test_what_was_computed_from_a_restore_that_fails_is_not_written(url):
    with stored_cache(url, FULL_ONLY, engine=(copies := ManualCopies())) as cache:
        serve(cache, A)
        overwrite_pools(cache)
        with cache.acquire(A + B) as lease:
            step = cache.prepare([(lease, (A + B)[600:])])
            step.wait()
            step.commit()
            eventually(lambda: cache._context.runtime.planner.storage.saves.guarded_bytes)
            cache._context.call(copies.complete, "backup")
            time.sleep(0.2)
            cache._context.call(copies.fail, "restore")
    assert cache.stats().storage_drops == 1
    assert hit_after_restart(url, A + B, layout=FULL_ONLY) == 600


def test_the_canarys_finding_reaches_a_caller_and_turns_storage_off(url, caplog):
    with stored_cache(url, FULL_ONLY, verify="raise") as cache:
        serve(cache, A)
        cache.synchronize()
        with cache.acquire(A + B) as lease:
            step = cache.prepare([(lease, (A + B)[600:])])
            pages = step.pages(0)
            pages.kv[0][pages.table[0, 2]] = 1
            step.commit()
            eventually(lambda: "storage is off" in caplog.text)
            with pytest.raises(CorruptionError):
                cache.poll()
    assert hit_after_restart(url, A + B, layout=FULL_ONLY, verify="raise") == 600


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_a_forked_child_a_prefetch_is_a_miss(tmp_path):
    write(tmp_path, A)
    with stored_cache(tmp_path) as cache:
        assert cache.prefetch(B).wait(60)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(not cache.prefetch(A).wait() or cache.match(A).hit > 0)
        assert os.waitpid(child, 0)[1] == 0


@pytest.fixture(params=["valkey", "mooncake"])
def daemon(request):
    """A store of this test's own."""
    with getattr(stores, request.param)() as started:
        yield started


@pytest.mark.stores
def test_a_store_that_dies_is_a_miss_and_the_cache_lives(daemon):
    write(daemon.url, A)
    with stored_cache(daemon.url, storage={"timeout": 2}) as cache:
        daemon.stop()
        assert fetch_and_serve(cache, A) == 0
        assert_idle(cache)
        assert serve(cache, A).hit == 600
        assert cache.stats().storage_errors > 0 and cache.stats().storage_drops > 0


@pytest.mark.stores
def test_a_frozen_store_is_a_miss_and_is_used_again_once_it_answers(daemon):
    write(daemon.url, A, B)
    frozen = getattr(daemon, "peer", daemon)  # Mooncake's master then still says that they exist.
    with stored_cache(daemon.url, storage={"timeout": 1}) as cache:
        frozen.send(signal.SIGSTOP)
        assert fetch_and_serve(cache, A) == 0
        overwrite_pools(cache)
        frozen.send(signal.SIGCONT)
        eventually(lambda: cache.prefetch(B).wait() and cache.match(B).hit)
        assert [serve(cache, tokens).host_hit for tokens in (A, B)] == [600, 600]
        assert_idle(cache)


@pytest.mark.stores
def test_a_cache_starts_before_its_valkey(caplog):
    with stores.valkey() as daemon:
        daemon.stop()
        with stored_cache(daemon.url) as cache:
            assert "every prefetch is a miss" in caplog.text
            daemon.start()
            write(daemon.url, A)
            assert fetch_and_serve(cache, A) == 600


@pytest.mark.stores
@pytest.mark.parametrize("kind", ["valkey", "mooncake"])
def test_a_store_that_is_full_serves_only_right_bytes(kind):
    layout = Layout.for_attention([None], kv_heads=8, head_dim=128, dtype="float32")
    prompts, options = [prompt(tag, 513) for tag in range(12)], {"layout": layout, "host": "32MiB"}
    small = stores.valkey(memory="24mb") if kind == "valkey" else stores.mooncake(32 << 20)
    with small as daemon:
        for tokens in prompts:
            write(daemon.url, tokens, **options)
        with stored_cache(daemon.url, **options) as cache:
            assert 0 < sum(fetch_and_serve(cache, tokens) for tokens in prompts[::-1]) < 12 * 512
