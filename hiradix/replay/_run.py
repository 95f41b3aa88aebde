"""Serves prompts one at a time from a planner whose copies move nothing."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from hiradix._errors import InvalidArgumentError, NeverFitsError
from hiradix._format import PageFormat, require_host_page
from hiradix._keys import Key, Namespace, Tokens, TokensLike, as_tokens, as_unchecked_tokens
from hiradix._layout import Layout
from hiradix._planner.contract import Planner
from hiradix._planner.owners.own import OwnOwner
from hiradix._planner.request import NotYet
from hiradix._plans import ArenaShape, CopyResult
from hiradix._step.requests import LeasedRequest, Requests
from hiradix._store.sizing import pages_for_memory, pages_for_tokens
from hiradix._tree.node import Hints
from hiradix._units import format_size, parse_size, whole_number

CHUNK = 8192
MAX_PAGES = 1 << 27
MAX_HOST_BYTES = 1 << 48
_LEAST_STEP = 16  # Of an answer, in tokens.


@dataclass(frozen=True)
class Setting:
    """A cache to replay on, sized as a `PrefixCache` is: by `device_memory` or `device_tokens`.

    `chunk` is the most tokens in a prefill step. With `pack`, pages are taken to shrink as real KV
    does.
    """

    layout: Layout
    _: KW_ONLY
    device_memory: int | str | None = None
    device_tokens: int | Mapping[str, int] | None = None
    device_states: int | None = None
    host_memory: int | str = 0
    chunk: int = CHUNK
    pack: bool = False
    _pages: list[int] = field(init=False, repr=False, compare=False)
    _host_bytes: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        layout, states = self.layout, self.device_states
        if not isinstance(layout, Layout):
            raise InvalidArgumentError(f"layout must be a Layout, got {type(layout).__name__}")
        whole_number(self.chunk, "chunk", 1)
        if not isinstance(self.pack, bool):
            raise InvalidArgumentError(f"pack must be True or False, got {self.pack!r}")
        if self.pack and not any(page.kinds for page in PageFormat.of(layout)):
            raise InvalidArgumentError(
                "nothing would be packed: that takes pages of 8 KiB or more, of bf16, fp16 or FP8"
            )
        if self.device_memory is not None and self.device_tokens is None:
            name, pages = "device_memory", pages_for_memory(layout, self.device_memory, states)
        elif self.device_tokens is not None and self.device_memory is None:
            name, pages = "device_tokens", pages_for_tokens(layout, self.device_tokens, states)
        else:
            raise InvalidArgumentError("give exactly one of device_memory and device_tokens")
        # The free lists and the arena's records are real, even though the pages are not.
        if max(pages) > MAX_PAGES:
            name = "device_states" if states == max(pages) else name
            raise InvalidArgumentError(
                f"{name} is too large: a replayed pool has at most {MAX_PAGES:,} pages"
            )
        if (host := parse_size(self.host_memory, "host_memory")) > MAX_HOST_BYTES:
            raise InvalidArgumentError(
                "host_memory is too large: a replayed host has at most "
                f"{format_size(MAX_HOST_BYTES)}"
            )
        if host:
            require_host_page(layout, host)
        object.__setattr__(self, "_pages", pages)
        object.__setattr__(self, "_host_bytes", host)

    @property
    def device_bytes(self) -> int:
        """What the pages of all device pools hold."""
        return sum(n * size for n, size in zip(self._pages, self.layout.page_bytes, strict=True))

    @property
    def _fitting_chunk(self) -> int:
        """`chunk`, or as many whole pages as every SWA pool can hold beside a window."""
        layout, chunk = self.layout, self.chunk
        for component, pages in zip(layout.components, self._pages, strict=True):
            if component.window is not None:
                room = pages - layout.pages_for(component.window - 1)
                # A step that starts in mid-page may touch one page more.
                if layout.pages_for(chunk) + bool(chunk % layout.page_size) > room:
                    chunk = max(1, min(room, chunk // layout.page_size)) * layout.page_size
        return min(chunk, self.chunk)


class Replayer:
    """Copies are retired one request late: they stay in flight through the next request.

    A request that needs the pages which they hold waits for them, as it would in a server.
    """

    def __init__(self, setting: Setting) -> None:
        self._setting, self._chunk = setting, setting._fitting_chunk
        self._in_flight: list[int] = []
        owner, shape = OwnOwner(setting._pages), ArenaShape.for_budget(setting._host_bytes)
        self._planner = Planner(
            setting.layout,
            owner,
            shape,
            lambda plan: self._in_flight.append(plan.id),
            pack=setting.pack,
        )
        self._requests = Requests(self._planner)
        self._overdue = self._waits = self._never_fit = self._never_fit_tokens = 0
        self._nanoseconds = 0

    def serve(
        self,
        prompt: TokensLike,
        namespace: Namespace | None = None,
        *,
        answer: TokensLike = (),
        priority: int = 0,
        keep: bool = True,
    ) -> int:
        """Prefill a prompt, generate its `answer`, release it, and return its hit."""
        if not isinstance(keep, bool):
            raise InvalidArgumentError(f"keep must be True or False, got {keep!r}")
        hints = Hints(whole_number(priority, "priority"), keep)
        tokens, generated = as_unchecked_tokens(prompt), as_tokens(answer)
        start = time.thread_time_ns()
        try:
            request = self._admit(Key(tokens, namespace), hints)
        except NeverFitsError:
            hit = 0
            self._never_fit += 1
            self._never_fit_tokens += len(tokens)
        else:
            hit = request.length
            self._prefill(request, tokens)
            self._generate(request, generated)
            self._requests.release(request)
        self._retire(self._overdue)
        self._overdue = len(self._in_flight)
        self._nanoseconds += time.thread_time_ns() - start
        return hit

    def flush(self) -> None:
        """Empty the device and the host."""
        self._planner.flush()

    def finish(self) -> dict[str, Any]:
        """End the copies in flight, and report on all that was served."""
        self._retire_all()
        stats, setting, layout = self._planner.stats, self._setting, self._setting.layout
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
                "state": stats.miss_state,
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
                for component, pages in zip(layout.components, setting._pages, strict=True)
                if component.buffers and not component.state
            },
            "device_states": setting._pages[-1] if layout._states else 0,
            "device_bytes": setting.device_bytes,
            "host_bytes": setting._host_bytes,
            "packed": setting.pack,
        }

    def _admit(self, key: Key, hints: Hints) -> LeasedRequest:
        while self._requests.admit(request := self._requests.match(key, self._chunk, hints)):
            self._wait_for_copies()
        return request

    def _prefill(self, request: LeasedRequest, prompt: Tokens) -> None:
        while (start := request.length) < len(prompt):
            end = start + self._chunk
            if request.states:
                end = min(end, request.next_snapshot(self._setting.layout))
            self._step(request, prompt[start:end])

    def _generate(self, request: LeasedRequest, answer: Tokens) -> None:
        """A page at a time evicts just as a token at a time does. Tiny pages go several at once."""
        layout, first = self._setting.layout, request.length
        size, last = layout.page_size, first + len(answer)
        step = layout.pages_for(_LEAST_STEP) * size
        while (start := request.length) < last:
            end = start - start % step + step
            if end > last:  # The last whole page leaves the answer's state.
                end = last - last % size if last - last % size > start else last
            try:
                self._step(request, answer[start - first : end - first])
            except NeverFitsError:
                if step == size:
                    return
                step = size

    def _step(self, request: LeasedRequest, tokens: Tokens) -> None:
        requests = self._requests
        while isinstance(batch := requests.prepare([request], tokens, [len(tokens)]), NotYet):
            self._wait_for_copies()
        requests.commit(batch, requests.check_commit(batch, None))

    def _wait_for_copies(self) -> None:
        assert self._in_flight, "nothing else stands in the way of a lone request"
        self._waits += 1
        self._retire_all()

    def _retire(self, copies: int) -> None:
        if copies:
            ended, self._in_flight = self._in_flight[:copies], self._in_flight[copies:]
            self._planner.retire(map(CopyResult, ended))

    def _retire_all(self) -> None:
        while self._in_flight:
            self._retire(len(self._in_flight))
        self._overdue = 0
