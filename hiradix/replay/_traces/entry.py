"""One request of a trace, whatever its format."""

from __future__ import annotations

from typing import NamedTuple

from hiradix._base.keys import Namespace, Tokens


class Entry(NamedTuple):
    prompt: Tokens
    answer: Tokens
    """The answer is cached as generated text. It is empty if the record has none."""
    namespace: Namespace | None
    priority: int = 0
    keep: bool = True
    flush: bool = False
    """Whether the cache was flushed before this request."""
    overlap: int = 0
    """How many later requests were admitted while this one ran."""
    waiting: bool = False
    """Whether the request only joins the queue here. It comes again when it is admitted."""
