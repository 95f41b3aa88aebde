"""The constants of packing that both planning and copying need. `_transfer/codec.py` has more."""

from __future__ import annotations

from typing import NamedTuple

from hiradix._base.plans.copies import ALIGN, round_up

GROUP_BYTES, BLOCK_GROUPS = 64, 32
BLOCK_BYTES = GROUP_BYTES * BLOCK_GROUPS


class Kind(NamedTuple):
    """A float type that packs. A group's header is `first_header` plus the index of its exponent
    base among the `bases`."""

    bits: int
    mantissa_bits: int
    first_header: int
    bases: range


KINDS = BF16, FP16, E4M3, E5M2 = (
    Kind(16, 7, 81, range(40, 214)),
    Kind(16, 10, 49, range(32)),
    Kind(8, 3, 1, range(16)),
    Kind(8, 2, 17, range(32)),
)
"""The float types that pack, in the same order as in the CUDA extension."""

AS_IT_IS, ZEROS = 0, 255
"""The headers of a group that is stored unpacked, and of one that has only zeros."""


class Content(NamedTuple):
    """The `kinds` that a dtype may hold, and real KV's raw size over its packed, in thousandths."""

    kinds: tuple[Kind, ...] = ()
    ratio: int = 1000


CONTENTS = {
    "bfloat16": Content((BF16,), 1425),
    "float16": Content((FP16,), 1128),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz"), Content((E4M3,), 1130)),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), Content((E5M2,), 1305)),
    # Servers keep FP8 as bytes, also in rows that mix it with bf16 and scales.
    "uint8": Content((BF16, E4M3, E5M2), 1130),
}


def longest_packed(size: int) -> int:
    """Return the packed size of a slice in which nothing shrinks.

    Each block adds its end, a mask and a header for each group.
    """
    blocks = -(-size // BLOCK_BYTES)
    return round_up(round_up(size, GROUP_BYTES) + blocks * (4 + 4 + BLOCK_GROUPS), ALIGN)
