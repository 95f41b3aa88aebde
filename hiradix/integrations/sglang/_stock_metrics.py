"""Feeds the series that SGLang's own cache has, so that dashboards built on them keep working."""

from __future__ import annotations

from typing import Any

from hiradix._base.layout import Layout
from hiradix._base.plans.copies import CopyResult
from hiradix._planner.tree.node import Copy

_POOLS = ("kv", "swa")


def record_copy(collector: Any, layout: Layout, copy: Copy, result: CopyResult) -> None:
    if result.error is not None:
        return
    name = "backup" if copy.direction == "backup" else "load_back"
    for component, pages, _ in copy.pieces:
        count = getattr(collector, f"increment_{name}_num_tokens")
        if layout.components[component].state:
            count(len(pages), "mamba")
        else:
            count(len(pages) * layout.page_size, _POOLS[component])
    getattr(collector, f"increment_{name}_num_bytes")(copy.bytes)
    getattr(collector, f"observe_{name}_duration")(result.seconds)
