"""Requests wait in a temporary file, and come back in the order of their times."""

from __future__ import annotations

import heapq
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hiradix._base.errors import ClosedError
from hiradix._base.keys import Namespace, Tokens


class Entry(NamedTuple):
    """One request of a trace, whatever its format."""

    prompt: Tokens
    answer: Tokens
    """The answer is cached as generated text. It is empty if the record has none."""
    namespace: Namespace | None
    priority: int = 0
    keep: bool = True
    flush: bool = False
    """Whether the cache was flushed before this request."""
    overlap: int = 0
    """How many later requests were admitted while this one ran."""
    waiting: bool = False
    """Whether the request only joins the queue here. It comes again when it is admitted."""


class StoredRequest(NamedTuple):
    """An `Entry` as the spool stores it, with one id for each block of its prompt and answer."""

    ids: Tokens
    """If the ids cover too few tokens, the last one is repeated to the end."""
    prompt_length: int
    answer_length: int = 0
    block_size: int | None = 1
    """The tokens for each id, or None if that is known only at the end of the trace."""
    namespace: Namespace | None = None
    priority: int = 0
    keep: bool = True
    overlap: int = 0
    waited: int = 0
    """How many admissions and flushes took place while the request was queued."""


class Spool:
    """Holds the `limit` earliest requests. Equal times keep the order of adding."""

    def __init__(self, name: str, limit: int | None, progress: Callable[[], object] | None) -> None:
        self._name, self._limit, self._progress = name, limit, progress
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._times, self._waits, self._offsets = array("d"), array("q"), array("q")
        self._flushes: list[float] = []
        self._earliest: list[float] = []  # A heap of negated times, kept only under a limit.

    def __len__(self) -> int:
        return len(self._times if self._limit is None else self._earliest)

    def wants(self, time: float) -> bool:
        return len(self._earliest) != self._limit or time < -self._earliest[0]

    def add(self, time: float, request: StoredRequest) -> None:
        if self._progress is not None:
            self._progress()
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
        """Yields the requests in order. Every token of a block is the block's id."""
        for index, flush, waits in self._events(waiting):
            if self._file.closed:
                raise ClosedError(f"the trace {self._name} is closed: open a new Trace")
            self._file.seek(self._offsets[index])
            ids, dtype, *rest = pickle.load(self._file)
            request = StoredRequest(np.frombuffer(ids, dtype).astype(np.int64), *rest)
            end = (split := request.prompt_length) + request.answer_length
            tokens = request.ids.repeat(min(request.block_size or block_size, end))
            if len(tokens) < end:
                tokens = np.pad(tokens, (0, end - len(tokens)), "edge")
            hints = request.priority, request.keep, bool(flush), request.overlap, bool(waits)
            yield Entry(tokens[:split], tokens[split:end], request.namespace, *hints)

    def close(self) -> None:
        self._file.close()

    def _events(self, waiting: bool) -> Iterator[tuple[int, int, bool]]:
        """Yields each request's index, the flushes just before it, and whether it only arrives."""
        served = np.argsort(self._times, kind="stable")[: self._limit]
        times, waits = np.take(self._times, served), np.take(self._waits, served)
        queued = np.flatnonzero(waits * waiting)
        times = np.concatenate([times, times[queued] - waits[queued] - 0.5])
        order = np.argsort(times, kind="stable")
        flushes = np.searchsorted(sorted(self._flushes), times[order], "right")
        indices = np.concatenate([served, served[queued]])[order]
        return zip(indices, np.diff(flushes, prepend=flushes[0]), order >= len(served), strict=True)
