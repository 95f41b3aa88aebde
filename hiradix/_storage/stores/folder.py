"""A folder as a store: a file for each object, and a ledger of their sizes and order of use.

An object is written to its `.part` file, under a lock, and then renamed. Its row in the ledger
comes before its first byte and goes after its file, so no kill leaves bytes outside the budget.
Nothing is synced, as the checksum shows what a power cut has torn.
"""

from __future__ import annotations

import errno
import fcntl
import fnmatch
import json
import os
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hiradix._base.errors import StorageError
from hiradix._base.plans.copies import round_up
from hiradix._storage.store import BLOCK, Bytes, Filled, Store, StoredObject, StoreSettings
from hiradix._storage.stores.private_folder import make_private

_VERSION = 1
_FILE = re.compile(r"([0-9a-f]{64})(\.part)?")
_LEDGER_ROOM = 1 << 20  # On a disk that is quite full, not even an eviction could be recorded.
# Only so many threads read at once, and the others check and copy meanwhile. If all moved in step,
# the disk would be idle between their reads.
_READS = 4
_SCHEMA = (
    "CREATE TABLE objects (name TEXT PRIMARY KEY, bytes INTEGER, used INTEGER) WITHOUT ROWID",
    "CREATE INDEX by_use ON objects (used)",
    "CREATE TABLE totals (budget INTEGER, bytes INTEGER)",
    "CREATE TRIGGER charge AFTER INSERT ON objects"
    " BEGIN UPDATE totals SET bytes = bytes + new.bytes; END",
    "CREATE TRIGGER refund AFTER DELETE ON objects"
    " BEGIN UPDATE totals SET bytes = bytes - old.bytes; END",
    f"PRAGMA user_version = {_VERSION}",
)


class Folder(Store):
    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings)
        path, size, min_free = settings.url, settings.size, settings.min_free
        # The user's folder may have other files, and be open to others.
        self._root = Path(path).expanduser().absolute() / "hiradix"
        self._objects, self._min_free = f"{self._root}/objects/", min_free + _LEDGER_ROOM
        self._lock, self._ledger_path = f"{self._root}/lock", f"{self._root}/ledger.sqlite"
        self._size, self._reading = size, threading.Semaphore(_READS)
        try:
            self._start()
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"the folder cannot be used: {error}") from error

    def exists(self, names: Sequence[str]) -> list[bool]:
        # One row for all names, as each further call would wait for the GIL again.
        query = "SELECT group_concat(name) FROM json_each(?) CROSS JOIN objects ON name = value"
        (found,) = self._ledger().execute(query, (json.dumps(names),)).fetchone()
        known = set((found or "").split(","))
        return [name in known and os.access(self._objects + name, os.F_OK) for name in names]

    def touch(self, names: Sequence[str]) -> list[bool]:
        self._follow()
        found = self.exists(names)
        present = [name for name, there in zip(names, found, strict=True) if there]
        if present:
            with self._transaction() as ledger:
                update = "UPDATE objects SET used = ? + key FROM json_each(?) WHERE name = value"
                ledger.execute(update, (time.time_ns(), json.dumps(present)))
        return found

    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        self._follow()  # Once the folder has been deleted, anybody may have made one of its name.
        return list(map(self._read, names, buffers))

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        self._follow()
        return all(self._write(*item, chain) for item in objects)

    def delete(self, names: Sequence[str]) -> None:
        errors = []
        with self._transaction() as ledger:
            for name in names:
                try:
                    self._remove(ledger, name)
                except OSError as error:  # The others still go, and the ledger must say so.
                    errors.append(error)
        if errors:
            raise StorageError(f"{len(errors)} of {len(names)} objects remain: {errors[0]}")

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        query = "SELECT name, bytes, used / 1e9 FROM objects WHERE name GLOB ?"
        return map(StoredObject._make, self._ledger().execute(query, ("*" + ending,)).fetchall())

    def clear(self, ending: str = "") -> None:
        self._follow()
        # A file without a row is no hit now, but the next start would give it one.
        names = _rows(self._ledger()) | self._files().keys()
        self.delete(fnmatch.filter(names, "*" + ending))

    def problems(self) -> list[str]:
        budget, used = self._ledger().execute("SELECT * FROM totals").fetchone()
        if budget - used <= shutil.disk_usage(self._root).free:
            return []
        return ["its size is more than its disk has free, so it will fill the disk: lower it"]

    def _start(self) -> None:
        make_private(self._root)
        make_private(Path(self._objects))
        self._direct = self._direct_flag()
        with self._locked():
            try:
                self._start_ledger()
            except sqlite3.OperationalError:
                raise
            # A power cut has damaged the ledger, which can be rebuilt from the files.
            except sqlite3.DatabaseError:
                for path in self._root.glob("ledger.sqlite*"):
                    path.unlink()
                self._start_ledger()

    def _follow(self) -> None:
        """Start anew if the folder has been deleted, or another process has replaced the ledger."""
        with suppress(FileNotFoundError):
            if os.stat(self._ledger_path).st_ino == self._inode and os.path.isdir(self._objects):
                return
        self._start()

    def _files(self) -> dict[str, os.DirEntry[str]]:
        """The file of each object, by the object's name. Unfinished files count too."""
        with os.scandir(self._objects) as entries:
            return {m[1]: entry for entry in entries if (m := _FILE.fullmatch(entry.name))}

    def _direct_flag(self) -> int:
        """Return O_DIRECT if the disk has it, so that objects do not flood the page cache."""
        try:
            os.close(os.open(self._lock, os.O_CREAT | os.O_RDWR | os.O_DIRECT, 0o600))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return 0
        return os.O_DIRECT

    def _ledger(self) -> sqlite3.Connection:
        if getattr(self._thread, "inode", None) != self._inode:
            self._thread.ledger = sqlite3.connect(self._ledger_path, 60, 0, None)
            self._thread.inode = self._inode
            self._thread.ledger.execute("PRAGMA synchronous = OFF")
            # Checkpoint often, so that the write-ahead log fits in _LEDGER_ROOM.
            self._thread.ledger.execute("PRAGMA wal_autocheckpoint = 100")
        ledger: sqlite3.Connection = self._thread.ledger
        return ledger

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the writers' lock. At SQLite's own lock they would sleep and try again."""
        lock = os.open(self._lock, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A child that was forked meanwhile has it open too.
            os.close(lock)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._locked(), self._ledger() as ledger:
            ledger.execute("BEGIN IMMEDIATE")
            yield ledger

    def _start_ledger(self) -> None:
        Path(self._ledger_path).touch(0o600)
        self._inode = os.stat(self._ledger_path).st_ino
        with self._ledger() as ledger:
            ledger.execute("PRAGMA journal_mode = WAL")
            ledger.execute("BEGIN IMMEDIATE")
            self._start_tables(ledger)
            self._reconcile(ledger)
            self._make_room(ledger, 0, ())

    def _start_tables(self, ledger: sqlite3.Connection) -> None:
        (version,) = ledger.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise StorageError(
                f"the ledger in {str(self._root)!r} has the version {version}, and this hiradix "
                f"knows {_VERSION}: upgrade it, or give it another folder"
            )
        if not version:
            for statement in _SCHEMA:
                ledger.execute(statement)
            half = shutil.disk_usage(self._root).free // 2
            ledger.execute("INSERT INTO totals VALUES (?, 0)", (half,))
        if self._size is not None:
            ledger.execute("UPDATE totals SET budget = ?", (min(self._size, (1 << 63) - 1),))

    def _reconcile(self, ledger: sqlite3.Connection) -> None:
        """Make the ledger agree with the files, which a power cut or a deletion can undo."""
        rows, files = _rows(ledger), self._files()
        ledger.executemany("DELETE FROM objects WHERE name = ?", zip(rows - files.keys()))
        for name in files.keys() - rows:
            with suppress(FileNotFoundError):
                size = round_up(files[name].stat().st_size, BLOCK)
                ledger.execute("INSERT INTO objects VALUES (?, ?, 0)", (name, size))

    def _make_room(self, ledger: sqlite3.Connection, size: int, chain: Collection[str]) -> bool:
        budget, used = ledger.execute("SELECT * FROM totals").fetchone()
        short = max(
            used + size - budget, size + self._min_free - shutil.disk_usage(self._root).free
        )
        if short > used:
            return False
        while short > 0:
            oldest = "SELECT name, bytes FROM objects ORDER BY used LIMIT 1"
            name, freed = ledger.execute(oldest).fetchone()
            if name in chain:
                return False
            self._remove(ledger, name)
            short -= freed
        return True

    def _remove(self, ledger: sqlite3.Connection, name: str) -> None:
        for suffix in (".part", ""):  # In this order, or a rename could slip between the two.
            with suppress(FileNotFoundError):
                os.unlink(self._objects + name + suffix)
        ledger.execute("DELETE FROM objects WHERE name = ?", (name,))

    def _read(self, name: str, buffer: Bytes) -> int | None:
        try:
            file = os.open(self._objects + name, os.O_RDONLY | self._direct)
        except FileNotFoundError:
            return None
        try:
            with self._reading:
                return os.readv(file, [buffer.data])
        finally:
            os.close(file)

    def _write(self, name: str, buffer: Bytes, size: int, chain: Collection[str]) -> bool:
        path, blocks = self._objects + name, round_up(size, BLOCK)
        part = os.open(path + ".part", os.O_CREAT | os.O_WRONLY | self._direct, 0o600)
        try:
            fcntl.flock(part, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(part), os.stat(path + ".part")):
                return True
            with self._transaction() as ledger:
                if ledger.execute("DELETE FROM objects WHERE name = ?", (name,)).rowcount:
                    Path(path).unlink(missing_ok=True)
                if not self._make_room(ledger, blocks, chain):
                    self._remove(ledger, name)
                    return False
                ledger.execute(
                    "INSERT INTO objects VALUES (?, ?, ?)", (name, blocks, time.time_ns())
                )
            buffer[size:blocks] = 0
            if os.write(part, buffer[:blocks].data) < blocks:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.ftruncate(part, size)
            os.rename(path + ".part", path)
        except (BlockingIOError, FileNotFoundError):
            pass  # Another writer has this object, or has evicted it.
        except (OSError, sqlite3.Error):
            Path(path + ".part").unlink(missing_ok=True)
            raise
        finally:
            os.close(part)
        return True


def _rows(ledger: sqlite3.Connection) -> set[str]:
    return {name for (name,) in ledger.execute("SELECT name FROM objects")}
