"""What has entered and left each tier, for routers that track many caches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from hiradix._base.layout import FULL
from hiradix._planner.tree.node import Node
from hiradix._planner.tree.radix import Radix

Tier: TypeAlias = Literal["device", "host"]

PageHash: TypeAlias = Any
"""The hash of a page, in whatever form the engine's events use."""

HashPages = Callable[[Hashable, Node, PageHash | None], Sequence[PageHash]]
"""Takes a root's label, a live node and the previous page's hash, and returns each page's hash."""


class Change(NamedTuple):
    """Says that a node's FULL pages have entered a tier, or have left it if not `present`."""

    present: bool
    tier: Tier
    root: Hashable
    node: Node
    hashes: list[PageHash]
    parent: PageHash | None


class _Note(NamedTuple):
    hash: PageHash
    root: Hashable
    tiers: tuple[Tier, ...]
    """The tiers in which the page was last reported to be."""


class Placement:
    """Reports net changes, so a page that came and went between two calls costs nothing."""

    def __init__(self, radix: Radix, hash_pages: HashPages) -> None:
        self._hash_pages = hash_pages
        self._touched: dict[Node, None] = {}
        radix.order.touched = self._touched

    def drain(self) -> list[Change]:
        """Return the changes since the last call: removals from the leaves up, then arrivals.

        Removals go first because the same tokens may have come back in a new node.
        """
        nodes = sorted(self._touched, key=lambda node: node.start)
        self._touched.clear()
        gone, come = [], []
        for node in nodes:
            before, now = node.notes[0].tiers if node.notes else (), _tiers(node)
            if before == now:
                continue
            notes = self._notes(node)
            assert node.parent is not None
            parent = node.parent.notes[-1].hash if node.parent.notes else None
            pages = (notes[0].root, node, [note.hash for note in notes], parent)
            gone += [Change(False, tier, *pages) for tier in before if tier not in now]
            come += [Change(True, tier, *pages) for tier in now if tier not in before]
            node.notes = [_Note(note.hash, note.root, now) for note in notes]
        return gone[::-1] + come

    def forget(self) -> None:
        """Drop the unreported changes, after a flush that one event has reported as a whole."""
        self._touched.clear()

    def _notes(self, node: Node) -> list[_Note]:
        """Return the node's notes, after hashing it and any ancestors that have none."""
        unhashed, above = [], node
        while above.notes is None and above.parent is not None:
            unhashed.append(above)
            above = above.parent
        for below in reversed(unhashed):
            prior, root = above.notes[-1][:2] if above.notes else (None, above.label)
            below.notes = [_Note(h, root, ()) for h in self._hash_pages(root, below, prior)]
            above = below
        assert node.notes is not None
        return node.notes


def _tiers(node: Node) -> tuple[Tier, ...]:
    if node.dead:
        return ()
    # Pages under backup can already be hit: their restore waits for it.
    full = node.parts[FULL]
    places: dict[Tier, object] = {"device": full.device, "host": full.host}
    return tuple(tier for tier, pages in places.items() if pages is not None)
