"""Makes the round trips of one call to a store at the same time.

It uses threads, because obstore's asyncio calls can abort a process that exits while they run.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import TypeVar

from hiradix._storage.workers import Workers

T = TypeVar("T")
U = TypeVar("U")

_AT_ONCE = 32


class SideBySide:
    def __init__(self) -> None:
        self._workers, self._lock = Workers(), threading.Lock()
        self.close = weakref.finalize(self, self._workers.close)
        self.close.atexit = False  # A call may still be running then.

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """After a failure no further item starts. Those that run are awaited, as they may use the
        caller's buffers."""
        queue = deque(enumerate(items))
        answers: dict[int, U] = {}
        errors: list[Exception] = []

        def work() -> None:
            with suppress(IndexError):  # The queue is empty.
                while not errors:
                    index, item = queue.popleft()
                    try:
                        answers[index] = function(item)
                    except Exception as error:
                        errors.append(error)

        # Callers of one name share their threads, so a lookup does not queue behind a write.
        caller, count = threading.current_thread().name, min(len(items), _AT_ONCE)
        with self._lock:
            others = [self._workers.start(f"{n} for {caller}", work) for n in range(1, count)]
        work()
        wait([other for other in others if not other.cancel()])
        if errors:
            raise errors[0]
        return [answers[index] for index in range(len(items))]
