"""`Storage`, the user's description of where a cache keeps its objects, and its URL."""

from __future__ import annotations

import os
import re
from dataclasses import KW_ONLY, dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.units import parse_size, require_seconds

WHOLE = "whole"

_DAY = 86400
_SCHEMES = ("valkey", "valkeys", "mooncake")
# Taken for a folder's path, a mistyped URL would show its password in logs.
_MISTYPED = re.compile(rf"\s*({'|'.join(_SCHEMES)})(:|//)|[^/]*:.*@", re.I)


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
        StoreUrl(self.url)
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

    def __repr__(self) -> str:
        return f"Storage({StoreUrl(self.url).place!r}, model={self.model!r}, size={self.size!r})"


def require_model(model: object) -> None:
    if not isinstance(model, str) or not model:
        raise InvalidArgumentError(f"model must name the weights, got {model!r}")


class StoreUrl:
    """A folder's path or a server's URL. Raises `InvalidArgumentError` if it is neither."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.text = os.fspath(url) if isinstance(url, str | os.PathLike) else ""
        if not self.text or "\0" in self.text:
            raise InvalidArgumentError("the storage's url must be a folder's path or a URL")
        scheme, found, rest = self.text.partition("://")
        self.scheme = scheme.lower() if found else ""
        """The scheme is empty for a folder."""
        self.place = self.text
        """The path, or the URL without its user, password and options. Logs may show it."""
        self.password: str | None = None
        if self.scheme:
            self._require_server()
            parts = urlsplit(self.text)
            self.place = f"{self.scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
            self.password = parts.password or dict(parse_qsl(parts.query)).get("password")
        elif _MISTYPED.match(self.text):
            raise InvalidArgumentError(
                "the storage's url looks like a URL without its ://. For a folder, start it with ./"
            )

    def without_password(self, message: str) -> str:
        if not self.password:
            return message
        return message.replace(self.password, "***").replace(unquote(self.password), "***")

    def _require_server(self) -> None:
        if self.scheme not in _SCHEMES:
            raise InvalidArgumentError(
                f"{self.scheme}:// is no store of hiradix: give a folder's path, or a URL that "
                f"starts with {', '.join(f'{scheme}://' for scheme in _SCHEMES)}"
            )
        try:
            parts = urlsplit(self.text)
            sound = parts.hostname and parts.port != 0 and "@" not in "".join(parts[2:])
        except ValueError:  # The error may have a piece of the password.
            sound = False
        if not sound:
            raise InvalidArgumentError(
                f"the storage's URL must be {self.scheme}://[user:password@]host[:port], with "
                "any of / ? # @ in a password percent-encoded"
            )
