"""A folder's long jobs: deleting, trimming, expiry, and comparing the ledger with the files.

Each goes in batches, and holds the writers' lock only to record one. Every process has a thread
for the last three. A lock on a directory lets only one of them trim, and only one compare.
"""

from __future__ import annotations

import fcntl
import logging
import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial

from hiradix._base.errors import StorageError
from hiradix._storage.stores.budget import Budget
from hiradix._storage.stores.ledger import Ledger
from hiradix._storage.stores.ledger_tables import Doubt, Tables
from hiradix._storage.stores.object_files import BATCH, Entry, ObjectFiles, flocked, unless_full

logger = logging.getLogger("hiradix")

_STEPS_AT_START = 8  # They put a small folder in order before its first use.
_IDLE_SECONDS = 1.0
_SECONDS_BETWEEN_COMPARISONS = 86400  # Damage to the log can lose rows without any error.
_REST_PER_WORK = 2  # So the thread takes at most a third of a core, and less of the GIL.
_IF_FREE = fcntl.LOCK_EX | fcntl.LOCK_NB


class Upkeep:
    def __init__(
        self, files: ObjectFiles, ledger: Ledger, budget: Budget, ttl: float | None
    ) -> None:
        self._files, self._ledger, self._budget, self._ttl = files, ledger, budget, ttl
        self._comparison: Generator[bool] | None = None
        self._compared = time.monotonic()
        self.stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hiradix-folder", daemon=True)

    def start(self) -> None:
        for _ in range(_STEPS_AT_START):
            if not self._step():
                break
        self._thread.start()

    def close(self) -> None:
        self.stop.set()
        self._thread.join()

    def expiry(self) -> float:
        """An object that was last used before this time, in nanoseconds, has expired."""
        return float("-inf") if self._ttl is None else time.time_ns() - self._ttl * 1e9

    def delete(self, batches: Iterable[list[str]]) -> None:
        """Delete all that can be deleted, and then raise if anything is left."""
        count, left, cause = 0, 0, ""
        for names in batches:
            since, gone = time.time_ns(), []
            for name in names:
                try:
                    self._files.unlink(name)
                    gone.append(name)
                except OSError as error:
                    left, cause = left + 1, cause or str(error)
            count += len(names)
            with unless_full():  # A row without a file is no hit, and the comparison removes it.
                self._ledger.write(partial(Tables.forget, names=gone, since=since))
        if left:
            raise StorageError(f"{left} of {count} objects remain: {cause}")

    def _run(self) -> None:
        rest, last_error = _IDLE_SECONDS, ""
        while not self.stop.wait(rest):
            # Somebody may be deleting the folder, and a new ledger in it would make that fail.
            if not self._ledger.is_current() and self.stop.wait(_IDLE_SECONDS):
                break
            began, rest = time.thread_time(), _IDLE_SECONDS
            try:
                with suppress(FileNotFoundError):
                    if os.path.isdir(self._files.path) and self._step():
                        rest = min((time.thread_time() - began) * _REST_PER_WORK, _IDLE_SECONDS)
            except Exception as error:  # The thread must outlive a fault of the disk.
                if last_error != (last_error := str(error)) and not self.stop.is_set():
                    place = str(self._files.root)
                    logger.warning("hiradix: the upkeep of %r has failed: %s", place, error)
        if self._comparison:
            self._comparison.close()

    def _step(self) -> bool:
        """Do a batch of each job that is due, and return whether there is more to do."""
        if not self._files.follow():
            return False
        with unless_full():
            trimmed, compared = self._trim(), self._go_on_comparing()
            return trimmed or compared
        if self._ttl is not None:  # The disk is too full for the ledger, until some have gone.
            self.delete([[e.name for e in self._files.sample(0) if e.used < self.expiry()]])
        return False

    def _trim(self) -> bool:
        with suppress(BlockingIOError), flocked(self._files.path, mode=_IF_FREE):
            if names := self._ledger.read(self._due):
                self.delete([names])
            return len(names) == BATCH
        return False

    def _go_on_comparing(self) -> bool:
        if time.monotonic() - self._compared > _SECONDS_BETWEEN_COMPARISONS:
            self._ledger.write(lambda tables: tables.add_doubt(Doubt.UNCHECKED))
            self._compared = time.monotonic()
        if not self._comparison and self._ledger.read(Tables.doubt):
            self._comparison = self._compare()
        if self._comparison and not next(self._comparison, False):
            self._comparison = None
            return not self._ledger.read(Tables.doubt)  # Trimming has waited for this.
        return bool(self._comparison)

    def _due(self, tables: Tables) -> list[str]:
        """The oldest objects, as far as they have expired or are too many."""
        totals, expiry, names = tables.totals(), self.expiry(), []
        excess = self._budget.excess(totals, self._files.disk().free)
        # The total may be wrong, or not even an empty folder would leave `min_free`.
        if tables.doubt() or excess > totals.bytes:
            excess = 0
        if excess > 0 or any(entry.used < expiry for entry in tables.oldest(1)):
            for entry in tables.oldest(BATCH):
                if excess > 0 or entry.used < expiry:
                    names.append(entry.name)
                    excess -= entry.bytes
        return names

    def _compare(self) -> Generator[bool]:
        """Make the ledger agree with the files, unless another process is doing so. If that one
        ends early, the doubt stays in the ledger, and another takes over."""
        with suppress(BlockingIOError), flocked(self._files.root, mode=_IF_FREE):
            while self._ledger.read(Tables.doubt):
                opening = self._ledger.openings
                for _ in self._batches_of_comparison():
                    yield True
                    if opening != self._ledger.openings:
                        break
                else:
                    self._ledger.write(partial(self._end_doubts, opening))

    def _batches_of_comparison(self) -> Iterator[None]:
        for names in self._files.batches():
            uses, _ = self._ledger.read(partial(Tables.uses, names=names))
            if lacking := self._files.entries([name for name in names if name not in uses]):
                self._ledger.write(partial(self._adopt, lacking))
            yield
        last: str | None = ""
        while last is not None:
            rows = self._ledger.read(partial(Tables.after, name=last))
            since, last = time.time_ns(), rows[-1].name if len(rows) == BATCH else None
            files = {file.name: file for file in self._files.entries([row.name for row in rows])}
            # A file is larger than its row if it was still being written when it got that row.
            wrong = [r.name for r in rows if r.name not in files or files[r.name].bytes > r.bytes]
            if wrong:
                self._ledger.write(partial(Tables.forget, names=wrong, since=since))
                self._ledger.write(partial(Tables.add, entries=self._files.entries(wrong)))
            yield
        self._ledger.check(self.stop)

    def _adopt(self, entries: list[Entry], tables: Tables) -> None:
        if tables.add(entries) > 1:  # A single one may be a write that is about to add its row.
            tables.add_doubt(Doubt.LACKS_ROWS)

    def _end_doubts(self, opening: int, tables: Tables) -> None:
        if opening == self._ledger.openings:
            tables.end_doubts()
