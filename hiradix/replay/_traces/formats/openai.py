"""Requests to OpenAI's chat and completions APIs, alone, in batch files, or with responses."""

from __future__ import annotations

from typing import Any

from hiradix.replay._traces.formats.logs import (
    Log,
    is_batch,
    namespaces,
    response_of,
    token_ids,
    unwrapped,
)
from hiradix.replay._traces.messages import as_message
from hiradix.replay._traces.parsing import unquoted
from hiradix.replay._traces.records import Record, get, need, of_kind, optional, show

_SWITCHES = ("add_generation_prompt", "continue_final_message")


class OpenAIReader(Log):
    name, keys = "openai", ("messages", "prompt")

    @classmethod
    def matches(cls, record: Record) -> bool:
        return super().matches(record) or {"url", "body"} <= record.keys()

    def _add_requests(self, record: Record) -> None:
        fields = unwrapped(record)
        url = get(fields, "url")
        if get(fields, *self.keys) is None and isinstance(url, str) and "completions" not in url:
            self._warn(f"a request to {show(url)} is left out", kind="url")
            return
        given, answers = need(fields, *self.keys), _answers(fields)
        if get(fields, "messages") is None:
            self._add_completions(given, answers, fields)
            return
        messages = of_kind(unquoted(given), list, "messages")
        messages = [as_message(m, f"messages[{index}]") for index, m in enumerate(messages)]
        if system := get(fields, "system"):  # Gateways log it beside the messages.
            messages.insert(0, as_message({"role": "system", "content": system}, "system"))
        options, answer = self._options(fields), None
        if answers:
            answer = as_message({"role": "assistant"} | answers[0], "the answer")
        elif len(messages) > 1 and messages[-1]["role"] == "assistant":
            as_it_is = options.get("continue_final_message") or "add_generation_prompt" in options
            answer = None if as_it_is else messages.pop()
        self._add_chat(messages, answer, options, fields)

    def _add_completions(self, given: Any, answers: list[Record], fields: Record) -> None:
        prompts = given if is_batch(given) else [given]
        each = len(answers) // len(prompts)  # With `n`, each prompt has several choices.
        for index, namespace in enumerate(namespaces(fields, given)):
            if not isinstance(prompt := prompts[index], str | list):
                raise ValueError(f"prompt must be text or a list, got {show(prompt)}")
            if isinstance(prompt, list):  # A text answer would need the server's own tokenizer.
                ids = token_ids(prompt, "prompt")
                self._add(ids, ids[:0], namespace)
                continue
            answer = optional(answers[index * each], "content", "") if each else ""
            if get(fields, "echo"):
                answer = answer.removeprefix(prompt)
            self._add(*self._tokenizer.text(prompt, answer), namespace)

    def _options(self, fields: Record) -> Record:
        variables = optional(fields, "chat_template_kwargs", dict[str, Any]())
        options = self._tokenizer.variables(variables)
        for key in ("tools", "documents"):
            if items := unquoted(get(fields, key)):
                options[key] = of_kind(items, list, key)
        if (effort := get(fields, "reasoning_effort")) is not None:
            options["reasoning_effort"] = effort
        options |= {k: optional(fields, k, True) for k in _SWITCHES if get(fields, k) is not None}
        if options.get("continue_final_message"):
            options["add_generation_prompt"] = False
        return options


def _answers(fields: Record) -> list[Record]:
    """Returns a message for each choice of the response, and none if it is an error."""
    if "content" in (response := response_of(fields)):
        return [response]
    if not response and isinstance(text := get(fields, "response", "completion", "output"), str):
        return [{"content": text}]
    answers = []
    for choice in optional(response or fields, "choices", list[Any]()):
        message = optional(of_kind(choice, dict, "a choice"), "message", dict[str, Any]())
        answers.append(message or {"content": get(choice, "text")})
    return answers
