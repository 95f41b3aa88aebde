"""The numbered lines of a plain or compressed text file, read in bounded memory."""

from __future__ import annotations

import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Generator
from itertools import count
from pathlib import Path
from typing import Any

from hiradix._errors import InvalidArgumentError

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
        return f"{self.path}{'' if self.line is None else f', line {self.line}'}: {self.cause}"


class _Counted(io.RawIOBase):
    """Counts what is read, since a pipe has no `tell`."""

    def __init__(self, source: io.BufferedReader) -> None:
        self._source, self.bytes = source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._source.readinto(buffer)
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


def read_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank, with its number. The content tells the format, not the name."""
    number = None
    try:
        with path.open("rb") as file:
            source = _Counted(file)
            text = _as_text(path, io.BufferedReader(source))
            characters, blanks_left = 0, MAX_BLANK_LINES
            for number in count(1):
                if not (line := text.readline(MAX_LINE + 1)):
                    return
                characters += len(line)
                if len(line) > MAX_LINE and not line.endswith("\n"):
                    raise TraceError(path, number, f"longer than {MAX_LINE:,} characters")
                if characters > max(_ANY_EXPANSION, MAX_EXPANSION * source.bytes):
                    cause = f"the file unpacks to over {MAX_EXPANSION:,} times its size"
                    raise TraceError(path, number, f"{cause}; if that is right, unpack it first")
                # Files that were joined with `cat` have byte-order marks in the middle.
                if (line := line.removeprefix("\ufeff").rstrip()) != "":
                    blanks_left += _BLANKS_PER_LINE
                    yield number, line
                elif (blanks_left := blanks_left - 1) < 0:
                    raise TraceError(path, number, f"over {MAX_BLANK_LINES:,} blank lines")
    except EOFError:
        raise TraceError(path, number, "the compressed file is cut short") from None
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise TraceError(path, number, f"the compressed file is damaged ({error})") from None
    except OSError as error:
        raise TraceError(path, number, error.strerror or str(error)) from None


def _as_text(path: Path, raw: io.BufferedReader[Any]) -> io.TextIOWrapper:
    stream: Any = raw
    if raw.peek(6).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif raw.peek(6).startswith(b"\xfd7zXZ\0"):
        stream = io.BufferedReader(_Xz(raw))
    head = stream.peek(6)
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise TraceError(path, None, f"a {name} file; give JSON Lines: plain, .gz or .xz")
    encoding = "utf-8"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    # Only numbers are used, so a stray byte either lies in ignored text or breaks the JSON.
    return io.TextIOWrapper(stream, encoding, errors="replace")
