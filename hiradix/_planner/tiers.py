"""Moves parts down the tiers: device to host, host to ghost, ghost to nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from hiradix._errors import HiradixError
from hiradix._layout import FULL
from hiradix._planner.copies import Ledger, Piece
from hiradix._planner.packing import Packing, overflowed_runs
from hiradix._plans import PLANES, ArenaShape, Extent, Handles
from hiradix._stats import Stats
from hiradix._store.arena import Arena
from hiradix._store.pages import Backend
from hiradix._tree.node import DUPLICATE, Copy, Node, Part
from hiradix._tree.order import entry
from hiradix._tree.radix import Radix

_GRAIN = 128  # Evict at least this fraction of a pool, or decoding would shred the nodes.
_HEADROOM = 16  # Early backups leave this fraction of the host free.
_BATCH_BYTES = 64 << 20  # A backup starts at this size, so the link works while we plan on.
_RESERVE_TOKENS = 16384  # Two usual prefill chunks.


class Tiers:
    """Backups and frees are gathered, and carried out by `settle`, which ends every operation."""

    def __init__(
        self,
        radix: Radix,
        backend: Backend,
        shape: ArenaShape,
        ledger: Ledger,
        stats: Stats,
        packing: Packing,
    ) -> None:
        self.arena = Arena(shape)
        self._radix, self._order = radix, radix.order
        self._backend, self._ledger, self._stats = backend, ledger, stats
        self._packing, strides = packing, packing.strides
        pools = [backend.capacity(c) for c in range(len(strides))]
        self.grains = [max(1, pages // _GRAIN) for pages in pools]
        self._reserves = self._fitting_reserves(_RESERVE_TOKENS, pool_share=4)
        self.turnover = pools[FULL] + self.arena.capacity // (strides[FULL] or sum(strides))
        """The most FULL pages that both tiers could hold. Ghosts may cover as many."""
        self._backup: Copy | None = None
        self._pieces: list[Piece] = []
        self._staged_bytes = 0
        self._frees: list[tuple[int, Handles, Handles]] = []
        self._suspects: list[Node] = []

    def evict_device(self, component: int, pages: int) -> None:
        """Free at least `pages`, or all that is unlocked. The backups need not have ended."""
        queue = self._order.device[component]
        goal = queue.weight - pages
        self._secure(component, pages)
        while queue and queue.weight > goal:
            part = queue.first()
            leaving = part.node.parts[::-1] if component == FULL else [part]
            for member in leaving:
                if member.device is not None:
                    self._stats.device_evicted_pages += len(member.device)
                    self._drop_device(member)
            self._after_loss(part)

    def evict_host(self, size: int) -> None:
        """Free at least `size` bytes, or all that may go."""
        goal = self.arena.free + -(-size // PLANES)
        while self._order.host and self.arena.free < goal:
            self._evict_from_host(self._order.host.first())

    def widen_reserve(self, tokens: int) -> None:
        """For an engine that is known to need this many, even from a small pool."""
        wanted = self._fitting_reserves(tokens, pool_share=2)
        self._reserves = list(map(max, self._reserves, wanted))

    def top_up_reserve(self) -> None:
        """Back up the coldest device pages, so that the next allocation need not wait."""
        for component, reserve in enumerate(self._reserves):
            if reserve and (short := reserve - self._backend.free_pages(component)) > 0:
                self._secure(component, short)

    def back_up(self, parts: Iterable[Part]) -> None:
        """Back up these parts, evicting colder ones from the host."""
        for part in parts:
            if part.device is not None and part.host is None:
                self._stage(part, part.device, self._host_room(part))
                if self._staged_bytes >= _BATCH_BYTES:
                    self._start_backup()

    def back_up_early(self, parts: Iterable[Part]) -> None:
        """Back up these parts as far as the host has room that nothing better wants."""
        for part in parts:
            if part.device is not None and part.host is None and not part.node.dead:
                displaced = self._order.spare_host_bytes if part.kept else 0
                if self.leaves_headroom(part, displaced):
                    self.back_up([part])

    def leaves_headroom(self, part: Part, displaced: int = 0) -> bool:
        """Whether the host can spare room for the part, if `displaced` bytes may give way."""
        room = self.arena.free + displaced
        return room - self._packing.size(part) > self.arena.capacity // _HEADROOM

    def save(self, part: Part, pages: Handles) -> None:
        """Back up the part from device pages that the tree does not own."""
        self._stage(part, pages, self._host_room(part))

    def backup_ended(
        self, copy: Copy, error: HiradixError | None, overflowed: Sequence[int]
    ) -> None:
        redo = self._drop_overflowed(copy, overflowed) if copy.packed and error is None else []
        for part in copy.parts:
            if part.backup is not copy:
                continue
            part.backup = None
            if error is None:
                self._order.file(part)
            elif part.restore is not None or (part.locks and part.device is None):
                self.discard(part.node, error)  # Somebody may have read the bad copy.
            else:
                self._drop_host(part)
                self._after_loss(part)
        self.arena.release(copy.abandoned)  # Last, as each loss may abandon more of this copy.
        self.back_up(part for part in redo if not part.node.dead)

    def discard(self, node: Node, error: HiradixError | None = None) -> None:
        """Cut off a subtree. With `error`, whoever holds any of it has wrong KV."""
        members = list(node.subtree())
        if node.parent is not None:
            self.suspect(node.parent)
        self._radix.detach(node)
        for member in members:
            member.error = member.error or error
            for part in reversed(member.parts):
                if not part.locks:
                    self.drop(part)

    def drop(self, part: Part) -> None:
        """Remove an unlocked part from both tiers."""
        if part.device is not None:
            self._drop_device(part)
        if part.host is not None:
            self._drop_host(part)

    def suspect(self, node: Node) -> None:
        """Have `settle` check whether any window still makes this node usable."""
        self._suspects.append(node)

    def settle(self) -> None:
        while self._suspects:
            self._prune(self._suspects.pop())
        while self._order.ghosts.weight > self.turnover:
            self._radix.detach(self._order.ghosts.first().node)
        # The backup takes its slots before the frees clear the translation and recycle handles.
        self._start_backup()
        for component, handles, full in self._frees:
            if component != FULL:
                self._backend.unlink(component, full)
            self._backend.free(component, handles)
        self._frees.clear()

    def _drop_overflowed(self, copy: Copy, offsets: Sequence[int]) -> list[Part]:
        """Returns the parts that can be redone raw. No restore has read any of these pages."""
        offsets = sorted(offsets)
        runs = [
            (part, *run)
            for part in copy.parts
            if offsets and part.backup is copy
            for run in overflowed_runs(part, offsets)
        ]
        for part, start, end in runs:  # All cuts come first, as each splits every component.
            self._radix.cut(part.node, start)
            self._radix.cut(part.node, end)
        bad = [
            node.parts[part.component]
            for part, start, end in runs
            for node in self._radix.cut(part.node, end).ancestry(start)
        ]
        redone: Counter[int] = Counter()
        dropped: Counter[int] = Counter()
        for part in bad:
            counts = dropped if part.device is None else redone
            counts[part.component] += part.node.end - part.node.start
            part.overflows = True
            if part.host is not None:  # It may have left with an earlier one.
                self._drop_host(part)
                self._after_loss(part)
        for component, pages in copy.packed.items():
            self._packing.record(component, pages, redone[component], dropped[component])
        return bad

    def _fitting_reserves(self, tokens: int, pool_share: int) -> list[int]:
        pages, host = self._radix.layout.pages_for(tokens), self.arena.capacity // 4
        return [
            min(pages, self._backend.capacity(c) // pool_share, host // stride) if stride else 0
            for c, stride in enumerate(self._packing.strides)
        ]

    def _start_backup(self) -> None:
        if self._backup is not None:
            backup, pieces = self._backup, self._pieces
            self._backup, self._pieces, self._staged_bytes = None, [], 0
            self._ledger.start(backup, pieces)

    def _secure(self, component: int, pages: int) -> None:
        """Give the coldest `pages` of a device pool, and what leaves with them, a host copy."""
        coldest, grain = [], self.grains[component]
        for part in self._order.device[component]:
            coldest.append(part)
            pages -= part.node.end - part.node.start
            if pages <= 0:
                break
        if excess := max(0, -pages) // grain * grain:
            node = coldest[-1].node
            if component == FULL:
                self._radix.cut(node, node.start + excess)
            else:
                coldest[-1] = self._radix.cut(node, node.end - excess).parts[component]
        if component == FULL:
            coldest = [part for full in coldest for part in reversed(full.node.parts)]
        # Hottest first: if the host is too small, prefixes get the room before their suffixes.
        wanted = [part for part in reversed(coldest) if part.kept and part.device is not None]
        for part in wanted:
            if not part.cold:
                part.cold = True
                self._order.file(part)
        self.back_up(wanted)

    def _host_room(self, part: Part) -> tuple[Extent, ...] | None:
        """Host pages for the part, taken from whatever is worth less."""
        pages, stride = part.node.end - part.node.start, self._packing.stride(part)
        if not stride:
            return ()
        queue, worth = self._order.host, entry(part)
        if pages * stride > self.arena.capacity and part.component != FULL:
            return None
        while (extents := self.arena.allocate(pages, stride, scraps=False)) is None:
            if not queue or queue.entries[0] > worth:
                if (extents := self.arena.allocate(pages, stride, scraps=True)) is None:
                    self._save_head(part)
                break
            self._evict_from_host(queue.first())
        return extents

    def _save_head(self, part: Part) -> None:
        """The host cannot take a whole FULL part, but a prefix of it is still of use."""
        pages = self.arena.room(self._packing.stride(part))
        if part.component == FULL and part.device is not None and pages:
            self.back_up([self._radix.cut(part.node, part.node.start + pages).parts[FULL]])

    def _stage(self, part: Part, pages: Handles, extents: tuple[Extent, ...] | None) -> None:
        if extents is None:
            return
        part.host = extents
        if extents:
            part.backup = self._backup = self._backup or self._ledger.open("backup")
            part.backup.parts.append(part)
            self._pieces.append((part.component, pages, extents))
            self._staged_bytes += len(pages) * extents[0].stride * PLANES
            if self._packing.is_packed(part):
                packed = part.backup.packed
                packed[part.component] = packed.get(part.component, 0) + len(pages)
        self._order.file(part)

    def _evict_from_host(self, part: Part) -> None:
        if part.host_entry[1][0] != DUPLICATE:
            self._stats.host_evicted_pages += part.node.end - part.node.start
        self._drop_host(part)
        self._after_loss(part)

    def _drop_device(self, part: Part) -> None:
        full = part.node.parts[FULL].device
        assert part.device is not None and full is not None
        self._frees.append((part.component, part.device, full))
        if part.backup is not None:
            self._ledger.fence = max(self._ledger.fence, part.backup.id)
        part.device = None
        self._order.file(part)

    def _drop_host(self, part: Part) -> None:
        assert part.host is not None
        if part.backup is not None:
            part.backup.abandoned.extend(part.host)
        else:
            self.arena.release(part.host)
        part.host = part.backup = None
        self._order.file(part)

    def _after_loss(self, part: Part) -> None:
        if part.resident or part.node.dead:
            return
        if part.component == FULL:
            self._bury(part.node)
        else:
            self.suspect(part.node)

    def _bury(self, top: Node) -> None:
        """`top` has lost its FULL pages, so nothing at or below it can be hit."""
        assert top.parent is not None
        top.parent.live_children -= 1
        self.suspect(top.parent)
        nodes = [top]
        for node in nodes:
            if node.live_children:
                nodes += (c for c in node.children.values() if c.parts[FULL].resident)
            node.live_children = 0
            for part in reversed(node.parts):
                self.drop(part)

    def _prune(self, node: Node) -> None:
        """Free a leaf at which no request can resume."""
        full = node.parts[FULL]
        if node.dead or node.live_children or full.locks or not full.resident:
            return
        if self._radix.resumable(node.ancestry(), node.end, floor=node.end) < node.end:
            self._bury(node)
