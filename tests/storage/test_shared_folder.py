"""A folder that several machines share, and what it has in common with S3."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from stored import (
    A,
    B,
    fetch_and_serve,
    hit_after_restart,
    opened,
    read_object,
    stored_cache,
    write,
)

from hiradix import InvalidArgumentError, StorageError
from hiradix._storage.backend import StorageBackend

TAGS = "a" * 8 + "b" * 8
NAMES = [f"{index:048x}{TAGS}" for index in range(20)]
NAME = NAMES[0]


@pytest.fixture
def shared(tmp_path):
    return f"shared://{tmp_path}"


def with_ttl(url, ttl):
    return closing(StorageBackend(url, model="m", ttl=ttl).make_store())


def put(store, names, data=b"x"):
    (buffer,) = store.buffers([len(data)])
    buffer.data[: len(data)] = data
    return store.put([(name, buffer, len(data)) for name in names], ())


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def age(folder, seconds):
    for path in files(folder):
        os.utime(path, (then := path.stat().st_mtime - seconds, then))


@pytest.mark.parametrize("umask", [0, 0o022])
def test_only_its_user_can_open_anything_and_there_is_nothing_but_objects(tmp_path, umask):
    before = os.umask(umask)
    try:
        write(f"shared://{tmp_path}/new%20one", A)
    finally:
        os.umask(before)
    assert {stat.filemode(p.stat().st_mode) for p in tmp_path.rglob("*")} == {
        "drwx------",
        "-rw-------",
    }
    assert [len(path.name) for path in files(tmp_path / "new one")] == [64] * 5


@pytest.mark.parametrize(
    "url", ["shared://", "shared://mnt/kv", "shared:///kv?size=1", "shared:///a#b", "shared:///%00"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises((StorageError, InvalidArgumentError), match="shared:///absolute/path"):
        stored_cache(url)


def test_a_place_that_others_could_replace_is_refused(tmp_path, shared):
    tmp_path.chmod(0o777)
    with pytest.raises(StorageError, match="other users can write"):
        stored_cache(shared)


def test_the_folder_can_be_deleted_but_not_replaced_while_it_is_in_use(tmp_path, shared):
    with opened(shared) as store:
        shutil.rmtree(root := tmp_path / "hiradix")
        assert put(store, [NAME]) and read_object(store, NAME) == b"x"
        root.symlink_to(root.rename(tmp_path / "elsewhere"))
        with pytest.raises(PermissionError, match="symbolic link"):
            read_object(store, NAME)


def test_readers_see_whole_objects_while_others_write_and_clear(shared):
    def machine(index):
        seen = set()
        with opened(shared) as store:
            for _ in range(60):
                assert put(store, [NAME], bytes([index]) * 300_000)
                seen.add(read_object(store, NAME))
                if not index:
                    store.clear()
        return seen - {None}

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(machine, range(4)))
    assert seen and seen <= {bytes([index]) * 300_000 for index in range(4)}


def test_what_a_killed_writer_leaves_is_listed_and_goes_with_its_tenant(tmp_path, shared):
    program = f"""
import os
from hiradix._storage.backend import StorageBackend
store = StorageBackend({shared!r}, model="m").make_store()
os.rename = lambda *_: os.kill(os.getpid(), 9)
store.put([({NAME!r}, *store.buffers([5000]), 5000)], ())
"""
    assert (
        subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGKILL
    )
    with opened(shared) as store:
        assert store.exists([NAME]) == [False]
        assert [item.size for item in store.scan()] == [5000]
        store.clear(TAGS[:8] + "?" * 8)
    assert not list((tmp_path / "hiradix").iterdir())


def test_files_of_others_are_neither_listed_nor_deleted(tmp_path, shared):
    with opened(shared) as store:
        put(store, [NAME])
        (ours,) = files(tmp_path)
        others = {ours.with_name("notes"), ours.with_name("0" * 64), ours.parents[2] / "12345678"}
        for path in others:
            path.touch()
        store.clear()
    assert set(files(tmp_path)) == others


def test_a_clear_that_leaves_an_object_fails_and_the_others_go(shared, monkeypatch):
    def refuse(path, unlink=os.unlink):
        if path.name in (NAME, "hiradix"):
            raise PermissionError(errno.EACCES, "refused")
        unlink(path)

    with opened(shared) as store, monkeypatch.context() as patch:
        put(store, NAMES)
        patch.setattr(os, "unlink", refuse)
        with pytest.raises(StorageError, match="1 of 20 objects remain"):
            store.clear()
        assert [item.name for item in store.scan()] == [NAME]
        patch.setattr(os, "scandir", refuse)
        with pytest.raises(PermissionError):
            store.clear()


def test_a_file_that_another_machine_has_deleted_is_a_miss(shared, monkeypatch):
    def stale(file):
        raise OSError(errno.ESTALE, "Stale file handle")

    with opened(shared) as store, monkeypatch.context() as patch:
        put(store, [NAME])
        patch.setattr(os, "fstat", stale)
        assert read_object(store, NAME) is None


@pytest.mark.stores  # It needs mounts of its own.
@pytest.mark.parametrize("limit", ["size=256k", "nr_inodes=8"])
def test_a_full_disk_is_no_room_and_keeps_no_torn_file(tmp_path, shared, limit):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"{limit},mode=700", "kv", tmp_path], check=True)
    try:
        with opened(shared) as store:
            assert put(store, [NAME], bytes(100_000))
            assert not put(store, NAMES, bytes(100_000))
            assert {item.size for item in store.scan()} == {100_000}
            store.clear()
            assert put(store, [NAME], bytes(100_000))
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_it_leaves_min_free(tmp_path, shared):
    stats = write(shared, A, storage={"min_free": shutil.disk_usage(tmp_path).total})
    assert (stats.storage_drops, stats.storage_errors, files(tmp_path)) == (1, 0, [])


def test_an_object_past_the_ttl_is_missing_until_it_is_written_anew(tmp_path, shared):
    with opened(shared) as store:
        put(store, NAMES)
    age(tmp_path, 1001)
    with with_ttl(shared, 1000) as store:
        assert not any([*store.touch(NAMES), *store.exists(NAMES), read_object(store, NAME)])
        assert len(list(store.scan())) == len(NAMES)
        assert put(store, [NAME], b"new") and read_object(store, NAME) == b"new"


def test_a_prefix_in_use_stays_young_and_the_others_age(tmp_path, shared):
    write(shared, A, B)
    age(tmp_path, 5000)
    assert hit_after_restart(shared, A) == 600
    with opened(shared) as store:
        store.delete([item.name for item in store.scan() if item.used < time.time() - 2500])
    assert [hit_after_restart(shared, tokens) for tokens in (A, B)] == [600, 0]


def test_a_chain_that_was_just_written_is_touched_by_its_head_alone(shared, monkeypatch):
    asked, getmtime = [], os.path.getmtime
    monkeypatch.setattr(os.path, "getmtime", lambda p: asked.append(Path(p).name) or getmtime(p))
    with opened(shared) as store, opened(shared) as other:
        put(store, NAMES)
        assert all(store.touch(NAMES)) and sorted(asked) == NAMES[-4:]
        other.delete(NAMES[1::2])
        assert store.touch(NAMES) == [True, False] * 10


def test_a_cache_writes_again_what_was_deleted_behind_its_back(url):
    tokens, sizes = A * 8, {"full": 8192, "swa": 8192}
    with stored_cache(url, **sizes) as cache, opened(url) as store:
        for _ in range(2):
            store.clear()
            fetch_and_serve(cache, tokens)
            cache.synchronize()
    assert hit_after_restart(url, tokens, **sizes) == 4804
