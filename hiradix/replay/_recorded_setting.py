"""The cache that recorded a trace, from the header's `setting`. Nothing in it is trusted."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from hiradix._errors import InvalidArgumentError
from hiradix._layout import _ITEM_BYTES, Buffer, Component, Layout
from hiradix.replay._run import MAX_HOST_BYTES, MAX_PAGES, Setting

_MAX_COMPONENTS, _MAX_NAME, _MAX_PAGE_SIZE = 64, 256, 1 << 24
_MAX_TOKENS = (1 << 63) - 1
_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "an object"}


class RecordedSetting(NamedTuple):
    server: str
    setting: Setting
    """Without a host or packing, which a command may replace or drop."""
    host_bytes: int
    pack: bool


def recorded_setting(header: Mapping[str, Any], page_size: int | None = None) -> RecordedSetting:
    """With another `page_size`, it has the same tokens and bytes in pages of that size."""
    ours = _Object(header.get("setting"), "setting")
    size, listed = ours.number("page_size", 1, _MAX_PAGE_SIZE), ours.get("components", list)
    if not 1 <= len(listed) <= _MAX_COMPONENTS:
        raise InvalidArgumentError(f"setting.components must have 1 to {_MAX_COMPONENTS} items")
    components, states = [], []
    tokens: dict[str, int] = {}
    for index, item in enumerate(listed):
        fields = _Object(item, f"setting.components[{index}]")
        components.append(component := _component(fields, index, size, page_size or size))
        if component.state:
            states.append(fields.number("device_pages", 1, MAX_PAGES))
        else:  # FULL without layers has a pool too, which limits a request's length.
            pages = fields.number("device_pages", int(bool(component.buffers)), MAX_PAGES)
            tokens |= {component.name: pages * size} if pages else {}
    setting = Setting(
        Layout(components, page_size or size),
        device_tokens=tokens,
        device_states=min(states, default=None),
        chunk=ours.number("chunk", 1, _MAX_TOKENS),
        host_only=(server := ours.name("server")) == "vllm",
    )
    host, pack = ours.number("host_bytes", 0, MAX_HOST_BYTES), ours.get("pack", bool)
    return RecordedSetting(server, setting, host, pack)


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
