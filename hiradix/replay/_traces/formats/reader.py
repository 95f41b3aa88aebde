"""What the readers of all formats share: the order of requests, and the tokens of block ids."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar

import numpy as np

from hiradix._base.keys import Tokens
from hiradix.replay._traces.parsing import Found
from hiradix.replay._traces.places import Place, Warnings
from hiradix.replay._traces.records import MAX_TOKENS, Record
from hiradix.replay._traces.spool import Spool
from hiradix.replay._traces.tokenizer import Tokenizer

_RENAMED = 1 << 62


class Reader(ABC):
    """Adds a trace's requests to a spool. A bad record raises `ValueError` with the cause."""

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]
    """A trace whose first record has one of these keys is of this format."""
    expects_order: ClassVar[bool] = True
    """Whether a time that goes back gets a warning."""
    keeps_order: ClassVar[bool] = False
    """Whether a file's requests stay in the file's order, whatever their times."""

    header: Record | None = None
    first_unordered: int | None = None
    _place: Place
    """The place of the record that is being read."""

    def __init__(
        self, spool: Spool, warnings: Warnings, tokenizer: Tokenizer, block_size: int | None
    ) -> None:
        self._spool, self._warnings, self._tokenizer = spool, warnings, tokenizer
        self._given_size, self._ids = block_size, _Ids()
        self.block_sizes = range(block_size or 1, (block_size or MAX_TOKENS) + 1)
        """The block sizes that the trace may have, as far as it has been read."""
        self._time = -math.inf  # A record without a time follows the one that was read before it.

    @classmethod
    def matches(cls, record: Record) -> bool:
        return any(record.get(key) is not None for key in cls.keys)

    def start_file(self, records: Iterator[Found]) -> Iterator[Found]:
        """Starts on a file, and returns its records without the damage that the format allows."""
        self._time_in_file = -math.inf
        return records

    def read(self, place: Place, record: Record) -> None:
        self._place = place
        if (time := self._time_of(record)) is not None:
            if time < self._time_in_file and self.expects_order:
                self._note_unordered()
            time = max(time, self._time_in_file) if self.keeps_order else time
            self._time = self._time_in_file = time
        if not self._past_limit():  # This saves tokenizing what the limit leaves out.
            self._add_requests(record)

    def can_skip_rest_of_file(self) -> bool:
        """Whether the limit is reached, and no later record of the file can be an earlier one."""
        return (self.keeps_order or self._time == -math.inf) and self._past_limit()

    def finish(self) -> None:
        """Checks the trace as a whole, after its last record."""
        return

    @abstractmethod
    def _time_of(self, record: Record) -> float | None:
        """Returns a record's time, in any unit. It is called once, before `_add_requests`."""

    @abstractmethod
    def _add_requests(self, record: Record) -> None:
        """Adds the record's requests to the spool, at `_time` or later."""

    def _past_limit(self) -> bool:
        """Whether a record at `_time` is needed neither for the spool nor for the block size."""
        return not self._spool.wants(self._time) and len(self.block_sizes) == 1

    def _note_unordered(self) -> None:
        path, number, unit = self._place
        self.first_unordered = self.first_unordered or number
        order = "the file's order" if self.keeps_order else "the order of their times"
        cause = f"the timestamp of {unit} {number} goes back in time"
        self._warnings.add(f"{cause}; requests are replayed in {order}", Place(path), kind="order")

    def _warn(self, cause: str, *, kind: str = "") -> None:
        self._warnings.add(cause, self._place, kind=kind)

    def _skip_empty_prompt(self) -> None:
        self._warn("a request with an empty prompt is left out")

    def _note_block_size(self, size: int) -> None:
        """Notes a block size that the file states. The first one is that of the trace."""
        if self._given_size not in (None, size):
            raise ValueError(f"its block size is {size}, but --block-size gives {self._given_size}")
        if len(self.block_sizes) > 1:
            self.block_sizes = range(size, size + 1)


class _Ids:
    """Turns the ids of a trace's blocks into tokens, which are equal only for equal ids."""

    def __init__(self) -> None:
        self._renamed: dict[bytes, int] = {}  # Large ints as keys could all have the same hash.
        self._next = _RENAMED

    def as_tokens(self, ids: list[int]) -> Tokens:
        """Returns a token for each id. An id out of range, such as a hash, gets an unused one."""
        with suppress(OverflowError):
            if (tokens := np.frombuffer(array("Q", ids), np.uint64)).max(initial=0) < _RENAMED:
                return tokens.view(np.int64)
        return np.array([i if 0 <= i < _RENAMED else self._rename(i) for i in ids], np.int64)

    def unused(self, count: int) -> int:
        """Reserves `count` tokens that equal no others, and returns the first."""
        self._next += count
        return self._next - count

    def with_rest(self, ids: Tokens) -> Tokens:
        """Adds an id for the tokens past these blocks, which then equal nothing else."""
        return np.append(ids, self.unused(1))

    def _rename(self, id_: int) -> int:
        if (key := b"%x" % id_) not in self._renamed:
            self._renamed[key] = self.unused(1)
        return self._renamed[key]
