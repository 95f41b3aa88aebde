"""The cache that a trace is replayed on, and the sizes that follow from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Layout
from hiradix._base.options import CacheOptions, Eviction, as_bool, require_type
from hiradix._base.plans.host_pages import PageFormat, require_host_page
from hiradix._base.sizing import pages_for_memory, pages_for_tokens
from hiradix._base.units import format_size, parse_size, whole_number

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

    def __post_init__(self) -> None:
        require_type(self.layout, Layout, "layout")
        whole_number(self.chunk, "chunk", 1)
        CacheOptions(0, pack=as_bool(self.pack, "pack"), eviction=self.eviction)
        if self.pack and not can_pack(self.layout):
            raise InvalidArgumentError(
                "nothing would be packed: that takes pages of 8 KiB or more, of bf16, fp16 or FP8"
            )
        sizes_of(self)  # It refuses sizes that cannot be replayed.

    @property
    def device_bytes(self) -> int:
        """The bytes of all device pools."""
        pools = zip(_device_pages(self), self.layout.page_bytes, strict=True)
        return sum(pages * size for pages, size in pools)


@dataclass(frozen=True, kw_only=True)
class VllmSetting(Setting):
    """A setting whose device cache is vLLM's own, for a trace that vLLM has recorded."""

    blocks: tuple[int, ...] | None = None
    """For each component, the blocks that a page takes. Without them, a page takes its bytes."""
    retention_interval: int = 0
    """Windows and states are also kept every so many tokens, unless this is 0."""


class Sizes(NamedTuple):
    """The sizes of a `Setting`, in the units that a planner takes."""

    pages: list[int]
    """For each component, the pages of its device pool."""
    host_bytes: int
    chunk: int
    """The setting's chunk, or as many whole pages as every SWA pool holds beside a window."""


def sizes_of(setting: Setting) -> Sizes:
    pages = _device_pages(setting)
    if (host := parse_size(setting.host_memory, "host_memory")) > MAX_HOST_BYTES:
        raise InvalidArgumentError(
            f"host_memory is too large: a replayed host has at most {format_size(MAX_HOST_BYTES)}"
        )
    if host:
        require_host_page(setting.layout, host)
    return Sizes(pages, host, _fitting_chunk(setting, pages))


def can_pack(layout: Layout) -> bool:
    return any(page.kinds for page in PageFormat.of(layout))


def _device_pages(setting: Setting) -> list[int]:
    layout, states = setting.layout, setting.device_states
    if setting.device_memory is not None and setting.device_tokens is None:
        name, pages = "device_memory", pages_for_memory(layout, setting.device_memory, states)
    elif setting.device_tokens is not None and setting.device_memory is None:
        name, pages = "device_tokens", pages_for_tokens(layout, setting.device_tokens, states)
    else:
        raise InvalidArgumentError("give exactly one of device_memory and device_tokens")
    # The free lists take real memory, even though the pages do not.
    if max(pages) > MAX_PAGES:
        name = "device_states" if states == max(pages) else name
        raise InvalidArgumentError(
            f"{name} is too large: a replayed pool has at most {MAX_PAGES:,} pages"
        )
    return pages


def _fitting_chunk(setting: Setting, pools: Sequence[int]) -> int:
    layout, chunk = setting.layout, setting.chunk
    for component, pages in zip(layout.components, pools, strict=True):
        if component.window is not None:
            room = pages - layout.pages_for(component.window - 1)
            # A step that starts in mid-page may touch one page more. Where the window alone
            # fills the pool, a smaller chunk lets no more requests fit.
            if 0 < room < layout.pages_for(chunk) + bool(chunk % layout.page_size):
                chunk = max(1, min(room, chunk // layout.page_size)) * layout.page_size
    return min(chunk, setting.chunk)
