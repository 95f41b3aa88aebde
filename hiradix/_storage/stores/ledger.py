"""A folder's ledger: an SQLite database of its objects' sizes and order of use.

Whoever finds it damaged deletes it and starts an empty one, which `Upkeep` fills from the files.
The other processes notice that the file has changed, and follow.
"""

from __future__ import annotations

import errno
import logging
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from hiradix._base.errors import StorageError
from hiradix._storage.stores.budget import Budget
from hiradix._storage.stores.ledger_tables import VERSION, Tables, require_sound
from hiradix._storage.stores.object_files import ObjectFiles, flocked

logger = logging.getLogger("hiradix")

T = TypeVar("T")

_FILES = _MAIN, _LOG, _INDEX = "", "-wal", "-shm"
# Garbage can also show as text that is no UTF-8, which is a `ValueError`.
_ERRORS = (sqlite3.DatabaseError, ValueError)
_DAMAGE = (
    "SQLITE_CORRUPT",
    "SQLITE_NOTADB",
    "SQLITE_ERROR",
    "SQLITE_CONSTRAINT",
    "SQLITE_PROTOCOL",
    "SQLITE_IOERR_READ",
    "SQLITE_IOERR_SHORT_READ",
)


class _Connections:
    """The connections to one file. They close when the last thread has let go of them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.reader, self.writer = _connect(path), _connect(path)
        for connection in (self.reader, self.writer):
            weakref.finalize(self, connection.close).atexit = False
        self.reading = threading.Lock()
        self._seen = {_MAIN: path.stat()}

    def has(self, suffix: str) -> bool:
        """Whether one of the ledger's files is still the one that was seen first.

        SQLite notices no such change. With a new log, two processes would write different ones.
        It maps the log's index into memory, so one that was cut short would end the process.
        """
        before = self._seen.get(suffix)
        with suppress(FileNotFoundError):
            now = os.stat(f"{self._path}{suffix}")
            shorter = before and suffix == _INDEX and now.st_size < before.st_size
            if not before or (now.st_ino == before.st_ino and not shorter):
                self._seen[suffix] = now
                return True
        return False

    def has_its_log(self) -> bool:
        return self.has(_LOG) and self.has(_INDEX)


class Ledger:
    """Runs functions on the tables, from any thread. It may run one again, on a new ledger.

    A lack of room raises `OSError` with ENOSPC.
    """

    def __init__(self, files: ObjectFiles, budget: Budget) -> None:
        self._files, self._budget, self._path = files, budget, files.root / "ledger.sqlite"
        self._open: _Connections | None = None
        self._writing = threading.Lock()
        self.openings = 0
        """A change of this count means that the tables may be other ones."""

    def is_current(self) -> bool:
        return bool((ours := self._open) and ours.has(_MAIN) and ours.has_its_log())

    def read(self, query: Callable[[Tables], T]) -> T:
        """Waits for no writer, unless the ledger must be opened."""
        if (ours := self._open) and ours.has(_INDEX):  # A new ledger has a new index.
            try:
                with ours.reading:
                    return query(Tables(ours.reader))
            except _ERRORS as error:
                with self._locked():
                    self._give_up(ours, error)
        return self.write(query)

    def write(self, change: Callable[[Tables], T]) -> T:
        """Run one transaction, under the writers' lock."""
        with self._locked():
            for _ in range(2):
                ours = None
                try:
                    ours = self._current()
                    with ours.writer:
                        ours.writer.execute("BEGIN IMMEDIATE")
                        return change(Tables(ours.writer))
                except _ERRORS as error:
                    self._give_up(ours or self._open, error)
        raise StorageError("even a new ledger is damaged")

    def check(self, stop: threading.Event) -> None:
        """Read the whole ledger, beside all other calls, and give it up if it is damaged."""
        with self._locked():
            if not self.is_current():
                return
            ours, connection = self._open, _connect(self._path)
        try:
            with closing(connection):
                connection.set_progress_handler(stop.is_set, 1_000_000)
                Tables(connection).check()
        except _ERRORS as error:
            with self._locked():
                self._give_up(ours, error)

    def close(self) -> None:
        if (ours := self._open) and ours.has(_MAIN) and not ours.has_its_log():
            with self._locked():  # Closing would read the index.
                self._give_up(ours, sqlite3.DatabaseError("its -wal or -shm file has changed"))
        self._open = None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the writers' lock. At SQLite's own lock they would sleep and try again."""
        with self._writing, flocked(self._files.lock, os.O_CREAT):
            yield

    def _current(self) -> _Connections:
        if (ours := self._open) and ours.has(_MAIN):
            if not ours.has_its_log():
                raise sqlite3.DatabaseError("its -wal or -shm file has changed")
            return ours
        self._open, self.openings = None, self.openings + 1
        if not (old := self._path.exists() and self._path.stat().st_size > 0):
            self._unlink()
            self._path.touch(0o600)
        ours = _Connections(self._path)
        tables = Tables(ours.writer)
        if (version := tables.version()) > VERSION:
            raise StorageError(
                f"the ledger in {str(self._files.root)!r} has the version {version}, and this "
                f"hiradix knows {VERSION}: upgrade it, or give it another folder"
            )
        require_sound(version == VERSION or not old)
        size = self._budget.save(tables.totals().budget if old else None)
        ours.writer.execute("PRAGMA journal_mode = WAL")
        with ours.writer:
            ours.writer.execute("BEGIN IMMEDIATE")
            tables.start(size, self._files.disk().free)
        # The reader opens the log now, while no other ledger's can have taken its place.
        require_sound(Tables(ours.reader).version() and ours.has_its_log())
        self._open = ours
        return ours

    def _give_up(self, ours: _Connections | None, error: Exception) -> None:
        """Delete the ledger if the error shows damage, and otherwise raise. It needs the lock."""
        code = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
        # SQLite will not write to a file whose header names an unknown format.
        if not code.startswith(_DAMAGE) and code != "SQLITE_READONLY":
            if (fault := self._files.disk().fault) or code == "SQLITE_FULL":
                raise OSError(errno.ENOSPC, fault or "its disk is full") from error
            raise StorageError(f"the ledger cannot be used: {error}") from error
        if not ours or ours.has(_MAIN):
            self._unlink()
            place = str(self._files.root)
            logger.warning("hiradix: the ledger in %r is damaged, and is rebuilt: %r", place, error)

    def _unlink(self) -> None:
        """Other processes keep the old files open until they follow, so none is ever reused."""
        for suffix in _FILES:
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)


def _connect(path: Path) -> sqlite3.Connection:
    # With mode=rw, SQLite makes no file in the place of one that has just been deleted.
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=rw", 60, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        connection.execute("PRAGMA synchronous = OFF")
        # The log stays small, so that it has room on a disk that is nearly full.
        connection.execute("PRAGMA wal_autocheckpoint = 100")
        connection.execute("PRAGMA journal_size_limit = 4194304")
    except _ERRORS:
        connection.close()
        raise
    return connection
