"""Reads the cache that recorded a trace from the trace's header, and checks every field."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from hiradix._base.errors import LayoutError
from hiradix._base.layout import Buffer, Component, Layout
from hiradix.replay._setting import MAX_HOST_BYTES, MAX_PAGES, Setting, VllmSetting, sizes_of
from hiradix.replay._traces.records import (
    Record,
    bounded,
    get,
    need,
    of_kind,
    optional,
    show,
    within,
)

_MAX_COMPONENTS, _MAX_NAME, _MAX_PAGE_SIZE = 64, 256, 1 << 24
_MAX_ALL_PAGES = 2 * MAX_PAGES  # Every page of a pool takes some real memory.
_MAX_TOKENS = (1 << 63) - 1


class RecordedSetting(NamedTuple):
    server: str
    setting: Setting
    """The recorded cache without its host and packing, which flags may replace."""
    host_bytes: int
    pack: bool


class _Pool(NamedTuple):
    """A recorded component and its device pool."""

    component: Component
    pages: int
    blocks: int
    """Under vLLM, the blocks that one page takes."""


def recorded_setting(header: Record, page_size: int | None = None) -> RecordedSetting:
    """Raises `ValueError` for a bad header. With another `page_size`, the pools keep their size."""
    fields = of_kind(get(header, "setting"), dict, "setting")
    with within("setting."):
        server, size = _name(fields, "server"), bounded(fields, "page_size", 1, _MAX_PAGE_SIZE)
        page_size, pools = page_size or size, []
        listed = of_kind(need(fields, "components"), list, "components")
        if not 1 <= len(listed) <= _MAX_COMPONENTS:
            raise ValueError(f"components must have 1 to {_MAX_COMPONENTS} items")
        for index, item in enumerate(listed):
            of_kind(item, dict, where := f"components[{index}]")
            with within(f"{where}."):
                pools.append(_pool(item, index, size, page_size, in_blocks=server == "vllm"))
        options: dict[str, Any] = {
            "chunk": bounded(fields, "chunk", 1, _MAX_TOKENS),
            "eviction": optional(fields, "eviction", "learned"),
        }
        if server == "vllm":
            # Without an interval, vLLM keeps every window and state.
            interval = bounded(fields, "retention_interval", 0, _MAX_TOKENS, default=1)
            blocks = tuple(pool.blocks for pool in pools) if size == page_size else None
            options |= {"blocks": blocks, "retention_interval": interval}
        host, pack = bounded(fields, "host_bytes", 0, MAX_HOST_BYTES), _flag(fields, "pack")
    components = tuple(pool.component for pool in pools)
    if (layout := Layout(components, page_size)).components != components:
        raise ValueError("setting.components must be FULL, then windows, then states")
    setting = (VllmSetting if server == "vllm" else Setting)(
        layout,
        device_tokens={c.name: pages * size for c, pages, _ in pools if pages and not c.state},
        device_states=min((pages for c, pages, _ in pools if c.state), default=None),
        **options,
    )
    if sum(sizes_of(setting).pages) > _MAX_ALL_PAGES:
        raise ValueError(f"setting.components have more than {_MAX_ALL_PAGES:,} pages")
    return RecordedSetting(server, setting, host, pack)


def _pool(fields: Record, layer: int, recorded_size: int, size: int, *, in_blocks: bool) -> _Pool:
    """Reads a component for pages of `size` tokens. One buffer stands for all of its layers."""
    state, buffers = _flag(fields, "state"), []
    if page_bytes := bounded(fields, "page_bytes", 0, MAX_HOST_BYTES):
        try:
            item = Buffer(layer, "kv", (1,), _name(fields, "dtype"), 1 if state else size)
        except LayoutError:  # An unknown type is taken for bytes, which do not pack.
            item = Buffer(layer, "kv", (1,), "uint8", 1 if state else size)
        scaled = page_bytes if state else page_bytes * size // recorded_size
        buffers.append(replace(item, shape=(max(1, scaled // item.row_bytes),)))
    window = bounded(fields, "window", 1, _MAX_TOKENS, default=0) or None
    chunked = _flag(fields, "chunked")
    component = Component(_name(fields, "name"), buffers, window, chunked=chunked, state=state)
    # FULL without layers takes no blocks, but may have a pool, which limits a request's length.
    least = int(bool(buffers))
    pages = bounded(fields, "device_pages", least, MAX_PAGES)
    blocks = bounded(fields, "blocks", least, least * MAX_PAGES) if in_blocks else 0
    return _Pool(component, pages, blocks)


def _flag(fields: Record, key: str) -> bool:
    return of_kind(need(fields, key), bool, key)


def _name(fields: Record, key: str) -> str:
    """Returns a field of text that is safe to show in a terminal."""
    if len(name := of_kind(need(fields, key), str, key)) > _MAX_NAME or not name.isprintable():
        raise ValueError(
            f"{key} must be printable text of at most {_MAX_NAME} characters, got {show(name)}"
        )
    return name
