"""What is right, worked out naively. It imports nothing from the cache, so it shares no bug."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Prefixes: TypeAlias = NDArray[np.uint64]

ON_DEVICE, HELD, ON_HOST, ABSENT = "DLH-"
"""Where a page is. A `HELD` one is locked on the device."""


class ReuseRule(Protocol):
    """What the oracle reads of a component."""

    @property
    def window(self) -> int | None: ...
    @property
    def chunked(self) -> bool: ...
    @property
    def state(self) -> bool: ...


class BrokenPromise(AssertionError):
    """The cache did something that it must not. `kind` names the check that saw it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def require(condition: object, kind: str, message: str) -> None:
    if not condition:
        raise BrokenPromise(kind, message)


def require_equal(found: object, expected: object, kind: str, what: str) -> None:
    if found != expected:
        raise BrokenPromise(kind, f"{what}: found {found}, expected {expected}")


@functools.lru_cache(maxsize=512)
def _noise(label: str, words: int) -> NDArray[np.uint64]:
    data = hashlib.shake_128(label.encode()).digest(8 * words)
    return np.frombuffer(data, np.uint64) | np.uint64(1)


def _spell(*values: object) -> str:
    """Spell equal values alike, whatever subclass of `str` they have."""
    return repr(tuple(str.__str__(value) if isinstance(value, str) else value for value in values))


def prefixes(tokens: Sequence[int], namespace: Any) -> Prefixes:
    """Return for each position a number that stands for the namespace and all tokens up to it."""
    count = len(tokens)
    terms = np.array(tokens, np.uint64) + np.uint64(1)
    terms *= _noise("position", 1 << count.bit_length())[:count]
    terms ^= terms >> np.uint64(29)
    terms[:1] += _noise(_spell(namespace.salt, namespace.adapter), 1)
    for media in namespace.media:
        at = media.position
        terms[at : at + 1] += _noise(_spell(at, media.identity), 1)
    return terms.cumsum()


# A float's bytes, and a mask and a value for its high byte, which leave it four exponents.
_TAME = {
    "bfloat16": (2, 0x81, 0x3C),
    "float16": (2, 0x8F, 0x30),
    "float8_e4m3fn": (1, 0x9F, 0x40),
    "float8_e5m2": (1, 0x8F, 0x30),
}


def kv(
    prefixes: Prefixes, layer: int, name: str, row_bytes: int, *, tame: str | None = None
) -> NDArray[np.uint8]:
    """Return a buffer's row for each of the `prefixes`, or its state after them.

    Random bits never pack. Most rows are `tame`: floats of that dtype with few exponents, and for
    plain bytes FP8 and then bf16. Some have zeros, some a stretch of random bits, and some so many
    outliers that a slice needs a little more or less than it has.
    """
    mixed = prefixes[:, None] * _noise(f"{layer} {name}", row_bytes)
    rows = (mixed >> np.uint64(56)).astype(np.uint8)
    if tame is None:
        return rows
    kinds, split = (prefixes >> np.uint64(32)) % np.uint64(47), row_bytes * 3 // 8 * 2
    for part, dtype in ((rows[:, :split], "float8_e4m3fn"), (rows[:, split:], "bfloat16")):
        if (dtype := dtype if tame == "uint8" else tame) in _TAME:
            step, mask, value = _TAME[dtype]
            high = part[:, step - 1 :: step]
            high[kinds > 0] = high[kinds > 0] & mask | value
    for i in np.flatnonzero(kinds > 38):
        draw = int(prefixes[i]) >> 40
        if kinds[i] > 44:
            stretch = slice(at := draw % row_bytes, at + draw % 251)
            rows[i, stretch] = mixed[i, stretch] >> np.uint64(56)
        elif kinds[i] > 39:
            rows[i, 1 : 8 * (draw % 97) : 8] ^= 4
        else:
            rows[i, (np.arange(row_bytes) // 2 + draw) % 31 == 0] = 0
    return rows


def first_read(rule: ReuseRule, position: int) -> int:
    """Return the first token that the query at `position` reads. A state is its last token's."""
    if rule.state:
        return max(0, position - 1)
    if rule.window is None:
        return 0
    if rule.chunked:
        return position // rule.window * rule.window
    return max(0, position + 1 - rule.window)


def pages_touched(rule: ReuseRule, size: int, start: int, end: int) -> int:
    """Return how many pages a step over the tokens [start, end) reads or writes."""
    return (end - 1) // size + 1 - first_read(rule, start) // size


def needed(tiers: Sequence[str], rules: Sequence[ReuseRule], size: int, page: int) -> list[str]:
    """Cut each component's `tiers`, a letter for each page, to what resuming at `page` reads."""
    return [
        letters[first_read(rule, page * size) // size : page]
        for letters, rule in zip(tiers, rules, strict=True)
    ]


def longest_hit(
    tiers: Sequence[str], rules: Sequence[ReuseRule], size: int, most: int, bad: str
) -> int:
    """Return the last page boundary up to `most` that needs no page with a letter of `bad`."""
    for page in range(min(most, len(tiers[0])), 0, -1):
        letters = "".join(needed(tiers, rules, size, page))
        if not any(letter in letters for letter in bad):
            return page
    return 0
