"""What the stress machine and the benchmark see of a planner's records. No server uses this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from hiradix._base.plans.copies import ALIGN, PLANES, Extent
from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.policy.learned import Learned
from hiradix._planner.tree.node import Hold, Node, Restore


class PlannerProbe:
    """Reads the records of one planner. Only the last four methods change anything."""

    def __init__(self, planner: Planner[Owner]) -> None:
        self._planner = planner

    @property
    def roots(self) -> Mapping[Any, Node]:
        """The root of each namespace's tree, by `Key.root`."""
        return self._planner.radix.roots

    @property
    def holds(self) -> Collection[Hold]:
        return self._planner.holds.taken

    @property
    def restore_holds(self) -> list[Hold]:
        copies = self._planner.copies.in_flight.values()
        return [copy.hold for copy in copies if isinstance(copy, Restore)]

    @property
    def slack(self) -> int:
        """The pages that are now kept before the window at a request's end."""
        return self._planner.retention.slack

    @property
    def spare_host_bytes(self) -> int:
        """The bytes of the host pages that are worth so little that any backup may take them."""
        return self._planner.radix.order.spare_host_bytes * PLANES

    @property
    def next_order(self) -> int | None:
        """The `order` that the next request will have in the recorded trace, if there is one."""
        return self._planner.recorder.order if self._planner.recorder else None

    def order_of(self, name: Hashable = None) -> int | None:
        """Return the trace's `order` of the running request of this name, or of the newest one."""
        return self._planner.recorder.order_of(name) if self._planner.recorder else None

    def host_extents(self) -> list[tuple[int, Extent]]:
        """Every extent of the host tier, with the number of its component."""
        parts = (p for root in self.roots.values() for node in root.subtree() for p in node.parts)
        return [(part.component, extent) for part in parts for extent in part.host or ()]

    def shuffle_free_pages(self, random: np.random.Generator) -> None:
        """Scatter the device pages that the library's later requests get, as long use would."""
        owner: Any = self._planner.owner
        for pages in owner.pages.free_lists:
            random.shuffle(pages.contents())

    def learn_at_once(self) -> None:
        """Have a learned order use its scores without waiting for LRU to lose hits first."""
        if isinstance(policy := self._planner.policy, Learned):
            policy.skip_lru()

    def before_host_release(self, observe: Callable[[Extent], None]) -> None:
        """From now on, show `observe` each extent just before its host pages become free."""
        arena: Any = self._planner.residency.arena
        release = arena.release

        def observe_and_release(extents: Iterable[Extent]) -> None:
            for extent in (extents := tuple(extents)):
                observe(extent)
            release(extents)

        arena.release = observe_and_release

    @contextmanager
    def host_filled(self) -> Iterator[None]:
        """Occupy all free room on the host until the block ends."""
        arena = self._planner.residency.arena
        filler = arena.allocate(arena.room(ALIGN), ALIGN, scraps=True)
        yield
        arena.release(filler or ())
