"""One folder, several processes, and one budget."""

import fcntl
import multiprocessing
import os
import shutil
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from subprocess import PIPE, Popen

import pytest
from folders import fill, ledger, name, open_folder, put, settle, used
from stored import A, B, fetch_and_serve, files, hit_after_restart, read_object, stored_cache, write
from support import prompt, small_layout

from hiradix import Namespace, StorageError
from hiradix._storage.store import StoreSettings
from hiradix._storage.stores import mounts
from hiradix._storage.stores.folder import Folder

FULL_ONLY = {"layout": small_layout((None,))}
SPAN_FILE = 20 << 10  # 256 tokens and a header, in whole blocks.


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
    versions = [bytes([n]) * 300_000 for n in range(4)]

    def work(data):
        store, seen = Folder(StoreSettings(str(tmp_path))), set()
        for _ in range(50):
            put(store, name(0), data)
            seen.add(read_object(store, name(0)))
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(work, versions))
    assert seen - {None} and seen <= {*versions, None}
    assert [file.name for file in files(tmp_path)] == [name(0)]


# Its objects are large, so that it spends most of its time in the middle of one.
WRITER = """
import random, sys, time
from hiradix._storage.store import StoreSettings
from hiradix._storage.stores import mounts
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
    with open_folder(tmp_path), ledger(tmp_path) as rows:
        settle(tmp_path)
        assert rows.execute("SELECT bytes FROM totals").fetchone() == (used(tmp_path),)


def test_a_folder_that_is_deleted_under_two_caches_is_made_again(tmp_path):
    with stored_cache(tmp_path) as first, stored_cache(tmp_path) as second:
        fetch_and_serve(first, A)
        first.synchronize()
        shutil.rmtree((tmp_path / "hiradix").rename(tmp_path / "old"))
        assert fetch_and_serve(second, A) == 0
        second.synchronize()
        fetch_and_serve(first, B)
        first.synchronize()
        assert fetch_and_serve(second, B) == 600
    assert hit_after_restart(tmp_path, A) == 600


@pytest.mark.parametrize("first", ["with a size", "without"])
def test_the_budget_outlasts_the_deletion_of_the_folder(tmp_path, first):
    with open_folder(tmp_path, size=5 * 4096) as sized, open_folder(tmp_path) as bare:
        writer, reader = (sized, bare) if first == "with a size" else (bare, sized)
        shutil.rmtree((tmp_path / "hiradix").rename(tmp_path / "old"))
        fill(writer, range(20))
        assert used(tmp_path) == 5 * 4096
        assert reader.exists([name(19), name(0)]) == [True, False]


def test_the_size_that_was_set_last_holds_for_all(tmp_path):
    with open_folder(tmp_path, size=1 << 20) as first, open_folder(tmp_path, size=5 * 4096):
        (tmp_path / "hiradix" / "ledger.sqlite").unlink()
        fill(first, range(20))
        assert used(tmp_path) == 5 * 4096


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    with Folder(StoreSettings(str(tmp_path)))._ledger._locked():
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
        Folder(StoreSettings(str(tmp_path)))._ledger._locked(),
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
def mount(tmp_path, monkeypatch):
    """Adds a line to a copy of the table of mounts."""
    (table := tmp_path / "mountinfo").write_bytes(mounts._TABLE.read_bytes())
    monkeypatch.setattr(mounts, "_TABLE", table)

    def add(place, kind, source="server:/kv"):
        place = str(place).replace(" ", r"\040")
        line = f"900 1 0:99 / {place} rw shared:1 - {kind} {source} rw\n"
        table.write_text(table.read_text() + line)

    return add


@pytest.mark.parametrize(
    "kind",
    ["nfs", "nfs4", "cifs", "smb3", "lustre", "ceph", "gpfs", "beegfs", "fuse.ceph-fuse", "fuse"],
)
def test_a_shared_file_system_is_refused_with_the_url_for_it(tmp_path, mount, kind):
    mount(tmp_path / "net", kind, "mountpoint-s3")
    with pytest.raises(StorageError, match=f"{kind}.* use shared://{tmp_path}/net/kv instead"):
        stored_cache(tmp_path / "net" / "kv")
    assert not (tmp_path / "net").exists()


def test_the_url_in_that_refusal_opens_the_same_place(tmp_path, mount, monkeypatch):
    mount(place := tmp_path / "a b#c?%41", "nfs4")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StorageError) as refusal:
        stored_cache(place.name)
    write(str(refusal.value).split()[-2], A)
    assert any(path.is_file() for path in place.rglob("*"))


def test_the_mount_that_really_has_the_folder_decides(tmp_path, mount):
    mount(tmp_path / "net", "nfs4")
    mount(tmp_path / "net" / "local", "xfs")
    mount(tmp_path / "hidden", "nfs4")
    mount(tmp_path / "hidden", "fuse.fuse-overlayfs")
    for local in ("net/local/kv", "network", "hidden"):
        with open_folder(tmp_path / local) as store:
            assert put(store, name(0))
    (tmp_path / "link").symlink_to("net")
    with pytest.raises(StorageError, match="nfs4"):
        stored_cache(tmp_path / "link")
