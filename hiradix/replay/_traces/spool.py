"""Requests wait in a temporary file, and come back in the order of their times."""

from __future__ import annotations

import heapq
import pickle
import tempfile
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hiradix._base.errors import ClosedError
from hiradix._base.keys import Namespace, Tokens
from hiradix.replay._traces.entry import Entry


class Request(NamedTuple):
    """An entry as it is stored, with one id for each block of its prompt and answer."""

    ids: Tokens
    """If they are too few, the last goes on to the end."""
    prompt_length: int
    answer_length: int = 0
    block_size: int | None = 1
    """None if it is known only when the whole trace has been read."""
    namespace: Namespace | None = None
    priority: int = 0
    keep: bool = True
    delay: float = 0
    """Its time less that of its record."""
    overlap: int = 0
    waited: int = 0
    """Its time less that of the first event after its arrival."""


class Spool:
    """Holds the `limit` earliest requests. Equal times keep the order of adding."""

    def __init__(self, name: str, limit: int | None) -> None:
        self._name, self._limit = name, limit
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._times, self._waits, self._offsets = array("d"), array("q"), array("q")
        self._flushes: list[float] = []
        self._earliest: list[float] = []  # A heap of negated times, kept only under a limit.

    def __len__(self) -> int:
        return len(self._times if self._limit is None else self._earliest)

    def wants(self, time: float) -> bool:
        return len(self._earliest) != self._limit or time < -self._earliest[0]

    def add(self, time: float, request: Request) -> None:
        if not self.wants(time):
            return
        if self._limit is not None:
            push = heapq.heappush if len(self._earliest) < self._limit else heapq.heappushpop
            push(self._earliest, -time)
        self._times.append(time)
        self._waits.append(request.waited)
        self._offsets.append(self._file.tell())
        ids = request.ids.astype(np.min_scalar_type(request.ids.max()))
        pickle.dump((ids.tobytes(), ids.dtype.char, *request[1:]), self._file)

    def add_flush(self, time: float) -> None:
        self._flushes.append(time)

    def entries(self, block_size: int, waiting: bool) -> Iterator[Entry]:
        """All tokens of a block are its id, so different blocks differ from their first token."""
        for index, flush, waits in self._events(waiting):
            if self._file.closed:
                raise ClosedError(f"the trace {self._name} is closed: open a new Trace")
            self._file.seek(self._offsets[index])
            ids, dtype, *rest = pickle.load(self._file)
            request = Request(np.frombuffer(ids, dtype).astype(np.int64), *rest)
            end = (split := request.prompt_length) + request.answer_length
            tokens = request.ids.repeat(min(request.block_size or block_size, end))
            if len(tokens) < end:
                tokens = np.pad(tokens, (0, end - len(tokens)), "edge")
            hints = request.priority, request.keep, bool(flush), request.overlap, bool(waits)
            yield Entry(tokens[:split], tokens[split:end], request.namespace, *hints)

    def close(self) -> None:
        self._file.close()

    def _events(self, waiting: bool) -> Iterator[tuple[int, int, bool]]:
        """Each request's index, the flushes just before, and whether it only begins to wait."""
        served = np.argsort(self._times, kind="stable")[: self._limit]
        times, waits = np.take(self._times, served), np.take(self._waits, served)
        queued = np.flatnonzero(waits * waiting)
        times = np.concatenate([times, times[queued] - waits[queued] - 0.5])
        order = np.argsort(times, kind="stable")
        flushes = np.searchsorted(sorted(self._flushes), times[order], "right")
        indices = np.concatenate([served, served[queued]])[order]
        return zip(indices, np.diff(flushes, prepend=flushes[0]), order >= len(served), strict=True)
