"""Finds the longest prefix that a store has whole, in a few calls to the store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from math import isqrt

from hiradix._base.layout import FULL
from hiradix._base.plans.objects import Object
from hiradix._base.plans.storage import Search

Exists = Callable[[Sequence[Object]], list[bool]]

_ROUNDS = slice(4), slice(4, 36), slice(36, None)  # The last end is usually among the first tried.


def last_end(plan: Search, exists: Exists, *, sample: bool = False) -> int:
    """The last page at which the store lets a request resume, or 0. Such an end needs all FULL
    pages before it, and its own windows and states.

    With `sample`, only some FULL spans are asked about, so the end may lie beyond a hole. It never
    lies too early. The read then finds the first hole, and the next search stops there.
    """
    chain, limit = plan.chain, plan.limit
    if FULL in chain.ranges(limit):
        first = plan.stored - plan.stored % chain.span
        spans = chain.cut(FULL, range(first, limit - limit % chain.span))
        if gap := _first_gap(spans, exists, isqrt(len(spans)) + 1 if sample else 1):
            limit = gap.end - 1
    for end in _candidates(plan, limit, exists) if limit >= plan.least else ():
        if all(exists(_own_objects(plan, end))):
            return end
    return 0


def _first_gap(spans: Sequence[Object], exists: Exists, step: int) -> Object | None:
    """Ask about every `step`th span and the last, then about those just before the first miss."""
    asked, after = sorted({*range(0, len(spans), step), len(spans) - 1} - {-1}), 0
    for index, there in zip(asked, exists([spans[index] for index in asked]), strict=True):
        if not there:
            skipped = spans[after:index]
            return (_first_gap(skipped, exists, 1) if skipped else None) or spans[index]
        after = index + 1
    return None


def _candidates(plan: Search, limit: int, exists: Exists) -> Iterator[int]:
    """Yield the possible ends, last first. The store is asked about a span once it is reached."""
    chain = plan.chain
    starts = range((plan.least - 1) // chain.span * chain.span, limit, chain.span)[::-1]
    marked = _in_rounds(starts, lambda start: [chain.mark(start + 1)], exists)
    for start in starts:
        ends = range(min(start + chain.span, limit), max(start, plan.least - 1), -1)
        if ends and not _own_objects(plan, ends[0], last_only=True):
            yield ends[0]
        if next(marked):
            found = _in_rounds(ends, lambda e: _own_objects(plan, e, last_only=True)[-1:], exists)
            yield from compress(ends, found)


def _in_rounds(
    pages: range, needs: Callable[[int], list[Object]], exists: Exists
) -> Iterator[bool]:
    """Yield whether the store has what each page `needs`, which is one object or none. It is asked
    only as the answers are taken."""
    for some in filter(None, (pages[round_] for round_ in _ROUNDS)):
        needed = list(map(needs, some))
        found = iter(exists([item for items in needed for item in items]))
        yield from (not items or next(found) for items in needed)


def _own_objects(plan: Search, end: int, *, last_only: bool = False) -> list[Object]:
    """List the objects that `end` needs besides whole FULL spans, or only their last spans."""
    chain, objects = plan.chain, []
    for component, pages in chain.ranges(end).items():
        start = pages.start
        if component == FULL:
            start = end if end <= plan.stored else end - end % chain.span
        elif last_only:
            start = max(start, (end - 1) // chain.span * chain.span)
        objects += [item for item in chain.cut(component, range(start, end)) if item.end > plan.hit]
    return objects
