"""The library with a sound store."""

import gc
import logging
import threading
import time
import weakref

import pytest
import recurrent
from prometheus_client import CollectorRegistry
from stored import A, B, eventually, fetch_and_serve, files, hit_after_restart, stored_cache, write
from support import (
    WILD,
    Request,
    assert_idle,
    odd_layout,
    overwrite_pools,
    packable_layout,
    prompt,
    serve,
    small_cache,
    small_layout,
)

from hiradix import ClosedError, InvalidArgumentError, Storage, StorageError
from hiradix.metrics import Collector

LAYOUTS = {
    "hybrid": small_layout(),
    "full only": small_layout((None,)),
    "windows only": small_layout((8, 300)),
    "pages of 1": small_layout(page_size=1),
    "odd buffers": odd_layout(4),
}


@pytest.mark.parametrize("verify", ["off", "raise"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_new_cache_hits_what_a_closed_one_had(url, name, verify, device):
    options = {"layout": LAYOUTS[name], "verify": verify, "device": device}
    with stored_cache(url, **options) as cache:
        serve(cache, A, generate=prompt(3, 43))
    assert hit_after_restart(url, A, **options) == 600
    assert hit_after_restart(url, A + prompt(3, 43) + B, **options) == 644


def test_a_hit_counts_as_storages_once(url):
    written = write(url, A)
    with stored_cache(url) as cache:
        assert cache.match(A).hit == 0
        fetch = cache.prefetch(A)
        assert fetch.wait() and fetch.ready
        first = serve(cache, A)
        overwrite_pools(cache)
        second = serve(cache, A)
        assert_idle(cache)
        registry, stats = CollectorRegistry(), cache.stats()
        registry.register(Collector(cache))
        value = registry.get_sample_value
        assert value("hiradix_hit_tokens_total", {"tier": "storage"}) == 600
        assert value("hiradix_storage_bytes_total", {"direction": "read"}) > 600 * 64
        assert value("hiradix_storage_seconds_total", {"direction": "read"}) > 0
        assert value("hiradix_storage_pending") == value("hiradix_storage_errors_total") == 0
    assert [(lease.host_hit, lease.storage_hit) for lease in (first, second)] == [
        (600, 600),
        (600, 0),
    ]
    assert (stats.hit_storage, stats.hit_host, stats.hit_rate) == (600, 600, 600 / 601)
    assert stats.storage_writes == 0
    assert (
        written.storage_write_bytes - 1000 < stats.storage_read_bytes < written.storage_write_bytes
    )


def test_a_cache_that_makes_no_call_writes_and_fetches(url):
    with stored_cache(url) as first, stored_cache(url) as second:
        serve(first, A)
        eventually(lambda: first.stats().storage_writes and not first.capacity().storage_pending)
        fetch = second.prefetch(A)
        eventually(lambda: fetch.ready)
        assert serve(second, A).storage_hit == 600


def test_a_prompt_is_shared_while_its_answer_is_generated(url):
    with stored_cache(url) as cache, Request(cache, A).prefill().lease:
        cache.synchronize()
        assert hit_after_restart(url, A) == 600


def test_only_the_windows_that_retention_keeps_are_stored(tmp_path):
    write(tmp_path, A)
    token, header = 64, 80  # Each component has K and V of 8 floats.
    assert sum(f.stat().st_size - header for f in files(tmp_path)) == (600 + 8) * token
    assert hit_after_restart(tmp_path, A[:300] + B) == 0


def test_without_windows_any_span_can_be_hit(url):
    write(url, A, layout=LAYOUTS["full only"])
    assert hit_after_restart(url, A[:555] + B, layout=LAYOUTS["full only"]) == 512


def test_the_window_of_a_shared_prompt_is_stored_once_two_requests_part_there(url):
    write(url, A[:300] + prompt(3, 50), A[:300] + prompt(4, 50))
    assert hit_after_restart(url, A[:300] + B) == 300


def test_only_what_the_cache_lacks_is_read(url):
    whole = write(url, A + B).storage_write_bytes
    with stored_cache(url) as cache:
        serve(cache, A)
        assert fetch_and_serve(cache, A + B) == 1200
        stats = cache.stats()
    assert stats.hit_storage == 600
    assert stats.storage_read_bytes < 0.6 * whole


def test_a_window_alone_is_read_where_the_cache_has_all_full_pages(url):
    write(url, A)
    with stored_cache(url) as cache, Request(cache, A + B).prefill().lease:
        cache.evict_device(component="swa")
        cache.synchronize()
        cache.evict_host()
        assert cache.match(A).hit == 0
        assert fetch_and_serve(cache, A) == 600
        assert cache.stats().storage_read_bytes < 1000


def test_fetches_of_one_prefix_read_it_once(url):
    whole = write(url, A).storage_write_bytes
    with stored_cache(url) as cache:
        fetches = [cache.prefetch([*A, token]) for token in range(20)]
        assert all(fetch.wait(60) for fetch in fetches)
        assert cache.stats().storage_read_bytes < whole
        assert serve(cache, A).hit == 600


def test_a_host_smaller_than_the_prefix_gets_its_head(url):
    write(url, A + B, layout=LAYOUTS["full only"])
    assert hit_after_restart(url, A + B, layout=LAYOUTS["full only"], host=600 * 64) == 512


def test_what_a_request_asked_not_to_keep_is_not_written(tmp_path):
    with stored_cache(tmp_path) as cache, cache.acquire(A, keep=False) as lease:
        step = cache.prepare([(lease, A)])
        step.wait()
        step.commit()
    assert not files(tmp_path)


@pytest.mark.parametrize("options", [{}, {"full": False}, {"window": 8}])
def test_recurrent_state_is_stored(url, options, device):
    def cache():
        layout, storage = recurrent.state_layout(**options), Storage(url, model="m")
        return recurrent.state_cache(layout, tokens=2048, storage=storage, device=device)

    with cache() as first:
        recurrent.serve(first, A, generate=B[:23], chunk=64)
    for tokens, hit in ((A, 600), (A + B, 624), (A[:400], 0)):
        with cache() as second:
            assert second.prefetch(tokens).wait(60)
            assert recurrent.serve(second, tokens).storage_hit == hit


def test_pages_are_stored_packed_and_those_that_overflow_come_back_too(url, device):
    options = {"layout": packable_layout(), "pack": True, "host": "16MiB", "device": device}
    tame, wild = A[:301], [*B[:270], WILD, WILD + 1, WILD + 2, *B[:28]]
    assert write(url, tame, **options).storage_write_bytes < 0.74 * (300 + 8) * 3072
    write(url, wild, **options)
    for tokens in (tame, wild):
        assert hit_after_restart(url, tokens, **options) == 300


def test_pages_that_lie_raw_on_the_host_come_back(url, device):
    options = {"layout": packable_layout(), "pack": True, "host": "16MiB", "device": device}
    with stored_cache(url, **options) as cache:
        packing = cache._context.runtime.planner.packing
        packing.choose = packing.raw
        serve(cache, A[:101])
    assert cache.stats().packed_pages == 0
    assert hit_after_restart(url, A[:101], **options) == 100


def test_a_flush_turns_storage_off_until_one_names_the_model(url, caplog):
    write(url, A)
    with stored_cache(url) as cache:
        cache.prefetch(A)
        cache.flush()
        assert "storage is off" in caplog.text
        assert fetch_and_serve(cache, A) == 0
        serve(cache, B)
        cache.flush(model="new")
        assert fetch_and_serve(cache, A[:301]) == 0
        cache.synchronize()
        cache.flush(model="m")
        assert [fetch_and_serve(cache, tokens) for tokens in (A, B)] == [600, 0]
    assert hit_after_restart(url, A, storage={"model": "new"}) == 300


def test_threads_fetch_and_serve_at_once(url, device):
    prompts = [prompt(tag, 301) for tag in range(8)]
    write(url, *prompts, device=device)
    with stored_cache(url, full=4096, swa=4096, device=device) as cache:
        hits = []
        threads = [
            threading.Thread(target=lambda p=p: hits.append(fetch_and_serve(cache, p)))
            for p in prompts
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert hits == [300] * 8
        assert_idle(cache)


@pytest.mark.parametrize("close", [True, False])
def test_a_cache_leaves_no_thread_and_no_memory_behind(tmp_path, close):
    before = set(threading.enumerate())
    cache = stored_cache(tmp_path)
    fetch_and_serve(cache, A)
    cache.synchronize()
    arena = weakref.ref(cache._context.runtime.executor.memory.host._mapping)
    if close:
        cache.close()
    else:
        del cache
    eventually(
        lambda: gc.collect() >= 0 and arena() is None and set(threading.enumerate()) <= before
    )


def test_without_storage_a_prefetch_is_ready_at_once():
    with small_cache() as cache:
        assert cache.prefetch(A).ready and cache.prefetch([]).wait(0)
    with pytest.raises(ClosedError):
        cache.prefetch(A)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"url": ""}, "folder's path"),
        ({"url": 3}, "folder's path"),
        ({"url": "ftp://host"}, "ftp:// is no store"),
        ({"url": "valkey://"}, r"host\[:port\]"),
        ({"url": "valkey://host:port"}, r"host\[:port\]"),
        ({"model": ""}, "model must name"),
        ({"size": "much"}, "size"),
        ({"size": 0}, "above 0"),
        ({"min_free": -1}, "min_free"),
        ({"timeout": float("nan")}, "timeout"),
        ({"timeout": 0}, "above 0"),
        ({"timeout": float("inf")}, "above a day"),
        ({"url": "valkey:/:secret@host"}, "without its ://"),
        ({"url": ":secret@host:1"}, "without its ://"),
        ({"close_timeout": "3"}, "close_timeout"),
    ],
)
def test_a_bad_storage_is_refused(arguments, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        Storage(**{"url": "folder", "model": "m", **arguments})


def test_bad_calls_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot be used"):
        stored_cache(tmp_path / "file")
    with pytest.raises(InvalidArgumentError, match="needs host_memory"):
        stored_cache(tmp_path, host=0)
    with pytest.raises(InvalidArgumentError, match="must be a Storage"):
        small_cache(storage=str(tmp_path))
    with stored_cache(tmp_path) as cache:
        for call in (
            lambda: cache.prefetch([1, -2]),
            lambda: cache.prefetch(A, "salt"),
            lambda: cache.prefetch(A).wait(-1),
            lambda: cache.flush(model=3),
        ):
            with pytest.raises(InvalidArgumentError):
                call()


@pytest.mark.parametrize(
    "place",
    [
        "valkey://user:hunter2@127.0.0.1:1",
        "valkey://127.0.0.1:1?password=hunter2",
        "valkey://:hunter2@127.0.0.1:1?nonsense=1",
        "valkey://:hunter2/x@127.0.0.1:1",
        "valkey://:1#hunter2@127.0.0.1:1",
        "valkey://:hunter2[@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:1",
    ],
)
@pytest.mark.stores
def test_a_password_reaches_no_log_and_no_error(place, caplog):
    import traceback

    caplog.set_level(logging.DEBUG)
    try:
        said = repr(Storage(place, model="m"))
        assert hit_after_restart(place, A) == 0
        assert "127.0.0.1:1" in caplog.text
    except (InvalidArgumentError, StorageError) as error:
        said = "".join(traceback.format_exception(error))
    assert "hunter2" not in said + caplog.text


def test_a_caches_ttl_holds_in_its_store(url):
    if url.startswith("mooncake"):
        pytest.skip("Mooncake cannot bound an object's age")
    write(url, A, ttl=1)
    time.sleep(2.1)  # S3 gives times in whole seconds.
    assert hit_after_restart(url, A, ttl=1) == 0
