"""Layouts, for replays that describe a model in a few numbers."""

from __future__ import annotations

from hiradix._errors import InvalidArgumentError
from hiradix._layout import Buffer, Layout, group_by_window
from hiradix._units import whole_number

WINDOW = 1024
PAGE_SIZE = 64
LAYER_BYTES = 4096  # K and V of 8 heads of 128 in bfloat16.
FULL_TOKENS = 1 << 20


def uniform_layout(
    full: int,
    swa: int,
    *,
    window: int = WINDOW,
    page_size: int = PAGE_SIZE,
    layer_bytes: int = LAYER_BYTES,
) -> Layout:
    """`full` FULL layers and `swa` SWA layers, each of which keeps `layer_bytes` for a token."""
    full, swa = whole_number(full, "full"), whole_number(swa, "swa")
    if not full + swa:
        raise InvalidArgumentError("full and swa are both 0, but a layout needs a layer")
    windows = [None] * full + [whole_number(window, "window", 1)] * swa
    layer_bytes = whole_number(layer_bytes, "layer_bytes", 1)
    row = ((layer_bytes,), "uint8") if layer_bytes % 2 else ((layer_bytes // 2,), "bfloat16")
    buffers = [(w, Buffer(layer, "kv", *row)) for layer, w in enumerate(windows)]
    return Layout(group_by_window(buffers), page_size)
