"""Logs of requests with text or token ids: what their formats share, and the two simple ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hiradix._base.keys import Namespace, Tokens
from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.messages import has_media
from hiradix.replay._traces.parsing import unquoted
from hiradix.replay._traces.records import (
    MAX_TOKENS,
    NAMESPACE_KEYS,
    Record,
    get,
    integers,
    moment,
    namespace_of,
    need,
    of_kind,
    optional,
    show,
)
from hiradix.replay._traces.spool import StoredRequest

_TIMES = ("timestamp", "created", "created_at")
_WRAPPERS = ("request", "body", "extra_body")
_ANSWERS = ("output_ids", "output_token_ids", "completion_token_ids")


class Log(Reader):
    """The base of the readers whose records are requests as a server or a gateway logs them."""

    _time_key = ""
    """The first of `_TIMES` that the trace has used."""

    @classmethod
    def matches(cls, record: Record) -> bool:
        return super().matches(unwrapped(record))

    def _time_of(self, record: Record) -> float | None:
        fields = unwrapped(record)
        for source in (record, fields, response_of(fields)):
            for key in _TIMES:
                if (value := get(source, key)) is not None:
                    self._time_key = self._time_key or key
                    if key != self._time_key:
                        self._warn(f"{key} is taken to be in the same unit as {self._time_key}")
                    return moment(value, key)
        return None

    def _add(self, prompt: Tokens, answer: Tokens, namespace: Namespace | None) -> None:
        self._note_block_size(1)
        if (length := len(prompt) + len(answer)) > MAX_TOKENS:
            raise ValueError(f"a request has at most {MAX_TOKENS:,} tokens, got {length:,}")
        if len(prompt):
            ids = np.append(prompt, answer)
            self._spool.add(self._time, StoredRequest(ids, len(prompt), len(answer), 1, namespace))
        else:
            self._skip_empty_prompt()

    def _add_chat(
        self, messages: list[Record], answer: Record | None, options: Record, fields: Record
    ) -> None:
        if not messages:
            self._skip_empty_prompt()
            return
        prompt, generated = self._tokenizer.chat(messages, answer, options)
        if options.get("tools") and not self._tokenizer.mentions("tools"):
            self._warn("the chat template has no place for tools, so they are not in the prompt")
        if any(map(has_media, messages)):
            self._warn("an image or another part that is not text counts as one token")
        self._add(prompt, generated, namespace_of(fields))


class TextReader(Log):
    """Reads text traces such as LMCache's, whose `input` is the whole prompt."""

    name, keys = "text", ("input",)

    def _add_requests(self, record: Record) -> None:
        prompt = of_kind(need(fields := unwrapped(record), "input"), str, "input")
        tokens = self._tokenizer.text(prompt, optional(fields, "output", ""))
        self._add(*tokens, namespace_of(fields))


class TokenIdsReader(Log):
    """Reads SGLang's and vLLM's own requests."""

    name, keys = "tokens", ("input_ids", "prompt_token_ids")

    def _add_requests(self, record: Record) -> None:
        given = need(fields := unwrapped(record), *self.keys)
        what = next(key for key in self.keys if fields.get(key) is given)
        prompts, answers = [given], [_answer_ids(fields) or _answer_ids(response_of(fields))]
        if is_batch(given) and isinstance(given[0], list):
            prompts, answers = given, answers[0] or [[]] * len(given)
            if len(of_kind(answers, list, "the answer")) != len(prompts):
                raise ValueError(f"there are {len(prompts)} prompts but {len(answers)} answers")
        requests = zip(prompts, answers, namespaces(fields, given), strict=False)
        for prompt, answer, namespace in requests:
            self._add(token_ids(prompt, what), token_ids(answer, "the answer"), namespace)


def _answer_ids(fields: Record) -> Any:
    if (answer := get(fields, *_ANSWERS)) is not None:
        return answer
    for outputs in (get(fields, "outputs"), get(fields, "choices")):  # vLLM returns these.
        if isinstance(outputs, list) and outputs and isinstance(outputs[0], dict):
            return optional(outputs[0], "token_ids", list[Any]())
    return []


def unwrapped(record: Record) -> Record:
    """Returns the record's fields, overlaid with those of the request that it holds."""
    for key in _WRAPPERS:
        if isinstance(inner := unquoted(record.get(key)), dict):
            record = record | {key: get(inner, key) for key in inner}
    return record


def response_of(fields: Record) -> Record:
    """Returns the API's response, or {} if there is none or only the model's text, even as JSON."""
    given = get(fields, "response")
    if not isinstance(response := unquoted(given), dict):
        return {}
    response = unwrapped(response)
    return response if isinstance(given, dict) or response.keys() & {"choices", "error"} else {}


def token_ids(value: Any, what: str) -> Tokens:
    ids = integers(value, what)
    if ids and not 0 <= min(ids) <= max(ids) < 1 << 63:
        index = next(index for index, id_ in enumerate(ids) if not 0 <= id_ < 1 << 63)
        raise ValueError(f"{what}[{index}] must be from 0 to 2^63 - 1, got {show(ids[index])}")
    return np.array(ids, np.int64)


def is_batch(value: Any) -> bool:
    """Whether a value holds several prompts or answers, and not the token ids of one."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], list | str)


def namespaces(fields: Record, prompts: Any) -> Iterator[Namespace | None]:
    """Yields each prompt's namespace. In a batch, a field may list a value for each prompt."""
    if not is_batch(prompts):
        yield namespace_of(fields)
        return
    given = {key: get(fields, key) for key in NAMESPACE_KEYS}
    each = {k: v for k, v in given.items() if isinstance(v, list) and len(v) == len(prompts)}
    for index in range(len(prompts)):
        yield namespace_of(given | {k: v[index] for k, v in each.items()})
