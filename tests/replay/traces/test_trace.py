import bz2
import gzip
import json
import lzma
import os
import pickle
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hiradix import ClosedError, InvalidArgumentError
from hiradix.replay import Trace, TraceError
from hiradix.replay._traces import files, records

ROWS = [
    {"timestamp": 0, "input_length": 8, "output_length": 3, "hash_ids": [1, 2]},
    {"timestamp": 5, "input_length": 9, "output_length": 0, "hash_ids": [1, 2, 7]},
    {"timestamp": 9, "input_length": 3, "output_length": 1, "hash_ids": [0]},
]
PROMPTS = [[1] * 4 + [2] * 4, [1] * 4 + [2] * 4 + [7], [0] * 3]


def text_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


CLEAN = text_of(ROWS)
FIRST = text_of(ROWS[:1])


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(path, block_size=None, limit=None):
    with Trace(path, block_size=block_size, limit=limit) as trace:
        return [prompt.tolist() for prompt in trace]


SPELLINGS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "joined gzips": b"".join(gzip.compress(text_of([row]).encode("utf-8-sig")) for row in ROWS),
    "joined xzs": b"".join(lzma.compress(text_of([row]).encode()) for row in ROWS),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 in xz": lzma.compress(CLEAN.encode("utf-16")),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n \t\n" + CLEAN.replace("\n", "\n\n"),
    "floats": CLEAN.replace("8", "8.0").replace("7", "0.7e1").replace("3", "3.00"),
    "extra keys": text_of({"a": {"hash_ids": None}, "b": '"[{' * 99} | row for row in ROWS),
    "many shallow lists": text_of(row | {"spans": [[1, 2]] * 200} for row in ROWS),
    "Latin-1 in an extra key": CLEAN.replace("{", '{"user": "Zoë", ').encode("latin-1"),
    "a line separator in an extra key": CLEAN.replace("{", '{"user": "a\u2028b", '),
    "only the needed keys": text_of({k: r[k] for k in ("hash_ids", "input_length")} for r in ROWS),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_prompts(write, name):
    assert read(write(SPELLINGS[name])) == PROMPTS


def changed(**fields):
    return json.dumps(ROWS[0] | fields)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input_length": 8, "hash_ids": [1, 2', "not one JSON object a line .* column 38"),
        (FIRST.strip() * 2, "Extra data"),
        ("[1, 2]", "for a JSON array"),
        ("# a comment", "starts with '# a comment'"),
        ('{"hash_ids": [1]}', "input_length is missing"),
        ('{"input_length": 4}', "hash_ids is missing"),
        ('{"input_length": 4, "hash_ids": [1], "hash_ids": [2]}', "hash_ids appears twice"),
        (changed(input_length=7.5), "input_length must be a whole number, got 7.5"),
        (changed(input_length="8"), "input_length must be a whole number, got '8'"),
        (changed(input_length=True), "input_length must be a whole number, got true"),
        (changed(input_length=float("inf")), "input_length must be a whole number"),
        (changed(input_length=0), "input_length must be from 1"),
        (changed(input_length=records.MAX_TOKENS + 1), "from 1 to 16,777,216"),
        (changed(output_length=-1), "output_length must not be negative"),
        (changed(timestamp=float("nan")), "timestamp must be a number"),
        (changed(hash_ids={"a": 1}), "hash_ids must be a list, got an object"),
        (changed(hash_ids=[]), "0 hash_ids cannot cover"),
        (changed(hash_ids=[1, None]), r"hash_ids\[1\] must be a whole number, got null"),
        (changed(hash_ids=[1, False]), r"hash_ids\[1\] must be a whole number"),
        (changed(hash_ids=[1, 2.0**53]), "too large to be exact"),
        (changed(input_length=20), "block sizes 10 to 19, but the lines before it fit .* 4 to 7"),
        (changed(input_length=4, hash_ids=[1, 2, 3]), "fit no block size"),
        ('{"input_length": ' + "9" * 5000 + "}", "too many digits"),
        ('{"a": ' + "[" * 64 + "]" * 64 + "}", "nested more than 64 deep"),
        ('{"a":' * 1_000_000, "nested more than 64 deep"),
        ('{"a": "' + '[\\"' * 300_000, "Unterminated string"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_gets_its_number_and_cause(write, line, cause):
    with pytest.raises(TraceError, match=f"trace.jsonl, line 3: .*{cause}") as caught:
        Trace(write(f"{FIRST}\n{line}\n{CLEAN}"))
    assert pickle.loads(pickle.dumps(caught.value)).line == 3


def test_values_at_the_limits_are_read(write):
    deep = json.loads("[" * 63 + "]" * 63)
    line = changed(input_length=records.MAX_TOKENS, a=deep).ljust(files.MAX_LINE)
    with Trace(write(line + "\r\n"), block_size=records.MAX_TOKENS // 2) as trace:
        assert len(trace) == 1


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_cut_and_damaged_archives_are_refused(write, compress):
    packed = compress(CLEAN.encode())
    for size in range(6, len(packed)):
        with pytest.raises(TraceError, match="cut short"):
            Trace(write(packed[:size]))
    with pytest.raises(TraceError, match="damaged"):
        Trace(write(packed[:-6] + b"\xff" * 6))
    with pytest.raises(TraceError, match="damaged"):
        Trace(write(packed + b"?" + packed[1:]))


@pytest.mark.parametrize(
    ("unit", "cause"),
    [
        (b"0", "line 1: longer than"),
        (b"\n", "line 100001: over 100,000 blank lines"),
        (FIRST.strip().encode().ljust(65535) + b"\n", "unpacks to over 1,000 times"),
    ],
    ids=["one line", "blank lines", "valid lines"],
)
def test_a_decompression_bomb_is_refused_in_little_memory(write, unit, cause):
    piece = lzma.compress(unit * ((4 << 20) // len(unit)), preset=1)
    path = write(piece * 2048)  # 8 GiB.
    tracemalloc.start()
    try:
        with pytest.raises(TraceError, match=cause):
            Trace(path, block_size=4)
        assert tracemalloc.get_traced_memory()[1] < 4 * files.MAX_LINE
    finally:
        tracemalloc.stop()


def test_what_is_no_trace_is_named(write, tmp_path):
    for path, cause in ((tmp_path / "absent", "No such file"), (tmp_path, "no files")):
        with pytest.raises(TraceError, match=cause):
            Trace(path)
    for content, cause in (
        (b"", "no requests"),
        (b"\n\n", "no requests"),
        (bz2.compress(CLEAN.encode()), "starts with .BZh.* plain, gzip or xz"),
        ((lzma.compress(CLEAN.encode()) + bytes(8)) * 2, "other bytes after its end"),
    ):
        with pytest.raises(TraceError, match=cause):
            Trace(write(content))


def test_the_block_size_is_never_guessed(write):
    with pytest.raises(TraceError, match="block sizes 4 to 7: choose with --block-size"):
        Trace(write(FIRST))
    assert read(write(FIRST), 5) == [[1] * 5 + [2] * 3]
    with pytest.raises(TraceError, match=r"line 2: .* but --block-size gives a block size of 5"):
        Trace(write(CLEAN), block_size=5)
    with pytest.raises(InvalidArgumentError, match="block size must be an integer"):
        Trace(write(CLEAN), block_size=0)


def test_a_limit_reads_on_only_to_settle_the_block_size(write):
    assert read(write(text_of(ROWS[:2]) + "not JSON"), None, 1) == PROMPTS[:1]
    assert read(write(FIRST + "not JSON"), 4, 1) == PROMPTS[:1]
    assert read(write(CLEAN), None, 99) == PROMPTS


def test_a_pipe_can_be_replayed_twice(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[SPELLINGS["xz"]], daemon=True).start()
    with Trace(path) as trace:
        assert [(a.tolist(), b.tolist()) for a, b in zip(trace, trace, strict=True)] == [
            (prompt, prompt) for prompt in PROMPTS
        ]


def test_memory_does_not_grow_with_the_file(write):
    rows = (
        {"input_length": 500, "hash_ids": list(range(i, i + 500))} for i in range(0, 10**5, 500)
    )
    path = write(text_of(rows))
    tracemalloc.start()
    try:
        with Trace(path) as trace:
            assert sum(map(len, trace)) == 10**5
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_progress_is_optional_and_counts_requests(write):
    calls = []
    for progress in (None, lambda: calls.append(1)):
        with Trace(write(CLEAN), progress=progress) as trace:
            assert len(trace) == 3
    assert len(calls) == 3


def test_a_closed_trace_says_so(write):
    with Trace(write(CLEAN)) as trace:
        next(begun := iter(trace))
    for prompts in (trace, begun):
        with pytest.raises(ClosedError, match=r"trace\.jsonl is closed"):
            list(prompts)


def test_the_first_step_back_in_time_is_noted(write):
    with Trace(write(CLEAN)) as ordered, Trace(write(CLEAN * 3)) as unordered:
        assert (ordered.first_unordered, unordered.first_unordered) == (None, 4)


NEAR_EDGES = st.builds(
    lambda sign, power, offset: sign * (1 << power) + offset,
    st.sampled_from([-1, 0, 1]),
    st.sampled_from([32, 53, 62, 63, 64, 128]),
    st.integers(-1, 1),
)


@given(st.lists(NEAR_EDGES, min_size=2, max_size=30))
def test_blocks_share_a_token_only_if_their_ids_are_equal(tmp_path_factory, ids):
    path = tmp_path_factory.getbasetemp() / "ids.jsonl"
    path.write_text(text_of({"input_length": 3, "hash_ids": [id_]} for id_ in ids))
    blocks = read(path, 3)
    assert min(map(min, blocks)) >= 0
    for id_a, a in zip(ids, blocks, strict=True):
        for id_b, b in zip(ids, blocks, strict=True):
            assert a == b if id_a == id_b else set(a).isdisjoint(b)
