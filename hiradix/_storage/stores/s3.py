"""A bucket of S3, or of a server that speaks its protocol, as a store."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from hiradix._base.errors import StorageError, missing_extra
from hiradix._storage.store import Bytes, Filled, StoreSettings, Unusable
from hiradix._storage.stores.by_tenant import ByTenant, key_of
from hiradix._storage.stores.s3_options import client_arguments

try:
    from obstore.exceptions import BaseError
    from obstore.store import S3Store
except ImportError as error:
    raise missing_extra(error, "s3") from error

logger = logging.getLogger("hiradix")

T = TypeVar("T")
U = TypeVar("U")

_VERSIONS = "the bucket keeps the versions of deleted objects: use one without versioning"


class S3(ByTenant):
    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings, renew_after=3600)
        try:
            arguments = client_arguments(settings.url, settings.timeout)
            self._bucket = S3Store(**arguments)
            # Only with this header does S3 copy an object onto itself, which renews its time.
            arguments["client_options"]["default_headers"] = {"x-amz-metadata-directive": "REPLACE"}
            self._renewer = S3Store(**arguments)
        except (BaseError, OSError, ValueError) as error:
            raise Unusable(_describe(error)) from None
        self._warned = False

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        def write(item: Filled) -> None:
            (name, buffer, size), now = item, time.time()
            self._bucket.put(key_of(name), buffer[:size].data, use_multipart=False)
            self._note(name, now)

        self._each(write, objects)
        return True

    def problems(self) -> list[str]:
        # The answer about one object would not tell a missing bucket from a miss.
        with _described():
            first = next(self._bucket.list(chunk_size=1), ())
        return [_VERSIONS] if any(self._has_versions(item["path"]) for item in first) else []

    def _times(self, names: Sequence[str]) -> list[float | None]:
        def ask(name: str) -> float | None:
            with suppress(FileNotFoundError):
                return self._bucket.head(key_of(name))["last_modified"].timestamp()
            return None

        return self._each(ask, names)

    def _renew(self, names: Sequence[str]) -> None:
        try:
            self._each(lambda key: self._renewer.copy(key, key), [*map(key_of, names)])
        except StorageError as error:  # The request's other objects must still be written.
            if not self._warned:
                logger.warning("hiradix: an object in use could not be renewed in S3: %s", error)
            self._warned = True

    def _read(
        self, names: Sequence[str], buffers: Sequence[Bytes]
    ) -> list[tuple[int, float] | None]:
        def read(index: int) -> tuple[int, float] | None:
            try:
                answer, buffer = self._bucket.get(key_of(names[index])), buffers[index]
            except FileNotFoundError:
                return None
            meta = answer.meta
            fits = meta["size"] <= len(buffer)  # What does not fit may be of any size.
            body = answer.bytes() if fits else next(answer.stream(len(buffer)))
            data = np.frombuffer(memoryview(body), np.uint8)[: len(buffer)]
            buffer[: len(data)] = data
            return len(data), meta["last_modified"].timestamp()

        return self._each(read, range(len(names)))

    def _delete(self, names: Sequence[str]) -> None:
        keys = [*map(key_of, names)]
        versions = any(map(self._has_versions, keys[:1]))
        with _described():
            self._bucket.delete(keys)
        if versions:
            raise StorageError(_VERSIONS)

    def _list(self, salt: str | None, adapter: str | None) -> Iterator[tuple[str, int, float]]:
        with _described():
            prefixes = ["/".join(filter(None, (salt, adapter)))]
            if adapter and not salt:
                salts = self._bucket.list_with_delimiter()["common_prefixes"]
                tenants = self._each(self._bucket.list_with_delimiter, salts)
                prefixes = [p for t in tenants for p in t["common_prefixes"] if p.endswith(adapter)]
            for prefix in prefixes:
                for items in self._bucket.list(prefix, chunk_size=1000):
                    yield from (
                        (i["path"], i["size"], i["last_modified"].timestamp()) for i in items
                    )

    def _each(self, request: Callable[[T], U], items: Sequence[T]) -> list[U]:
        with _described():
            return self._threads.map(request, items)

    def _has_versions(self, key: str) -> bool:
        with _described(), suppress(FileNotFoundError):
            return self._bucket.head(key)["version"] not in (None, "null")
        return False


@contextmanager
def _described() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise StorageError(_describe(error)) from None


def _describe(error: Exception) -> str:
    """One line. A request's query and the rest of the server's answer may have a token in them."""
    text, _, details = str(error).partition("\n\nDebug source:")
    causes = re.findall("<(?:Code|Message)>([^<]*)", text) or re.findall(
        r'message: "([^"]*)"|(TimedOut|InvalidCertificate)', details
    )
    line = re.sub(r"\?\S*", "", re.split("[<\n]", text)[0]).rstrip(": ")
    return ": ".join([line, *dict.fromkeys(map("".join, causes))])
