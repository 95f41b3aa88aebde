"""Tries a store with one object on each of its servers, and then deletes them."""

from __future__ import annotations

import secrets
import time
from contextlib import closing, suppress
from functools import partial
from statistics import harmonic_mean
from typing import NamedTuple

from hiradix._base.errors import StorageError
from hiradix._storage.backend import StorageBackend
from hiradix._storage.store import Store

_BYTES = 4 << 20


class Trial(NamedTuple):
    """How many objects were tried, at which GB/s, and what the store says of itself."""

    objects: int
    write: float
    read: float
    problems: list[str]
    cautions: list[str]


def round_trip(storage: StorageBackend) -> Trial:
    """Raises `StorageError` if the store does not work."""
    with closing(storage.make_workers()) as workers:
        store, call = storage.open(workers), partial(storage.call, workers, seconds=storage.timeout)
        try:
            problems, cautions = call(store.problems), call(store.cautions)
            speeds = [call(partial(_try, store, name)) for name in call(store.trial_names)]
        finally:
            with suppress(StorageError):
                storage.call(workers, store.close, 1)
    write, read = (harmonic_mean(column) for column in zip(*speeds, strict=True))
    return Trial(len(speeds), write, read, problems, cautions)


def _try(store: Store, name: str) -> tuple[float, float]:
    """Make each call that a cache makes, and return the GB/s of the write and of the read."""
    data = secrets.token_bytes(_BYTES)
    sent, received = store.buffers([_BYTES, _BYTES])
    sent.data[:] = data
    started = time.perf_counter()
    if not store.put([(name, sent, _BYTES)], ()):
        raise StorageError(f"it has no room for an object of {_BYTES >> 20} MiB")
    try:
        written = time.perf_counter()
        sizes = store.get([name], [received])
        read = time.perf_counter()
        found = store.exists([name]) + store.touch([name])
    finally:
        store.delete([name])
    if sizes != [_BYTES] or received.tobytes() != data or not all(found):
        raise StorageError("an object did not come back as it was written")
    return _BYTES / (written - started) / 1e9, _BYTES / (read - written) / 1e9
