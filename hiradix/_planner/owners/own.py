"""hiradix allocates every page, and keeps each request's page table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from hiradix._errors import NeverFitsError
from hiradix._keys import Key
from hiradix._layout import FULL
from hiradix._planner.owners.device import DeviceOwner
from hiradix._planner.request import NotYet, PageTables, Request
from hiradix._store.pages import OwnPages
from hiradix._tree.node import Hints, Part
from hiradix._tree.radix import Lookup


class PagedRequest(Request):
    """`pages` are FULL pages. Its SWA pages are found through the translation.

    0 ............. end ................ length ............ ends[component]
    | the tree's, locked | its own, computed | its own, reserved
    """

    def __init__(self, key: Key, found: Lookup, hints: Hints, length: int, chunk: int) -> None:
        super().__init__(key, found, hints)
        self.length, self.chunk = length, chunk  # In tokens.
        self.pages = np.empty(0, np.int32)
        self.row = (
            self.pages.data
        )  # The reserved part. Joining these is the fastest way to a table.
        self.ends: list[int] = []
        self.room = 0  # The tokens for which every component has a page.


class OwnOwner(DeviceOwner):
    pages: OwnPages

    def __init__(self, pages: Sequence[int]) -> None:
        super().__init__(OwnPages(pages))
        self.running: dict[PagedRequest, None] = {}
        self.withheld: dict[Any, list[PageTables]] = {}
        """Pages that belong to nobody, but that a step from before a restart may still write."""

    def withhold(self, withheld: dict[Any, list[PageTables]]) -> None:
        """For a new owner, all of whose pages are free."""
        self.withheld = withheld
        for pages in chain.from_iterable(withheld.values()):
            for free_list, handles in zip(self.pages.free_lists, pages.tables, strict=True):
                free_list.remove(handles)

    def stop_withholding(self, step: object) -> None:
        for pages in self.withheld.pop(step, ()):
            for component, handles in enumerate(pages.tables):
                self.pages.free(component, handles)

    def require_fit(self, start: int, end: int, chunk: int) -> None:
        """The pools must be able to take one request from token `start` to `end` in chunks."""
        for c, rule in enumerate(self.layout._rules):
            pool = self.pages.capacity(c)
            if rule.step_pages(start, end) > pool < (peak := rule.peak_pages(start, end, chunk)):
                smaller = c != FULL and chunk > self.layout.page_size
                raise NeverFitsError(
                    f"the request needs {peak} {self.layout.components[c].name!r} pages at once, "
                    f"and the device pool has {pool}" + (": use a smaller chunk" if smaller else "")
                )

    def admission(self, request: PagedRequest) -> NotYet | None:
        """Why it could not finish its prompt beside those that were admitted before it."""
        promises = self._promises()
        if not promises and request.length + request.chunk >= request.prompt_tokens:
            return None
        demand = [sum(pages) for pages in zip(self._most(request), *promises.values(), strict=True)]
        demand[FULL] = 0  # All of a prompt's are reserved at once.
        return self.lack(demand)

    def begin(self, request: PagedRequest, ends: Sequence[int]) -> None:
        """Give a request that holds its hit a page table, and free pages up to `ends`."""
        request.pages = np.empty(ends[FULL] + self.layout.pages_for(1024), np.int32)
        request.hold.full_pages(out=request.pages[: request.end])
        request.ends = [request.end] * len(ends)
        self.running[request] = None
        self._grow(request, ends)

    def end(self, request: PagedRequest) -> None:
        """Free what the request has not published."""
        tokens = request.end * self.layout.page_size
        self.shrink(request, tokens, tokens)
        del self.running[request]

    def grow_all(self, growing: Sequence[tuple[PagedRequest, int]]) -> NotYet | None:
        """Give each request pages up to its end: all or nothing."""
        components = range(len(self.layout.components))
        needed = demand = [sum([max(0, end - r.ends[c]) for r, end in growing]) for c in components]
        if promises := self._promises():
            # A step within its promise comes first. Any other leaves room for all that is promised.
            promised, needed = [sum(pages) for pages in zip(*promises.values(), strict=True)], []
            for c in components:
                beyond = sum(
                    max(0, end - r.ends[c] - (promises[r][c] if r in promises else 0))
                    for r, end in growing
                )
                needed.append(promised[c] + beyond if beyond else demand[c])
        if refusal := self.lack(needed):
            if self.lack([n - (c and self._behind_windows(c)) for c, n in enumerate(needed)]):
                return refusal
            for request in self.running:
                self.holds.slide(request.hold, self.layout.first_pages(request.length))
        self.make_room(demand)
        for request, end in growing:
            self._grow(request, [end] * len(components))
        self.backups.top_up_reserve()
        return None

    def _grow(self, request: PagedRequest, ends: Sequence[int]) -> None:
        """The pages are free."""
        if ends[FULL] > len(request.pages):
            request.pages = np.resize(request.pages, 2 * ends[FULL])
        for c, end in enumerate(ends):
            if end > (start := request.ends[c]):
                handles = self.pages.allocate(c, end - start)
                if c == FULL:
                    request.pages[start:end] = handles
                else:
                    self.pages.link(c, request.pages[start:end], handles)
                request.ends[c] = end
        self._resized(request)

    def shrink(self, request: PagedRequest, full_tokens: int, swa_tokens: int) -> None:
        for c in reversed(range(len(request.ends))):
            end = self.layout.pages_for(full_tokens if c == FULL else swa_tokens)
            if end < request.ends[c]:
                full = request.pages[end : request.ends[c]]
                handles = self.pages.translate(c, full)
                if c != FULL:
                    self.pages.unlink(c, full)
                self.pages.free(c, handles)
                request.ends[c] = end
        self._resized(request)

    def tables(self, request: PagedRequest, start: int, end: int) -> PageTables:
        full, components = request.pages[start:end], range(len(request.ends))
        return PageTables(start, end, [self.pages.translate(c, full) for c in components])

    def _most(self, request: PagedRequest) -> list[int]:
        span = (request.length, request.prompt_tokens, request.chunk)
        rules = enumerate(self.layout._rules)
        return [min(rule.most_pages(*span), self.pages.capacity(c)) for c, rule in rules]

    def _promises(self) -> dict[PagedRequest, list[int]]:
        """The pages that each unfinished prompt may yet take from those that are available."""
        promises = {}
        for request in [r for r in self.running if r.room < r.prompt_tokens]:
            # What it alone holds comes back as its window moves on.
            ours = [end - request.end for end in request.ends]
            for part in request.hold.parts():
                ours[part.component] += part.node.pages * (part.locks == 1)
            last = self.layout.pages_for(request.prompt_tokens)
            triples = zip(request.ends, self._most(request), ours, strict=True)
            promises[request] = [max(0, min(last - end, most - own)) for end, most, own in triples]
        return promises

    def _behind_windows(self, c: int) -> int:
        """The pages that are locked only because answers move their windows on in strides."""
        behind: Counter[tuple[Part, int]] = Counter()
        for request in self.running:
            first = self.layout.first_page(c, request.length)
            for node in request.hold.tip.ancestry(request.hold.starts[c]):
                behind.update(
                    (node.parts[c], page) for page in range(node.start, min(node.end, first))
                )
        return sum(count == part.locks for (part, _), count in behind.items())

    def _resized(self, request: PagedRequest) -> None:
        request.room = min(request.ends) * self.layout.page_size
        request.row = request.pages.data[: request.ends[FULL]]
