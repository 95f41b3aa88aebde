"""Finds the longest prefix that a store has whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import compress

from hiradix._base.layout import FULL
from hiradix._base.plans.objects import Object
from hiradix._base.plans.storage import Search

Exists = Callable[[Sequence[Object]], list[bool]]


def last_end(plan: Search, exists: Exists) -> int:
    """The last page at which the store lets a request resume, or 0. Such an end needs all FULL
    pages before it, and its own windows and states."""
    chain, limit = plan.chain, plan.limit
    if FULL in chain.ranges(limit):
        first = plan.stored - plan.stored % chain.span
        spans = chain.cut(FULL, range(first, limit - limit % chain.span))
        gaps = (item for item, there in zip(spans, exists(spans), strict=True) if not there)
        limit = next((item.end - 1 for item in gaps), limit)
    for end in _candidates(plan, limit, exists) if limit >= plan.least else ():
        if all(exists(_own_objects(plan, end))):
            return end
    return 0


def _candidates(plan: Search, limit: int, exists: Exists) -> Iterator[int]:
    """Yield the possible ends, last first. The store is asked about a span once it is reached."""
    chain = plan.chain
    starts = range((plan.least - 1) // chain.span * chain.span, limit, chain.span)[::-1]
    for start, marked in zip(starts, exists([chain.mark(s + 1) for s in starts]), strict=True):
        ends = range(min(start + chain.span, limit), max(start, plan.least - 1), -1)
        if ends and not _own_objects(plan, ends[0], last_only=True):
            yield ends[0]
        if marked:
            lasts = [_own_objects(plan, end, last_only=True)[-1:] for end in ends]
            found = iter(exists([item for last in lasts for item in last]))
            yield from compress(ends, [not last or next(found) for last in lasts])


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
