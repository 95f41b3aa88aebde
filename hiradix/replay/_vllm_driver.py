"""The live host tier, behind a model of vLLM's own device cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, Tokens
from hiradix._base.layout import FULL, Layout
from hiradix._base.plans.copies import Handles
from hiradix._planner.owners.host_only import HostOnlyOwner
from hiradix._planner.owners.loans import Loans
from hiradix._planner.request import Request
from hiradix._planner.tree.node import Hints
from hiradix.replay._driver import Driver, End, Host
from hiradix.replay._hashes import block_hashes
from hiradix.replay._vllm_pool import VllmPool


class VllmDriver(Driver[HostOnlyOwner]):
    def __init__(self, layout: Layout, device: VllmPool, host: Host, chunk: int) -> None:
        super().__init__(layout, HostOnlyOwner(), host)
        self._device = device
        self._loans: Loans[Sequence[int]] = Loans(self.planner, device.pages)
        # States can be saved only where a step ends on a page.
        whole_pages = max(1, chunk // layout.page_size) * layout.page_size
        self._layout, self._chunk = layout, whole_pages if Geometry(layout).states else chunk

    def flush(self) -> None:
        self._device.flush()
        self._loans.forget()
        super().flush()

    def _run(self, key: Key, answer: Tokens, hints: Hints) -> tuple[int, End]:
        size, prompt = self._layout.page_size, len(key.tokens)
        local, shared = self._device.match(hashes := block_hashes(key, answer, size), prompt)
        request, hit = self._admit(key, hints, local)
        ends = [shared, *(snapshot.page for snapshot in request.snapshots)]
        busy = self._device.run(hashes, prompt, prompt + len(answer), hit // size, ends)
        stops, position = [snapshot.page * size for snapshot in request.snapshots], hit
        while (start := position) < prompt:
            position = min(start + self._chunk, prompt, *(s for s in stops if s > start))
            self._save(request, start, position, state=not position % size)
        self._reclaim()
        if len(answer):
            self._wait_for_storage()
            key.extend(answer.tolist())
            while position < (last := len(key.tokens)):
                due = max(self.planner.owner.due(request), position + size)
                position = min(due, last)
                self._save(request, position - 1, position, state=position == last)
        return hit, partial(self._release, request, hashes, busy)

    def _release(self, request: Request, hashes: Sequence[int], busy: int) -> None:
        self._device.busy -= busy
        self.planner.finish(request)
        self.planner.release(request)
        self._loans.lend(request, hashes, partial(self._device.entries, hashes))

    def _reclaim(self) -> None:
        for request, hashes, end in self._loans.reclaim(
            self._device.coldest() if self._loans else ()
        ):
            read = partial(self._device.tables, hashes)
            end = request.end + [*read(request.end, end)[FULL].tolist(), 0].index(0)
            if pages := self.planner.owner.computed(request, end, read):
                self.planner.publish(request, pages)

    def _admit(self, key: Key, hints: Hints, local: int) -> tuple[Request, int]:
        """The device has `local` pages. Also returns the hit of both tiers, in tokens."""
        planner = self.planner
        while planner.must_wait(request := Request(key, planner.match(key), hints, local)):
            self._wait_for_pages()
        found, hit = request.found, max(local, request.found.hit)
        tokens = hit * self._layout.page_size
        read = partial(self._tables, tokens)
        planner.restore(
            request, targets=planner.owner.targets(request, read) if hit > local else None
        )
        stored, seen = max(found.stored, hit), max(found.seen, hit)
        served = found._replace(device_hit=local, hit=hit, stored=stored, seen=seen)
        planner.admit(request, False, served)
        return request, tokens

    def _save(self, request: Request, start: int, end: int, *, state: bool) -> None:
        """After a step over the tokens [start, end)."""
        self.retire_all()  # vLLM's workers report their copies with each step.
        planner, page = self.planner, end // self._layout.page_size
        if pages := planner.owner.computed(request, page, partial(self._tables, start)):
            planner.publish(request, pages)
        for component in self.planner.geometry.states if state else ():
            planner.snapshot(request, page, component, np.ones(1, np.int32))

    def _tables(self, position: int, start: int, end: int) -> list[Handles]:
        """The server has freed the pages that the query at `position` does not read."""
        pages = np.arange(start, end)
        return [(pages >= first).astype(np.int32) for first in self._layout.first_pages(position)]
