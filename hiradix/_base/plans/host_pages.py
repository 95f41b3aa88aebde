"""Where a page's bytes lie on the host.

A page's buffers are laid end to end in layer order and cut into a slice for each plane. Each slice
is packed by itself, so a byte lies in the same plane either way, which lets one copy follow another
plane by plane.

Ranks that share an arena take the planes in turn, and each writes only its own. So no two write the
same byte, every link carries a share, and runs are as long as in a private arena. What differs
between the ranks follows in the planes of the rank that has it:

    plane 0    | identical, 1st sixteenth | rank 0's, 1st eighth |     rank 0 writes it
    plane 1    | identical, 2nd sixteenth | rank 1's, 1st eighth |     rank 1 writes it
    plane 2    | identical, 3rd sixteenth | rank 0's, 2nd eighth |     rank 0 writes it
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Component, Layout
from hiradix._base.plans.codes import CONTENTS, KINDS, Content, Kind
from hiradix._base.plans.copies import ALIGN, PLANES, ArenaShape, Direction, round_up
from hiradix._base.units import format_size

# A slice of fewer bytes is not packed, as it has too little for a warp to do.
_SHORTEST_PACKED = 512
_ALLOWANCE = 32  # A packed slice gets so many bytes more, for its fields and for chance.


class Sharers(NamedTuple):
    """How many `ranks` share an arena, and the index of this one among them."""

    ranks: int = 1
    ours: int = 0

    @property
    def planes(self) -> range:
        """The planes that this rank writes."""
        return range(self.ours, PLANES, self.ranks)


ALONE = Sharers()


@dataclass(frozen=True, kw_only=True)
class SharedLayout(Layout):
    """A layout whose host pages lie in an arena that several ranks share."""

    sharers: Sharers = ALONE


def fields_of(layout: Layout) -> dict[str, Any]:
    """Return the arguments with which a subclass of `Layout` describes the same model."""
    return {field.name: getattr(layout, field.name) for field in fields(Layout)}


def shared(layout: Layout, sharers: Sharers) -> Layout:
    return layout if sharers == ALONE else SharedLayout(**fields_of(layout), sharers=sharers)


def sharers_of(layout: Layout) -> Sharers:
    return layout.sharers if isinstance(layout, SharedLayout) else ALONE


def is_worth_packing(packed: int, raw: int) -> bool:
    return packed <= raw - raw // 50


class Piece(NamedTuple):
    """`size` bytes at `start` of a host page, which come from `offset` in a buffer's page."""

    start: int
    size: int
    buffer: int
    offset: int


@dataclass(frozen=True)
class PageFormat:
    """Where one component's buffers lie in a host page, for one rank."""

    pieces: tuple[Piece, ...]
    slice_bytes: int
    kinds: tuple[Kind, ...]
    """The floats that packing looks for. There are none in a page that is not worth packing."""
    usual_bytes: int
    """The bytes that a slice of real KV needs when it is packed."""
    written: range
    read: range

    @property
    def raw_bytes(self) -> int:
        """The bytes of a page that is not packed, in all planes together."""
        return PLANES * self.slice_bytes

    def planes(self, direction: Direction) -> range:
        """Return the planes that this rank copies in this direction."""
        return self.written if direction == "backup" else self.read

    @classmethod
    def of(cls, layout: Layout) -> tuple[PageFormat, ...]:
        # A padded layout's pages have more bytes than their buffers need.
        pairs = zip(layout.components, layout.page_bytes, strict=True)
        return tuple(cls._of(layout, component, size // PLANES) for component, size in pairs)

    @classmethod
    def _of(cls, layout: Layout, component: Component, least: int) -> PageFormat:
        sharers = sharers_of(layout)
        items = [
            _Item(i, layout.buffer_bytes(b), sharers.ranks > 1 and (b.sharded or component.state))
            for i, b in enumerate(component.buffers)
        ]
        size = max(_width(items, sharers), least)
        read = sharers.planes if all(item.sharded for item in items) else range(PLANES)
        contents = [CONTENTS.get(buffer.dtype, Content()) for buffer in component.buffers]
        usual = _usual_bytes(items, contents, size, sharers.ranks)
        packs = size >= _SHORTEST_PACKED and is_worth_packing(usual, size)
        kinds = tuple(k for k in KINDS if packs and any(k in c.kinds for c in contents))
        pieces = tuple(sorted(_lay_out(items, size, sharers)))
        return cls(pieces, size, kinds, usual if packs else size, sharers.planes, read)


def require_host_page(layout: Layout, budget: int) -> None:
    """Refuse a budget that holds no page, as that is most likely a size without its unit."""
    page = sum(page.raw_bytes for page in PageFormat.of(layout))
    if arena_shape(layout, budget).total_bytes < page:
        share = page // sharers_of(layout).ranks
        raise InvalidArgumentError(
            f"host_memory is {format_size(budget)}, but one page of {layout.page_size} tokens "
            f'takes {format_size(share)}. Give bytes, or text such as "64GiB".'
        )


def arena_shape(layout: Layout, budget: int) -> ArenaShape:
    """Return the shape of the arena to which each of its ranks gives `budget` bytes."""
    return ArenaShape.for_budget(budget * sharers_of(layout).ranks)


def last_planes(layout: Layout) -> dict[int, int]:
    """Return for each layer the last plane that has any of its bytes."""
    planes: dict[int, int] = {}
    for component, page in zip(layout.components, PageFormat.of(layout), strict=True):
        for start, size, buffer, _ in page.pieces:
            layer = component.buffers[buffer].layer
            planes[layer] = max((start + size - 1) // page.slice_bytes, planes.get(layer, 0))
    return planes


class _Item(NamedTuple):
    buffer: int
    size: int
    sharded: bool


def _usual_bytes(items: Sequence[_Item], contents: Sequence[Content], size: int, ranks: int) -> int:
    """Estimate the packed bytes of the slice that shrinks least, which sets the stride.

    All ranks use the first rank's pieces, so that they reach the same number.
    """
    planes = [0] * PLANES
    for start, length, buffer, _ in _lay_out(items, size, Sharers(ranks)):
        for plane in range(start // size, (start + length - 1) // size + 1):
            inside = min(start + length, (plane + 1) * size) - max(start, plane * size)
            planes[plane] += inside * 1000 // contents[buffer].ratio
    return round_up(max(planes) + _ALLOWANCE, ALIGN)


def _share(items: Sequence[_Item], planes: int, *, sharded: bool) -> int:
    """Return the bytes that the sharded items, or the others, take in each of so many planes."""
    total = sum(round_up(item.size, ALIGN) for item in items if item.sharded == sharded)
    return round_up(total, ALIGN * planes) // planes


def _own_width(items: Sequence[_Item], sharers: Sharers) -> int:
    return _share(items, PLANES // sharers.ranks, sharded=True)


def _width(items: Sequence[_Item], sharers: Sharers) -> int:
    return _share(items, PLANES, sharded=False) + _own_width(items, sharers)


def _lay_out(items: Sequence[_Item], width: int, sharers: Sharers) -> Iterator[Piece]:
    """Yield the items' pieces in `PLANES` slices of `width`, which lie end to end."""
    own = _own_width(items, sharers)
    common = [(plane * width, width - own) for plane in range(PLANES)]
    ours = [((plane + 1) * width - own, own) for plane in sharers.planes]
    yield from _fill([i for i in items if not i.sharded], common if own else [(0, PLANES * width)])
    yield from _fill([i for i in items if i.sharded], ours)


def _fill(items: Sequence[_Item], places: Sequence[tuple[int, int]]) -> Iterator[Piece]:
    """Yield the pieces of the items as they fill the `places`, each a start and a size, in turn."""
    free, at, room = iter(places), 0, 0
    for buffer, size, _ in items:
        offset = 0
        while offset < size:
            if not room:
                at, room = next(free)
            yield Piece(at, min(room, size - offset), buffer, offset)
            step = min(room, round_up(size - offset, ALIGN))
            at, room, offset = at + step, room - step, offset + step
