"""A store that is as slow as a rule says, and that loses, damages and mixes up its objects."""

from __future__ import annotations

import fnmatch
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from hiradix._base.keys import Namespace
from hiradix._base.layout import Layout
from hiradix._base.plans.storage import LANES
from hiradix._storage.backend import StorageBackend
from hiradix._storage.store import Bytes, Filled, Store, StoredObject, StoreSettings
from hiradix._storage.workers import Workers
from hiradix.testing._prompts import pick

T = TypeVar("T")

FAULTS = ("lose", "flip", "cut", "swap", "fail", "ghost")


class FaultyStore(Store):
    """A store in memory, which all ranks share and which outlives their caches."""

    def __init__(self, *, slow_to_ask: bool = False) -> None:
        super().__init__(StoreSettings("held"))
        self.slow_to_ask = slow_to_ask
        self.objects: dict[str, bytes | None] = {}
        """An object that is None is said to exist, and cannot be read."""
        self.failures = 0
        self.ambush: tuple[str, int] | None = None
        """A fault that strikes one of the objects of the next read."""

    def strike(self, fault: str, which: int, names: Sequence[str] = ()) -> None:
        self.failures += fault == "fail"
        present = [name for name in names or [*self.objects][::-1] if name in self.objects]
        for name in pick(present, which):
            data = self.objects[name] or b"\0"
            at = which * 7919 % len(data)
            if fault == "lose":
                del self.objects[name]
            elif fault == "flip":
                self.objects[name] = data[:at] + bytes([data[at] ^ 1 << which % 8]) + data[at + 1 :]
            elif fault == "cut":
                self.objects[name] = data[:at]
            elif fault == "swap":
                others = (other for other in self.objects.values() if other and other != data)
                self.objects[name] = next((o for o in others if len(o) == len(data)), data)
            elif fault == "ghost":
                self.objects[name] = None

    def exists(self, names: Sequence[str]) -> list[bool]:
        self._may_fail()
        return [name in self.objects for name in names]

    touch = exists

    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        if self.ambush:
            self.strike(*self.ambush, names)
            self.ambush = None
        self._may_fail()
        found = [self.objects.get(name) for name in names]
        for data, buffer in zip(found, buffers, strict=True):
            buffer.data[: len(data or b"")] = data or b""
        return [None if data is None else len(data) for data in found]

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        self._may_fail()
        for name, buffer, size in objects:
            self.objects[name] = buffer[:size].tobytes()
        return True

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self.objects.pop(name, None)

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        for name in fnmatch.filter(self.objects, "*" + ending):
            yield StoredObject(name, len(self.objects[name] or b""), None)

    def clear(self, ending: str = "") -> None:
        super().clear(ending)
        if not ending:
            self.failures, self.ambush = 0, None

    def problems(self) -> list[str]:
        return []

    def _may_fail(self) -> None:
        if isinstance(thread := threading.current_thread(), _Hanging):
            thread.hang()
        if self.failures:
            self.failures -= 1
            raise OSError("the test failed this call")


class _Hanging(threading.Thread):
    """A thread whose task stops in its first call of the store, until it is woken."""

    def __init__(self, task: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._task, self._stopped, self._woken = task, threading.Event(), threading.Event()
        self.start()
        self._stopped.wait()

    def run(self) -> None:
        self._task()
        self._stopped.set()

    def hang(self) -> None:
        self._stopped.set()
        self._woken.wait()

    def wake(self) -> None:
        self._woken.set()
        self.join()


class HeldWorkers(Workers):
    """Runs one rank's tasks, and moves its clock, only when a rule says so or the cache waits."""

    in_background = False

    def __init__(self) -> None:
        self._held: dict[str, deque[Callable[[], None]]] = defaultdict(deque)
        self._hanging: dict[str, _Hanging] = {}
        self._seconds = 0.0

    def start(self, lane: str, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if lane in LANES:
            self._held[lane].append(lambda: future.set_result(task()))
        else:
            future.set_result(task())
        return future

    def now(self) -> float:
        return self._seconds

    def pause(self) -> None:
        tracer = sys.gettrace()
        sys.settrace(None)  # No interrupt reaches a worker's thread.
        self._seconds += 1 / 64 if any(self._held.values()) and not self._hanging else 1 / 8
        for lane in LANES:
            self.run(lane, len(self._held[lane]))
        sys.settrace(tracer)

    def close(self) -> None:
        self.wake()

    def run(self, lane: str, tasks: int) -> None:
        for _ in range(0 if lane in self._hanging else min(tasks, len(self._held[lane]))):
            self._held[lane].popleft()()

    def crawl(self, lane: str, tasks: int, seconds: float) -> None:
        """Run tasks as a slow store would, each after so many seconds."""
        for _ in range(tasks):
            self._seconds += seconds
            self.run(lane, 1)

    def hang(self, lane: str, seconds: float) -> None:
        if self._held[lane] and lane not in self._hanging:
            self._hanging[lane] = _Hanging(self._held[lane].popleft())
        self._seconds += seconds

    def wake(self, seconds: float = 0.0) -> None:
        while self._hanging:
            self._hanging.popitem()[1].wake()
        self._seconds += seconds


@dataclass(frozen=True, repr=False, kw_only=True)
class HeldStorage(StorageBackend):
    """The machine's storage, whose spans are so short that its prompts have several."""

    store: FaultyStore
    workers: HeldWorkers
    span: int

    def make_store(self) -> Store:
        return self.store

    def make_workers(self) -> Workers:
        return self.workers

    def span_pages(self, layout: Layout) -> int:
        return self.span


class Shelf:
    """The store and the weights, which one rank keeps from one cache to the next."""

    def __init__(self, store: FaultyStore) -> None:
        self.store, self.weights = store, 0
        self.committed: dict[int, Namespace] = {}
        """The prefixes that have been computed with these weights."""

    @property
    def model(self) -> str:
        return f"weights {self.weights}"

    def storage(self, span: int) -> Any:
        self.workers = workers = HeldWorkers()
        return HeldStorage("held", model=self.model, store=self.store, workers=workers, span=span)
