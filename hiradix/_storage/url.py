"""Reads the address of a store, and keeps its password out of messages."""

from __future__ import annotations

import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from hiradix._base.errors import InvalidArgumentError

_SCHEMES = ("valkey", "valkeys", "mooncake")
# Taken for a folder's path, a mistyped URL would show its password in logs.
_MISTYPED = re.compile(rf"\s*({'|'.join(_SCHEMES)})(:|//)|[^/]*:.*@", re.I)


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
