"""A model of vLLM's pool of blocks and of its requests, for the real front end to ask."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from hiradix._base.errors import HiradixError
from hiradix._base.keys import Key, Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import CopyPlan
from hiradix._planner.frontends.host_only.server import ServerCache, ServerRequest, StateBlocks
from hiradix.testing._allocator import ServerPages
from hiradix.testing._testbed import Testbed


class BlockRequest(ServerRequest):
    """A request of vLLM's. Its `blocks` have a table for each component, with 0 for a freed one."""

    def __init__(
        self, name: Hashable, prompt: list[int], space: Namespace, pool: BlockPool
    ) -> None:
        super().__init__(name, Key(np.array(prompt, np.int64), space))
        self.media, self._pool = [item.identity for item in space.media], pool
        self.known, self.blocks = prompt, [list[int]() for _ in pool.setup.pages]
        self.states_at: Sequence[int] = ()
        """The lengths after which the request's tables have a state, once the step has run."""
        self.times_preempted, self.loading = 0, False
        self.error: HiradixError | None = None
        """Why the request's load has failed, if it has."""

    def tables(self, start: int, end: int) -> list[list[int]]:
        """A component without buffers has no blocks in vLLM."""
        pairs = zip(self.blocks, self._pool.setup.layout.components, strict=True)
        return [[block * bool(c.buffers) for block in table[start:end]] for table, c in pairs]

    def cached(self, component: int, start: int, end: int) -> list[int]:
        kept = self.blocks[component][start:end] if self in self._pool.ended else []
        return kept + [0] * (end - start - len(kept))

    def catch_up(self) -> None:
        self.key.extend(self.known[len(self.key.tokens) :])

    def has_kv(self) -> bool:
        return any(map(any, self.blocks))

    def state_blocks(self, page: int) -> StateBlocks:
        states = self._pool.setup.geometry.states
        return {c: block for c in states for block in self.blocks[c][page - 1 : page] if block}

    def holds_state(self, page: int, blocks: StateBlocks) -> bool:
        at_its_end = page * self._pool.setup.layout.page_size in self.states_at
        return at_its_end and bool(blocks) and blocks == self.state_blocks(page)

    def load_ended(self, end: int, error: HiradixError | None) -> None:
        self.loading, self.error = False, error
        if self in self._pool.aborted:
            self._pool.aborted.remove(self)
            self._pool.free(self)


class BlockPool(ServerCache):
    """vLLM's pool of blocks, which all components that lie over the same memory share.

    It keeps the blocks of `ended` requests, and reuses them as soon as it has called them cold.
    """

    def __init__(self, beds: Sequence[Testbed]) -> None:
        self.setup, self.allocator = beds[0].setup, ServerPages(beds)
        self.pages = self.setup.queues << 30
        self.ended: dict[BlockRequest, bool] = {}
        """For each ended request, oldest first, whether its blocks have been called cold."""
        self.aborted: list[BlockRequest] = []
        """Requests that have ended under their load, whose blocks wait for it."""
        self.retained = 0

    def make_room(self, counts: Sequence[int]) -> bool:
        """Free ended requests' blocks, and return whether each component has so many free."""
        for request, is_cold in list(self.ended.items()):
            if is_cold or not self.allocator.has_room(counts):
                self.free(request)
        return self.allocator.has_room(counts)

    def free(self, request: BlockRequest) -> None:
        self.ended.pop(request, None)
        for component, table in enumerate(request.blocks):
            self.allocator.give(component, table)
        request.blocks = [[] for _ in request.blocks]

    def coldest(self) -> list[int]:
        self.ended = dict.fromkeys(self.ended, True)
        return [block for request in self.ended for block in request.blocks[FULL]]

    def retain(self, backup: CopyPlan) -> Callable[[], None]:
        sources = [(c, self.allocator.share(c, ours.tolist())) for c, ours, _ in backup.transfers]
        self.retained += 1

        def let_go() -> None:
            self.retained -= 1
            for component, blocks in sources:
                self.allocator.give(component, blocks)

        return let_go

    def watch(self, backup: CopyPlan) -> Callable[[], bool]:
        keepers = set(self.ended)
        return lambda: not keepers <= self.ended.keys()

    def forget(self) -> None:
        for request in list(self.ended):
            self.free(request)
