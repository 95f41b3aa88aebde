"""The tree's records. Positions are in pages."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hiradix._base.errors import HiradixError
from hiradix._base.keys import Media
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Direction, Extent, Handles, plane_bytes

# What a part is worth. Less is evicted first, and only KEPT displaces its like.
SPARE = 0  # SWA in mid-prompt, and whatever a request asked not to keep
CHECKPOINT = 1  # the window at the end of a prefill chunk, and a state that a later one supersedes
DUPLICATE = 2  # the host copy of a KEPT part that the device will hold for a while yet
KEPT = 3  # FULL, and the windows and states where a request is likely to resume

EXPECTED = -1  # The cohort of what a waiting or running request needs.


@dataclass(eq=False, slots=True)
class Point:
    """A place where a later request may resume, as the policy sees it. The parts that it needs
    have its score, and those of one `cohort` differ in score only by its `time`."""

    cohort: int
    time: int
    page: int = 0
    reach: int = 1 << 62
    """The first page of its windows, with their slack."""
    spent: bool = False
    """A request has used it, and left points of its own."""


class Resume(NamedTuple):
    """A later request may resume at any page boundary from `first` to `last`."""

    first: int
    last: int
    is_end: bool = False
    worth: int = KEPT


class Snapshot(NamedTuple):
    """A request should leave its state after `page` pages. Several go on from a `branch`."""

    page: int
    worth: int = KEPT
    branch: bool = False


class Hints(NamedTuple):
    """Each step of `priority` keeps pages for one more turnover of the cache.

    Without `store`, the namespace means nothing outside this process, so storage is left alone.
    """

    priority: int = 0
    keep: bool = True
    store: bool = True


NO_HINTS = Hints()


@dataclass(eq=False, slots=True)
class Part:
    """One component's pages of one node. In each tier they are all there or all absent."""

    node: Node = field(repr=False)
    component: int
    device: Handles | None = None
    host: tuple[Extent, ...] | None = None
    locks: int = 0
    backup: Backup | None = None
    restore: Restore | None = None
    guard: WriteGuard | None = None
    used: int = 0
    """The logical time of the last use."""
    worth: int = SPARE
    point: Point | None = None
    own_point: Point | None = None
    """Its point before it took that of a part which depends on it, or was expected."""
    cold: int = 0
    """Its turn to leave the device, once it has one. Its host copy is then no mere duplicate."""
    branch: bool = False
    """Several paths go on from this state, so no later one supersedes it."""
    device_entry: Any = field(default=None, repr=False)
    host_entry: Any = field(default=None, repr=False)
    _measured: tuple[object, int] = field(default=(None, 0), init=False, repr=False)

    @property
    def host_bytes(self) -> int:
        """Of one plane. Every hit asks, and a long conversation has an extent for each turn."""
        if self._measured[0] is not self.host:
            self._measured = self.host, plane_bytes(self.host or ())
        return self._measured[1]

    @property
    def kept(self) -> bool:
        return self.worth == KEPT

    @property
    def resident(self) -> bool:
        return self.device is not None or self.host is not None


@dataclass(eq=False, slots=True)
class Node:
    """Pages [start, end) of every sequence that passes through it.

    A node whose FULL part is in neither tier is a ghost: only its tokens are remembered.
    """

    serial: int
    parent: Node | None = field(repr=False)
    label: Hashable = field(repr=False)
    """The key under which the parent, or for a root the tree, holds it."""
    start: int
    end: int
    tokens: bytes = field(repr=False)
    media: tuple[Media, ...]
    parts: list[Part] = field(default_factory=list)
    """By component. Empty once the node is forgotten, when only its place is still right."""
    children: dict[Hashable, Node] = field(default_factory=dict, repr=False)
    live_children: int = 0
    """The children that are not ghosts."""
    open_end: bool = False
    """A prompt or a request ended here, and none has gone on from it yet."""
    fetched: bool = False
    """A hit reaches it thanks to storage, and none has been counted yet."""
    dead: bool = False
    """Cut from the tree. Its pages are freed as soon as they are unlocked."""
    error: HiradixError | None = None
    """Why its KV cannot be trusted."""
    notes: list[Any] | None = field(default=None, repr=False)
    """A value for each page, kept for whoever reads `EvictionOrder.touched`."""

    @property
    def pages(self) -> int:
        return self.end - self.start

    @property
    def full_pages(self) -> Handles:
        """It must be on the device."""
        pages = self.parts[FULL].device
        assert pages is not None
        return pages

    def ancestry(self, above: int = 0) -> Iterator[Node]:
        """This node and its ancestors, while they end after page `above`."""
        node = self
        while node.end > above:
            yield node
            assert node.parent is not None
            node = node.parent

    def subtree(self) -> Iterator[Node]:
        """This node and its descendants, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children.values())


NOWHERE = Node(-1, None, None, 0, 0, b"", (), dead=True)
"""The place of a request that has matched nothing and holds nothing."""


@dataclass(eq=False, slots=True)
class Hold:
    """Locks on each component's pages from `starts[component]` to the end of `tip`.

    A split leaves the lower half in the old node and gives both halves its locks, so a hold
    stays right through splits.
    """

    tip: Node
    starts: Sequence[int]
    hints: Hints
    restore: int = 0
    """The id of the last restore that fills any of its pages."""

    def parts(self) -> list[Part]:
        """From the tip up, the last component first."""
        parts = []
        for component in range(len(self.starts) - 1, -1, -1):
            node, start = self.tip, self.starts[component]
            while node.end > start:
                parts.append(node.parts[component])
                node = node.parent or NOWHERE
        return parts

    def full_pages(self, start: int = 0, out: Handles | None = None) -> Handles:
        """The FULL pages on the path to the tip, from the node boundary `start`."""
        pages = [node.full_pages for node in self.tip.ancestry(start)]
        return np.concatenate([np.empty(0, np.int32), *reversed(pages)], out=out)


@dataclass(eq=False, slots=True)
class WriteGuard:
    """Keeps host pages in place for a write to storage. A split adds the upper part to `parts`."""

    parts: list[Part] = field(default_factory=list, repr=False)
    abandoned: list[Extent] = field(default_factory=list)
    """Host pages that nobody wants any more, but that the write may still read."""


@dataclass(eq=False, slots=True)
class Copy:
    """A copy in flight. A split adds the new upper part to `parts`."""

    direction: ClassVar[Direction]
    id: int
    parts: list[Part] = field(default_factory=list, init=False, repr=False)
    pieces: list[tuple[int, Handles, Sequence[Extent]]] = field(default_factory=list, init=False)
    """A component, device pages, and the host pages that they pair with."""
    bytes: int = field(default=0, init=False)
    after: int = field(default=0, init=False)
    survey: bool = field(default=False, init=False)


@dataclass(eq=False, slots=True)
class Backup(Copy):
    direction = "backup"
    packed_pages: int = 0
    abandoned: list[Extent] = field(default_factory=list)
    """Host pages that nobody wants any more, but that it may still write."""


@dataclass(eq=False, slots=True)
class Restore(Copy):
    direction = "restore"
    hold: Hold = field(repr=False)
    """Keeps both ends in place."""
    start: int
    """The first page that it fills."""
