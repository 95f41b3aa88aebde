"""What passes between the planner and the executor: picklable plans, and the host geometry.

The host arena is cut into equal chunks, and each chunk into `PLANES` planes. A page's buffers
are laid end to end in layer order and cut into `PLANES` slices, which lie at the same offset
of each plane:

    plane 0    ... | page a | page b | page c | ...     the first layers
    plane 1    ... | page a | page b | page c | ...
    ...
    plane 15   ... | page a | page b | page c | ...     the last layers

So consecutive pages form one long run in every plane, early layers can be copied before late
ones without shortening the runs, and splitting a run moves no bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hiradix.layout import Layout

PLANES = 16
ALIGN = 16
"""Buffers and slices start at multiples of the widest GPU load."""

_MAX_CHUNK = 4 << 30  # Very large single registrations fail, and several can run in parallel.

Handles: TypeAlias = NDArray[np.int32]
"""Device pages as the tree knows them. A backend maps them to slots. Zero is no page."""

Direction: TypeAlias = Literal["backup", "restore"]


class Extent(NamedTuple):
    """`pages` consecutive host pages, `stride` bytes apart, from `offset` in a first plane."""

    offset: int
    pages: int
    stride: int


class Transfer(NamedTuple):
    """One component's device pages, paired in order with the pages of `extents`."""

    component: int
    handles: Handles
    extents: tuple[Extent, ...]


class CopyPlan(NamedTuple):
    """A copy. Plans of one direction run in the order of their ids, which start at 1.

    A restore runs after the backup whose id is `after`, unless that is 0.
    """

    id: int
    direction: Direction
    transfers: tuple[Transfer, ...]
    after: int = 0


class CopyResult(NamedTuple):
    """A copy that no longer touches either end. `error` says why it failed."""

    id: int
    error: str | None = None
    seconds: float = 0.0


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass(frozen=True)
class ArenaShape:
    chunks: int
    plane_bytes: int

    @classmethod
    def for_budget(cls, budget: int) -> ArenaShape:
        chunks = -(-budget // _MAX_CHUNK)
        # Chunks are registered one by one, so they must not share a memory page.
        unit = ALIGN if chunks == 1 else 65536 // PLANES
        plane = budget // (max(chunks, 1) * PLANES) // unit * unit
        return cls(chunks if plane else 0, plane)

    @property
    def chunk_bytes(self) -> int:
        return self.plane_bytes * PLANES

    @property
    def total_bytes(self) -> int:
        return self.chunk_bytes * self.chunks


@dataclass(frozen=True)
class PageFormat:
    """Where one component's buffers lie in a host page."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    slice_bytes: int

    @classmethod
    def of(cls, layout: Layout) -> tuple[PageFormat, ...]:
        formats = []
        for component in layout.components:
            sizes = tuple(map(layout.buffer_bytes, component.buffers))
            *starts, end = accumulate((_round_up(size, ALIGN) for size in sizes), initial=0)
            formats.append(cls(tuple(starts), sizes, _round_up(end, ALIGN * PLANES) // PLANES))
        return tuple(formats)


def last_planes(layout: Layout) -> dict[int, int]:
    """For each layer, the plane that completes it."""
    planes: dict[int, int] = {}
    for component, page in zip(layout.components, PageFormat.of(layout), strict=True):
        for buffer, start, size in zip(component.buffers, page.starts, page.sizes, strict=True):
            plane = (start + size - 1) // page.slice_bytes
            planes[buffer.layer] = max(plane, planes.get(buffer.layer, 0))
    return planes
