"""A checked trace, and its requests as tokens."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, Self

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import Tokens
from hiradix._base.units import whole_number
from hiradix.replay._traces.entry import Entry
from hiradix.replay._traces.files import files_of
from hiradix.replay._traces.formats import FORMATS, READERS, recognise, unlike
from hiradix.replay._traces.formats.reader import Flush, Reader
from hiradix.replay._traces.json import BadLine, Found, read_records
from hiradix.replay._traces.lines import TraceError, place
from hiradix.replay._traces.records import Record
from hiradix.replay._traces.spool import Spool
from hiradix.replay._traces.tokenizer import Tokenizer
from hiradix.replay._traces.warnings import Warnings

_OTHER_FILES = "; a trace is JSON or JSON Lines, and plain, gzip or xz"


class Trace:
    """The first `limit` requests of files, folders, or "-" for standard input.

    Each file is read once, here, so a bad record raises `TraceError` before a long replay and a
    pipe works. The requests wait in a temporary file, and can be gone through as often as needed.
    `progress` is called for each request that is read. `tokenizer` is loaded when text needs it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        block_size: int | None = None,
        limit: int | None = None,
        progress: Callable[[], object] | None = None,
        format: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        paths = [Path(p) for p in ([path] if isinstance(path, str | os.PathLike) else path)]
        if not paths:
            raise InvalidArgumentError("a trace needs at least one path")
        if format is not None and format not in FORMATS:
            raise InvalidArgumentError(
                f"the format must be one of {', '.join(FORMATS)}, got {format!r}"
            )
        if block_size is not None:
            block_size = whole_number(block_size, "the block size", 1)
        if limit is not None:
            limit = whole_number(limit, "the limit", 1)
        self.path = paths[0]
        self.name = _label(paths)
        self._spool = Spool(place(self.path), limit)
        try:
            reading = _Reading(self._spool, format, block_size, Tokenizer(tokenizer), progress)
            reader = reading.read(paths)
        except BaseException:
            self.close()
            raise
        self.format, self.block_size = reader.name, reader.block_sizes[0]
        self.header: dict[str, Any] | None = reader.header
        self.warnings = reading.warnings.sentences()
        self.first_unordered = reading.first_unordered
        """The number of the first line or record whose timestamp goes back."""

    def __len__(self) -> int:
        return len(self._spool)

    def __iter__(self) -> Iterator[Tokens]:
        return (entry.prompt for entry in self.entries())

    def entries(self, *, waiting: bool = False) -> Iterator[Entry]:
        """Yields the requests. With `waiting`, one that was queued also comes where it arrived."""
        return self._spool.entries(self.block_size, bool(waiting))

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _label(paths: list[Path]) -> str:
    first = place(Path(Path(os.path.abspath(paths[0])).name))
    return first if len(paths) == 1 else f"{first} and {len(paths) - 1} more"


class _Reading:
    """Passes the files' records to the reader of their format, and its requests to the spool."""

    def __init__(
        self,
        spool: Spool,
        format: str | None,
        block_size: int | None,
        tokenizer: Tokenizer,
        progress: Callable[[], object] | None,
    ) -> None:
        self.warnings = Warnings()
        self.first_unordered: int | None = None
        self._spool, self._format, self._block_size = spool, format, block_size
        self._tokenizer, self._progress = tokenizer, progress
        self._reader: Reader | None = None
        self._time = -math.inf  # A record without a time follows the one that was read before it.

    def read(self, paths: list[Path]) -> Reader:
        for file in [file for path in paths for file in files_of(path, self.warnings)]:
            with closing(read_records(file)) as records:
                if (first := next(records, None)) is not None:
                    self._reader = self._reader or self._choose(file, first)
                    self._read_file(self._reader, file, chain([first], records))
        if self._reader is None or not self._spool:
            cause = "it has no requests" if len(paths) == 1 else "none of the files has a request"
            raise TraceError(paths[0], None, "; ".join([cause, *self.warnings.sentences()]))
        try:
            self._reader.finish()
        except ValueError as error:
            raise TraceError(paths[0], None, str(error)) from None
        return self._reader

    def _choose(self, file: Path, first: Found) -> Reader:
        try:
            kind = READERS[self._format] if self._format else recognise(_whole(first))
            return kind(self._block_size, self._tokenizer, self.warnings)
        except ValueError as error:
            hint = _OTHER_FILES if isinstance(first.record, BadLine) else ""
            raise first.error(file, f"{error}{hint}") from None

    def _read_file(self, reader: Reader, file: Path, records: Iterator[Found]) -> None:
        reader.path, latest = file, -math.inf
        for found in reader.mend(records):
            reader.found = found
            try:
                if (time := reader.time(record := _whole(found))) is not None:
                    if time < latest and reader.expects_order:
                        self._note_unordered(reader)
                    self._time = latest = max(time, latest) if reader.keeps_order else time
                self._add(reader, record)
            except ValueError as error:
                raise found.error(file, f"{error}{unlike(reader, found.record)}") from None
            # A later record may still be an earlier request, unless the times cannot go back.
            in_order = reader.keeps_order or self._time == -math.inf
            if in_order and not self._spool.wants(self._time) and reader.settled:
                return

    def _add(self, reader: Reader, record: Record) -> None:
        if not self._spool.wants(self._time) and reader.settled:
            return  # This saves tokenizing what the limit leaves out.
        for request in reader.requests(record):
            if isinstance(request, Flush):
                self._spool.add_flush(self._time)
                continue
            self._spool.add(self._time + request.delay, request)
            if self._progress is not None:
                self._progress()

    def _note_unordered(self, reader: Reader) -> None:
        self.first_unordered = self.first_unordered or reader.found.number
        order = "the file's order" if reader.keeps_order else "the order of their times"
        cause = f"the timestamp of {reader.found.place} goes back in time"
        self.warnings.add(f"{cause}; requests are replayed in {order}", reader.path, kind="order")


def _whole(found: Found) -> Record:
    if isinstance(found.record, BadLine):
        raise ValueError(found.record.cause)
    return found.record
