"""Checks a store against the contract of `Store`, with objects whose tags are drawn at random."""

from __future__ import annotations

import fnmatch
import os
import re
import secrets
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from hiradix._base.errors import UnsupportedError
from hiradix._base.plans.copies import round_up
from hiradix._base.plans.objects import TAG_DIGITS
from hiradix._storage.backend import StorageBackend
from hiradix._storage.store import BLOCK, Store, StoredObject
from hiradix.testing._oracle import BrokenPromise

_ANY = "?" * TAG_DIGITS
_SIZES = (1, BLOCK - 1, BLOCK, BLOCK + 1, 70_000, (16 << 20) + 80)
_MORE_THAN_A_PAGE = 1100  # Stores commonly list and delete 1,000 names at a time.
_THREADS = 8
_TTL, _ROUNDING = 1.0, 1.1  # A store may keep its times in whole seconds.
_CLOCK_SKEW = 300


def check_store(url: str | os.PathLike[str], *, timeout: float = 60.0) -> list[str]:
    """Check the store at `url`, and return a sentence for each thing that could not be checked.

    Raises `BrokenPromise`, whose `kind` names the check. It reads and deletes only objects that
    it has written, so the store may be in use. `timeout` goes into the store's settings.
    """
    backend = StorageBackend(url, model="-", timeout=timeout)
    unchecked = []
    with closing(backend.make_store()) as store:
        for check in _CHECKS:
            trial, kind = _Trial(backend, store), check.__name__.removeprefix("_")
            try:
                trial.run(check)
            except _Unchecked as reason:
                unchecked.append(f"{kind}: {reason}")
            except _Broken as error:
                raise BrokenPromise(kind, str(error)) from None
            except Exception:  # A client's error may quote the password.
                text = backend.address.without_secrets(traceback.format_exc())
                raise BrokenPromise(kind, f"a call has raised\n{text}") from None
    return unchecked


class _Broken(Exception):
    """The store has broken the contract."""


class _Unchecked(Exception):
    """A check does not apply to this store."""


class _Trial:
    """One check's tags and objects."""

    def __init__(self, backend: StorageBackend, store: Store) -> None:
        self.store, self._backend = store, backend
        self.tenant, self.adapter = _new_tag(), _new_tag()
        self._names: list[str] = []

    def run(self, check: Callable[[_Trial], None]) -> None:
        try:
            check(self)
        finally:
            with suppress(Exception):  # The check's own failure says more.
                self.store.delete(self._names)

    def another(self, ttl: float | None = None) -> closing[Store]:
        return closing(StorageBackend.of(self._backend, ttl=ttl).make_store())

    def name(self, tags: str = "") -> str:
        name = secrets.token_hex(32 - TAG_DIGITS) + (tags or self.tenant + self.adapter)
        self._names.append(name)
        return name

    def objects(self, sizes: Iterable[int], tags: str = "") -> dict[str, bytes]:
        return {self.name(tags): secrets.token_bytes(size) for size in sizes}

    def four_namespaces(self) -> dict[str, bytes]:
        """An object for each pair of two tenants and two adapters, of which one each is its own."""
        tenants, adapters = (self.tenant, _new_tag()), (self.adapter, _new_tag())
        names = [self.name(tenant + adapter) for tenant in tenants for adapter in adapters]
        return {name: secrets.token_bytes(5000 * size) for size, name in enumerate(names, 1)}

    def endings(self) -> list[str]:
        """The endings of a tenant, an adapter and both, and one with a single `?`."""
        both = self.tenant + self.adapter
        return [self.tenant + _ANY, _ANY + self.adapter, both, f"{both[:3]}?{both[4:]}"]


def _new_tag() -> str:
    return secrets.token_hex(TAG_DIGITS // 2)


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise _Broken(complaint)


def _put(store: Store, objects: Mapping[str, bytes]) -> None:
    buffers = store.buffers([len(data) for data in objects.values()])
    filled = []
    for (name, data), buffer in zip(objects.items(), buffers, strict=True):
        buffer.data[: len(data)] = data
        filled.append((name, buffer, len(data)))
    _require(store.put(filled, objects.keys()), "put says that there is no room")
    for buffer in buffers:  # A store must have done with them by now.
        buffer[:] = 0


def _expect(store: Store, objects: Mapping[str, bytes | None], what: str) -> None:
    """Each way to ask must find these bytes, and miss the names that have None."""
    names, present = list(objects), [data is not None for data in objects.values()]
    buffers = store.buffers([len(data or b"") + 1 for data in objects.values()])
    sizes = store.get(names, buffers)
    _require(len(sizes) == len(names), f"get gives {len(sizes)} answers for {len(names)} names")
    for data, size, buffer in zip(objects.values(), sizes, buffers, strict=True):
        expected = None if data is None else len(data)
        _require(size == expected, f"get returns {size} instead of {expected} for {what}")
        _require(data is None or buffer[:size].tobytes() == data, f"get has wrong bytes for {what}")
    _require(store.exists(names) == present, f"exists is wrong for {what}")
    _require(store.touch(names) == present, f"touch is wrong for {what}")


def _listing(store: Store, ending: str) -> dict[str, StoredObject]:
    try:
        return {item.name: item for item in store.scan(ending)}
    except UnsupportedError:
        raise _Unchecked("the store cannot list its objects") from None


def _bytes(trial: _Trial) -> None:
    objects = trial.objects(_SIZES)
    _put(trial.store, objects)
    _expect(trial.store, objects, "objects that were put")
    _put(trial.store, objects)
    _expect(trial.store, objects, "objects that were put twice")


def _missing(trial: _Trial) -> None:
    first, second = trial.objects([100]), trial.objects([200])
    _put(trial.store, first | second)
    other_tags = {name[: -2 * TAG_DIGITS] + _new_tag() + _new_tag(): None for name in first}
    mixed = {trial.name(): None, **second, **other_tags, **first, trial.name(): None}
    _expect(trial.store, mixed, "a call in which some objects are missing")


def _empty_calls(trial: _Trial) -> None:
    store = trial.store
    answers = [store.exists([]), store.touch([]), store.get([], [])]
    _require(answers == [[], [], []], "a call without names has answers")
    _require(store.put([], ()), "put says that there is no room for nothing")
    store.delete([])


def _short_buffer(trial: _Trial) -> None:
    objects = trial.objects([3 * BLOCK, 100])
    _put(trial.store, objects)
    short, guard, last = trial.store.buffers([BLOCK, 2 * BLOCK, BLOCK])
    guard[:] = 7
    brought, size = trial.store.get(list(objects), [short, last])
    _require((guard == 7).all(), "get writes past the end of a buffer")
    _require(brought is not None, "an object that is too long is missing, so it is never replaced")
    _require(brought in range(BLOCK + 1), f"get returns {brought} for a buffer of {BLOCK} bytes")
    after = last[:size].tobytes() == list(objects.values())[1]
    _require(after, "an object that is too long spoils the next one")
    _expect(trial.store, objects, "an object that was once read into a short buffer")


def _delete(trial: _Trial) -> None:
    gone, kept = trial.objects([100, 5000]), trial.objects([100])
    _put(trial.store, gone | kept)
    trial.store.delete([trial.name(), *gone])
    _expect(trial.store, {**dict.fromkeys(gone), **kept}, "deleted objects and their neighbour")
    again = {name: secrets.token_bytes(300) for name in gone}
    _put(trial.store, again)
    _expect(trial.store, again, "objects that were deleted and put with other bytes")


def _threads(trial: _Trial) -> None:
    common = trial.objects([50_000] * 4)

    def work(_: int) -> None:
        for item in common.items():
            own = trial.objects([100, 200_000])
            _put(trial.store, dict([*own.items(), item]))
            _expect(trial.store, own, "the objects of one thread among several")
            trial.store.delete(list(own))

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))
    _expect(trial.store, common, "objects that several threads have put at once")


def _sharing(trial: _Trial) -> None:
    objects = trial.objects([100, 5000])
    with trial.another() as other:
        _expect(other, dict.fromkeys(objects), "objects that were never put")
        _put(trial.store, objects)
        _expect(other, objects, "objects that another instance has put")
        other.delete(list(objects))
    _expect(trial.store, dict.fromkeys(objects), "objects that another instance has deleted")


def _close(trial: _Trial) -> None:
    objects = trial.objects([100])
    with trial.another():  # It is closed before its first call.
        pass
    with trial.another() as other:
        _put(other, objects)
    _expect(trial.store, objects, "the objects of an instance that was closed")


def _problems(trial: _Trial) -> None:
    found = trial.store.problems()
    _require(
        isinstance(found, list) and all(isinstance(line, str) for line in found),
        "problems does not return a list of strings",
    )


def _scan(trial: _Trial) -> None:
    objects, started = trial.four_namespaces(), time.time()
    _put(trial.store, objects)
    for ending in trial.endings():
        expected = set(fnmatch.filter(objects, "*" + ending))
        found = _listing(trial.store, ending).keys()
        _require(not expected - found, f"scan({ending!r}) leaves out an object")
        _require(not found - expected, f"scan({ending!r}) yields an object with another ending")
    unseen = dict(objects)
    for name, size, used in trial.store.scan():
        _require(re.fullmatch("[0-9a-f]{64}", name), f"scan() yields the name {name!r}")
        if data := unseen.pop(name, None):
            fits = len(data) <= size <= round_up(len(data), BLOCK)
            _require(fits, f"scan gives the size {size} to an object of {len(data)} bytes")
            recent = used is None or started - _CLOCK_SKEW < used < time.time() + _CLOCK_SKEW
            _require(recent, f"scan gives the time {used} to an object put at {started:.0f}")
    _require(not unseen, "scan() leaves out an object")


def _scan_is_no_use(trial: _Trial) -> None:
    objects, ending = trial.objects([100]), trial.tenant + _ANY
    _put(trial.store, objects)
    (before,) = _listing(trial.store, ending).values()
    if before.used is None:
        raise _Unchecked("the store does not know when its objects were used")
    time.sleep(2 * _ROUNDING)
    _listing(trial.store, ending)
    started = time.time()
    (after,) = _listing(trial.store, ending).values()
    # A store that keeps ages finds its times later by as long as the listing takes.
    latest = before.used + _ROUNDING + time.time() - started
    _require(after.used is not None and after.used < latest, "scan renews the time of use")


def _delete_during_scan(trial: _Trial) -> None:
    ending, objects = trial.tenant + _ANY, trial.objects([100] * _MORE_THAN_A_PAGE)
    _listing(trial.store, ending)
    _put(trial.store, objects)
    seen: list[str] = []
    for item in trial.store.scan(ending):
        _require(item.name in objects, "scan yields an object with another ending")
        seen.append(item.name)
        if len(seen) % 100 == 0:
            trial.store.delete(seen[-100:])
    _require(set(seen) == objects.keys(), "scan leaves out objects if others are deleted meanwhile")
    trial.store.delete(seen)
    _require(not _listing(trial.store, ending), "scan yields objects that were deleted")


def _clear(trial: _Trial) -> None:
    objects = trial.four_namespaces()
    for ending in trial.endings():
        _put(trial.store, objects)
        trial.store.clear(ending)
        gone = dict.fromkeys(fnmatch.filter(objects, "*" + ending))
        _expect(trial.store, {**objects, **gone}, f"the objects after clear({ending!r})")


def _ttl(trial: _Trial) -> None:
    try:
        in_use = any(True for _ in trial.store.scan())
    except UnsupportedError:
        in_use = True
    if in_use:
        raise _Unchecked("a short ttl could delete the objects of others: use an empty store")
    objects = trial.objects([100])
    with trial.another(ttl=3600) as store:
        if admitted := set(store.problems()) - set(trial.store.problems()):
            raise _Unchecked(" ".join(sorted(admitted)))
        _put(store, objects)
        _expect(store, objects, "an object that is younger than the ttl")
        store.delete(list(objects))
    with trial.another(ttl=_TTL) as store:
        _put(store, objects)
        time.sleep(_TTL + _ROUNDING)
        _expect(store, dict.fromkeys(objects), "an object that is older than the ttl")


_CHECKS = (
    _bytes,
    _missing,
    _empty_calls,
    _short_buffer,
    _delete,
    _threads,
    _sharing,
    _close,
    _problems,
    _scan,
    _scan_is_no_use,
    _delete_during_scan,
    _clear,
    _ttl,
)
