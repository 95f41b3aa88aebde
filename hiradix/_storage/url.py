"""A store's URL: which class serves it, and what of it is secret."""

from __future__ import annotations

import os
import re
from importlib.metadata import EntryPoint, entry_points
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from hiradix._base.errors import InvalidArgumentError, StorageError
from hiradix._storage.store import Store

_GROUP = "hiradix.stores"
_OURS = {
    "": "folder:Folder",
    "shared": "shared_folder:SharedFolder",
    "s3": "s3:S3",
    "valkey": "valkey:Valkey",
    "valkeys": "valkey:Valkey",
    "mooncake": "mooncake:MooncakeStore",
}
_NEED_A_HOST = ("s3", "valkey", "valkeys", "mooncake")
# Taken for a folder's path, a mistyped URL would show its password in logs.
_MISTYPED = re.compile(rf"\s*(({'|'.join(_NEED_A_HOST)})(:|//)|shared:)|[^/]*:.*@", re.I)
_SECRET_OPTION = re.compile("password|secret|token|customer_key", re.I)


class StoreUrl:
    """A folder's path or another store's URL. Raises `InvalidArgumentError` if it is neither."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.text = os.fspath(url) if isinstance(url, str | os.PathLike) else ""
        if not self.text or "\0" in self.text:
            raise InvalidArgumentError("the storage's url must be a folder's path or a URL")
        scheme, found, rest = self.text.partition("://")
        self.scheme = scheme.lower() if found else ""
        """The scheme is empty for a folder."""
        self.place = self.text
        """The path, or the URL without its user, password and options. Logs may show it."""
        self.secrets: list[str] = []
        """The password, and the value of each option whose name says that it is secret."""
        self._entry_point = _entry_point(self.scheme)
        if self.scheme:
            self._require_sound()
            parts = urlsplit(self.text)
            self.place = f"{self.scheme}://{rest.partition('?')[0].removeprefix(_user(rest))}"
            options = [v for name, v in parse_qsl(parts.query) if _SECRET_OPTION.search(name)]
            self.secrets = [*filter(None, [unquote(parts.password or ""), *options])]
        elif found or _MISTYPED.match(self.text):
            raise InvalidArgumentError(
                "the storage's url looks like a URL without its ://. For a folder, start it with ./"
            )

    def store_class(self) -> type[Store]:
        found = self._entry_point.load()
        if not (isinstance(found, type) and issubclass(found, Store)):
            raise StorageError(f"{self._entry_point.value} is no subclass of hiradix.Store")
        return found

    def without_secrets(self, message: str) -> str:
        message = message.replace(self.text, self.place)
        for secret in self.secrets:
            for spelling in (quote(secret, safe=""), quote_plus(secret), secret):
                message = message.replace(spelling, "***")
        return message

    def _require_sound(self) -> None:
        try:
            parts = urlsplit(self.text)
            hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
            sound = all(h.hostname and h.port != 0 for h in hosts) and "@" not in "".join(parts[2:])
            sound |= not parts.netloc and self.scheme not in _NEED_A_HOST
        except ValueError:  # The error may have a piece of the password.
            sound = False
        if not sound:
            raise InvalidArgumentError(
                f"the storage's URL must be {self.scheme}://[user:password@]host[:port], with "
                "any of / ? # @ in a password percent-encoded"
            )


def _user(rest: str) -> str:
    """The user and password with which the rest of a URL starts, with their `@`."""
    return "".join(re.split("[/?#]", rest)[0].rpartition("@")[:2])


def _entry_point(scheme: str) -> EntryPoint:
    if scheme in _OURS:
        return EntryPoint(scheme, f"hiradix._storage.stores.{_OURS[scheme]}", _GROUP)
    others = entry_points(group=_GROUP)
    if scheme in others.names:
        return others[scheme]
    known = ", ".join(f"{name}://" for name in (*_OURS, *sorted(others.names)) if name)
    raise InvalidArgumentError(
        f"{scheme}:// is no store of hiradix: give a folder's path, or a URL that starts "
        f"with {known}"
    )
