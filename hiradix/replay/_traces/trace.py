"""A checked trace, and its requests as tokens."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, Self

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import Tokens
from hiradix._base.options import one_of
from hiradix._base.units import whole_number
from hiradix.replay._traces.files import files_of
from hiradix.replay._traces.formats import FORMATS, READERS, format_of, unlike
from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.parsing import BadLine, Found, read_records
from hiradix.replay._traces.places import Place, TraceError, Warnings
from hiradix.replay._traces.spool import Entry, Spool
from hiradix.replay._traces.tokenizer import Tokenizer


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
        if format is not None:
            one_of(format, FORMATS, "the format")
        if block_size is not None:
            block_size = whole_number(block_size, "the block size", 1)
        if limit is not None:
            limit = whole_number(limit, "the limit", 1)
        self.path, self.name = paths[0], _label(paths)
        self._spool, self._warnings = Spool(str(Place(self.path)), limit, progress), Warnings()
        try:
            reader = self._read(paths, format, Tokenizer(tokenizer), block_size)
        except BaseException:
            self.close()
            raise
        self.format, self.block_size = reader.name, reader.block_sizes[0]
        self.header: dict[str, Any] | None = reader.header
        self.warnings = self._warnings.sentences()
        self.first_unordered = reader.first_unordered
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

    def _read(
        self, paths: list[Path], format: str | None, tokenizer: Tokenizer, block_size: int | None
    ) -> Reader:
        """Fills the spool, through the reader that the first record or the `format` chooses."""
        reader = None
        for file in [file for path in paths for file in files_of(path, self._warnings)]:
            with closing(read_records(file)) as records:
                if (first := next(records, None)) is None:
                    continue
                if reader is None:
                    place, record = first
                    with place.blamed():
                        kind = READERS[format] if format else format_of(record)
                    reader = kind(self._spool, self._warnings, tokenizer, block_size)
                _read_file(reader, chain([first], records))
        if reader is None or not self._spool:
            cause = "it has no requests" if len(paths) == 1 else "none of the files has a request"
            raise TraceError(self.path, None, "; ".join([cause, *self._warnings.sentences()]))
        with Place(self.path).blamed():
            reader.finish()
        return reader


def _label(paths: list[Path]) -> str:
    first = str(Place(Path(Path(os.path.abspath(paths[0])).name)))
    return first if len(paths) == 1 else f"{first} and {len(paths) - 1} more"


def _read_file(reader: Reader, records: Iterator[Found]) -> None:
    for place, record in reader.start_file(records):
        if isinstance(record, BadLine):
            raise place.error(record.cause)
        try:
            reader.read(place, record)
        except ValueError as error:
            raise place.error(f"{error}{unlike(reader, record)}") from None
        if reader.can_skip_rest_of_file():
            return
