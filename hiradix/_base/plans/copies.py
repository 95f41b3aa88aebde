"""What passes between the planner and the executor: picklable plans, and the host geometry.

The host arena is cut into equal chunks, and each chunk into `PLANES` planes. A page is cut
into as many slices, which lie at the same offset of each plane:

    plane 0    ... | page a | page b | page c | ...     the first layers
    plane 1    ... | page a | page b | page c | ...
    ...
    plane 15   ... | page a | page b | page c | ...     the last layers

So consecutive pages form one long run in every plane, early layers can be copied before late
ones without shortening the runs, and splitting a run moves no bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

PLANES = 16
ALIGN = 16
"""Buffers and slices start at multiples of the widest GPU load."""

_MAX_CHUNK = 4 << 30  # Very large single registrations fail, and several can run in parallel.

Handles: TypeAlias = NDArray[np.int32]
"""Device pages as the tree knows them. A backend maps them to slots. Zero is no page."""

Direction: TypeAlias = Literal["backup", "restore"]


RAW, PACKED = 0, 1
"""The formats of an extent's pages. The CUDA extension uses the same numbers."""


class Extent(NamedTuple):
    """`pages` consecutive host pages, `stride` bytes apart, from `offset` in a first plane.

    A packed slice that overflows goes on in its page's spill, and those are consecutive too.
    """

    offset: int
    pages: int
    stride: int
    format: int = RAW
    spill_offset: int = 0
    spill_stride: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.pages * self.stride

    @property
    def ranges(self) -> tuple[Extent, ...]:
        """The ranges that the extent takes: its pages without their spills, and then any spills."""
        offset, pages, stride, format_, spill_offset, spill_stride = self
        if not spill_stride:
            return (self,)
        return Extent(offset, pages, stride, format_), Extent(spill_offset, pages, spill_stride)

    def piece(self, first: int, pages: int) -> Extent:
        """Return the extent of so many `pages` of this one, from its page `first`."""
        offset, _, stride, format_, spill_offset, spill_stride = self
        spill_offset += first * spill_stride
        return Extent(offset + first * stride, pages, stride, format_, spill_offset, spill_stride)


def join_extents(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    """Return the same pages in as few extents as their order allows."""
    joined: list[Extent] = []
    for extent in extents:
        if joined and (last := joined[-1]).piece(last.pages, extent.pages) == extent:
            joined[-1] = last.piece(0, last.pages + extent.pages)
        else:
            joined.append(extent)
    return tuple(joined)


def split_extents(
    extents: Iterable[Extent], pages: int
) -> tuple[tuple[Extent, ...], tuple[Extent, ...]]:
    """Return the extents' first `pages`, and the rest."""
    head, tail = [], []
    for extent in extents:
        taken = min(extent.pages, pages)
        pages -= taken
        if taken:
            head.append(extent if taken == extent.pages else extent.piece(0, taken))
        if taken < extent.pages:
            tail.append(extent.piece(taken, extent.pages - taken) if taken else extent)
    return tuple(head), tuple(tail)


def plane_bytes(extents: Iterable[Extent]) -> int:
    """Return the bytes that the extents take of one plane, with their spills."""
    return sum(extent.pages * (extent.stride + extent.spill_stride) for extent in extents)


class Transfer(NamedTuple):
    """One component's device pages, paired in order with the pages of `extents`."""

    component: int
    handles: Handles
    extents: tuple[Extent, ...]


class CopyPlan(NamedTuple):
    """The plan of one copy. Plans of one direction run in the order of their ids, which start at 1.

    A restore runs after the backup whose id is `after`, unless that is 0. A backup that is a
    `survey` reports its pages' sizes even if none overflows.
    """

    id: int
    direction: Direction
    transfers: tuple[Transfer, ...]
    after: int = 0
    survey: bool = False


class CopyResult(NamedTuple):
    """The result of a copy that no longer touches either end. `error` says why it failed.

    If a backup reports `sizes`, they have an int32 for each of its pages: the bytes of its longest
    packed slice, or 0 if it is raw.
    """

    id: int
    error: str | None = None
    seconds: float = 0.0
    sizes: bytes = b""


def merge_results(results: Sequence[CopyResult]) -> CopyResult:
    """Merge the results that all ranks have for one copy."""
    errors = (result.error for result in results if result.error is not None)
    largest = largest_sizes([result.sizes for result in results])
    seconds = max(result.seconds for result in results)
    return CopyResult(results[0].id, next(errors, None), seconds, largest)


def largest_sizes(reported: Sequence[bytes]) -> bytes:
    """Return the largest size that any rank has reported for each page."""
    sizes = [np.frombuffer(ours, np.int32) for ours in reported if ours]
    return np.maximum.reduce(sizes).tobytes() if sizes else b""


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass(frozen=True)
class ArenaShape:
    """The size of a host arena: so many chunks, each with `PLANES` planes of `plane_bytes`."""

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
