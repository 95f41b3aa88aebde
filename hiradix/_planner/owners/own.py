"""The owner for the library: hiradix allocates every page, and keeps each request's page table."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._planner.device_pages import OwnPages
from hiradix._planner.owners.device import DeviceOwner
from hiradix._planner.owners.state_slots import SLOTS, StateSlots
from hiradix._planner.request import PageTables, Request
from hiradix._planner.tree.node import Hints
from hiradix._planner.tree.radix import Lookup


class PagedRequest(Request):
    """A request with a table of its FULL `pages`. The translation gives its SWA pages.

    0 ............. end ................ length ............ ends[component]
    | the tree's, locked | its own, computed | its own, reserved
    """

    def __init__(self, key: Key, found: Lookup, hints: Hints, length: int, chunk: int) -> None:
        super().__init__(key, found, hints)
        self.length, self.chunk = length, chunk  # Both are in tokens.
        self.pages = np.empty(0, np.int32)
        # `row` views the reserved part of `pages`. Joining such views is the fastest way to a
        # batch's table.
        self.row = self.pages.data
        self.ends: list[int] = []
        self.room = 0  # The tokens for which every component has a page.
        self.states: Sequence[StateSlots] = ()


class PageCopy(NamedTuple):
    """A copy of one page within a device pool, which a fork needs."""

    component: int
    source: int
    target: int


class OwnOwner(DeviceOwner):
    """Allocates the pages and state slots of the `running` requests."""

    pages: OwnPages

    def __init__(self, pages: Sequence[int]) -> None:
        super().__init__(OwnPages(pages))
        self.running: dict[PagedRequest, None] = {}
        self.withheld: dict[Any, list[PageTables]] = {}
        """Pages that belong to nobody, but that a step from before a restart may still write."""

    def withhold(self, withheld: dict[Any, list[PageTables]]) -> None:
        """Take the `withheld` pages out of the free lists of an owner that is still unused."""
        self.withheld = withheld
        for pages in chain.from_iterable(withheld.values()):
            for free_list, handles in zip(self.pages.free_lists, pages.tables, strict=True):
                free_list.remove(handles)

    def stop_withholding(self, step: object) -> None:
        for pages in self.withheld.pop(step, ()):
            for component, handles in enumerate(pages.tables):
                self.pages.free(component, handles)

    def begin(self, request: PagedRequest, ends: Sequence[int]) -> None:
        """Give a request that holds its hit a page table, free pages up to `ends`, and slots."""
        request.pages = np.empty(ends[FULL] + self.geometry.pages_for(1024), np.int32)
        request.hold.full_pages(out=request.pages[: request.end])
        request.ends = [request.end] * len(ends)
        if states := self.geometry.states:
            held = [request.hold.tip.parts[c].device for c in states]
            request.states = [
                StateSlots(c, self.pages.allocate(c, SLOTS).tolist(), 0 if s is None else int(s[0]))
                for c, s in zip(states, held, strict=True)
            ]
        self.running[request] = None
        self.grow(request, ends)

    def copies_for(self, request: PagedRequest, fork: PagedRequest) -> list[PageCopy]:
        """Return the copies that a new fork needs: the request's unfinished page and own state."""
        copies, page = [], request.end
        if request.length % self.geometry.page_size:
            pairs = zip(
                *(self.tables(r, page, page + 1).tables for r in (request, fork)), strict=True
            )
            copies = [PageCopy(c, int(a[0]), int(b[0])) for c, (a, b) in enumerate(pairs)]
        for ours, theirs in zip(request.states, fork.states, strict=True):
            theirs.source = ours.source
            if ours.source in ours.own:
                theirs.source = theirs.own[0]
                copies.append(PageCopy(ours.component, ours.source, theirs.source))
        return copies

    def end(self, request: PagedRequest) -> None:
        """Free what the request has not published."""
        tokens = request.end * self.geometry.page_size
        self.shrink(request, tokens, tokens)
        for slots in request.states:
            self.pages.free(slots.component, slots.handles())
        del self.running[request]

    def grow(self, request: PagedRequest, ends: Sequence[int]) -> None:
        """Give the request pages up to `ends`. Enough pages must be free."""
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
        """Free the request's FULL pages beyond `full_tokens`, and SWA pages beyond `swa_tokens`."""
        for c in reversed(range(len(request.ends))):
            end = self.geometry.pages_for(full_tokens if c == FULL else swa_tokens)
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

    def _resized(self, request: PagedRequest) -> None:
        request.room = min(request.ends) * self.geometry.page_size
        request.row = request.pages.data[: request.ends[FULL]]
