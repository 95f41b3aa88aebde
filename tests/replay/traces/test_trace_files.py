"""Several files, folders, standard input, and JSON that is not one object a line."""

import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import pytest
from trace_files import prompts_of, write_lines

from hiradix import InvalidArgumentError
from hiradix.replay import Trace, TraceError
from hiradix.replay._traces import parsing
from hiradix.replay._traces.files import MAX_LINE


def timed(*times):
    """Each prompt is its time, so the prompts show the order."""
    return [{"timestamp": time, "input_ids": [time]} for time in times]


def order_of(path, **options):
    return [first for first, *_ in prompts_of(path, **options)]


def test_files_interleave_by_time_and_a_limit_takes_the_earliest(tmp_path):
    paths = [
        write_lines(tmp_path / "a", timed(1, 6, 7, 2)),
        write_lines(tmp_path / "empty", []),
        write_lines(tmp_path / "b", timed(3, 4, 5, 0)),
    ]
    for limit in range(1, 10):
        assert order_of(paths, limit=limit) == list(range(8))[:limit]
    with Trace(paths, limit=3) as trace:
        assert (len(trace), trace.name, trace.path) == (3, "a and 2 more", paths[0])
        assert trace.warnings == [
            f"{paths[0]}: the timestamp of line 4 goes back in time; requests are replayed in the "
            "order of their times (and 1 more like it)"
        ]


def test_mooncake_files_interleave_but_each_keeps_its_order(tmp_path):
    paths = [
        write_lines(
            tmp_path / name, [{"timestamp": t, "input_length": 1, "hash_ids": [t]} for t in times]
        )
        for name, times in {"a": (1, 4, 2, 6), "b": (0, 3, 5)}.items()
    ]
    for limit in range(1, 8):
        assert order_of(paths, block_size=1, limit=limit) == [0, 1, 3, 4, 2, 5, 6][:limit]


def test_a_request_without_a_time_follows_the_one_before_it(tmp_path):
    path = write_lines(tmp_path / "a", [*timed(5), {"input_ids": [99]}, *timed(1, 7)])
    assert order_of(path) == [1, 5, 99, 7]


def test_without_times_a_limit_ends_the_reading(tmp_path):
    path = write_lines(tmp_path / "a", [{"input_ids": [1]}, "not JSON"])
    assert order_of(path, limit=1) == [1]


def test_spellings_of_time(tmp_path):
    times = ["2026-01-01T03:00:00+02:00", "2026-01-01 00:30:00", "1767225601.5", 1767225600]
    rows = [{"timestamp": time, "input_ids": [index]} for index, time in enumerate(times)]
    rows.append({"input_ids": [4], "response": {"created": 1767225601}})
    path = write_lines(tmp_path / "a", rows)
    assert order_of(path) == [3, 4, 2, 1, 0]
    with Trace(path) as trace:
        assert "line 5: created is taken to be in the same unit as timestamp" in trace.warnings[1]


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    names = ["part-2.jsonl", "part-10.jsonl.1", "sub/a.JSON", "README.md", ".git/a.json", ".a.json"]
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / name, [{"input_ids": [index]}])
    assert order_of(tmp_path) == [0, 1, 2]
    with Trace(tmp_path) as trace:
        (warning,) = trace.warnings
    assert "README.md: left out" in warning


def test_an_error_names_its_own_file_and_the_other_format(tmp_path):
    write_lines(tmp_path / "a.json", timed(1))
    write_lines(tmp_path / "b\x1b.json", [*timed(2), {"prompt": "hi"}])
    with pytest.raises(TraceError, match=r"b\\x1b.json', line 2: .* as tokens, .* like openai"):
        Trace(tmp_path)


def test_standard_input(monkeypatch):
    def pipe(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))

    pipe(gzip.compress(json.dumps(timed(1, 2)).encode()))
    with Trace("-") as trace:
        assert (trace.name, len(list(trace)), sys.stdin.closed) == ("standard input", 2, False)
    pipe(b'{"a": 1}')
    with pytest.raises(TraceError, match=r"^standard input, line 1: no known format: .* has 'a'"):
        Trace("-")


def test_bad_arguments(tmp_path):
    with pytest.raises(InvalidArgumentError, match="at least one path"):
        Trace([])
    with pytest.raises(InvalidArgumentError, match=r"must be .*sharegpt.*, got 'csv'"):
        Trace(tmp_path, format="csv")


ROWS = [{"input_ids": [n, 2**40], "x": [True, None, -1.5e-3, '😀"\\]}']} for n in range(3)]
DOCUMENTS = {
    "an array on one line": json.dumps(ROWS),
    "an indented array": "\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "indented objects": "\n".join(json.dumps(row, indent=1) for row in ROWS),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_documents_are_read_wherever_a_piece_ends(tmp_path, monkeypatch, name):
    (path := tmp_path / "a").write_bytes(DOCUMENTS[name].encode())
    for size in range(1, len(DOCUMENTS[name])):
        monkeypatch.setattr(parsing, "_PIECE", size)
        assert order_of(path) == [0, 1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("piece", [3, 1 << 18])
def test_a_document_has_the_values_of_json_lines(tmp_path, monkeypatch, encoding, piece):
    row = (
        '{"ids": [18446744073709551615, -1' + "0" * 4299 + ", 512.0, 1e400, [0.1]],"
        ' "text": "é😀\\ud83d\\ude00\\\\", "brackets": "\\"' + "[" * 99 + "7" * 5000 + '",'
        ' "deep": ' + "[" * 63 + "]" * 63 + "}"
    )
    monkeypatch.setattr(parsing, "_PIECE", piece)
    for text in (row, f"[{row}]", row.replace("{", "{\n", 1)):
        (path := tmp_path / "a").write_bytes(text.encode(encoding))
        assert [repr(record) for _, record in parsing.read_records(path)] == [repr(json.loads(row))]


@pytest.mark.parametrize("piece", [7, 1 << 18])
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("", "not valid JSON .*premature EOF"),
        (",", "not valid JSON .*premature EOF"),
        (",\n7]", "expected a JSON object, got 7"),
        (',\n{"a":\n\n oops}]', "not valid JSON .*invalid char"),
        (',\n{"a": "cut', "not valid JSON .*premature EOF"),
        (',\n{\n"input_ids": [-1]}]', r"input_ids\[0\] must be from 0"),
        (',{"input_ids": [1], "input_ids": [2]}]', "input_ids appears twice"),
        (',{"a":' + "[" * 64 + "]" * 64 + "}]", "nested more than 64 deep"),
        ("," + '{"a":' * 100_000, "nested more than 64 deep"),
        (',{"a":' + "9" * 4301 + "}]", "a number has too many digits"),
        (',{"a":1e' + "9" * 30 + "}]", "a number has too many digits"),
        (',{"a": NaN}]', "not valid JSON .*invalid char"),
        (',{"a": "\\ude00"}]', "its text has half of a surrogate pair"),
        (',{"a": "Zo\udceb"}]', "not valid JSON .*invalid bytes in UTF8"),
        ("]\nThe end", "not valid JSON"),
        (']\n[{"input_ids": [2]}]', "not valid JSON .*trailing garbage"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_document_gets_its_record_and_cause(tmp_path, monkeypatch, piece, rest, cause):
    (path := tmp_path / "a").write_text('[\n{"input_ids": [1]}' + rest, errors="surrogateescape")
    monkeypatch.setattr(parsing, "_PIECE", piece)
    with pytest.raises(TraceError, match=f"a: record 2: {cause}") as caught:
        Trace(path)
    assert caught.value.line is None
    assert order_of(path, limit=1) == [1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [('[{"a": NaN}]', "invalid char .* near .*NaN"), ('{"input_ids": null}', "'input_ids' .null.")],
)
def test_an_error_shows_the_value_at_fault(tmp_path, text, cause):
    with pytest.raises(TraceError, match=cause):
        Trace(write_lines(tmp_path / "a", [text]))


def test_a_warning_about_a_document_names_the_record(tmp_path):
    (path := tmp_path / "a").write_text(json.dumps([*timed(2, 1), {"input_ids": []}]))
    with Trace(path) as trace:
        assert trace.first_unordered == 2
        assert "record 2 goes back" in trace.warnings[0]
        assert "a, record 3: a request with an empty prompt" in trace.warnings[1]


@pytest.mark.parametrize("end", ["", '"}]'])
def test_a_record_of_an_array_has_the_limit_of_a_line(tmp_path, end):
    (path := tmp_path / "a").write_text('[{"a": "' + "x" * MAX_LINE + end)
    with pytest.raises(TraceError, match="record 1: longer than 16,777,216 characters"):
        Trace(path)


def test_a_conversation_of_blocks_has_a_limit_of_its_own(tmp_path, monkeypatch):
    record = {"block_size": 4, "requests": [{"t": 0, "in": 4, "hash_ids": [1]}]}
    path = write_lines(tmp_path / "a", [record | {"a": "x" * MAX_LINE}])
    assert len(prompts_of(path)) == 1
    monkeypatch.setattr(parsing, "MAX_CONVERSATION", MAX_LINE + 1)
    with pytest.raises(TraceError, match="longer than 16,777,217"):
        Trace(path)


def test_an_array_is_streamed(tmp_path):
    (path := tmp_path / "a").write_text(json.dumps([ROWS[0] | {"a": "x" * 10**5}] * 300, indent=0))
    tracemalloc.start()
    try:
        assert len(prompts_of(path)) == 300
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_token_ids_need_neither_torch_nor_the_tokenizer(tmp_path):
    path = write_lines(tmp_path / "a", [{"prompt": [1, 2]}])
    code = (
        "import sys; from hiradix.replay import Trace; Trace(sys.argv[1], tokenizer='./absent');"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
