"""The records of a JSON array, or of objects that follow one another, as ijson streams them."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

import ijson  # type: ignore[import-untyped]

from hiradix.replay._traces.lines import TextFile, TraceError
from hiradix.replay._traces.nesting import TOO_MANY_DIGITS, Nesting
from hiradix.replay._traces.records import Record, from_pairs, show

_PIECE = 1 << 18


class _Pairs:
    """An object as ijson builds it. Unlike a dict, it keeps a key that appears twice."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, Any]] = []

    def __setitem__(self, key: str, value: Any) -> None:
        self.pairs.append((key, value))


class Document:
    """A file that is not JSON Lines, whose `start` has been read already.

    A record may have `limit` characters. ijson tells no positions, so the count leaves out the
    piece in which the record before it ended.
    """

    def __init__(self, text: TextFile, start: str, limit: int) -> None:
        self._text, self._limit, self._is_array = text, limit, start.lstrip().startswith("[")
        self._buffer, self._at = start, 0
        self._nesting = Nesting(depth=-self._is_array)
        self._records = self._characters = 0

    def records(self) -> Iterator[Record]:
        # `use_float` is left off, as it would refuse hashes of 64 bits.
        prefix, several = ("item", False) if self._is_array else ("", True)
        values = ijson.items(self, prefix, _Pairs, _PIECE, multiple_values=several)
        try:
            for value in map(_plain, values):
                if not isinstance(value, dict):
                    raise self._error(f"expected a JSON object, got {show(value)}")
                self._records, self._characters = self._records + 1, 0
                yield value
        except ijson.JSONError as error:
            raise self._error(f"not valid JSON ({_cause(error.args[0])})") from None
        except InvalidOperation:
            raise self._error(TOO_MANY_DIGITS) from None
        except UnicodeDecodeError as error:
            if error.encoding != "utf-8":  # The fault is in the file's bytes, not in an escape.
                raise
            raise self._error("its text has half of a surrogate pair: use JSON Lines") from None

    def read(self, size: int) -> bytes:
        """Gives ijson up to `size` characters. They stop at a limit, so its record is known."""
        if self._characters > self._limit:
            raise self._error(f"longer than {self._limit:,} characters")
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
                    raise self._error(str(error)) from None
        self._at, self._characters = self._at + size, self._characters + size
        return piece

    def _error(self, cause: str) -> TraceError:
        return TraceError(self._text.path, None, f"record {self._records + 1}: {cause}")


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
