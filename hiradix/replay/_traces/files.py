"""The files that a trace's paths stand for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from hiradix.replay._traces.lines import STDIN, TraceError
from hiradix.replay._traces.warnings import Warnings

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".gz", ".xz")


def files_of(path: Path, warnings: Warnings) -> list[Path]:
    if path == STDIN or not os.path.isdir(path):
        return [path]
    files = []
    for file in sorted(_walk(path), key=_natural):
        # Any suffix counts, for rotated logs such as requests.jsonl.1.
        if any(suffix.lower().startswith(_SUFFIXES) for suffix in file.suffixes):
            files.append(file)
        else:
            warnings.add("left out, as its name is not that of a JSON file", file)
    if not files:
        raise TraceError(path, None, f"the folder has no files named {', '.join(_SUFFIXES)}")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise TraceError(Path(error.filename), None, error.strerror or str(error))

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _natural(path: Path) -> tuple[list[str | int], Path]:
    """Returns a key for sorting that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path
