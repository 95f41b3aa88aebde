"""Follows each request from its arrival to its end, and makes its line of a trace.

It steers nothing, so that one rank of a group can record while the others do not.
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

# Records are bounded, in case an engine fails to say that some requests have ended.
_MOST_OPEN = 1 << 14


def prompt_identity(key: Key) -> Hashable:
    """Return a value that finds a waiting request again, as an engine makes a new key each time.

    It holds the names themselves, because Python's `hash` is the same for "x" and b"x".
    """
    return key.root, key.media, xxh3_128_intdigest(key.tokens.tobytes())


@dataclass(slots=True)
class _Unfinished:
    """A request whose line is not written yet. `life` is its latest admission, and earlier ones
    have cached `pages`."""

    order: int
    timestamp: int
    waited: int
    prompt: int
    life: Request
    pages: int = 0

    @property
    def cached_pages(self) -> int:
        return max(self.pages, self.life.end, self.life.offered)


class Recorder:
    """Writes a trace. The header waits for the first line, and until then `setting` may change."""

    def __init__(self, file: TraceFile, page_size: int, setting: dict[str, Any]) -> None:
        self.setting, self._file, self._headed = setting, file, False
        self._size, self._blocks = page_size, BlockIds(page_size)
        self._open: dict[Hashable, _Unfinished] = {}
        self._waiting: dict[Hashable, int] = {}
        """For each waiting request, by `prompt_identity`, the `order` at which it began to wait."""
        self.order = 0
        """The number that the next request or flush will have in the trace."""
        self._epoch = time.time() - time.monotonic()  # The wall clock may be set back.

    def expect(self, key: Key) -> None:
        self._waiting.setdefault(prompt_identity(key), self.order)
        if len(self._waiting) > _MOST_OPEN:
            del self._waiting[next(iter(self._waiting))]

    def admit(self, request: Request, again: bool, name: Hashable) -> None:
        arrival = self._waiting.pop(prompt_identity(request.key), None) if self._waiting else None
        if not again:
            self.end(name)
            if len(self._open) == _MOST_OPEN:
                self.end(next(iter(self._open)))
            now = int((self._epoch + time.monotonic()) * 1000)
            prompt = request.prompt_tokens + request.key.lookahead
            waited = 0 if arrival is None else self.order - arrival
            self._open[name] = _Unfinished(self._next_order(), now, waited, prompt, request)
        elif ours := self._open.get(name):
            ours.pages, ours.life = ours.cached_pages, request

    def end(self, name: Hashable) -> None:
        if (ours := self._open.pop(name, None)) is None or self._file.stopped:
            return
        key, hints = ours.life.key, ours.life.hold.hints
        # An engine may know tokens that have no KV, and they must not fill a page.
        known = min(len(key.tokens) + key.lookahead, (ours.cached_pages + 1) * self._size - 1)
        tokens = max(known, ours.prompt)
        line = {
            "order": ours.order,
            "timestamp": ours.timestamp,
            "input_length": ours.prompt,
            "output_length": tokens - ours.prompt,
            "hash_ids": self._blocks.ids(key, tokens),
            **({"waited": ours.waited} if ours.waited else {}),
            **({"overlap": later} if (later := self.order - ours.order - 1) else {}),
            **({"priority": hints.priority} if hints.priority > 0 else {}),
            **({} if hints.keep else {"keep": False}),
        }
        self._write(line)

    def order_of(self, name: Hashable = None) -> int | None:
        """Return the `order` of the running request of this name, or else of the newest one."""
        ours = self._open.get(name) if name else next(reversed(self._open.values()), None)
        return None if ours is None else ours.order

    def end_all(self) -> None:
        for name in list(self._open):
            self.end(name)

    def flush(self) -> None:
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
        """Write the header once, by itself.

        An interrupt may then cause a second header, but never one after a request's line.
        """
        if not self._headed:
            header = {"hiradix_trace": VERSION, "block_size": self._blocks.size}
            self._append({**header, "setting": self.setting})
            self._headed = True

    def _write(self, line: dict[str, Any]) -> None:
        self._write_header()
        self._append(line)

    def _append(self, line: dict[str, Any]) -> None:
        if not self._file.stopped:
            self._file.write(f"{json.dumps(line)}\n".encode())
