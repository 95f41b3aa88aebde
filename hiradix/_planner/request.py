"""The record of a request, and what its operations take and return. Positions are in pages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hiradix._base.keys import Key
from hiradix._base.plans.copies import Handles
from hiradix._planner.policy.prefix_hashes import PrefixHashes
from hiradix._planner.tree.node import NO_HINTS, NOWHERE, Hints, Hold, Part, Point, Resume, Snapshot
from hiradix._planner.tree.radix import Lookup


class Request:
    """One life of a request, from its match until it ends, is aborted or is preempted.

    0 ........... end ........... found.hit
    | on the device, | on the host, until
    | or on the way  | it is restored

    While the request is held, `hold.tip` ends at page `end`. Otherwise it ends there or later.
    """

    prefix_hashes: PrefixHashes

    def __init__(
        self, key: Key, found: Lookup, hints: Hints = NO_HINTS, end: int | None = None
    ) -> None:
        """An engine that runs its own device cache gives that cache's hit as `end`."""
        self.key, self.found = key, found
        self.end = found.device_hit if end is None else min(end, found.hit)
        self.prompt_tokens = len(key.tokens)
        self.hold = Hold(found.path[-1] if found.path else NOWHERE, (), hints)
        self.holders = 0
        self.admitted = False
        self.saved: Sequence[int] = ()  # The resume points that storage has been offered.
        self.lost_write = False  # Whether it has been counted as a drop of storage.
        self.fetched = 0  # The pages of its hit that were counted as hits in storage.
        self.resumes: Sequence[Resume] = ()
        self.snapshots: Sequence[Snapshot] = ()
        self.since = 0  # The planner's clock at the request's admission.
        self.last_use: int | None = None  # For a life that is no use itself, the period of one.
        self.points: list[Point] = []
        self.offered = found.hit  # The pages before this one have been offered to the host.
        self.checked = 0  # The canary has checked the bytes of the pages before this one.


class NotYet(NamedTuple):
    """A refusal that changed nothing. The caller may try again once other requests have ended, or,
    if `copies` is set, once the copies in flight have."""

    reason: str
    copies: bool = False


class PageTables(NamedTuple):
    """A request's device pages from page `start` to `end`, with a table for each component.

    Every table ends at `end`, but an SWA component's table may start later than `start`.
    """

    start: int
    end: int
    tables: Sequence[Handles]

    def of(self, part: Part) -> Handles | None:
        """Return the request's pages for the part, or None if its table starts later."""
        node, table = part.node, self.tables[part.component]
        first = self.end - len(table)
        return table[node.start - first : node.end - first] if first <= node.start else None
