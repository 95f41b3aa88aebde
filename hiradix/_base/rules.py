"""Reuse rules: which of a component's pages a request needs. All window arithmetic is here."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Full:
    """The rule of FULL attention, where a query reads every earlier token."""

    page_size: int

    def first_page(self, position: int) -> int:
        """Return the first page that the query at `position` reads, and so resuming there needs."""
        return 0

    def fresh_start(self, page: int) -> int:
        """Return the last page boundary up to `page` at which resuming needs no page, or else 0."""
        return 0

    def first_page_of_each(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.zeros_like(positions)

    def step_pages(self, start: int, end: int) -> int:
        """Return the number of pages that a step over the tokens [start, end) reads or writes."""
        return -(-end // self.page_size) - self.first_page(start)

    def peak_pages(self, start: int, end: int, chunk: int) -> int:
        """Return the most `step_pages` from token `start` to `end`, `chunk` at a time."""
        return self.step_pages(start, end)

    def most_pages(self, start: int, end: int, chunk: int) -> int:
        """Return a bound on `peak_pages` that holds for steps of any lengths up to `chunk`."""
        return self.step_pages(start, end)


@dataclass(frozen=True, slots=True)
class Window(Full):
    """A query reads the last `tokens`, itself included. With 8, pages of 4 and position 13:

    | 0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12 13
                    ^--------------------^     tokens 6 to 13, from page 1
    """

    tokens: int

    def first_page(self, position: int) -> int:
        return 0 if position < self.tokens else (position - self.tokens + 1) // self.page_size

    def first_page_of_each(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.maximum(positions - (self.tokens - 1), 0) // self.page_size

    def peak_pages(self, start: int, end: int, chunk: int) -> int:
        # Alignments repeat every `page_size` chunks, and later chunks hold no fewer pages.
        firsts = range(start, end, chunk)[-self.page_size - 1 :]
        return max(self.step_pages(first, min(first + chunk, end)) for first in firsts)

    def most_pages(self, start: int, end: int, chunk: int) -> int:
        widest = -(-(self.tokens + chunk - 2) // self.page_size) + 1
        return min(widest, self.step_pages(start, end))


@dataclass(frozen=True, slots=True)
class Chunk(Full):
    """A query reads from the last multiple of `tokens`."""

    tokens: int

    def first_page(self, position: int) -> int:
        return (position - position % self.tokens) // self.page_size

    def fresh_start(self, page: int) -> int:
        return page - page % (math.lcm(self.tokens, self.page_size) // self.page_size)


@dataclass(frozen=True, slots=True)
class State(Full):
    """A query reads one state, which sums up all tokens before it. Page n is the state after page
    n of the tokens, and a request that has gone on from there has a copy of its own.

    | 0 1 2 3 | 4 5 6 7 | 8 9
                        ^        position 8 reads page 1, and position 9 no cached page
    """

    def first_page(self, position: int) -> int:
        return max(position - 1, 0) // self.page_size
