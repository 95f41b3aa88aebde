"""A store as the commands use it: it exists already, and a call that hangs raises."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import unquote, urlsplit

from hiradix._base.errors import StorageError
from hiradix._base.units import format_size
from hiradix._cli.display import progress_bar
from hiradix._storage.backend import StorageBackend
from hiradix._storage.store import NAMES_IN_A_DELETE, StoredObject

T = TypeVar("T")

_BATCH, _BATCH_SECONDS = 1000, 0.1


@dataclass(slots=True)
class Amount:
    objects: int = 0
    bytes: int = 0

    @classmethod
    def of(cls, items: Iterable[StoredObject]) -> Self:
        amount = cls()
        for item in items:
            amount.add(item)
        return amount

    def add(self, item: StoredObject) -> None:
        self.objects += 1
        self.bytes += item.size

    def __str__(self) -> str:
        return f"{self.objects:,} object{'s' * (self.objects != 1)} ({format_size(self.bytes)})"


class WatchedStore:
    """`timeout` bounds each call and each pause in a listing, however long the whole job takes."""

    def __init__(self, url: str, timeout: float) -> None:
        self._backend = StorageBackend(url, model="-", timeout=timeout)
        self._workers = self._backend.make_workers()
        self.place = self._backend.address.place

    def __enter__(self) -> Self:
        self._require_folder()
        self._store = self._call(self._backend.make_store)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:  # Otherwise a call may still be running.
            self._call(self._store.close)
        self._workers.close()

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        """Raises `UnsupportedError` if the store cannot list its objects."""
        items = self._call(lambda: iter(self._store.scan(ending)))
        while batch := self._call(partial(_next_batch, items)):
            yield from batch

    def delete(self, items: Iterator[StoredObject], total: int) -> Amount:
        deleted = Amount()
        with progress_bar() as bar:
            task = bar.add_task("deleting", total=total)
            while batch := list(islice(items, NAMES_IN_A_DELETE)):
                self._call(partial(self._store.delete, [item.name for item in batch]))
                for item in batch:
                    deleted.add(item)
                bar.advance(task, len(batch))
        return deleted

    def clear(self, ending: str) -> None:
        self._call(partial(self._store.clear, ending))

    def _require_folder(self) -> None:
        """Opening a folder makes it, so a mistyped path would pass for an empty store."""
        address = self._backend.address
        if address.scheme in ("", "shared"):
            path = unquote(urlsplit(address.text).path) if address.scheme else address.text
            if not self._call(lambda: Path(path, "hiradix").expanduser().is_dir()):
                raise StorageError(f"{self.place!r} is no store: it has no folder named hiradix")

    def _call(self, function: Callable[[], T]) -> T:
        return self._backend.call(self._workers, function, self._backend.timeout)


def _next_batch(items: Iterator[StoredObject]) -> list[StoredObject]:
    batch, deadline = [], time.monotonic() + _BATCH_SECONDS
    for item in islice(items, _BATCH):
        batch.append(item)
        if time.monotonic() > deadline:
            break
    return batch
