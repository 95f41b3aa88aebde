"""The host tier alone, for an engine that runs its own device cache."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hiradix._errors import InvalidArgumentError
from hiradix._keys import Key
from hiradix._layout import FULL, Layout
from hiradix._planner.copies import Piece
from hiradix._planner.planner import Planner, under_backup
from hiradix._plans import ArenaShape, CopyPlan, Handles
from hiradix._store.pages import OwnPages
from hiradix._tree.node import KEPT, Hold, Node, Part, Resume
from hiradix._tree.radix import Lookup

_BATCH_TOKENS = 256  # Generated tokens go to the host together, or each page would be a copy.

Tables: TypeAlias = Callable[[int, int], Sequence[Handles]]
"""The engine's pages for a request's pages [start, end), by component, and 0 where it has none."""


@dataclass(eq=False, slots=True)
class Run:
    """A request from its admission until it ends or is preempted.

    Its hold covers what has been saved: all of FULL, and the last windows with their slack.
    """

    key: Key
    hold: Hold
    prompt: int
    """The pages that it came with."""
    offered: int
    """The pages that the host had, or that `save` has been given."""
    due: int = 0
    """Call `save` with the step that reaches this token, as later the engine may free a page."""


class HostOnlyPlanner(Planner):
    """The engine leaves the pages of a plan alone until it has retired that plan."""

    def __init__(
        self,
        layout: Layout,
        shape: ArenaShape,
        submit: Callable[[CopyPlan], None],
        *,
        pack: bool = False,
    ) -> None:
        super().__init__(layout, OwnPages([0] * len(layout.components)), shape, submit, pack=pack)
        capacity, size = self.tiers.arena.capacity, layout.page_size
        self._longest = bisect_right(range(1, 1 << 31), capacity, key=self._size_of_prefix)
        """The longest prefix that fits with its windows. More would only flush the host."""
        reaches = [size + c.window - 1 for c in layout.components if c.window is not None]
        self._lag = min([max(_BATCH_TOKENS, size), *reaches])

    def match(self, key: Key, start: int) -> int | None:
        """The hit for an engine that has `start` pages, or None until a backup has been retired.

        The engine's workers tell it on their own that a restore has succeeded, so no restore
        may depend on a backup that can still fail or overflow.
        """
        found = self._find(key)
        if found.hit <= start:
            return start
        firsts = self._firsts(start, found.hit)
        unconfirmed = self.ledger.in_flight and any(under_backup(found, firsts))
        return None if unconfirmed else found.hit

    def begin(self, key: Key, *, again: bool = False) -> Run:
        """Hold the hit. A request that comes `again` says nothing about where others resume."""
        found, tokens = self._find(key), len(key.tokens)
        prompt = tokens // self.layout.page_size
        resumes = [Resume(found.hit, found.hit)]
        if not again:
            resumes = self.retention.for_prompt(tokens, found)
        if prompt > self._longest:
            resumes.append(Resume(self._longest, self._longest))
        hold = self._hold_hit(key, found, resumes)
        self.keep_windows(hold, found.hit - 1)
        return Run(key, hold, prompt, found.hit)

    def load(self, run: Run, start: int, tables: Tables) -> None:
        """Restore the hit of a run that has just begun, but for the engine's `start` pages."""
        tip = run.hold.tip
        if start >= tip.end or self.match(run.key, start) != tip.end:
            raise InvalidArgumentError(f"the host has no confirmed hit beyond page {start}")
        pages = self._read(tables, start, self._firsts(start, tip.end), tip.end)
        self.radix.cut(tip, start)
        copy = self.ledger.open("restore")
        copy.hold = self.hold_node(tip)
        pieces: list[Piece] = [
            (part.component, _pages_of(part, pages, start), part.host)
            for part in self.held_parts(copy.hold)
            if part.node.start >= start and part.host
        ]
        self.ledger.start(copy, pieces)

    def save(self, run: Run, end: int, tables: Tables) -> None:
        """Back up what the host wants of the run's first `end` pages, once they are computed."""
        size, old = self.layout.page_size, run.hold
        if end * size > len(run.key.tokens):
            raise InvalidArgumentError(f"{len(run.key.tokens)} tokens do not fill {end} pages")
        last = min(end, self._longest)
        # After a flush, what the run has computed may come from the old weights.
        if last > run.offered and not old.tip.dead:
            found = None if self._intact(old.tip) else self.radix.lookup(run.key, last)
            start = old.tip.end if found is None else found.hit
            firsts = [start if c == FULL else last for c in self.components]
            pages = self._read(tables, start, firsts, last)
            if found is not None:
                run.hold = self._hold_hit(run.key, found, old.resumes)
            self._save_full(run, pages, start, last)
            self._save_windows(run, pages, start)
            if found is not None:
                self.release(old)
        run.offered = max(run.offered, end)
        run.due = run.offered * size + (self._lag if run.offered >= run.prompt else 0)

    def end(self, run: Run) -> None:
        """Its next turn, or the run itself after a preemption, may resume at what it has saved."""
        self.finish(run.hold)
        self.release(run.hold)

    def _find(self, key: Key) -> Lookup:
        """`lookup`, but the engine decides which token ids are valid."""
        return self.radix.lookup(key, max(len(key.tokens) - 1, 0) // self.layout.page_size)

    def _hold_hit(self, key: Key, found: Lookup, resumes: list[Resume]) -> Hold:
        hold = self.hold(key, found.path, found.hit)
        hold.resumes = resumes
        return hold

    def _intact(self, tip: Node) -> bool:
        """If not, a page found no room or overflowed, and the engine may still have it."""
        return not tip.end or (
            tip.parts[FULL].resident
            and self.radix.resumable(tip.ancestry(), tip.end, floor=tip.end) == tip.end
        )

    def _save_full(self, run: Run, pages: Sequence[Handles], start: int, end: int) -> None:
        """Extend the hold as far as the host has room, in nodes whose pages the engine has."""
        hold, edges = run.hold, {end}
        for table in pages[1:]:
            edges.update((start + 1 + np.flatnonzero(np.diff(table > 0))).tolist())
        while (parent := hold.tip).end < end:
            node = self.radix.descend(parent, run.key, min(e for e in edges if e > parent.end))
            self.extend(hold, node)
            if not (full := node.parts[FULL]).resident:
                self._save_kept(full, _pages_of(full, pages, start))
                if not full.resident:
                    hold.tip = parent
                    for part in reversed(node.parts):
                        self._unlock(hold, part)
                    return
                parent.live_children += 1

    def _save_windows(self, run: Run, pages: Sequence[Handles], start: int) -> None:
        """Nobody knows where the run will end, and by then the engine has freed the slack. So
        the last window and its slack are always saved, and become spare as the run goes on."""
        hold = run.hold
        self.keep_windows(hold, start)
        if hold.tip.end < run.prompt:
            self.checkpoint(hold)
        resume = self.retention.for_end(hold.tip.end)
        firsts = self.layout.first_pages(resume.first * self.layout.page_size)
        for first in firsts:
            self.radix.cut(hold.tip, max(first, start))
        nodes = list(hold.tip.ancestry(start))[::-1]
        spare = []
        for part in (node.parts[c] for c in self.components[1:] for node in nodes):
            if part.host is None and (ours := _pages_of(part, pages, start))[0]:
                if part.kept or part.node.start >= firsts[part.component]:
                    self._save_kept(part, ours)
                else:
                    spare.append((part, ours))
        for part, ours in spare:
            if self.tiers.leaves_headroom(part):
                self.tiers.save(part, ours)
        self.slide(hold, firsts)

    def _save_kept(self, part: Part, pages: Handles) -> None:
        """Let the part displace older ones whatever its rank, but only if that can be enough."""
        if self.packing.size(part) <= self.tiers.arena.free + self._order.host.weight:
            rank, part.rank = part.rank, KEPT
            self.tiers.save(part, pages)
            part.rank = rank
            self._order.file(part)

    def _size_of_prefix(self, pages: int) -> int:
        firsts, strides = self._firsts(0, pages), self.packing.strides
        return sum((pages - p) * stride for p, stride in zip(firsts, strides, strict=True))

    def _firsts(self, start: int, end: int) -> list[int]:
        """Where each component's restore of pages [start, end) begins."""
        return [max(start, p) for p in self.layout.first_pages(end * self.layout.page_size)]

    def _read(
        self, tables: Tables, start: int, firsts: Sequence[int], end: int
    ) -> Sequence[Handles]:
        """The tables from `start`. Each must have a page in every entry from its first."""
        pages = tables(start, end)
        if len(pages) != len(firsts):
            raise InvalidArgumentError(f"expected {len(firsts)} page tables, got {len(pages)}")
        for component, table, first in zip(self.layout.components, pages, firsts, strict=True):
            if len(table) != end - start or (
                component.buffers and not (table[first - start :] > 0).all()
            ):
                raise InvalidArgumentError(
                    f"the {component.name!r} table needs the entries {start} to {end}, with a "
                    f"page in each from entry {first}"
                )
        return pages


def _pages_of(part: Part, tables: Sequence[Handles], start: int) -> Handles:
    return tables[part.component][part.node.start - start : part.node.end - start]
