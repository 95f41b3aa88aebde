"""One folder, several processes, and one budget."""

import fcntl
import multiprocessing
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from subprocess import PIPE, Popen

import pytest
from stored import A, B, fetch_and_serve, files, hit_after_restart, read_object, stored_cache, write
from support import assert_idle, prompt, small_layout

from hiradix import Namespace, StorageError
from hiradix._storage.store import StoreSettings
from hiradix._storage.stores.folder import Folder

FULL_ONLY = {"layout": small_layout((None,))}
SPAN_FILE = 20 << 10  # 256 tokens and a header, in whole blocks.


def used(folder):
    return sum(-(-file.stat().st_size // 4096) * 4096 for file in files(folder))


def ledger(folder):
    return closing(sqlite3.connect(folder / "hiradix" / "ledger.sqlite", isolation_level=None))


def put(store, name, data):
    (buffer,) = store.buffers([len(data)])
    buffer.data[: len(data)] = data
    return store.put([(name, buffer, len(data))], ())


def test_the_budget_stays_with_the_folder(tmp_path):
    write(tmp_path, A, storage={"size": "200KiB"})
    for tag in range(10, 20):
        write(tmp_path, last := prompt(tag, 601))
        assert used(tmp_path) <= 200 << 10
    assert [hit_after_restart(tmp_path, tokens) for tokens in (last, A)] == [600, 0]
    write(tmp_path, storage={"size": "50KiB"})
    assert 0 < used(tmp_path) <= 50 << 10


def test_tails_are_evicted_before_heads(tmp_path):
    options = {**FULL_ONLY, "storage": {"size": 6 * SPAN_FILE + 8192}}
    write(tmp_path, long := prompt(5, 1025), **options)
    write(tmp_path, prompt(6, 1025), **options)
    assert hit_after_restart(tmp_path, long, **options) == 512


def test_a_prefix_larger_than_the_budget_keeps_its_head(tmp_path):
    options = {**FULL_ONLY, "storage": {"size": 3 * SPAN_FILE}}
    assert write(tmp_path, long := prompt(5, 2001), **options).storage_drops == 1
    assert hit_after_restart(tmp_path, long, **options) == 768


def test_a_hit_in_memory_keeps_a_prefix_in_the_folder(tmp_path):
    with stored_cache(tmp_path, storage={"size": "200KiB"}) as cache:
        for tag in range(10, 20):
            for tokens in (A, prompt(tag, 601)):
                fetch_and_serve(cache, tokens)
                cache.synchronize()
        assert cache.stats().storage_write_bytes < 11.1 * 608 * 64 + 11 * 5 * 80
    assert hit_after_restart(tmp_path, A) == 600


def test_two_writers_of_one_object_leave_a_whole_one(tmp_path):
    name, versions = "a" * 64, [bytes([n]) * 300_000 for n in range(4)]

    def work(data):
        store, seen = Folder(StoreSettings(str(tmp_path))), set()
        for _ in range(50):
            put(store, name, data)
            seen.add(read_object(store, name))
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(work, versions))
    assert seen - {None} and seen <= {*versions, None}
    assert [file.name for file in files(tmp_path)] == [name]


# Its objects are large, so that it spends most of its time in the middle of one.
WRITER = """
import random, sys, time
from hiradix._storage.store import StoreSettings
from hiradix._storage.stores.folder import Folder
store, deadline = Folder(StoreSettings(sys.argv[1])), time.time() + 60
(buffer,) = store.buffers([3_000_000])
print(flush=True)
while time.time() < deadline:
    buffer[:] = number = random.randrange(10)
    store.put([(f"{number:064x}", buffer, 2_000_000 + number)], ())
"""


def test_kills_in_mid_write_leave_whole_objects_within_the_budget(tmp_path):
    store, torn = Folder(StoreSettings(str(tmp_path), size=(budget := 12 << 20))), 0
    command = [sys.executable, "-c", WRITER, tmp_path]
    for _ in range(200):
        with ExitStack() as stack:
            writers = [stack.enter_context(Popen(command, stdout=PIPE)) for _ in range(3)]
            for writer in writers:
                stack.callback(writer.kill)
            assert all(writer.stdout.readline() for writer in writers)
            time.sleep(0.05)
        assert used(tmp_path) <= budget
        for number in range(10):
            whole = bytes([number]) * (2_000_000 + number)
            assert read_object(store, f"{number:064x}") in (whole, None)
        torn += any(file.suffix and file.stat().st_size for file in files(tmp_path))
        if torn == 5:
            return
    pytest.fail("no kill came in the middle of a write")


def test_a_deleted_ledger_and_deleted_files_are_made_good(tmp_path):
    write(tmp_path, A, B)
    for file in (tmp_path / "hiradix").glob("ledger*"):
        file.unlink()
    assert hit_after_restart(tmp_path, A) == 600
    for file in files(tmp_path)[:4]:
        file.unlink()
    write(tmp_path)
    with ledger(tmp_path) as rows:
        assert rows.execute("SELECT bytes FROM totals").fetchone() == (used(tmp_path),)


def test_a_damaged_ledger_is_replaced(tmp_path):
    write(tmp_path, A)
    for file in (tmp_path / "hiradix").glob("ledger*"):
        file.unlink()
    (tmp_path / "hiradix" / "ledger.sqlite").write_bytes(b"not a database" * 100)
    assert hit_after_restart(tmp_path, A) == 600


def test_a_folder_that_is_deleted_under_two_caches_is_made_again(tmp_path):
    with stored_cache(tmp_path) as first, stored_cache(tmp_path) as second:
        fetch_and_serve(first, A)
        first.synchronize()
        shutil.rmtree(tmp_path / "hiradix")
        assert fetch_and_serve(second, A) == 0
        second.synchronize()
        fetch_and_serve(first, B)
        first.synchronize()
        assert fetch_and_serve(second, B) == 600
    assert hit_after_restart(tmp_path, A) == 600


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    with Folder(StoreSettings(str(tmp_path)))._locked():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
    try:
        with open(tmp_path / "hiradix" / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert child.is_alive()
    finally:
        child.kill()


def test_a_folder_that_stays_locked_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("hiradix._storage.backend._SECONDS_TO_OPEN", 0)
    with (
        Folder(StoreSettings(str(tmp_path)))._locked(),
        pytest.raises(StorageError, match="not answered"),
    ):
        stored_cache(tmp_path, storage={"timeout": 0.2})


def test_a_newer_ledger_is_refused(tmp_path):
    write(tmp_path / "newer", A)
    with ledger(tmp_path / "newer") as rows:
        rows.execute("PRAGMA user_version = 2")
    with pytest.raises(StorageError, match="has the version 2"):
        stored_cache(tmp_path / "newer")


def test_files_are_private_and_say_nothing_readable(tmp_path):
    folder, before = tmp_path / "a 'folder' ü?#", os.umask(0)
    try:
        with stored_cache(folder) as cache:
            fetch_and_serve(cache, A, Namespace("the salt", "../the adapter"))
            cache.synchronize()
            paths = [folder, *folder.rglob("*")]
            assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
            everything = b"".join(
                bytes(p) + (p.read_bytes() if p.is_file() else b"") for p in paths
            )
    finally:
        os.umask(before)
    for secret in (b"the salt", b"the adapter", A[5].to_bytes(8, "little"), b"%d" % A[5]):
        assert secret not in everything


def test_clearing_leaves_the_users_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, A)
    Folder(StoreSettings(str(tmp_path))).clear()
    assert not files(tmp_path) and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.stores
def test_a_folder_larger_than_its_disk_evicts(small_disk, caplog):
    with stored_cache(small_disk, storage={"size": "1TiB"}) as cache:
        for tag in range(60):
            fetch_and_serve(cache, last := prompt(tag, 601))
            cache.synchronize()
        assert cache.stats().storage_errors == 0
    assert "more than its disk has free" in caplog.text
    assert hit_after_restart(small_disk, last) == 600


@pytest.mark.stores
def test_a_disk_that_others_have_filled_drops_writes_and_still_serves(small_disk):
    write(small_disk, A)
    with stored_cache(small_disk) as cache:
        with open(small_disk / "filler", "wb", buffering=0) as filler:
            filler.write(bytes(4 << 20))
        assert [fetch_and_serve(cache, tokens) for tokens in (A, B)] == [600, 0]
        assert_idle(cache)
        assert cache.stats().storage_drops > 0
        (small_disk / "filler").unlink()
    assert not any(file.suffix for file in files(small_disk))
    assert [hit_after_restart(small_disk, tokens) for tokens in (B, B)] == [0, 600]
