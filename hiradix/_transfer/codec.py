"""Lossless packing of bf16 at a fixed rate, in plain torch. The kernels give the same bytes.

A slice is cut into blocks of 1,024 values, of which the last may be shorter:

    | sign and mantissa, 8 bits a value | codes, 4 bits a value | bases | escapes |

Each 128 values have a base. Code 0 is the exponent 0, codes 1 to 14 are added to the base, and
code 15 takes the next byte of the escapes. A block overflows if it runs out of those.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from hiradix._format import BLOCK_UNITS, GROUP_UNITS, PageFormat, packed_size
from hiradix._plans import ALIGN, PLANES

_BLOCK_BYTES = BLOCK_UNITS * ALIGN
_GROUP = GROUP_UNITS * ALIGN // 2
_ESCAPE = 15
_HEADROOM = 7  # Exponents further above their group's mean escape, and do not move its base.


def to_slices(
    pages: torch.Tensor, page: PageFormat, *, packed: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """From (pages, bytes) to (pages, planes, stride), and whether each packed one overflowed."""
    count, split, overflowed = len(pages), PLANES * page.value_bytes, None
    values = pages[:, :split].reshape(count * PLANES, page.value_bytes)
    if packed:
        values, flags = pack(values)
        overflowed = flags.view(count, PLANES).any(1)
    rest = pages[:, split:].reshape(count, PLANES, page.rest_bytes)
    return torch.cat([values.unflatten(0, (count, PLANES)), rest], 2), overflowed


def from_slices(slices: torch.Tensor, page: PageFormat, *, packed: bool) -> torch.Tensor:
    split = slices.shape[2] - page.rest_bytes
    values = slices[:, :, :split]
    if packed:
        values = unpack(values.flatten(0, 1), page.value_bytes).unflatten(0, (-1, PLANES))
    return torch.cat([values.flatten(1), slices[:, :, split:].flatten(1)], 1)


def pack(slices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row of bytes packed, and whether it overflowed."""
    rows, pieces, flags = len(slices), [], []
    for start, blocks, size in _blocks(slices.shape[1]):
        piece, overflowed = _pack(slices[:, start : start + blocks * size].reshape(-1, size))
        pieces.append(piece.view(rows, -1))
        flags.append(overflowed.view(rows, -1))
    return torch.cat(pieces, 1), torch.cat(flags, 1).any(1)


def unpack(packed: torch.Tensor, raw_bytes: int) -> torch.Tensor:
    pieces = []
    for start, blocks, size in _blocks(raw_bytes):
        at, width = packed_size(start), packed_size(size)
        piece = _unpack(packed[:, at : at + blocks * width].reshape(-1, width), size // 2)
        pieces.append(piece.view(len(packed), -1))
    return torch.cat(pieces, 1)


def _blocks(size: int) -> Iterator[tuple[int, int, int]]:
    """Start, count and bytes of a slice's whole blocks, and then of its short one."""
    whole, rest = divmod(size, _BLOCK_BYTES)
    if whole:
        yield 0, whole, _BLOCK_BYTES
    if rest:
        yield size - rest, 1, rest


def _pack(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = blocks[:, ::2], blocks[:, 1::2]
    exponents, count = high << 1 | low >> 7, low.shape[1]
    groups = pad(exponents, (0, -count % _GROUP)).unflatten(1, (-1, _GROUP))
    mean = groups.sum(2, dtype=torch.int16) // groups.count_nonzero(2).clamp(min=1)
    top = torch.minimum(groups.amax(2), mean + _HEADROOM)
    bases = (top - (_ESCAPE - 1)).clamp(min=0).to(torch.uint8)
    # Below the base the difference wraps around, to 14 or more as no base exceeds 241.
    codes = ((groups - bases[:, :, None] - 1).clamp(max=_ESCAPE - 1) + 1) * (groups != 0)
    codes = codes.flatten(1)[:, :count]
    escaped = codes == _ESCAPE
    ranks = escaped.cumsum(1)
    room = packed_size(2 * count) - 3 * count // 2 - bases.shape[1]
    # The first and last columns take what is no escape and what has no room.
    escapes = blocks.new_zeros((len(blocks), room + 2))
    escapes.scatter_(1, (ranks * escaped).clamp(max=room + 1), exponents)
    fields = high & 0x80 | low & 0x7F, codes[:, ::2] | codes[:, 1::2] << 4, bases, escapes[:, 1:-1]
    return torch.cat(fields, 1), ranks[:, -1] > room


def _unpack(blocks: torch.Tensor, count: int) -> torch.Tensor:
    ends = [count, 3 * count // 2, 3 * count // 2 + -(-count // _GROUP)]
    rests, pairs, bases, escapes = blocks.tensor_split(ends, 1)
    codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
    escaped = codes == _ESCAPE
    ranks = (escaped.cumsum(1) - 1).clamp(0, escapes.shape[1] - 1)
    near = (bases[:, :, None].expand(-1, -1, _GROUP).flatten(1)[:, :count] + codes) * (codes != 0)
    exponents = torch.where(escaped, escapes.gather(1, ranks), near)
    return torch.stack([exponents << 7 | rests & 0x7F, rests & 0x80 | exponents >> 1], 2).flatten(1)
