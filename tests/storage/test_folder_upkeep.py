"""What a folder does by itself, and its jobs that take long when it is large."""

import gc
import os
import threading
import time
import tracemalloc

import pytest
from folders import fill, ledger, name, names, open_folder, plant, put, settle, stored, used
from stored import eventually, read_object

from hiradix._storage.stores import upkeep
from hiradix._storage.stores.object_files import BATCH

HOUR, MANY = 3600, range(1, 5 * BATCH + 1)


@pytest.fixture
def later(monkeypatch):
    """Moves the clock on by so many seconds."""

    def move(seconds):
        before = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: before() + seconds * 10**9)

    return move


@pytest.fixture
def by_hand(monkeypatch):
    """A start does one batch of the upkeep, and the test the others."""
    monkeypatch.setattr(upkeep, "_STEPS_AT_START", 1)
    monkeypatch.setattr(upkeep.Upkeep, "_run", lambda self: None)
    return lambda store: store._upkeep._step()


@pytest.fixture
def large(tmp_path):
    with open_folder(tmp_path, size=1 << 30):
        plant(tmp_path, MANY)
    return tmp_path


def test_an_object_expires_a_ttl_after_its_last_use(tmp_path, later, by_hand):
    with open_folder(tmp_path, ttl=HOUR) as store:
        fill(store, range(3))
        later(HOUR - 600)
        assert store.touch([name(0)]) == store.exists([name(1)]) == [True]
        assert read_object(store, name(1)) and len(list(store.scan())) == 3
        later(1200)
        for _ in range(2):
            assert store.touch(both := names(range(2))) == store.exists(both) == [True, False]
            assert [read_object(store, n) for n in both] == [name(0).encode(), None]
        ages = {item.name: time.time_ns() / 1e9 - item.used for item in store.scan()}
        assert ages[name(0)] < 300 and HOUR + 600 <= ages[name(1)] < HOUR + 900
        assert put(store, name(1), b"again") and read_object(store, name(1)) == b"again"
        by_hand(store)
        assert stored(tmp_path) == both


def test_an_idle_folder_deletes_what_has_expired(tmp_path, later):
    with open_folder(tmp_path, ttl=HOUR) as store:
        fill(store, range(2 * BATCH))
        (tmp_path / "hiradix" / "objects" / name(0)).rename(
            tmp_path / "hiradix" / "objects" / f"{name(0)}.part"
        )
        later(HOUR - 600)
        store.touch([name(5)])
        later(1200)
        eventually(lambda: stored(tmp_path) == [name(5)])
        settle(tmp_path)


def test_the_last_use_outlasts_the_ledger(tmp_path, later):
    with open_folder(tmp_path) as store:
        fill(store, range(2))
        later(2 * HOUR)
        store.touch([name(0)])
    (tmp_path / "hiradix" / "ledger.sqlite").unlink()
    with open_folder(tmp_path, ttl=HOUR) as store:
        assert store.exists(names(range(2))) == [True, False]
        eventually(lambda: stored(tmp_path) == [name(0)])


def test_opening_without_settings_changes_nothing(tmp_path, later):
    with open_folder(tmp_path, size=10 * 4096, ttl=HOUR) as store:
        fill(store, range(10))
        before = sorted(store.scan())
    later(1000 * HOUR)
    with open_folder(tmp_path) as store:
        settle(tmp_path)
        assert sorted(store.scan()) == before
        fill(store, [10])
        assert stored(tmp_path) == names(range(1, 11))


def test_the_thread_ends_with_its_store(tmp_path):
    others = set(threading.enumerate())
    with open_folder(tmp_path) as store:
        (thread,) = set(threading.enumerate()) - others
    assert not thread.is_alive()
    store = open_folder(tmp_path)
    (thread,) = set(threading.enumerate()) - others
    del store
    gc.collect()
    eventually(lambda: not thread.is_alive())


def test_during_a_rebuild_all_objects_hit_and_writes_go_on(large, by_hand):
    (large / "hiradix" / "ledger.sqlite").unlink()
    with open_folder(large) as first, open_folder(large) as second, ledger(large) as rows:
        assert rows.execute("SELECT count(*) FROM objects").fetchone() == (BATCH,)
        assert not by_hand(second)  # It leaves the comparison to the first.
        for number in range(5000, 6000):
            fill(second, [number])
            second.delete([name(number - 4999)])
            assert second.exists(names(MANY)) == [n > number - 4999 for n in MANY]
            if not by_hand(first):
                break
        assert 5005 < number < 5020
        settle(large)


def test_during_a_rebuild_a_folder_grows_by_only_a_share_of_its_budget(large, by_hand):
    (large / "hiradix" / "ledger.sqlite").unlink()
    with open_folder(large, size=len(MANY) * 4096) as store:
        fill(store, new := range(5000, 5000 + BATCH))
        assert len(stored(large)) == len(MANY) + len(MANY) // 20
        assert all(store.exists(names(new)))


def test_another_process_ends_a_comparison_that_was_given_up(large, by_hand):
    with open_folder(large) as first, open_folder(large) as second:
        first._upkeep._comparison.close()
        while by_hand(second):
            pass
        settle(large)


def test_a_comparison_starts_again_on_a_new_ledger(large, by_hand):
    with open_folder(large) as store:
        by_hand(store)
        (large / "hiradix" / "ledger.sqlite").unlink()
        while by_hand(store):
            pass
        settle(large)


def test_a_file_that_lost_its_row_unnoticed_gets_one_in_time(tmp_path, by_hand, monkeypatch):
    with open_folder(tmp_path) as store:
        while by_hand(store):
            pass
        plant(tmp_path, [1])
        assert not by_hand(store) and store.exists([name(1)]) == [False]
        monkeypatch.setattr(upkeep, "_SECONDS_BETWEEN_COMPARISONS", 0)
        assert by_hand(store) and store.exists([name(1)]) == [True]


def test_a_lower_size_is_reached_in_batches_while_writes_go_on(large, by_hand):
    with open_folder(large) as store:
        while by_hand(store):
            pass
    with open_folder(large, size=10 * 4096) as store:
        fill(store, [5000])
        assert (count := len(stored(large))) == len(MANY)
        while by_hand(store):
            assert count - BATCH <= (count := len(stored(large)))
        assert stored(large) == names([*MANY[-9:], 5000])


def test_the_thread_rebuilds_and_trims_a_large_folder(large):
    (large / "hiradix" / "ledger.sqlite").unlink()
    with open_folder(large, size=10 * 4096):
        eventually(lambda: stored(large) == names(MANY[-10:]))
        settle(large)


def test_scan_and_clear_include_unknown_and_unfinished_files(tmp_path, by_hand):
    objects = tmp_path / "hiradix" / "objects"
    with open_folder(tmp_path) as store:
        fill(store, [0x1A])
        plant(tmp_path, [0x2A, 0x3A, 0x4B])
        (objects / name(0x3A)).rename(objects / f"{name(0x3A)}.part")
        (objects / f"{name(0x1A)}.part").touch()
        (objects / "notes-a").touch()
        new, *planted = sorted(store.scan("?a"))
        assert new[:2] == (name(0x1A), 64) and abs(new.used - time.time()) < 600
        assert planted == [(name(n), 64, n) for n in (0x2A, 0x3A)]
        store.clear("?a")
        assert stored(tmp_path) == [name(0x4B), "notes-a"]


def test_a_deletion_takes_no_lock_while_it_deletes_files(large, by_hand, monkeypatch):
    with open_folder(large) as store, open_folder(large) as neighbour:
        fill(store, [1, 2])
        unlink = os.unlink

        def unlink_and_write_again(path):
            unlink(path)
            monkeypatch.setattr(os, "unlink", unlink)
            fill(neighbour, [1])

        monkeypatch.setattr(os, "unlink", unlink_and_write_again)
        store.delete(names([1, 2]))
        monkeypatch.undo()
        with ledger(large) as rows:
            query = "SELECT name FROM objects WHERE name IN (?, ?)"
            assert rows.execute(query, names([1, 2])).fetchall() == [(name(1),)]
        assert store.exists(names([1, 2])) == [True, False]


@pytest.mark.parametrize("job", ["compare", "scan", "clear"])
def test_memory_does_not_grow_with_the_folder(tmp_path, by_hand, job):
    def peak(folder, count):
        with open_folder(folder) as store:
            plant(folder, [0])
            for number in range(1, count):
                os.link(*(folder / "hiradix" / "objects" / n for n in names([0, number])))
            tracemalloc.start()
            try:
                if job == "compare":
                    while by_hand(store):
                        pass
                elif job == "scan":
                    assert sum(1 for _ in store.scan()) == count
                else:
                    store.clear()
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
                assert used(folder) == (0 if job == "clear" else count * 4096)

    assert peak(tmp_path / "large", 20 * BATCH) < 1.5 * peak(tmp_path / "small", 3 * BATCH)
