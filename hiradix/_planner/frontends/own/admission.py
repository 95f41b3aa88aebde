"""Which requests and steps may have pages, so that every admitted prompt can be finished.

All of a prompt's FULL pages are reserved at once, but its SWA pages a step at a time. The SWA pages
that a prompt may still need are promised to it, which means that no other request may take them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hiradix._base.errors import NeverFitsError
from hiradix._base.layout import FULL
from hiradix._planner.owners.own import OwnOwner, PagedRequest
from hiradix._planner.planner import Planner
from hiradix._planner.request import NotYet
from hiradix._planner.tree.node import Part

Growth = Sequence[tuple[PagedRequest, int]]
"""The requests of a step that need more pages, each with the page at which its step ends."""


class Admission:
    """Decides whether a request or a step gets device pages now."""

    def __init__(self, planner: Planner[OwnOwner]) -> None:
        self._owner, self._geometry = planner.owner, planner.geometry
        paged = len(self._geometry.paged)  # A request has all its slots for state from the start.
        self._pools, self._rules = planner.residency.pools[:paged], self._geometry.rules[:paged]

    def require_fit(self, start: int, end: int, chunk: int) -> None:
        """Raise unless empty pools could take a request from token `start` to `end` in chunks."""
        for c, rule in enumerate(self._rules):
            if rule.step_pages(start, end) <= (pool := self._pools[c]):
                continue
            if (peak := rule.peak_pages(start, end, chunk)) > pool:
                name = self._geometry.components[c].name
                smaller = c != FULL and chunk > self._geometry.page_size
                raise NeverFitsError(
                    f"the request needs {peak} {name!r} pages at once, "
                    f"and the device pool has {pool}" + (": use a smaller chunk" if smaller else "")
                )

    def require_room_to_end(self, end: int, chunk: int) -> None:
        """Raise unless empty pools could take a request to token `end`, wherever it resumes."""
        for c, (rule, pool) in enumerate(zip(self._rules, self._pools, strict=True)):
            if (pages := rule.most_pages(0, end, chunk)) > pool:
                raise NeverFitsError(
                    f"with its answer the request may need {pages} "
                    f"{self._geometry.components[c].name!r} pages, and the device pool has {pool}"
                )

    def for_request(self, request: PagedRequest) -> NotYet | None:
        """Why the request could not finish its prompt beside those admitted before, or None."""
        promises = self._promises()
        if not promises and request.length + request.chunk >= request.prompt_tokens:
            return None
        claims = self._most_pages(request), *promises.values()
        demand = [sum(pages) for pages in zip(*claims, strict=True)]
        demand[FULL] = 0  # The caller reserves all FULL pages now, so none is promised.
        return self._owner.lack(demand)

    def for_step(self, growing: Growth) -> NotYet | None:
        """Why the requests cannot have pages up to their ends, or None. It changes nothing."""
        return self._lack_after_sliding(self._demand(growing)[1])

    def grow(self, growing: Growth) -> NotYet | None:
        """Give each request pages up to its end: all or nothing."""
        owner, (demand, needed) = self._owner, self._demand(growing)
        if owner.lack(needed):
            if refusal := self._lack_after_sliding(needed):
                return refusal
            for request in owner.running:  # The pages behind the windows make up the rest.
                firsts = self._geometry.first_pages(request.length)
                owner.holds.slide(request.hold, firsts, exactly=True)
        owner.make_room(demand)
        for request, end in growing:
            owner.grow(request, [end] * len(demand))
        owner.backups.top_up_reserve()
        return None

    def _lack_after_sliding(self, needed: Sequence[int]) -> NotYet | None:
        """Why the pages cannot be had even by unlocking all those behind windows, or None."""
        refusal = self._owner.lack(needed)
        rest = (pages - self._behind_windows(c) for c, pages in enumerate(needed))
        return refusal if refusal and self._owner.lack(list(rest)) else None

    def _demand(self, growing: Growth) -> tuple[list[int], list[int]]:
        """By component, the pages that a step takes, and those that must be available first."""
        owner, components = self._owner, self._geometry.paged
        demand = [sum([max(0, end - r.ends[c]) for r, end in growing]) for c in components]
        needed = demand.copy()
        # A step that takes more than its requests were promised must leave room for all promises.
        if len(owner.running) > 1 and (promises := self._promises()):
            for c in components:
                beyond = sum(
                    max(0, end - r.ends[c] - (promises[r][c] if r in promises else 0))
                    for r, end in growing
                )
                if beyond:
                    needed[c] = beyond + sum(pages[c] for pages in promises.values())
        return demand, needed

    def _most_pages(self, request: PagedRequest) -> list[int]:
        """By component, the most pages that the request holds at once until its prompt ends."""
        if request.length >= request.prompt_tokens:  # A fork needs a copy of its unfinished page.
            return [bool(request.length % self._geometry.page_size)] * len(self._pools)
        span = (request.length, request.prompt_tokens, request.chunk)
        rules = zip(self._rules, self._pools, strict=True)
        return [min(rule.most_pages(*span), pool) for rule, pool in rules]

    def _promises(self) -> dict[PagedRequest, list[int]]:
        """For each unfinished prompt, the available pages of each component that it may take."""
        promises = {}
        for request in [r for r in self._owner.running if r.room < r.prompt_tokens]:
            # The pages that only this request holds become available as its window moves on.
            ours = [end - request.end for end in request.ends]
            for c, start in enumerate(request.hold.starts[1 : len(ours)], 1):
                ours[c] += sum(
                    n.pages for n in request.hold.tip.ancestry(start) if n.parts[c].locks == 1
                )
            last = self._geometry.pages_for(request.prompt_tokens)
            triples = zip(request.ends, self._most_pages(request), ours, strict=True)
            promises[request] = [max(0, min(last - end, most - own)) for end, most, own in triples]
        return promises

    def _behind_windows(self, c: int) -> int:
        """Count the pages that no window covers, but that are locked until the windows slide."""
        behind: Counter[tuple[Part, int]] = Counter()
        for request in self._owner.running if c != FULL else ():
            first = self._geometry.first_page(c, request.length)
            for node in request.hold.tip.ancestry(request.hold.starts[c]):
                pages = range(node.start, min(node.end, first))
                behind.update((node.parts[c], page) for page in pages)
        return sum(count == part.locks for (part, _), count in behind.items())
