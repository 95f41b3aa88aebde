"""Shows the planner one component for groups that differ only in their block tables.

vLLM splits layers of one kind into groups, five of them for Gemma-3's windows, and planning costs
time for each component. These groups lie over the same memory, so one group's tensors reach the
blocks of all. A host page of the bundle is a page of each group, side by side:

    planner    |     page 7      |     page 8      |
    worker     | a7 | b7  | c7   | a8 | b8  | c8   |     all copied as pages of the group a
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hiradix._base.layout import Component, Layout
from hiradix._base.plans.copies import CopyPlan, Extent, Handles, Transfer
from hiradix._base.plans.host_pages import PageFormat, shared, sharers_of
from hiradix._base.plans.objects import MARK
from hiradix._base.plans.storage import HostPages, Search, StoragePlan
from hiradix.integrations.vllm._block_map import BlockMap


class Bundles:
    """`members` has the block map's components for each of the planner's, which are in `layout`."""

    def __init__(self, block_map: BlockMap) -> None:
        self.block_map, self.layout = block_map, block_map.layout
        self.members: list[list[int]] = []
        for alike in block_map.alike:
            self.members += [alike] if self._divides(alike) else [[c] for c in alike]
        if len(self.members) < len(self.layout.components):
            self.layout = self._layout_of(self.members)
        else:
            self.members.sort()  # The block map's layout, which may be padded, has this order.

    def in_members(
        self, component: int, extents: Sequence[Extent]
    ) -> tuple[int, tuple[Extent, ...]]:
        """The planner's host pages as those of a worker's component."""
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
        layout = self.block_map.layout
        return shared(
            Layout(list(map(self._bundle, bundles)), layout.page_size), sharers_of(layout)
        )

    def _bundle(self, members: Sequence[int]) -> Component:
        components = [self.block_map.layout.components[c] for c in members]
        return replace(components[0], buffers=[b for c in components for b in c.buffers])

    def _divides(self, members: Sequence[int]) -> bool:
        """Small pages are rounded up, so that several take more than one of their total size."""
        if len(members) == 1:
            return True
        one = PageFormat.of(self.block_map.layout)[members[0]]
        bundle = PageFormat.of(self._layout_of([members]))[-1]
        return (bundle.slice_bytes, bundle.kinds) == (len(members) * one.slice_bytes, one.kinds)


class Blocks:
    """A request's blocks in each group. The planner knows a page by its position, from 1."""

    def __init__(self, bundles: Bundles, blocks: Sequence[Sequence[Any]]) -> None:
        self._block_map, self._members, self._blocks = bundles.block_map, bundles.members, blocks
        self._first, self._in_members = 1, bundles.in_members
        self._pages: list[list[tuple[int, ...]]] = []
        """By component and from the position `_first`, the block of each member."""

    def read(self, start: int, end: int) -> list[Handles]:
        """The planner's tables for the pages [start, end)."""
        tables, self._first = self._block_map.tables(self._blocks, start, end), start + 1
        self._pages = [list(zip(*(tables[c] for c in m), strict=True)) for m in self._members]
        return [
            np.array([0 if 0 in page else at for at, page in enumerate(pages, start + 1)], np.int32)
            for pages in self._pages
        ]

    def read_state(self, component: int, page: int, blocks: Mapping[int, Any]) -> Handles:
        """The planner's slot for the state after `page` pages, which each group has in `blocks`."""
        groups = map(self._block_map.group_of, self._members[component])
        self._first, self._pages = page, [[] for _ in self._members]
        self._pages[component] = [tuple(blocks[group].block_id for group in groups)]
        return np.array([page], np.int32)

    def for_workers(self, plan: CopyPlan) -> CopyPlan:
        """The plan's pages are among those of the last `read` or `read_state`."""
        transfers = []
        for component, positions, extents in plan.transfers:
            (member, pieces), pages = self._in_members(component, extents), self._pages[component]
            blocks = [block for at in positions.tolist() for block in pages[at - self._first]]
            transfers.append(Transfer(member, np.array(blocks, np.int32), pieces))
        return plan._replace(transfers=tuple(transfers))
