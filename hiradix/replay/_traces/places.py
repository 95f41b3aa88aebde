"""Places in a trace's files, and the errors and warnings that name them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from hiradix._base.errors import InvalidArgumentError

STDIN = Path("-")


class Place(NamedTuple):
    """A whole file, or with a `number` one line of JSON Lines or one record of any other file."""

    path: Path
    number: int | None = None
    unit: Literal["line", "record"] = "line"

    def __str__(self) -> str:
        name = "standard input" if self.path == STDIN else str(self.path)
        name = name if name.isprintable() else repr(name)
        return name if self.number is None else f"{name}, {self.unit} {self.number}"

    def error(self, cause: str) -> TraceError:
        if self.unit == "line":
            return TraceError(self.path, self.number, cause)
        return TraceError(self.path, None, f"record {self.number}: {cause}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns a `ValueError` into the `TraceError` of this place."""
        try:
            yield
        except ValueError as error:
            raise self.error(str(error)) from None


class TraceError(InvalidArgumentError):
    """A trace cannot be read. `line` counts from 1, and is None if no one line is at fault."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path, self.line, self.cause = path, line, cause

    def __str__(self) -> str:
        return f"{Place(self.path, self.line)}: {self.cause}"


class Warnings:
    """Keeps one sentence for each kind of warning, with its first place and a count."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, cause: str, place: Place, *, kind: str = "") -> None:
        self._first.setdefault(kind or cause, f"{place}: {cause}")
        self._counts[kind or cause] += 1

    def sentences(self) -> list[str]:
        return [
            first + (f" (and {more:,} more like it)" if (more := self._counts[kind] - 1) else "")
            for kind, first in self._first.items()
        ]
