"""Two ranks in one process. Each has a thread, and only one of them runs at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from hiradix.testing._oracle import BrokenPromise

T = TypeVar("T")

_NOTHING = "no collective"


class Ranks:
    """One rank or two. `current` is the one that runs, and a lone rank's `groups` are [None]."""

    def __init__(self, count: int) -> None:
        self.count, self.current = count, 0
        self.groups: list[dist.ProcessGroup | None] = [None]
        if count > 1:
            self.groups = [_Group(self, rank) for rank in range(count)]
            self._thread, self._running = ThreadPoolExecutor(1), threading.Lock()
        for group in filter(None, self.groups):  # `dist.get_backend` looks a group up there.
            _world.pg_map[group] = cast(Any, ("gloo", None))

    def run(self, work: Callable[[], object]) -> None:
        """Do `work` on every rank."""
        if self.count == 1:
            work()
            return
        self._inboxes: list[SimpleQueue[tuple[str, Any]]] = [SimpleQueue(), SimpleQueue()]
        second = self._thread.submit(self._run_as, 1, work)
        errors = [error for error in (self._run_as(0, work), second.result()) if error]
        self.current = 0
        if errors:  # A rank that fails also leaves the other alone in its next collective.
            raise min(errors, key=lambda error: getattr(error, "kind", "") == "ranks")

    def gather(self, what: str, ours: T) -> list[T]:
        """Return each rank's value. All ranks must ask for the same `what`."""
        if self.count == 1:
            return [ours]
        rank = self.current
        self._inboxes[1 - rank].put((what, ours))
        self._running.release()
        try:
            asked, theirs = self._inboxes[rank].get()
        finally:
            self._running.acquire()
            self.current = rank
        if asked == _NOTHING:
            self._inboxes[rank].put((asked, None))
        if asked != what:
            raise BrokenPromise("ranks", f"rank {rank} is in {what}, and the other in {asked}")
        return [theirs, ours] if rank else [ours, theirs]

    def close(self) -> None:
        for group in filter(None, self.groups):
            _world.pg_map.pop(group, None)
            self._thread.shutdown()
        self.groups = []

    def _run_as(self, rank: int, work: Callable[[], object]) -> Exception | None:
        with self._running:
            self.current = rank
            try:
                work()
            except Exception as error:
                return error
            finally:
                self._inboxes[1 - rank].put((_NOTHING, None))
        return None


class _Group(dist.ProcessGroup):
    """Stands in for gloo, where a rank that is left alone would wait for a timeout."""

    def __init__(self, ranks: Ranks, rank: int) -> None:
        base: Any = super()
        base.__init__(rank, ranks.count)
        self._ranks = ranks

    def alltoall_base(self, output: Any, tensor: Any, *_: Any) -> None:  # type: ignore[override]
        parts = self._ranks.gather(f"an all-to-all of {tensor.numel()} values", tensor.clone())
        output.copy_(torch.stack([part[self.rank()] for part in parts]))

    all_to_all_single = cast(Any, alltoall_base)  # Later versions of torch use this name.
