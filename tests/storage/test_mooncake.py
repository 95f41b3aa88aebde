"""A Mooncake master that is down or hangs, keeps files, lists its keys, or is behind etcd."""

import contextlib
import itertools
import multiprocessing
import re
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import stores
from stored import (
    A,
    eventually,
    fetch_and_serve,
    hit_after_restart,
    opened,
    replace_object,
    stored_cache,
    write,
)
from support import prompt, serve

from hiradix import Layout, Namespace, StorageError, UnsupportedError
from hiradix._storage.backend import StorageBackend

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


def use_through_etcd(url, address):
    write(url, A)
    with opened(url) as store:
        assert len(list(store.scan())) == 5
        store.problems()
        started = time.monotonic()
    assert time.monotonic() - started < 10  # Closing a client would stop Python for 30 s.
    for again in (url, f"mooncake://x?master_server_addr={address}"):
        assert hit_after_restart(again, A) == 600


def test_a_master_behind_etcd_is_found_and_listed_and_its_absence_stops_no_thread(tmp_path):
    with stores.etcd(tmp_path) as etcd:
        address = f"etcd://127.0.0.1:{stores.free_port()};127.0.0.1:{etcd.port}"
        with opened(f"mooncake://{address}") as store, python_keeps_running():
            with pytest.raises(StorageError, match="etcd names no master"):
                store.exists(["0" * 64])
            etcd.stop()
            with pytest.raises(StorageError, match="etcd does not answer"):
                store.exists(["0" * 64])
        etcd.start()
        flags = ["--enable_ha=true", f"--etcd_endpoints=127.0.0.1:{etcd.port}"]
        with stores.mooncake(flags=flags) as master:
            url = master.url.replace(f"127.0.0.1:{master.port}", address)
            # Its client lasts as long as its process, and this kind ends without waiting for that.
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
                process.submit(use_through_etcd, url, address).result()


@pytest.mark.parametrize(
    "rest", ["host/path", "redis://host:1", "etcd://host", "etcd://host:1;", "host?metrics_port=x"]
)
def test_an_address_that_would_become_another_is_refused(rest):
    with pytest.raises(StorageError, match="must be"):
        StorageBackend(f"mooncake://{rest}", model="m").make_store()


def test_a_listing_has_sizes_and_renews_no_lease():
    flags, sizes = ["--default_kv_lease_ttl=1h"], {f"{n:064x}": n for n in range(1, 700)}
    with stores.mooncake(flags=flags) as master, opened(master.url) as store:
        buffers = store.buffers(list(sizes.values()))
        assert store.put(list(zip(sizes, buffers, sizes.values(), strict=True)), ())
        store._client().put("hiradix:other", b"?")
        assert sorted(store.scan()) == [(name, size, None) for name, size in sizes.items()]
        assert sorted(item.size for item in store.scan("?ff")) == [255, 511]
        listed, used = list(sizes)[:2]
        store.touch([used])
        refused = [store._client().remove(f"hiradix:{name}") != 0 for name in (listed, used)]
        assert refused == [False, True]


@pytest.mark.parametrize(
    ("option", "cause"), [("", "metrics_port=9003"), ("tenant_id=t", "tenant")]
)
def test_a_store_that_cannot_be_listed_says_why_and_can_be_cleared(mooncake_master, option, cause):
    with opened(f"mooncake://127.0.0.1:{mooncake_master.port}?{option}") as store:
        replace_object(store, "1" * 64, b"bytes")
        with pytest.raises(UnsupportedError, match=cause):
            list(store.scan())
        store.clear()
        assert store.exists(["1" * 64]) == [False]


def test_a_ttl_is_a_problem(mooncake_master):
    for ttl in (None, 60):
        store = StorageBackend(mooncake_master.url, model="m", ttl=ttl).make_store()
        with contextlib.closing(store):
            assert ["cannot bound the age" in p for p in store.problems()] == [True] * bool(ttl)


def test_a_start_warns_of_the_ports_that_are_open(mooncake_master, caplog):
    def listening():
        return {s.laddr.port for s in psutil.Process().net_connections() if s.status == "LISTEN"}

    before = listening()
    with stored_cache(mooncake_master.url):
        (ports,) = re.findall(r"every interface, now on the ports ([\d, ]+),", caplog.text)
        assert set(map(int, ports.split(","))) == listening() - before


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


@pytest.mark.parametrize("finished", [False, True])
def test_a_deletion_by_name_deletes_the_file_too(tmp_path, finished):
    with stores.mooncake(files=tmp_path) as master, opened(master.url) as store:
        for name in ("1" * 64, "2" * 64):
            replace_object(store, name, bytes(16 << 20))
        if finished:
            eventually(lambda: len(store._client().get_replica_desc("hiradix:" + "2" * 64)) == 2)
        store.delete(["2" * 64])
        eventually(lambda: files_in(tmp_path))
        assert files_in(tmp_path) == {"hiradix_" + "1" * 64}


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
