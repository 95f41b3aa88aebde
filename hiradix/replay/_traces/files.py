"""Finds a trace's files, plain or compressed, and reads their text in bounded memory."""

from __future__ import annotations

import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hiradix.replay._traces.places import STDIN, Place, TraceError, Warnings

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".gz", ".xz")
MAX_LINE = 1 << 24
MAX_BLANK_LINES = 100_000
_BLANKS_PER_LINE = 10  # Each line with a record allows so many more blank ones.
MAX_EXPANSION = 1000
_ANY_EXPANSION = 32 << 20  # Up to this much text is quick to read, however well it was packed.


class _Counted(io.RawIOBase):
    """Counts the bytes that are read from a file, since a pipe has no `tell`."""

    def __init__(self, source: Any) -> None:
        self._source, self.bytes = source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._source.readinto(buffer)
        self.bytes += size
        return size


class TextFile:
    """An open trace file, which is unpacked and decoded as it is read."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        self.line: int | None = None
        """The line that is being read, or None if the file is not read by lines."""
        self._source = _Counted(file)
        self._text = _as_text(io.BufferedReader(self._source))
        self._characters = 0

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line that is not blank, with its number. One that is `too_long` is cut."""
        blanks_left, self.line = MAX_BLANK_LINES, 1
        while line := self._counted(self._text.readline(MAX_LINE + 1)):
            # Files that were joined with `cat` have byte-order marks in the middle.
            if too_long(line) or (line := line.removeprefix("\ufeff")).strip():
                blanks_left += _BLANKS_PER_LINE
                yield self.line, line
            elif (blanks_left := blanks_left - 1) < 0:
                raise TraceError(self.path, self.line, f"over {MAX_BLANK_LINES:,} blank lines")
            self.line += 1

    def read(self, characters: int) -> str:
        self.line = None
        return self._counted(self._text.read(characters))

    def _counted(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > max(_ANY_EXPANSION, MAX_EXPANSION * self._source.bytes):
            cause = f"the file unpacks to over {MAX_EXPANSION:,} times its size"
            raise TraceError(self.path, self.line, f"{cause}; if that is right, unpack it first")
        return text


def too_long(line: str) -> bool:
    return len(line) > MAX_LINE and not line.endswith("\n")


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """Opens a file or standard input, and turns whatever goes wrong with it into a `TraceError`."""
    text = None
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            yield (text := TextFile(path, file))
        return
    except EOFError:
        cause = "the compressed file is cut short"
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        cause = f"the compressed file is damaged, or has other bytes after its end ({error})"
    except UnicodeDecodeError as error:
        cause = f"not valid {error.encoding} ({error.reason})"
    except OSError as error:
        cause = error.strerror or str(error)
    raise TraceError(path, None if text is None else text.line, cause)


def _as_text(raw: io.BufferedReader[Any]) -> io.TextIOWrapper:
    """The first bytes choose the opener, since a pipe has no name to go by."""
    stream: Any = raw
    if raw.peek(6).startswith(b"\x1f\x8b"):
        stream = gzip.open(raw)  # noqa: SIM115
    elif raw.peek(6).startswith(b"\xfd7zXZ\0"):
        stream = lzma.open(raw)  # noqa: SIM115
        # By default, lzma takes a damaged stream after the first for the end of the file.
        stream._buffer.raw._trailing_error = ()  # noqa: SLF001
    # A stray byte is harmless in a key that is ignored. The tokenizer refuses it in a prompt.
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")


def files_of(path: Path, warnings: Warnings) -> list[Path]:
    """Returns the files that a path stands for, in the order of reading."""
    if path == STDIN or not os.path.isdir(path):
        return [path]
    files = []
    for file in sorted(_walk(path), key=_natural):
        # Any suffix counts, for rotated logs such as requests.jsonl.1.
        if any(suffix.lower().startswith(_SUFFIXES) for suffix in file.suffixes):
            files.append(file)
        else:
            warnings.add("left out, as its name is not that of a JSON file", Place(file))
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
