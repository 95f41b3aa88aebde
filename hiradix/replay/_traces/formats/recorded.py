"""The trace that a live cache records. See docs/recording.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hiradix._planner.recording.file import VERSION
from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.parsing import BadLine, Found, parse_line
from hiradix.replay._traces.records import Record, bounded, integer, integers, need, optional, show
from hiradix.replay._traces.spool import StoredRequest

_KEY = "hiradix_trace"
_CUT = "the last line of a run is cut short and left out"
_MAX_ORDER = 1 << 40  # Times are floats, and must stay exact over many runs.


class RecordedReader(Reader):
    """Reads a recording. A request's time is its `order`, counted on from all earlier runs."""

    name, keys, expects_order = "recorded", (_KEY,), False
    _size = 0
    """The block size of the present run."""
    _start = _end = 0
    """The present run's requests have times from `_start` to just before `_end`."""

    def start_file(self, records: Iterator[Found]) -> Iterator[Found]:
        """Leaves out a run's last line if it is cut short, but not a header that follows on it."""
        held = None  # A bad line ends the reading, unless the next line shows that it ended a run.
        for place, record in super().start_file(records):
            if held is not None:
                if isinstance(record, BadLine) or _KEY not in record:
                    break
                self._warnings.add(_CUT, held[0])
                held = None
            if not isinstance(record, BadLine) or not record.text.startswith("{"):
                yield place, record
            elif (header := record.text.rfind(f'{{"{_KEY}"')) > 0:
                self._warnings.add(_CUT, place)
                yield place, parse_line(record.text[header:])
            elif record.text.endswith("\n"):
                held = place, record
            else:
                self._warnings.add(_CUT, place)
        if held is not None:
            yield held

    def _time_of(self, record: Record) -> float:
        if _KEY in record:
            self._start_run(record)
            return self._start - 1
        if self.header is None:
            raise ValueError(f"a recorded trace begins with a header, which has {_KEY}")
        time = self._start + bounded(record, "order", 0, _MAX_ORDER)
        self._end = max(self._end, time + 1)
        return time

    def _add_requests(self, record: Record) -> None:
        if _KEY in record or optional(record, "flush", False):
            self._spool.add_flush(self._time)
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
        request = StoredRequest(
            tokens, prompt, answer, self._size, None, priority, keep, overlap, waited
        )
        self._spool.add(self._time, request)

    def _start_run(self, header: Record) -> None:
        if integer(version := header[_KEY], _KEY) != VERSION:
            raise ValueError(
                f"it was recorded in version {show(version)} of the format, and this hiradix "
                f"reads only version {VERSION}"
            )
        self._size = bounded(header, "block_size", 1)
        self._note_block_size(self._size)
        self.header = self.header or header
        if optional(header, "setting", dict[str, Any]()) != (self.header.get("setting") or {}):
            self._warn("this run had another setting than the first, which is the one reported")
        self._start = self._end = self._end + 1
