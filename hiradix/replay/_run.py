"""One cache to replay on, and its result."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from hiradix._base.errors import InvalidArgumentError, NeverFitsError
from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, Namespace, Tokens, TokensLike, as_tokens
from hiradix._base.layout import FULL, Layout
from hiradix._base.plans.host_pages import PageFormat, require_host_page
from hiradix._base.sizing import pages_for_memory, pages_for_tokens
from hiradix._base.units import format_size, parse_size, whole_number
from hiradix._planner.owners.owner import Owner
from hiradix._planner.policy.eviction import Eviction, require_eviction
from hiradix._planner.tree.node import Hints
from hiradix.replay._driver import Driver, Host
from hiradix.replay._own_driver import OwnDriver
from hiradix.replay._vllm_driver import VllmDriver
from hiradix.replay._vllm_pool import Vllm, VllmPool

CHUNK = 8192
MAX_PAGES = 1 << 27
MAX_HOST_BYTES = 1 << 48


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
    eviction: Eviction = "learned"
    _vllm: Vllm | None = field(default=None, repr=False)
    """From a trace that vLLM has recorded."""
    _pages: list[int] = field(init=False, repr=False, compare=False)
    _host_bytes: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        layout, states = self.layout, self.device_states
        if not isinstance(layout, Layout):
            raise InvalidArgumentError(f"layout must be a Layout, got {type(layout).__name__}")
        whole_number(self.chunk, "chunk", 1)
        _require_bools(pack=self.pack)
        require_eviction(self.eviction)
        if self.pack and not can_pack(layout):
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
    def _most_tokens(self) -> int:
        """More than so many the device and the host never have together."""
        sizes = self.layout.page_bytes
        on_host = 2 * self._host_bytes // (sizes[FULL] or sum(sizes))  # Packed, or not.
        return (self._pages[FULL] + on_host) * self.layout.page_size

    @property
    def _fitting_chunk(self) -> int:
        """`chunk`, or as many whole pages as every SWA pool can hold beside a window."""
        layout, chunk = self.layout, self.chunk
        for component, pages in zip(layout.components, self._pages, strict=True):
            if component.window is not None:
                room = pages - layout.pages_for(component.window - 1)
                # A step that starts in mid-page may touch one page more. Where the window alone
                # fills the pool, a smaller chunk lets no more requests fit.
                if 0 < room < layout.pages_for(chunk) + bool(chunk % layout.page_size):
                    chunk = max(1, min(room, chunk // layout.page_size)) * layout.page_size
        return min(chunk, self.chunk)


def can_pack(layout: Layout) -> bool:
    return any(page.kinds for page in PageFormat.of(layout))


def checked_key(prompt: TokensLike, namespace: Namespace | None) -> Key:
    if not len(tokens := as_tokens(prompt)):
        raise InvalidArgumentError("the prompt is empty")
    return Key(tokens, namespace)


def checked_request(
    prompt: TokensLike,
    namespace: Namespace | None,
    answer: TokensLike,
    priority: int,
    keep: bool,
    overlap: int,
) -> tuple[Key, Tokens, Hints, int]:
    _require_bools(keep=keep)
    key, hints = checked_key(prompt, namespace), Hints(whole_number(priority, "priority"), keep)
    return key, as_tokens(answer), hints, whole_number(overlap, "overlap")


def _require_bools(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise InvalidArgumentError(f"{name} must be True or False, got {value!r}")


def _make_driver(setting: Setting) -> Driver[Owner]:
    layout, chunk = setting.layout, setting._fitting_chunk
    host = Host(setting._host_bytes, setting.pack, setting.eviction)
    if setting._vllm is None:
        return OwnDriver(layout, setting._pages, host, chunk)
    device = VllmPool(layout, setting._pages, chunk, setting._vllm)
    return VllmDriver(layout, device, host, chunk)


class Replayer:
    """An empty cache that moves no bytes."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._chunk = setting, setting._fitting_chunk
        self._driver = _make_driver(setting)
        self._planner = self._driver.planner
        self._never_fit = self._never_fit_tokens = self._nanoseconds = 0

    def expect(self, prompt: TokensLike, namespace: Namespace | None = None) -> None:
        """A request begins to wait in a queue, so its prefix is evicted last."""
        self._planner.expect(checked_key(prompt, namespace))

    def serve(
        self,
        prompt: TokensLike,
        namespace: Namespace | None = None,
        *,
        answer: TokensLike = (),
        priority: int = 0,
        keep: bool = True,
        overlap: int = 0,
    ) -> int:
        """Prefill a prompt, generate its `answer`, and return its hit.

        It keeps its pages while `overlap` later requests are served, unless they need the room.
        """
        return self._serve(*checked_request(prompt, namespace, answer, priority, keep, overlap))

    def flush(self) -> None:
        """Empty the device and the host."""
        self._driver.flush()

    def finish(self) -> dict[str, Any]:
        """End the running requests and the copies in flight, and report on all that was served."""
        self._driver.finish()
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
            "waits_for_copies": self._driver.waits,
            "us_per_request": round(self._nanoseconds / 1000 / max(requests, 1), 1),
            "page_size": layout.page_size,
            "chunk": self._chunk,
            "device_tokens": {
                component.name: pages * layout.page_size
                for component, pages in zip(layout.components, setting._pages, strict=True)
                if component.buffers and not component.state
            },
            "device_states": setting._pages[-1] if Geometry(layout).states else 0,
            "device_bytes": setting.device_bytes,
            "host_bytes": setting._host_bytes,
            "packed": setting.pack,
            "eviction": setting.eviction,
        }

    def _serve(self, key: Key, answer: Tokens, hints: Hints, overlap: int) -> int:
        start = time.thread_time_ns()
        try:
            hit = self._driver.serve(key, answer, hints, overlap)
        except NeverFitsError:
            hit = 0
            self._never_fit += 1
            self._never_fit_tokens += len(key.tokens)
        self._nanoseconds += time.thread_time_ns() - start
        return hit
