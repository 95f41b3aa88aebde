"""Layouts and device pools, for replays that describe a model in a few numbers."""

from __future__ import annotations

import re

from hiradix._errors import InvalidArgumentError
from hiradix._layout import Buffer, Layout, group_by_window
from hiradix._store.sizing import pages_for_tokens

WINDOW = 1024
PAGE_SIZE = 64
LAYER_BYTES = 4096  # K and V of 8 heads of 128 in bfloat16.
FULL_TOKENS = 1 << 20


def uniform_layout(
    layers: str, window: int = WINDOW, page_size: int = PAGE_SIZE, layer_bytes: int = LAYER_BYTES
) -> Layout:
    """`layers` is "FULL:SWA", two counts. Each layer keeps `layer_bytes` for a token."""
    counts = re.fullmatch(r"\s*(\d{1,3})\s*:\s*(\d{1,3})\s*", layers, re.ASCII)
    if counts is None or not any(map(int, counts.groups())):
        raise InvalidArgumentError(
            f"--layers must be FULL:SWA such as 1:5, with 1 to 999 of either, got {layers!r}"
        )
    windows = [None] * int(counts[1]) + [window] * int(counts[2])
    row = ((layer_bytes,), "uint8") if layer_bytes % 2 else ((layer_bytes // 2,), "bfloat16")
    buffers = [(w, Buffer(layer, "kv", *row)) for layer, w in enumerate(windows)]
    return Layout(group_by_window(buffers), page_size)


def device_pages(layout: Layout, full: int | None = None, swa: int | None = None) -> list[int]:
    """Pools of `full` tokens, and of `swa` tokens (a quarter as many) for every window."""
    full = FULL_TOKENS if full is None else full
    swa = max(1, full // 4) if swa is None else swa
    return pages_for_tokens(
        layout, {c.name: full if c.window is None else swa for c in layout.components if c.buffers}
    )
