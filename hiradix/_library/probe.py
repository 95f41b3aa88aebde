"""What the benchmark reads and arranges inside a cache, which the public API does not show."""

from __future__ import annotations

import numpy as np

from hiradix._base.plans.copies import Extent
from hiradix._library.cache import PrefixCache, context_of
from hiradix._planner.probe import PlannerProbe


class CacheProbe:
    """Reaches into a cache without its lock, so only one thread may use that cache."""

    def __init__(self, cache: PrefixCache) -> None:
        self._context = context_of(cache)
        self.of_planner = PlannerProbe(self._context.runtime.planner)

    @property
    def engine_name(self) -> str:
        return self._context.runtime.executor.engine.name

    def shuffle_free_pages(self, random: np.random.Generator) -> None:
        """Scatter the device pages that later requests get, as long use would."""
        for pages in self._context.requests.pages.free_lists:
            random.shuffle(pages.contents())

    def host_extents(self) -> list[tuple[int, Extent]]:
        """Every extent of the host tier, with the number of its component."""
        return [
            (part.component, extent)
            for root in self.of_planner.roots.values()
            for node in root.subtree()
            for part in node.parts
            for extent in part.host or ()
        ]

    def host_is_full(self) -> bool:
        """Whether less than a twentieth of the host tier is free or holds only spare pages."""
        host = self._context.runtime.planner.capacity().host
        return host.free + self.of_planner.spare_host_bytes < host.total // 20
