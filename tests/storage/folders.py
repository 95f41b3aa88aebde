"""Ways to fill a folder, and to look at it from outside."""

import os
import sqlite3
from contextlib import closing, suppress

from stored import eventually, files

from hiradix._storage.store import StoreSettings
from hiradix._storage.stores.folder import Folder


def open_folder(path, **settings):
    return closing(Folder(StoreSettings(str(path), **settings)))


def name(number):
    return f"{number:064x}"


def names(numbers):
    return list(map(name, numbers))


def put(store, name, data=None):
    """Without data, an object has its own name, and takes one block."""
    data = data or name.encode()
    (buffer,) = store.buffers([len(data)])
    buffer.data[: len(data)] = data
    return store.put([(name, buffer, len(data))], ())


def fill(store, numbers, data=None):
    assert all(put(store, name(number), data) for number in numbers)


def plant(folder, numbers):
    """Files that the ledger does not know. The number of each is its time, in seconds."""
    for number in numbers:
        (file := folder / "hiradix" / "objects" / name(number)).write_text(name(number))
        os.utime(file, (number, number))


def stored(folder):
    return sorted(file.name for file in files(folder))


def used(folder):
    total = 0
    for file in files(folder):
        with suppress(FileNotFoundError):
            total += -(-file.stat().st_size // 4096) * 4096
    return total


def ledger(folder):
    url = (folder / "hiradix" / "ledger.sqlite").as_uri() + "?mode=rw"
    return closing(sqlite3.connect(url, 60, isolation_level=None, uri=True))


def settle(folder):
    """Wait until the ledger has been compared with the files, and counts just their bytes."""

    def agrees():
        with suppress(sqlite3.DatabaseError), ledger(folder) as rows:
            query = "SELECT bytes, (SELECT count(*) FROM doubts) FROM totals"
            return rows.execute(query).fetchone() == (used(folder), 0)

    eventually(agrees)
