"""Every operation of the planner, with its preconditions. Read this first.

A request has one life, whoever owns the device pages:

    (expect) ─▶ match ─▶ (hold) ─▶ restore ─▶ admit ─▶ publish, snapshot, slide ... ─▶ finish
    ─▶ release ─▶ (expect_again)

The steps in parentheses are optional. A `fork` begins a life in the middle, at the position of
another request. An engine is the inference server that runs the model, such as SGLang or vLLM.

Positions are in pages unless a name says tokens, and lists of counts are indexed by component. Each
copy plan goes to `submit` as it is made, and its result comes back through `retire`. The same calls
and results always lead to the same decisions.

Attributes such as `radix` and `residency` are for this package alone. Other packages use the
methods, and read only `layout`, `geometry` and `stats`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from hiradix._base.errors import CopyError, HiradixError
from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, Namespace, covers
from hiradix._base.layout import Layout
from hiradix._base.options import Eviction
from hiradix._base.plans.copies import PLANES, ArenaShape, CopyPlan, CopyResult, Handles
from hiradix._base.plans.host_pages import ALONE, sharers_of
from hiradix._base.plans.storage import StoragePlan, StorageResult
from hiradix._base.stats import Capacity, Stats, Usage
from hiradix._planner.copies import CopyTracker
from hiradix._planner.counting import claim_fetched, count_request
from hiradix._planner.expiry import Expiry
from hiradix._planner.holds import Holds
from hiradix._planner.owners.owner import Owner
from hiradix._planner.packing import Packing
from hiradix._planner.policy.eviction import Policy
from hiradix._planner.policy.learned import Learned
from hiradix._planner.policy.retention import Retention
from hiradix._planner.policy.states import review
from hiradix._planner.recording.recorder import Recorder
from hiradix._planner.request import NotYet, PageTables, Request
from hiradix._planner.residency import Residency
from hiradix._planner.scope import operation
from hiradix._planner.storage_tier.fetches import StorageFetch
from hiradix._planner.storage_tier.tier import StorageTier
from hiradix._planner.tree.node import CHECKPOINT, SPARE, Backup, Hold, Node, Part, Restore, Resume
from hiradix._planner.tree.placement import HashPages, Placement
from hiradix._planner.tree.radix import Lookup, Radix

AnyOwner = TypeVar("AnyOwner", bound=Owner, covariant=True)
T = TypeVar("T")


class Planner(Generic[AnyOwner]):
    """Decides which pages are on the device, on the host and in storage, and plans the copies."""

    def __init__(
        self,
        layout: Layout,
        owner: AnyOwner,
        shape: ArenaShape,
        submit: Callable[[CopyPlan], None],
        *,
        pack: bool = False,
        stats: Stats | None = None,
        members: Sequence[int] | None = None,
        eviction: Eviction = "learned",
    ) -> None:
        """Start empty, with a host arena of this `shape`.

        If an engine keeps a page of component c in several equal blocks, which are copied and
        packed one by one, `members[c]` is their number.
        """
        self.layout, self.owner, self.stats = layout, owner, stats or Stats()
        self.geometry = geometry = Geometry(layout)
        self.components = range(len(geometry.components))
        # In a shared arena, no stream orders one rank's restore after another rank's backup.
        self._confirms_backups = owner.confirms_backups or sharers_of(layout) != ALONE
        self.radix = Radix(geometry)
        self.copies = CopyTracker(geometry, self.stats, submit)
        self.packing = Packing(layout, self.stats, members, enabled=pack)
        pools = [owner.capacity(c) for c in self.components]
        self.residency = Residency(self.radix, pools, shape, self.copies, self.packing, self.stats)
        self.scope, self.holds = self.residency.scope, Holds(self.residency)
        self.expiry = Expiry(self.residency)
        self.retention = Retention(geometry, [pools[c] for c in geometry.windows], owner.grid)
        self.policy = Policy() if eviction == "lru" else Learned(geometry, self.residency.turnover)
        self.radix.order.score_by(self.policy)
        owner.attach(self.holds, self.retention)
        self.storage: StorageTier | None = None
        self.recorder: Recorder | None = None

    # The life of a request

    def match(self, key: Key, tokens: int | None = None) -> Lookup:
        """Find the key's hit within `tokens`, for a new `Request`. This changes nothing.

        The result is valid until something is evicted.
        """
        return self.radix.lookup(key, self._limit(key, tokens))

    @operation
    def expect(self, key: Key) -> None:
        """Make the hit of a request that waits in a queue the last to be evicted."""
        if self.recorder:
            self.recorder.expect(key)
        if (found := self.match(key)).hit:
            self.holds.expect(self.radix.cut(found.path[-1], found.hit))

    def must_wait(self, found: Lookup, start: int) -> bool:
        """Whether restoring the hit from page `start` would read a backup that may still fail."""
        if not (self._confirms_backups and found.hit > start and self.copies.in_flight):
            return False
        firsts = self.geometry.first_pages_to_resume(found.hit)
        return any(
            part.device is None
            for node in found.path
            for part, first in zip(node.parts, firsts, strict=True)
            if part.backup and max(first, start, node.start) < min(node.end, found.hit)
        )

    @operation
    def hold(self, request: Request) -> None:
        """Lock as much of the request's hit as is on the device. Each call needs a `release`."""
        if not request.holders:
            self._move(request, self._frame(request, request.hold.tip, request.end))
            if request.found.hit > request.end:
                # The request will resume further on, and a small pool has no room for two windows.
                self.slide(request, request.found.hit * self.geometry.page_size)
        else:
            request.holders += 1

    def restore(
        self, request: Request, extra: Sequence[int] = (), targets: PageTables | None = None
    ) -> NotYet | None:
        """Hold the whole hit, start to copy what the device lacks, and make `extra` pages free.

        A refusal changes nothing. A request that was not held is held afterwards, and needs a
        `release`. `targets` are the pages to fill, if the engine runs its own device cache. Work
        that reads the pages must wait for the copy `request.hold.restore`.
        """
        if request.holders:  # The hold may have split the path.
            found = self.radix.lookup(request.key, request.found.seen)
            if found.hit != request.found.hit:
                return NotYet("the hit has changed since its match")
            request.found = found
        if self.must_wait(request.found, request.end):
            return NotYet("the hit needs a backup that has not ended", copies=True)
        if (refusal := self.owner.shortage(request.found, extra)) is None:
            self._restore(request, extra, targets)
        return refusal

    @operation
    def admit(
        self,
        request: Request,
        again: bool = False,
        served: Lookup | None = None,
        name: Hashable = None,
    ) -> None:
        """Count a held request that is about to run, and choose which windows and states to keep.

        Only the first call for a request has an effect. A request that comes `again` after a
        preemption is not counted or learned from. If the engine runs its own device cache, `served`
        is the hit of that cache and the host together. An engine that preempts gives all lives of a
        request one `name` for the recorder, and later calls `forget`.
        """
        if request.admitted:
            return
        request.admitted = True
        if self.recorder:
            self.recorder.admit(request, again, request if name is None else name)
        found, tokens, longest = request.found, request.prompt_tokens, self.owner.longest
        resumes, request.since = [Resume(found.hit, found.hit)], self.holds.clock
        common = self.policy.admitted(request, again, self.holds.clock, self.retention.slack)
        if not again:
            served = served or found
            request.fetched = claim_fetched(request, served) if self.storage else 0
            count_request(self.stats, self.radix, request, served)
            request.snapshots = self.retention.snapshots(tokens, found)
            resumes = self.retention.for_prompt(tokens, found)
        if common > found.seen:
            resumes.append(Resume(common, common))
        if tokens // self.geometry.page_size > longest:
            resumes.append(Resume(longest, longest))
        request.resumes, request.found = resumes, found._replace(path=[])
        self.holds.keep(request.hold, [r for r in resumes if r.last >= found.hit])
        if not again and request.end == found.hit > 0:
            for c in self.geometry.states:
                self._review(request, request.hold.tip.parts[c])
        self.owner.admitted(request)

    @operation
    def fork(self, request: Request, fork: Request) -> None:
        """Admit `fork`, a new record of the same prompt, with a copy of the request's hold.

        A fork is not counted as a request.
        """
        hold, fork.key = request.hold, request.key.copy()
        self._move(fork, Hold(hold.tip, hold.starts, hold.hints))
        fork.admitted, fork.since = True, request.since
        fork.resumes, fork.snapshots, fork.saved = request.resumes, request.snapshots, request.saved
        fork.offered, fork.checked = request.offered, request.checked
        self.policy.forked(request, fork)

    @operation
    def publish(self, request: Request, pages: PageTables) -> None:
        """Give the tree the pages that the admitted request has computed, and extend its hold.

        The pages must start at the end of the request's hold or of a hit of its key, and the
        forward pass that writes them must be queued. Pages that the tree already has on the device
        are freed, so the request must go on with `request.hold.full_pages`.
        """
        if pages.start != request.end:
            path = self.radix.lookup(request.key, pages.start).path or [request.hold.tip]
            self._move(request, self._frame(request, path[-1], pages.start))
        hold = request.hold
        self.owner.take(hold, request.key, pages)
        request.end = end = hold.tip.end
        self.holds.keep(hold, [r for r in request.resumes if r.last > pages.start])
        if end < (prompt := request.prompt_tokens // self.geometry.page_size):
            self.holds.keep(hold, [Resume(end, end, worth=CHECKPOINT)])
        elif self.storage and pages.start < prompt:
            self.storage.saves.offer(request, request.resumes)
        self.owner.published(request, pages)

    @operation
    def snapshot(self, request: Request, page: int, component: int, slot: Handles) -> bool:
        """Offer the tree the admitted request's state after `page` pages, which it has published.

        The forward pass that writes `slot` must be queued. Returns whether the slot was taken.
        """
        if not 0 < page <= request.end or request.hold.tip.dead:
            return False
        node = self.radix.cut(request.hold.tip, page)
        self.radix.cut(node, page - 1)
        part = node.parts[component]
        if not part.resident:  # The part still has the worth of the state that it last held.
            self.radix.writer.set_worth(part, SPARE)
        taken = self.owner.take_state(request, part, slot)
        if part.resident:
            self._review(request, part)
        return taken

    @operation
    def slide(self, request: Request, position: int) -> None:
        """Unlock the held SWA pages and state that the query at token `position` does not read.

        The last forward pass that reads them must be queued.
        """
        self.holds.slide(request.hold, self.geometry.first_pages(position))

    @operation
    def finish(self, request: Request) -> None:
        """Keep the last window of a held request that has published all that it will."""
        self.holds.keep(request.hold, [end := self.retention.for_end(request.end)])
        if self.storage:
            self.storage.saves.offer(request, [*request.resumes, end])
        self.owner.finished(request)

    @operation
    def release(self, request: Request) -> None:
        """Undo one `hold`, at any time in the life. A request that is not held stays as it is."""
        if request.holders:
            request.holders -= 1
            if not request.holders:
                if request.admitted:
                    self.expiry.note_use(request.hold.tip, request.last_use)
                    self.policy.ended(request)
                    self.holds.assign(request, self.retention.slack)
                    self.residency.join_later(request.hold.tip, self.retention.slack)
                    self.forget(request)
                self.holds.release(request.hold)

    @operation
    def expect_again(self, request: Request) -> None:
        """`expect` a preempted request. Call this in one operation with the request's `release`."""
        tip = request.hold.tip
        if not tip.dead and (end := self.radix.resumable(tip.ancestry(), tip.end)):
            self.holds.expect(self.radix.cut(tip, end))

    def forget(self, name: Hashable) -> None:
        """Tell the recorder that the request of this name, if there is one, will not come again."""
        if self.recorder:
            self.recorder.end(name)

    @operation
    def release_all(self) -> None:
        """Release every hold, when an engine drops all its requests. No copy may be in flight."""
        for hold in list(self.holds.taken):
            self.holds.release(hold)

    # Copies

    @property
    def copies_in_flight(self) -> Collection[int]:
        """The ids of the copies that have been submitted and not retired, as a live view."""
        return self.copies.in_flight.keys()

    def backups_in_flight(self) -> list[int]:
        """Return the ids of the backups in flight, oldest first."""
        return [id_ for id_, copy in self.copies.in_flight.items() if isinstance(copy, Backup)]

    @property
    def fence(self) -> int:
        """The last backup whose source was freed. Every writer of device pages waits for it."""
        return self.copies.fence

    def retire(self, results: Iterable[CopyResult]) -> None:
        """End the copies of these results, which must be in flight. No other call ends a copy."""
        self._retire(self.copies.by_id(results))

    # Storage

    def attach_storage(
        self, submit: Callable[[StoragePlan], None], span: int, least_tokens: int
    ) -> None:
        """Start to fetch and save prefixes of `least_tokens` or more, through plans for `submit`.

        The planner must have no storage yet. Objects are cut at the multiples of `span` pages.
        """
        least = max(1, self.geometry.pages_for(least_tokens))
        self.storage = StorageTier(self.holds, self.expiry, submit, span, least)

    def detach_storage(self) -> None:
        """Stop using storage. Nothing may be pending, unless the planner is never used again."""
        if self.storage:
            self.storage.fetches.end_claims()
        self.storage = None

    @property
    def storage_pending(self) -> int:
        """The number of unfinished fetches, saves and plans. Only `advance_storage` ends them."""
        return self.storage.pending if self.storage else 0

    @operation
    def prefetch(
        self, key: Key, tokens: int | None = None, *, awaited: bool
    ) -> StorageFetch | None:
        """Start to bring the longest stored hit within `tokens` to the host, if there is storage.

        The key's tokens must not change meanwhile. An `awaited` fetch must get an `end_fetch`.
        """
        limit = self._limit(key, tokens)
        return self.storage.fetches.begin(key, limit, awaited) if self.storage else None

    @operation
    def end_fetch(self, fetch: StorageFetch) -> None:
        """End a fetch once its request has been admitted or aborted."""
        if self.storage:
            self.storage.fetches.end(fetch)

    @operation
    def end_fetches(self) -> None:
        for fetch in list(self.storage.fetches.running) if self.storage else ():
            self.end_fetch(fetch)

    def abandon_fetches(self) -> None:
        """Make every fetch `ready`, so that nobody waits for a planner that is being dropped."""
        for fetch in self.storage.fetches.running if self.storage else ():
            fetch.ready = True

    @operation
    def advance_storage(self, results: Iterable[StorageResult], checks: range = range(0)) -> None:
        """Take in the results of storage plans, and start the plans that can follow.

        Retire the copies that have ended first. `checks` has the ids of the canary's open checks.
        """
        if self.storage:
            for result in results:
                self.storage.jobs.retire(result)
            self.storage.fetches.advance()
            self.storage.saves.advance(checks)

    # The cache as a whole

    @operation
    def condemn(self, below: Node, page: int, error: HiradixError) -> None:
        """Never again serve `page` of the path to the node `below`, nor any page after it."""
        if next(node for node in below.ancestry() if node.start <= page).parts:
            node = self.radix.cut(below, page + 1)
            self.radix.cut(node, page)
            self.residency.discard(node, error)

    @operation
    def evict_host(self, size: int) -> None:
        """Free at least `size` bytes of the host, or all that no request or copy needs."""
        self.residency.evict_host(size)

    @operation
    def flush(self, namespace: Namespace | None = None) -> None:
        """Empty both tiers, or drop only what the namespace covers.

        Running requests whose prefix is dropped keep their pages, but what they publish is never
        matched.
        """
        if self.recorder and not namespace:
            self.recorder.flush()
        if self.storage:
            self.storage.flush(namespace)
        for label, root in list(self.radix.roots.items()):
            if not namespace or covers(namespace, label):
                self.residency.discard(root)

    def set_ttl(self, ttl: float | None) -> None:
        """Keep a prefix for at most so many seconds after its last use. Call it before any use."""
        self.expiry.ttl = ttl

    def expiry_due(self, seconds: float) -> bool:
        """Whether `pass_time` would have work to do."""
        return self.expiry.is_due(seconds)

    def pass_time(self, seconds: float) -> None:
        """Say what time it is, and drop what has expired. Uses count at the last time given."""
        if self.expiry_due(seconds):
            self.as_one_operation(self.expiry.expire, seconds)

    def capacity(self) -> Capacity:
        """Return how much of each device pool and of the host is free, evictable and held."""
        arena, evictable = self.residency.arena, self.radix.order.host.weight
        host = Usage(arena.capacity * PLANES, arena.free * PLANES, evictable * PLANES)
        paged, states = map(self.owner.usage, (self.geometry.paged, self.geometry.states))
        return Capacity(paged, host, len(self.copies_in_flight), states, self.storage_pending)

    @property
    def packs(self) -> bool:
        return self.packing.enabled

    def host_page_bytes(self) -> list[int]:
        """Return the bytes that a new page of each component would now take on the host."""
        return [PLANES * stride for stride in self.packing.strides]

    def most_host_pages(self) -> int:
        """Return the most FULL pages that the host could hold at the present packed sizes."""
        return self.residency.most_host_pages()

    @property
    def clock(self) -> int:
        """The logical time, which is the same on ranks that have made the same calls."""
        return self.holds.clock

    def watch_placement(self, hash_pages: HashPages) -> Placement:
        """Follow which FULL pages enter and leave each tier, for a router's events."""
        return Placement(self.radix, hash_pages)

    def record_to(self, recorder: Recorder | None) -> None:
        """Report every request from now on to the recorder. None stops the recording."""
        self.recorder = recorder

    @property
    def in_operation(self) -> bool:
        """Whether an operation is running, or was cut short by an exception."""
        return self.scope.open

    @operation
    def as_one_operation(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function inside one scope, which all its operations then share."""
        return function(*arguments)

    def settle(self) -> None:
        """Inside an operation, carry out now the work that it would leave for its end."""
        self.owner.settle()

    def _limit(self, key: Key, tokens: int | None) -> int:
        """Return the most pages that a hit may cover: those of `tokens`, or by default all but the
        last token, which must be computed to give logits. A lookahead already leaves it out."""
        if tokens is None:
            tokens = max(len(key.tokens) - (not key.lookahead), 0)
        return tokens // self.geometry.page_size

    def _review(self, request: Request, newest: Part) -> None:
        """Reconsider the worth of the states on the request's path, up to the `newest`."""
        prompt = request.prompt_tokens // self.geometry.page_size
        self.holds.keep_states(request.hold, review(newest, request.snapshots, prompt))

    def _frame(self, request: Request, below: Node, end: int) -> Hold:
        """Make a hold, not yet taken, for resuming at page `end` of the path to `below`."""
        tip = self.radix.cut(below, end) if end else self.radix.root(request.key)
        return self.holds.frame(tip, request.hold.hints)

    def _move(self, request: Request, hold: Hold) -> None:
        """Replace the request's hold. The new one is taken first, so shared parts stay locked."""
        old, request.hold, request.end = request.hold, self.holds.take(hold), hold.tip.end
        request.holders = max(request.holders, 1)
        self.holds.release(old)

    @operation
    def _restore(self, request: Request, extra: Sequence[int], targets: PageTables | None) -> None:
        found = request.found
        hold = self._frame(request, found.path[-1] if found.hit else request.hold.tip, found.hit)
        # Locking would delay the copy, so `fill` takes the hold itself only if it has to evict.
        restores = self.owner.fill(hold, request.end, extra, targets)
        self._move(request, hold)
        for restore in restores:
            hold.restore = restore.id
            self.holds.take(restore.hold)

    @operation
    def _retire(self, results: dict[int, CopyResult]) -> None:
        for copy, result in self.copies.finish(results):
            cause = result.error
            error = None if cause is None else CopyError(f"a {copy.direction} failed: {cause}")
            if isinstance(copy, Backup):
                self.residency.backup_ended(copy, error, result.sizes)
            elif isinstance(copy, Restore):
                self.residency.restore_ended(copy)
                if error is not None:  # Later pages may have been computed from unwritten ones.
                    self.condemn(copy.hold.tip, copy.start, error)
                self.holds.release(copy.hold)
