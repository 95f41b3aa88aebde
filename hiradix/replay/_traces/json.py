"""The records of a file, one at a time: JSON Lines, indented objects, or the items of an array."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from hiradix.replay._traces.lines import MAX_LINE, Text, TraceError, open_text, too_long
from hiradix.replay._traces.records import Record, from_pairs

MAX_DEPTH = 64
MAX_CONVERSATION = 1 << 27
"""One record of kv-cache-tester lists every block of a thousand prompts."""

_PIECE = 1 << 20
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_TOO_MANY_DIGITS = "a number has too many digits"
_DECODER = json.JSONDecoder(object_pairs_hook=from_pairs)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')  # Possessive, so an open quote costs one pass.
_BLANK = re.compile(r"[\s\ufeff]*")
_CONVERSATIONS = re.compile(r'"block_size"\s*:.*?"requests"\s*:\s*\[', re.DOTALL)
_HEAD = 1 << 12
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


class BadLine(NamedTuple):
    """A line that is no JSON object. The format decides whether that ends the reading."""

    text: str
    cause: str


class Found(NamedTuple):
    line: int
    record: Record | BadLine
    item: int | None = None
    """Its number in an array, which may be all on one line."""


def read_records(path: Path) -> Generator[Found, None, None]:
    with open_text(path) as text:
        if (first := next(lines := text.lines(), None)) is None:
            return
        if (
            first.lstrip().startswith("[")
            or (first.lstrip().startswith("{") and first.rstrip().endswith(("{", "[", ",")))
            or _CONVERSATIONS.search(first, 0, _HEAD)
        ):
            yield from _Document(text, first).records()
            return
        for line in chain([first], lines):
            if too_long(line):
                raise TraceError(path, text.line, f"longer than {MAX_LINE:,} characters")
            yield Found(text.line, parse_line(line))


def parse_line(line: str) -> Record | BadLine:
    if not (start := line.strip()[:20]).startswith("{"):
        hint = "; for a JSON array, use a file of its own" if start.startswith("[") else ""
        return BadLine(line, f"not one JSON object a line (this one starts with {start!r}{hint})")
    if _too_deep(line):
        return BadLine(line, _TOO_DEEP)
    try:
        record: Record = _DECODER.decode(line.rstrip())
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return BadLine(line, f"not one JSON object a line ({cause})")
    except ValueError:
        return BadLine(line, _TOO_MANY_DIGITS)
    return record


def unquoted(value: Any) -> Any:
    """Logs often hold JSON inside a string. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")) or _too_deep(value):
        return value
    try:
        return _DECODER.decode(value)
    except ValueError:
        return value


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    steps = _DEPTH_STEP[np.frombuffer(_STRING.sub("", text).encode(errors="replace"), np.uint8)]
    return bool(steps[steps != 0].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH)


class _Document:
    """JSON that is not one object a line, decoded from a buffer that moves along the file.

    A streaming parser such as ijson tells no line numbers, and has no limit on a value's size.
    """

    def __init__(self, text: Text, start: str) -> None:
        self._text, self._buffer, self._at = text, start + text.read(_HEAD), 0
        self._limit = (
            MAX_CONVERSATION if _CONVERSATIONS.search(self._buffer, 0, _HEAD) else MAX_LINE
        )

    def records(self) -> Iterator[Found]:
        while start := self._peek():
            if start == "[":
                yield from self._array()
            else:
                yield Found(self._text.line, self._object())

    def _array(self) -> Iterator[Found]:
        self._move(self._at + 1)
        for item in count(1):
            if self._peek() == "]":
                break
            yield Found(self._text.line, self._object(f"record {item}: "), item)
            if (after := self._peek()) == ",":
                self._move(self._at + 1)
            elif after != "]":
                self._unexpected(f"after record {item}: ", "a comma or ]")
        self._move(self._at + 1)

    def _object(self, which: str = "") -> Record:
        if self._peek() != "{":
            self._unexpected(which, "a JSON object")
        too_large = f"{which}longer than {self._limit:,} characters"
        while True:
            try:
                record, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                # The longest word that the buffer's end can cut is an escaped pair of surrogates.
                at_end = error.pos + 12 >= len(self._buffer) or "Unterminated" in error.msg
                if at_end and len(self._buffer) - self._at > self._limit:
                    self._fail(too_large)
                if not (at_end and self._fill()):
                    self._move(error.pos)
                    self._fail(f"{which}not valid JSON ({error.msg.removesuffix(' at')} here)")
            except RecursionError:
                self._fail(which + _TOO_DEEP)
            except ValueError:
                self._fail(which + _TOO_MANY_DIGITS)
        if end - self._at > self._limit:
            self._fail(too_large)
        if _too_deep(self._buffer[self._at : end]):
            self._fail(which + _TOO_DEEP)
        self._move(end)
        return cast(Record, record)

    def _peek(self) -> str:
        """Moves to the next character that is not blank and returns it, or nothing at the end."""
        while True:
            blank = _BLANK.match(self._buffer, self._at)
            assert blank is not None
            self._move(blank.end())
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _fill(self) -> bool:
        """Reads a multiple of what is there, so that decoding a record anew stays linear."""
        held = len(self._buffer) - self._at
        if more := self._text.read(max(_PIECE, min(3 * held, self._limit + 1 - held))):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self._text.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _unexpected(self, which: str, expected: str) -> NoReturn:
        found = self._buffer[self._at : self._at + 20]
        self._fail(f"{which}expected {expected}, got {repr(found) if found else 'the end'}")

    def _fail(self, cause: str) -> NoReturn:
        raise TraceError(self._text.path, self._text.line, cause) from None
