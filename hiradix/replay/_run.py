"""Serves prompts one at a time from a planner whose copies move nothing."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from hiradix._errors import CacheFullError, InvalidArgumentError, NeverFitsError
from hiradix._keys import Key, Tokens, TokensLike, as_unchecked_tokens
from hiradix._layout import Layout
from hiradix._planner.planner import Planner
from hiradix._planner.requests import Requests
from hiradix._plans import ArenaShape, CopyResult, PageFormat
from hiradix._store.pages import OwnPages
from hiradix._units import format_size, whole_number

CHUNK = 8192
MAX_PAGES = 1 << 27
MAX_HOST_BYTES = 1 << 48

T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    """A cache to replay on. `pages` are the device pools by component, and `chunk` the most
    tokens in a prefill step. With `pack`, bf16 pages are taken to pack without overflow."""

    layout: Layout
    pages: Sequence[int]
    host_bytes: int = 0
    chunk: int = CHUNK
    pack: bool = False

    def __post_init__(self) -> None:
        whole_number(self.chunk, "the chunk", 1)
        if len(self.pages) != len(self.layout.components):
            raise InvalidArgumentError("pages must have one count for each component")
        if self.pack and not any(page.value_bytes for page in PageFormat.of(self.layout)):
            raise InvalidArgumentError(
                "nothing would be packed: that takes bfloat16 pages of about 12 KiB or more"
            )
        # The free lists and the arena's records are real, even though the pages are not.
        if max(whole_number(count, "a pool's pages", 1) for count in self.pages) > MAX_PAGES:
            raise InvalidArgumentError(f"a replayed pool has at most {MAX_PAGES:,} pages")
        if whole_number(self.host_bytes, "the host size") > MAX_HOST_BYTES:
            raise InvalidArgumentError(f"a replayed host has at most {format_size(MAX_HOST_BYTES)}")

    @property
    def device_bytes(self) -> int:
        return sum(n * size for n, size in zip(self.pages, self.layout.page_bytes, strict=True))

    @property
    def fitting_chunk(self) -> int:
        """`chunk`, or as many whole pages as every SWA pool can hold beside a window."""
        layout, chunk = self.layout, self.chunk
        for component, pages in zip(layout.components, self.pages, strict=True):
            if component.window is not None:
                room = pages - layout.pages_for(component.window - 1)
                # A step that starts in mid-page may touch one page more.
                if layout.pages_for(chunk) + bool(chunk % layout.page_size) > room:
                    chunk = max(1, min(room, chunk // layout.page_size)) * layout.page_size
        return min(chunk, self.chunk)

    def with_host_ratio(self, ratio: float) -> Self:
        """The same, with a host of `ratio` times the device's bytes."""
        if not 0 <= ratio <= MAX_HOST_BYTES:
            raise InvalidArgumentError(f"a host ratio must be finite and not negative, got {ratio}")
        return replace(self, host_bytes=int(ratio * self.device_bytes))


class Replayer:
    """Copies are retired one request late: they stay in flight through the next request.

    A request that needs the pages which they hold waits for them, as it would in a server.
    """

    def __init__(self, setting: Setting) -> None:
        self.setting, self._chunk = setting, setting.fitting_chunk
        self._in_flight: list[int] = []
        pages, shape = OwnPages(setting.pages), ArenaShape.for_budget(setting.host_bytes)
        self._planner = Planner(
            setting.layout,
            pages,
            shape,
            lambda plan: self._in_flight.append(plan.id),
            pack=setting.pack,
        )
        self._requests = Requests(self._planner, pages)
        self._overdue = self._waits = self._never_fit = self._never_fit_tokens = 0
        self._nanoseconds = 0

    def serve(self, prompt: TokensLike) -> int:
        """Prefill and release a prompt, and return its hit."""
        tokens = as_unchecked_tokens(prompt)
        start = time.thread_time_ns()
        try:
            hit = self._prefill(tokens)
        except NeverFitsError:
            hit = 0
            self._never_fit += 1
            self._never_fit_tokens += len(tokens)
        self._retire(self._overdue)
        self._overdue = len(self._in_flight)
        self._nanoseconds += time.thread_time_ns() - start
        return hit

    def finish(self) -> dict[str, Any]:
        """End the copies in flight, and report on all that was served."""
        self._retire_all()
        stats, setting, layout = self._planner.stats, self.setting, self.setting.layout
        requests = stats.requests + self._never_fit
        tokens = stats.prompt_tokens + self._never_fit_tokens
        return {
            "requests": requests,
            "prompt_tokens": tokens,
            "hit_rate": (stats.hit_device + stats.hit_host) / max(tokens, 1),
            "hits": {"device": stats.hit_device, "host": stats.hit_host},
            "misses": {
                "unseen": stats.miss_unseen,
                "evicted": stats.miss_evicted,
                "window": stats.miss_window,
                "never_fit": self._never_fit_tokens,
            },
            "bytes_copied": {"to_host": stats.backup_bytes, "to_device": stats.restore_bytes},
            "never_fit_requests": self._never_fit,
            "waits_for_copies": self._waits,
            "us_per_request": round(self._nanoseconds / 1000 / max(requests, 1), 1),
            "page_size": layout.page_size,
            "chunk": self._chunk,
            "device_tokens": {
                component.name: pages * layout.page_size
                for component, pages in zip(layout.components, setting.pages, strict=True)
                if component.buffers
            },
            "device_bytes": setting.device_bytes,
            "host_bytes": setting.host_bytes,
            "packed": setting.pack,
        }

    def _prefill(self, prompt: Tokens) -> int:
        requests, chunk = self._requests, self._chunk
        request = self._patiently(requests.acquire, Key(prompt), chunk)
        for start in range(request.length, len(prompt), chunk):
            piece = prompt[start : start + chunk]
            batch = self._patiently(requests.prepare, [request], piece, [len(piece)])
            requests.commit(batch, requests.check_commit(batch, None))
        requests.release(request)
        return request.match.hit

    def _patiently(self, reserve: Callable[..., T], *arguments: Any) -> T:
        try:
            return reserve(*arguments)
        except CacheFullError:
            self._waits += 1
            self._retire_all()
        return reserve(*arguments)

    def _retire(self, copies: int) -> None:
        if copies:
            ended, self._in_flight = self._in_flight[:copies], self._in_flight[copies:]
            self._planner.retire(map(CopyResult, ended))

    def _retire_all(self) -> None:
        while self._in_flight:
            self._retire(len(self._in_flight))
        self._overdue = 0
