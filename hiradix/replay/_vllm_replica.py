"""Replays requests through vLLM's real front end, behind a model of its own device cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, Tokens
from hiradix._base.plans.copies import ArenaShape, CopyResult
from hiradix._base.plans.orders import CopyReport
from hiradix._base.plans.storage import StorageResult
from hiradix._planner.frontends.host_only.bundles import Bundles
from hiradix._planner.frontends.host_only.frontend import HostOnlyFrontend
from hiradix._planner.frontends.host_only.server import ServerRequest, StateBlocks
from hiradix._planner.frontends.waiting import Patience
from hiradix._planner.tree.node import Hints
from hiradix.replay._hashes import block_hashes
from hiradix.replay._replica import End, Overlaps, Replica
from hiradix.replay._setting import Sizes, VllmSetting
from hiradix.replay._storage import SizeStore
from hiradix.replay._vllm_pool import VllmPool


class _ReplayedRequest(ServerRequest):
    """A trace's request, whose step starts at the token `position`. Every block's id is 1."""

    def __init__(
        self, key: Key, answer: Tokens, hints: Hints, pool: VllmPool, geometry: Geometry
    ) -> None:
        super().__init__(object(), key, hints)
        self.hashes, self.position = block_hashes(key, answer, geometry.page_size), 0
        self._pool, self._geometry = pool, geometry

    def tables(self, start: int, end: int) -> Sequence[Sequence[int]]:
        """Returns block tables that have 0 where vLLM has freed a page that no step will read."""
        firsts = np.array(self._geometry.first_pages(self.position))
        return np.arange(start, end) >= firsts[:, None]  # type: ignore[return-value]

    def cached(self, component: int, start: int, end: int) -> list[int]:
        return self._pool.cached(component, self.hashes[start:end])

    def holds_state(self, page: int, blocks: StateBlocks) -> bool:
        return bool(blocks)


class VllmReplica(Replica):
    def __init__(
        self, setting: VllmSetting, sizes: Sizes, overlaps: Overlaps, store: SizeStore
    ) -> None:
        layout, shape = setting.layout, ArenaShape.for_budget(sizes.host_bytes)
        self._pool = pool = VllmPool(setting, sizes)
        self._frontend = HostOnlyFrontend(
            pool, Bundles(layout), shape, {0: ""}, pack=setting.pack, eviction=setting.eviction
        )
        super().__init__(self._frontend.planner, overlaps, store)
        self._geometry = self.planner.geometry
        self._state = dict.fromkeys(self._geometry.states, 1)
        # States can be saved only where a step ends on a page.
        whole_pages = max(1, sizes.chunk // layout.page_size) * layout.page_size
        self._chunk = whole_pages if self._state else sizes.chunk

    def flush(self) -> None:
        self._pool.forget()
        self._frontend.flush()

    def attach_storage(self, span: int, least_tokens: int) -> None:
        self._frontend.attach_storage(span, Patience(least_tokens))

    def _report(self, copies: Sequence[CopyResult], stored: Sequence[StorageResult]) -> None:
        self._frontend.retire(map(CopyReport, copies), stored)
        if not copies:
            self._end_step()

    def _run(self, key: Key, answer: Tokens, hints: Hints) -> tuple[int, End]:
        frontend, size, prompt = self._frontend, self._geometry.page_size, len(key.tokens)
        request = _ReplayedRequest(key, answer, hints, self._pool, self._geometry)
        local, shared = self._pool.match(request.hashes, prompt)
        frontend.arrive(request)
        self._wait_for_storage()
        while (external := frontend.match(request, local * size)) is None:
            self._wait_for_pages()
        stops = frontend.wanted_states(request) or []
        request.position = position = hit = local * size + external
        frontend.admit(request, external)
        self._end_step()
        ends = [shared, *(stop // size for stop in stops)]
        busy = self._pool.run(request.hashes, prompt, prompt + len(answer), hit // size, ends)
        while (start := position) < prompt:
            position = min(start + self._chunk, prompt, *(s for s in stops if s > start))
            self._pool.shows_coldest = position == prompt
            self._step(request, start, position, state=not position % size)
        if len(answer):
            self._wait_for_storage()
            key.extend(answer.tolist())
            while position < (last := len(key.tokens)):
                position = min(max(frontend.due(request), position + size), last)
                self._step(request, position - 1, position, state=position == last)
        return hit, partial(self._release, request, busy)

    def _step(self, request: _ReplayedRequest, start: int, end: int, *, state: bool) -> None:
        """Computes the tokens [start, end), and with `state` offers the last page's state."""
        self._retire_all()  # vLLM's workers report their copies with each step.
        request.position = start
        offered = {end // self._geometry.page_size: self._state} if state else {}
        self._frontend.advance(request, end, offered)
        self._end_step()

    def _release(self, request: _ReplayedRequest, busy: int) -> None:
        self._pool.busy -= busy
        self._frontend.finish(request, len(request.key.tokens))
        self._end_step()

    def _end_step(self) -> None:
        step = self._frontend.end_step(True)
        self._pool.shows_coldest = False
        self._in_flight += [order.plan.id for order in step.orders]
        self._storage_plans += step.storage
