"""Where a cache keeps its objects, as users say it."""

from __future__ import annotations

import os
import re
from concurrent.futures import Future, wait
from dataclasses import KW_ONLY, dataclass
from typing import TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from hiradix._base.errors import InvalidArgumentError, StorageError, UnsupportedError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.plans.objects import span_pages
from hiradix._base.units import parse_size, require_seconds
from hiradix._storage.store import Store, Unusable
from hiradix._storage.workers import Workers

T = TypeVar("T")

WHOLE = "whole"

_SCHEMES = ("valkey", "valkeys", "mooncake")
# Taken for a folder's path, a mistyped URL would show its password in logs.
_MISTYPED = re.compile(rf"\s*({'|'.join(_SCHEMES)})(:|//)|[^/]*:.*@", re.I)
_DAY = 86400
_SECONDS_TO_OPEN = 60  # Each rank compares a folder's files with its ledger, one after the other.


@dataclass(frozen=True, repr=False)
class Storage:
    """A third tier, which outlives the process and which other caches can share.

    Args:
        url: a folder's path, `valkey://host:port` or `mooncake://host:port`.
        model: names the weights, with their revision. Caches share KV only if it is equal.
        shard: names the part of the model's KV that this rank or its group has, or is "whole".
            The library needs it where the cache's `group` does not have all ranks.
        size: a folder's budget. It stays with the folder, and is at first half of the free space.
        min_free: what a folder leaves free on its disk.
        timeout: after so many seconds without an answer, a call to the store counts as a miss.
        close_timeout: the most seconds that `close` and `synchronize` wait for storage.
    """

    url: str | os.PathLike[str]
    _: KW_ONLY
    model: str
    shard: str | None = None
    size: int | str | None = None
    min_free: int | str = 0
    timeout: float = 10.0
    close_timeout: float = 30.0

    def __post_init__(self) -> None:
        if not isinstance(self.url, str | os.PathLike) or not self._url or "\0" in self._url:
            raise InvalidArgumentError("the storage's url must be a folder's path or a URL")
        require_model(self.model)
        if self.shard is not None and not (isinstance(self.shard, str) and self.shard):
            raise InvalidArgumentError(f"shard must be a name or {WHOLE!r}, got {self.shard!r}")
        if self.size is not None and not parse_size(self.size, "the storage's size"):
            raise InvalidArgumentError("the storage's size must be above 0")
        parse_size(self.min_free, "min_free")
        require_seconds(self.timeout, "timeout")
        require_seconds(self.close_timeout, "close_timeout")
        if not self.timeout or max(self.timeout, self.close_timeout) > _DAY:
            raise InvalidArgumentError("timeout must be above 0, and neither timeout above a day")
        if self._scheme:
            self._check_url()
        elif _MISTYPED.match(self._url):
            raise InvalidArgumentError(
                "the storage's url looks like a URL without its ://. For a folder, start it with ./"
            )

    def __repr__(self) -> str:
        return f"Storage({self._place!r}, model={self.model!r}, size={self.size!r})"

    @property
    def _url(self) -> str:
        return os.fspath(self.url)

    @property
    def _scheme(self) -> str:
        scheme, found, _ = self._url.partition("://")
        return scheme.lower() * bool(found)

    @property
    def _place(self) -> str:
        """The URL without its user, password and options."""
        rest = self._url.partition("://")[2].rpartition("@")[2].partition("?")[0]
        return f"{self._scheme}://{rest}" if self._scheme else self._url

    @property
    def _password(self) -> str | None:
        if not self._scheme:
            return None
        parts = urlsplit(self._url)
        return parts.password or dict(parse_qsl(parts.query)).get("password")

    def _describe(self, error: BaseException) -> str:
        """A store's error, for a log."""
        text = str(error) if isinstance(error, StorageError) else f"{type(error).__name__}: {error}"
        if password := self._password:
            text = text.replace(password, "***").replace(unquote(password), "***")
        return text

    def _result(self, call: Future[T], seconds: float) -> T:
        """Of a call to the store, which may hang."""
        if not wait([call], seconds).done:
            call.cancel()  # If it is still queued, it must not run after it was reported as failed.
            cause = f"it has not answered within {seconds:g} s"
        elif isinstance(error := call.exception(), UnsupportedError):
            raise error
        elif isinstance(error, Unusable):
            raise Unusable(f"the store {self._place!r} cannot be used: {error}")
        elif error is not None:
            cause = self._describe(error)
        else:
            return call.result()
        raise StorageError(f"the store {self._place!r} has failed: {cause}")

    def _full_name(self, model: str) -> str:
        return model

    def _open_on(self, workers: Workers) -> Store:
        return self._result(workers.start("other", self._open), max(self.timeout, _SECONDS_TO_OPEN))

    def _open(self) -> Store:
        """It does not connect yet, so that a server starts while its store is down."""
        if self._scheme == "mooncake":
            from hiradix._storage.mooncake import Mooncake

            return Mooncake(self._url, self.timeout)
        if self._scheme:
            from hiradix._storage.valkey import Valkey

            return Valkey(self._url, self.timeout)
        from hiradix._storage.folder import Folder

        size = None if self.size is None else parse_size(self.size, "size")
        return Folder(self._url, size, parse_size(self.min_free, "min_free"))

    def _workers(self) -> Workers:
        return Workers()

    def _span_pages(self, layout: Layout) -> int:
        return span_pages(Geometry(layout))

    def _check_url(self) -> None:
        if self._scheme not in _SCHEMES:
            raise InvalidArgumentError(
                f"{self._scheme}:// is no store of hiradix: give a folder's path, or a URL that "
                f"starts with {', '.join(f'{scheme}://' for scheme in _SCHEMES)}"
            )
        try:
            parts = urlsplit(self._url)
            sound = parts.hostname and parts.port != 0 and "@" not in "".join(parts[2:])
        except ValueError:  # Its text may have a piece of the password.
            sound = False
        if not sound:
            raise InvalidArgumentError(
                f"the storage's URL must be {self._scheme}://[user:password@]host[:port], with "
                "any of / ? # @ in a password percent-encoded"
            )


def require_model(model: object) -> None:
    if not isinstance(model, str) or not model:
        raise InvalidArgumentError(f"model must name the weights, got {model!r}")
