"""Opens the store that a `Storage` describes, and waits for calls to it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self, TypeVar

from hiradix._base.errors import StorageError, UnsupportedError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.plans.objects import span_pages
from hiradix._base.units import parse_size
from hiradix._storage.config import Storage
from hiradix._storage.store import Store, StoreSettings, Unusable
from hiradix._storage.url import StoreUrl
from hiradix._storage.workers import Workers

T = TypeVar("T")

_SECONDS_TO_OPEN = 60  # A folder's start waits for its writers' lock.


@dataclass(frozen=True, repr=False, kw_only=True)
class StorageBackend(Storage):
    """A `Storage` together with the means to use it.

    The stress machine and the transformers integration pass a subclass wherever a `Storage` goes.
    """

    ttl: float | None = None
    """That of the cache."""

    @classmethod
    def of(cls, storage: Storage, **changes: Any) -> Self:
        """The backend for `storage`, which may be one already."""
        if isinstance(storage, cls) and not changes:
            return storage
        return cls(**{f.name: getattr(storage, f.name) for f in fields(Storage)} | changes)

    @cached_property
    def address(self) -> StoreUrl:
        return StoreUrl(self.url)

    def full_name(self, model: str) -> str:
        """The name under which objects are stored for the weights that the user calls `model`."""
        return model

    def span_pages(self, layout: Layout) -> int:
        """The most pages that one object has."""
        return span_pages(Geometry(layout))

    def make_workers(self) -> Workers:
        return Workers()

    def make_store(self) -> Store:
        """Make the store without connecting, so that a server can start while its store is down."""
        size = None if self.size is None else parse_size(self.size, "size")
        min_free = parse_size(self.min_free, "min_free")
        settings = StoreSettings(self.address.text, self.timeout, size, min_free, self.ttl)
        return self.address.store_class()(settings)

    def open(self, workers: Workers) -> Store:
        """Make the store on a worker's thread, because even that can hang."""
        return self.call(workers, self.make_store, max(self.timeout, _SECONDS_TO_OPEN))

    def call(self, workers: Workers, function: Callable[[], T], seconds: float) -> T:
        """Call the store on a worker's thread. Raises `StorageError` if the call fails or hangs."""
        wait([call := workers.start("other", function)], seconds)
        return self.result_of(call, seconds)

    def result_of(self, call: Future[T], seconds: float) -> T:
        """The result of a call that has had so many `seconds`. Raises as `call` does."""
        if not call.done():
            call.cancel()  # If it is still queued, it must not run after it was reported as failed.
            cause = f"it has not answered within {seconds:g} s"
        elif isinstance(error := call.exception(), UnsupportedError):
            raise error
        elif isinstance(error, Unusable):
            raise Unusable(f"the store {self.address.place!r} cannot be used: {error}")
        elif error is not None:
            cause = self.describe(error)
        else:
            return call.result()
        raise StorageError(f"the store {self.address.place!r} has failed: {cause}")

    def describe(self, error: BaseException) -> str:
        """The text of a store's error, as a log may show it."""
        text = str(error) if isinstance(error, StorageError) else f"{type(error).__name__}: {error}"
        return self.address.without_secrets(text)
