"""Puts each token of an admitted prompt in one of the counts of hits and misses."""

from __future__ import annotations

from hiradix._base.stats import Stats, add_at_once
from hiradix._planner.request import Request
from hiradix._planner.tree.radix import Lookup, Radix


def claim_fetched(request: Request, found: Lookup) -> int:
    """Return the pages of the held request's host hit that storage has brought.

    Only the first request to use such a page counts it, and for later ones it is a host hit.
    """
    pages = 0
    for node in request.hold.tip.ancestry():
        if node.fetched:
            node.fetched = False
            pages += max(0, min(node.end, found.hit) - max(node.start, found.device_hit))
    return pages


def count_request(stats: Stats, radix: Radix, request: Request, found: Lookup) -> None:
    """Add a request to the `stats`, as one that was served what `found` describes."""
    size, fetched = radix.geometry.page_size, request.fetched
    tokens = request.prompt_tokens + request.key.lookahead
    stateless_hit = found.hit  # The hit that the request would have if it needed no state.
    # No hold keeps the nodes beyond the hit, so some may have left the tree since the match.
    if radix.geometry.states and (last := next((n for n in found.path[::-1] if n.parts), None)):
        path, end = last.ancestry(), min(found.stored, last.end)
        stateless_hit = max(found.hit, radix.resumable(path, end, states=False))
    add_at_once(
        stats,
        requests=1,
        prompt_tokens=tokens,
        hit_device=found.device_hit * size,
        hit_host=(found.hit - found.device_hit - fetched) * size,
        hit_storage=fetched * size,
        miss_state=(stateless_hit - found.hit) * size,
        miss_window=(found.stored - stateless_hit) * size,
        miss_evicted=(found.seen - found.stored) * size,
        miss_unseen=tokens - found.seen * size,
    )
