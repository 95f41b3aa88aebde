"""What a server may read of the planner, for its scheduling, its metrics and its events."""

from __future__ import annotations

from collections.abc import Callable

from hiradix._base.plans.copies import CopyResult
from hiradix._planner.invariants import check_planner
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Copy
from hiradix._planner.tree.placement import HashPages, Placement


class EngineView:
    """Gives the server live parts of the planner, which the server must not change."""

    def __init__(self, planner: Planner[EngineOwner]) -> None:
        self._planner, self.evictable = planner, planner.radix.order.device
        """By component, a live queue whose `weight` is the evictable device pages."""
        self.stats, self.roots = planner.stats, planner.radix.roots
        self.packs = planner.packs

    def host_pages(self) -> tuple[int, int]:
        """The whole host tier and its free part, as the FULL pages that they could hold."""
        arena = self._planner.residency.arena
        stride = next(filter(None, self._planner.packing.strides))
        return arena.capacity // stride, arena.free // stride

    def has_copies_in_flight(self) -> bool:
        return bool(self._planner.copies.in_flight)

    def watch_copies(self, on_end: Callable[[Copy, CopyResult], None]) -> None:
        self._planner.copies.on_end.append(on_end)

    def watch_placement(self, hash_pages: HashPages) -> Placement:
        return self._planner.watch_placement(hash_pages)

    def check(self) -> None:
        check_planner(self._planner)
