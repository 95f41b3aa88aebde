"""ShareGPT: a record is a conversation, and each of its turns a request."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

from hiradix.replay._traces.formats.logs import Log, unwrapped
from hiradix.replay._traces.messages import as_message
from hiradix.replay._traces.parsing import unquoted
from hiradix.replay._traces.places import Place
from hiradix.replay._traces.records import Record, get, need, of_kind, optional, show, within
from hiradix.replay._traces.tokenizer import TemplateRefusal

MAX_PROMPTS = 1 << 30
"""The most characters in all prompts of a conversation, which grow with the square of its turns."""
_MESSAGE = 100  # An empty message takes about as long to tokenize as so many characters.

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
}


class ShareGPTReader(Log):
    name, keys = "sharegpt", ("conversations",)
    _with_history = 0
    """How many conversations had more than one turn."""

    def finish(self) -> None:
        if self._with_history > 1:
            cause = "each conversation is replayed whole before the next, so memory matters less"
            self._warnings.add(f"{cause} than on a server", Place(self._place.path))

    def _add_requests(self, record: Record) -> None:
        record = unwrapped(record)
        turns = of_kind(need(record, "conversations"), list, "conversations")
        messages = [_message(turn, f"conversations[{index}]") for index, turn in enumerate(turns)]
        if system := optional(record, "system", ""):
            messages.insert(0, {"role": "system", "content": system})
        tools = unquoted(get(record, "tools"))
        options = {"tools": of_kind(tools, list, "tools")} if tools else {}
        roles = [message["role"] for message in messages] + ["assistant"]
        ends = [
            end
            for end in range(1, len(roles))
            if roles[end] == "assistant" and roles[end - 1] in ("user", "tool")
        ]
        sizes = list(accumulate(len(message["content"]) + _MESSAGE for message in messages))
        if sum(sizes[end - 1] for end in ends) > MAX_PROMPTS:
            raise ValueError(f"its turns' prompts add up to over {MAX_PROMPTS:,} characters")
        self._with_history += len(ends) > 1
        if not ends:
            self._warn("a conversation in which nobody asks anything is left out")
        try:
            for end in ends:
                answer = messages[end] if end < len(messages) else None
                self._add_chat(messages[:end], answer, options, record)
        except TemplateRefusal as error:  # The public files have many that start with an answer.
            self._warn(f"the rest of a conversation is left out, as {error}", kind="refused")


def _message(turn: Any, what: str) -> Record:
    of_kind(turn, dict, what)
    with within(f"{what}: "):
        speaker = of_kind(need(turn, "from", "role"), str, "from")
        if (role := _ROLES.get(speaker.lower())) is None:
            raise ValueError(f"from must be human, gpt, system or tool, got {show(speaker)}")
        if not turn.keys() & {"value", "content"}:
            raise ValueError("value is missing")
        content = get(turn, "value", "content")
    return as_message(turn | {"role": role, "content": content}, what)
