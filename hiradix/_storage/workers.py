"""The threads on which stores are called."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
_Tasks: TypeAlias = "SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]"

# A request waits for its reads, and for no write.
_THREADS = {"lookup": 2, "read": 8, "write": 3}


class Workers:
    """Daemon threads, as at exit a `ThreadPoolExecutor` would wait for a store that hangs."""

    in_background = True

    def __init__(self) -> None:
        self._queues: dict[str, _Tasks] = {}

    def start(self, lane: str, task: Callable[[], T]) -> Future[T]:
        """Queue a task. The tasks of one lane start in order."""
        if lane not in self._queues:
            tasks: _Tasks = SimpleQueue()
            for _ in range(_THREADS.get(lane, 1)):
                threading.Thread(None, _serve, f"hiradix-{lane}", (tasks,), daemon=True).start()
            self._queues[lane] = tasks
        future: Future[T] = Future()
        self._queues[lane].put((future, task))
        return future

    def now(self) -> float:
        return time.monotonic()

    def pause(self) -> None:
        """Sleep briefly between two looks at the tasks that a caller waits for."""
        time.sleep(0.0005)

    def close(self) -> None:
        for tasks in self._queues.values():
            tasks.put(None)


def _serve(tasks: _Tasks) -> None:
    while item := tasks.get():
        try:
            if item[0].set_running_or_notify_cancel():
                item[0].set_result(item[1]())
        except Exception as error:
            item[0].set_exception(error)
        del item  # Otherwise an idle thread would keep its cache's memory.
    tasks.put(None)  # This ends the lane's next thread too.
