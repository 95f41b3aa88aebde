"""Describes a cache in its trace's header, so that a replay can build the same one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from hiradix._base.layout import Component, Layout
from hiradix._base.plans.copies import ArenaShape
from hiradix._base.plans.host_pages import PageFormat, sharers_of
from hiradix._planner.recording.blocks import pages_per_block

USUAL_CHUNK = 8192
"""The tokens of a prefill step, for a cache that does not know how long its own are."""


def describe(
    server: str,
    layout: Layout,
    pages: Sequence[int],
    shape: ArenaShape,
    *,
    ranks: int,
    chunk: int,
    pack: bool,
    eviction: str,
) -> dict[str, Any]:
    """Return the `setting` of a trace's header.

    `layout` and `shape` are one rank's, and `pages` has the size of each device pool. Pages smaller
    than a block are merged into one page for each block. The trace has no ids past a
    request's last whole block, so a replay would otherwise keep windows where nothing can resume.
    """
    merged = pages_per_block(layout.page_size)
    scales = [1 if component.state else merged for component in layout.components]
    arenas = ranks // sharers_of(layout).ranks  # Ranks that share an arena count once.
    return {
        "server": server,
        "ranks": ranks,
        "page_size": merged * layout.page_size,
        "chunk": chunk,
        "host_bytes": arenas * shape.total_bytes,
        "pack": pack,
        "eviction": eviction,
        "components": [
            {
                "name": component.name,
                "window": component.window,
                "chunked": component.chunked,
                "state": component.state,
                "page_bytes": arenas * scale * page.raw_bytes,
                "dtype": _main_dtype(layout, component),
                "device_pages": -(-int(count) // scale),
            }
            for component, page, count, scale in zip(
                layout.components, PageFormat.of(layout), pages, scales, strict=True
            )
        ],
    }


def _main_dtype(layout: Layout, component: Component) -> str:
    sizes: Counter[str] = Counter()
    for buffer in component.buffers:
        sizes[buffer.dtype] += layout.buffer_bytes(buffer)
    return max(sizes, key=sizes.__getitem__, default="uint8")
