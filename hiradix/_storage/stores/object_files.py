"""The files of a folder's objects. They are the truth, and the ledger only follows them."""

from __future__ import annotations

import errno
import fcntl
import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hiradix._base.plans.copies import round_up
from hiradix._storage.store import BLOCK, NAME
from hiradix._storage.stores.private_folder import make_private

PART = ".part"
BATCH = 200
"""Long jobs take so many objects at a time, which bounds their memory and their hold on a lock."""
# Without this room, not even an eviction could be recorded in the ledger.
_SPARE_BYTES, _SPARE_INODES = 1 << 20, 8


class Entry(NamedTuple):
    """An object as the budget counts it: in whole blocks, and with its last use in nanoseconds."""

    name: str
    bytes: int
    used: int


class Disk(NamedTuple):
    free: int
    lacks_bytes: int
    """How far it is short of the room that the ledger needs. It is negative if there is more."""
    lacks_inodes: int

    @property
    def fault(self) -> str | None:
        if self.lacks_inodes > 0:
            return "its disk has no inodes left"
        return "its disk is full" if self.lacks_bytes > 0 else None


class ObjectFiles:
    def __init__(self, root: Path) -> None:
        self.root, self.path, self.lock = root, f"{root}/objects/", f"{root}/lock"
        self.direct = 0
        """O_DIRECT if the disk has it, so that objects do not flood the page cache."""
        self._checked: tuple[int, int] | None = None

    def follow(self) -> bool:
        """Make and check the folder unless it is still the same, as anybody may have made one in
        the place of a deleted one. Returns False if the disk has no room for it."""
        with suppress(FileNotFoundError):
            if self._identity() == self._checked:
                return True
        with unless_full():
            make_private(self.root)
            make_private(Path(self.path))
            with unless_full():
                self.direct, self._checked = self._direct_flag(), self._identity()
            return True
        return False

    def disk(self) -> Disk:
        found = os.statvfs(next(p for p in (self.root, *self.root.parents) if p.exists()))
        free = found.f_bavail * found.f_frsize
        # A file system that has no limit of inodes reports none at all.
        inodes = _SPARE_INODES - found.f_favail if found.f_files else 0
        return Disk(free, _SPARE_BYTES - free, inodes)

    def batches(self, ending: str = "") -> Iterator[list[str]]:
        """The names with this ending that have a file, be it an unfinished one."""
        wanted = re.compile(fnmatch.translate("*" + ending))
        with os.scandir(self.path) as files:
            names = (
                name
                for file in files
                if wanted.match(name := file.name.removesuffix(PART)) and NAME.fullmatch(name)
                if name == file.name or not os.access(self.path + name, os.F_OK)
            )
            while batch := list(islice(names, BATCH)):
                yield batch

    def stat(self, name: str) -> os.stat_result | None:
        for suffix in ("", PART, ""):  # A rename can come between the first two.
            with suppress(FileNotFoundError):
                return os.stat(self.path + name + suffix)
        return None

    def entries(self, names: list[str]) -> list[Entry]:
        """Those of the objects that have a file, with its time as their last use."""
        return [
            Entry(name, round_up(found.st_size or 1, BLOCK), found.st_mtime_ns)
            for name in names
            if (found := self.stat(name))
        ]

    def sample(self, size: int) -> list[Entry]:
        """Enough objects that their oldest, with so many bytes, are among the old ones of all."""
        sample: list[Entry] = []
        for names in self.batches():
            sample += (entries := self.entries(names))
            if (size := size - sum(entry.bytes for entry in entries) // 4) <= 0:
                break
        return sorted(sample, key=lambda entry: entry.used)

    def unlink(self, name: str) -> None:
        for suffix in (PART, ""):  # In this order, or a rename could slip between the two.
            with suppress(FileNotFoundError):
                os.unlink(self.path + name + suffix)

    def _identity(self) -> tuple[int, int]:
        found = os.stat(self.path)
        return found.st_ino, found.st_uid

    def _direct_flag(self) -> int:
        try:
            os.close(os.open(self.lock, os.O_CREAT | os.O_RDWR | os.O_DIRECT, 0o600))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return 0
        return os.O_DIRECT


@contextmanager
def unless_full() -> Iterator[None]:
    """Skip the rest of the block if the disk, or the user's quota, has no room for it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


@contextmanager
def flocked(path: str | Path, flags: int = 0, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    lock = os.open(path, os.O_RDONLY | flags, 0o600)
    try:
        fcntl.flock(lock, mode)
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # A child that was forked meanwhile has it open too.
        os.close(lock)
