"""A folder on a small disk of its own, which another program fills."""

import itertools
import shutil
import subprocess
from contextlib import suppress

import pytest
from folders import fill, name, names, open_folder, plant, put, settle, stored
from stored import A, B, fetch_and_serve, files, hit_after_restart, read_object, stored_cache, write
from support import assert_idle, prompt

pytestmark = pytest.mark.stores

DATA = bytes(range(256)) * 256
CAUSES = {"bytes": "its disk is full", "inodes": "its disk has no inodes left"}


@pytest.fixture
def disk(tmp_path):
    options = "size=6m,nr_inodes=200"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", tmp_path], check=True)
    (tmp_path / "other").mkdir()
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def use_up(disk, what):
    with suppress(OSError):
        if what == "bytes":
            with open(disk / "other" / "log", "ab", buffering=0) as log:
                while True:
                    log.write(bytes(4096))
        for number in itertools.count():
            (disk / "other" / str(number)).touch()


def test_a_folder_larger_than_its_disk_evicts(disk, caplog):
    with stored_cache(disk, storage={"size": "1TiB"}) as cache:
        for tag in range(60):
            fetch_and_serve(cache, last := prompt(tag, 601))
            cache.synchronize()
        assert cache.stats().storage_errors == cache.stats().storage_drops == 0
    assert "more than its disk has free" in caplog.text
    assert [hit_after_restart(disk, tokens) for tokens in (last, prompt(0, 601))] == [600, 0]


@pytest.mark.parametrize("data", [b"few bytes, so that the inodes end first", DATA], ids=len)
def test_the_oldest_objects_make_room_on_the_disk(disk, data):
    with open_folder(disk, size=1 << 40) as store:
        fill(store, range(400), data)
    assert 50 < (count := len(stored(disk))) < 200
    assert stored(disk) == names(range(400 - count, 400))


@pytest.mark.parametrize("what", CAUSES)
@pytest.mark.parametrize("when", ["while it runs", "before a start", "with the ledger lost"])
def test_on_a_disk_that_another_has_filled_it_evicts_and_goes_on(disk, what, when):
    with open_folder(disk, size=4 << 20) as store:
        fill(store, range(64), DATA)
        assert all(store.touch(names(range(64))))
        if when == "while it runs":
            use_up(disk, what)
            fill(store, range(64, 70), DATA)
    if when == "with the ledger lost":
        (disk / "hiradix" / "ledger.sqlite").unlink()
    use_up(disk, what)
    before = stored(disk)
    with open_folder(disk) as store:
        assert CAUSES[what] in store.problems()[0]
        assert sorted(item.name for item in store.scan()) == before
        assert all(store.touch(before)) and stored(disk) == before
        fill(store, range(70, 75), DATA)
        assert 20 < len(stored(disk)) <= len(before)
        assert stored(disk) == [*before, *names(range(70, 75))][-len(stored(disk)) :]
        assert [read_object(store, name(n)) for n in (63, 74)] == [DATA, DATA]
        settle(disk)
        shutil.rmtree(disk / "other")
        fill(store, range(100, 180), DATA)
        assert stored(disk) == names(range(116, 180))


@pytest.mark.parametrize("what", CAUSES)
@pytest.mark.parametrize("folder", ["is new", "is empty"])
def test_with_nothing_to_evict_a_cache_warns_and_works_once_there_is_room(
    disk, what, folder, caplog
):
    if folder == "is empty":
        write(disk / "kv")
    use_up(disk, what)
    with stored_cache(disk / "kv") as cache:
        assert CAUSES[what] in caplog.text
        for tag in range(10, 15):
            assert fetch_and_serve(cache, prompt(tag, 601)) == 0
            cache.synchronize()
        assert cache.stats().storage_drops >= 5 and cache.stats().storage_errors == 0
        shutil.rmtree(disk / "other")
        fetch_and_serve(cache, A)
    assert hit_after_restart(disk / "kv", A) == 600


def test_a_first_start_on_a_nearly_full_disk_does_not_fix_a_small_budget(disk):
    (disk / "other" / "log").write_bytes(bytes(5800 << 10))
    with open_folder(disk) as store:
        assert not put(store, name(0), DATA)
        shutil.rmtree(disk / "other")
        fill(store, range(80), DATA)
        assert 40 <= len(stored(disk)) <= 48  # That is half of the disk.


def test_objects_too_few_to_make_room_stay_and_serve(disk):
    write(disk, A)
    with stored_cache(disk) as cache:
        use_up(disk, "bytes")
        assert [fetch_and_serve(cache, tokens) for tokens in (A, B)] == [600, 0]
        assert_idle(cache)
        assert cache.stats().storage_drops > 0
        shutil.rmtree(disk / "other")
    assert not any(file.suffix for file in files(disk))
    assert [hit_after_restart(disk, tokens) for tokens in (B, B)] == [0, 600]


@pytest.mark.parametrize("what", CAUSES)
def test_a_full_disk_does_not_stop_a_deletion(disk, what):
    with open_folder(disk) as store:
        fill(store, range(5))
    use_up(disk, what)
    with open_folder(disk) as store:
        store.delete([name(0)])
        assert stored(disk) == names(range(1, 5))
        store.clear()
        assert not stored(disk)


@pytest.mark.parametrize("what", CAUSES)
def test_a_full_disk_does_not_stop_expiry(disk, what):
    with open_folder(disk) as store:
        fill(store, [1])
        plant(disk, [2])
    use_up(disk, what)
    with open_folder(disk, ttl=3600):
        assert stored(disk) == [name(1)]


def test_min_free_is_made_free_unless_not_even_all_objects_would_do(disk):
    with open_folder(disk, size=4 << 20) as store:
        fill(store, range(64), DATA)
    with open_folder(disk, min_free=7 << 20) as store:
        assert not put(store, name(64), DATA) and len(stored(disk)) == 64
    with open_folder(disk, min_free=4 << 20):
        assert shutil.disk_usage(disk).free >= 4 << 20 and len(stored(disk)) > 20
