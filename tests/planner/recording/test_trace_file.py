"""A trace's file under restarts, kills, bad paths and bad disks."""

import errno
import gzip
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from recorded import lines, requests_in
from support import assert_idle, prompt, serve, small_cache

from hiradix import InvalidArgumentError
from hiradix._planner.recording import file

TRACE = Path(__file__).with_name("version_1.jsonl").read_bytes()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_PAUSE_SECONDS", 0.005)
    return tmp_path / "trace.jsonl"


def record_one(path):
    with small_cache(record=path) as cache:
        serve(cache, prompt(1, 17))


def test_a_new_trace_is_private_and_an_old_one_keeps_its_mode(path):
    before = os.umask(0)
    try:
        record_one(path)
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    record_one(path)
    assert path.stat().st_mode & 0o777 == 0o640


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


@pytest.mark.parametrize(
    ("old", "kept"),
    [
        (TRACE, TRACE),
        (TRACE[:-1], TRACE),
        (TRACE + b'{"order": 1, "timest', TRACE),
        (TRACE + b'{"hir', TRACE),
        (TRACE[:30], b""),
    ],
    ids=["whole", "no line feed", "cut request", "cut header", "cut first header"],
)
def test_a_new_run_keeps_every_whole_line(old, kept, path):
    path.write_bytes(old)
    record_one(path)
    assert path.read_bytes().startswith(kept)
    header, line = lines(path)[kept.count(b"\n") :]
    assert (header["hiradix_trace"], line["input_length"]) == (1, 17)


@pytest.mark.parametrize(
    "old",
    [
        b"notes\n",
        b"notes",
        b'{"input_length": 5, "hash_ids": [1]}\n',
        b'{"order": 5}',
        TRACE.replace(b": 1,", b": 2,", 1),
        TRACE + b"notes",
        gzip.compress(TRACE, mtime=0),
        b"[" * 100_000 + b"\n",
    ],
    ids=range(8),
)
def test_any_other_file_is_refused_and_left_as_it_is(old, path):
    path.write_bytes(old)
    with pytest.raises(InvalidArgumentError, match="other than a recorded trace"):
        small_cache(record=path)
    assert path.read_bytes() == old


def test_a_path_that_cannot_be_written_is_refused_with_the_cause(path):
    os.mkfifo(path)
    causes = {path: "not a regular", path.parent: "directory", path.parent / "a" / "b": "No such"}
    causes |= dict.fromkeys((True, 3, "", "a\0"), "record must be the path")
    for given, cause in causes.items():
        with pytest.raises(InvalidArgumentError, match=cause):
            small_cache(record=given)


def test_a_cache_that_is_refused_makes_no_file(path):
    with pytest.raises(InvalidArgumentError):
        small_cache(record=path, full=0)
    assert not path.exists()


def test_two_caches_cannot_share_a_file(path):
    with small_cache(record=path), pytest.raises(InvalidArgumentError, match="another cache"):
        small_cache(record=path)


def test_a_full_disk_ends_the_recording_at_a_whole_line_and_nothing_else(path, monkeypatch, caplog):
    write = os.write

    def nearly_full(descriptor, data):
        if os.fstat(descriptor).st_size > size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:20])

    with small_cache(record=path) as cache:
        serve(cache, prompt(1, 17))
        wait_until(lambda: path.read_bytes().count(b"\n") == 2)
        size = path.stat().st_size
        monkeypatch.setattr(file.os, "write", nearly_full)
        serve(cache, prompt(2, 17))
        wait_until(lambda: caplog.records)
        assert [serve(cache, prompt(3, 17)).hit for _ in range(2)] == [0, 16]
        assert_idle(cache)
    (warning,) = caplog.messages
    assert "has stopped: No space left" in warning
    assert path.stat().st_size == size


def test_a_disk_that_hangs_holds_up_no_request_and_bounded_memory(path, monkeypatch, caplog):
    write, awake = os.write, threading.Event()
    monkeypatch.setattr(file, "_BACKLOG_BYTES", 1000)
    monkeypatch.setattr(file.os, "write", lambda *both: awake.wait(60) and write(*both))
    with small_cache(record=path) as cache:
        for _ in range(30):
            cache.acquire(prompt(1, 17)).release()
        assert not path.stat().st_size
        awake.set()
        writer = cache._context.runtime.recorder._file._writer
        wait_until(lambda: writer.written > 1000)
        cache.acquire(prompt(1, 17)).release()
    *early, last = (request["order"] for request in requests_in(path))
    assert 0 < len(early) < 6 and last == 30
    (warning,) = caplog.messages
    assert "too slow" in warning


PROGRAM = """
import os, sys, time
from pathlib import Path
from hiradix._planner.recording.file import TraceFile
trace = TraceFile(path := Path(sys.argv[1]))
trace.write(b'{"hiradix_trace": 1, "block_size": 4}\\n')
if os.fork() == 0:
    sys.exit()
os.wait()
"""


@pytest.mark.parametrize(
    "end", ["", "while not path.stat().st_size: time.sleep(0.01)\nos.kill(os.getpid(), 9)"]
)
def test_lines_are_written_once_without_a_close(end, path):
    subprocess.run([sys.executable, "-c", PROGRAM + end, path], timeout=60)
    assert len(lines(path)) == 1
    record_one(path)  # The lock is gone too.
