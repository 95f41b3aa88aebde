"""Shows the planner one component for groups that differ only in their block tables.

vLLM splits layers of one kind into groups, five of them for Gemma-3's windows, and planning costs
time for each component. These groups lie over the same memory, so one group's tensors reach the
blocks of all. A host page of the bundle is a page of each group, side by side:

    planner    |     page 7      |     page 8      |
    worker     | a7 | b7  | c7   | a8 | b8  | c8   |     all copied as pages of the group a
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hiradix._base.layout import Component, Layout
from hiradix._base.plans.copies import CopyPlan, Extent, Handles, Transfer
from hiradix._base.plans.host_pages import PageFormat
from hiradix._base.plans.objects import MARK
from hiradix._base.plans.storage import HostPages, Search, StoragePlan
from hiradix._planner.frontends.host_only.server import StateBlocks


class Bundles:
    """Maps the workers' components to the planner's, which are in `layout`.

    Each list in `alike` has workers' components that lie over the same memory. `members[c]` lists
    the workers' components that form the planner's component c.
    """

    def __init__(self, of_workers: Layout, alike: Sequence[list[int]] = ()) -> None:
        self._of_workers = self.layout = of_workers
        self.components = range(len(of_workers.components))
        self.members: list[list[int]] = []
        for some in alike or [[c] for c in self.components]:
            self.members += [some] if self._divides(some) else [[c] for c in some]
        if len(self.members) < len(self.components):
            self.layout = self._layout_of(self.members)
        else:
            self.members.sort()  # The workers' layout, which may be padded, has this order.

    def in_members(
        self, component: int, extents: Sequence[Extent]
    ) -> tuple[int, tuple[Extent, ...]]:
        """Return the component's first member, and the host pages cut to that member's size."""
        n = len(members := self.members[component])
        return members[0], tuple(
            Extent(offset, count * n, stride // n, format_, spill, more // n)
            for offset, count, stride, format_, spill, more in extents
        )

    def for_workers(self, plan: StoragePlan) -> StoragePlan:
        if isinstance(plan, Search):
            return plan
        pages = [
            ours if ours.component == MARK else HostPages(ours.item, *self.in_members(*ours[1:]))
            for ours in plan.pages
        ]
        return replace(plan, pages=pages)

    def _layout_of(self, bundles: Sequence[Sequence[int]]) -> Layout:
        return replace(self._of_workers, components=list(map(self._bundle, bundles)))

    def _bundle(self, members: Sequence[int]) -> Component:
        components = [self._of_workers.components[c] for c in members]
        return replace(components[0], buffers=[b for c in components for b in c.buffers])

    def _divides(self, members: Sequence[int]) -> bool:
        """Whether a bundle's host page is just its members' pages, which rounding may prevent."""
        if len(members) == 1:
            return True
        one = PageFormat.of(self._of_workers)[members[0]]
        bundle = PageFormat.of(self._layout_of([members]))[-1]
        return (bundle.slice_bytes, bundle.kinds) == (len(members) * one.slice_bytes, one.kinds)


class BlockTables:
    """One request's blocks. The planner knows a page by its position, counted from 1.

    `read` gives the blocks of the pages [start, end) in each of the workers' components.
    """

    def __init__(
        self, bundles: Bundles, read: Callable[[int, int], Sequence[Sequence[int]]]
    ) -> None:
        self._bundles, self._read, self._first = bundles, read, 1
        self._blocks: dict[int, Handles] = {}
        """For the planner's components, the blocks by member and by page from `_first` on."""

    def read(self, start: int, end: int) -> list[Handles]:
        """Return the planner's tables for pages [start, end), with 0 where a member has none."""
        tables, self._first = self._read(start, end), start + 1
        self._blocks = {
            component: np.array([tables[c] for c in members], np.int32)
            for component, members in enumerate(self._bundles.members)
        }
        positions = np.arange(start + 1, end + 1, dtype=np.int32)
        return [positions[: ours.shape[1]] * ours.all(0) for ours in self._blocks.values()]

    def read_state(self, component: int, page: int, blocks: StateBlocks) -> Handles:
        """Return the planner's slot for the state after `page` pages, which is in these blocks."""
        ours = np.array([[blocks[c]] for c in self._bundles.members[component]], np.int32)
        self._first, self._blocks = page, {component: ours}
        return np.array([page], np.int32)

    def for_workers(self, plan: CopyPlan) -> CopyPlan:
        """Turn the plan's positions into blocks, as the last `read` or `read_state` found them."""
        transfers = []
        for component, positions, extents in plan.transfers:
            member, pieces = self._bundles.in_members(component, extents)
            blocks = self._blocks[component].T[positions - self._first]
            transfers.append(Transfer(member, blocks.ravel(), pieces))
        return plan._replace(transfers=tuple(transfers))
