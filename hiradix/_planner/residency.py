"""Decides where each part is, as it moves from the device to the host and out of the cache."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence

from hiradix._base.errors import HiradixError
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import PLANES, ArenaShape, Extent, Handles, join_extents
from hiradix._base.stats import Stats
from hiradix._planner.copies import CopyTracker
from hiradix._planner.host_allocator import Arena
from hiradix._planner.packing import Packing, by_overflow
from hiradix._planner.scope import Scope
from hiradix._planner.tree.joining import join_path
from hiradix._planner.tree.node import (
    DUPLICATE,
    KEPT,
    Backup,
    Hold,
    Node,
    Part,
    Restore,
    WriteGuard,
)
from hiradix._planner.tree.queue import entry_of
from hiradix._planner.tree.radix import Radix

_GRAIN = 128  # Evict at least this fraction of a pool, or decoding would shred the nodes.
_HEADROOM = 16  # Early backups leave this fraction of the host free.


class Residency:
    """Places, backs up and evicts parts. Call it only inside its `scope`.

    `pools` has the number of device pages that the tree may keep of each component.
    """

    def __init__(
        self,
        radix: Radix,
        pools: Sequence[int],
        shape: ArenaShape,
        copies: CopyTracker,
        packing: Packing,
        stats: Stats,
    ) -> None:
        self.radix, self.pools, self.packing, self.arena = radix, pools, packing, Arena(shape)
        self._order, self.copies, self.stats = radix.order, copies, stats
        self.grains = [max(1, pages // _GRAIN) for pages in pools]
        self.turnover = pools[FULL] + self.most_host_pages()
        """The FULL pages that fill both tiers together. Ghosts may cover as many pages again."""
        self.scope, self._writer = Scope(), radix.writer
        self.vacated: list[tuple[int, Handles, Handles]] = []
        """Device pages for the owner to free after `settle`: each entry has a component, its pages,
        and the FULL pages that translate to them."""
        self._to_prune: list[Node] = []
        self._to_join: list[tuple[Node, int]] = []

    def place(self, part: Part, pages: Handles, restore: Restore | None = None) -> None:
        """Record that the part is in these device pages, or will be once `restore` has ended."""
        self._count_if_new(part)
        self._writer.set_device(part, pages, restore)

    def start_restore(
        self, hold: Hold, parts: Sequence[Part], pages: Mapping[int, Handles]
    ) -> Restore:
        """Start to copy `parts` of the hold, given in page order, to each component's `pages`."""
        start = min(part.node.start for part in parts)
        restore = Restore(self.copies.new_id(), Hold(hold.tip, hold.starts, hold.hints), start)
        restore.after = max([self.copies.fence, *(p.backup.id for p in parts if p.backup)])
        for c, handles in pages.items():
            if extents := [e for part in parts if part.component == c for e in part.host or ()]:
                restore.pieces.append((c, handles, extents))
        self.copies.start(restore)
        return restore

    def restore_ended(self, restore: Restore) -> None:
        for part in restore.parts:
            self._writer.set_device(part, part.device)

    def evict_device(self, component: int, pages: int) -> None:
        """Back up and evict at least `pages` of a device pool, or all that is unlocked."""
        queue = self._order.device[component]
        goal = queue.weight - pages
        if self.arena.capacity:
            self.back_up_coldest(component, pages)
        while queue and queue.weight > goal:
            part = queue.first()
            if not self.arena.capacity:
                part = self._trim(part, queue.weight - goal)
            for member in _leaving_with(part):
                if member.device is not None:
                    self.stats.device_evicted_pages += len(member.device)
                    self._drop_device(member)
            self._after_loss(part)

    def evict_host(self, size: int) -> None:
        """Free at least `size` bytes of the host, or all that is evictable."""
        goal = self.arena.free + -(-size // PLANES)
        while self._order.host and self.arena.free < goal:
            self._evict_from_host(self._order.host.first())

    def back_up(self, parts: Iterable[Part]) -> None:
        """Back up these parts, as far as the host has room or colder parts to evict."""
        for part in parts:
            if part.device is not None and part.host is None:
                self._add_to_backup(part, part.device, self._host_room(part, part.worth))

    def back_up_coldest(self, component: int, pages: int) -> None:
        """Back up the coldest `pages` of a device pool, and the parts that will leave with them."""
        queue, wanted = self._order.device[component], []
        ahead = iter(queue.unscored_head(pages))
        while pages > 0 and (part := next(ahead, None) or queue.lowest()) is not None:
            part = self._trim(part, pages)
            pages -= part.node.pages
            for member in _leaving_with(part):
                if member.worth == KEPT and member.device is not None:
                    wanted.append(member)
                    if not member.cold:
                        self._writer.make_cold(member)
        # Hottest first: if the host is too small, prefixes get the room before their suffixes.
        self.back_up(reversed(wanted))

    def leaves_headroom(self, part: Part, displaced: int = 0) -> bool:
        """Whether the host keeps its headroom with the part, if `displaced` bytes are evicted."""
        room = self.arena.free + displaced
        return room - self._raw_size(part) > self.arena.capacity // _HEADROOM

    def save(self, part: Part, pages: Handles | None, *, needed: bool) -> None:
        """Back up the part from device pages that the tree does not own.

        A `needed` part evicts others as if it were KEPT, unless even all that is evictable would
        not make room. Any other part is backed up only if it leaves the host's headroom free.
        """
        fits = self._raw_size(part) <= self.arena.free + self._order.host.weight
        if pages is not None and (fits if needed else self.leaves_headroom(part)):
            self._add_to_backup(part, pages, self._host_room(part, KEPT if needed else part.worth))

    def backup_ended(self, copy: Backup, error: HiradixError | None, sizes: bytes) -> None:
        """Make a backup's parts evictable from the host, or drop their host copies if it failed."""
        overflowed = self.packing.record(copy, sizes) if error is None else []
        for part in copy.parts:
            if part.backup is not copy:
                continue
            extents = part.host
            if error is None and copy.packed_pages:
                # A restore in flight lists every spill, but reads only those of overflowed pages.
                extents = self.free_spills(extents or (), overflowed)
            self._writer.set_host(part, extents)
            if error is None:
                continue
            if part.restore is not None or (part.locks and part.device is None):
                self.discard(part.node, error)  # Somebody may have read the bad copy.
            else:
                self._drop_host(part)
                self._after_loss(part)
        # This comes last, as each loss above may abandon more of the copy's pages.
        self.arena.release(copy.abandoned)

    def discard(self, node: Node, error: HiradixError | None = None) -> None:
        """Remove a subtree. An `error` tells the requests that hold it that their KV is bad."""
        members = list(node.subtree())
        if node.parent is not None:
            self.prune_later(node.parent)
        self.radix.detach(node)
        for member in members:
            member.error = member.error or error
            for part in member.parts[::-1]:
                if not part.locks:
                    self.drop(part)

    def drop(self, part: Part) -> None:
        """Remove an unlocked part from both tiers. A node's FULL part must be dropped last."""
        if part.device is not None:
            self._drop_device(part)
        if part.host is not None:
            self._drop_host(part)
        if part.node.dead and part.component == FULL:
            self.radix.forget(part.node)

    def prune_later(self, node: Node) -> None:
        """At the end of the operation, free the node if it is a leaf where nothing can resume."""
        self._to_prune.append(node)

    def join_later(self, tip: Node, slack: int) -> None:
        """At the end of the operation, join the nodes on the path to `tip` that are alike."""
        self._to_join.append((tip, slack))

    def settle(self) -> None:
        """Prune and join nodes, and start the gathered backup before its source is reused."""
        while self._to_prune:
            node = self._to_prune.pop()
            if node.dead or node.live_children or not node.end or node.parts[FULL].locks:
                continue
            if node.parts[FULL].resident and not self.radix.can_resume(node):
                self._make_ghost(node)
        while self._order.ghosts.weight > self.turnover:
            for node in self.radix.detach(self._order.ghosts.first().node):
                self.radix.forget(node)
        while self._to_join:
            join_path(self.radix, *self._to_join.pop())
        self.copies.start_backup()

    def free_spills(
        self, extents: Iterable[Extent], overflowed: Sequence[int]
    ) -> tuple[Extent, ...]:
        """Free the spills of pages not at `overflowed` offsets, and return the new extents."""
        pieces = [piece for extent in extents for piece in by_overflow(extent, overflowed)]
        self.arena.release(
            range_ for piece, over in pieces if not over for range_ in piece.ranges[1:]
        )
        return join_extents(piece if over else piece.ranges[0] for piece, over in pieces)

    def size_to_resume(self, pages: int) -> int:
        """Return the bytes of a plane that a prefix takes with its last windows and states."""
        geometry = self.radix.geometry
        tokens = pages * geometry.page_size
        rules = zip(geometry.rules, self.packing.strides, strict=True)
        return sum(rule.step_pages(tokens, tokens) * stride for rule, stride in rules)

    def most_host_pages(self) -> int:
        """Return the FULL pages that fill the host. If FULL has no bytes, all components count."""
        strides = self.packing.strides
        return self.arena.capacity // (strides[FULL] or sum(strides))

    def longest_on_host(self) -> int:
        """Return the most pages of a prefix that fit on the host with their windows and states."""
        return bisect_right(range(1, 1 << 31), self.arena.capacity, key=self.size_to_resume)

    def room_to_read(self, component: int, pages: int) -> tuple[Extent, ...] | None:
        """Allocate host pages for a read from storage. They enter the tree with `fill_host`."""
        room, queue = self.packing.for_read(component), self._order.host
        while (extents := self.arena.allocate(pages, *room, scraps=not queue)) is None and queue:
            self._evict_from_host(queue.first())
        return extents

    def fill_host(self, part: Part, extents: tuple[Extent, ...]) -> None:
        """Give a locked part these filled host pages, or free them if the part is resident."""
        if part.resident:
            self.arena.release(extents)
        else:
            self._count_if_new(part)
            self._writer.set_host(part, extents)

    def guard(self, parts: Sequence[Part]) -> WriteGuard | None:
        """Keep the parts on the host for a write to storage, and back them up if need be.

        Returns None if any of the parts cannot be on the host as a whole.
        """
        guard = WriteGuard()
        # Guard what is on the host first, or the backups of the others might evict it.
        for part in sorted(parts, key=lambda part: part.host is None):
            pages = part.node.pages
            self.back_up([part])
            if part.host is None or part.node.pages < pages:
                self.release_guard(guard)
                return None
            self._writer.set_guard(part, guard)
        return guard

    def release_guard(self, guard: WriteGuard) -> None:
        """Let the guarded parts leave the host again, and free the pages dropped meanwhile."""
        for part in guard.parts:
            if part.guard is guard:
                self._writer.set_guard(part, None)
        self.arena.release(guard.abandoned)

    def _trim(self, part: Part, pages: int) -> Part:
        """Return the part, or the piece of it to evict first if it is far longer than `pages`."""
        node, grain = part.node, self.grains[part.component]
        if (excess := (node.pages - pages) // grain * grain) <= 0:
            return part
        if part.component != FULL:
            return self.radix.cut(node, node.end - excess).parts[part.component]
        self.radix.cut(node, node.start + excess)
        return part

    def _raw_size(self, part: Part) -> int:
        """Return the bytes of a plane that the part takes unpacked. A backup needs no less."""
        return part.node.pages * self.packing.raw(part.component).stride

    def _host_room(self, part: Part, worth: int) -> tuple[Extent, ...] | None:
        """Allocate host pages for the part, evicting what ranks below a part of this `worth`."""
        pages, room = part.node.pages, self.packing.choose(part.component)
        if not room.stride:
            return ()
        queue, entry = self._order.host, (worth, *entry_of(part)[1:])
        if self._raw_size(part) > self.arena.capacity and part.component != FULL:
            return None
        while (extents := self.arena.allocate(pages, *room, scraps=False)) is None:
            if not queue or not queue.yields_to(entry):
                # Raw pages need no spill, so they may fit where packed ones do not.
                for last in dict.fromkeys((room, self.packing.raw(part.component))):
                    if (extents := self.arena.allocate(pages, *last, scraps=True)) is not None:
                        return extents
                self._save_head(part)
                break
            self._evict_from_host(queue.first())
        return extents

    def _save_head(self, part: Part) -> None:
        """Back up as long a prefix as fits of a FULL part that the host cannot take whole."""
        pages = self.arena.room(self.packing.raw(part.component).stride)
        if part.component == FULL and part.device is not None and pages:
            self.back_up([self.radix.cut(part.node, part.node.start + pages).parts[FULL]])

    def _add_to_backup(
        self, part: Part, pages: Handles, extents: tuple[Extent, ...] | None
    ) -> None:
        if extents is None:
            return
        self._count_if_new(part)
        survey = self.packing.surveying
        backup = self.copies.add_to_backup(part, pages, extents, survey=survey) if extents else None
        self._writer.set_host(part, extents, backup)

    def _count_if_new(self, part: Part) -> None:
        """If the part is about to revive a ghost, count that node as its parent's live child."""
        if part.component == FULL and not part.resident and (parent := part.node.parent):
            parent.live_children += 1
            if parent.end:  # The parent may have lost worth to a loan while this node was a ghost.
                self._writer.set_worth(part, min(part.worth, parent.parts[FULL].worth))

    def _evict_from_host(self, part: Part) -> None:
        if part.host_entry[1][0] != DUPLICATE:
            self.stats.host_evicted_pages += part.node.pages
        self._drop_host(part)
        self._after_loss(part)

    def _drop_device(self, part: Part) -> None:
        assert part.device is not None
        self.vacated.append((part.component, part.device, part.node.full_pages))
        if part.backup is not None:
            self.copies.fence = max(self.copies.fence, part.backup.id)
        self._writer.set_device(part, None)

    def _drop_host(self, part: Part) -> None:
        assert part.host is not None
        # A write starts only after its backup has ended.
        if (user := part.backup or part.guard) is not None:
            user.abandoned.extend(part.host)
        else:
            self.arena.release(part.host)
        self._writer.set_host(part, None)

    def _after_loss(self, part: Part) -> None:
        """Clean up after a part that has left one tier, if it is not in the other either."""
        if part.resident or part.node.dead:
            return
        self._writer.clear_points(part)
        if part.component == FULL:
            self._make_ghost(part.node)
        else:
            self.prune_later(part.node)

    def _make_ghost(self, top: Node) -> None:
        """Drop all pages at and below `top`, since no hit can pass a node without FULL pages."""
        assert top.parent is not None
        top.parent.live_children -= 1
        self.prune_later(top.parent)
        nodes = [top]
        for node in nodes:
            if node.live_children:
                nodes += (c for c in node.children.values() if c.parts[FULL].resident)
            node.live_children, node.fetched = 0, False
            for part in reversed(node.parts):
                self.drop(part)
                self._writer.clear_points(part)


def _leaving_with(part: Part) -> list[Part]:
    """Return the parts that leave the device with this one: for FULL, all parts of its node."""
    return part.node.parts[::-1] if part.component == FULL else [part]
