"""Deleting and trimming. Each lists, asks, deletes, and lists again to see what is left."""

from __future__ import annotations

import math
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import typer

from hiradix._base.errors import InvalidArgumentError, StorageError, UnsupportedError
from hiradix._cli.display import counted
from hiradix._cli.store.watched import Amount, WatchedStore
from hiradix._storage.store import StoredObject

# An object is over the size if it does not fit together with all that were used after it. That
# holds wherever those of unknown time belong, so they are left out.
_CHOOSE = """
    INSERT OR IGNORE INTO chosen SELECT name, size, used FROM (
        SELECT *, sum(size) OVER (ORDER BY used DESC ROWS UNBOUNDED PRECEDING) AS with_newer
        FROM listed WHERE used IS NOT NULL
    ) WHERE with_newer > :size OR used < :before ORDER BY name
"""
# One with a later time has been written anew. Some stores' times are exact only to a second or so.
_LEFT = """
    listed JOIN chosen USING (name) WHERE listed.used IS NULL OR listed.used < chosen.used + 2
"""


class Outcome(NamedTuple):
    """The amounts are None if the store cannot list. A complaint means that the job is not done."""

    removed: Amount | None
    left: Amount | None
    complaint: str = ""


def delete_ending(store: WatchedStore, ending: str, what: str, yes: bool) -> Outcome:
    """Delete the objects whose names have this ending, which the user knows as `what`."""
    try:
        found = Amount.of(counted(store.scan(ending), "listing"))
    except UnsupportedError:
        _confirm(f"This removes {what} from {store.place!r}, which cannot list its objects.", yes)
        store.clear(ending)
        return Outcome(None, None)
    _confirm(f"This removes {what} from {store.place!r}: {found}.", yes)
    # A single `clear` of a large store shows no progress, and cannot be told from a hang.
    removed = store.delete(store.scan(ending), found.objects)
    store.clear(ending)  # It also removes what no listing shows, such as unfinished writes.
    left = Amount.of(counted(store.scan(ending), "checking"))
    complaint = f"the store still has {left} of them: a running server may be writing them again"
    return Outcome(removed, left, complaint if left.objects else "")


def trim_store(store: WatchedStore, size: float, age: float, yes: bool) -> Outcome:
    """Delete the objects older than `age`, and the least recently used beyond `size`.

    Either may be infinite. The listing is sorted in a temporary database, which spills to disk.
    """
    try:
        with closing(sqlite3.connect("")) as database:
            return _trim(store, database, size, age, yes)
    except sqlite3.Error as error:
        raise StorageError(f"the listing cannot be sorted in TMPDIR: {error}") from None


def _trim(
    store: WatchedStore, database: sqlite3.Connection, size: float, age: float, yes: bool
) -> Outcome:
    database.execute("CREATE TABLE listed (name, size, used)")
    database.execute("CREATE TABLE chosen (name PRIMARY KEY, size, used) WITHOUT ROWID")
    before = time.time() - age
    _list(database, counted(store.scan(), "listing"))
    database.execute(_CHOOSE, {"size": size, "before": before})
    chosen, removed = _amount(database, "chosen AS listed"), Amount()
    if chosen.objects:
        total = _amount(database, "listed")
        _confirm(
            f"This removes the least recently used {chosen} of {total} in {store.place!r}.", yes
        )
        oldest_first = database.execute("SELECT * FROM chosen ORDER BY used")
        removed = store.delete(map(StoredObject._make, oldest_first), chosen.objects)
        _list(database, counted(store.scan(), "checking"))
    if (left := _amount(database, _LEFT)).objects:
        return Outcome(removed, left, f"the store still has {left} of those that were deleted")
    unknown = _amount(database, "listed WHERE used IS NULL")
    if unknown.objects and (age < math.inf or _amount(database, "listed").bytes > size):
        return Outcome(removed, unknown, f"kept {unknown} whose last use the store does not know")
    return Outcome(removed, left)


def _list(database: sqlite3.Connection, items: Iterator[StoredObject]) -> None:
    database.execute("DELETE FROM listed")
    database.executemany("INSERT INTO listed VALUES (?, ?, ?)", items)


def _amount(database: sqlite3.Connection, rows: str) -> Amount:
    query = f"SELECT count(*), coalesce(sum(listed.size), 0) FROM {rows}"
    return Amount(*database.execute(query).fetchone())


def _confirm(plan: str, yes: bool) -> None:
    print(plan, file=sys.stderr)
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise InvalidArgumentError("nothing was removed: without a terminal to ask on, pass --yes")
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise typer.Abort
