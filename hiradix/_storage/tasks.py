"""The work behind a storage plan, in tasks that run side by side on any thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate, compress

import numpy as np

from hiradix._base.plans.host_pages import Sharers
from hiradix._base.plans.objects import Object
from hiradix._base.plans.storage import HostPages, Read, Search, StoragePlan, StorageResult, Write
from hiradix._storage import encoding
from hiradix._storage.search import last_end
from hiradix._storage.store import Store

Task = Callable[[], StorageResult]

_TASK_BYTES = 4 << 20  # Smaller objects go to the store together.


class Abandoned(Exception):
    """The plan was given up, and its host pages may have been reused by now."""


class Tasks:
    """The tasks of one plan. Ranks that share an arena divide its objects among them, and never a
    page's planes: two ranks' computations of a page may differ, and a mix of them is not its KV."""

    def __init__(
        self,
        plan: StoragePlan,
        store: Store,
        fingerprint: bytes,
        sharers: Sharers,
        slices: Callable[[HostPages], encoding.Slices],
        report: Callable[[Exception], None],
    ) -> None:
        self.plan, self._store, self._fingerprint = plan, store, fingerprint
        self._sharers, self._slices, self._report = sharers, slices, report
        self.futures: list[Future[StorageResult]] = []
        self.started = False
        self.cancelled = False
        """Tasks that have not started are skipped, and the others end as usual."""
        self.abandoned = False
        """Nobody waits for the tasks any more, so they must not touch the arena."""
        self._copying: list[threading.Lock] = []

    @property
    def touches_arena(self) -> bool:
        """Whether a task is copying. Once the tasks are abandoned, none starts to copy."""
        return any(lock.locked() for lock in list(self._copying))

    def side_by_side(self) -> list[Task]:
        plan = self.plan
        if isinstance(plan, Search):
            return [] if self._sharers.ours else [partial(self._search, plan)]
        move = partial(self._read, plan) if isinstance(plan, Read) else partial(self._write, plan)
        return [partial(move, indices) for indices in self._groups(plan.pages)]

    def afterwards(self) -> list[Task]:
        """The tasks that follow `side_by_side`. Every rank that has written touches the chain, so
        the last one leaves it in order."""
        plan = self.plan
        if not isinstance(plan, Write):
            return []
        ours = not self._store.slow_to_ask if plan.pages else not self._sharers.ours
        return [self._touch] if ours else []

    def _groups(self, pages: Sequence[HostPages]) -> Iterator[list[int]]:
        group, size = [], 0
        for index, ours in enumerate(pages):
            if (self.plan.id + index) % self._sharers.ranks == self._sharers.ours:
                group.append(index)
                if (size := size + self._slices(ours).most_bytes) >= _TASK_BYTES:
                    yield group
                    group, size = [], 0
        if group:
            yield group

    @cached_property
    def _chain(self) -> dict[str, None]:
        assert isinstance(self.plan, Write)
        return dict.fromkeys(self._names(self.plan.chain))

    def _names(self, objects: Sequence[Object]) -> list[str]:
        return [encoding.name_of(self._fingerprint, item) for item in objects]

    @contextmanager
    def _arena(self) -> Iterator[None]:
        self._copying.append(lock := threading.Lock())
        with lock:
            if self.abandoned:
                raise Abandoned
            yield

    def _search(self, plan: Search) -> StorageResult:
        def exists(objects: Sequence[Object]) -> list[bool]:
            return self._store.exists(self._names(objects)) if objects else []

        return StorageResult(
            plan.id, ends=(last_end(plan, exists, sample=self._store.slow_to_ask),)
        )

    def _touch(self) -> StorageResult:
        found = self._store.touch(list(self._chain))
        missing = frozenset(index for index, there in enumerate(found) if not there)
        return StorageResult(self.plan.id, missing=missing)

    def _read(self, plan: Read, indices: Sequence[int]) -> StorageResult:
        slices = list(map(self._slices, plan.pages))
        *firsts, pages = accumulate((ours.pages for ours in slices), initial=0)
        names = self._names([plan.pages[index].item for index in indices])
        buffers = self._store.buffers([slices[index].most_bytes for index in indices])
        lengths = self._store.get(names, buffers)
        sizes, missing, damaged, total = np.zeros(pages, np.int32), set(indices), [], 0
        for index, name, buffer, length in zip(indices, names, buffers, lengths, strict=True):
            if length is None:
                continue
            try:
                body = encoding.open_sealed(name, slices[index], buffer[:length])
            except encoding.NewerFormat as error:
                self._report(error)
            except encoding.Damaged as error:
                self._report(encoding.Damaged(f"the object {name} is deleted, as {error}"))
                damaged.append(name)
            else:
                with self._arena():
                    sizes[firsts[index] :][: body.shape[1]] = encoding.scatter(slices[index], body)
                missing.remove(index)
                total += length
        if damaged:  # No write would replace an object that exists.
            self._store.delete(damaged)
        return StorageResult(
            plan.id,
            errors=len(missing) - lengths.count(None),
            stored_bytes=total,
            missing=frozenset(missing),
            sizes=sizes.tobytes(),
        )

    def _write(self, plan: Write, indices: Sequence[int]) -> StorageResult:
        pages = [plan.pages[index] for index in indices]
        names = self._names([ours.item for ours in pages])
        # Another cache may have written them already.
        lacking = [not there for there in self._store.exists(names)]
        if not any(lacking):
            return StorageResult(plan.id)
        names, slices = [*compress(names, lacking)], [*map(self._slices, compress(pages, lacking))]
        buffers = self._store.buffers([ours.most_bytes for ours in slices])
        with self._arena():
            widths = list(map(encoding.gather, slices, buffers))
        sizes = list(map(encoding.seal, names, slices, widths, buffers))
        fitted = self._store.put(list(zip(names, buffers, sizes, strict=True)), self._chain)
        return StorageResult(plan.id, failed=not fitted, stored_bytes=sum(sizes))
