"""SGLang's and vLLM's own requests, with token ids."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hiradix.replay._traces.formats.logs import (
    Log,
    is_batch,
    namespaces,
    response_of,
    token_ids,
    unwrapped,
)
from hiradix.replay._traces.records import Record, get, need, of_kind, optional
from hiradix.replay._traces.spool import StoredRequest

_ANSWERS = ("output_ids", "output_token_ids", "completion_token_ids")


class TokenIdsReader(Log):
    name, keys = "tokens", ("input_ids", "prompt_token_ids")

    def requests(self, record: Record) -> Iterator[StoredRequest]:
        given = need(fields := unwrapped(record), *self.keys)
        what = next(key for key in self.keys if fields.get(key) is given)
        prompts, answers = [given], [_answer(fields) or _answer(response_of(fields))]
        if is_batch(given) and isinstance(given[0], list):
            prompts, answers = given, answers[0] or [[]] * len(given)
            if len(of_kind(answers, list, "the answer")) != len(prompts):
                raise ValueError(f"there are {len(prompts)} prompts but {len(answers)} answers")
        for prompt, answer, namespace in zip(
            prompts, answers, namespaces(fields, given), strict=False
        ):
            yield from self._request(
                token_ids(prompt, what), token_ids(answer, "the answer"), namespace
            )


def _answer(fields: Record) -> Any:
    if (answer := get(fields, *_ANSWERS)) is not None:
        return answer
    for outputs in (get(fields, "outputs"), get(fields, "choices")):  # vLLM returns these.
        if isinstance(outputs, list) and outputs and isinstance(outputs[0], dict):
            return optional(outputs[0], "token_ids", list[Any]())
    return []
