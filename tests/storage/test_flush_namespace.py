"""One tenant or adapter leaves every tier, and the others stay."""

import os
import threading

import pytest
from stored import A, B, fetch_and_serve, files, hit_after_restart, stored_cache
from support import Request, assert_idle, serve, small_cache

from hiradix import InvalidArgumentError, Media, Namespace, StorageError

SPACES = [Namespace(salt, adapter) for salt in (None, "t", b"t") for adapter in (None, "*a")]
TENANT = Namespace("t")
CASES = [(Namespace(), {0}), (TENANT, {2, 3}), (Namespace(None, "*a"), {1, 3, 5}), (SPACES[3], {3})]


@pytest.mark.parametrize(("flushed", "gone"), CASES)
def test_it_leaves_the_device_the_host_and_the_store(url, flushed, gone):
    expected = [0 if index in gone else 600 for index in range(len(SPACES))]
    with stored_cache(url) as cache:
        for namespace in SPACES:
            serve(cache, A, namespace)
            cache.synchronize()
        cache.flush(namespace=flushed)
        for namespace in SPACES:
            cache.prefetch(A, namespace).wait()
        assert [cache.match(A, namespace).hit for namespace in SPACES] == expected
        assert_idle(cache)
    assert [hit_after_restart(url, A, namespace) for namespace in SPACES] == expected


def test_what_is_running_or_being_written_is_not_kept_but_what_follows_is(url):
    with stored_cache(url) as cache:
        running = Request(cache, B, TENANT, chunk=300)
        serve(cache, A)
        serve(cache, A, TENANT)
        cache.poll()
        cache.flush(namespace=TENANT)
        running.prefill().lease.release()
        cache.synchronize()
        assert [fetch_and_serve(cache, tokens, TENANT) for tokens in (A, B)] == [0, 0]
    assert [hit_after_restart(url, A, namespace) for namespace in (None, TENANT)] == [600, 600]


def test_a_write_in_flight_is_deleted_too(tmp_path):
    with stored_cache(tmp_path) as cache:
        store, writing = cache._context.runtime.storage.store, threading.Event()
        put = store.put

        def slow_put(*arguments):
            writing.set()
            threading.Event().wait(0.2)
            return put(*arguments)

        store.put = slow_put
        serve(cache, A, TENANT)
        assert writing.wait(30)
        cache.flush(namespace=TENANT)
    assert not list((tmp_path / "hiradix" / "objects").iterdir())


def test_if_the_store_fails_it_is_not_read_again(tmp_path):
    with stored_cache(tmp_path) as cache:
        serve(cache, A, TENANT)
        cache.synchronize()
        cache._context.runtime.storage.store.clear = lambda ending: 1 / 0
        with pytest.raises(StorageError, match="ZeroDivisionError"):
            cache.flush(namespace=TENANT)
        assert fetch_and_serve(cache, A, TENANT) == 0


@pytest.mark.parametrize("whole", [False, True])
def test_a_file_that_cannot_be_deleted_is_an_error_and_the_others_go(tmp_path, monkeypatch, whole):
    with stored_cache(tmp_path) as cache:
        serve(cache, A, TENANT)
        cache.synchronize()
        stuck, unlink = min(files(tmp_path)), os.unlink

        def refuse_one(path):
            if path == str(stuck):
                raise PermissionError("it is immutable")
            unlink(path)

        store = cache._context.runtime.storage.store
        flush = store.clear if whole else lambda: cache.flush(namespace=TENANT)
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="1 of 5 objects"):
            patch.setattr(os, "unlink", refuse_one)
            flush()
        assert files(tmp_path) == [stuck]
        flush()
        assert not files(tmp_path)


def test_a_file_that_the_ledger_lacks_goes_too(tmp_path):
    with stored_cache(tmp_path / "copy") as cache:
        serve(cache, A, TENANT)
    with stored_cache(tmp_path) as cache:
        for file in files(tmp_path / "copy"):
            file.rename(tmp_path / "hiradix" / "objects" / file.name)
        cache.flush(namespace=TENANT)
    assert hit_after_restart(tmp_path, A, TENANT) == 0


def test_a_flush_that_was_given_up_in_the_queue_does_not_run_later(tmp_path):
    with stored_cache(tmp_path, storage={"timeout": 0.1, "close_timeout": 0.1}) as cache:
        executor, free, cleared = cache._context.runtime.storage, threading.Event(), []
        executor.store.clear = cleared.append
        executor.workers.start("other", lambda: free.wait(60))
        with pytest.raises(StorageError, match="not answered"):
            cache.flush(namespace=TENANT)
        free.set()
        assert executor.call(lambda _: cleared, 60) == []


@pytest.mark.parametrize(
    "options",
    [
        {"namespace": "t"},
        {"namespace": Namespace(media=[Media(0, "cat")])},
        {"namespace": TENANT, "model": "m"},
    ],
)
def test_a_bad_flush_drops_nothing(options):
    with small_cache() as cache:
        serve(cache, A[:21], TENANT)
        with pytest.raises(InvalidArgumentError, match="flush takes"):
            cache.flush(**options)
        assert cache.match(A[:21], TENANT).hit == 20
