"""What a user should know of a trace that could be read."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from hiradix.replay._traces.lines import place


class Warnings:
    """One sentence for each kind, with the first place and the number of others."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, cause: str, path: Path, line: int | None = None, *, kind: str = "") -> None:
        self._first.setdefault(kind or cause, f"{place(path, line)}: {cause}")
        self._counts[kind or cause] += 1

    def sentences(self) -> list[str]:
        return [
            first + (f" (and {more:,} more like it)" if (more := self._counts[kind] - 1) else "")
            for kind, first in self._first.items()
        ]
