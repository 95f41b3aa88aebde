"""The tables of a folder's ledger, and every query on them.

A query returns all its rows as one JSON value, as each further row would wait for the GIL again.
"""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from hiradix._storage.store import NAME
from hiradix._storage.stores.object_files import BATCH, Entry

VERSION = 1
_SCHEMA = (
    "CREATE TABLE objects (name TEXT PRIMARY KEY, bytes INTEGER, used INTEGER) WITHOUT ROWID",
    "CREATE INDEX by_use ON objects (used)",
    "CREATE TABLE totals (budget INTEGER, bytes INTEGER)",
    "CREATE TRIGGER charge AFTER INSERT ON objects"
    " BEGIN UPDATE totals SET bytes = bytes + new.bytes; END",
    "CREATE TRIGGER refund AFTER DELETE ON objects"
    " BEGIN UPDATE totals SET bytes = bytes - old.bytes; END",
    f"PRAGMA user_version = {VERSION}",
)


class Doubt(IntEnum):
    """Why the ledger must be compared with the files."""

    NONE = 0
    UNCHECKED = 1
    """A process has opened it, perhaps after a power cut, or a day has passed."""
    LACKS_ROWS = 2
    """Some files may have no row, so a lookup must also look for the file of a name without one."""


class Totals(NamedTuple):
    budget: int
    bytes: int


class Tables:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def version(self) -> int:
        return int(self._execute("PRAGMA user_version").fetchone()[0])

    def start(self, size: int | None, free: int) -> None:
        """Add the tables that are missing, and ask for a comparison."""
        if new := not self.version():
            for statement in _SCHEMA:
                self._execute(statement)
            self._execute("INSERT INTO totals VALUES (?, 0)", (free // 2,))
        self._execute("UPDATE totals SET budget = ifnull(?, budget)", (size,))
        self._execute(
            "CREATE TABLE IF NOT EXISTS doubts (doubt INTEGER PRIMARY KEY, bytes INTEGER)"
        )
        self.add_doubt(Doubt.LACKS_ROWS if new else Doubt.UNCHECKED)

    def totals(self) -> Totals:
        rows = self._execute("SELECT budget, bytes FROM totals").fetchall()
        require_sound(len(rows) == 1 and all(type(n) is int and n >= 0 for n in rows[0]))
        return Totals(*rows[0])

    def doubt(self) -> int:
        return int(self._execute("SELECT ifnull(max(doubt), 0) FROM doubts").fetchone()[0])

    def add_doubt(self, doubt: Doubt) -> None:
        self._execute("INSERT OR IGNORE INTO doubts VALUES (?, 0)", (doubt,))

    def count_written(self, size: int) -> float:
        """Count a write, and return the bytes of all since the ledger began to lack rows."""
        self._execute("UPDATE doubts SET bytes = bytes + ?", (size,))
        query = "SELECT total(bytes) FROM doubts WHERE doubt = ?"
        return float(self._execute(query, (Doubt.LACKS_ROWS,)).fetchone()[0])

    def end_doubts(self) -> None:
        self._execute("DELETE FROM doubts")

    def uses(self, names: Sequence[str]) -> tuple[dict[str, int], bool]:
        """The last use of each name that has a row, and whether other names may have a file."""
        query = (
            "SELECT json_group_object(name, ifnull(CAST(used AS INTEGER), 0)),"
            " ? IN (SELECT doubt FROM doubts) FROM json_each(?) CROSS JOIN objects ON name = value"
        )
        uses, lacks_rows = self._execute(query, (Doubt.LACKS_ROWS, json.dumps(names))).fetchone()
        return json.loads(uses), bool(lacks_rows)

    def oldest(self, count: int) -> list[Entry]:
        return sorted(self._entries("ORDER BY used LIMIT ?", count), key=lambda entry: entry.used)

    def after(self, name: str) -> list[Entry]:
        return sorted(self._entries("WHERE name > ? ORDER BY name LIMIT ?", name, BATCH))

    def add(self, entries: Sequence[Entry]) -> int:
        """Add those that have no row, and return their number."""
        insert = (
            "INSERT OR IGNORE INTO objects SELECT json_extract(value, '$[0]'),"
            " json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(?)"
        )
        return self._execute(insert, (json.dumps(entries),)).rowcount

    def touch(self, names: Sequence[str], now: int) -> None:
        update = "UPDATE objects SET used = ? + key FROM json_each(?) WHERE name = value"
        self._execute(update, (now, json.dumps(names)))

    def remove(self, name: str) -> bool:
        return bool(self._execute("DELETE FROM objects WHERE name = ?", (name,)).rowcount)

    def forget(self, names: Sequence[str], since: int) -> None:
        """Remove the rows of files that were gone at some time after `since`. An object that has
        been written since keeps its row, so files can be deleted without the writers' lock."""
        delete = (
            "DELETE FROM objects WHERE name IN (SELECT value FROM json_each(?))"
            " AND +used NOT BETWEEN ? AND ?"
        )
        self._execute(delete, (json.dumps(names), since, time.time_ns()))

    def check(self) -> None:
        """Read every page. Raises if any is damaged, or if they do not fit together."""
        require_sound(self._execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)])
        agree = "SELECT bytes = (SELECT total(bytes) FROM objects) FROM totals"
        require_sound(self._execute(agree).fetchall() == [(1,)])

    def _entries(self, clause: str, *values: object) -> list[Entry]:
        query = "SELECT json_group_array(json_array(name, bytes, used)) FROM"
        (rows,) = self._execute(f"{query} (SELECT * FROM objects {clause})", values).fetchone()
        entries = list(map(Entry._make, json.loads(rows)))
        for entry in entries:  # A name becomes a path that is deleted.
            require_sound([*map(type, entry)] == [str, int, int] and NAME.fullmatch(entry.name))
        return entries


def require_sound(condition: object) -> None:
    if not condition:
        raise sqlite3.DatabaseError("its rows contradict each other")
