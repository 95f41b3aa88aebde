"""Follows each request from its arrival to its end, and makes its line of a trace.

The recorder changes no decision of the planner, so one rank of a group can record alone.
"""

from __future__ import annotations

import json
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_intdigest

from hiradix._base.keys import Key
from hiradix._planner.recording.blocks import BlockIds
from hiradix._planner.recording.file import VERSION, TraceFile
from hiradix._planner.request import Request

# At most so many requests are remembered, in case an engine fails to say that some have ended.
_MOST_OPEN = 1 << 14


def prompt_identity(key: Key) -> Hashable:
    """Return a value that is equal for equal prompts, as an engine makes a new key for each call.

    It holds the salt and the adapter themselves, as Python's `hash` is the same for "x" and b"x".
    """
    return key.root, key.media, xxh3_128_intdigest(key.tokens.tobytes())


@dataclass(slots=True)
class _Unfinished:
    """A request whose line is not written yet. The first three fields are those of the line."""

    order: int
    timestamp: int
    waited: int
    prompt_tokens: int
    life: Request
    """The request's latest life. A preemption ends one, and the next admission starts another."""
    pages_of_earlier_lives: int = 0

    @property
    def cached_pages(self) -> int:
        return max(self.pages_of_earlier_lives, self.life.end, self.life.offered)


class Recorder:
    """Writes a trace. The header waits for the first line, and until then `setting` may change."""

    def __init__(self, file: TraceFile, page_size: int, setting: dict[str, Any]) -> None:
        self.setting, self._file, self._has_header = setting, file, False
        self._page_size, self._blocks = page_size, BlockIds(page_size)
        self._open: dict[Hashable, _Unfinished] = {}  # Each running request is here by its name.
        self._waiting: dict[Hashable, int] = {}
        """For each waiting request, by `prompt_identity`, the `order` at which it began to wait."""
        self.order = 0
        """The number that the next request or flush will have in the trace."""
        self._epoch = time.time() - time.monotonic()  # The wall clock may be set back.

    def expect(self, key: Key) -> None:
        """Note that a request waits in a queue. Only the first call for it counts."""
        self._waiting.setdefault(prompt_identity(key), self.order)
        if len(self._waiting) > _MOST_OPEN:
            del self._waiting[next(iter(self._waiting))]

    def admit(self, request: Request, again: bool, name: Hashable) -> None:
        """Start the line of a new request, or note the new life of one that comes `again`."""
        arrival = self._waiting.pop(prompt_identity(request.key), None) if self._waiting else None
        if not again:
            self.end(name)  # An earlier request may have had the same name.
            if len(self._open) == _MOST_OPEN:
                self.end(next(iter(self._open)))
            now = int((self._epoch + time.monotonic()) * 1000)
            prompt = request.prompt_tokens + request.key.lookahead
            waited = 0 if arrival is None else self.order - arrival
            self._open[name] = _Unfinished(self._next_order(), now, waited, prompt, request)
        elif resumed := self._open.get(name):
            resumed.pages_of_earlier_lives, resumed.life = resumed.cached_pages, request

    def end(self, name: Hashable) -> None:
        """Write the line of the request of this name, if there is one."""
        if (ended := self._open.pop(name, None)) is None or self._file.stopped:
            return
        key, hints = ended.life.key, ended.life.hold.hints
        # An engine may know tokens that have no KV. A replay would cache a page that they filled.
        most = (ended.cached_pages + 1) * self._page_size - 1
        tokens = max(ended.prompt_tokens, min(len(key.tokens) + key.lookahead, most))
        line = {
            "order": ended.order,
            "timestamp": ended.timestamp,
            "input_length": ended.prompt_tokens,
            "output_length": tokens - ended.prompt_tokens,
            "hash_ids": self._blocks.ids(key, tokens),
        }
        overlap = self.order - ended.order - 1
        counts = {"waited": ended.waited, "overlap": overlap, "priority": hints.priority}
        line |= {field: count for field, count in counts.items() if count > 0}
        self._write(line if hints.keep else line | {"keep": False})

    def order_of(self, name: Hashable = None) -> int | None:
        """Return the `order` of the running request of this name, or without one of the newest."""
        found = self._open.get(name) if name else next(reversed(self._open.values()), None)
        return None if found is None else found.order

    def end_all(self) -> None:
        for name in list(self._open):
            self.end(name)

    def flush(self) -> None:
        """Write a line which says that the cache was emptied."""
        if self.order:  # Before any request there is nothing to empty.
            self._write({"order": self._next_order(), "flush": True})

    def close(self) -> None:
        self.end_all()
        self._write_header()
        self._file.close()

    def _next_order(self) -> int:
        self.order += 1
        return self.order - 1

    def _write_header(self) -> None:
        # The header is queued apart from the first line. An interrupt may then repeat it, but
        # never after a request's line, where it would start a new run.
        if not self._has_header:
            header = {"hiradix_trace": VERSION, "block_size": self._blocks.size}
            self._append({**header, "setting": self.setting})
            self._has_header = True

    def _write(self, line: dict[str, Any]) -> None:
        self._write_header()
        self._append(line)

    def _append(self, line: dict[str, Any]) -> None:
        if not self._file.stopped:
            self._file.write(f"{json.dumps(line)}\n".encode())
