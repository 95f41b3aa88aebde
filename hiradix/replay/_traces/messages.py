"""Chat messages in the shape that chat templates take, with text for their content."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from typing import Any

from hiradix.replay._traces.parsing import unquoted
from hiradix.replay._traces.records import (
    Record,
    digest,
    get,
    need,
    of_kind,
    optional,
    show,
    within,
)

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_TOKENS = 1 << 62  # The tokens that stand for media start far above any vocabulary.
_MARKER = secrets.token_hex(16)  # It is random, so that no text in a log passes for an image.
_MEDIA = re.compile(f"{_MARKER}([0-9a-f]{{15}})")


def as_message(value: Any, what: str) -> Record:
    given = of_kind(value, dict, what)
    with within(f"{what}: "):
        message = {key: field for key, field in given.items() if field is not None}
        message["role"] = of_kind(need(given, "role"), str, "role").lower()
        if message["role"] != "assistant" and "content" not in given:
            raise ValueError("content is missing")
        message["content"] = as_text(get(given, "content"))
        if isinstance(reasoning := get(given, "reasoning_content", "reasoning"), str):
            message["reasoning_content"] = reasoning
        message.pop("tool_calls", None)
        if calls := optional(given, "tool_calls", list[Any]()):
            message["tool_calls"] = list(map(_tool_call, calls))
    return message


def as_text(content: Any) -> str:
    """Joins a message's parts. One that is not text becomes a marker that `split_media` finds."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError(f"content must be text or a list of parts, got {show(content)}")
    return "\n".join(map(_part, content))


def has_media(message: Record) -> bool:
    return _MARKER in message["content"]


def split_media(text: str) -> Iterator[str | int]:
    """Yields the pieces of text, and between them one token for each part that is not text."""
    for index, piece in enumerate(_MEDIA.split(text)):
        yield _MEDIA_TOKENS + int(piece, 16) if index % 2 else piece


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = get(of_kind(part, dict, "a part of content"), "type")
    if kind in _TEXT_PARTS or (kind is None and "text" in part):
        return of_kind(need(part, "text"), str, "text")
    # Clients move `cache_control` from turn to turn, and it is no part of the prompt.
    return _MARKER + digest(part | {"cache_control": None})[:15]


def _tool_call(value: Any) -> Record:
    """Decodes a call's arguments, which the API has as a string and templates as an object."""
    call = of_kind(value, dict, "a tool call")
    if not (function := optional(call, "function", dict[str, Any]())):
        return call
    return call | {"function": function | {"arguments": unquoted(get(function, "arguments") or {})}}
