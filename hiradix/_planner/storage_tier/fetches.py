"""Brings a prompt's prefix from storage to the host: search, read in batches, enter the tree.

Fetches take turns for a share of the host. One that a queued request awaits claims its pages there
until the request runs. It holds nothing on the device, so it never keeps another request from it.
If what it builds on is lost meanwhile, it searches again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Extent, join_extents, plane_bytes, split_extents
from hiradix._base.plans.objects import Chain, Object
from hiradix._base.plans.storage import HostPages, Read, Search, StorageResult
from hiradix._planner.expiry import Expiry
from hiradix._planner.holds import Holds
from hiradix._planner.storage_tier.jobs import PLAN_BYTES, Jobs, most_in_flight
from hiradix._planner.tree.node import KEPT, NO_HINTS, Claim, Hold
from hiradix._planner.tree.radix import Lookup

_SEARCHES = 3  # After a read that failed, a shorter prefix may still be whole.
_NEXT_TO_RUN = 8  # So many of the oldest queued requests are watched for the loss of their hit.
_MOST_UNAWAITED = 1024
"""The most fetches and cancelled plans that no queued request awaits, as each keeps its tokens.
The server's own queue bounds the other fetches."""


@dataclass(eq=False)
class StorageFetch:
    """The fetch of one key's prefix, up to `limit` pages.

    The hit had `start` pages when the fetch began, and the last search found `end` in storage.
    """

    key: Key
    start: int
    limit: int
    awaited: bool
    """Whether a queued request will end the fetch. Until then it keeps its share."""
    ready: bool = False
    flushed: bool = False
    delayed: bool = False
    """Whether it has had to wait for room on the host while the store was idle."""
    end: int = 0
    reached: int = 0
    """The hit at the time when the fetch became ready."""
    searches: int = 0
    jobs: list[int] = field(default_factory=list)
    """The ids of the fetch's plans in flight."""
    wanted: deque[Object] = field(default_factory=deque)
    claim: Claim = field(default_factory=Claim)


class Fetches:
    """Runs the fetches. None starts unless it could add `least` pages to the hit."""

    def __init__(self, holds: Holds, expiry: Expiry, jobs: Jobs, span: int, least: int) -> None:
        self._holds, self._jobs, self._span, self._least = holds, jobs, span, least
        self._expiry = expiry
        self._residency = residency = holds.residency
        self._radix, self._geometry = residency.radix, residency.radix.geometry
        self._longest = residency.longest_on_host()
        self.running: dict[StorageFetch, Chain] = {}
        self._awaited: dict[StorageFetch, None] = {}
        self._unawaited: dict[StorageFetch, None] = {}
        self.reading: dict[Object, tuple[Extent, ...]] = {}
        """For each object that is being read, its host pages, which the tree does not have yet."""
        self._readers: dict[int, StorageFetch] = {}
        self._evicted = 0
        self._reading_bytes, self._most_bytes = 0, most_in_flight(residency.arena.capacity)
        self.shares: dict[StorageFetch, int] = {}
        """The bytes of one plane that each fetch may fill. Together they get half of the host, so
        that running requests have room for their backups."""

    def begin(self, key: Key, limit: int, awaited: bool) -> StorageFetch:
        """Start a fetch, or return one that is `ready` at once if it is not worth starting."""
        limit = min(limit, self._longest)
        fetch = StorageFetch(key, self._radix.lookup(key, limit).hit, limit, awaited)
        if len(self._unawaited) + len(self._jobs.cancelled) >= _MOST_UNAWAITED:
            fetch.ready = True
            self._residency.stats.storage_drops += limit - fetch.start >= self._least
            return fetch
        (self._awaited if awaited else self._unawaited)[fetch] = None
        if limit - fetch.start < self._least:
            self._finish(fetch)
        else:
            self._start(fetch)
        return fetch

    def end(self, fetch: StorageFetch) -> None:
        """Start no more plans for the fetch. A read too late to cancel still enters the tree."""
        fetch.awaited = False
        self._awaited.pop(fetch, None)
        for id_ in fetch.jobs:
            self._jobs.cancel(id_)
        self._finish(fetch)

    def end_claims(self) -> None:
        for fetch in self.shares:
            self._radix.writer.end_claim(fetch.claim)

    def end_computed(self, key: Key) -> None:
        """End the fetches that nobody awaits, if this key's request has computed their pages."""
        for fetch in list(self._unawaited):
            last = fetch.limit * self._geometry.page_size - 1
            # Comparing one token spares nearly every fetch a lookup.
            alike = 0 <= last < len(key.tokens) and key.tokens[last] == fetch.key.tokens[last]
            if alike and self._radix.lookup(fetch.key, fetch.limit).hit == fetch.limit:
                self.end(fetch)

    def key_read_by(self, plan: int) -> Key | None:
        """Return the key whose pages this plan in flight brings, if the plan is a read."""
        return self._readers[plan].key if plan in self._readers else None

    def flush(self, dropped: Callable[[Key], bool]) -> None:
        for fetch in [*self._awaited, *self._unawaited, *self._readers.values()]:
            if dropped(fetch.key):
                fetch.flushed = True
                self.end(fetch)

    def advance(self) -> None:
        """Start the reads that fit, and end or repeat the fetches that have no reads left."""
        self._fetch_what_was_lost()
        next_in_line = True  # Fetches get their shares in the order of their arrival.
        for fetch in list(self.running):
            if fetch.wanted and (next_in_line or fetch in self.shares):
                self._read_more(fetch)
                next_in_line &= not fetch.wanted or fetch.wanted[0] in self.reading
            fetch.delayed |= bool(fetch.wanted) and not self._readers
            if not (fetch.wanted or fetch.jobs or fetch.ready):
                whole = self._radix.lookup(fetch.key, fetch.end).hit == fetch.end
                if whole or fetch.searches == _SEARCHES:
                    self._finish(fetch)
                else:
                    self._search(fetch)

    def _start(self, fetch: StorageFetch) -> None:
        self.running[fetch] = Chain(fetch.key, self._geometry, self._span, fetch.limit)
        self._search(fetch)

    def _fetch_what_was_lost(self) -> None:
        """Start ready fetches again, if their requests' hits have been evicted as they waited."""
        if self._evicted == (evicted := self._residency.stats.host_evicted_pages):
            return
        self._evicted = evicted
        for fetch in list(islice(self._awaited, _NEXT_TO_RUN)):
            if fetch.ready and fetch.searches < _SEARCHES and not fetch.jobs:
                hit = self._radix.lookup(fetch.key, fetch.reached).hit
                if fetch.reached - hit >= self._least:
                    fetch.ready, fetch.start, fetch.end = False, min(fetch.start, hit), 0
                    self._start(fetch)

    def _finish(self, fetch: StorageFetch) -> None:
        fetch.ready = True
        fetch.wanted.clear()
        self.running.pop(fetch, None)
        self._unawaited.pop(fetch, None)
        if fetch.awaited:
            fetch.reached = self._radix.lookup(fetch.key, fetch.limit).hit
        if not fetch.awaited or fetch.reached <= fetch.start:
            self.shares.pop(fetch, None)
            self._radix.writer.end_claim(fetch.claim)
        # While the fetch ran, FULL pages whose window had yet to come were not pruned.
        if fetch.end and not fetch.jobs:
            for node in self._radix.lookup(fetch.key, fetch.end).path:
                if not node.live_children:
                    self._residency.prune_later(node)

    def _search(self, fetch: StorageFetch, *, again: bool = False) -> None:
        found = self._radix.lookup(fetch.key, fetch.limit)
        fetch.searches += not again
        chain, least = self.running[fetch], max(found.hit + 1, fetch.start + self._least)
        plan = Search(self._jobs.new_id(), chain, found.hit, found.stored, least, fetch.limit)
        fetch.jobs.append(plan.id)
        self._jobs.start(plan, partial(self._searched, fetch))

    def _searched(self, fetch: StorageFetch, result: StorageResult) -> None:
        fetch.jobs.remove(result.id)
        end = 0 if result.failed else min(result.ends)
        if fetch.ready or end - fetch.start < self._least:
            self._finish(fetch)
        elif end < max(result.ends):  # Ranks that have more may lack the window at `end`.
            fetch.limit = end
            self._search(fetch, again=True)
        else:
            fetch.end, fetch.wanted = end, deque(self.running[fetch].objects(end))

    def _read_more(self, fetch: StorageFetch) -> None:
        if not self._may_read():
            return
        found = self._radix.lookup(fetch.key, fetch.end)
        # Another fetch may be reading the same objects.
        while fetch.wanted and _has(found, fetch.wanted[0]):
            fetch.wanted.popleft()
        if not fetch.wanted or fetch.wanted[0] in self.reading or not self._fits(fetch):
            return
        firsts = self._geometry.first_pages_to_resume(fetch.end)
        self._claim(fetch)
        # Room for the reads must not be made by evicting the prefix that they extend.
        with self._holding(fetch.key, found, found.stored, firsts):
            while self._may_read() and (batch := self._allocate(fetch, found)):
                plan = Read(self._jobs.new_id(), batch)
                self._readers[plan.id] = fetch
                fetch.jobs.append(plan.id)
                self._jobs.start(plan, partial(self._arrived, batch))
        if fetch.wanted and not self._readers and not self._room_may_come(fetch):
            self._finish(fetch)

    def _claim(self, fetch: StorageFetch) -> None:
        """Claim all that the tree has of what an awaited fetch is to bring."""
        if fetch not in self.shares or not fetch.awaited:
            return
        if (found := self._radix.lookup(fetch.key, fetch.end)).stored:
            firsts = self._geometry.first_pages_to_resume(fetch.end)
            starts = [min(first, found.stored) for first in firsts]
            tip = self._radix.cut(found.path[-1], found.stored)
            for part in self._holds.frame(tip, NO_HINTS, starts).parts():
                self._radix.writer.claim(part, fetch.claim)

    def _room_may_come(self, fetch: StorageFetch) -> bool:
        """Whether a fetch that has found no room should wait, as others keep some of the host."""
        arena, ours = self._residency.arena, sum(part.host_bytes for part in fetch.claim.parts)
        return fetch.awaited and arena.free + self._radix.order.host.weight + ours < arena.capacity

    def _may_read(self) -> bool:
        return not self._readers or self._reading_bytes < self._most_bytes

    def _fits(self, fetch: StorageFetch) -> bool:
        """Whether the fetch has its share, which it takes if enough is left."""
        if fetch not in self.shares:
            size = self._residency.size_to_resume(fetch.end)
            together = size + sum(self.shares.values())
            if self.shares and 2 * together > self._residency.arena.capacity:
                return False
            self.shares[fetch] = size
        return True

    def _allocate(self, fetch: StorageFetch, found: Lookup) -> list[HostPages]:
        batch: list[HostPages] = []
        goal = self._reading_bytes + max(1, min(self._most_bytes, PLAN_BYTES))
        while fetch.wanted and self._reading_bytes < goal and fetch.wanted[0] not in self.reading:
            if not _has(found, item := fetch.wanted[0]):
                if (extents := self._residency.room_to_read(item.component, item.pages)) is None:
                    break
                self.reading[item] = extents
                self._reading_bytes += plane_bytes(extents)
                batch.append(HostPages(item, item.component, extents))
            fetch.wanted.popleft()
        return batch

    def _arrived(self, batch: Sequence[HostPages], result: StorageResult) -> None:
        """Put the objects of a read that has ended in the tree, and free those that failed."""
        fetch, residency = self._readers.pop(result.id), self._residency
        fetch.jobs.remove(result.id)
        pieces = [(pages.item.component, pages.extents) for pages in batch]
        overflowed = residency.packing.overflowed(pieces, b"" if result.failed else result.sizes)
        runs: list[tuple[Object, tuple[Extent, ...]]] = []
        for index, (item, _, extents) in enumerate(batch):
            self._reading_bytes -= plane_bytes(self.reading.pop(item))
            if result.failed or index in result.missing or fetch.flushed:
                residency.arena.release(extents)
                unreachable = item.end if item.component == FULL else fetch.end
                fetch.limit = min(fetch.limit, unreachable - 1)
                fetch.wanted.clear()
                continue
            extents = residency.free_spills(extents, overflowed)
            last = runs[-1][0] if runs else None
            if last and (last.component, last.end) == (item.component, item.start):
                item, extents = item._replace(start=last.start), runs.pop()[1] + extents
            runs.append((item, extents))
        for item, extents in runs:
            self._enter(fetch, item, join_extents(extents))
        self._claim(fetch)
        if fetch.ready:
            self._finish(fetch)

    def _enter(self, fetch: StorageFetch, run: Object, extents: tuple[Extent, ...]) -> None:
        """Give the tree what it lacks of `run`, if it has the FULL pages that `run` needs."""
        found, no_full = self._radix.lookup(fetch.key, run.end), not self._geometry.page_bytes[FULL]
        if not no_full and found.stored < (run.start if run.component == FULL else run.end):
            self._residency.arena.release(extents)
            return
        start = min(run.start, found.stored)
        starts = [0, *[start] * (len(self._geometry.components) - 1)]
        with self._holding(fetch.key, found, start, starts) as hold:
            for node in self._holds.grow(hold, fetch.key, (run.start, run.end)):
                if no_full and not node.parts[FULL].resident:
                    self._residency.fill_host(node.parts[FULL], ())
                if node.start >= run.start:
                    ours, extents = split_extents(extents, node.pages)
                    self._residency.fill_host(part := node.parts[run.component], ours)
                    self._radix.writer.set_worth(part, KEPT)
            if not fetch.ready and fetch.start < run.end:
                self._radix.cut(hold.tip, fetch.start)
                for node in hold.tip.ancestry(fetch.start):
                    node.fetched = True
            self._expiry.note_use(hold.tip)
            self._residency.join_later(hold.tip, 0)

    @contextmanager
    def _holding(self, key: Key, found: Lookup, end: int, starts: Sequence[int]) -> Iterator[Hold]:
        tip = self._radix.cut(found.path[-1], end) if end else self._radix.root(key)
        hold = self._holds.frame(tip, NO_HINTS, [min(start, end) for start in starts])
        yield self._holds.take(hold)
        self._holds.release(hold, prune=False)


def _has(found: Lookup, item: Object) -> bool:
    """Whether the tree has all of the object's pages, in one tier or the other."""
    if item.end > found.stored or item.component == FULL:
        return item.end <= found.stored
    return all(node.parts[item.component].resident for node in found.nodes_in(item.start, item.end))
