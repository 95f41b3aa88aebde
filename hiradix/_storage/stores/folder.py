"""A folder as a store: a file for each object, and a ledger of their sizes and order of use.

An object is written to its `.part` file, under a lock, and then renamed. Its row in the ledger
comes before its first byte and goes after its file, so no kill leaves bytes outside the budget.
Nothing is synced, as the checksum shows what a power cut has torn. A file's time is that of its
last use, so that only writing depends on the ledger.
"""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from urllib.parse import quote

from hiradix._base.errors import StorageError
from hiradix._base.plans.copies import round_up
from hiradix._storage.store import (
    BLOCK,
    Bytes,
    Filled,
    Store,
    StoredObject,
    StoreSettings,
    Unusable,
)
from hiradix._storage.stores.budget import Budget
from hiradix._storage.stores.ledger import Ledger
from hiradix._storage.stores.ledger_tables import Doubt, Tables, require_sound
from hiradix._storage.stores.mounts import shared_kind
from hiradix._storage.stores.object_files import BATCH, PART, Disk, Entry, ObjectFiles, unless_full
from hiradix._storage.stores.upkeep import Upkeep

# Only so many threads read at once, and the others check and copy meanwhile. If all moved in step,
# the disk would be idle between their reads.
_READS = 4
_GROWTH_UNSEEN = 1 / 20


class Folder(Store):
    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings)
        path = Path(settings.url).expanduser().absolute()
        root = path / "hiradix"  # The user's folder may have other files, and be open to others.
        if kind := shared_kind(root):
            raise Unusable(
                f"it is on a shared file system ({kind}), and a plain folder's ledger needs a "
                f"local disk: use shared://{quote(os.fsencode(path))} instead"
            )
        self._files, self._reading = ObjectFiles(root), threading.Semaphore(_READS)
        self._budget = Budget(root, settings.size, settings.min_free)
        self._ledger = Ledger(self._files, self._budget)
        self._upkeep = Upkeep(self._files, self._ledger, self._budget, settings.ttl)
        weakref.finalize(self, self._upkeep.stop.set)
        try:
            self._upkeep.start()
        except OSError as error:
            raise StorageError(f"the folder cannot be used: {error}") from error

    def exists(self, names: Sequence[str]) -> list[bool]:
        live, path = self._live(names), self._files.path
        return [name in live and os.access(path + name, os.F_OK) for name in names]

    def touch(self, names: Sequence[str]) -> list[bool]:
        live, now = self._live(names), time.time_ns()
        found = [name in live and self._stamp(name, now + n) for n, name in enumerate(names)]
        if present := list(compress(names, found)):
            with unless_full():
                self._ledger.write(lambda tables: tables.touch(present, now))
        return found

    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        live = names if self.settings.ttl is None and self._files.follow() else self._live(names)
        pairs = zip(names, buffers, strict=True)
        return [self._read(name, buffer) if name in live else None for name, buffer in pairs]

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        return self._files.follow() and all(self._put(*item, chain) for item in objects)

    def delete(self, names: Sequence[str]) -> None:
        if self._files.follow():
            self._upkeep.delete(list(names[n : n + BATCH]) for n in range(0, len(names), BATCH))

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        for names in self._files.batches(ending) if self._files.follow() else ():
            uses, _ = self._uses(names)
            for name in names:
                if file := self._files.stat(name):
                    used = uses.get(name) or file.st_mtime_ns
                    yield StoredObject(name, file.st_size, used / 1e9)

    def clear(self, ending: str = "") -> None:
        if self._files.follow():
            self._upkeep.delete(self._files.batches(ending))

    def problems(self) -> list[str]:
        disk, totals = self._files.disk(), None
        with unless_full():
            totals = self._ledger.read(Tables.totals) if self._files.follow() else None
        if totals and not disk.fault:
            if self._budget.limit(totals, disk.free) - totals.bytes <= disk.free:
                return []
            return ["its size is more than its disk has free, so it will fill the disk: lower it"]
        fault = disk.fault or "its user's quota is used up"
        return [f"{fault}, so it can store only as much as it evicts: make room there"]

    def close(self) -> None:
        self._upkeep.close()
        self._ledger.close()

    def _uses(self, names: Sequence[str]) -> tuple[dict[str, int], bool]:
        with unless_full():
            return self._ledger.read(lambda tables: tables.uses(names))
        return {}, True

    def _live(self, names: Sequence[str]) -> set[str]:
        """The names that may have a file, and have not expired. The ledger rules out all others
        in one call, where the files would take one for each, and each waits for the GIL."""
        if not self._files.follow():
            return set()
        uses, lacks_rows = self._uses(names)
        for name in set(names) - uses.keys() if lacks_rows else ():
            with suppress(FileNotFoundError):
                uses[name] = os.stat(self._files.path + name).st_mtime_ns
        expiry = self._upkeep.expiry()
        return {name for name, used in uses.items() if used >= expiry}

    def _stamp(self, name: str, used: int) -> bool:
        with suppress(FileNotFoundError):
            with unless_full():
                os.utime(self._files.path + name, ns=(used, used))
            return True
        return False

    def _read(self, name: str, buffer: Bytes) -> int | None:
        try:
            file = os.open(self._files.path + name, os.O_RDONLY | self._files.direct)
        except FileNotFoundError:
            return None
        try:
            with self._reading:
                return os.readv(file, [buffer.data])
        finally:
            os.close(file)

    def _put(self, name: str, buffer: Bytes, size: int, chain: Collection[str]) -> bool:
        for last_try in (False, False, True):
            with unless_full():
                return self._write(name, buffer, size, chain)
            if last_try or not self._evict_without_ledger(round_up(size, BLOCK), chain):
                break
        return False

    def _write(self, name: str, buffer: Bytes, size: int, chain: Collection[str]) -> bool:
        path, blocks = self._files.path + name, round_up(size, BLOCK)
        part = os.open(path + PART, os.O_CREAT | os.O_WRONLY | self._files.direct, 0o600)
        try:
            fcntl.flock(part, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(part), os.stat(path + PART)):
                return True
            if not self._ledger.write(partial(self._admit, name, blocks, chain)):
                self._files.unlink(name)
                return False
            buffer[size:blocks] = 0
            if os.write(part, buffer[:blocks].data) < blocks:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.ftruncate(part, size)
            os.rename(path + PART, path)
        except (BlockingIOError, FileNotFoundError):
            pass  # Another writer has this object, or has evicted it.
        except (OSError, StorageError):
            Path(path + PART).unlink(missing_ok=True)
            raise
        finally:
            os.close(part)
        return True

    def _admit(self, name: str, size: int, chain: Collection[str], tables: Tables) -> bool:
        """Make room for an object and add its row, or return False."""
        had_row = tables.remove(name)
        with suppress(FileNotFoundError):
            os.unlink(self._files.path + name)
            if not had_row:
                tables.add_doubt(Doubt.LACKS_ROWS)
        disk = self._files.disk()
        inodes, may_grow = disk.lacks_inodes, True
        if tables.doubt() == Doubt.LACKS_ROWS:
            may_grow = self._may_grow_unseen(name, size, disk, tables)
        excess = self._budget.excess(totals := tables.totals(), disk.free)
        if max(excess, disk.lacks_bytes) + size > totals.bytes:
            return False
        # What the folder has too much already is left to the upkeep, as it may be a lot.
        short = max(min(excess, 0) if may_grow else 0, disk.lacks_bytes) + size
        while short > 0 or inodes > 0:
            if not (oldest := tables.oldest(1)):
                require_sound(short <= 0)
                break
            if (entry := oldest[0]).name in chain:
                return False
            self._files.unlink(entry.name)
            require_sound(tables.remove(entry.name))
            short, inodes = short - entry.bytes, inodes - 1
        tables.add([Entry(name, size, time.time_ns())])
        return True

    def _may_grow_unseen(self, name: str, size: int, disk: Disk, tables: Tables) -> bool:
        """While the ledger lacks rows, the folder may be at its budget already. So it grows by
        only a share of that, and then each write evicts as much as it adds."""
        totals, hardly_begun = tables.totals(), len(tables.oldest(BATCH)) < BATCH
        needed = disk.lacks_bytes + size
        if max(needed, disk.lacks_inodes) > 0 and (hardly_begun or totals.bytes < needed):
            # Otherwise the only objects to evict would be the newest.
            tables.add([entry for entry in self._files.sample(needed) if entry.name != name])
        share = self._budget.limit(totals, disk.free) * _GROWTH_UNSEEN
        return tables.count_written(size) <= share or hardly_begun or totals.bytes < size

    def _evict_without_ledger(self, size: int, chain: Collection[str]) -> bool:
        """Make room on a disk that is too full for the ledger to do it, or return False."""
        disk, names = self._files.disk(), []
        short, inodes = size + max(disk.lacks_bytes, 0), disk.lacks_inodes
        sample = [entry for entry in self._files.sample(short) if entry.name not in chain]
        if sum(entry.bytes for entry in sample) < (short if disk.lacks_bytes > 0 else 1):
            return False
        for entry in sample:
            if short > 0 or inodes > 0:
                names.append(entry.name)
                short, inodes = short - entry.bytes, inodes - 1
        self.delete(names)
        return True
