"""The cache that recorded a trace, from the header's `setting`. Nothing in it is trusted."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import _ITEM_BYTES, Buffer, Component, Layout
from hiradix.replay._run import MAX_HOST_BYTES, MAX_PAGES, Setting
from hiradix.replay._vllm_pool import Vllm

_MAX_COMPONENTS, _MAX_NAME, _MAX_PAGE_SIZE = 64, 256, 1 << 24
_MAX_ALL_PAGES = 2 * MAX_PAGES  # Each takes memory.
_MAX_TOKENS = (1 << 63) - 1
_KINDS = {str: "text", bool: "true or false", list: "a list"}


class RecordedSetting(NamedTuple):
    server: str
    setting: Setting
    """Without a host or packing, which a command may replace or drop."""
    host_bytes: int
    pack: bool


def recorded_setting(header: Mapping[str, Any], page_size: int | None = None) -> RecordedSetting:
    """With another `page_size`, it has the same tokens and bytes in pages of that size."""
    ours = _Object(header.get("setting"), "setting")
    server, size = ours.name("server"), ours.number("page_size", 1, _MAX_PAGE_SIZE)
    page_size = page_size or size
    components, states = [], []
    tokens: dict[str, int] = {}
    for index, fields in enumerate(ours.objects("components", _MAX_COMPONENTS)):
        components.append(component := _component(fields, index, size, page_size))
        if component.state:
            states.append(fields.number("device_pages", 1, MAX_PAGES))
        else:  # FULL without layers has a pool too, which limits a request's length.
            pages = fields.number("device_pages", int(bool(component.buffers)), MAX_PAGES)
            tokens |= {component.name: pages * size} if pages else {}
    if (layout := Layout(components, page_size)).components != tuple(components):
        raise InvalidArgumentError("setting.components must be FULL, then windows, then states")
    setting = Setting(
        layout,
        device_tokens=tokens,
        device_states=min(states, default=None),
        chunk=ours.number("chunk", 1, _MAX_TOKENS),
        eviction=ours.get("eviction", str) if ours.has("eviction") else "learned",
        _vllm=_vllm(ours, size != page_size) if server == "vllm" else None,
    )
    if sum(setting._pages) > _MAX_ALL_PAGES:
        raise InvalidArgumentError(f"setting.components have more than {_MAX_ALL_PAGES:,} pages")
    host, pack = ours.number("host_bytes", 0, MAX_HOST_BYTES), ours.get("pack", bool)
    return RecordedSetting(server, setting, host, pack)


def _vllm(setting: _Object, other_pages: bool) -> Vllm:
    listed = setting.objects("components", _MAX_COMPONENTS)
    # A component takes blocks if and only if it has bytes.
    has_bytes = [bool(fields.number("page_bytes", 0, MAX_HOST_BYTES)) for fields in listed]
    blocks = tuple(
        f.number("blocks", int(has), has * MAX_PAGES)
        for f, has in zip(listed, has_bytes, strict=True)
    )
    interval = 1  # Without one, vLLM keeps every window and state.
    if setting.has("retention_interval"):
        interval = setting.number("retention_interval", 0, _MAX_TOKENS)
    return Vllm(None if other_pages else blocks, interval)


def _component(fields: _Object, layer: int, recorded_size: int, size: int) -> Component:
    """One buffer stands for all of its layers."""
    state, buffers = fields.get("state", bool), []
    if page_bytes := fields.number("page_bytes", 0, MAX_HOST_BYTES):
        if (dtype := fields.name("dtype")) not in _ITEM_BYTES:
            dtype = "uint8"  # Which does not pack.
        scaled = page_bytes if state else page_bytes * size // recorded_size
        shape = (max(1, scaled // _ITEM_BYTES[dtype]),)
        buffers.append(Buffer(layer, "kv", shape, dtype, 1 if state else size))
    window = fields.number("window", 1, _MAX_TOKENS) if fields.has("window") else None
    chunked = fields.get("chunked", bool)
    return Component(fields.name("name"), buffers, window, chunked=chunked, state=state)


class _Object:
    """A JSON object, whose errors say where in the header it is."""

    def __init__(self, value: object, place: str) -> None:
        if not isinstance(value, dict):
            raise InvalidArgumentError(f"{place} must be an object, got {reprlib.repr(value)}")
        self._values, self._place = value, place

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, kind: type) -> Any:
        if type(value := self._values.get(key)) is not kind:
            raise self._error(key, _KINDS[kind])
        return value

    def objects(self, key: str, most: int) -> list[_Object]:
        if not 1 <= len(items := self.get(key, list)) <= most:
            raise self._error(key, f"a list of 1 to {most} items")
        return [_Object(item, f"{self._place}.{key}[{n}]") for n, item in enumerate(items)]

    def name(self, key: str) -> str:
        """It may be shown in a terminal."""
        name: str = self.get(key, str)
        if len(name) > _MAX_NAME or not name.isprintable():
            raise self._error(key, f"printable text of at most {_MAX_NAME} characters")
        return name

    def number(self, key: str, least: int, most: int) -> int:
        value = self._values.get(key)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self._error(key, f"a whole number from {least} to {most:,}")
        return value

    def _error(self, key: str, wanted: str) -> InvalidArgumentError:
        got = reprlib.repr(self._values[key]) if self.has(key) else "none"
        return InvalidArgumentError(f"{self._place}.{key} must be {wanted}, got {got}")
