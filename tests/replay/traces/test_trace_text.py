"""The formats with text, through a tokenizer that has a token for each byte."""

import json
import shutil
import sys
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from trace_files import entries_of, shared, warnings_of, write_lines
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hiradix import UnsupportedError
from hiradix.replay import Trace, TraceError

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mode }}"
    "{% for m in messages %}{{ m.role + ':' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}"
    "{% if not (loop.last and continue_final_message) %}</s>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save(folder, template=TEMPLATE, prefix_space=False):
    vocabulary = ["<s>", "</s>", "::", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({word: n for n, word in enumerate(vocabulary)}, [(":", ":")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def write(tmp_path):
    return lambda *rows: write_lines(tmp_path / "trace", rows)


@pytest.fixture
def texts(write, tokenizer):
    """Each request's prompt and answer, as text again."""

    def texts(*rows, tokenizer=tokenizer):
        decode = AutoTokenizer.from_pretrained(tokenizer).decode
        entries = entries_of(write(*rows), tokenizer=tokenizer)
        return [(decode(entry.prompt), decode(entry.answer)) for entry in entries]

    return texts


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": messages, **more}


def turns(*pairs):
    return {"conversations": [{"from": who, "value": text} for who, text in pairs]}


ASKED, ANSWERED = chat(user("Zoë?")), {"choices": [{"message": assistant("Yes")}]}


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"response": ANSWERED},
        ASKED | ANSWERED,
        ASKED | {"response": "Yes"},
        ASKED | {"response": assistant("Yes")},
        chat(user([{"type": "text", "text": "Zoë?"}]), assistant("Yes", tool_calls=None)),
        {"url": "/v1/chat/completions", "body": ASKED, "response": {"body": ANSWERED}},
        {"request": json.dumps(ASKED), "response": json.dumps(ANSWERED)},
        turns(("human", "Zoë?"), ("gpt", "Yes")),
        {"conversations": [user("Zoë?"), assistant("Yes")]},
    ],
)
def test_every_spelling_of_a_chat(texts, row):
    assert texts(row) == [("user:Zoë?</s>\nassistant:", "Yes</s>")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (ASKED | {"response": {"error": "busy"}}, [("user:Zoë?</s>\nassistant:", "")]),
        (chat(user("a"), response='{"b": 1}'), [("user:a</s>\nassistant:", '{"b": 1}</s>')]),
        (
            chat(user("a"), assistant("b"), continue_final_message=True, response="c"),
            [("user:a</s>\nassistant:b", "c")],
        ),
        (
            chat(user("a"), add_generation_prompt=False, system="s"),
            [("system:s</s>\nuser:a</s>\n", "")],
        ),
        (chat({"role": "developer", "content": None}), [("system:</s>\nassistant:", "")]),
        (chat(user("cut \ud83d")), [("user:cut \\ud83d</s>\nassistant:", "")]),
        (
            chat(user("a"), chat_template_kwargs={"mode": "M", "chat_template": "x"}),
            [("Muser:a</s>\nassistant:", "")],
        ),
        ({"prompt": "a", "completion": "b"}, [("<s>a", "b")]),
        ({"prompt": "a", "echo": True, "choices": [{"text": "ab"}]}, [("<s>a", "b")]),
        (
            {"prompt": ["a", "b"], "choices": [{"text": t} for t in "wxyz"]},
            [("<s>a", "w"), ("<s>b", "y")],
        ),
        ({"input": "a", "output": "b", "session_id": "s"}, [("<s>a", "b")]),
    ],
)
def test_what_a_server_would_see(texts, row, expected):
    assert texts(row) == expected


def test_tools_and_their_calls(texts, write, tmp_path):
    call = {"function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    row = chat(user("a"), assistant(None, tool_calls=[call]), tools=[{"name": "f"}])
    assert texts(row) == [('[{"name": "f"}]user:a</s>\nassistant:', "Oslo</s>")]
    plain = save(tmp_path / "plain", "{{ messages[0].content }}")
    assert "no place for tools" in warnings_of(write(row), tokenizer=plain)


def test_each_turn_of_a_conversation_continues_the_last(write, tokenizer):
    row = turns(
        ("system", "s"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d"), ("human", "e")
    )
    entries = entries_of(write(row), tokenizer=tokenizer)
    assert [len(entry.answer) for entry in entries] == [2, 2, 0]
    for before, after in pairwise(entries):
        cached = before.prompt + before.answer
        assert after.prompt[: len(cached)] == cached
    assert warnings_of(write(row), tokenizer=tokenizer) == ""
    assert "replayed whole before the next" in warnings_of(write(row, row), tokenizer=tokenizer)


def test_an_answer_gets_no_leading_space_of_its_own(texts, tmp_path):
    spacing = save(tmp_path / "spacing", prefix_space=True)
    assert texts({"input": "a", "output": "b"}, tokenizer=spacing) == [("<s> a", "b")]


def test_an_answer_does_not_merge_with_its_prompt(texts):
    assert texts({"input": "a:", "output": ":b"}) == [("<s>a:", ":b")]


def test_an_answer_that_the_template_rewrites(texts, tmp_path):
    thinking = save(tmp_path / "thinking", TEMPLATE.replace("assistant:", "assistant:<think>"))
    row = chat(user("a"), assistant("b", reasoning="hm "))
    assert texts(row, tokenizer=thinking) == [("user:a</s>\nassistant:<think>", "hm b")]


def test_prompts_part_at_the_first_image_that_differs(write, tokenizer):
    def row(url, **more):
        return chat(user(["ab", {"type": "image_url", "image_url": {"url": url}, **more}, "cd"]))

    path = write(row("x"), row("y"), row("x", cache_control={"type": "ephemeral"}))
    first, other, same = (entry.prompt for entry in entries_of(path, tokenizer=tokenizer))
    assert (shared(first, other), first) == (len("user:ab\n"), same)
    assert "counts as one token" in warnings_of(path, tokenizer=tokenizer)


def test_models_and_salts_reach_the_namespace(write, tokenizer):
    for row in (ASKED, {"prompt": "a"}, {"input": "a"}, turns(("human", "a"))):
        path = write(row, row | {"model": "m"}, row | {"cache_salt": "m"}, row)
        assert len({entry.namespace for entry in entries_of(path, tokenizer=tokenizer)}) == 3


def test_other_endpoints_of_a_batch_file_are_left_out(write, texts, tokenizer):
    rows = [{"url": "/v1/embeddings", "body": {"input": "a"}}, {"body": {"prompt": "b"}}]
    assert texts(*rows) == [("<s>b", "")]
    assert "line 1: a request to '/v1/embeddings'" in warnings_of(write(*rows), tokenizer=tokenizer)


def test_a_role_that_the_template_names_is_kept(texts, tmp_path):
    naming = save(tmp_path / "naming", "{# 'developer' #}" + TEMPLATE)
    row = chat({"role": "Developer", "content": "a"})
    assert texts(row, tokenizer=naming) == [("developer:a</s>\nassistant:", "")]


def test_a_template_that_refuses(write, texts, tmp_path):
    check = "{% if messages[0].role != 'user' %}{{ raise_exception('user first') }}{% endif %}"
    strict = save(tmp_path / "strict", check + TEMPLATE)
    with pytest.raises(TraceError, match="line 1: the chat template refuses it: user first"):
        Trace(write(chat(assistant("a"), user("b"))), tokenizer=strict)
    rows = [turns(("gpt", "a"), ("human", "b")), turns(("human", "c")), turns()]
    assert texts(*rows, tokenizer=strict) == [("user:c</s>\nassistant:", "")]
    warnings = warnings_of(write(*rows), tokenizer=strict)
    assert "user first" in warnings and "line 3: a conversation in which nobody" in warnings


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "hi"}, "messages must be a list, got 'hi'"),
        (chat(user("a"), 7), r"messages\[1\] must be an object, got 7"),
        (chat({"content": "a"}), r"messages\[0\]: role is missing"),
        (chat({"role": "user", "parts": ["a"]}), "content is missing"),
        (chat({"role": "human", "content": "a"}), "does not know the role 'human'"),
        (chat(user(7)), "content must be text or a list of parts, got 7"),
        (chat(user([{"type": "text"}])), "text is missing"),
        (chat(user("a"), tools=7), "tools must be a list"),
        (chat(assistant("a", tool_calls=[{}])), "the chat template fails on it"),
        ({"prompt": 7}, "prompt must be text or a list, got 7"),
        ({"input": ["a"]}, "input must be text, got a list"),
        ({"input": "a", "output": 7}, "output must be text, got 7"),
        (turns(("robot", "a")), r"conversations\[0\]: from must be .*, got 'robot'"),
        ({"conversations": [{"from": "human"}]}, "value is missing"),
        (turns(*[("human", "a"), ("gpt", "b")] * 4000), "prompts add up to over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_gets_its_line_and_cause(write, tokenizer, row, cause):
    with pytest.raises(TraceError, match=f"trace, line 2: .*{cause}"):
        Trace(write("", row), tokenizer=tokenizer)


def test_text_that_is_not_utf_8_is_refused(write, tokenizer):
    (path := write()).write_bytes('{"input": "Zoë"}'.encode("latin-1"))
    with pytest.raises(TraceError, match=r"line 1: .* byte 0xeb: save the file as UTF-8"):
        Trace(path, tokenizer=tokenizer)


def test_what_a_limit_leaves_out_is_not_tokenized(write):
    path = write({"timestamp": 1, "prompt": [1]}, {"timestamp": 2, "prompt": "text"})
    assert len(entries_of(path, limit=1)) == 1


def test_a_models_config_stands_for_its_folder(write, tokenizer, tmp_path):
    config = shutil.copytree(tokenizer, tmp_path / "model") / "config.json"
    config.write_text("{}")
    assert entries_of(write(ASKED), tokenizer=config) == entries_of(
        write(ASKED), tokenizer=tokenizer
    )


def test_a_tokenizer_that_is_missing_or_unfit(write, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    (bare / "config.json").write_text('{"model_type": "gpt2"}')
    for tokenizer, cause in (
        (None, "it has text"),
        (tmp_path / "absent", "no tokenizer could be loaded"),
        (bare, "no tokenizer could be loaded"),
        (save(tmp_path / "base", None), "no chat template"),
    ):
        with pytest.raises(TraceError, match=f"line 1: .*{cause}.*--tokenizer"):
            Trace(write(ASKED), tokenizer=tokenizer)


def test_a_tokenizers_own_code_does_not_run(write, tmp_path):
    (folder := tmp_path / "custom").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(TraceError, match="no tokenizer could be loaded"):
        Trace(write(ASKED), tokenizer=folder)
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_extra_is_named(write, tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UnsupportedError, match=r"hiradix\[transformers\]"):
        Trace(write(ASKED), tokenizer=tokenizer)
