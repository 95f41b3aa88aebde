"""The models that the machine runs on: named ones, and ones with odd sizes that are drawn."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from hiradix._base.layout import Buffer, Component, Layout, group_by_window

_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "uint8")


def _layout(
    page_size: int,
    *buffers: tuple[int | None, Buffer],
    states: Sequence[Component] = (),
    shard: tuple[int, int] = (1, 0),
) -> Layout:
    return Layout([*group_by_window(buffers), *states], page_size, context_parallel=shard)


def _state(*layers: int, name: str = "state", width: int = 12) -> Component:
    shapes = (("conv", (3, width), "bfloat16"), ("recurrent", (2, 5), "float32"))
    buffers = [Buffer(layer, *shape) for layer in layers for shape in shapes]
    return Component(name, buffers, state=True)


def _kv(
    layer: int, window: int | None, width: int = 16, *, sharded: bool = False
) -> tuple[int | None, Buffer]:
    return window, Buffer(layer, "kv", (width,), "bfloat16", sharded=sharded)


def _groups(layers: Sequence[int], window: int, width: int) -> list[Component]:
    return [Component(f"swa {i}", [_kv(i, window, width)[1]], window) for i in layers]


LAYOUTS = {
    "hybrid": _layout(4, _kv(0, 8), _kv(1, None), _kv(2, 8), _kv(3, None)),
    "page-1": _layout(1, _kv(0, None), _kv(1, 3)),
    "page-16": _layout(16, _kv(0, 21, 4), _kv(1, None, 4)),
    "two-windows": _layout(2, _kv(0, 3), _kv(1, None), _kv(2, 9, sharded=True)),
    "wide-window": _layout(2, _kv(0, None, 4), _kv(1, 33, 4)),
    "window-1": _layout(2, _kv(0, 1), _kv(1, None), _kv(2, 2)),
    "full-only": _layout(4, _kv(0, None), _kv(1, None)),
    "swa-only": _layout(3, _kv(0, 7), _kv(1, 7)),
    "odd-rows": _layout(
        2,
        (None, Buffer(0, "packed", (584,), "uint8")),
        (6, Buffer(1, "k", (1, 7), "float8_e4m3fn")),
        (6, Buffer(1, "scale", (), "float32")),
    ),
    "compressed": _layout(
        8,
        (None, Buffer(0, "summary", (6,), "float16", tokens_per_row=4)),
        _kv(0, 12, 4),
        (None, Buffer(1, "index", (5,), "float32", tokens_per_row=8)),
    ),
    # The window is shorter than a page, which outweighs a FULL one. A draft follows the last layer.
    "deepseek-v4": _layout(
        8,
        *(_kv(layer, 5, 12) for layer in range(3)),
        (None, Buffer(1, "compressed", (19,), "uint8", tokens_per_row=4)),
        (None, Buffer(1, "index", (5,), "uint8", tokens_per_row=4)),
        (5, Buffer(1, "state", (40,), "float32", tokens_per_row=8)),
        (None, Buffer(2, "compressed", (19,), "uint8", tokens_per_row=8)),
        (5, Buffer(2, "draft", (12,), "bfloat16", sharded=True)),
    ),
    # vLLM cuts layers of one kind into equal groups, which its front end bundles again.
    "groups": Layout([*_groups((0, 1, 3), 6, 32), Component("full", [_kv(2, None)[1]])], 4),
    "context-parallel": _layout(4, _kv(0, None), _kv(1, 6), shard=(2, 1)),
    # Smaller pages are not worth packing.
    "packed": _layout(2, _kv(0, None, 1536), _kv(1, 5, 3076), _kv(2, None, 1536, sharded=True)),
    # Each sixteenth of a FULL page has a whole block of the codec, and a short one.
    "packed-blocks": _layout(1, _kv(0, None, 18440), _kv(1, 2, 3072)),
    "packed-fp8": _layout(
        2,
        (None, Buffer(0, "mixed", (4376,), "uint8")),
        (3, Buffer(1, "k", (2304,), "float8_e5m2")),
        (3, Buffer(1, "v", (1152,), "float16")),
    ),
    "state": _layout(4, _kv(1, None), _kv(3, None), states=[_state(0, 2)]),
    "state-only": _layout(3, states=[_state(0, 1)]),
    "state-and-window": _layout(2, _kv(0, 5), _kv(2, None), states=[_state(1, 3)]),
    # Layer 1 has both attention and a recurrence, as in Falcon-H1.
    "two-states": _layout(1, _kv(1, None), states=[_state(0, 2), _state(1, name="other", width=5)]),
    "state-context-parallel": _layout(4, _kv(0, None), states=[_state(1)], shard=(2, 1)),
    "state-groups": _layout(
        2, _kv(2, None), states=[_state(i, name=f"s{i}", width=36) for i in (0, 1)]
    ),
    "packed-groups": Layout(
        [*_groups((0, 2), 3, 4096), Component("full", [_kv(1, None, 1536)[1]])], 1
    ),
    "packed-state": _layout(2, _kv(1, None, 3072), states=[_state(0, 2, width=1536)]),
}
"""The named layouts that `hiradix stress` runs on."""


def draw_odd_layout(random: Random) -> Layout:
    """Draw a few layers of any kind, whose rows have an odd number of elements and may pack."""
    least = random.choice((0, 0, 0, 2048))
    buffers = [
        (window, Buffer(layer, "kv", (least + random.randrange(1, 40, 2),), random.choice(_DTYPES)))
        for layer in range(random.randint(1, 4))
        for window in [random.choice((None, None, 2, 5, 11))]
    ]
    states = [_state(random.randrange(4), width=random.randrange(1, 20, 2))]
    return _layout(random.choice((1, 2, 3, 5)), *buffers, states=states * (random.random() < 0.3))
