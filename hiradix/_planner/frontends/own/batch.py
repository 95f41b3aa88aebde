"""The records of the library's requests and steps, and what each can check by itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add, iadd

import numpy as np

from hiradix._base.errors import InvalidArgumentError, StaleStepError
from hiradix._base.geometry import Geometry
from hiradix._base.keys import PLACEHOLDER, Key, Tokens, TokensLike, as_tokens, require_valid
from hiradix._base.units import whole_number
from hiradix._planner.owners.own import PagedRequest
from hiradix._planner.tree.node import Hints
from hiradix._planner.tree.radix import Lookup

RealIds = Sequence[TokensLike | None]
"""For each request of a step, the ids of the tokens that it keeps, or None to leave them."""


class LeasedRequest(PagedRequest):
    """The request behind a lease."""

    def __init__(self, key: Key, found: Lookup, hints: Hints, length: int, chunk: int) -> None:
        super().__init__(key, found, hints, length, chunk)
        self.generated: list[int] = []  # Committed tokens that `key` does not have yet.
        self.batch: Batch | None = None  # The last step that was prepared, until it ends.
        self.released = self.preempted = False
        self.name: object = None  # The recorder knows the request by this, across preemptions.

    def next_snapshot(self, geometry: Geometry) -> int:
        """The length at which the next step should end: a wanted snapshot, or the end of a page."""
        size, length = geometry.page_size, self.length
        wanted = (s.page * size for s in self.snapshots if s.page * size > length)
        return next(wanted, geometry.pages_for(max(length + 1, self.prompt_tokens)) * size)

    def require_next(self, tokens: Tokens) -> None:
        """Refuse `tokens` as the request's next step unless they go on with its prompt."""
        if not len(tokens):
            raise InvalidArgumentError("each lease in a batch needs at least one token")
        start = self.length
        expected = self.key.tokens[start : min(self.prompt_tokens, start + len(tokens))]
        if np.count_nonzero(expected != tokens[: len(expected)]):
            require_valid(tokens[: len(expected)])  # A prompt has no placeholders.
            raise InvalidArgumentError(
                f"the lease has {start} tokens, so the step must go on with prompt[{start}:]"
            )


class Batch:
    """A step without its tensors. `tokens` has `counts[i]` tokens for `requests[i]`."""

    def __init__(self, requests: list[LeasedRequest], tokens: Tokens, counts: list[int]) -> None:
        self.requests, self.tokens, self.counts = requests, tokens, counts
        self.starts = [request.length for request in requests]
        self.stale: str | None = None  # Why the step can no longer be used.

    def longest(self) -> int:
        """The length of the longest request, with this step's tokens."""
        return max(map(add, self.starts, self.counts), default=0)

    @property
    def all_released(self) -> bool:
        return all(request.released for request in self.requests)

    def require_fresh(self) -> None:
        if self.stale is not None:
            raise StaleStepError(f"this step cannot be used: {self.stale}")

    def check_accepted(self, accepted: Sequence[int]) -> list[int]:
        sized = hasattr(accepted, "__len__") and getattr(accepted, "ndim", 1) == 1
        if not sized or len(accepted) != len(self.counts):
            raise InvalidArgumentError(
                f"accepted must have one count for each of {len(self.counts)} leases"
            )
        numbers = [whole_number(taken, "an accepted count") for taken in accepted]
        for taken, count in zip(numbers, self.counts, strict=True):
            if taken > count:
                raise InvalidArgumentError(f"{taken} tokens were accepted of a lease's {count}")
        return numbers

    def check_ids(self, accepted: Sequence[int], ids: RealIds | None) -> Tokens:
        """Return the tokens with their real `ids`. No accepted token may stay a placeholder."""
        tokens, counts = self.tokens, self.counts
        if ids is None and not (len(tokens) and tokens[tokens.argmin()] < 0):
            return tokens
        sizes, starts = np.array(accepted, np.int64), np.cumsum(counts, dtype=np.int64) - counts
        places = np.arange(sizes.sum()) + (starts + sizes - sizes.cumsum()).repeat(sizes)
        if ids is not None:
            tokens = tokens.copy()
            tokens[places] = self._join_ids(ids, starts.tolist(), accepted)
        if len(unnamed := places[tokens[places] < 0]):
            raise InvalidArgumentError(
                f"lease {starts.searchsorted(unnamed[0], 'right') - 1} of the step would keep a "
                "placeholder: give its real id in `tokens`"
            )
        for request, start, kept in zip(self.requests, starts.tolist(), accepted, strict=True):
            if kept and request.length < request.prompt_tokens:
                request.require_next(tokens[start : start + kept])
        return tokens

    def _join_ids(self, ids: RealIds, starts: list[int], accepted: Sequence[int]) -> Tokens:
        try:
            # The ids of a lease that keeps nothing do not matter: it may have been released.
            pieces = [
                self.tokens[start : start + kept].tolist() if given is None or not kept else given
                for given, start, kept in zip(ids, starts, accepted, strict=True)
            ]
            lengths = list(map(len, pieces))
        except (TypeError, ValueError):
            raise InvalidArgumentError(
                f"tokens must have a sequence of ids, or None, for each of {len(starts)} leases"
            ) from None
        for index, (length, kept) in enumerate(zip(lengths, accepted, strict=True)):
            if length != kept:
                raise InvalidArgumentError(
                    f"lease {index} of the step keeps {kept} tokens, but is given {length} ids"
                )
        return joined(pieces)


def joined(pieces: Sequence[TokensLike]) -> Tokens:
    """Return the pieces end to end, in a new array. They may have placeholders."""
    if len(pieces) == 1 and isinstance(pieces[0], list):
        return as_tokens(pieces[0], PLACEHOLDER)
    if set(map(type, pieces)) <= {list, tuple}:  # A decode batch is converted in one call.
        return as_tokens(reduce(iadd, pieces, []), PLACEHOLDER)
    return np.concatenate([as_tokens(piece, PLACEHOLDER) for piece in pieces])
