"""The warnings about a trace that could be read."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from hiradix.replay._traces.json import Found
from hiradix.replay._traces.lines import place


class Warnings:
    """Keeps one sentence for each kind of warning, with its first place and a count."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, cause: str, path: Path, found: Found | None = None, *, kind: str = "") -> None:
        where = place(path) if found is None else f"{place(path)}, {found.place}"
        self._first.setdefault(kind or cause, f"{where}: {cause}")
        self._counts[kind or cause] += 1

    def sentences(self) -> list[str]:
        return [
            first + (f" (and {more:,} more like it)" if (more := self._counts[kind] - 1) else "")
            for kind, first in self._first.items()
        ]
