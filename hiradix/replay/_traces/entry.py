"""One request of a trace, whatever its format."""

from __future__ import annotations

from typing import NamedTuple

from hiradix._base.keys import Namespace, Tokens


class Entry(NamedTuple):
    prompt: Tokens
    answer: Tokens
    """Cached as generated text. Empty if the record has none."""
    namespace: Namespace | None
    priority: int = 0
    keep: bool = True
    flush: bool = False
    """The cache was flushed before this request."""
    overlap: int = 0
    """How many later requests were admitted while it ran."""
    waiting: bool = False
    """It only begins to wait here, and comes again when it is admitted."""
