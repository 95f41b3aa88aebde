"""A checked trace, and its prompts as tokens."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hiradix._errors import ClosedError
from hiradix._keys import Tokens
from hiradix._units import whole_number
from hiradix.replay._entry import Entry
from hiradix.replay._lines import TraceError, read_lines
from hiradix.replay._records import MAX_TOKENS, Record, parse_record

FORMATS = ("mooncake", "openai", "sharegpt", "tokens", "text", "kv-cache-tester", "recorded")
_RENAMED = 1 << 62


class Trace:
    """The first `limit` requests of a Mooncake-format file. Raises `TraceError`.

    The file is read once, here, so a bad line is found before a long replay and a pipe works.
    The ids wait in a temporary file, and iterating gives each prompt's tokens, as often as needed.
    `progress` is called for each request that is read.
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
        first = path if isinstance(path, str | os.PathLike) else path[0]
        self.path = Path("/dev/stdin" if first == "-" else first)
        self.name, self.format = self.path.name, "mooncake"
        self.header: dict[str, Any] | None = None
        self.warnings: list[str] = []
        self._requests = 0
        self.first_unordered: int | None = None
        """The first line whose timestamp is earlier than the one before it."""
        self._given = None if block_size is None else whole_number(block_size, "the block size", 1)
        self._sizes = range(1, MAX_TOKENS + 1) if block_size is None else _only(block_size)
        self._renamed: dict[bytes, int] = {}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._read(math.inf if limit is None else whole_number(limit, "the limit", 1), progress)
        except BaseException:
            self.close()
            raise
        self.block_size = self._sizes[0]
        if self.first_unordered is not None:
            self.warnings.append(
                f"{self.path}: the timestamp of line {self.first_unordered} goes back in time; "
                "requests are replayed in the file's order"
            )

    def __len__(self) -> int:
        return self._requests

    def __iter__(self) -> Iterator[Tokens]:
        """All tokens of a block are its id, so different blocks differ from their first token."""
        offset = 0
        for _ in range(self._requests):
            if self._spool.closed:
                raise ClosedError(f"the trace {self.path} is closed: open a new Trace")
            self._spool.seek(offset)
            length = int(np.frombuffer(self._spool.read(8), np.int64)[0])
            ids = np.frombuffer(self._spool.read(8 * -(-length // self.block_size)), np.int64)
            offset += 8 + ids.nbytes
            yield ids.repeat(min(self.block_size, length))[:length]

    def entries(self) -> Iterator[Entry]:
        return (Entry(prompt, prompt[:0], None) for prompt in self)

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, limit: float, progress: Callable[[], object] | None) -> None:
        latest = -math.inf
        with closing(read_lines(self.path)) as lines:
            for number, line in lines:
                try:
                    record = parse_record(line)
                    self._narrow(record)
                except ValueError as error:
                    raise TraceError(self.path, number, str(error)) from None
                if self._requests < limit:
                    self._spool.write(np.int64(record.length).tobytes())
                    self._spool.write(self._as_tokens(record.ids).tobytes())
                    self._requests += 1
                    if record.timestamp is not None:
                        if record.timestamp < latest:
                            self.first_unordered = self.first_unordered or number
                        latest = record.timestamp
                if progress is not None:
                    progress()
                # Lines past the limit are read only to settle the block size.
                if self._requests == limit and len(self._sizes) == 1:
                    break
        if not self._requests:
            raise TraceError(self.path, None, "it has no requests")
        if len(self._sizes) > 1:
            cause = f"its lines fit {_describe(self._sizes)}: choose with --block-size"
            raise TraceError(self.path, None, cause)

    def _narrow(self, record: Record) -> None:
        """Keep the block sizes at which the ids cover the prompt, with no id to spare."""
        length, ids = record.length, len(record.ids)
        least = -(-length // ids)
        fitting = range(least, (length - 1) // (ids - 1) + 1 if ids > 1 else MAX_TOKENS + 1)
        known = self._sizes
        self._sizes = range(max(known.start, fitting.start), min(known.stop, fitting.stop))
        if not self._sizes:
            source = "the lines before it fit" if self._given is None else "--block-size gives"
            raise ValueError(
                f"{ids:,} hash_ids for {length:,} tokens fit {_describe(fitting)}, "
                f"but {source} {_describe(known)}"
            )

    def _as_tokens(self, ids: list[int]) -> NDArray[np.int64]:
        """Ids that are no valid tokens, such as 64-bit hashes, get unused ones."""
        if min(ids) < 0 or max(ids) >= _RENAMED:
            names = self._renamed  # By bytes, as large ints can all have the same hash.
            ids = [
                id_ if 0 <= id_ < _RENAMED else names.setdefault(b"%x" % id_, _RENAMED + len(names))
                for id_ in ids
            ]
        return np.array(ids, np.int64)


def _only(size: int) -> range:
    return range(size, size + 1)


def _describe(sizes: range) -> str:
    if len(sizes) < 2:
        return f"a block size of {sizes[0]}" if sizes else "no block size"
    if sizes[-1] == MAX_TOKENS:
        return f"any block size from {sizes[0]}"
    return f"block sizes {sizes[0]} to {sizes[-1]}"
