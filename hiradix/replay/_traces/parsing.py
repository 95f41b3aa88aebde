"""The records of a file, one at a time: JSON Lines, indented objects, or the items of an array."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterator
from decimal import Decimal, InvalidOperation
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import ijson  # type: ignore[import-untyped]

from hiradix.replay._traces.files import MAX_LINE, TextFile, open_text, too_long
from hiradix.replay._traces.nesting import TOO_DEEP, TOO_MANY_DIGITS, Nesting, too_deep
from hiradix.replay._traces.places import Place
from hiradix.replay._traces.records import Record, from_pairs, show

MAX_CONVERSATION = 1 << 27
"""The characters in one record of kv-cache-tester, which lists every block of many prompts."""

_DECODER = json.JSONDecoder(object_pairs_hook=from_pairs)
_CONVERSATION = re.compile(r'"block_size"\s*:.*?"requests"\s*:\s*\[', re.DOTALL)
_HEAD = 1 << 12  # A conversation is recognized within so many characters.
_PIECE = 1 << 18


class BadLine(NamedTuple):
    """A line that is no JSON object. The format decides whether that ends the reading."""

    text: str
    cause: str


Found: TypeAlias = tuple[Place, Record | BadLine]


def read_records(path: Path) -> Generator[Found, None, None]:
    with open_text(path) as text:
        if (first := next(lines := text.lines(), None)) is None:
            return
        if _opens_a_document(start := first[1]):
            yield from _Document(text, start + text.read(_HEAD)).records()
            return
        for number, line in chain([first], lines):
            if too_long(line):
                raise Place(path, number).error(f"longer than {MAX_LINE:,} characters")
            yield Place(path, number), parse_line(line)


def parse_line(line: str) -> Record | BadLine:
    if not (start := line.strip()[:20]).startswith("{"):
        hint = "; for a JSON array, use a file of its own" if start.startswith("[") else ""
        return BadLine(line, f"not one JSON object a line (this one starts with {start!r}{hint})")
    if too_deep(line):
        return BadLine(line, TOO_DEEP)
    try:
        record: Record = _DECODER.decode(line.rstrip())
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return BadLine(line, f"not one JSON object a line ({cause})")
    except ValueError:
        return BadLine(line, TOO_MANY_DIGITS)
    return record


def unquoted(value: Any) -> Any:
    """Decodes JSON that a log holds inside a string. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")) or too_deep(value):
        return value
    try:
        return _DECODER.decode(value)
    except ValueError:
        return value


def _opens_a_document(line: str) -> bool:
    """Whether a first line opens an array, an indented object, or a conversation of any length."""
    if (line := line.strip()).startswith("{"):
        return line.endswith(("{", "[", ",")) or bool(_CONVERSATION.search(line, 0, _HEAD))
    return line.startswith("[")


class _Pairs:
    """An object as ijson builds it. Unlike a dict, it keeps a key that appears twice."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, Any]] = []

    def __setitem__(self, key: str, value: Any) -> None:
        self.pairs.append((key, value))


class _Document:
    """A file that is not JSON Lines, whose `start` has been read already.

    ijson tells no positions, so the count of a record's characters leaves out the piece in which
    the record before it ended.
    """

    def __init__(self, text: TextFile, start: str) -> None:
        self._text, self._buffer, self._at = text, start, 0
        self._limit = MAX_CONVERSATION if _CONVERSATION.search(start, 0, _HEAD) else MAX_LINE
        self._is_array = start.lstrip().startswith("[")
        self._nesting = Nesting(depth=-self._is_array)
        self._place, self._characters = Place(text.path, 1, "record"), 0

    def records(self) -> Iterator[Found]:
        # `use_float` is left off, as it would refuse hashes of 64 bits.
        prefix, several = ("item", False) if self._is_array else ("", True)
        values = ijson.items(self, prefix, _Pairs, _PIECE, multiple_values=several)
        try:
            for number, value in enumerate(map(_plain, values), 1):
                if not isinstance(value, dict):
                    raise self._place.error(f"expected a JSON object, got {show(value)}")
                yield self._place, value
                self._place, self._characters = self._place._replace(number=number + 1), 0
        except ijson.JSONError as error:
            raise self._place.error(f"not valid JSON ({_cause(error.args[0])})") from None
        except InvalidOperation:
            raise self._place.error(TOO_MANY_DIGITS) from None
        except UnicodeDecodeError as error:
            if error.encoding != "utf-8":  # The fault is in the file's bytes, not in an escape.
                raise
            cause = "its text has half of a surrogate pair: use JSON Lines"
            raise self._place.error(cause) from None

    def read(self, size: int) -> bytes:
        """Gives ijson up to `size` characters. A piece is halved until it passes no limit, so that
        the records before the fault are still read, and the error names the right one."""
        if self._characters > self._limit:
            raise self._place.error(f"longer than {self._limit:,} characters")
        if self._at == len(self._buffer):
            self._buffer, self._at = self._text.read(size), 0
        size = min(size, len(self._buffer) - self._at, self._limit + 1 - self._characters)
        while True:
            piece = self._buffer[self._at : self._at + size].encode(errors="surrogateescape")
            try:
                self._nesting = self._nesting.after(piece)
                break
            except ValueError as error:
                if not (size := size // 2):
                    raise self._place.error(str(error)) from None
        self._at, self._characters = self._at + size, self._characters + size
        return piece


def _plain(value: Any) -> Any:
    """Turns what ijson has built into what `json` decodes from the same text."""
    if isinstance(value, _Pairs):
        return from_pairs([(key, _plain(item)) for key, item in value.pairs])
    if isinstance(value, list) and not set(map(type, value)) <= {int}:
        return list(map(_plain, value))
    return float(value) if isinstance(value, Decimal) else value


def _cause(message: str | bytes) -> str:
    """Puts ijson's message on one line. Its second line quotes the file, so it may be bytes."""
    text = message.decode(errors="replace") if isinstance(message, bytes) else message
    cause, quoted, *_ = *text.split("\n"), ""
    near = " ".join(quoted.split())
    return cause.rstrip(".") + (f", near {near!r}" if near else "")
