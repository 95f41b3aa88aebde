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

Where a page can be packed, each slice has a sixteenth of its bf16 buffers and then a sixteenth
of the rest, such as the canary's tag. Packing shortens the first of these. A byte lies in the
same plane either way, which lets one copy follow another plane by plane.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hiradix._errors import InvalidArgumentError
from hiradix._layout import Layout
from hiradix._units import format_size

PLANES = 16
ALIGN = 16
"""Buffers and slices start at multiples of the widest GPU load."""

BLOCK_UNITS = 128
GROUP_UNITS = 16
"""In units of `ALIGN` bytes: the values that share an escape area, and a base exponent."""

_MAX_PACKED = 0.78
_MAX_CHUNK = 4 << 30  # Very large single registrations fail, and several can run in parallel.

Handles: TypeAlias = NDArray[np.int32]
"""Device pages as the tree knows them. A backend maps them to slots. Zero is no page."""

Direction: TypeAlias = Literal["backup", "restore"]


RAW, PACKED = 0, 1
"""How an extent's pages are stored. The extension has the same numbers."""


class Extent(NamedTuple):
    """`pages` consecutive host pages, `stride` bytes apart, from `offset` in a first plane."""

    offset: int
    pages: int
    stride: int
    format: int = RAW

    @property
    def end(self) -> int:
        return self.offset + self.pages * self.stride

    def piece(self, first: int, pages: int) -> Extent:
        return Extent(self.offset + first * self.stride, pages, self.stride, self.format)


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
    """A copy that no longer touches either end. `error` says why it failed.

    `overflowed` has the host offsets of a backup's pages that did not pack. They hold nothing.
    """

    id: int
    error: str | None = None
    seconds: float = 0.0
    overflowed: tuple[int, ...] = ()


def round_up(value: int, unit: int) -> int:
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


def packed_size(size: int) -> int:
    """What `size` bytes of bf16 take: 12 bits a value, the bases, and room for 2-4% of escapes."""

    def block(units: int) -> int:
        return round_up(12 * units + -(-units // GROUP_UNITS) + max(8, units // 4 - 4), ALIGN)

    whole, rest = divmod(size // ALIGN, BLOCK_UNITS)
    return whole * block(BLOCK_UNITS) + (block(rest) if rest else 0)


@dataclass(frozen=True)
class PageFormat:
    """Where one component's buffers lie in a host page."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    slice_bytes: int
    value_bytes: int = 0
    """The page starts with `PLANES` times this many bytes of bf16 that are worth packing."""

    @property
    def rest_bytes(self) -> int:
        return self.slice_bytes - self.value_bytes

    @property
    def packed_bytes(self) -> int:
        """A packed page's slice. It equals `slice_bytes` for a page that cannot be packed."""
        return packed_size(self.value_bytes) + self.rest_bytes

    def stride(self, format_: int) -> int:
        return self.packed_bytes if format_ == PACKED else self.slice_bytes

    @classmethod
    def of(cls, layout: Layout) -> tuple[PageFormat, ...]:
        formats = []
        for component, page_bytes in zip(layout.components, layout.page_bytes, strict=True):
            least = page_bytes // PLANES  # More than the buffers need, if the layout is padded.
            sizes = tuple(map(layout.buffer_bytes, component.buffers))
            leading = len([*takewhile(lambda b: b.dtype == "bfloat16", component.buffers)])
            head, values = _lay_out(sizes[:leading], 0)
            tail, size = _lay_out(sizes[leading:], values * PLANES)
            if 2 * values > size >= least and packed_size(values) <= _MAX_PACKED * values:
                formats.append(cls(head + tail, sizes, size, values))
            else:
                starts, size = _lay_out(sizes, 0)
                formats.append(cls(starts, sizes, max(size, least)))
        return tuple(formats)

    def plane_of(self, byte: int) -> int:
        if byte < PLANES * self.value_bytes:
            return byte // self.value_bytes
        return (byte - PLANES * self.value_bytes) // self.rest_bytes


def require_host_page(layout: Layout, budget: int) -> None:
    """A budget that holds nothing is most likely a size without its unit."""
    page = PLANES * sum(page.slice_bytes for page in PageFormat.of(layout))
    if ArenaShape.for_budget(budget).total_bytes < page:
        raise InvalidArgumentError(
            f"host_memory is {format_size(budget)}, but one page of {layout.page_size} tokens "
            f'takes {format_size(page)}. Give bytes, or text such as "64GiB".'
        )


def _lay_out(sizes: Sequence[int], start: int) -> tuple[tuple[int, ...], int]:
    """The buffers' starts, and the slice size of a page that ends with them."""
    *starts, end = accumulate((round_up(size, ALIGN) for size in sizes), initial=start)
    return tuple(starts), round_up(end, ALIGN * PLANES) // PLANES


def last_planes(layout: Layout) -> dict[int, int]:
    """For each layer, the plane that completes it."""
    planes: dict[int, int] = {}
    for component, page in zip(layout.components, PageFormat.of(layout), strict=True):
        for buffer, start, size in zip(component.buffers, page.starts, page.sizes, strict=True):
            plane = page.plane_of(start + size - 1)
            planes[buffer.layer] = max(plane, planes.get(buffer.layer, 0))
    return planes
