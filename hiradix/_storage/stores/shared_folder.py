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
            raise Unusable(str(error)) from error

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        if not self._require_private():
            return False
        least = self.settings.min_free
        if least and shutil.disk_usage(self._root).free - sum(o[2] for o in objects) < least:
            return False
        try:
            for name, buffer, size in objects:
                # A deletion may remove the tenant's folders in between, if they are empty.
                if not any(_unless_gone(self._write, name, buffer[:size]) for _ in range(3)):
                    raise StorageError("the tenant's folder is being deleted")
        except OSError as error:
            if error.errno not in _FULL:
                raise
            return False
        return True

    def _times(self, names: Sequence[str]) -> list[float | None]:
        return [_unless_gone(os.path.getmtime, path) for path in self._paths(names)]

    def _renew(self, names: Sequence[str]) -> None:
        for path in self._paths(names):
            _unless_gone(os.utime, path)

    def _read(
        self, names: Sequence[str], buffers: Sequence[Bytes]
    ) -> list[tuple[int, float] | None]:
        return [_unless_gone(_read_file, *x) for x in zip(self._paths(names), buffers, strict=True)]

    def _delete(self, names: Sequence[str]) -> None:
        paths, errors = self._paths(names), []
        for path in paths:
            try:
                _unless_gone(os.unlink, path)
            except OSError as error:  # The others still go.
                errors.append(error)
        for folder in {path.parent for path in paths}:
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

    def _paths(self, names: Sequence[str]) -> list[Path]:
        if names:
            self._require_private()
        return [self._root / key_of(name) for name in names]

    def _require_private(self) -> bool:
        """Once the folder has been deleted, anybody may have made one of its name. So each call
        checks it, and makes it again. Returns False if the disk has no room for that."""
        found = _unless_gone(os.lstat, self._root)
        if found and (found.st_uid, found.st_mode) == (os.geteuid(), stat.S_IFDIR | 0o700):
            return True
        try:
            make_private(self._root)
        except OSError as error:
            if error.errno not in _FULL:
                raise
            return False
        return True

    def _write(self, name: str, data: Bytes) -> bool:
        path, now = self._root / key_of(name), time.time()
        if not path.parent.exists():
            for folder in (path.parent.parent, path.parent):
                with suppress(FileExistsError):
                    folder.mkdir(0o700)
        unfinished = path.with_name(secrets.token_hex(32 - TAG_DIGITS) + name[-2 * TAG_DIGITS :])
        try:
            # NFS sends the bytes as the file is closed, and may report a full disk only then.
            with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(data.data)
            _unless_gone(os.rename, unfinished, path)  # What a deletion has taken stays deleted.
        except OSError:
            _unless_gone(os.unlink, unfinished)
            raise
        self._note(name, now)
        return True


def _unless_gone(function: Callable[..., T], *arguments: object) -> T | None:
    try:
        return function(*arguments)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return None


def _read_file(path: Path, buffer: Bytes) -> tuple[int, float]:
    with path.open("rb") as file:
        return file.readinto(buffer.data), os.fstat(file.fileno()).st_mtime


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
