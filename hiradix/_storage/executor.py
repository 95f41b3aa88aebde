"""Takes storage plans and returns their results, in bounded time whatever the store does."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from operator import not_
from typing import TypeVar

from hiradix._base.errors import StorageError
from hiradix._base.layout import Layout
from hiradix._base.plans.host_pages import PageFormat, sharers_of
from hiradix._base.plans.objects import MARK
from hiradix._base.plans.storage import (
    LANES,
    HostPages,
    Lane,
    Search,
    StoragePlan,
    StorageResult,
    Write,
    merge_storage_results,
)
from hiradix._storage.backend import StorageBackend
from hiradix._storage.config import WHOLE, Storage
from hiradix._storage.encoding import Shard, Slices, fingerprint
from hiradix._storage.store import Bytes, Store, Unusable
from hiradix._storage.tasks import Abandoned, Task, Tasks

logger = logging.getLogger("hiradix")

T = TypeVar("T")

FOUND_DAMAGE = "the canary has found wrong pages. The store may have them too, so clear it"

_FAILURES_TO_PAUSE, _PAUSE_SECONDS = 3, 5.0
_SHARE_OF_TIMEOUT_WHEN_BEHIND = 1 / 20


@dataclass
class _Lane:
    """The queue of one kind of plan, which is lookups, reads or writes, and its health."""

    queue: deque[Tasks] = field(default_factory=deque)
    running: dict[object, float] = field(default_factory=dict)
    """For each running task, the time at which it started."""
    failures: int = 0
    paused_until: float = 0.0
    caught_up: float = 0.0
    """The last time at which a new plan found no other plan waiting for a thread."""


class StorageExecutor:
    """Carries out one rank's storage plans. `arena` has the host tier's bytes, in planes of
    `plane_bytes`, and `pack` says whether the planner packs host pages."""

    def __init__(
        self,
        storage: Storage,
        layout: Layout,
        arena: Bytes,
        plane_bytes: int,
        shard: Shard,
        *,
        pack: bool,
        ttl: float | None = None,
    ) -> None:
        self.storage = replace(StorageBackend.of(storage), ttl=ttl)
        self.workers = self.storage.make_workers()
        weakref.finalize(self, self.workers.close)
        self.store = self.storage.open(self.workers)
        self._arena, self._plane_bytes, self._pack = arena, plane_bytes, pack
        self._formats, self._sharers = PageFormat.of(layout), sharers_of(layout)
        self._fingerprint_of = partial(fingerprint, layout=layout, shard=shard, pack=pack)
        self._fingerprint: bytes | None = None
        self.rename(storage.model)
        self._lanes = {lane: _Lane() for lane in LANES}
        self._process, self._quiet_until = os.getpid(), 0.0
        self._warn_of_problems()

    @property
    def is_on(self) -> bool:
        return self._fingerprint is not None

    def fingerprint_of(self, name: str) -> bytes:
        """The fingerprint of this cache's objects, if its weights have this name."""
        shard = self.storage.shard
        return self._fingerprint_of(name if shard in (None, WHOLE) else f"{name}\0{shard}")

    def rename(self, model: str) -> None:
        """Turn storage on, and name the objects of later plans after these weights."""
        self._fingerprint = self.fingerprint_of(self.storage.full_name(model))

    def turn_off(self, reason: str | None) -> None:
        """Make every later plan fail at once, and log the `reason` if there is one."""
        was_on, self._fingerprint = self.is_on, None
        if was_on and reason:
            logger.warning("hiradix: storage is off from now on, because %s", reason)

    def call(self, function: Callable[[Store], T], seconds: float) -> T:
        """Call the store and wait for it. Only start-up and administration may block like this."""
        return self.storage.call(self.workers, partial(function, self.store), seconds)

    def delete(self, tags: str, end_writes: Callable[[], None]) -> None:
        """Delete the objects with these tags, after `end_writes` and the writes in flight.

        Unless that succeeds, storage is off, as the objects must not be read again.
        """
        fingerprint, self._fingerprint = self._fingerprint, None
        end_writes()
        for _ in takewhile(not_, self.deletion(tags)):
            self.workers.pause()
        self._fingerprint = fingerprint

    def deletion(self, tags: str) -> Iterator[bool]:
        """Delete the objects with these tags behind the writes in flight, and never wait for that.

        Each `next` says whether they are gone, or raises `StorageError`. Storage stays on, so the
        caller must submit no plan with these tags from the first `next` on.
        """
        lane, seconds = self._lanes["write"], max(self.storage.close_timeout, self.storage.timeout)
        writes = [future for tasks in lane.queue for future in tasks.futures]
        running = set(lane.running.copy())  # A write that was given up may still land.
        deadline = self.workers.now() + seconds
        while any(task in lane.running for task in running) or not all(w.done() for w in writes):
            if self.workers.now() > deadline:
                raise StorageError(f"a write to the store {self.storage.address.place!r} hangs")
            yield False
        call = self.workers.start("other", partial(self.store.clear, tags))
        deadline = self.workers.now() + seconds
        while not call.done() and self.workers.now() <= deadline:
            yield False
        self.storage.result_of(call, seconds)
        yield True

    def submit(self, plan: StoragePlan) -> None:
        lane = self._lanes[plan.lane]
        if not isinstance(plan, Write) and plan.cancel:
            if tasks := next((tasks for tasks in lane.queue if tasks.plan.id == plan.id), None):
                tasks.cancelled = True
            return
        if not lane.queue or lane.queue[-1].started:
            lane.caught_up = self.workers.now()
        ours = self._fingerprint or b"", self._sharers, self._slices, self._report
        tasks = Tasks(plan, self.store, *ours)
        lane.queue.append(tasks)  # This comes first, so that `drain` finds it after an interrupt.
        # Behind a task that hangs, the queue would only grow.
        tasks.abandoned = not self.is_on or self._hangs(lane)
        run = partial(self._run, tasks, self.workers.now())
        for group in () if tasks.abandoned else (tasks.side_by_side(), tasks.afterwards()):
            after = tuple(tasks.futures)
            tasks.futures += [self.workers.start(plan.lane, partial(run, t, after)) for t in group]

    def finished(self, name: Lane) -> list[StorageResult]:
        """The results that have come in, in order. Each is returned once."""
        lane, results = self._lanes[name], []
        forked = bool(lane.queue) and os.getpid() != self._process  # A child has no threads.
        hangs = self._hangs(lane)
        while lane.queue:
            tasks = lane.queue[0]
            if not tasks.abandoned and all(future.done() for future in tasks.futures):
                ours = (future.result() for future in tasks.futures)
                results.append(merge_storage_results([StorageResult(tasks.plan.id), *ours]))
            elif hangs or forked or tasks.abandoned:
                tasks.abandoned = True
                if tasks.touches_arena and not forked:
                    break
                if hangs:
                    self._report(TimeoutError(f"no answer within {self.storage.timeout:g} s"))
                results.append(StorageResult(tasks.plan.id, failed=True, errors=int(hangs)))
            else:
                break
            lane.queue.popleft()
        return results

    def finish_writes(self) -> None:
        """Wait for the writes up to the `close_timeout`, and drop their results."""
        deadline = self.workers.now() + self.storage.close_timeout
        while self._lanes["write"].queue and self.workers.now() < deadline:
            self.finished("write")
            self.workers.pause()

    def drain(self) -> None:
        """Give up every plan in flight, wait until none touches the arena, and forget them."""
        queued = [tasks for lane in self._lanes.values() for tasks in lane.queue]
        for tasks in queued:
            tasks.abandoned = True
        while os.getpid() == self._process and any(tasks.touches_arena for tasks in queued):
            time.sleep(0.0005)
        for lane in self._lanes.values():
            lane.queue.clear()

    def close(self) -> None:
        self.drain()
        self._arena = self._arena[:0].copy()  # A task that hangs must not keep the host tier.
        idle = not any(lane.running for lane in self._lanes.values())
        if idle and os.getpid() == self._process:
            with contextlib.suppress(StorageError):
                self.call(lambda store: store.close(), min(self.storage.close_timeout, 2))
        self.workers.close()

    def _warn_of_problems(self) -> None:
        """Log the store's wrong settings. Being down is only a warning, as a store may come up."""
        try:
            problems = self.call(lambda store: store.problems(), self.storage.timeout)
        except Unusable:
            raise
        except StorageError as error:
            logger.warning("hiradix: %s. Until it works, every prefetch is a miss.", error)
            return
        address = self.storage.address
        if address.scheme and self.storage.size is not None:
            problems.append("only a folder keeps to a size, so the one given has no effect")
        for problem in problems:
            logger.warning("hiradix: the store %r works, but %s", address.place, problem)

    def _longest_wait(self, lane: _Lane) -> float:
        """How long a lookup may wait for a thread.

        A burst gets the whole timeout. If the queue has not emptied for that long, the store cannot
        keep up, and every lookup would be answered only when its request has stopped waiting.
        Giving up the older ones early lets the store spend its time on those that can still hit.
        """
        timeout = self.storage.timeout
        behind = self.workers.now() - lane.caught_up > timeout
        return timeout * _SHARE_OF_TIMEOUT_WHEN_BEHIND if behind else timeout

    def _hangs(self, lane: _Lane) -> bool:
        since = min(list(lane.running.values()), default=math.inf)
        return self.workers.now() - since > self.storage.timeout

    def _slices(self, pages: HostPages) -> Slices:
        if pages.component == MARK:
            return Slices(self._arena, self._plane_bytes, (), 0, packs=False)
        page = self._formats[pages.component]
        packs = self._pack and bool(page.kinds)
        return Slices(self._arena, self._plane_bytes, pages.extents, page.slice_bytes, packs)

    def _run(
        self, tasks: Tasks, submitted: float, task: Task, after: Sequence[Future[StorageResult]]
    ) -> StorageResult:
        """Run one task on a worker's thread, once those that it comes `after` have ended."""
        wait(after)
        lane, result = self._lanes[tasks.plan.lane], StorageResult(tasks.plan.id, failed=True)
        lane.running[task] = now = self.workers.now()
        tasks.started = True
        try:
            wanted = not (tasks.abandoned or tasks.cancelled) and now >= lane.paused_until
            waited = now - submitted
            if wanted and isinstance(tasks.plan, Search) and waited > self._longest_wait(lane):
                result = result._replace(errors=1)
                cause = f"it is too slow: a lookup was given up after {waited:.2g} s in the queue"
                self._report(StorageError(cause))
            elif wanted:
                result, lane.failures = task(), 0
        except Abandoned:
            pass
        except Exception as error:  # Whatever goes wrong in a store is a miss.
            result, lane.failures = result._replace(errors=1), lane.failures + 1
            if lane.failures >= _FAILURES_TO_PAUSE:
                lane.paused_until = self.workers.now() + _PAUSE_SECONDS
            self._report(error)
        finally:
            del lane.running[task]
        return result._replace(seconds=self.workers.now() - submitted)

    def _report(self, error: Exception) -> None:
        if (now := self.workers.now()) >= self._quiet_until:
            self._quiet_until = now + _PAUSE_SECONDS
            place, cause = self.storage.address.place, self.storage.describe(error)
            logger.warning("hiradix: a miss in the store %r: %s", place, cause)
