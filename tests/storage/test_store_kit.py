"""`check_store` passes our stores and the manual's example, and fails each broken store."""

import re
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from stored import A, hit_after_restart, opened, read_object, replace_object, write

from hiradix import StorageError, StoredObject, UnsupportedError
from hiradix.testing import BrokenPromise, _store_kit, check_store

PAGE = Path(__file__).parents[2] / "docs" / "stores" / "your-own.md"
EXAMPLE, EXAMPLES_TEST = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S)
URL, OTHERS = "memory://user:hunter2@test", "ab" * 32


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The manual's example, installed as another package."""
    (tmp_path / "my_package.py").write_text(EXAMPLE)
    (info := tmp_path / "my_package-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hiradix.stores]\nmemory = my_package:MemoryStore\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("my_package")
    del sys.modules["my_package"]


@pytest.fixture
def quick(package, monkeypatch):
    """The same, with a clock that jumps where the kit would sleep."""
    slept = []
    clock = SimpleNamespace(time=lambda: time.time() + sum(slept), sleep=slept.append)
    monkeypatch.setattr(_store_kit, "time", clock)
    package.time = clock
    return package


def change(package, **methods):
    """Replace methods by functions that get the sound method and its arguments."""

    def method(name):
        return lambda self, *args: methods[name](getattr(super(kind, self), name), *args)

    kind = type("Changed", (package.MemoryStore,), {name: method(name) for name in methods})
    package.MemoryStore = kind


def test_our_stores_pass(url):
    unchecked = {line.partition(":")[0] for line in check_store(url)}
    # Mooncake keeps no times.
    assert unchecked == ({"scan_is_no_use", "ttl"} if url.startswith("mooncake") else set())


def test_the_manuals_example_passes_and_leaves_nothing(quick):
    exec(EXAMPLES_TEST, {})
    assert quick.PLACES == {"memory://test": {}}


def test_another_packages_store_serves_a_cache(package):
    write(URL, A)
    assert package.PLACES[URL]
    assert hit_after_restart(URL, A) == 600


def test_a_store_in_use_keeps_its_objects_and_gets_no_ttl(quick):
    with opened(URL) as store:
        replace_object(store, OTHERS, b"theirs")
    before, ttls = dict(quick.PLACES[URL]), set()
    change(quick, __init__=lambda init, settings: ttls.add(settings.ttl) or init(settings))
    (unchecked,) = check_store(URL)
    assert unchecked.startswith("ttl: ")
    assert (quick.PLACES[URL], ttls) == (before, {None})
    with opened(URL) as store:
        assert read_object(store, OTHERS) == b"theirs"


def test_a_store_may_say_that_it_cannot_bound_the_age(quick):
    change(
        quick,
        read=ageless,
        problems=lambda problems: ["it cannot expire"] * bool(problems.__self__.settings.ttl),
    )
    assert check_store(URL) == ["ttl: it cannot expire"]


def test_a_store_may_be_unable_to_list(quick):
    sound = quick.MemoryStore

    def clear(clear, ending):
        sound(clear.__self__.settings).clear(ending)

    change(quick, scan=raising(UnsupportedError("no listing")), clear=clear)
    kinds = [line.partition(":")[0] for line in check_store(URL)]
    assert kinds == ["scan", "scan_is_no_use", "delete_during_scan", "ttl"]


def raising(error):
    def method(*_):
        raise error

    return method


def ageless(read, name):
    return read.__self__.objects.get(name, [None])[0]


def flips_a_bit(get, names, buffers):
    sizes = get(names, buffers)
    buffers[-1][sizes[-1] - 1] ^= 1
    return sizes


def keeps_the_buffer(put, objects, chain):
    put.__self__.objects.update({n: (b[:size].data, time.time()) for n, b, size in objects})
    return True


def overruns(get, names, buffers):
    if buffers and len(get.__self__.read(names[0]) or b"") > len(buffers[0]):
        get.__self__._thread.memory[len(buffers[0])] = 0
    return get(names, buffers)


def on_long_objects(answer):
    def method(get, names, buffers):
        lengths = [len(get.__self__.read(name) or b"") for name in names]
        found = zip(get(names, buffers), lengths, strict=True)
        return [answer(length) if length > (size or 0) else size for size, length in found]

    return method


def main_thread_only(exists, names):
    return exists(names) if threading.current_thread() is threading.main_thread() else []


def unshared(init, settings):
    init(settings)
    init.__self__.objects = {}


def listing(**fields):
    return lambda scan, *ending: (item._replace(**fields) for item in scan(*ending))


def renews(scan, *ending):
    for item in scan(*ending):
        data = scan.__self__.read(item.name)
        scan.__self__.objects[item.name] = data, _store_kit.time.time()
        yield item


def pages_by_offset(scan, *ending):
    offset = 0
    while page := list(scan(*ending))[offset : offset + 1000]:
        yield from page
        offset += 1000


BROKEN = [
    ("bytes", "wrong bytes", {"get": flips_a_bit}),
    ("bytes", "wrong bytes", {"put": keeps_the_buffer}),
    (
        "bytes",
        "4096 instead of 1",
        {"put": lambda f, o, c: f([(n, b, len(b)) for n, b, _ in o], c)},
    ),
    ("bytes", "no room", {"put": lambda *_: False}),
    ("bytes", "0 answers for 6", {"get": lambda *_: []}),
    ("bytes", "touch is wrong", {"touch": lambda _, names: [False] * len(names)}),
    ("missing", "exists is wrong", {"exists": lambda f, names: sorted(f(names))}),
    ("missing", "0 instead of None", {"get": lambda f, *a: [size or 0 for size in f(*a)]}),
    ("empty_calls", "IndexError", {"delete": lambda f, names: names[0] and f(names)}),
    ("empty_calls", "has answers", {"exists": lambda f, names: f(names) or [False]}),
    ("empty_calls", "no room", {"put": lambda f, objects, c: f(objects, c) and bool(objects)}),
    ("short_buffer", "past the end", {"get": overruns}),
    ("short_buffer", "returns 12288", {"get": on_long_objects(lambda length: length)}),
    ("short_buffer", "never replaced", {"get": on_long_objects(lambda _: None)}),
    ("delete", "100 instead of None", {"delete": lambda *_: None}),
    ("delete", "None instead of 100", {"delete": lambda f, _: f.__self__.objects.clear()}),
    ("threads", "exists is wrong", {"exists": main_thread_only}),
    ("sharing", "another instance", {"__init__": unshared}),
    ("close", "was closed", {"close": lambda f: f.__self__.objects.clear()}),
    ("problems", "list of strings", {"problems": lambda _: None}),
    ("scan", "another ending", {"scan": lambda f, *_: f()}),
    ("scan", "leaves out", {"scan": lambda f, ending="": f(ending.replace("?", "x"))}),
    ("scan", r"scan\(\) leaves out", {"scan": lambda f, ending="": f(ending or "x")}),
    ("scan", "'lock'", {"scan": lambda f, *e: f(*e) if e else [StoredObject("lock", 0, 0)]}),
    ("scan", "the size 0", {"scan": listing(size=0)}),
    ("scan", "the time", {"scan": listing(used=time.time_ns())}),
    ("scan", "it is down", {"scan": raising(StorageError("it is down"))}),
    ("scan_is_no_use", "renews", {"scan": renews}),
    ("delete_during_scan", "leaves out", {"scan": pages_by_offset}),
    ("clear", "instead of None", {"clear": lambda *_: None}),
    ("clear", "None instead of", {"clear": lambda f, _: f()}),
    ("ttl", "older than", {"read": ageless}),
    ("ttl", "younger than", {"read": lambda f, n: None if f.__self__.settings.ttl else f(n)}),
]


@pytest.mark.parametrize(
    ("kind", "complaint", "methods"), BROKEN, ids=[f"{kind}: {text}" for kind, text, _ in BROKEN]
)
def test_a_broken_store_fails(quick, monkeypatch, kind, complaint, methods):
    monkeypatch.setattr(_store_kit, "_SIZES", (*_store_kit._SIZES[:-1], 100_000))
    change(quick, **methods)
    with pytest.raises(BrokenPromise, match=complaint) as caught:
        check_store(URL)
    assert caught.value.kind == kind


def test_each_check_has_a_broken_store():
    assert {f"_{kind}" for kind, *_ in BROKEN} == {check.__name__ for check in _store_kit._CHECKS}


def test_a_failure_leaves_nothing_and_shows_no_password(quick):
    change(quick, get=raising(OSError(f"cannot reach {URL} with hunter2")))
    with pytest.raises(BrokenPromise, match="OSError: cannot reach memory://test") as caught:
        check_store(URL)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__
    assert quick.PLACES[URL] == {}
