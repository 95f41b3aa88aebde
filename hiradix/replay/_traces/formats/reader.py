"""The base class of the formats' readers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from hiradix.replay._traces.formats.ids import Ids
from hiradix.replay._traces.json import Found
from hiradix.replay._traces.records import Record
from hiradix.replay._traces.spool import StoredRequest
from hiradix.replay._traces.tokenizer import Tokenizer
from hiradix.replay._traces.warnings import Warnings


class Flush:
    """Stands among a record's requests where the cache was emptied."""


class Reader(ABC):
    """Reads all records of one trace. A bad one raises `ValueError` with the cause."""

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]
    """A trace whose first record has one of these keys is of this format."""
    expects_order: ClassVar[bool] = True
    """Whether a time that goes back gets a warning."""
    keeps_order: ClassVar[bool] = False
    """Whether a file's requests stay in the file's order, whatever their times."""

    path: Path
    found: Found
    """The record that is being read, in the file at `path`."""

    def __init__(self, block_size: int | None, tokenizer: Tokenizer, warnings: Warnings) -> None:
        self._given, self._tokenizer, self._warnings = block_size, tokenizer, warnings
        self._ids = Ids()
        self.header: Record | None = None
        self.block_sizes = range(0)
        """The block sizes that the trace may have, as far as it has been read."""

    @classmethod
    def matches(cls, record: Record) -> bool:
        return any(record.get(key) is not None for key in cls.keys)

    @property
    def settled(self) -> bool:
        """Whether the block size is known, so that records past the limit need not be read."""
        return len(self.block_sizes) == 1

    def mend(self, records: Iterator[Found]) -> Iterator[Found]:
        """Returns a file's records without the damage that the format allows."""
        return records

    @abstractmethod
    def time(self, record: Record) -> float | None:
        """Returns a record's time, in any unit. It is called once, before `requests`."""

    @abstractmethod
    def requests(self, record: Record) -> Iterator[StoredRequest | Flush]: ...

    def finish(self) -> None:
        """Checks the trace as a whole, after its last record."""
        return

    def _warn(self, cause: str, *, kind: str = "") -> None:
        self._warnings.add(cause, self.path, self.found, kind=kind)

    def _skip_empty_prompt(self) -> None:
        self._warn("a request with an empty prompt is left out")

    def _state_block_size(self, size: int) -> None:
        """Notes a block size that the file states. The first one is that of the trace."""
        if self._given not in (None, size):
            raise ValueError(f"its block size is {size}, but --block-size gives {self._given}")
        self.block_sizes = self.block_sizes or range(size, size + 1)
