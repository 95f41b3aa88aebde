"""The base of the two owners whose device pages stay in the tree: hiradix itself, and SGLang."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import PLANES, Handles
from hiradix._base.stats import Usage
from hiradix._planner.copies import BATCH_BYTES
from hiradix._planner.device_pages import Backend
from hiradix._planner.holds import Holds
from hiradix._planner.owners.owner import Owner
from hiradix._planner.policy.backups import Backups
from hiradix._planner.policy.retention import Retention
from hiradix._planner.request import NotYet, PageTables, Request
from hiradix._planner.scope import operation
from hiradix._planner.tree.node import Hold, Node, Part, Restore
from hiradix._planner.tree.radix import Lookup


class DeviceOwner(Owner):
    """Moves pages between its backend and the tree, and keeps the translation right."""

    def __init__(self, pages: Backend) -> None:
        self.pages = pages

    def attach(self, holds: Holds, retention: Retention) -> None:
        super().attach(holds, retention)
        self.backups = Backups(self.residency, self.pages.free_pages)
        self._evictable = self.residency.radix.order.device

    def settle(self) -> None:
        self._free_vacated()
        self.pages.flush()

    def capacity(self, component: int) -> int:
        return self.pages.capacity(component)

    def available(self, component: int) -> int:
        return self.pages.free_pages(component) + self._evictable[component].weight

    def usage(self, components: range) -> dict[str, Usage]:
        usage = {}
        for c in components:
            component = self.geometry.components[c]
            pages = (self.capacity(c), self.pages.free_pages(c), self._evictable[c].weight)
            unit = 1 if component.state else self.geometry.page_size
            usage[component.name] = Usage(*(count * unit for count in pages))
        return usage

    def lack(self, demand: Sequence[int]) -> NotYet | None:
        """Say why `demand[c]` pages of each component c cannot be made free, or return None."""
        for c, pages in enumerate(demand):
            if pages > 0 and pages > (available := self.available(c)):
                return NotYet(
                    f"{pages} {self.geometry.components[c].name!r} pages are needed, but other "
                    f"requests and copies leave {available}"
                )
        return None

    def shortage(self, found: Lookup, extra: Sequence[int]) -> NotYet | None:
        firsts = self.geometry.first_pages_to_resume(found.hit)
        demand = [found.hit - first + (extra[c] if extra else 0) for c, first in enumerate(firsts)]
        if self.lack(demand) is None:
            return None
        for node in found.path:  # Pages that other requests hold already need no more room.
            for c, part in enumerate(node.parts):
                if part.locks and part.device is not None:
                    demand[c] -= max(0, min(node.end, found.hit) - max(node.start, firsts[c]))
        return self.lack(demand)

    def fill(
        self, hold: Hold, start: int, extra: Sequence[int], targets: PageTables | None
    ) -> list[Restore]:
        missing = _missing(hold) if start < hold.tip.end else []
        demand = list(extra) or [0] * len(hold.starts)
        for part in missing:
            demand[part.component] += part.node.pages
        if any(pages > self.pages.free_pages(c) for c, pages in enumerate(demand)):
            self.holds.take(hold)
            self.make_room(demand)
            missing = missing and _missing(hold)  # An eviction may have split its nodes.
        # An engine may copy a whole state before its first layer, so states go first and alone.
        return [
            self._start_restore(hold, parts, components)
            for components in (self.geometry.states, self.geometry.paged)
            if components and (parts := [part for part in missing if part.component in components])
        ]

    def take(self, hold: Hold, key: Key, pages: PageTables) -> None:
        # Vacated pages are unlinked now, as doing so later would undo the links made below.
        if self.residency.vacated:
            self._free_vacated()
        edges = {pages.end, *(pages.end - len(table) for table in pages.tables)}
        for node in self.holds.grow(hold, key, edges):
            self._adopt(node, pages)

    def take_state(self, request: Request, part: Part, slot: Handles) -> bool:
        if taken := part.device is None:
            self.residency.place(part, slot.copy())
            self.backups.offer_state(request, part)
        return taken

    def published(self, request: Request, pages: PageTables) -> None:
        if pages.start < request.prompt_tokens // self.geometry.page_size:
            # An answer is offered only at its end, as it comes in small pieces.
            self.backups.offer(request)

    def finished(self, request: Request) -> None:
        self.backups.offer(request)

    @operation
    def evict(self, component: int, pages: int) -> None:
        """Free at least `pages`, or all that is unlocked. Their backups need not have ended."""
        if pages > 0:
            self.residency.evict_device(component, pages)
            self._free_vacated()

    @operation
    def back_up_all(self) -> None:
        """Start to back up all that is worth keeping, hottest first."""
        if first := next((part for part in self._worth_keeping() if part.host is None), None):
            # No bytes move while the host makes room, so a short first copy starts early.
            size = PLANES * self.residency.packing.strides[first.component]
            if size and (page := first.node.start + BATCH_BYTES // size + 1) < first.node.end:
                self.residency.radix.cut(first.node, page)
        self.residency.back_up(self._worth_keeping())

    def make_room(self, free: Sequence[int]) -> None:
        """Evict until `free[c]` pages are free. FULL goes first, as its SWA leaves with it."""
        for c, pages in enumerate(free):
            self.evict(c, pages - self.pages.free_pages(c))

    def _start_restore(self, hold: Hold, missing: Sequence[Part], components: range) -> Restore:
        groups = {c: [part for part in missing if part.component == c] for c in components}
        new = {
            c: self.pages.allocate(c, sum(part.node.pages for part in parts))
            for c, parts in groups.items()
            if parts
        }
        restore = self.residency.start_restore(hold, missing, new)
        for c, handles in new.items():
            done = 0
            for part in groups[c]:
                self.residency.place(part, handles[done : done + part.node.pages], restore)
                done += part.node.pages
            if c in self.geometry.windows:
                full = np.concatenate([part.node.full_pages for part in groups[c]])
                self.pages.link(c, full, handles)
        return restore

    def _worth_keeping(self) -> Iterator[Part]:
        held = [part for hold in self.holds.taken for part in reversed(hold.parts())]
        cached = [entry[-1] for queue in self._evictable for entry in reversed(queue.entries())]
        return (part for part in held + cached if part.kept and not part.node.dead)

    def _free_vacated(self) -> None:
        """Give the backend the pages that have left the tree, once their backup has started."""
        self.residency.settle()
        for component, handles, full in self.residency.vacated:
            if component in self.geometry.windows:
                self.pages.unlink(component, full)
            self.pages.free(component, handles)
        self.residency.vacated.clear()

    def _adopt(self, node: Node, pages: PageTables) -> None:
        """Keep the request's pages where the tree has none on the device, and free the others."""
        our_full = pages.of(node.parts[FULL])
        assert our_full is not None
        duplicate = node.parts[FULL].device is not None
        if not duplicate:
            self.residency.place(node.parts[FULL], our_full.copy())
        for part in node.parts[1 : len(pages.tables)]:
            if (ours := pages.of(part)) is None:
                continue
            if duplicate:
                self.pages.unlink(part.component, our_full)
            if part.device is not None:
                self.pages.free(part.component, ours)
                continue
            self.residency.place(part, ours.copy())
            if duplicate:
                self.pages.link(part.component, node.full_pages, ours)
        if duplicate:
            self.pages.free(FULL, our_full)


def _missing(hold: Hold) -> list[Part]:
    return [part for part in reversed(hold.parts()) if part.device is None]
