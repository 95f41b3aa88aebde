"""Layouts, for replays that describe a model in a few numbers."""

from __future__ import annotations

from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Buffer, Layout, group_by_window
from hiradix._base.plans.copies import round_up
from hiradix._base.units import whole_number

WINDOW = 1024
PAGE_SIZE = 64
LAYER_BYTES = 4096  # That is K and V of 8 heads of 128 in bfloat16.
FULL_TOKENS = 1 << 20
V4_PAGE_SIZE = 256
_FLASH_MLA_ALIGN = 576


def uniform_layout(
    full: int,
    swa: int,
    *,
    window: int = WINDOW,
    page_size: int = PAGE_SIZE,
    layer_bytes: int = LAYER_BYTES,
) -> Layout:
    """Returns a layout of so many FULL and SWA layers, each with `layer_bytes` for a token."""
    full, swa = whole_number(full, "full"), whole_number(swa, "swa")
    if not full + swa:
        raise InvalidArgumentError("full and swa are both 0, but a layout needs a layer")
    windows = [None] * full + [whole_number(window, "window", 1)] * swa
    layer_bytes = whole_number(layer_bytes, "layer_bytes", 1)
    row = ((layer_bytes,), "uint8") if layer_bytes % 2 else ((layer_bytes // 2,), "bfloat16")
    buffers = [(w, Buffer(layer, "kv", *row)) for layer, w in enumerate(windows)]
    return Layout(group_by_window(buffers), page_size)


def deepseek_v4_layout(config: Any) -> Layout:
    """Returns the layout of SGLang's pool without a draft, from transformers' configuration."""
    size, window, index = V4_PAGE_SIZE, config.sliding_window, config.index_head_dim
    rotated, rest = config.qk_rope_head_dim, config.head_dim - config.qk_rope_head_dim
    row = 2 * rotated + rest + 8  # A row has bf16 values, FP8 values and the FP8 scales.
    buffers = []
    for layer, kind in enumerate(config.layer_types):
        if (ratio := config.compress_rates.get(kind)) not in (None, 4, 128):
            raise InvalidArgumentError(f"DeepSeek-V4 compresses by 4 or 128, but this by {ratio}")
        pages = [(window, "window", round_up(size * row, _FLASH_MLA_ALIGN))]
        if ratio:
            pages.append((None, "compressed", round_up(size // ratio * row, _FLASH_MLA_ALIGN)))
        if ratio == 4:  # Its groups overlap, so a page keeps 8 rows of each compressor's state.
            pages.append((None, "index", size // ratio * (index + 4)))
            pages.append((window, "state", 8 * 4 * (config.head_dim + index) * 4))
        buffers += [(w, Buffer(layer, name, (n,), "uint8", size)) for w, name, n in pages]
    return Layout(group_by_window(buffers), size)
