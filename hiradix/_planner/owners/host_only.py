"""An engine runs its own device cache, as vLLM does, and names the pages of each copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import TypeAlias

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Handles
from hiradix._planner.holds import Holds
from hiradix._planner.owners.owner import Owner
from hiradix._planner.policy.retention import Retention
from hiradix._planner.request import PageTables, Request
from hiradix._planner.tree.node import Hold, Part, Restore

_BATCH_TOKENS = 256  # Generated tokens go to the host together, or each page would be a copy.

ReadTables: TypeAlias = Callable[[int, int], Sequence[Handles]]
"""The engine's pages for a request's pages [start, end), by component, and 0 where it has none."""


class HostOnlyOwner(Owner):
    """The engine leaves the pages of a plan alone until it has retired that plan.

    A hold covers what is on the host: all of FULL, and the last windows with their slack.
    """

    confirms_backups = True  # Workers call a restore good without asking the planner.

    def attach(self, holds: Holds, retention: Retention) -> None:
        super().attach(holds, retention)
        self.longest = self.residency.longest_on_host()
        size = self.geometry.page_size
        windows = [c.window for c in self.geometry.components if c.window]
        self._lag = min([max(_BATCH_TOKENS, size), *(size + window - 1 for window in windows)])

    def due(self, request: Request) -> int:
        """Return the token by which a step must publish, as the engine may free pages after it."""
        answering = request.offered >= request.prompt_tokens // self.geometry.page_size
        return request.offered * self.geometry.page_size + answering * self._lag

    def targets(self, request: Request, read: ReadTables) -> PageTables:
        """Return the pages for the request's restore, which the engine must have allocated."""
        start, end = request.end, request.found.hit
        return self._read(read, start, self.geometry.first_pages_to_resume(end), end)

    def computed(self, request: Request, end: int, read: ReadTables) -> PageTables | None:
        """Return any tables to publish up to page `end`, and count those pages as offered."""
        radix, tip, last = self.residency.radix, request.hold.tip, min(end, self.longest)
        if end * self.geometry.page_size > (tokens := len(request.key.tokens)):
            raise InvalidArgumentError(f"{tokens} tokens do not fill {end} pages")
        pages = None
        # After a flush, what the request has computed may come from the old weights.
        if last > request.offered and not tip.dead:
            # If a page found no room or its backup failed, the engine may still have it.
            whole = radix.can_resume(tip, states=False)
            start = tip.end if whole else radix.lookup(request.key, last).hit
            tables = self._read(read, start, [start, *[last] * len(tip.parts[1:])], last).tables
            pages = PageTables(start, last, tables[: len(self.geometry.paged)])
        request.offered = max(request.offered, end)
        return pages

    def fill(
        self, hold: Hold, start: int, extra: Sequence[int], targets: PageTables | None
    ) -> list[Restore]:
        if targets is None:
            return []
        self.residency.radix.cut(hold.tip, start)
        parts = [part for part in reversed(hold.parts()) if part.node.start >= start]
        pages = {
            c: targets.tables[c][max(0, first - start) :] for c, first in enumerate(hold.starts)
        }
        return [self.residency.start_restore(hold, parts, pages)]

    def take(self, hold: Hold, key: Key, pages: PageTables) -> None:
        edges = {pages.end}  # In each node, the engine has all of a component's pages or none.
        for table in pages.tables[1:]:
            runs = (len([*run]) for _, run in groupby(table.tolist(), bool))
            edges.update(pages.start + length for length in accumulate(runs))
        for node in self.holds.grow(hold, key, edges):
            if not (full := node.parts[FULL]).resident:
                self.residency.save(full, pages.of(full), needed=True)
            if not full.resident:
                return self.holds.retreat(hold)
        return None

    def take_state(self, request: Request, part: Part, slot: Handles) -> bool:
        if part.resident:
            return False
        self.residency.save(part, slot, needed=request.hold.hints.keep)
        return part.resident

    def published(self, request: Request, pages: PageTables) -> None:
        """Back up the last window and its slack each time, because the request may end here, and by
        then the engine has freed the slack. They become SPARE as the request goes on."""
        hold, resume = request.hold, self.retention.for_end(request.end)
        firsts = self.geometry.first_pages_to_resume(resume.first)
        for c in self.geometry.paged:
            self.residency.radix.cut(hold.tip, max(firsts[c], pages.start))
        nodes = list(hold.tip.ancestry(pages.start))[::-1]
        parts = [node.parts[c] for c in self.geometry.windows for node in nodes]
        for needed in (True, False):
            for part in parts:
                wanted = (part.kept or part.node.start >= firsts[part.component]) == needed
                if (
                    wanted
                    and part.host is None
                    and (ours := pages.of(part)) is not None
                    and ours[0]
                ):
                    self.residency.save(part, ours, needed=needed)
        self.holds.slide(hold, firsts, exactly=True)

    def _read(self, read: ReadTables, start: int, firsts: Sequence[int], end: int) -> PageTables:
        """Read the tables, and refuse any that lacks a page from `firsts[c]` on."""
        tables = read(start, end)
        if len(tables) != len(firsts):
            raise InvalidArgumentError(f"expected {len(firsts)} page tables, got {len(tables)}")
        for component, table, first in zip(self.geometry.components, tables, firsts, strict=True):
            least = min(table[max(0, first - start) :].tolist(), default=1)
            if len(table) != end - start or (component.buffers and least <= 0):
                raise InvalidArgumentError(
                    f"the {component.name!r} table needs the entries {start} to {end}, with a "
                    f"page in each from entry {max(first, start)}"
                )
        return PageTables(start, end, tables)
