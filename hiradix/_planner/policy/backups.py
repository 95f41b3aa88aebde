"""Which device pages are backed up before anything needs their room."""

from __future__ import annotations

from collections.abc import Callable

from hiradix._planner.request import Request
from hiradix._planner.residency import Residency
from hiradix._planner.tree.node import Node, Part

_RESERVE_TOKENS = 16384  # The reserve is two usual prefill chunks.
_TOKENS_BETWEEN_STATES = 4096  # A prefill leaves about one state for so many tokens.


class Backups:
    """Backs up new pages while the host has room to spare, and the reserve in any case.

    The reserve is the coldest pages of each device pool, which can then be evicted without a wait.
    """

    def __init__(self, residency: Residency, free_pages: Callable[[int], int]) -> None:
        self._residency, self._free_pages = residency, free_pages
        self._reserves = self._fitting_reserves(_RESERVE_TOKENS, pool_share=4)
        self.offers: list[tuple[Node, int]] = []
        """The published pages that await `back_up_offers`, each run as a tip and a first page."""

    def offer(self, request: Request) -> None:
        hold = request.hold
        if self._residency.arena.capacity and hold.hints.keep and request.offered < request.end:
            self.offers.append((hold.tip, request.offered))
        request.offered = request.end

    def offer_state(self, request: Request, part: Part) -> None:
        """Offer a state that the tree got after its page was offered."""
        if request.hold.hints.keep and part.node.end <= request.offered:
            self.offers.append((part.node, part.node.start))

    def back_up_offers(self) -> None:
        """Back up the offered parts for which the host has room to spare."""
        residency, order = self._residency, self._residency.radix.order
        nodes = [node for tip, start in self.offers for node in reversed([*tip.ancestry(start)])]
        self.offers = []
        for c in range(len(self._reserves)):
            for node in nodes:
                if node.dead or (part := node.parts[c]).device is None or part.host is not None:
                    continue
                if residency.leaves_headroom(part, order.spare_host_bytes if part.kept else 0):
                    residency.back_up([part])

    def top_up_reserve(self) -> None:
        """Back up the coldest device pages, so that the next allocation need not wait."""
        for component, reserve in enumerate(self._reserves):
            if reserve and (short := reserve - self._free_pages(component)) > 0:
                self._residency.back_up_coldest(component, short)

    def widen_reserve(self, tokens: int) -> None:
        """Raise the reserve to `tokens` that an engine is known to need, up to half of a pool."""
        wanted = self._fitting_reserves(tokens, pool_share=2)
        self._reserves = list(map(max, self._reserves, wanted))

    def _fitting_reserves(self, tokens: int, pool_share: int) -> list[int]:
        residency, geometry = self._residency, self._residency.radix.geometry
        host, states = residency.arena.capacity // 4, -(-tokens // _TOKENS_BETWEEN_STATES)
        wanted = [states if c.state else geometry.pages_for(tokens) for c in geometry.components]
        return [
            min(pages, pool // pool_share, host // stride) if stride else 0
            for pages, pool, stride in zip(
                wanted, residency.pools, residency.packing.strides, strict=True
            )
        ]
