"""The records of a file, one at a time: JSON Lines, indented objects, or the items of an array."""

from __future__ import annotations

import json
import re
from collections.abc import Generator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from hiradix.replay._traces.document import Document
from hiradix.replay._traces.lines import MAX_LINE, TraceError, open_text, too_long
from hiradix.replay._traces.nesting import TOO_DEEP, TOO_MANY_DIGITS, too_deep
from hiradix.replay._traces.records import Record, from_pairs

MAX_CONVERSATION = 1 << 27
"""The characters in one record of kv-cache-tester, which lists every block of many prompts."""

_DECODER = json.JSONDecoder(object_pairs_hook=from_pairs)
_CONVERSATION = re.compile(r'"block_size"\s*:.*?"requests"\s*:\s*\[', re.DOTALL)
_HEAD = 1 << 12  # A conversation is recognized within so many characters.


class BadLine(NamedTuple):
    """A line that is no JSON object. The format decides whether that ends the reading."""

    text: str
    cause: str


class Found(NamedTuple):
    """A record, and where it is in its file."""

    record: Record | BadLine
    number: int
    unit: str = "line"
    """What `number` counts: "line" in JSON Lines, and "record" in any other file."""

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def error(self, path: Path, cause: str) -> TraceError:
        if self.unit == "line":
            return TraceError(path, self.number, cause)
        return TraceError(path, None, f"{self.place}: {cause}")


def read_records(path: Path) -> Generator[Found, None, None]:
    with open_text(path) as text:
        if (first := next(lines := text.lines(), None)) is None:
            return
        if _opens_a_document(start := first[1]):
            start += text.read(_HEAD)
            limit = MAX_CONVERSATION if _CONVERSATION.search(start, 0, _HEAD) else MAX_LINE
            for number, record in enumerate(Document(text, start, limit).records(), 1):
                yield Found(record, number, "record")
            return
        for number, line in chain([first], lines):
            if too_long(line):
                raise TraceError(path, number, f"longer than {MAX_LINE:,} characters")
            yield Found(parse_line(line), number)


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
