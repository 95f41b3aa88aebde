"""Turns a prompt or a chat, and its answer, into the tokens that a server would see."""

from __future__ import annotations

import inspect
import json
import os
import re
from functools import cached_property
from typing import Any

import numpy as np

from hiradix._base.errors import missing_extra
from hiradix._base.keys import Tokens
from hiradix.replay._traces.messages import split_media
from hiradix.replay._traces.records import Record, show

_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_ROLES = ("system", "user", "assistant", "tool")
_NEAREST_ROLES = {"developer": "system", "function": "tool"}
_CONTEXT = 256  # So many of a prompt's last characters may change how its answer is split.


class TemplateRefusal(ValueError):
    """The chat template turns these messages down, as when their roles do not alternate."""


class Tokenizer:
    def __init__(self, name: str | os.PathLike[str] | None) -> None:
        self._name = None if name is None else os.fspath(name)

    def text(self, prompt: str, answer: str = "") -> tuple[Tokens, Tokens]:
        return self._encode(prompt, special=True), self._continue(prompt, answer)

    def chat(
        self, messages: list[Record], answer: Record | None, options: Record
    ) -> tuple[Tokens, Tokens]:
        """Returns the prompt's and the answer's tokens. `options` go to `apply_chat_template`."""
        prompt = self._render(messages, {"add_generation_prompt": True} | options)
        generated = ""
        if answer is not None:
            ended = options | {"add_generation_prompt": False, "continue_final_message": False}
            if not options.get("continue_final_message") and (
                whole := self._render([*messages, answer], ended)
            ).startswith(prompt):
                generated = whole[len(prompt) :].rstrip()  # A model stops at its end-of-turn token.
            else:  # The template rewrites the turn, so the next prompt does not continue it.
                calls = json.dumps(answer["tool_calls"]) if "tool_calls" in answer else ""
                generated = f"{answer.get('reasoning_content', '')}{answer['content']}{calls}"
        return self._encode(prompt), self._continue(prompt, generated)

    def variables(self, given: Record) -> Record:
        """Keeps the template's variables, and drops what would let a log choose the template."""
        return {key: value for key, value in given.items() if key not in self._parameters}

    def mentions(self, word: str) -> bool:
        return word in str(self._loaded.chat_template)

    def _continue(self, prompt: str, answer: str) -> Tokens:
        """Tokenizes an answer after its prompt, since alone it might get a leading space."""
        if not answer:
            return np.empty(0, np.int64)
        before, both = self._encode(end := prompt[-_CONTEXT:]), self._encode(end + answer)
        if np.array_equal(both[: len(before)], before):
            return both[len(before) :]
        return self._encode(answer)  # A model cannot merge its first token with the prompt's last.

    def _encode(self, text: str, *, special: bool = False) -> Tokens:
        if not text.isascii():
            if stray := _STRAY_BYTE.search(text):
                byte = ord(stray[0]) - 0xDC00
                raise ValueError(f"the text has the byte {byte:#x}: save the file as UTF-8")
            # Half of an emoji, which a client left when it shortened the text, is no character.
            text = text.encode(errors="backslashreplace").decode()
        tokens: list[int] = []
        for piece in split_media(text):
            if isinstance(piece, int):
                tokens.append(piece)
            else:
                tokens += self._loaded.encode(piece, add_special_tokens=special, verbose=False)
        return np.array(tokens, np.int64)

    def _render(self, messages: list[Record], options: Record) -> str:
        if not (tokenizer := self._loaded).chat_template:
            raise ValueError(
                f"the tokenizer {self._name!r} has no chat template: give a chat model's "
                "with --tokenizer"
            )
        messages = [m if m["role"] in _ROLES else self._with_known_role(m) for m in messages]
        try:
            return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # A template raises whatever its code meets.
            if type(error).__name__ == "TemplateError":
                raise TemplateRefusal(f"the chat template refuses it: {_brief(error)}") from None
            raise ValueError(f"the chat template fails on it: {_brief(error)}") from None

    def _with_known_role(self, message: Record) -> Record:
        """Gives a message a role that the template names, since it might drop any other."""
        role = message["role"]
        if self.mentions(f"'{role}'") or self.mentions(f'"{role}"'):
            return message
        if role not in _NEAREST_ROLES:
            raise ValueError(f"the chat template does not know the role {show(role)}")
        return message | {"role": _NEAREST_ROLES[role]}

    @cached_property
    def _parameters(self) -> set[str]:
        return {"messages", *inspect.signature(self._loaded.apply_chat_template).parameters}

    @cached_property
    def _loaded(self) -> Any:
        if (name := self._name) is None:
            raise ValueError("it has text, so it needs a tokenizer: give --tokenizer NAME|PATH")
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise missing_extra(error, "transformers") from error
        unusable = f"no tokenizer could be loaded from {name!r}, so give another with --tokenizer"
        if name.startswith(("/", ".", "~")) and not os.path.exists(name):
            raise ValueError(f"{unusable}: there is no such file or folder")
        source = os.path.dirname(os.path.abspath(name)) if os.path.isfile(name) else name
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # A bad file raises whatever the code that reads it meets.
            raise ValueError(f"{unusable}: {_brief(error)}") from None
        # From a config alone, transformers makes a tokenizer that knows no words.
        if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
            raise ValueError(f"{unusable}: it has no vocabulary")
        return tokenizer


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split())[:300]
    return text if text.isprintable() else repr(text)
