"""The trace that a live cache records. See docs/recording.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hiradix._planner.recording.file import VERSION
from hiradix.replay._traces.formats.reader import Flush, Reader
from hiradix.replay._traces.json import BadLine, Found, parse_line
from hiradix.replay._traces.records import (
    Record,
    bounded,
    integer,
    integers,
    need,
    optional,
    show,
)
from hiradix.replay._traces.spool import StoredRequest

_KEY = "hiradix_trace"
_MAX_ORDER = 1 << 40  # Times are floats, and must stay exact over many runs.


class RecordedReader(Reader):
    """Reads a recording. A request's time is its `order`, counted on from all earlier runs."""

    name, keys, expects_order = "recorded", (_KEY,), False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._size = self._start = self._end = 0

    def mend(self, records: Iterator[Found]) -> Iterator[Found]:
        """Leaves out a run's last line if it is cut short, but not a header that follows on it."""
        held = None
        for found in records:
            if held is not None:
                if isinstance(found.record, BadLine) or _KEY not in found.record:
                    break
                self._skip(held)
                held = None
            if not isinstance(bad := found.record, BadLine) or not bad.text.startswith("{"):
                yield found
            elif (header := bad.text.rfind(f'{{"{_KEY}"')) > 0:
                self._skip(found)
                yield found._replace(record=parse_line(bad.text[header:]))
            elif bad.text.endswith("\n"):
                held = found
            else:
                self._skip(found)
        if held is not None:
            yield held

    def time(self, record: Record) -> float:
        if _KEY in record:
            self._start_run(record)
            return self._start - 1
        if self.header is None:
            raise ValueError(f"a recorded trace begins with a header, which has {_KEY}")
        time = self._start + bounded(record, "order", 0, _MAX_ORDER)
        self._end = max(self._end, time + 1)
        return time

    def requests(self, record: Record) -> Iterator[StoredRequest | Flush]:
        if _KEY in record or optional(record, "flush", False):
            yield Flush()
            return
        prompt, answer = bounded(record, "input_length", 1), bounded(record, "output_length", 0)
        ids = integers(need(record, "hash_ids"), "hash_ids")
        if len(ids) != (blocks := (prompt + answer) // self._size):
            raise ValueError(
                f"{prompt + answer:,} tokens have {blocks:,} whole blocks of {self._size}, "
                f"but there are {len(ids):,} hash_ids"
            )
        priority = bounded(record, "priority", 0, 2**63, default=0)
        overlap = bounded(record, "overlap", 0, 2**63, default=0)
        waited = bounded(record, "waited", 0, bounded(record, "order", 0, _MAX_ORDER), default=0)
        tokens = self._ids.with_rest(self._ids.as_tokens(ids))
        keep = optional(record, "keep", True)
        yield StoredRequest(
            tokens, prompt, answer, self._size, None, priority, keep, 0, overlap, waited
        )

    def _start_run(self, header: Record) -> None:
        if integer(version := header[_KEY], _KEY) != VERSION:
            raise ValueError(
                f"it was recorded in version {show(version)} of the format, and this hiradix "
                f"reads only version {VERSION}"
            )
        self._size = bounded(header, "block_size", 1)
        self._state_block_size(self._size)
        self.header = self.header or header
        if optional(header, "setting", dict[str, Any]()) != (self.header.get("setting") or {}):
            self._warn("this run had another setting than the first, which is the one reported")
        self._start = self._end = self._end + 1

    def _skip(self, cut: Found) -> None:
        self._warnings.add("the last line of a run is cut short and left out", self.path, cut)
