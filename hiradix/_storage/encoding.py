"""An object's name and bytes, as docs/storage.md promises them."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.plans.codes import BLOCK_BYTES, GROUP_BYTES, longest_packed
from hiradix._base.plans.copies import ALIGN, PACKED, PLANES, Extent, round_up
from hiradix._base.plans.host_pages import PageFormat, sharers_of
from hiradix._base.plans.objects import Object
from hiradix._storage.store import Bytes

VERSION = 1
_MAGIC = b"hiradix\0"
_CHECKED = len(_MAGIC) + 16  # The checksum covers all that follows it.
_FIELDS = struct.Struct("<I32sIIQ4x")  # version, name, packed, pages, width
HEADER_BYTES = _CHECKED + _FIELDS.size


class Damaged(Exception):
    """The bytes are not the object that was asked for."""


class NewerFormat(Exception):
    """The object is sound, and a later release has written it."""


class Shard(NamedTuple):
    """A rank among those that make the same calls. Each run of `identical` has the same KV."""

    rank: int = 0
    ranks: int = 1
    identical: int = 1
    tokens: tuple[int, int] = (1, 0)
    """The rank's share of the tokens, as in `Layout.context_parallel`. It may have no group."""


def fingerprint(model: str, layout: Layout, shard: Shard, *, pack: bool) -> bytes:
    """A digest of all that an object's bytes depend on besides its tokens."""
    sharers = sharers_of(layout).ranks
    differs = Geometry(layout).states or any(buffer.sharded for buffer in layout.buffers)
    run = sharers if differs else max(sharers, shard.identical)
    components = [
        [
            [c.name, c.window, c.chunked, c.state, page.slice_bytes, pack and bool(page.kinds)],
            [[b.layer, b.name, b.shape, b.dtype, b.tokens_per_row, b.sharded] for b in c.buffers],
        ]
        for c, page in zip(layout.components, PageFormat.of(layout), strict=True)
    ]
    place = [shard.rank // run, shard.ranks // run, sharers if differs else 1]
    facts = [model, layout.page_size, shard.tokens, place, components]
    return hashlib.sha256(json.dumps(facts).encode()).digest()


def name_of(fingerprint: bytes, item: Object) -> str:
    """An object's name. It ends in tags, by which a store finds a tenant's or adapter's objects."""
    digits = hashlib.sha256(fingerprint + item.digest + struct.pack("<3q", *item[:3])).hexdigest()
    return digits[: -len(item.tags)] + item.tags


class Slices(NamedTuple):
    """An object's pages in the arena. Those of a component that `packs` are stored packed."""

    arena: Bytes
    plane_bytes: int
    extents: Sequence[Extent]
    slice_bytes: int
    packs: bool

    @property
    def pages(self) -> int:
        return sum(extent.pages for extent in self.extents)

    @property
    def widest(self) -> int:
        return longest_packed(self.slice_bytes) if self.packs else self.slice_bytes

    @property
    def most_bytes(self) -> int:
        return HEADER_BYTES + PLANES * self.pages * self.widest

    def pairs(self, body: Bytes) -> Iterator[tuple[Extent, Bytes]]:
        """Yield each extent with the pages of `body` that belong in it."""
        first = 0
        for extent in self.extents:
            yield extent, body[:, first : (first := first + extent.pages)]

    def view(self, range_: Extent) -> Bytes:
        shape, strides = (PLANES, range_.pages, range_.stride), (self.plane_bytes, range_.stride, 1)
        return np.ndarray(shape, np.uint8, self.arena.data, range_.offset, strides)


def gather(slices: Slices, buffer: Bytes) -> int:
    """Copy the pages from the arena to the buffer, behind its header. Returns a slice's width."""
    size, width = slices.slice_bytes, slices.slice_bytes
    if slices.packs:
        needs = [
            _packed_sizes(slices.view(e), size).max() if e.format == PACKED else _wrapped_size(size)
            for e in slices.extents
        ]
        if (width := round_up(int(max(needs, default=0)), ALIGN)) > slices.widest:
            raise Damaged("a packed page on the host is damaged")
    body = _body(buffer, slices.pages, width)
    for extent, ours in slices.pairs(body):
        if slices.packs and extent.format != PACKED:
            _wrap(slices.view(extent), ours)
            continue
        for range_, rows in zip(extent.ranges, np.split(ours, [extent.stride], 2), strict=False):
            rows[..., : range_.stride] = slices.view(range_)[..., : rows.shape[2]]
    if slices.packs and body.size:  # After its end, a slice has stale bytes of other pages.
        sizes = _packed_sizes(body, size)
        least = int(sizes.min()) // 4
        body.view(np.uint32)[..., least:] *= np.arange(least, width // 4) < sizes[..., None] // 4
    return width


def seal(name: str, slices: Slices, width: int, buffer: Bytes) -> int:
    """Write the header of the pages that `gather` has copied. Returns the object's size."""
    size = HEADER_BYTES + PLANES * slices.pages * width
    fields = VERSION, bytes.fromhex(name), slices.packs, slices.pages, width
    _FIELDS.pack_into(buffer.data, _CHECKED, *fields)
    buffer.data[:_CHECKED] = _MAGIC + xxhash.xxh3_128_digest(buffer[_CHECKED:size].data)
    return size


def open_sealed(name: str, slices: Slices, data: Bytes) -> Bytes:
    """Check that `data` is the sound object `name`, and return it as (planes, pages, width)."""
    checksum = xxhash.xxh3_128_digest(data[_CHECKED:].data)
    if len(data) < _CHECKED + 4 or data[:_CHECKED].tobytes() != _MAGIC + checksum:
        raise Damaged("it fails its checksum")
    if (version := int.from_bytes(data[_CHECKED : _CHECKED + 4].data, "little")) > VERSION:
        raise NewerFormat(f"an object has the format {version}, and this hiradix reads {VERSION}")
    *found, width = _FIELDS.unpack(data[_CHECKED:HEADER_BYTES].tobytes().ljust(_FIELDS.size))
    fits = width <= slices.widest if slices.packs else width == slices.widest
    expected = [VERSION, bytes.fromhex(name), slices.packs, slices.pages]
    if found != expected or not fits or len(data) != HEADER_BYTES + PLANES * slices.pages * width:
        raise Damaged("it is another object")
    return _body(data, slices.pages, width)


def scatter(slices: Slices, body: Bytes) -> NDArray[np.int32]:
    """Copy the pages to the arena. Returns the size of each one's longest packed slice, or 0."""
    for extent, ours in slices.pairs(body):
        for range_, rows in zip(extent.ranges, np.split(ours, [extent.stride], 2), strict=False):
            slices.view(range_)[..., : rows.shape[2]] = rows
    if not slices.packs:
        return np.zeros(slices.pages, np.int32)
    sizes: NDArray[np.int32] = _packed_sizes(body, slices.slice_bytes).max(0).astype(np.int32)
    return sizes


def _body(buffer: Bytes, pages: int, width: int) -> Bytes:
    return buffer[HEADER_BYTES:][: PLANES * pages * width].reshape(PLANES, pages, width)


def _packed_sizes(packed: Bytes, size: int) -> NDArray[np.int64]:
    """Read each packed slice's size from its start, which lists where each of its blocks ends."""
    last = (size - 1) // BLOCK_BYTES
    return 4 * packed[..., 4 * last : 4 * last + 4].view(np.uint32)[..., 0].astype(np.int64)


def _wrapped_size(size: int) -> int:
    return round_up(size, GROUP_BYTES) + 12 * -(-size // BLOCK_BYTES)


def _wrap(raw: Bytes, packed: Bytes) -> None:
    """Give raw slices the packed format, with every group as it is. Packing needs a GPU's speed."""
    size, words = raw.shape[2], packed.view(np.uint32)
    at, packed[...] = -(-size // BLOCK_BYTES), 0
    for block, start in enumerate(range(0, size, BLOCK_BYTES)):
        rows = raw[..., start : start + BLOCK_BYTES]
        words[..., at] = 1  # The mask: one header, which is 0.
        packed[..., 4 * at + 8 :][..., : rows.shape[2]] = rows
        words[..., block] = at = at + 2 + round_up(rows.shape[2], GROUP_BYTES) // 4
