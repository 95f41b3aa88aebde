"""A planner, its executors and its canary in one process."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from hiradix._base.errors import (
    CorruptionError,
    InvalidArgumentError,
    RestartError,
    StorageError,
    Violation,
)
from hiradix._base.geometry import Geometry
from hiradix._base.options import Eviction, Verify
from hiradix._base.plans.copies import PLANES, ArenaShape, CopyResult, Direction, merge_results
from hiradix._base.plans.host_pages import ALONE, arena_shape, sharers_of
from hiradix._base.plans.storage import LANES, Lane, merge_storage_results
from hiradix._base.stats import Capacity, Stats
from hiradix._planner.owners.device import DeviceOwner
from hiradix._planner.planner import Planner
from hiradix._planner.recording.file import TraceFile
from hiradix._planner.recording.recorder import Recorder
from hiradix._planner.recording.setting import describe
from hiradix._runtime.canary import Canary, Stretch
from hiradix._runtime.ranks import (
    Agreement,
    Outcome,
    Times,
    barrier,
    gather,
    require_same,
    together,
)
from hiradix._runtime.shared_arena import start_executor
from hiradix._storage.config import Storage
from hiradix._storage.encoding import Shard
from hiradix._storage.executor import FOUND_DAMAGE, StorageExecutor
from hiradix._transfer.copy_engine import MakeCopyEngine, Resolve
from hiradix._transfer.device.pools import Pools

AnyDeviceOwner = TypeVar("AnyDeviceOwner", bound=DeviceOwner)

logger = logging.getLogger("hiradix")


class Runtime(Generic[AnyDeviceOwner]):
    """Carries out a planner's plans, and brings their results back once all ranks have them.

    `pools` must have the `stored_layout`.
    """

    can_restart = True

    def __init__(
        self,
        pools: Pools,
        owner: AnyDeviceOwner,
        host_bytes: int,
        *,
        verify: Verify = "off",
        pack: bool | None = None,
        eviction: Eviction = "learned",
        group: dist.ProcessGroup | None = None,
        resolve: Resolve | None = None,
        copy_engine: MakeCopyEngine | None = None,
    ) -> None:
        self._shape = arena_shape(pools.layout, host_bytes)
        self._pack = pools.device.type == "cuda" if pack is None else pack
        self.pools, self.verify, self._eviction = pools, verify, eviction
        self.agreement, self._group = Agreement(group, lanes=3 + len(LANES)), group
        self.storage: StorageExecutor | None = None
        self.recorder: Recorder | None = None
        self.ttl: float | None = None
        self.born, self._times = time.monotonic(), Times()
        self._own_seconds, self._busy_since, self._least_tokens = 0.0, math.inf, 0
        self._unreported: list[Violation] = []
        self._compare(self._facts())
        self.executor = start_executor(pools, self._shape, group, resolve, copy_engine)
        self._start(owner, Stats())

    def restart(self, owner: AnyDeviceOwner) -> None:
        """Drain the copies, and start empty with a new owner of the same pools."""
        self.executor.drain()
        if self.storage:
            self.storage.drain()
            self.planner.abandon_fetches()
        self.agreement.restart(only_together=sharers_of(self.pools.layout) != ALONE)
        if self.recorder:
            self.recorder.end_all()
            self.recorder.flush()
        self._start(owner, self.planner.stats)
        self.planner.stats.restarts += 1

    def set_ttl(self, ttl: float | None) -> None:
        """Keep KV for at most so many seconds after its last use, in all tiers. Time moves on at
        each poll. This is a collective call, which comes before any request and any storage."""
        self._compare({"ttl": ttl})
        self.ttl, self.born = ttl, time.monotonic()
        self.planner.set_ttl(ttl)

    @property
    def seconds(self) -> float:
        """How long storage has had work, as all ranks agree. Deadlines count in this time."""
        return self._times.busy

    @property
    def time_needs_poll(self) -> bool:
        """Whether KV may have expired. Ranks can only agree on that by polling each time."""
        return bool(self.ttl) and (not self.alone or self.planner.expiry_due(self._own_times().age))

    @property
    def alone(self) -> bool:
        """Whether no other cache has to decide as this one does."""
        return self.agreement.alone

    @property
    def busy(self) -> bool:
        """Whether copies or storage have work that only a poll can end. All ranks agree."""
        return bool(self.planner.copies_in_flight) or self.storage_busy

    @property
    def storage_busy(self) -> bool:
        return self.storage is not None and self.planner.storage_pending > 0

    def capacity(self) -> Capacity:
        is_on = self.storage is not None and self.storage.is_on
        return replace(self.planner.capacity(), storage_on=is_on)

    def attach_storage(
        self,
        storage: Storage,
        identical: int = 1,
        least_tokens: int = 0,
        tokens: tuple[int, int] = (1, 0),
    ) -> StorageExecutor:
        """Open the storage. This is a collective call, which fails on all ranks or on none.

        The runtime must have no storage yet. `identical` and `tokens` are those of its `Shard`.
        """
        group, host = self._group, self.executor.memory.host
        shard = Shard(self.agreement.rank, group.size() if group else 1, identical, tokens)
        arena = host.bytes.numpy(), host.shape.plane_bytes
        options: dict[str, Any] = {"pack": self._pack, "ttl": self.ttl}
        start = partial(StorageExecutor, storage, self.pools.layout, *arena, shard, **options)
        executor = together(group, start, StorageError, "open its storage")
        self.storage, self._least_tokens = executor, least_tokens
        self._attach_to_planner(executor)
        return executor

    def detach_storage(self) -> None:
        """Close the storage. Nothing may be pending, unless the planner is never used again."""
        if self.storage is not None:
            self.storage.close()
        self.planner.detach_storage()
        self.storage = None

    def close(self) -> None:
        self.detach_storage()
        self.executor.close()

    def start_recording(self, path: Path | None, server: str, chunk: int) -> None:
        """Record a trace on the first rank that gives a `path`.

        This is a collective call, which fails on all ranks or on none.
        """
        group, pools = self._group, self.pools
        asked = gather(group, path is not None)
        if not any(asked):
            return

        def start() -> TraceFile | None:
            return TraceFile(path) if path and asked.index(True) == self.agreement.rank else None

        if file := together(group, start, InvalidArgumentError, "start"):
            sizes = pools.layout, pools.pages, self._shape
            pack = self.planner.packs
            setting = describe(
                server, *sizes, ranks=len(asked), chunk=chunk, pack=pack, eviction=self._eviction
            )
            self.recorder = Recorder(file, pools.layout.page_size, setting)
            self.planner.record_to(self.recorder)

    def stop_recording(self) -> None:
        """Close the trace. Requests that still run are recorded as far as they have come."""
        if self.recorder:
            self.recorder.close()
        self.planner.record_to(None)
        self.recorder = None

    def finish_storage(self) -> None:
        """Wait for the fetches and writes, up to the `close_timeout`. This is a collective call."""
        if self.storage is not None:
            seconds = self.storage.storage.close_timeout
            # A write may need a backup, or follow a check.
            poll = partial(self.poll, copies=True, checks=True, report=False)
            self.poll_until(lambda: not self.storage_busy, seconds, poll)

    def poll_until(
        self, done: Callable[[], bool], timeout: float | None, poll: Callable[[], object]
    ) -> None:
        """Call `poll` until `done` or the timeout. `done` must be true once storage has no work."""
        assert self.storage is not None
        pause, deadline = self.storage.workers.pause, None
        while not done():
            poll()
            if deadline is None:  # `seconds` is up to date only after a poll.
                deadline = self.seconds + (math.inf if timeout is None else timeout)
            if done() or self.seconds >= deadline:
                return
            pause()

    def poll(
        self, *, copies: bool = False, checks: bool = False, report: bool = True
    ) -> list[Violation]:
        """Retire what has ended on every rank, after waiting for all `copies` or `checks`.

        Returns the canary's new findings, or raises them under `verify="raise"`. Without `report`
        they are left to the next poll.
        """
        if self.agreement.alone and not (self.canary or self.busy or self.time_needs_poll):
            return []
        if copies:
            # This waits outside the scope, so that an interrupt of a long wait loses nothing.
            with contextlib.suppress(RuntimeError):  # Each copy reports the error in its result.
                self.executor.synchronize()
        for violation in self.planner.as_one_operation(self._take_in, copies, checks):
            logger.error("%s", violation)
            self._unreported.append(violation)
        if not report:
            return []
        violations, self._unreported = self._unreported, []
        if violations and self.verify == "raise":
            raise CorruptionError(violations)
        return violations

    def retire_backups_one_by_one(self) -> None:
        """Wait for each backup but the last, and retire it at once, unless there are other ranks.

        Freeing a backup's spills takes a while, which can pass while the later backups run.
        """
        for id_ in self.planner.backups_in_flight()[:-1] if self.alone else ():
            with contextlib.suppress(RuntimeError):  # The copy reports the error in its result.
                self.executor.synchronize_backup(id_)
            self.planner.as_one_operation(lambda: self._retire(*self._finished("backup", False)))

    def _start(self, owner: AnyDeviceOwner, stats: Stats) -> None:
        layout, submit = self.pools.layout, self.executor.submit
        # Until they hear of this rank's restart, the others read its planes of a shared arena.
        shape = ArenaShape(0, 0) if self.agreement.withdrawn else self._shape
        self.planner = Planner(
            layout, owner, shape, submit, pack=self._pack, stats=stats, eviction=self._eviction
        )
        self.planner.record_to(self.recorder)
        self.planner.set_ttl(self.ttl)
        self.planner.pass_time(self._times.age)
        if self.storage is not None:
            self._attach_to_planner(self.storage)
        self.canary = None if self.verify == "off" else Canary(self.pools, self.agreement.rank)

    def _attach_to_planner(self, executor: StorageExecutor) -> None:
        span = executor.storage.span_pages(self.pools.layout)
        self.planner.attach_storage(executor.submit, span, self._least_tokens)

    def _compare(self, facts: dict[str, object]) -> None:
        require_same(self._group, facts)

    def _facts(self) -> dict[str, object]:
        """Return all that steers the planner's decisions, in which the ranks must not differ."""
        layout = self.pools.layout
        return {
            "verify": self.verify,
            "eviction": self._eviction,
            "page_size": layout.page_size,
            "the components and their windows": {c.name: c.window for c in layout.components},
            "the reuse rules": [type(rule).__name__ for rule in Geometry(layout).rules],
            "the bytes of a page of each component": layout.page_bytes,
            "the pages of each device pool": list(self.pools.pages),
            "the bytes of the host tier": self._shape.total_bytes,
            "the ranks that share it": sharers_of(layout).ranks,
            "pack": self._pack,
            "the bytes of a page on the host, raw and packed": [
                (page.raw_bytes, self._pack and PLANES * page.usual_bytes)
                for page in self.pools.formats
            ],
        }

    def _take_in(self, copies: bool, checks: bool) -> list[Violation]:
        """Give the planner what has ended on every rank, and return the canary's new violations."""
        now = self.storage.workers.now() if self.storage else 0.0
        self._own_seconds += max(0.0, now - self._busy_since)
        backups, restores, verdicts, *stored = self._agree(
            self._finished("backup", copies),
            self._finished("restore", copies),
            self.canary.finished(wait=checks) if self.canary else [],
            *map(self._finished_in_storage, LANES),
        )
        self._retire(*backups, *restores)
        violations = list(dict.fromkeys(v for verdict in verdicts for v in self._judge(verdict)))
        self.planner.stats.violations += len(violations)
        self.planner.pass_time(self._times.age)
        if self.storage:
            if violations:
                self.storage.turn_off(FOUND_DAMAGE)
            results = (merge_storage_results(ended.problems) for lane in stored for ended in lane)
            self.planner.advance_storage(results, self._unretired_checks())
        self._busy_since = now if self.storage_busy else math.inf
        return violations

    def _retire(self, *ended: Outcome) -> None:
        if ended:
            self.planner.retire(map(_result, ended))
            self.planner.settle()

    def _agree(self, *ended: Sequence[Outcome]) -> Sequence[Sequence[Outcome]]:
        try:
            agreed = self.agreement.agree(ended, self.planner.clock, self._own_times())
        except RestartError:
            if self.storage and self._group and sharers_of(self.pools.layout) != ALONE:
                # Storage touches all planes, so no rank may reuse its own until every rank has
                # drained.
                self.storage.drain()
                barrier(self._group)
            raise
        self._times = self.agreement.times
        return agreed

    def _own_times(self) -> Times:
        return Times(self._own_seconds, time.monotonic() - self.born if self.ttl else 0.0)

    def _unretired_checks(self) -> range:
        return self.canary.unretired if self.canary else range(0)

    def _finished_in_storage(self, lane: Lane) -> list[Outcome]:
        results = self.storage.finished(lane) if self.storage else ()
        return [Outcome(result.id, (result,)) for result in results]

    def _finished(self, direction: Direction, wait: bool) -> list[Outcome]:
        outcomes = []
        for result in self.executor.finished(direction, wait=wait):
            has_news = result.error is not None or result.sizes
            outcomes.append(Outcome(result.id, (result,) if has_news else (), result.seconds))
        return outcomes

    def _judge(self, verdict: Outcome) -> list[Violation]:
        """Condemn the pages that a canary's check has found wrong, and return its violations."""
        assert self.canary is not None
        stretches, violations = self.canary.retire(verdict.id), []
        for index in sorted({finding.stretch for finding in verdict.problems}):
            ours = [finding.violation for finding in verdict.problems if finding.stretch == index]
            page = min(v.expected_position for v in ours) // self.pools.layout.page_size
            self._condemn(stretches[index], page, CorruptionError(ours))
            violations += ours
        return violations

    def _condemn(self, stretch: Stretch, page: int, error: CorruptionError) -> None:
        self.planner.condemn(stretch.tip, page, error)


def _result(outcome: Outcome) -> CopyResult:
    """Merge a copy's `problems`, which are the results of the ranks with an error or sizes."""
    result = merge_results(outcome.problems) if outcome.problems else CopyResult(outcome.id)
    if result.error is not None:
        logger.error("copy %d failed: %r", result.id, result.error)
    return result._replace(seconds=outcome.seconds)
