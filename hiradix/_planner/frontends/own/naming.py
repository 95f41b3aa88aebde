"""A step's tokens, and the ids that they are given only when it is committed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import PLACEHOLDER, Tokens, TokensLike, as_tokens

Names = Sequence[TokensLike | None]
"""For each request of a step, the ids of the tokens that it keeps, or None for those it had."""


def joined(pieces: Sequence[TokensLike]) -> Tokens:
    """A new array of these tokens, among which may be placeholders."""
    if len(pieces) == 1 and isinstance(pieces[0], list):
        return as_tokens(pieces[0], PLACEHOLDER)
    if set(map(type, pieces)) <= {list, tuple}:  # One conversion for a whole decode batch.
        return as_tokens(reduce(iadd, pieces, []), PLACEHOLDER)
    return np.concatenate([as_tokens(piece, PLACEHOLDER) for piece in pieces])


def named(
    tokens: Tokens, counts: Sequence[int], kept: Sequence[int], names: Names | None
) -> Tokens:
    """`tokens`, with their `names` on the first `kept[i]` of each request's `counts[i]`."""
    if names is None and not (len(tokens) and tokens[tokens.argmin()] < 0):
        return tokens
    sizes, starts = np.array(kept, np.int64), np.cumsum(counts, dtype=np.int64) - counts
    places = np.arange(sizes.sum()) + (starts + sizes - sizes.cumsum()).repeat(sizes)
    if names is not None:
        pieces = _pieces(names, tokens, starts.tolist(), kept)
        tokens = tokens.copy()
        tokens[places] = joined(pieces)
    if len(unnamed := places[tokens[places] < 0]):
        raise InvalidArgumentError(
            f"lease {starts.searchsorted(unnamed[0], 'right') - 1} of the step would keep a "
            "placeholder: give its real id in `tokens`"
        )
    return tokens


def _pieces(
    names: Names, tokens: Tokens, starts: Sequence[int], kept: Sequence[int]
) -> list[TokensLike]:
    pieces = []
    try:
        for ids, start, count in zip(names, starts, kept, strict=True):
            # The ids of a lease that keeps nothing do not matter: it may have been released.
            ours = tokens[start : start + count].tolist() if ids is None or not count else ids
            pieces.append(ours)
        lengths = list(map(len, pieces))
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"tokens must have a sequence of ids, or None, for each of {len(kept)} leases"
        ) from None
    for index, (length, count) in enumerate(zip(lengths, kept, strict=True)):
        if length != count:
            raise InvalidArgumentError(
                f"lease {index} of the step keeps {count} tokens, but is given {length} ids"
            )
    return pieces
