"""`hiradix store` on a store whose times and faults the test sets, and as a program."""

import fnmatch
import json
import os
import pty
import secrets
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
from commands import run_command
from support import assert_public_keys

from hiradix import InvalidArgumentError, StorageError, Store, StoredObject, UnsupportedError
from hiradix._base.plans.objects import tag
from hiradix._base.units import parse_duration
from hiradix._storage.backend import StorageBackend
from hiradix._storage.url import StoreUrl

URL, HOUR, DAY = "valkey://user:hunter2@127.0.0.1", 3600, 86400


@pytest.fixture
def fake(monkeypatch):
    class Fake(Store):
        exists = get = put = None

        @classmethod
        def add(cls, salt=None, adapter=None, size=100, age=0):
            name = secrets.token_hex(24) + tag(salt) + tag(adapter)
            cls.objects[name] = StoredObject(name, size, None if age is None else now - age)
            return name

        def delete(self, names):
            for name in names:
                self.objects.pop(name, None)

        def scan(self, ending=""):
            return (self.objects[name] for name in fnmatch.filter(self.objects, "*" + ending))

    now, Fake.objects = time.time(), {}
    monkeypatch.setattr(StoreUrl, "store_class", lambda _: Fake)
    monkeypatch.setenv("HIRADIX_STORAGE", URL)
    return Fake


def store(*arguments):
    result = run_command("store", *arguments)
    assert "hunter2" not in result.stdout + result.stderr
    return result


def report(*arguments, code=0):
    result = store(*arguments, "--json")
    assert result.code == code, result.stderr
    return json.loads(result.stdout)


def amount(objects, size):
    return {"objects": objects, "bytes": size}


def raising(error):
    def method(*_):
        raise error

    return method


def test_info_adds_up_by_tenant_and_by_age(fake):
    fake.add("a", size=1, age=-5)  # The store's clock is ahead.
    fake.add("a", "lora", size=2, age=2 * HOUR)
    fake.add("b", size=4, age=2 * DAY)
    fake.add(size=8, age=40 * DAY)
    fake.add(size=16, age=None)
    found = report("info", "--tenant", "a", "--tenant", "nobody")
    assert_public_keys("store info", found)
    assert (found["store"], found["objects"], found["bytes"]) == ("valkey://127.0.0.1", 5, 31)
    assert [tuple(tenant.values()) for tenant in found["tenants"]] == [
        (tag(None), None, True, 2, 24),
        (tag("b"), None, False, 1, 4),
        (tag("a"), "a", False, 2, 3),
        (tag("nobody"), "nobody", False, 0, 0),
    ]
    assert [age["bytes"] for age in found["ages"]] == [1, 2, 4, 0, 8, 16]


def test_the_table_has_the_largest_and_the_named_tenants_as_text(fake):
    for tenant in range(30):
        fake.add(str(tenant), size=1000 + tenant)
    fake.add(size=2)
    fake.add(salt := "[/b]:cat:\x1b[2J", size=1)
    result = store("info", "--tenant", salt)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert f"{tag('29')} 1 1.005 KiB" in lines
    assert f"{tag(None)} no salt 1 2 B" in lines
    assert f"{tag(salt)} {salt!r} 1 1 B" in lines
    assert "10 more 10 9.81 KiB" in lines
    assert "under 1h 32 29.72 KiB" in lines
    assert "listing" in result.stderr


def test_an_empty_store_is_no_error(fake):
    assert store("info").stdout == "'valkey://127.0.0.1' has 0 objects (0 B).\n"
    assert report("trim", "--size", "0")["removed"] == amount(0, 0)
    assert report("delete", "--all", "--yes")["removed"] == amount(0, 0)


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        (["--tenant", "a"], {("a", None), ("a", "x")}),
        (["--tag", tag(None)], {(None, None), (None, "x")}),
        (["--adapter", "x"], {(None, "x"), ("a", "x"), ("x", "x")}),
        (["--tenant", "a", "--adapter", "x"], {("a", "x")}),
        (["--tenant", "nobody"], set()),
    ],
)
def test_delete_removes_only_what_is_named(fake, options, gone):
    names = {(s, a): fake.add(s, a) for s in (None, "a", "x") for a in (None, "x")}
    found = report("delete", *options, "--yes")
    assert_public_keys("store delete", found)
    assert (found["removed"], found["left"]) == (amount(len(gone), 100 * len(gone)), amount(0, 0))
    assert {key for key, name in names.items() if name not in fake.objects} == gone


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--size", "300"], [0, 1, 2]),
        (["--size", "299"], [0, 1]),
        (["--size", "1KiB"], [0, 1, 2, 3, 4]),
        (["--older-than", "36h"], [0, 1]),
        (["--older-than", "36h", "--size", "100"], [0]),
        (["--older-than", "36h", "--size", "400"], [0, 1]),
    ],
)
def test_trim_keeps_the_most_recently_used(fake, options, kept):
    days = {fake.add(age=day * DAY): day for day in (3, 0, 4, 1, 2)}
    found = report("trim", *options, "--yes")
    assert_public_keys("store trim", found)
    assert sorted(map(days.get, fake.objects)) == kept
    assert found["removed"] == amount(5 - len(kept), 100 * (5 - len(kept)))


def test_trim_divides_objects_of_the_same_second(fake):
    for _ in range(2500):
        fake.add()
    report("trim", "--size", "30kB", "--yes")
    assert len(fake.objects) == 300


@pytest.mark.parametrize("option", [["--size", "100"], ["--older-than", "1d"]])
def test_trim_does_not_guess_a_time(fake, option):
    kept = {fake.add(age=None), fake.add()}
    fake.add(age=2 * DAY)
    result = store("trim", *option, "--yes")
    assert (result.code, fake.objects.keys()) == (1, kept)
    assert "kept 1 object (100 B) whose last use the store does not know" in result.stderr
    assert store("trim", "--size", "200").code == 0


REMOVALS = pytest.mark.parametrize("command", [["delete", "--all"], ["trim", "--size", "0"]])


@REMOVALS
def test_without_a_terminal_it_says_what_it_would_remove_and_refuses(fake, command):
    fake.add()
    result = store(*command)
    assert (result.code, result.stdout, len(fake.objects)) == (1, "", 1)
    assert "1 object (100 B)" in result.stderr
    assert "pass --yes" in result.stderr


@REMOVALS
@pytest.mark.parametrize(("answer", "left"), [("y\n", 0), ("n\n", 1), ("\n", 1), ("\x04", 1)])
def test_on_a_terminal_it_asks(fake, monkeypatch, command, answer, left):
    fake.add()
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(answer.encode())
        result = store(*command)
    assert (result.code, len(fake.objects)) == (left, left)
    assert "Go on?" in result.stderr


@REMOVALS
def test_a_store_that_only_pretends_to_delete_fails(fake, command):
    fake.add()
    fake.delete = lambda *_: None
    assert report(*command, "--yes", code=1)["left"] == amount(1, 100)


def test_an_object_that_is_written_again_fails_a_delete_but_not_a_trim(fake):
    name = fake.add(age=DAY)
    fake.delete = lambda *_: fake.objects.update({name: StoredObject(name, 100, time.time())})
    assert store("trim", "--older-than", "1h", "--yes").code == 0
    result = store("delete", "--all", "--yes")
    assert result.code == 1
    assert "may be writing them again" in result.stderr


@REMOVALS
@pytest.mark.parametrize("method", ["__init__", "scan", "delete"])
def test_a_failure_names_its_cause(fake, command, method):
    fake.add()
    setattr(fake, method, raising(OSError(f"{URL} is down")))
    result = store(*command, "--yes")
    assert result.code == 1
    assert "valkey://127.0.0.1 is down" in result.stderr


def test_a_store_that_cannot_list_can_only_delete(fake):
    cleared = []
    fake.scan, fake.clear = raising(UnsupportedError("it cannot list")), cleared.append
    for command in (["info"], ["trim", "--size", "0", "--yes"], ["delete", "--tenant", "a"]):
        result = store(*command)
        assert (result.code, cleared) == (1, [])
        assert "cannot list" in result.stderr
    assert report("delete", "--tenant", "a", "--yes")["left"] is None
    assert cleared == [tag("a") + "????????"]
    fake.clear = raising(StorageError("one is left"))
    assert store("delete", "--all", "--yes").code == 1


@pytest.mark.parametrize("method", ["__init__", "scan", "delete", "clear", "close"])
def test_a_hanging_store_is_an_error(fake, method):
    fake.add()
    released = threading.Event()
    setattr(fake, method, lambda *_: released.wait(60))
    result = store("delete", "--all", "--yes", "--timeout", "0.3s")
    released.set()
    assert result.code == 1
    assert "has not answered within 0.3 s" in result.stderr


def test_a_listing_may_take_longer_than_the_timeout(fake):
    item = fake.objects[fake.add()]
    fake.scan = lambda *_: (time.sleep(0.05) or item for _ in range(50))
    assert report("info", "--timeout", "2")["objects"] == 50


@pytest.mark.parametrize("command", [["info"], ["trim", "--size", "0", "--yes"]])
def test_python_never_holds_the_whole_listing(fake, command):
    count, deleted = 60_000, []
    fake.delete = lambda _, names: deleted.append(len(names))
    fake.scan = lambda *_: (
        StoredObject(f"{n:048x}{'0' * 16}", 1, float(n)) for n in range(sum(deleted), count)
    )
    tracemalloc.start()
    try:
        assert store(*command).code == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < count * 120  # An object's name alone takes 113 bytes.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["delete"], "give either --all"),
        (["delete", "--all", "--tenant", "a"], "give either --all"),
        (["delete", "--tenant", "a", "--tenant", "b"], "at most one"),
        (["delete", "--tenant", "a", "--tag", tag("a")], "at most one"),
        (["delete", "--adapter", "a", "--adapter", "b"], "at most one"),
        (["delete", "--tenant", ""], "must not be empty"),
        (["delete", "--tag", "????????"], "8 hexadecimal digits"),
        (["delete", "--tag", ""], "8 hexadecimal digits"),
        (["delete", "", "--all"], "name the store"),
        (["delete", "valkey:/user:hunter2@host", "--all"], "without its ://"),
        (["delete", "--all", "--timeout", "0"], "--timeout must be a time"),
        (["trim"], "--size or --older-than"),
        (["trim", "--size", "-1"], "--size must be a size"),
        (["trim", "--older-than", "1M"], "--older-than must be a time"),
    ],
)
def test_bad_options_remove_nothing(fake, arguments, cause):
    fake.add("a")
    result = store(*arguments, "--yes")
    assert (result.code, len(fake.objects)) == (1, 1)
    assert cause in result.stderr


def test_durations():
    given = (2, 0.5, " 90 ", "90s", "15m", "1.5h", "7d")
    assert [parse_duration(time, "ttl") for time in given] == [2, 0.5, 90, 90, 900, 5400, 7 * DAY]
    for bad in (0, "0s", -1, True, None, "", "1w", "inf", float("inf"), float("nan"), 10**400):
        with pytest.raises(InvalidArgumentError, match="ttl must be a time above 0"):
            parse_duration(bad, "ttl")


@pytest.mark.parametrize("scheme", ["", "shared://"])
@pytest.mark.parametrize("command", [["info"], ["delete", "--all", "--yes"]])
def test_a_mistyped_folder_is_an_error_and_is_not_made(tmp_path, scheme, command):
    for path in (tmp_path, tmp_path / "typo"):
        result = store(*command, f"{scheme}{path}")
        assert (result.code, list(tmp_path.iterdir())) == (1, [])
        assert "is no store" in result.stderr


def test_the_program_needs_no_torch(tmp_path):
    folder = StorageBackend(tmp_path, model="m").make_store()
    assert folder.put([("ab" * 32, *folder.buffers([4096]), 4096)], ())
    program = "import sys; sys.modules['torch'] = None; from hiradix._cli import main; main()"
    output = subprocess.check_output(
        [sys.executable, "-c", program, "store", "delete", "--all", "--yes"],
        env=os.environ | {"HIRADIX_STORAGE": str(tmp_path)},
        text=True,
    )
    assert output == "Removed 1 object (4 KiB).\n"
    assert folder.exists(["ab" * 32]) == [False]
