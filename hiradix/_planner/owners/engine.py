"""An engine allocates each request's new pages, and asks the tree for room, as SGLang does."""

from __future__ import annotations

from collections.abc import Sequence

from hiradix._planner.device_pages import Backend
from hiradix._planner.holds import Holds
from hiradix._planner.owners.device import DeviceOwner
from hiradix._planner.policy.retention import Retention
from hiradix._planner.request import Request
from hiradix._planner.scope import operation


class EngineOwner(DeviceOwner):
    """`chunk` is the most tokens that the engine prefills in one forward, or 0 for no limit."""

    def __init__(self, pages: Backend, chunk: int = 0, grid: int = 0) -> None:
        super().__init__(pages)
        self._chunk, self.grid = chunk, grid
        self._turned_over = 0
        """The pages that were evicted, or whose request began or ended, since the last top-up."""

    def attach(self, holds: Holds, retention: Retention) -> None:
        super().attach(holds, retention)
        # A backup runs beside the forward after the one in flight, so its pages are free of waits
        # only two chunks later. The third chunk is for an engine that asks for a page more than
        # each request needs, and for topping the reserve up in batches.
        self.backups.widen_reserve(3 * self._chunk)
        self._top_up_at = max(1, self.geometry.pages_for(self._chunk // 2))

    def admitted(self, request: Request) -> None:
        self._turned_over += self.geometry.pages_for(request.prompt_tokens)

    def finished(self, request: Request) -> None:
        super().finished(request)
        self._turned_over += request.end  # In a pool full of requests, these pages leave soon.

    @operation
    def evict_tokens(self, tokens: Sequence[int]) -> None:
        """Free at least `tokens[c]` more tokens or states of each component, or all that can go."""
        # A decoding engine asks for one page for each request, so less would evict on every step.
        wanted = [
            tokens[c] and max(self.geometry.pages_in(c, tokens[c]), grain)
            for c, grain in enumerate(self.residency.grains)
        ]
        self.make_room([self.pages.free_pages(c) + pages for c, pages in enumerate(wanted)])
        self._turned_over += max(wanted)

    def back_up(self) -> None:
        """Start one copy for what was published since the last call and what will leave next.

        Call it after a forward was launched, so that the forward does not wait for the planning.
        """
        if self.backups.offers or self._turned_over >= self._top_up_at:
            self._back_up()

    @operation
    def _back_up(self) -> None:
        self._turned_over = 0
        self.backups.back_up_offers()
        self.backups.top_up_reserve()
