"""What the formats that have text or token ids share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hiradix._base.keys import Namespace, Tokens
from hiradix.replay._traces.formats.namespaces import KEYS, namespace_of
from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.json import unquoted
from hiradix.replay._traces.messages import has_media
from hiradix.replay._traces.records import MAX_TOKENS, Record, get, integers, moment, show
from hiradix.replay._traces.spool import StoredRequest

_TIMES = ("timestamp", "created", "created_at")
_WRAPPERS = ("request", "body", "extra_body")


class Log(Reader):
    """The base of the readers whose records are requests as a server or a gateway logs them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._state_block_size(1)
        self._time_key = ""

    @classmethod
    def matches(cls, record: Record) -> bool:
        return super().matches(unwrapped(record))

    def time(self, record: Record) -> float | None:
        fields = unwrapped(record)
        for source in (record, fields, response_of(fields)):
            for key in _TIMES:
                if (value := get(source, key)) is not None:
                    self._time_key = self._time_key or key
                    if key != self._time_key:
                        self._warn(f"{key} is taken to be in the same unit as {self._time_key}")
                    return moment(value, key)
        return None

    def _request(
        self, prompt: Tokens, answer: Tokens, namespace: Namespace | None
    ) -> Iterator[StoredRequest]:
        if (length := len(prompt) + len(answer)) > MAX_TOKENS:
            raise ValueError(f"a request has at most {MAX_TOKENS:,} tokens, got {length:,}")
        if len(prompt):
            yield StoredRequest(
                np.append(prompt, answer), len(prompt), len(answer), namespace=namespace
            )
        else:
            self._skip_empty_prompt()

    def _chat(
        self, messages: list[Record], answer: Record | None, options: Record, fields: Record
    ) -> Iterator[StoredRequest]:
        if not messages:
            self._skip_empty_prompt()
            return
        prompt, generated = self._tokenizer.chat(messages, answer, options)
        if options.get("tools") and not self._tokenizer.mentions("tools"):
            self._warn("the chat template has no place for tools, so they are not in the prompt")
        if any(map(has_media, messages)):
            self._warn("an image or another part that is not text counts as one token")
        yield from self._request(prompt, generated, namespace_of(fields))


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
    given = {key: get(fields, key) for key in KEYS}
    each = {k: v for k, v in given.items() if isinstance(v, list) and len(v) == len(prompts)}
    for index in range(len(prompts)):
        yield namespace_of(given | {k: v[index] for k, v in each.items()})
