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

# A part's worth is its class in the eviction order, and the lowest is evicted first.
SPARE = 0  # SWA in mid-prompt, and whatever a request asked not to keep
CHECKPOINT = 1  # the window at the end of a prefill chunk, and a state that a later one supersedes
DUPLICATE = 2  # a lent part, and the redundant copy of a KEPT part that is in both tiers
KEPT = 3  # FULL, and the windows and states where a request is likely to resume

EXPECTED = -1  # The cohort of the parts that a waiting or running request needs.


@dataclass(eq=False, slots=True)
class Point:
    """A resume point: a place where a later request may resume, as the policy sees it.

    The parts that it needs share its score. The points of one `cohort` differ in score only through
    their `time`.
    """

    cohort: int
    time: int
    page: int = 0
    reach: int = 1 << 62
    """The first page that the windows at this point need, including their slack."""
    spent: bool = False
    """Whether a request has resumed here, and has left points of its own."""


class Resume(NamedTuple):
    """A range of page boundaries, from `first` to `last`, at which a later request may resume."""

    first: int
    last: int
    is_end: bool = False
    worth: int = KEPT


class Snapshot(NamedTuple):
    """Asks a request for its state after `page` pages. `branch` says that paths diverge there."""

    page: int
    worth: int = KEPT
    branch: bool = False


class Hints(NamedTuple):
    """How a request wants its pages to be cached.

    Each step of `priority` keeps them for one more turnover of the cache, and without `keep` they
    are evicted first. Without `store` they never go to storage, because their namespace means
    nothing outside this process.
    """

    priority: int = 0
    keep: bool = True
    store: bool = True


NO_HINTS = Hints()


@dataclass(eq=False, slots=True)
class Part:
    """One component's pages of one node. In each tier they are all there or all absent.

    Only `PartWriter` changes a part's tiers, worth, time and points, and only `Holds` its locks.
    """

    node: Node = field(repr=False)
    component: int
    device: Handles | None = None
    host: tuple[Extent, ...] | None = None
    locks: int = 0
    backup: Backup | None = None
    restore: Restore | None = None
    guard: WriteGuard | None = None
    claims: tuple[Claim, ...] = ()
    used: int = 0
    """The logical time of the last use."""
    worth: int = SPARE
    point: Point | None = None
    own_point: Point | None = None
    """The part's own point, while `point` is borrowed from a deeper part or a waiting request."""
    cold: int = 0
    """The part's number in the line to leave the device, or 0. A part gets one when it is chosen
    for backup as one of the coldest. Its device copy is then the duplicate, not its host copy."""
    branch: bool = False
    """Whether several paths go on from this state, so that no later state supersedes it."""
    device_entry: Any = field(default=None, repr=False)
    host_entry: Any = field(default=None, repr=False)
    _measured: tuple[object, int] = field(default=(None, 0), init=False, repr=False)

    @property
    def host_bytes(self) -> int:
        """The bytes that the part takes of one plane. Every hit needs this sum, so it is cached."""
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
    """The node's key in its parent's `children`, or a root's key in `Radix.roots`."""
    start: int
    end: int
    tokens: bytes = field(repr=False)
    media: tuple[Media, ...]
    parts: list[Part] = field(default_factory=list)
    """One part for each component. A forgotten node has none, and keeps only its position."""
    children: dict[Hashable, Node] = field(default_factory=dict, repr=False)
    live_children: int = 0
    """The number of children that are not ghosts."""
    open_end: bool = False
    """Whether a prompt or a request ended here, and no other has gone on from here yet."""
    fetched: bool = False
    """Whether a hit reaches this node thanks to storage, and no such hit has been counted yet."""
    last_use: int = 0
    """The period of `Expiry` in which the node was last used. A join keeps the lower one's."""
    dead: bool = False
    """Whether the node has left the tree. Its pages are then freed once they are unlocked."""
    error: HiradixError | None = None
    """Why the node's KV cannot be trusted."""
    notes: list[Any] | None = field(default=None, repr=False)
    """What `Placement` has last reported of each page, if events are on."""

    @property
    def pages(self) -> int:
        return self.end - self.start

    @property
    def full_pages(self) -> Handles:
        """The node's FULL pages, which must be on the device."""
        pages = self.parts[FULL].device
        assert pages is not None
        return pages

    def ancestry(self, above: int = 0) -> Iterator[Node]:
        """Yield this node and its ancestors, while they end after page `above`."""
        node = self
        while node.end > above:
            yield node
            assert node.parent is not None
            node = node.parent

    def subtree(self) -> Iterator[Node]:
        """Yield this node and its descendants, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children.values())


NOWHERE = Node(-1, None, None, 0, 0, b"", (), dead=True)
"""The tip of a request that has matched nothing and holds nothing."""


@dataclass(eq=False, slots=True)
class Hold:
    """Locks on each component's pages from `starts[component]` to the end of `tip`.

    A split leaves the deeper half in the old node and gives both halves its locks, so a hold
    stays valid across splits.
    """

    tip: Node
    starts: Sequence[int]
    hints: Hints
    restore: int = 0
    """The id of the last restore that fills any of the held pages."""

    def parts(self) -> list[Part]:
        """Return the held parts: the last component first, and each component from the tip up."""
        parts = []
        for component in range(len(self.starts) - 1, -1, -1):
            node, start = self.tip, self.starts[component]
            while node.end > start:
                parts.append(node.parts[component])
                node = node.parent or NOWHERE
        return parts

    def full_pages(self, start: int = 0, out: Handles | None = None) -> Handles:
        """Return the FULL pages on the path to the tip, from the node boundary `start`."""
        pages = [node.full_pages for node in self.tip.ancestry(start)]
        return np.concatenate([np.empty(0, np.int32), *reversed(pages)], out=out)


@dataclass(eq=False, slots=True)
class WriteGuard:
    """Keeps host pages in place for a write to storage. A split adds its new part to `parts`."""

    parts: list[Part] = field(default_factory=list, repr=False)
    abandoned: list[Extent] = field(default_factory=list)
    """Host pages that nobody wants any more, but that the write may still read."""


@dataclass(eq=False, slots=True)
class Claim:
    """Keeps a waiting request's parts from being evicted from the host. Unlike a hold it keeps none
    on the device, where other requests may need the room first. A split adds to `parts`."""

    parts: list[Part] = field(default_factory=list, repr=False)


@dataclass(eq=False, slots=True)
class Copy:
    """A copy in flight. A split adds the new upper part to `parts`."""

    direction: ClassVar[Direction]
    id: int
    parts: list[Part] = field(default_factory=list, init=False, repr=False)
    pieces: list[tuple[int, Handles, Sequence[Extent]]] = field(default_factory=list, init=False)
    """Each piece has a component, its device pages, and the matching host pages."""
    bytes: int = field(default=0, init=False)
    after: int = field(default=0, init=False)  # The id of the last backup that must end first.
    survey: bool = field(default=False, init=False)  # Whether it reports each page's packed size.


@dataclass(eq=False, slots=True)
class Backup(Copy):
    direction = "backup"
    packed_pages: int = 0
    abandoned: list[Extent] = field(default_factory=list)
    """Host pages that nobody wants any more, but that this backup may still write."""


@dataclass(eq=False, slots=True)
class Restore(Copy):
    direction = "restore"
    hold: Hold = field(repr=False)
    """The restore's own locks, which keep its source and its target in place."""
    start: int
    """The first page that the restore fills."""
