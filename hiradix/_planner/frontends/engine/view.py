"""What a server may read of the planner, for its scheduling and its metrics."""

from __future__ import annotations

from collections.abc import Callable

from hiradix._base.plans.copies import CopyResult
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Copy


class EngineView:
    """Gives the server live parts of the planner, which the server must not change."""

    def __init__(self, planner: Planner[EngineOwner]) -> None:
        self._planner, self.evictable = planner, planner.radix.order.device
        """By component, a live queue whose `weight` is the evictable device pages."""
        self.roots = planner.radix.roots

    def host_pages(self) -> tuple[int, int]:
        """The whole host tier and its free part, as the FULL pages that they could hold."""
        arena = self._planner.residency.arena
        stride = next(filter(None, self._planner.packing.strides))
        return arena.capacity // stride, arena.free // stride

    def watch_copies(self, on_end: Callable[[Copy, CopyResult], None]) -> None:
        self._planner.copies.on_end.append(on_end)
