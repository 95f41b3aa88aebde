"""Appends whole lines to a trace, on a thread, so that no request waits for the disk."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import stat
import threading
import weakref
from collections import deque
from pathlib import Path

from hiradix._base.errors import InvalidArgumentError

logger = logging.getLogger("hiradix")

VERSION = 1
# Lines are written this often, which is also what a kill can lose. Waking for each line would cost
# the scheduler the GIL.
_PAUSE_SECONDS = 0.2
_CLOSE_SECONDS = 5
_BACKLOG_BYTES = 64 << 20
_PIECE = 1 << 20  # So many bytes are read at once, and no header is longer.
_HEADER_START, _LINE_START = b'{"hiradix_trace": %d,' % VERSION, b'{"order":'


def for_replica(path: Path, replica: int) -> Path:
    """Return a data-parallel replica's own file, as all replicas are given the same path."""
    return path.parent / f"{path.stem}.dp{replica}{path.suffix}" if replica else path


class TraceFile:
    """A trace's file, locked until it is closed or collected. Only opening it can raise."""

    def __init__(self, path: Path) -> None:
        try:
            self._writer = _Writer(path, _open(path))
        except OSError as error:
            raise InvalidArgumentError(f"cannot record to {path}: {error.strerror}") from None
        self._queued, self._warned = 0, False
        # The thread knows only the writer, so this object can be collected. An exit closes it too.
        self.close = weakref.finalize(self, self._writer.close)

    @property
    def stopped(self) -> bool:
        return self._writer.stopped

    def write(self, line: bytes) -> None:
        """Queue a line, or drop it if too many bytes wait for the disk already."""
        writer = self._writer
        if self._queued - writer.written <= _BACKLOG_BYTES:
            writer.lines.append(line)
            self._queued += len(line)
        elif not self._warned:
            self._warned = True
            logger.warning("hiradix: %s will lack requests, as its disk is too slow", writer.path)


class _Writer:
    """Appends lines on a thread. Only that thread uses the descriptor, so no forked child does."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        self.lines: deque[bytes] = deque()
        self.written, self.stopped = 0, False
        self._closing = threading.Event()
        self._thread = threading.Thread(None, self._run, "hiradix-record", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread is not threading.current_thread():  # Garbage collection may call this.
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        try:
            last = False
            while not last:
                last = self._closing.wait(_PAUSE_SECONDS)
                self._append(b"".join([self.lines.popleft() for _ in range(len(self.lines))]))
        except OSError as error:
            logger.warning("hiradix: recording to %s has stopped: %s", self.path, error.strerror)
            with contextlib.suppress(OSError):  # If this fails, the next run mends the line.
                os.ftruncate(self._descriptor, _end_of_whole_lines(self._descriptor))
        finally:
            self.stopped = True
            with contextlib.suppress(OSError):  # A forked child would keep the lock.
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            with contextlib.suppress(OSError):
                os.close(self._descriptor)

    def _append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        self.written += len(data)


def _open(path: Path) -> int:
    """Open and lock a trace for appending, and return its descriptor.

    A new trace is private, as it shows which requests began alike. An old one keeps its mode.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(0, "it is not a regular file")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(0, "another cache is recording to it. Give each its own file") from None
        except OSError:
            pass  # Some network file systems have no locks.
        _check_and_mend(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _check_and_mend(descriptor: int) -> None:
    """Refuse a file that is no trace, and mend a last line that a kill has cut short."""
    size, whole = os.fstat(descriptor).st_size, _end_of_whole_lines(descriptor)
    header = _parse(os.pread(descriptor, _PIECE, 0).partition(b"\n")[0])
    tail = os.pread(descriptor, min(size - whole, _BACKLOG_BYTES), whole)
    starts = (_HEADER_START, _LINE_START) if whole else (_HEADER_START,)
    tail_is_ours = any(tail.startswith(start) or start.startswith(tail) for start in starts)
    if not tail_is_ours or (whole and header.get("hiradix_trace") != VERSION):
        raise OSError(0, f"it has something other than a recorded trace of version {VERSION}")
    if _parse(tail):  # The last line lacks only its line feed.
        os.write(descriptor, b"\n")
    elif tail:
        os.ftruncate(descriptor, whole)


def _end_of_whole_lines(descriptor: int) -> int:
    """Return the number of bytes up to and including the file's last line feed."""
    for start in reversed(range(0, os.fstat(descriptor).st_size, _PIECE)):
        if (at := os.pread(descriptor, _PIECE, start).rfind(b"\n")) >= 0:
            return start + at + 1
    return 0


def _parse(line: bytes) -> dict[str, object]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
