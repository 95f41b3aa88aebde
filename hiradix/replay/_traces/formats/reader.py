"""What a format has to provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

from hiradix.replay._traces.json import Found
from hiradix.replay._traces.records import Record
from hiradix.replay._traces.spool import Request
from hiradix.replay._traces.tokenizer import Tokenizer
from hiradix.replay._traces.warnings import Warnings


class Flush(NamedTuple):
    delay: float = 0


class Reader(ABC):
    """Reads all records of one trace. A bad one raises `ValueError` with the cause."""

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]
    """A first record with one of these is of this format."""
    expects_order: ClassVar[bool] = True
    """A time that goes back gets a warning."""
    keeps_order: ClassVar[bool] = False
    """A file's requests are not sorted by time."""

    path: Path
    line: int
    """Where the record in hand is."""

    def __init__(self, block_size: int | None, tokenizer: Tokenizer, warnings: Warnings) -> None:
        self._given, self._tokenizer, self._warnings = block_size, tokenizer, warnings
        self.header: Record | None = None
        self.block_sizes = range(0)
        """Those that the trace may have, as far as it has been read."""

    @classmethod
    def matches(cls, record: Record) -> bool:
        return any(record.get(key) is not None for key in cls.keys)

    @property
    def settled(self) -> bool:
        """Records past the limit have nothing more to tell."""
        return len(self.block_sizes) == 1

    def mend(self, records: Iterator[Found]) -> Iterator[Found]:
        """A file's records, without the damage that the format allows."""
        return records

    @abstractmethod
    def time(self, record: Record) -> float | None:
        """In any unit, as times only put requests in order. Called once, before `requests`."""

    @abstractmethod
    def requests(self, record: Record) -> Iterator[Request | Flush]: ...

    def finish(self) -> None:
        """Called after the last record."""
        return

    def _warn(self, cause: str, *, kind: str = "") -> None:
        self._warnings.add(cause, self.path, self.line, kind=kind)

    def _skip_empty_prompt(self) -> None:
        self._warn("a request with an empty prompt is left out")

    def _state_block_size(self, size: int) -> None:
        """For formats that say what theirs is. The first is the trace's."""
        if self._given not in (None, size):
            raise ValueError(f"its block size is {size}, but --block-size gives {self._given}")
        self.block_sizes = self.block_sizes or range(size, size + 1)
