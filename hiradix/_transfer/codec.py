"""Lossless packing of floats, in plain torch. The kernels give the same bytes.

A slice is cut into blocks of 32 groups, and a group has 64 bytes. Every field fills whole words of
4 bytes, from the lowest bit.

    slice    | the word where each block ends | block | block | ...
    block    | mask | headers | each group's rests and sides | distances |

A group's header names its kind of float and a base exponent. It is stored, and has its bit in the
mask, only where it differs from the one before. A value's rest is its sign and mantissa. Its side
is 1 if its exponent is below the base, and its distance is how many exponents of that side lie
nearer: so many zero bits, and then a one. A group that this would not shorten has the header 0,
and its bytes as they are. One that has only zeros has the header 255, and nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from hiradix._base.plans.codes import (
    AS_IT_IS,
    BF16,
    BLOCK_BYTES,
    BLOCK_GROUPS,
    GROUP_BYTES,
    ZEROS,
    Kind,
    longest_packed,
)

_GROUP_WORDS, _WORD_BITS = GROUP_BYTES // 4, 32
_ZERO = 4  # bf16's exponent 0 is far from any base, so it has this distance on the upper side.
_GATHER_BITS = 0x0102040810204080  # Times 8 bytes of one bit each, it has them in its top byte.
_STEP_BYTES = 1 << 20  # Temporary tensors take many times their input.


def pack(slices: Tensor, kinds: Sequence[Kind]) -> tuple[Tensor, Tensor]:
    """Each row of bytes packed and padded to `longest_packed`, and the bytes that it needs."""
    steps = [_pack(rows, kinds) for rows in slices.split(_STEP_BYTES // slices.shape[1] + 1)]
    return torch.cat([packed for packed, _ in steps]), torch.cat([sizes for _, sizes in steps])


def unpack(packed: Tensor, size: int, kinds: Sequence[Kind]) -> Tensor:
    """Unpack to rows of `size` bytes. A short or damaged row gives wrong bytes, and no error."""
    return torch.cat([_unpack(rows, size, kinds) for rows in packed.split(_STEP_BYTES // size + 1)])


def _pack(slices: Tensor, kinds: Sequence[Kind]) -> tuple[Tensor, Tensor]:
    (rows, size), present = slices.shape, _present(slices.shape[1], slices.device)
    groups = pad(slices, (0, -size % BLOCK_BYTES)).reshape(rows, *present.shape, GROUP_BYTES)
    fields, zeros = groups, groups.amax(3) == 0
    headers = torch.where(zeros, ZEROS, AS_IT_IS).byte()
    field_words, bits = ~zeros * _GROUP_WORDS, torch.zeros_like(zeros, dtype=torch.int64)
    all_lengths = []
    for kind in kinds:
        header, lengths, field = _split(groups, kind)
        count = lengths.sum(3)
        saved = (field_words - _field_words(kind)) * _WORD_BITS + bits - count
        better = (saved > 0) & (lengths.amax(3) <= _WORD_BITS)
        headers, bits = header.where(better, headers), count.where(better, bits)
        field_words = field_words.masked_fill(better, _field_words(kind))
        fields = pad(field, (0, GROUP_BYTES - field.shape[3])).where(better[..., None], fields)
        all_lengths.append(lengths)

    changes = present & (headers != pad(headers.short(), (1, -1), value=-1))
    head, body = 1 + (changes.sum(2) + 3) // 4, field_words.sum(2)
    words = head + body + (bits.sum(2) + _WORD_BITS - 1) // _WORD_BITS
    ends = len(present) + words.cumsum(1)
    starts = ends - words

    # What is not to be stored goes to one more word, after the last.
    spare = longest_packed(size) // 4
    out = torch.zeros((rows, spare + 1), dtype=torch.int32, device=slices.device)
    out[:, : len(present)] = ends
    out.scatter_(1, starts, _regroup(changes, 1, 8).byte().view(torch.int32)[..., 0])
    at = 4 * starts[..., None] + 3 + changes.cumsum(2)
    _put(out.view(torch.uint8), at.where(changes, 4 * spare), headers)
    nth = torch.arange(_GROUP_WORDS, device=slices.device)
    at = _starts(starts + head, field_words)[..., None] + nth
    _put(out, at.where(nth < field_words[..., None], spare), fields.view(torch.int32))

    stream = slices.new_zeros((rows, (spare + 1) * _WORD_BITS))
    firsts = _starts((starts + head + body) * _WORD_BITS, bits)
    for kind, lengths in zip(kinds, all_lengths, strict=True):
        ours = _is_kind(headers, kind)
        at = (lengths * ours[..., None]).cumsum(3)
        at += (firsts - 1).where(ours, spare * _WORD_BITS)[..., None]
        stream.scatter_(1, at.flatten(1), 1)
    packed = out.view(torch.uint8) | (stream.view(torch.int64) * _GATHER_BITS >> 56).byte()
    return packed[:, :-4], 4 * ends[:, -1].int()


def _unpack(packed: Tensor, size: int, kinds: Sequence[Kind]) -> Tensor:
    device, present = packed.device, _present(size, packed.device)
    packed = packed.contiguous()
    words = packed.view(torch.int32)
    starts = pad(words[:, : len(present) - 1].long(), (1, 0), value=len(present))
    changes = _regroup(_take(words, starts)[..., None].view(torch.uint8), 8, 1)
    headers = _take(packed, 4 * starts[..., None] + 3 + changes.cumsum(2)) * present
    field_words = (present & (headers != ZEROS)) * _GROUP_WORDS
    counts = torch.zeros_like(field_words)
    for kind in kinds:
        field_words = field_words.masked_fill(_is_kind(headers, kind), _field_words(kind))
        counts = counts.masked_fill(_is_kind(headers, kind), 8 * GROUP_BYTES // kind.bits)
    starts = starts + 1 + (changes.sum(2) + 3) // 4
    at = _starts(starts, field_words)[..., None] + torch.arange(_GROUP_WORDS, device=device)
    groups = fields = _take(words, at).view(torch.uint8) * (headers != ZEROS)[..., None]

    most = BLOCK_GROUPS * (_GROUP_WORDS - min(map(_field_words, kinds)))
    at = (starts + field_words.sum(2))[..., None] + torch.arange(most, device=device)
    stream = _take(words, at).view(torch.uint8)[..., None] >> torch.arange(8, device=device).byte()
    # A value's zeros and the one before them have the same count of ones up to there.
    ones = (stream & 1).flatten(2).cumsum(2)
    distances = torch.full((*ones.shape[:2], ones.shape[2] + 1), -1, device=device).short()
    distances[..., 0] = 0
    distances.scatter_add_(2, ones, distances.new_ones(1).expand(ones.shape))
    for kind in kinds:
        nth = torch.arange(8 * GROUP_BYTES // kind.bits, device=device)
        at = (counts.cumsum(2) - counts)[..., None] + nth
        joined = _join(headers, distances.gather(2, at.flatten(2)).view(at.shape), fields, kind)
        groups = joined.where(_is_kind(headers, kind)[..., None], groups)
    return groups.flatten(1)[:, :size]


def _split(groups: Tensor, kind: Kind) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's header, its distances' lengths, and its rests and sides, as this kind."""
    values = groups.view(torch.int16) if kind.bits == 16 else groups.short()
    low = kind.mantissa_bits
    exponents = values >> low & (1 << kind.bits - 1 - low) - 1
    count = exponents.count_nonzero(3).clamp(min=1) if kind == BF16 else exponents.shape[3]
    # The likeliest exponents lie above the mean, which a long lower tail pulls down.
    bases = ((5 * exponents.sum(3) + 6 * count) // (5 * count)).clamp(kind.bases[0], kind.bases[-1])
    steps = exponents - bases[..., None].short()
    if kind == BF16:
        steps = (steps + (steps >= _ZERO)).masked_fill(exponents == 0, _ZERO)
    rests = (values >> kind.bits - 1 & 1) << low | values & (1 << low) - 1
    fields = torch.cat([_regroup(rests, low + 1, 8), _regroup(steps < 0, 1, 8)], 3)
    headers = bases - kind.bases[0] + kind.first_header
    return headers.byte(), (steps ^ steps >> 15) + 1, fields.byte()


def _join(headers: Tensor, distances: Tensor, fields: Tensor, kind: Kind) -> Tensor:
    low, end = kind.mantissa_bits, 4 * _field_words(kind)
    rests, sides = fields[..., :end].tensor_split([end - GROUP_BYTES // kind.bits], 3)
    rests, steps = _regroup(rests, 8, low + 1), distances ^ -_regroup(sides, 8, 1)
    exponents = (headers.short() - kind.first_header + kind.bases[0])[..., None] + steps
    if kind == BF16:
        exponents = (exponents - (steps > _ZERO).short()).masked_fill(steps == _ZERO, 0)
    exponents &= (1 << kind.bits - 1 - low) - 1
    values = rests >> low << kind.bits - 1 | exponents << low | rests & (1 << low) - 1
    return values.view(torch.uint8) if kind.bits == 16 else values.byte()


def _field_words(kind: Kind) -> int:
    """The words that a group's rests and sides take."""
    return _GROUP_WORDS * (kind.mantissa_bits + 2) // kind.bits


def _is_kind(headers: Tensor, kind: Kind) -> Tensor:
    return (headers >= kind.first_header) & (headers <= kind.first_header + len(kind.bases) - 1)


def _present(size: int, device: torch.device) -> Tensor:
    """By block, the groups that have any of a slice's bytes."""
    starts = torch.arange(0, size + -size % BLOCK_BYTES, GROUP_BYTES, device=device)
    return (starts < size).view(-1, BLOCK_GROUPS)


def _starts(blocks: Tensor, sizes: Tensor) -> Tensor:
    """Where each group's field starts, if they follow each other from their block's start."""
    return blocks[..., None] + sizes.cumsum(2) - sizes


def _regroup(fields: Tensor, bits: int, new_bits: int) -> Tensor:
    """The same string of bits, cut into fields of another width."""
    fields, piece = fields.short(), math.gcd(bits, new_bits)
    if bits > piece:
        pieces = [fields >> shift & (1 << piece) - 1 for shift in range(0, bits, piece)]
        fields = torch.stack(pieces, -1).flatten(-2)
    count = new_bits // piece
    joined = fields[..., ::count]
    for nth in range(1, count):
        joined = joined | fields[..., nth::count] << nth * piece
    return joined


def _put(rows: Tensor, at: Tensor, values: Tensor) -> None:
    rows.scatter_(1, at.flatten(1), values.flatten(1))


def _take(rows: Tensor, at: Tensor) -> Tensor:
    return rows.gather(1, at.flatten(1).clamp(0, rows.shape[1] - 1)).view(at.shape)
