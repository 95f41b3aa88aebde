"""A router that knows a cache only by its KV events."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.probe import PlannerProbe
from hiradix._planner.tree.node import Node
from hiradix.testing._oracle import require, require_equal


class EventFollower:
    """It counts each page by tier, because pages that differ only in media have the same hash."""

    def __init__(self, planner: Planner[Owner]) -> None:
        self._probe, self._size = PlannerProbe(planner), planner.layout.page_size
        self._placement = planner.watch_placement(self._hashes)
        self._pages: Counter[tuple[str, str]] = Counter()

    def clear(self) -> None:
        """For a flush that is reported as a whole."""
        self._placement.forget()
        self._pages.clear()

    def audit(self) -> None:
        """Take in the events. They must add up to the FULL pages that the tree has."""
        for present, tier, root, node, hashes, parent in self._placement.drain():
            if present:
                require_equal(hashes, self._hashes(root, node, parent), "events", "the hashes")
                known = not parent or self._pages["device", parent] + self._pages["host", parent]
                require(known, "events", "pages came before their parent")
            for page in hashes:
                self._pages[tier, page] += 1 if present else -1
                require(self._pages[tier, page] >= 0, "events", "a page left that had never come")
        expected: Counter[tuple[str, str]] = Counter()
        for label, top in self._probe.roots.items():
            last: dict[object, str] = {}
            for node in list(top.subtree())[1:]:
                hashes, full = self._hashes(label, node, last.get(node.parent)), node.parts[0]
                last[node] = hashes[-1]
                for name, pages in (("device", full.device), ("host", full.host)):
                    expected.update((name, page) for page in hashes if pages is not None)
        self._pages = +self._pages
        require_equal(self._pages, expected, "events", "the pages that a router knows of")

    def _hashes(self, root: Hashable, node: Node, prior: str | None) -> list[str]:
        tokens, width, hashes = node.tokens, 8 * self._size, []
        for at in range(0, len(tokens), width):
            hashes.append(prior := str(hash((prior or repr(root), tokens[at : at + width]))))
        return hashes
