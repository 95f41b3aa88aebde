"""Refuses JSON that would harm a parser, before the parser sees it.

Deep nesting exhausts the stack of `json` and the memory of ijson, and an integer with more digits
than Python converts crashes ijson's C backend.
"""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

import numpy as np

MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
TOO_MANY_DIGITS = "a number has too many digits"

_ESCAPE = re.compile(rb'\\[\\"]')  # No other escape bears on where a string ends.
_DIGITS = b"0123456789"
_AS_ZEROS = bytes.maketrans(_DIGITS, b"0" * 10)
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class Nesting(NamedTuple):
    """How deep JSON text is nested after some of its pieces, and what it has left open."""

    depth: int = 0
    unfinished: bytes = b""
    """Stands for the string, the escape or the number that the next piece continues."""

    def after(self, piece: bytes) -> Nesting:
        """Returns the state after one more piece, or raises `ValueError` if it passes a limit."""
        parts = _ESCAPE.sub(b"", self.unfinished + piece).split(b'"')
        bare = b"".join(parts[::2])  # This is the text outside the strings.
        steps = np.frombuffer(bare.translate(_AS_STEPS, _NO_BRACKETS), np.int8)
        if self.depth + steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        most = sys.get_int_max_str_digits()
        if most and b"0" * (most + 1) in bare.translate(_AS_ZEROS):
            raise ValueError(TOO_MANY_DIGITS)
        if len(parts) % 2:
            unfinished = bare[len(bare.rstrip(_DIGITS)) :]
        else:
            unfinished = b'"\\' if parts[-1].endswith(b"\\") else b'"'
        return Nesting(self.depth + int(steps.sum()), unfinished)


def too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") > MAX_DEPTH:
        try:
            Nesting().after(text.encode(errors="replace"))
        except ValueError as error:
            return str(error) == TOO_DEEP
    return False
