"""The records of the library's requests and steps, and what each can check by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hiradix._base.errors import InvalidArgumentError, StaleStepError
from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, Tokens, require_valid
from hiradix._base.units import whole_number
from hiradix._planner.frontends.own.naming import Names, named
from hiradix._planner.owners.own import PagedRequest
from hiradix._planner.tree.node import Hints
from hiradix._planner.tree.radix import Lookup


class LeasedRequest(PagedRequest):
    """The request behind a lease."""

    def __init__(self, key: Key, found: Lookup, hints: Hints, length: int, chunk: int) -> None:
        super().__init__(key, found, hints, length, chunk)
        self.generated: list[int] = []  # Committed tokens that `key` does not have yet.
        self.batch: Batch | None = None
        self.released = self.preempted = False
        self.name: object = None  # The recorder's name for it, which outlasts a preemption.

    def next_snapshot(self, geometry: Geometry) -> int:
        """The length at which the next step should end: a wanted snapshot, or the end of a page."""
        size, length = geometry.page_size, self.length
        wanted = (s.page * size for s in self.snapshots if s.page * size > length)
        return next(wanted, geometry.pages_for(max(length + 1, self.prompt_tokens)) * size)

    def require_next(self, tokens: Tokens) -> None:
        if not len(tokens):
            raise InvalidArgumentError("each lease in a batch needs at least one token")
        start = self.length
        expected = self.key.tokens[start : min(self.prompt_tokens, start + len(tokens))]
        if np.count_nonzero(expected != tokens[: len(expected)]):
            require_valid(tokens[: len(expected)])  # A prompt has no placeholders.
            raise InvalidArgumentError(
                f"the lease has {start} tokens, so the step must go on with prompt[{start}:]"
            )


@dataclass(eq=False, slots=True)
class Batch:
    """A step without its tensors. `tokens` has `counts[i]` tokens for `requests[i]`."""

    requests: Sequence[LeasedRequest]
    tokens: Tokens
    counts: Sequence[int]
    starts: list[int]
    stale: str | None = None

    @property
    def deserted(self) -> bool:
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

    def check_names(self, taken: Sequence[int], names: Names | None) -> Tokens:
        """The batch's tokens, with the real ids that `names` gives to those that are `taken`."""
        tokens, offset = named(self.tokens, self.counts, taken, names), 0
        if names is not None:
            for request, count, kept in zip(self.requests, self.counts, taken, strict=True):
                if kept and request.length < request.prompt_tokens:
                    request.require_next(tokens[offset : offset + kept])
                offset += count
        return tokens
