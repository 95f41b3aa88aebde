"""Holds on the tree: taking them, restoring and inserting under them, and letting them go."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from hiradix._errors import CacheFullError, CopyError, HiradixError
from hiradix._keys import Key, require_valid
from hiradix._layout import FULL, Layout
from hiradix._planner.copies import Ledger, Piece
from hiradix._planner.packing import Packing, UnconfirmedError
from hiradix._planner.tiers import Tiers
from hiradix._plans import PLANES, ArenaShape, CopyPlan, CopyResult, Handles
from hiradix._stats import Capacity, Stats, Usage
from hiradix._store.pages import Backend
from hiradix._tree.node import CHECKPOINT, KEPT, NO_HINTS, Copy, Hints, Hold, Node, Part, Resume
from hiradix._tree.radix import Lookup, Radix
from hiradix._tree.retention import Retention


class Planner:
    """Positions are in pages, and lists by component, unless a name says tokens.

    Each copy plan goes to `submit` as it is made. Its result comes back through `retire`, and
    the same calls and results always give the same state.
    """

    def __init__(
        self,
        layout: Layout,
        backend: Backend,
        shape: ArenaShape,
        submit: Callable[[CopyPlan], None],
        *,
        pack: bool = False,
    ) -> None:
        self.layout, self.backend = layout, backend
        self.stats = Stats()
        self.radix = Radix(layout)
        self.ledger = Ledger(layout, self.stats, submit)
        self.packing = Packing(layout, self.stats, enabled=pack)
        self.tiers = Tiers(self.radix, backend, shape, self.ledger, self.stats, self.packing)
        self.holds: dict[Hold, None] = {}
        self.components = range(len(layout.components))
        self.retention = Retention(layout, [backend.capacity(c) for c in self.components[1:]])
        self._order = self.radix.order
        self._clock = 0
        """Ticks for each hold, and for each page that is inserted."""

    def lookup(self, key: Key) -> Lookup:
        """Match a prompt, short of its last token, which must be computed to give logits."""
        size = self.layout.page_size
        found = self.radix.lookup(key, max(len(key.tokens) - 1, 0) // size)
        require_valid(key.tokens, found.seen * size)  # The others equal tokens that were checked.
        return found

    def unconfirmed(self, found: Lookup) -> bool:
        """Whether the hit needs a packed page whose backup may yet turn out to have overflowed."""
        if found.hit == found.device_hit or not self.ledger.in_flight:
            return False
        firsts = self.layout.first_pages(found.hit * self.layout.page_size)
        return any(
            part.device is None and self.packing.is_packed(part)
            for part in under_backup(found, firsts)
        )

    def available(self, component: int) -> int:
        return self.backend.free_pages(component) + self._order.device[component].weight

    def capacity(self) -> Capacity:
        size, arena = self.layout.page_size, self.tiers.arena
        device = {
            component.name: Usage(
                self.backend.capacity(c) * size,
                self.backend.free_pages(c) * size,
                self._order.device[c].weight * size,
            )
            for c, component in enumerate(self.layout.components)
        }
        host = Usage(arena.capacity * PLANES, arena.free * PLANES, self._order.host.weight * PLANES)
        return Capacity(device, host, len(self.ledger.in_flight))

    def acquire(
        self, key: Key, found: Lookup, extra: Sequence[int], hints: Hints = NO_HINTS
    ) -> Hold:
        """Hold the hit, start its restore, and leave `extra` pages free: all or nothing."""
        if self.unconfirmed(found):
            raise UnconfirmedError("the hit needs a packed backup that has not ended")
        missing = [0] * len(extra)
        for c, first in enumerate(self.layout.first_pages(found.hit * self.layout.page_size)):
            claimed = 0
            for node in reversed(found.path):
                if node.end <= first:
                    break
                pages = max(0, min(node.end, found.hit) - max(node.start, first))
                if node.parts[c].device is None:
                    missing[c] += pages
                elif not node.parts[c].locks:
                    claimed += pages
            self._require(c, missing[c] + claimed + extra[c])
        hold = self._frame(self._tip(key, found.path, found.hit), hints)
        needed = [a + b for a, b in zip(missing, extra, strict=True)]
        # The link is idle until the restore starts, so the locks come first only if they must.
        crowded = any(needed[c] > self.backend.free_pages(c) for c in self.components)
        if crowded:
            self._take(hold)
            self._evict_for(needed)
        restore = self._start_restore(hold) if any(missing) else None
        if not crowded:
            self._take(hold)
        if restore is not None:
            hold.restore = restore.id
            restore.hold = self.hold_node(hold.tip, hints)
        return hold

    def admit(self, hold: Hold, tokens: int, found: Lookup) -> None:
        """Count a request whose prompt has `tokens`, and note which windows it should leave."""
        stats, size = self.stats, self.layout.page_size
        stats.requests += 1
        stats.prompt_tokens += tokens
        stats.hit_device += found.device_hit * size
        stats.hit_host += (found.hit - found.device_hit) * size
        stats.miss_window += (found.stored - found.hit) * size
        stats.miss_evicted += (found.seen - found.stored) * size
        stats.miss_unseen += tokens - found.seen * size
        hold.resumes = self.retention.for_prompt(tokens, found)
        self.keep_windows(hold, found.hit - 1)

    def hold(self, key: Key, path: Sequence[Node], end: int) -> Hold:
        """Lock what a request needs to resume at `end`, in whichever tier it is."""
        return self.hold_node(self._tip(key, path, end))

    def hold_node(self, tip: Node, hints: Hints = NO_HINTS) -> Hold:
        return self._take(self._frame(tip, hints))

    def held_parts(self, hold: Hold) -> list[Part]:
        """By component, from the top down."""
        return [
            node.parts[c]
            for c, start in enumerate(hold.starts)
            for node in reversed(list(hold.tip.ancestry(start)))
        ]

    def make_room(self, pages: Sequence[int]) -> None:
        """Leave `pages` free: all or nothing."""
        for c in self.components:
            self._require(c, pages[c])
        self._evict_for(pages)

    def top_up_reserve(self) -> None:
        self.tiers.top_up_reserve()
        self.tiers.settle()

    def insert(self, hold: Hold, key: Key, pages: Sequence[Handles]) -> Handles:
        """Give the tree the pages that follow the hold, and extend the hold over them.

        An SWA list may be shorter than FULL's: it then covers the end. Pages that the tree has
        already are freed. Returns the FULL pages to use from now on.
        """
        start = hold.tip.end
        end = start + len(pages[FULL])
        firsts = [end - len(handles) for handles in pages]
        self._clock += end - start
        while (top := hold.tip.end) < end:
            node = self.radix.descend(hold.tip, key, min(p for p in (*firsts, end) if p > top))
            ours = [
                handles[top - first : node.end - first] if first <= top else None
                for handles, first in zip(pages, firsts, strict=True)
            ]
            self._adopt(node, ours)
            self.extend(hold, node)
        self.keep_windows(hold, start)
        return full_pages(hold.tip, start)

    def extend(self, hold: Hold, child: Node) -> None:
        hold.tip = child
        for part in child.parts:
            self._lock(hold, part)

    def keep_windows(self, hold: Hold, start: int) -> None:
        """Mark the hold's wanted windows, as far as they lie after `start`."""
        for resume in hold.resumes:
            if resume.last > start:
                self._keep(hold, resume)

    def checkpoint(self, hold: Hold) -> None:
        """Prefer the window at the hold's tip to other SWA in mid-prompt."""
        self._keep(hold, Resume(hold.tip.end, hold.tip.end, rank=CHECKPOINT))

    def back_up_early(self, hold: Hold, start: int) -> None:
        """Start to back up the hold's pages after `start`, if the host has room to spare."""
        if self.tiers.arena.capacity and hold.hints.keep:
            nodes = list(hold.tip.ancestry(start))[::-1]
            self.tiers.back_up_early(node.parts[c] for c in self.components for node in nodes)
            self.tiers.settle()

    def slide(self, hold: Hold, starts: Sequence[int]) -> None:
        """Unlock each component's pages before `starts`."""
        for c, start in enumerate(starts):
            start = min(start, hold.tip.end)
            if start > hold.starts[c]:
                for node in self.radix.cut(hold.tip, start).ancestry(hold.starts[c]):
                    self._unlock(hold, node.parts[c])
                hold.starts[c] = start
        self.tiers.settle()

    def finish(self, hold: Hold) -> None:
        """The request has ended at the hold's tip, where its next turn may resume."""
        self._keep(hold, self.retention.for_end(hold.tip.end))

    def release(self, hold: Hold) -> None:
        """A second release changes nothing."""
        if hold.released:
            return
        hold.released = True
        del self.holds[hold]
        self._clock += 1
        for part in reversed(self.held_parts(hold)):
            self._unlock(hold, part)
        root = _root(hold.tip)
        root.parts[FULL].locks -= 1
        self.radix.drop_if_empty(root)
        self.tiers.suspect(hold.tip)
        self.tiers.settle()

    def retire(self, results: Iterable[CopyResult]) -> None:
        """The one way in which copies end."""
        for copy, result in self.ledger.finish(results):
            cause = result.error
            error = None if cause is None else CopyError(f"a {copy.direction} failed: {cause}")
            if copy.hold is None:
                self.tiers.backup_ended(copy, error, result.overflowed)
                continue
            for part in copy.parts:
                part.restore = None
                if error is None:
                    self._order.file(part)
                elif part.node.error is None:
                    # Descendants go too: they may have been computed from the unwritten pages.
                    self.tiers.discard(part.node, error)
            self.release(copy.hold)
        self.tiers.settle()

    def condemn(self, below: Node, page: int, error: HiradixError) -> None:
        """Never serve `page` of the path to `below` again, nor anything that follows it."""
        node = self.radix.cut(below, page + 1)
        self.radix.cut(node, page)
        self.tiers.discard(node, error)
        self.tiers.settle()

    def back_up_all(self) -> None:
        """Hottest first, in case the host cannot take it all."""
        held = [part for hold in self.holds for part in self.held_parts(hold)]
        cached = [entry[-1] for queue in self._order.device for entry in reversed(queue.entries)]
        self.tiers.back_up(part for part in held + cached if part.kept and not part.node.dead)
        self.tiers.settle()

    def evict_device(self, component: int, pages: int) -> None:
        if pages > 0:
            self.tiers.evict_device(component, pages)
            self.tiers.settle()

    def evict_host(self, size: int) -> None:
        self.tiers.evict_host(size)
        self.tiers.settle()

    def flush(self) -> None:
        """Empty both tiers. Holds keep their pages, but what they insert is never matched."""
        for root in list(self.radix.roots.values()):
            self.tiers.discard(root)
        self.tiers.settle()

    def _tip(self, key: Key, path: Sequence[Node], end: int) -> Node:
        return self.radix.cut(path[-1], end) if end else self.radix.root(key)

    def _frame(self, tip: Node, hints: Hints) -> Hold:
        """A hold without its locks yet."""
        hold = Hold(tip, self.layout.first_pages(tip.end * self.layout.page_size), hints)
        for start in hold.starts[1:]:
            self.radix.cut(tip, start)
        return hold

    def _take(self, hold: Hold) -> Hold:
        self._clock += 1
        _root(hold.tip).parts[FULL].locks += 1
        for part in self.held_parts(hold):
            self._lock(hold, part)
        self.holds[hold] = None
        return hold

    def _require(self, component: int, pages: int) -> None:
        if pages > (available := self.available(component)):
            raise CacheFullError(
                f"{pages} {self.layout.components[component].name!r} pages are needed, but "
                f"other requests and copies leave {available}"
            )

    def _evict_for(self, pages: Sequence[int]) -> None:
        # FULL goes first, because its SWA leaves with it.
        for c in self.components:
            self.evict_device(c, pages[c] - self.backend.free_pages(c))

    def _start_restore(self, hold: Hold) -> Copy:
        missing = [part for part in self.held_parts(hold) if part.device is None]
        pieces: list[Piece] = []
        links = []
        for c in self.components:
            parts = [part for part in missing if part.component == c]
            if not parts:
                continue
            handles = self.backend.allocate(c, sum(p.node.end - p.node.start for p in parts))
            done = 0
            for part in parts:
                part.device = handles[done : (done := done + part.node.end - part.node.start)]
            if extents := [extent for part in parts for extent in part.host or ()]:
                pieces.append((c, handles, extents))
            if c != FULL:
                links.append((c, parts, handles))
        copy = self.ledger.open("restore")
        copy.parts = missing
        copy.after = max([self.ledger.fence, *(p.backup.id for p in missing if p.backup)])
        self.ledger.start(copy, pieces)
        for c, parts, handles in links:
            full = np.concatenate([_on_device(part.node.parts[FULL]) for part in parts])
            self.backend.link(c, full, handles)
        for part in missing:
            part.restore = copy
            if part.locks:  # The others are filed as they are locked.
                self._order.file(part)
        return copy

    def _adopt(self, node: Node, ours: Sequence[Handles | None]) -> None:
        full, our_full = node.parts[FULL], ours[FULL]
        assert our_full is not None and node.parent is not None
        duplicate = full.device is not None
        if not duplicate:
            node.parent.live_children += not full.resident
            full.device = our_full.copy()
            self._order.file(full)
        for part, handles in zip(node.parts[1:], ours[1:], strict=True):
            if handles is None:
                continue
            if duplicate:
                self.backend.unlink(part.component, our_full)
            if part.device is not None:
                self.backend.free(part.component, handles)
                continue
            part.device = handles.copy()
            self._order.file(part)
            if duplicate:
                self.backend.link(part.component, _on_device(full), handles)
        if duplicate:
            self.backend.free(FULL, our_full)

    def _keep(self, hold: Hold, resume: Resume) -> None:
        end = min(resume.last, hold.tip.end)
        if not hold.hints.keep or not end:
            return
        for c in self.components[1:]:
            start = self.layout.first_page(c, resume.first * self.layout.page_size)
            if start < end:
                self.radix.cut(hold.tip, start)
                for node in self.radix.cut(hold.tip, end).ancestry(start):
                    part = node.parts[c]
                    part.rank = max(part.rank, resume.rank)
                    self._stamp(hold, part)
        if resume.is_end and end == resume.last and len(self.components) > 1:
            self.radix.cut(hold.tip, end).open_end = True

    def _stamp(self, hold: Hold, part: Part) -> None:
        part.used = max(part.used, self._clock + hold.hints.priority * self.tiers.turnover)
        self._order.file(part)

    def _lock(self, hold: Hold, part: Part) -> None:
        part.locks += 1
        if part.restore is not None:
            hold.restore = max(hold.restore, part.restore.id)
        promoted = part.component == FULL and part.rank != KEPT and hold.hints.keep
        if promoted:
            part.rank = KEPT
        if part.locks == 1 or promoted:
            part.cold = False
            self._stamp(hold, part)

    def _unlock(self, hold: Hold, part: Part) -> None:
        part.locks -= 1
        if not part.locks and part.node.dead:
            self.tiers.drop(part)
        elif not part.locks or hold.hints.priority:
            self._stamp(hold, part)


def under_backup(found: Lookup, firsts: Sequence[int]) -> Iterator[Part]:
    """The hit's parts, from each component's first page on, whose backup is in flight."""
    for node in found.path:
        for part, first in zip(node.parts, firsts, strict=True):
            if part.backup is not None and max(first, node.start) < min(node.end, found.hit):
                yield part


def full_pages(tip: Node, start: int = 0, out: Handles | None = None) -> Handles:
    """The FULL pages on the path to `tip`, from the node boundary `start`."""
    pages = [_on_device(node.parts[FULL]) for node in tip.ancestry(start)]
    return np.concatenate([np.empty(0, np.int32), *reversed(pages)], out=out)


def _root(node: Node) -> Node:
    while node.parent is not None:
        node = node.parent
    return node


def _on_device(part: Part) -> Handles:
    assert part.device is not None
    return part.device
