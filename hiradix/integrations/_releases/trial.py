"""A server on trial is one that `hiradix doctor` has started to send it requests.

It starts on any newer release, has the canary on, and uses neither storage nor a recording. It
tells the doctor about itself through files in a folder.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from hiradix._base.layout import Layout
    from hiradix._transfer.device.pools import Pools

VARIABLE = "HIRADIX_TRIAL"
# Attention may multiply unused slots by 0, so they must stay finite. This byte is in every format.
_FILLER = 0x3C


class Lengths(NamedTuple):
    """In tokens: the `step` between the places where a hit can end, and the longest `window`."""

    step: int
    window: int
    context: int


def folder() -> Path | None:
    return Path(path) if (path := os.environ.get(VARIABLE)) else None


def report(topic: str, value: object) -> None:
    if (path := folder()) is not None:
        with (path / f"{topic}.jsonl").open("a") as file:  # Each rank adds a line.
            file.write(json.dumps(value) + "\n")


def reports(path: Path, topic: str) -> list[Any]:
    file = path / f"{topic}.jsonl"
    return list(map(json.loads, file.read_bytes().splitlines())) if file.exists() else []


def report_lengths(layout: Layout, context: int, state_grid: int = 0) -> None:
    windows = [c.window for c in layout.components if c.window and c.window < context]
    report("lengths", Lengths(max(layout.page_size, state_grid), max(windows, default=0), context))


def overwrite(pools: Pools) -> None:
    """Overwrite every device page. No request or copy may be using any."""
    import torch

    with torch.inference_mode():
        for buffers in pools.raw:
            for raw in buffers:
                raw[1:] = _FILLER
    if pools.device.type == "cuda":
        torch.cuda.synchronize(pools.device)
