"""The formats that need no tokenizer: token ids, kv-cache-tester and recorded traces."""

import json

import pytest
from trace_files import entries_of, prompts_of, shared, warnings_of, write_lines

from hiradix.replay import Trace, TraceError


@pytest.fixture
def write(tmp_path):
    return lambda *rows: write_lines(tmp_path / "trace", rows)


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 2**40], "output_ids": [3]},
        {"input_ids": [[1.0, 2**40]], "output_ids": [[3]]},
        {"prompt": "text", "prompt_token_ids": [1, 2**40], "outputs": [{"token_ids": [3]}]},
        {"request": {"input_ids": [1, 2**40], "text": None}, "response": {"output_ids": [3]}},
    ],
)
def test_token_ids(write, row):
    assert entries_of(write(row)) == [([1, 2**40], [3], None, 0, True, False, 0, False)]
    with Trace(write(row)) as trace:
        assert (trace.format, trace.block_size, trace.header) == ("tokens", 1, None)


def test_a_format_can_be_chosen(write):
    path = write({"input_ids": [1], "prompt": [2]})
    assert (prompts_of(path), prompts_of(path, format="openai")) == ([[1]], [[2]])
    with pytest.raises(TraceError, match=r"line 1: conversations is missing .* looks like tokens"):
        Trace(path, format="sharegpt")
    with pytest.raises(TraceError, match="block size is 1, but --block-size gives 64"):
        Trace(path, block_size=64)


def test_models_salts_and_adapters_keep_requests_apart(write):
    keys = ("model", "cache_salt", "extra_key", "lora_path", "lora_name", "image_data")
    fields = [{}, *({key: value} for key in keys for value in ("a", "1", 1, "\ud800"))]
    fields += [
        {"model": "a", "cache_salt": "b"},
        {"model": "ab"},
        {"model": 'a", "cache_salt": "b'},
    ]
    fields += [{"extra_body": {"cache_salt": "z"}}, {"lora_request": {"lora_name": "z"}}]
    rows = [{"input_ids": [1]} | field for field in fields]
    namespaces = [entry.namespace for entry in entries_of(write(*rows, *rows))]
    assert len(set(namespaces)) == len(rows) and namespaces[: len(rows)] == namespaces[len(rows) :]


def test_a_batch_may_have_an_adapter_for_each_prompt(write):
    batch = {"input_ids": [[1], [2]], "lora_path": ["a", None], "model": "m"}
    single = [{"input_ids": [1], "lora_path": "a", "model": "m"}, {"input_ids": [2], "model": "m"}]
    assert entries_of(write(batch)) == entries_of(write(*single))


def test_empty_prompts_are_left_out_with_a_warning(write):
    empty = {"input_ids": []}
    path = write({"input_ids": [1]}, empty, empty)
    assert prompts_of(path) == [[1]]
    assert "line 2: a request with an empty prompt is left out (and 1 more" in warnings_of(path)
    with pytest.raises(TraceError, match=r"no requests; .* empty prompt"):
        Trace(write(empty))


def request(t, ids, extra=0, model="large"):
    return {"t": t, "in": 4 * len(ids) + extra, "out": 9, "model": model, "hash_ids": ids}


def conversation(*requests, scope="local"):
    return {"block_size": 4, "hash_id_scope": scope, "requests": requests}


@pytest.mark.parametrize(("scope", "across"), [("local", 0), ("global", 8)])
def test_conversations_share_blocks_only_if_their_ids_are_global(write, scope, across):
    record = conversation(request(0, [1, 2], 3), request(1, [1, 2], 3), scope=scope)
    first, other, second, _ = prompts_of(write(record, record))
    assert (len(first), shared(first, second), shared(first, other)) == (11, 8, across)


@pytest.mark.parametrize("origin", [0, 9.9], ids=["its own clock", "its parent's clock"])
def test_subagents_run_in_their_turn(write, origin):
    inner = [request(origin, [1], 1, "small"), request(origin + 5, [1], 3, "small")]
    subagent = {"t": 10, "type": "subagent", "requests": inner}
    idle = {"t": 11, "type": "subagent"}
    record = conversation(request(6, [1]), subagent, idle, request(12, [1], 2), request(16, [1, 2]))
    entries = entries_of(write(record))
    assert [len(entry.prompt) for entry in entries] == [4, 5, 6, 7, 8]
    assert entries[0].namespace == entries[2].namespace != entries[1].namespace


def test_blocks_without_ids_equal_nothing(write):
    path = write(conversation(request(0, [1], 9), request(1, [1], 9), request(2, [], 9)))
    a, b, c = prompts_of(path)
    assert (len(a), len(c), shared(a, b), shared(a, c)) == (13, 9, 4, 0)
    assert "fewer hash_ids than blocks" in warnings_of(path)


HEADER = {"hiradix_trace": 1, "block_size": 4, "setting": {"any": ["thing"]}}


def ended(order, prompt=1, answer=0, ids=(), **hints):
    return {
        "order": order,
        "input_length": prompt,
        "output_length": answer,
        "hash_ids": ids,
    } | hints


def test_a_recording_is_replayed_in_the_order_of_admission(write):
    path = write(HEADER, ended(7, 10, 0, [5, 6], keep=False), ended(0, 5, 5, [5, 6], priority=2))
    first, second = entries_of(path)
    assert (len(first.prompt), len(first.answer), first[2:]) == (
        5,
        5,
        (None, 2, True, False, 0, False),
    )
    assert (shared(first.prompt + first.answer, second.prompt), second.keep) == (8, False)
    assert entries_of(path, limit=1)[0].priority == 2
    with Trace(path) as trace:
        assert (trace.format, trace.block_size, trace.header) == ("recorded", 4, HEADER)
        assert trace.warnings == []


def test_flushes_and_new_runs(write, tmp_path):
    rows = [ended(3, 3), {"order": 2, "flush": True}, ended(1, 2), ended(0, 1)]
    other = HEADER | {"block_size": 8, "setting": {}}
    paths = [
        write(HEADER, *rows, HEADER, HEADER, ended(1, 5, 0, [1]), ended(0, 4, 0, [1])),
        write_lines(tmp_path / "next", [other, ended(0, 9, 0, [2]), {"order": 1, "flush": True}]),
    ]
    entries = entries_of(paths)
    assert [len(entry.prompt) for entry in entries] == [1, 2, 3, 4, 5, 9]
    assert [len(entry.prompt) for entry in entries if entry.flush] == [3, 4, 9]
    assert entries[-1].prompt.count(2) == 8
    assert "next, line 1: this run had another setting" in warnings_of(paths)


@pytest.mark.parametrize("between", [None, "", "\n"], ids=["at the end", "joined", "a new line"])
def test_the_last_line_of_a_run_may_be_cut_anywhere(write, between):
    whole, last = write(HEADER, ended(0)).read_text(), json.dumps(ended(1))
    for size in range(1, len(last)):
        (path := write()).write_text(
            whole + last[:size] + ("" if between is None else between + whole)
        )
        assert len(prompts_of(path)) == (1 if between is None else 2)
        assert "line 3: the last line of a run is cut short" in warnings_of(path)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"input_ids": [1, -100]}], r"input_ids\[1\] must be from 0"),
        ([{"prompt_token_ids": [2**63]}], r"prompt_token_ids\[0\] must be from 0"),
        ([{"input_ids": "1 2"}], "input_ids must be a list, got '1 2'"),
        ([{"input_ids": [1], "output_ids": [None]}], r"the answer\[0\] must be a whole number"),
        ([{"input_ids": [[1], [2]], "output_ids": [[3]]}], "2 prompts but 1 answers"),
        ([{"input_ids": [1], "timestamp": "01/02/2026"}], "timestamp must be a number or an ISO"),
        (['{"body": {"input_ids": [1], "model": "a", "model": "b"}}'], "model appears twice"),
        ([{"input_ids": [1]}, '{"body": {"input_ids": [1], "a": 1, "a": 2}}'], "a appears twice"),
        ([{"requests": []}], "block_size is missing"),
        ([conversation(scope="file")], "hash_id_scope must be"),
        ([conversation(7)], r"requests\[0\] must be an object"),
        ([conversation(request(0, [1, 2], -4))], "2 blocks of 4 are more than its 4 tokens"),
        ([conversation({"t": 0, "requests": [{"t": 0}]})], r"\[0\].requests\[0\]: in is missing"),
        ([HEADER | {"hiradix_trace": 2}], "version 2 .* only version 1"),
        ([HEADER, ended(0, 7, 1, [1])], "8 tokens have 2 whole blocks of 4, but there are 1"),
        ([HEADER, ended(-1)], "order must be from 0"),
        ([HEADER, ended(0, keep=0)], "keep must be true or false, got 0"),
        ([HEADER, '{"order": 1, "in'], "not one JSON object"),
    ],
)
def test_a_bad_record_gets_its_line_and_cause(write, rows, cause):
    unit = ": record" if "hash_id_scope" in rows[0] else ", line"
    for after in ([], [ended(5)]):
        with pytest.raises(TraceError, match=f"trace{unit} {len(rows)}: .*{cause}"):
            Trace(write(*rows, *after))


def test_a_recording_needs_its_header(write):
    with pytest.raises(TraceError, match="begins with a header"):
        Trace(write(ended(0)), format="recorded")
