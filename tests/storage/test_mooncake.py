"""A Mooncake master that is down or hangs, and one that keeps files."""

import contextlib
import itertools
import signal
import threading
import time

import pytest
import stores
from stored import A, eventually, fetch_and_serve, hit_after_restart, opened, stored_cache
from support import prompt, serve

from hiradix import Layout, Namespace, StorageError

pytestmark = pytest.mark.stores

TENANT, OTHER = Namespace("tenant"), Namespace("other")


@contextlib.contextmanager
def python_keeps_running():
    ticks, done = [time.monotonic()], threading.Event()

    def tick():
        while not done.wait(0.01):
            ticks.append(time.monotonic())

    (thread := threading.Thread(target=tick)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert max(b - a for a, b in itertools.pairwise([*ticks, time.monotonic()])) < 2


@pytest.mark.parametrize("state", ["down", "frozen"])
def test_a_master_that_does_not_answer_stops_no_thread_and_is_used_once_it_does(state, caplog):
    with stores.mooncake() as master:
        master.stop() if state == "down" else master.send(signal.SIGSTOP)
        with python_keeps_running():
            cache = stored_cache(master.url, storage={"timeout": 0.5})
            assert cache.prefetch(A).wait(60)
        with cache:
            assert "every prefetch is a miss" in caplog.text
            master.start() if state == "down" else master.send(signal.SIGCONT)
            eventually(lambda: cache.prefetch(A).wait() and cache.stats().storage_lookups)


def test_another_program_at_the_masters_address_is_not_taken_for_it():
    with stores.valkey() as daemon, python_keeps_running():
        url = f"mooncake://127.0.0.1:{daemon.port}"
        with stored_cache(url, storage={"timeout": 0.3}) as cache:
            assert cache.prefetch(A).wait(60) and cache.stats().storage_errors


def test_a_setup_that_has_failed_is_not_repeated_at_once(monkeypatch):
    setups = []

    class Client:
        def setup(self, options):
            setups.append(options)
            time.sleep(0.2)
            return -1

    monkeypatch.setattr("hiradix._storage.stores.mooncake.MooncakeDistributedStore", Client)
    with stores.mooncake() as master, opened(master.url) as store:
        for message in ("the error -1", "tried again later"):
            with pytest.raises(StorageError, match=message):
                store.exists(["0" * 64])
    assert len(setups) == 1


def files_in(folder):
    return {file.name for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("whole", [False, True])
def test_a_flush_right_behind_large_writes_leaves_neither_objects_nor_files(tmp_path, whole):
    layout = Layout.for_attention([None], kv_heads=16, head_dim=128, dtype="float32")
    options = {"layout": layout, "host": "128MiB"}
    with stores.mooncake(files=tmp_path) as master, stored_cache(master.url, **options) as cache:
        store, names = cache._context.runtime.storage.store, []
        put = store.put
        store.put = lambda *given: names.extend(name for name, *_ in given[0]) or put(*given)
        for tag in range(3):
            serve(cache, prompt(tag, 1025), TENANT)
            cache.synchronize()
            store.clear() if whole else cache.flush(namespace=TENANT)
            assert names and not any(store.exists(names)) and not files_in(tmp_path)


def test_a_flush_deletes_the_files_that_another_cache_wrote_and_spares_other_tenants(tmp_path):
    with stores.mooncake(files=tmp_path) as master:
        with stored_cache(master.url) as cache:
            serve(cache, A, OTHER)
            eventually(lambda: len(files_in(tmp_path)) == 5)
            spared = files_in(tmp_path)
            serve(cache, A, TENANT)
            eventually(lambda: len(files_in(tmp_path)) == 10)
        with stored_cache(master.url) as cache:
            cache.flush(namespace=TENANT)
        assert files_in(tmp_path) == spared
        assert [hit_after_restart(master.url, A, space) for space in (TENANT, OTHER)] == [0, 600]


def test_an_object_that_the_master_keeps_skipping_is_an_error():
    class Skipping:
        def __init__(self, client):
            self._client = client

        def __getattr__(self, name):
            return (
                (lambda *_, **__: 0) if name == "remove_by_regex" else getattr(self._client, name)
            )

    with stores.mooncake() as master, stored_cache(master.url, storage={"timeout": 1}) as cache:
        serve(cache, A, TENANT)
        cache.synchronize()
        store = cache._context.runtime.storage.store
        store._connected = Skipping(store._connected)
        with pytest.raises(StorageError, match="still being written"):
            cache.flush(namespace=TENANT)
        assert fetch_and_serve(cache, A, TENANT) == 0
