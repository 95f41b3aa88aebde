"""The radix tree's shape: how its nodes are found, added, split, joined and removed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import count, zip_longest
from typing import Any, NamedTuple

import numpy as np

from hiradix._base.geometry import Geometry
from hiradix._base.keys import TOKEN_BYTES, Key, Media
from hiradix._base.layout import FULL
from hiradix._planner.tree.node import Node, Part
from hiradix._planner.tree.writer import PartWriter


class Lookup(NamedTuple):
    """What the tree has of a sequence, in pages. It is valid until the tree changes.

    0 ...... device_hit ...... hit ...... stored ...... seen
             no restore needed  |  FULL is there,  |  ghosts: FULL
                                |  a window or the |  was evicted
                                |  state is not    |
    """

    path: list[Node]
    device_hit: int
    hit: int
    stored: int
    seen: int

    def nodes_in(self, start: int, end: int) -> list[Node]:
        """Return in order the nodes with any of the pages [start, end), even after a split."""
        nodes = self.path[-1].ancestry(start) if start < end else ()
        return [node for node in nodes if node.start < end][::-1]


class Radix:
    """A radix tree of tokens for each namespace, with the eviction order of their parts."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.writer = PartWriter(len(geometry.components))
        self.order = self.writer.order
        self.roots: dict[Any, Node] = {}
        self._serials = count()
        self._page_bytes = geometry.page_size * TOKEN_BYTES

    def lookup(self, key: Key, limit: int) -> Lookup:
        """Match up to `limit` pages of the key. This changes nothing."""
        path: list[Node] = []
        seen = stored = on_device = 0
        view = key.tokens.data.cast("B")
        node = self.roots.get(key.root)
        size, plain = self._page_bytes, not key.media
        while node is not None and seen < limit:
            # Most nodes have one child, and comparing its tokens below makes a label needless.
            if len(node.children) == 1:
                (node,) = node.children.values()
            elif (node := node.children.get(self._label(key, view, seen))) is None:
                break
            end = node.end
            whole = plain and end <= limit and not node.media
            if not (whole and node.tokens.startswith(view[seen * size : end * size])):
                end = self._common(node, key, view, limit)
                if end == seen:
                    break
                if end < node.end:
                    limit = end
            path.append(node)
            seen, full = end, node.parts[FULL]
            if full.device is not None:
                stored = on_device = seen
            elif full.host is not None:
                stored = seen
        device_hit = hit = self.resumable(reversed(path), on_device, device_only=True)
        if hit < stored:
            hit = self.resumable(reversed(path), stored)
        return Lookup(path, device_hit, hit, stored, seen)

    def resumable(
        self,
        upward: Iterable[Node],
        end: int,
        *,
        device_only: bool = False,
        floor: int = 0,
        states: bool = True,
    ) -> int:
        """Return the last page boundary up to `end` at which a request can resume.

        The path `upward`, deepest node first, must have each window there, and the `states`. A gap
        in one component moves the boundary back, perhaps into another's gap, so a minimum over
        components would be wrong. The search gives up below `floor`.
        """
        others = slice(1, None if states else len(self.geometry.paged))
        firsts = self.geometry.first_pages_to_resume(end)[others]
        for node in upward:
            if end < floor or not firsts or node.end <= min(firsts):
                break
            while node.start < end:
                for c, first in enumerate(firsts, 1):
                    part = node.parts[c]
                    missing = part.device is None and (device_only or part.host is None)
                    if missing and first < min(node.end, end):
                        end = max(node.start, self.geometry.rules[c].fresh_start(end))
                        firsts = self.geometry.first_pages_to_resume(end)[others]
                        break
                else:
                    break
        return end

    def can_resume(self, node: Node, *, states: bool = True) -> bool:
        """Whether all that a request needs to resume at the node's end is in some tier."""
        if (end := node.end) and not node.parts[FULL].resident:
            return False
        return self.resumable(node.ancestry(), end, floor=end, states=states) == end

    def root(self, key: Key) -> Node:
        """Return the root of the key's namespace, and make it if need be.

        The caller must lock it, because an empty root is dropped only when a hold is released.
        """
        if key.root not in self.roots:
            self.roots[key.root] = self._node(None, key.root, 0, 0, b"", ())
        return self.roots[key.root]

    def descend(self, node: Node, key: Key, limit: int) -> Node:
        """Return the child that follows `key` up to `limit` at most. It may be split off or new."""
        view = key.tokens.data.cast("B")
        label = self._label(key, view, node.end)
        child = node.children.get(label)
        if child is not None:
            return self.cut(child, self._common(child, key, view, limit))
        size = self.geometry.page_size
        tokens = bytes(view[node.end * self._page_bytes : limit * self._page_bytes])
        media = key.media_in(node.end * size, limit * size)
        child = node.children[label] = self._node(node, label, node.end, limit, tokens, media)
        child.dead, child.error = node.dead, node.error
        return child

    def cut(self, below: Node, page: int) -> Node:
        """Return the node that ends at `page` on the path to `below`, splitting one if need be."""
        node = below
        while node.parent is not None and node.start >= page:
            node = node.parent
        return node if node.end == page else self._split(node, page)

    def join(self, upper: Node, lower: Node, stamps: Sequence[int]) -> None:
        """Give `lower` the pages of its parent `upper`, with `stamps` as its parts' times of use.

        `upper` becomes a dead, empty node below `lower`, so an old reference still finds its path.
        """
        assert upper.parent is not None
        lower.parent, lower.label, lower.start = upper.parent, upper.label, upper.start
        lower.tokens, lower.media = upper.tokens + lower.tokens, upper.media + lower.media
        lower.notes = upper.notes and lower.notes and upper.notes + lower.notes
        upper.parent.children[upper.label] = lower
        for top, bottom, used in zip(upper.parts, lower.parts, stamps, strict=True):
            self.writer.join(top, bottom, used)
        upper.parent, upper.start, upper.end, upper.dead = lower, lower.end, lower.end, True
        upper.parts, upper.children, upper.tokens, upper.notes = [], {}, b"", None

    def detach(self, node: Node) -> list[Node]:
        """Make a subtree unmatchable and return its nodes. Holds still need their parent links."""
        if node.dead:
            self._unlink(node)  # A request that outlived a flush still descends among dead nodes.
            return []
        if node.parent is None:
            del self.roots[node.label]
        else:
            del node.parent.children[node.label]
            node.parent.live_children -= node.parts[FULL].resident
        members = list(node.subtree())
        for member in members:
            member.dead = True
            for part in member.parts:
                self.order.dequeue(part)
        if node.parent is not None:
            self.drop_if_empty(node.parent)
        return members

    def forget(self, node: Node) -> None:
        """Break the reference cycles of a dead node that nobody holds, to free it at once."""
        if node.parent is not None:
            node.parts = []
            self._unlink(node)

    def drop_if_empty(self, node: Node) -> None:
        """Forget the root of an unused namespace, since there may be one for every user."""
        if not (node.parent or node.dead or node.children or node.parts[FULL].locks):
            self.detach(node)

    def _unlink(self, node: Node) -> None:
        if node.parent is not None and node.parent.children.get(node.label) is node:
            del node.parent.children[node.label]

    def _node(
        self,
        parent: Node | None,
        label: Hashable,
        start: int,
        end: int,
        tokens: bytes,
        media: tuple[Media, ...],
    ) -> Node:
        node = Node(next(self._serials), parent, label, start, end, tokens, media)
        node.parts = [Part(node, c) for c in range(len(self.geometry.components))]
        return node

    def _label(self, key: Key, view: memoryview, page: int) -> Hashable:
        size = self.geometry.page_size
        tokens = bytes(view[page * self._page_bytes : (page + 1) * self._page_bytes])
        return _label(tokens, key.media_in(page * size, (page + 1) * size))

    def _common(self, node: Node, key: Key, view: memoryview, limit: int) -> int:
        """Return the page at which `key` diverges from `node`, at most its end or `limit`."""
        size, end = self.geometry.page_size, min(node.end, limit)
        if not node.tokens.startswith(view[node.start * self._page_bytes : end * self._page_bytes]):
            theirs = key.tokens[node.start * size : end * size]
            ours = np.frombuffer(node.tokens, np.int64, len(theirs))
            end = node.start + int((ours != theirs).argmax()) // size
        if node.media or key.media:
            for pair in zip_longest(node.media, key.media_in(node.start * size, end * size)):
                if pair[0] != pair[1]:
                    return min(end, *(m.position // size for m in pair if m is not None))
        return end

    def _split(self, lower: Node, page: int) -> Node:
        """Split the node at `page`, and return the upper half, which is a new node."""
        assert lower.parent is not None
        size, pages = self.geometry.page_size, page - lower.start
        tokens, at = lower.tokens, pages * self._page_bytes
        media = lower.media and tuple(m for m in lower.media if m.position < page * size)
        serial = next(self._serials)
        upper = Node(serial, lower.parent, lower.label, lower.start, page, tokens[:at], media)
        upper.dead, upper.error, upper.fetched = lower.dead, lower.error, lower.fetched
        upper.live_children, upper.last_use = int(lower.parts[FULL].resident), lower.last_use
        # A detached node is no longer its parent's child.
        if lower.parent.children.get(lower.label) is lower:
            lower.parent.children[lower.label] = upper

        if lower.notes is not None:
            upper.notes, lower.notes = lower.notes[:pages], lower.notes[pages:]
        lower.parent, lower.start = upper, page
        lower.tokens, lower.media = tokens[at:], lower.media[len(media) :]
        first = lower.media and tuple(m for m in lower.media if m.position < (page + 1) * size)
        lower.label = _label(lower.tokens[: self._page_bytes], first)
        upper.children[lower.label] = lower

        upper.parts = [self.writer.split(part, upper) for part in lower.parts]
        return upper


def _label(tokens: bytes, media: tuple[Media, ...]) -> Hashable:
    return (tokens, media) if media else tokens
