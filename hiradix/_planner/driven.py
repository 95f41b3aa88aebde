"""A request's life where the engine allocates its new pages: match, lock, restore, publish."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hiradix._errors import CacheFullError
from hiradix._keys import Key
from hiradix._layout import FULL
from hiradix._planner.packing import UnconfirmedError
from hiradix._planner.planner import Planner
from hiradix._plans import Handles
from hiradix._tree.node import Hold, Node
from hiradix._tree.radix import Lookup


@dataclass(eq=False, slots=True)
class Prefix:
    """A request's place in the tree. Its first `end` pages are on the device, or on their way.

    `node` contains page `end - 1`, or descends from the node that does.
    """

    key: Key
    found: Lookup
    node: Node | None
    end: int
    admitted: bool = False

    @property
    def on_host(self) -> int:
        """The pages that a restore would add."""
        return max(0, self.found.hit - self.end)


class Driven:
    """The engine decides what runs and asks for evictions. Positions are in pages."""

    def __init__(self, planner: Planner, chunk: int = 0) -> None:
        """`chunk` is the most tokens that the engine prefills in one forward, if it has a limit."""
        # A backup starts after the forward in flight, and so runs beside the next. Only the one
        # after that can have its pages without waiting. The third chunk is for an engine that
        # asks for a page more than each request needs, and for topping up in batches.
        planner.tiers.widen_reserve(3 * chunk)
        self.planner, self.layout = planner, planner.layout
        self.last_restore = 0
        self._fresh: list[tuple[Node, int]] = []
        self._turned_over = 0
        """The pages that were evicted, or whose request began or ended, since the last top-up."""
        self._top_up_at = max(1, self.layout.pages_for(chunk // 2))

    def match(self, key: Key, tokens: int) -> Prefix:
        """The hit within the first `tokens`. Changes nothing."""
        found = self.planner.radix.lookup(key, tokens // self.layout.page_size)
        return Prefix(key, found, found.path[-1] if found.path else None, found.device_hit)

    def restore_pages(self, prefix: Prefix, component: int) -> int:
        """The most pages that a restore takes from what is available while `prefix` is locked."""
        first = self.layout.first_page(component, prefix.found.hit * self.layout.page_size)
        return prefix.found.hit - max(first, prefix.end)

    def lock(self, prefix: Prefix) -> Hold:
        hold = self.planner.hold(prefix.key, [prefix.node] if prefix.node else [], prefix.end)
        prefix.node = hold.tip
        if prefix.on_host:
            # It will not resume here, and a small pool has no room for two windows.
            self.slide(hold, prefix.found.hit * self.layout.page_size)
        return hold

    def restore(self, prefix: Prefix) -> bool:
        """Start to bring in the rest of the hit, and move `prefix` to its end: all or nothing.

        The copy holds the pages until it is retired, so lock them before the next poll.
        After an `UnconfirmedError`, wait for the copies and call again.
        """
        planner = self.planner
        # A lock since the match may have split the path.
        found = planner.radix.lookup(prefix.key, prefix.found.hit)
        if found.hit != prefix.found.hit:
            return False
        try:
            hold = planner.acquire(prefix.key, found, [0] * len(planner.components))
        except UnconfirmedError:
            raise
        except CacheFullError:
            return False
        self.last_restore = max(self.last_restore, hold.restore)
        prefix.node, prefix.end = hold.tip, found.hit
        planner.release(hold)
        return True

    def evict(self, tokens: Sequence[int]) -> None:
        """Free at least `tokens` of each component, or all that is unlocked."""
        planner, free = self.planner, self.planner.backend.free_pages
        # A decoding engine asks for a page a request, and would be back on every step.
        wanted = [
            tokens[c] and max(self.layout.pages_for(tokens[c]), grain)
            for c, grain in enumerate(planner.tiers.grains)
        ]
        # SWA pages leave with their FULL pages, and count towards their own goal.
        goals = [free(c) + pages for c, pages in enumerate(wanted)]
        for c, goal in enumerate(goals):
            planner.evict_device(c, goal - free(c))
        self._turned_over += max(wanted)

    def admit(self, prefix: Prefix, hold: Hold) -> None:
        """The request is about to run. Only the first call counts."""
        if not prefix.admitted:
            prefix.admitted = True
            self.planner.admit(hold, len(prefix.key.tokens), prefix.found)
            self._turned_over += self.layout.pages_for(len(prefix.key.tokens))

    def publish(self, prefix: Prefix, hold: Hold, pages: Sequence[Handles]) -> Handles | None:
        """`Planner.insert`. Returns the FULL pages to use if they are not the request's own."""
        start = hold.tip.end
        shared = self.planner.insert(hold, prefix.key, pages)
        prefix.node, prefix.end = hold.tip, hold.tip.end
        if self.planner.tiers.arena.capacity:
            self._fresh.append((hold.tip, start))
        return None if np.array_equal(shared, pages[FULL]) else shared

    def slide(self, hold: Hold, tokens: int) -> None:
        """Unlock the SWA pages that the query at position `tokens` does not read."""
        self.planner.slide(hold, self.layout.first_pages(tokens))

    def finish(self, hold: Hold) -> None:
        """The request has ended. Where running requests fill a pool, its pages leave soon."""
        self.planner.finish(hold)
        self._turned_over += hold.tip.end

    def back_up(self) -> None:
        """Start one copy for what was published since the last call and what will leave next.

        Call it after a forward was launched, so that the forward does not wait for the planning.
        """
        if not self._fresh and self._turned_over < self._top_up_at:
            return
        planner = self.planner
        nodes = [node for tip, start in self._fresh for node in reversed([*tip.ancestry(start)])]
        self._fresh, self._turned_over = [], 0
        # Spare pages are the first to leave a full pool, and whoever got them would have to
        # wait for their backup.
        planner.tiers.back_up_early(
            part
            for c in planner.components
            for node in nodes
            if (part := node.parts[c]).kept
            or planner.backend.free_pages(c) >= 2 * (node.end - node.start)
        )
        planner.top_up_reserve()
