"""Saves requests' prefixes: asks what the store lacks, backs that up, and writes it in batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Extent, split_extents
from hiradix._base.plans.objects import MARK, Chain, Object
from hiradix._base.plans.storage import HostPages, StorageResult, Write
from hiradix._planner.request import Request
from hiradix._planner.residency import Residency
from hiradix._planner.storage_tier.jobs import PLAN_BYTES, Jobs, most_in_flight
from hiradix._planner.tree.node import Part, Resume, WriteGuard
from hiradix._planner.tree.radix import Lookup

_MOST_SAVES = 256  # Saves are bounded, because each keeps its request's tokens.


@dataclass(eq=False)
class _Save:
    """One save, of all that a request needs to resume at each of the key's `ends`."""

    key: Key
    ends: Sequence[int]
    chain: Sequence[Object]
    """All objects that the ends need. Those that the store should evict first come first."""
    missing: deque[Object] = field(default_factory=deque)
    dropped: bool = False


@dataclass(eq=False)
class _Batch:
    """The objects of one write. Their pages can be trusted once the copies up to the id `copy` and
    the canary's checks before the id `check` have ended."""

    save: _Save
    objects: Sequence[Object]
    guard: WriteGuard
    copy: int
    check: int


class Saves:
    """Runs the saves. A request's end is saved only if it adds `least` pages to the one before.

    `computed` is called with each key whose prompt a request has computed, saved or not.
    """

    def __init__(
        self,
        residency: Residency,
        jobs: Jobs,
        span: int,
        least: int,
        computed: Callable[[Key], None],
    ) -> None:
        self._residency, self._radix, self._copies = residency, residency.radix, residency.copies
        self._geometry, self._jobs, self._stats = self._radix.geometry, jobs, residency.stats
        self._span, self._least, self._computed = span, least, computed
        self._offers: dict[Request, tuple[int, Sequence[Resume]]] = {}
        self._saves: dict[_Save, None] = {}
        self._waiting: deque[_Batch] = deque()
        self.guarded_bytes: dict[WriteGuard, int] = {}
        """For each write, the bytes that its guard keeps in one plane."""

    @property
    def pending(self) -> int:
        return len(self._offers) + len(self._saves) + len(self._waiting)

    def offer(self, request: Request, resumes: Iterable[Resume]) -> None:
        """Note a request to save. `advance` chooses the ends later, as a state may still come."""
        self._computed(request.key)
        hints = request.hold.hints
        if not (hints.keep and hints.store) or request.hold.tip.dead:
            return
        if request.offered >= request.end + self._least:  # The host had no room for the rest.
            self._count_loss(request)
        if request.end < self._least:
            return
        if request in self._offers or len(self._offers) + len(self._saves) < _MOST_SAVES:
            self._offers[request] = request.end, [r for r in resumes if r.last <= request.end]
        else:
            self._count_loss(request)

    def flush(self, dropped: Callable[[Key], bool]) -> None:
        self._offers = {r: offer for r, offer in self._offers.items() if not dropped(r.key)}
        for save in [*self._saves, *(batch.save for batch in self._waiting)]:
            if dropped(save.key):
                self._drop(save)
        for batch in [batch for batch in self._waiting if dropped(batch.save.key)]:
            self._waiting.remove(batch)
            self._release_guard(batch)

    def advance(self, checks: range) -> None:
        """Start what can start. `checks` are the ids of the canary's checks that have not ended."""
        offers, self._offers = self._offers, {}
        for request, (end, resumes) in offers.items():
            self._begin(request, end, resumes)
        self._write_what_is_right(checks)
        most = most_in_flight(self._residency.arena.capacity)

        def has_room() -> bool:
            return not self.guarded_bytes or sum(self.guarded_bytes.values()) < most

        for save in [save for save in self._saves if save.missing] if has_room() else ():
            while save.missing and has_room():
                if not self._guard_batch(save, min(most, PLAN_BYTES), checks):
                    break
            if not save.missing:
                self._saves.pop(save, None)
        self._write_what_is_right(checks)

    def _begin(self, request: Request, end: int, resumes: Sequence[Resume]) -> None:
        """Choose the ends to save, and ask the store which of their objects it lacks."""
        found, ends = self._radix.lookup(request.key, end), list[int]()
        for page in sorted(self._worth_storing(request, found, end, resumes)):
            if page >= self._least + (ends[-1] if ends else 0):
                ends.append(page)
        # Not every request leaves a state, so a missing one is no loss unless its pages are too.
        wanted = max((r.first for r in resumes if r.is_end), default=0)
        lost = found.stored < wanted or not self._geometry.states
        if lost and wanted >= max([0, *ends, *request.saved]) + self._least:
            self._count_loss(request)
        if set(ends) <= set(request.saved):
            return
        request.saved, chain = ends, Chain(request.key, self._geometry, self._span, ends[-1])
        objects = {item for page in ends for item in (*chain.objects(page), chain.mark(page))}
        order = sorted(objects, key=lambda item: (item.component <= FULL, -item.start, item))
        self._saves[save := _Save(request.key, ends, order)] = None
        self._jobs.start(Write(self._jobs.new_id(), (), order), partial(self._asked, save))

    def _worth_storing(
        self, request: Request, found: Lookup, end: int, resumes: Sequence[Resume]
    ) -> Iterator[int]:
        """Yield the pages up to `end` at which the store should let a later request resume."""
        if states := self._geometry.states:
            nodes = [n for n in found.path if request.found.hit <= n.end <= end]
            resumes = [Resume(n.end, n.end) for n in nodes if all(n.parts[c].kept for c in states)]
        else:
            branches = {node.end for node in found.path if len(node.children) > 1}
            resumes = [r for r in resumes if r.is_end or r.last in branches]
        for first, last, *_ in resumes:
            # `first` serves more next turns. `last` must be worth a further span of writes.
            pages = [page for page in (first, last) if self._can_resume(found, page)]
            yield from pages[: 1 + (last - first > self._span)]

    def _can_resume(self, found: Lookup, page: int) -> bool:
        return self._least <= page <= found.stored and (
            self._radix.resumable(reversed(found.path), page, floor=page) == page
        )

    def _asked(self, save: _Save, result: StorageResult) -> None:
        if result.failed or save.dropped:
            self._drop(save)
        elif result.missing:
            missing = (save.chain[index] for index in result.missing)
            save.missing.extend(sorted(missing, key=lambda item: (item.component == MARK, item)))
        else:
            del self._saves[save]

    def _guard_batch(self, save: _Save, most: int, checks: range) -> bool:
        """Keep the save's next missing objects on the host, and queue their write.

        Returns False if another write has to end first, or if the save has lost its pages.
        """
        found = self._radix.lookup(save.key, save.ends[-1])
        strides = self._residency.packing.strides
        objects: list[Object] = []
        size = 0
        for item in save.missing:
            if item.pages and objects and size >= most:
                break
            objects.append(item)
            size += item.pages * strides[item.component]
        whole = any(self._can_resume(found, end) for end in save.ends)
        if not whole or max(item.end for item in objects) > found.stored:
            self._drop(save)
            return False
        if any(part.guard for part in self._parts(found, objects)):
            return False
        for component in {item.component for item in objects} - {MARK}:
            ours = [item for item in objects if item.component == component]
            self._radix.cut(found.path[-1], ours[0].start)
            self._radix.cut(found.path[-1], max(item.end for item in ours))
        if (guard := self._residency.guard(self._parts(found, objects))) is None:
            self._drop(save)
            return False
        self._copies.start_backup()
        self.guarded_bytes[guard] = size
        last_copy = max(self._copies.in_flight, default=0)
        self._waiting.append(_Batch(save, objects, guard, last_copy, checks.stop))
        for _ in objects:
            save.missing.popleft()
        return True

    def _write_what_is_right(self, checks: range) -> None:
        """Start the queued writes whose pages can be trusted.

        Pages may have been computed from a restore or a check that is still running, and may fail.
        """
        oldest = min(self._copies.in_flight, default=None)
        while self._waiting:
            batch = self._waiting[0]
            if (oldest is not None and oldest <= batch.copy) or checks.start < batch.check:
                return
            self._waiting.popleft()
            found = self._radix.lookup(batch.save.key, max(item.end for item in batch.objects))
            pages = [self._host_pages(found, item, batch.guard) for item in batch.objects]
            if batch.save.dropped or None in pages:
                self._drop(batch.save)
                self._release_guard(batch)
            else:
                plan = Write(self._jobs.new_id(), [*filter(None, pages)], batch.save.chain)
                self._jobs.start(plan, partial(self._written, batch))

    def _written(self, batch: _Batch, result: StorageResult) -> None:
        if result.failed:
            self._drop(batch.save)
        self._release_guard(batch)

    def _release_guard(self, batch: _Batch) -> None:
        del self.guarded_bytes[batch.guard]
        self._residency.release_guard(batch.guard)

    def _count_loss(self, request: Request) -> None:
        self._stats.storage_drops += not request.lost_write
        request.lost_write = True

    def _drop(self, save: _Save) -> None:
        self._stats.storage_drops += not save.dropped
        save.dropped = True
        save.missing.clear()
        self._saves.pop(save, None)

    def _parts(self, found: Lookup, objects: Sequence[Object]) -> list[Part]:
        parts = (n.parts[o.component] for o in objects for n in found.nodes_in(o.start, o.end))
        return list(dict.fromkeys(parts))

    def _host_pages(self, found: Lookup, item: Object, guard: WriteGuard) -> HostPages | None:
        """Return where the object lies on the host, or None if the guard has lost any of it."""
        if found.stored < item.end:
            return None
        extents: tuple[Extent, ...] = ()
        for node in (nodes := found.nodes_in(item.start, item.end)):
            if (part := node.parts[item.component]).guard is not guard or part.host is None:
                return None
            extents += part.host
        extents = split_extents(extents, item.start - nodes[0].start)[1] if nodes else ()
        return HostPages(item, item.component, split_extents(extents, item.pages)[0])
