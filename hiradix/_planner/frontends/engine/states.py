"""Moves recurrent states between the tree and the slots of a server's requests."""

from __future__ import annotations

from typing import Any

from hiradix._planner.frontends.engine.needs import DeviceCalls, SnapshotSlots
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.planner import Planner
from hiradix._planner.request import Request


class EngineStates:
    def __init__(
        self, planner: Planner[EngineOwner], device: DeviceCalls, slots: SnapshotSlots
    ) -> None:
        self._planner, self._owner = planner, planner.owner
        self._device, self._slots = device, slots
        self._components, self._size = planner.geometry.states, planner.geometry.page_size

    def next_wanted(self, request: Request, start: int) -> int | None:
        """The tokens after which a prefill from token `start` should leave its one snapshot."""
        snapshots, grid = request.snapshots, self._owner.grid
        if not request.admitted:
            snapshots = self._planner.retention.snapshots(request.prompt_tokens, request.found)
        for snapshot in snapshots:
            if (ahead := snapshot.page * self._size - start) >= grid:
                return start + ahead - ahead % grid  # A forward counts its grid from its start.
        return None

    def sources(self, request: Request) -> list[Any]:
        """The slots of the hit's states. The hold keeps them until the request's next slide."""
        slots = []
        for part in request.hold.tip.parts[self._components.start :]:
            assert part.device is not None
            restore = part.restore.id if part.restore else 0
            slots.append(self._device.read_state(part.component, part.device, restore))
        return slots

    def last_snapshot(self, request: Request, row: Any, most: int, finished: bool) -> int:
        """The page of the request's last snapshot if it is sound and within `most` tokens, or 0."""
        tokens, reached = self._slots.last(row, most)
        if tokens > most or tokens % self._size:
            return 0
        if finished and self._may_be_overwritten(request, tokens, reached):
            return 0
        return tokens // self._size

    def donate(self, request: Request, row: Any, page: int, finished: bool) -> None:
        """Give the tree the slots of that snapshot, unless the request could get no others."""
        pages = self._owner.pages
        if not (finished or all(map(self._owner.available, self._components))):
            return
        for c, slot in zip(self._components, self._slots.slots(row), strict=True):
            handle = self._device.take_state(c, request.key, page, slot)
            if not self._planner.snapshot(request, page, c, handle):
                pages.free(c, handle)
                pages.flush()
        if not finished:
            missing = [int(not pages.free_pages(c)) for c in self._components]
            self._owner.evict_tokens([0] * self._components.start + missing)
        self._slots.give_up(row)

    def _may_be_overwritten(self, request: Request, tokens: int, reached: int) -> bool:
        """A forward in flight, or one whose tokens were cut off, writes snapshots unannounced."""
        grid, prompt = self._slots.answer_grid, request.prompt_tokens + request.key.lookahead
        return reached // grid - max(tokens, prompt) // grid > self._slots.alternates
