"""What S3 and a shared folder have in common: no index, and one time for each object.

An object lies at `SALT/ADAPTER/NAME`, by the tags that end its name, so that a tenant's objects can
be listed alone. Its time is that of its write, and `touch` renews it once it has grown old.
"""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from hiradix._base.plans.objects import TAG_DIGITS
from hiradix._storage.store import NAME, Bytes, Store, StoredObject, StoreSettings
from hiradix._storage.stores.side_by_side import SideBySide

_MOST_REMEMBERED = 1 << 16
_ALWAYS_ASKED = 4
_MOST_RENEWED = 256  # In one call, which must end within the timeout.


def key_of(name: str) -> str:
    return "/".join((*_tags(name), name))


def _tags(name: str) -> tuple[str, str]:
    return name[-2 * TAG_DIGITS : -TAG_DIGITS], name[-TAG_DIGITS:]


class ByTenant(Store):
    """A store in which each question about an object is a round trip. An object in use is renewed
    every `renew_after` seconds, or four times in a `ttl` if that is more often."""

    slow_to_ask = True

    def __init__(self, settings: StoreSettings, renew_after: float) -> None:
        super().__init__(settings)
        self._ttl = math.inf if settings.ttl is None else settings.ttl
        self._renew_after = min(renew_after, self._ttl / 4)
        self._threads = SideBySide()
        self._seen: dict[str, float] = {}
        """The time of each object that was there when this store last dealt with it."""

    def exists(self, names: Sequence[str]) -> list[bool]:
        return list(map(self._note, names, self._times(names)))

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Every request touches its whole chain, so young objects that were seen are taken to be
        there. The chain's head, which comes last, shows whether it has been deleted since."""
        head = names[-_ALWAYS_ASKED:]
        found = dict(zip(head, self.exists(head), strict=True))
        rest = [name for name in names[:-_ALWAYS_ASKED] if not self._is_young(name)]
        found = dict(zip(rest, self.exists(rest), strict=True)) | found
        old = [name for name, there in found.items() if there and not self._is_young(name)]
        old, now = old[-_MOST_RENEWED:], time.time()
        self._renew(old)
        for name in old:
            self._note(name, now)
        return [found.get(name, True) for name in names]

    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        found = (item or (None, None) for item in self._read(names, buffers))
        return [
            size if self._note(name, used) else None
            for name, (size, used) in zip(names, found, strict=True)
        ]

    def delete(self, names: Sequence[str]) -> None:
        self._seen.clear()
        self._delete(names)

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        salt, adapter = (None if "?" in tag else tag for tag in _tags(ending.rjust(64, "?")))
        for key, size, used in self._list(salt, adapter):
            name = key.rpartition("/")[2]
            if NAME.fullmatch(name) and key == key_of(name) and fnmatchcase(name, "*" + ending):
                yield StoredObject(name, size, used)

    def close(self) -> None:
        self._threads.close()

    def _note(self, name: str, used: float | None) -> bool:
        """Remember an object's time, or that it is missing. Returns whether it may be served."""
        if used is None or time.time() - used > self._ttl:
            if self._is_young(name):  # A trim or a deletion has run, and may have taken others.
                self._seen.clear()
            return False
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen[name] = used
        return True

    def _is_young(self, name: str) -> bool:
        return time.time() - self._seen.get(name, -math.inf) < self._renew_after

    @abstractmethod
    def _times(self, names: Sequence[str]) -> Sequence[float | None]:
        """Return each object's Unix time, or None if it is missing."""

    @abstractmethod
    def _renew(self, names: Sequence[str]) -> None:
        """Set the time of each object that exists to now."""

    @abstractmethod
    def _read(
        self, names: Sequence[str], buffers: Sequence[Bytes]
    ) -> Sequence[tuple[int, float] | None]:
        """Fill the buffers, and return each object's bytes and time, or None if it is missing."""

    @abstractmethod
    def _delete(self, names: Sequence[str]) -> None:
        """Delete the objects that exist, or raise."""

    @abstractmethod
    def _list(self, salt: str | None, adapter: str | None) -> Iterator[tuple[str, int, float]]:
        """Yield the key, size and time of all that lies under these tags. None is any tag."""
