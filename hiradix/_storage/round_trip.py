"""Tries a store with one object, which it then deletes."""

from __future__ import annotations

import secrets
import time
from contextlib import closing
from functools import partial

from hiradix._base.errors import StorageError
from hiradix._storage.backend import StorageBackend
from hiradix._storage.store import Store

_BYTES = 4 << 20


def round_trip(storage: StorageBackend) -> tuple[tuple[float, float], list[str]]:
    """The GB/s of the write and of the read, and the store's `problems`. Raises `StorageError`."""
    with closing(storage.make_workers()) as workers:
        return storage.call(workers, partial(_try, storage.open(workers)), storage.timeout)


def _try(store: Store) -> tuple[tuple[float, float], list[str]]:
    problems, name, data = store.problems(), secrets.token_hex(32), secrets.token_bytes(_BYTES)
    sent, received = store.buffers([_BYTES, _BYTES])
    sent.data[:] = data
    started = time.perf_counter()
    if not store.put([(name, sent, _BYTES)], ()):
        raise StorageError(f"it has no room for an object of {_BYTES >> 20} MiB")
    written = time.perf_counter()
    sizes = store.get([name], [received])
    read = time.perf_counter()
    store.delete([name])
    store.close()
    if sizes != [_BYTES] or received.tobytes() != data:
        raise StorageError("an object did not come back as it was written")
    return (_BYTES / (written - started) / 1e9, _BYTES / (read - written) / 1e9), problems
