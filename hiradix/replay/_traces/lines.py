"""The text of a plain or compressed file, read in bounded memory."""

from __future__ import annotations

import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hiradix._base.errors import InvalidArgumentError

STDIN = Path("-")
MAX_LINE = 1 << 24
MAX_BLANK_LINES = 100_000
_BLANKS_PER_LINE = 10  # More blank lines that each filled one allows.
MAX_EXPANSION = 1000
_ANY_EXPANSION = 32 << 20  # Up to this much text is quick to read, however well it was packed.

_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"PK\x03\x04": "zip",
    b"PAR1": "Parquet",
}


class TraceError(InvalidArgumentError):
    """A trace cannot be read. `line` counts from 1, and is None if no one line is at fault."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path, self.line, self.cause = path, line, cause

    def __str__(self) -> str:
        return f"{place(self.path, self.line)}: {self.cause}"


def place(path: Path, line: int | None = None) -> str:
    name = "standard input" if path == STDIN else str(path)
    name = name if name.isprintable() else repr(name)
    return name if line is None else f"{name}, line {line}"


class _Counted(io.RawIOBase):
    """Counts what is read, since a pipe has no `tell`."""

    def __init__(self, source: Any) -> None:
        self._source, self.bytes = source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._source.readinto(buffer)
        self.bytes += size
        return size


class _Xz(io.RawIOBase):
    """`lzma.LZMAFile` stops without a word at padding, or at a damaged stream after the first."""

    def __init__(self, source: io.BufferedReader[Any]) -> None:
        self._source, self._stream = source, lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = b""
        while not text:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._source.read1()):
                        return 0
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._stream.needs_input and not (packed := self._source.read1()):
                raise EOFError
            text = self._stream.decompress(packed, len(buffer))
        buffer[: len(text)] = text
        return len(text)


class Text:
    """An open file. Its content tells how it is compressed, not its name."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        self.line = 0
        """The line that is being read."""
        self._source = _Counted(file)
        self._text = _as_text(path, io.BufferedReader(self._source))
        self._characters = 0

    def lines(self) -> Iterator[str]:
        """Each line that is not blank. One that is `too_long` is cut off."""
        blanks_left = MAX_BLANK_LINES
        while True:
            self.line += 1
            if not (line := self._counted(self._text.readline(MAX_LINE + 1))):
                return
            # Files that were joined with `cat` have byte-order marks in the middle.
            if too_long(line) or (line := line.removeprefix("\ufeff")).strip():
                blanks_left += _BLANKS_PER_LINE
                yield line
            elif (blanks_left := blanks_left - 1) < 0:
                raise TraceError(self.path, self.line, f"over {MAX_BLANK_LINES:,} blank lines")

    def read(self, characters: int) -> str:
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
def open_text(path: Path) -> Iterator[Text]:
    """Turns whatever goes wrong with the file into a `TraceError`."""
    text = None
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            yield (text := Text(path, file))
        return
    except EOFError:
        cause = "the compressed file is cut short"
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        cause = f"the compressed file is damaged ({error})"
    except UnicodeDecodeError as error:
        cause = f"not valid {error.encoding} ({error.reason})"
    except OSError as error:
        cause = error.strerror or str(error)
    raise TraceError(path, None if text is None else text.line, cause)


def _as_text(path: Path, raw: io.BufferedReader[Any]) -> io.TextIOWrapper:
    stream: Any = raw
    if raw.peek(6).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif raw.peek(6).startswith(b"\xfd7zXZ\0"):
        stream = io.BufferedReader(_Xz(raw))
    head = stream.peek(6)
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise TraceError(
                path, None, f"a {name} file; give JSON or JSON Lines: plain, .gz or .xz"
            )
    # A stray byte is harmless in a key that is ignored. The tokenizer refuses it in a prompt.
    return io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape")
