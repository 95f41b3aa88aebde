"""A folder that several machines mount, as a store. It has no ledger and takes no locks.

An object is written under a random name with the same tags, and then renamed. So a reader finds it
whole or not at all, and what a killed writer leaves is listed and deleted like any other object.
"""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from hiradix._base.errors import StorageError
from hiradix._base.plans.objects import TAG_DIGITS
from hiradix._storage.store import Bytes, Filled, StoreSettings, Unusable
from hiradix._storage.stores.by_tenant import ByTenant, key_of
from hiradix._storage.stores.private_folder import make_private

T = TypeVar("T")

_GONE = errno.ENOENT, errno.ESTALE  # NFS says the second if another machine has deleted the file.
_FULL = errno.ENOSPC, errno.EDQUOT


class SharedFolder(ByTenant):
    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings, renew_after=60)
        url = urlsplit(settings.url)
        if url.netloc or url.query or url.fragment or not url.path or "%00" in url.path:
            raise Unusable(
                "its URL must be shared:///absolute/path, with any of ? # % percent-encoded"
            )
        # The user's folder may have other files, and be open to others.
        self._root = Path(unquote(url.path, errors="surrogateescape"), "hiradix")
        try:
            self._require_private()
        except OSError as error:
            if error.errno not in _FULL:
                raise Unusable(str(error)) from error

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        try:
            self._require_private()
            size, least = sum(item[2] for item in objects), self.settings.min_free
            if least and shutil.disk_usage(self._root).free - size < least:
                return False
            self._threads.map(self._write, objects)
        except OSError as error:
            if error.errno not in _FULL:
                raise
            return False
        return True

    def _times(self, names: Sequence[str]) -> list[float | None]:
        return self._each(os.path.getmtime, names)

    def _renew(self, names: Sequence[str]) -> None:
        self._each(os.utime, names)

    def _read(
        self, names: Sequence[str], buffers: Sequence[Bytes]
    ) -> list[tuple[int, float] | None]:
        def read(index: int) -> tuple[int, float]:
            with self._path(names[index]).open("rb") as file:
                return file.readinto(buffers[index].data), os.fstat(file.fileno()).st_mtime

        self._require_private()
        return self._threads.map(partial(_unless_gone, read), range(len(names)))

    def _delete(self, names: Sequence[str]) -> None:
        def unlink(path: Path) -> OSError | None:
            try:
                _unless_gone(os.unlink, path)
            except OSError as error:  # The others still go.
                return error
            return None

        errors = [*filter(None, self._each(unlink, names))]
        for folder in {self._path(name).parent for name in names}:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()
                folder.parent.rmdir()
        if errors:
            raise StorageError(f"{len(errors)} of {len(names)} objects remain: {errors[0]}")

    def _list(self, salt: str | None, adapter: str | None) -> Iterator[tuple[str, int, float]]:
        self._require_private()
        for tenant in _folders(self._root, salt):
            for folder in _folders(tenant, adapter):
                for entry in _entries(folder):
                    if found := _unless_gone(entry.stat):
                        key = f"{tenant.name}/{folder.name}/{entry.name}"
                        yield key, found.st_size, found.st_mtime

    def _each(self, function: Callable[[Path], T], names: Sequence[str]) -> list[T | None]:
        if names:
            self._require_private()
        return self._threads.map(partial(_unless_gone, function), [*map(self._path, names)])

    def _path(self, name: str) -> Path:
        return self._root / key_of(name)

    def _require_private(self) -> None:
        """Once the folder has been deleted, anybody may have made one of its name. So each call
        checks it, and makes it again."""
        found = _unless_gone(os.lstat, self._root)
        if not found or (found.st_uid, found.st_mode) != (os.geteuid(), stat.S_IFDIR | 0o700):
            make_private(self._root)

    def _write(self, item: Filled) -> None:
        (name, buffer, size), now = item, time.time()
        path = self._path(name)
        unfinished = path.with_name(secrets.token_hex(32 - TAG_DIGITS) + name[-2 * TAG_DIGITS :])
        try:
            # NFS sends the bytes as the file is closed, and may report a full disk only then.
            with open(unfinished, "xb", opener=_create) as file:
                file.write(buffer[:size].data)
            os.rename(unfinished, path)
            self._note(name, now)
        except OSError as error:
            _unless_gone(os.unlink, unfinished)
            if error.errno not in _GONE:  # What a deletion has taken meanwhile stays deleted.
                raise


def _create(path: str, flags: int) -> int:
    """Open a new file, and make its two folders if they are missing. The deletion of another
    adapter may remove the tenant's folder in between, as it is still empty."""
    for _ in range(3):
        with suppress(FileNotFoundError):
            return os.open(path, flags, 0o600)
        for folder in Path(path).parents[1::-1]:
            with suppress(FileExistsError, FileNotFoundError):
                folder.mkdir(0o700)
    return os.open(path, flags, 0o600)


def _unless_gone(function: Callable[..., T], *arguments: object) -> T | None:
    try:
        return function(*arguments)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return None


def _folders(parent: Path, tag: str | None) -> Iterator[Path]:
    names = [tag] if tag else (entry.name for entry in _entries(parent) if entry.is_dir())
    return (parent / name for name in names if len(name) == TAG_DIGITS)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Unlike `glob` and `walk`, this raises where it cannot look, so no deletion skips a folder."""
    try:
        with os.scandir(folder) as entries:
            yield from entries
    except OSError as error:
        if error.errno not in _GONE:
            raise
