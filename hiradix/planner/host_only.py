"""The host tier alone, for an engine that runs its own device cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hiradix.errors import InvalidArgumentError
from hiradix.keys import Key
from hiradix.layout import FULL, Layout
from hiradix.planner.copies import Piece
from hiradix.planner.planner import Planner
from hiradix.plans import ArenaShape, CopyPlan, Handles
from hiradix.store.pages import OwnPages


class HostOnlyPlanner(Planner):
    """A table has the engine's page for each page of the sequence, and 0 where it has none.

    The engine leaves the pages of a plan alone until it has retired that plan.
    """

    def __init__(
        self, layout: Layout, shape: ArenaShape, submit: Callable[[CopyPlan], None]
    ) -> None:
        super().__init__(layout, OwnPages([0] * len(layout.components)), shape, submit)

    def save(self, key: Key, tables: Sequence[Handles]) -> None:
        """Back up what the host lacks of the whole pages of `key`."""
        end = len(key.tokens) // self.layout.page_size
        self._check(tables, [0 if c == FULL else end for c in self.components], end)
        edges = {end}
        for table in tables:
            edges.update((np.flatnonzero(np.diff(table[:end] > 0)) + 1).tolist())
        hold = self.hold(key, [], 0)
        while (top := hold.tip.end) < end:
            parent = hold.tip
            node = self.radix.descend(parent, key, min(edge for edge in edges if edge > top))
            self.extend(hold, node)
            if node.parts[FULL].host is None:
                self.tiers.save(node.parts[FULL], tables[FULL][top : node.end])
                if not node.parts[FULL].resident:
                    self.tiers.suspect(parent)
                    break
                parent.live_children += 1
        else:
            self.finish(hold)
            for node in reversed(list(hold.tip.ancestry())):
                for part, table in zip(node.parts[1:], tables[1:], strict=True):
                    if part.host is None and table[node.start]:
                        self.tiers.save(part, table[node.start : node.end])
        self.release(hold)

    def load(self, key: Key, start: int, tables: Sequence[Handles]) -> int:
        """Restore the hit, but for the `start` pages that the engine has. Returns the hit."""
        found = self.lookup(key)
        if found.hit <= start:
            return found.hit
        firsts = [max(start, p) for p in self.layout.first_pages(found.hit * self.layout.page_size)]
        self._check(tables, firsts, found.hit)
        hold = self.hold(key, found.path, found.hit)
        self.radix.cut(hold.tip, start)
        copy = self.ledger.open("restore")
        copy.hold = hold
        pieces: list[Piece] = []
        for part in self.held_parts(hold):
            node = part.node
            if node.start >= start and part.host:
                table = tables[part.component]
                pieces.append((part.component, table[node.start : node.end], part.host))
                copy.after = max(copy.after, part.backup.id if part.backup else 0)
        self.ledger.start(copy, pieces)
        return found.hit

    def _check(self, tables: Sequence[Handles], firsts: Sequence[int], end: int) -> None:
        if len(tables) != len(firsts):
            raise InvalidArgumentError(f"expected {len(firsts)} page tables, got {len(tables)}")
        for component, table, first in zip(self.layout.components, tables, firsts, strict=True):
            if len(table) < end or (component.buffers and not (table[first:end] > 0).all()):
                raise InvalidArgumentError(
                    f"the {component.name!r} table needs {end} entries, with a page in each "
                    f"from entry {first}"
                )
