"""A model of vLLM's pool of blocks and of its requests, for the real front end to ask."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from hiradix._base.errors import HiradixError
from hiradix._base.keys import Key, Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import CopyPlan
from hiradix._planner.frontends.host_only.server import ServerCache, ServerRequest, StateBlocks
from hiradix.testing._allocator import ServerPages
from hiradix.testing._setups import alike_components
from hiradix.testing._testbed import POISON, Testbed


class BlockRequest(ServerRequest):
    """`blocks` has a table for each component, with 0 for a block that was freed."""

    def __init__(
        self, name: Hashable, prompt: list[int], space: Namespace, pool: BlockPool
    ) -> None:
        super().__init__(name, Key(np.array(prompt, np.int64), space))
        self.media, self._pool = [item.identity for item in space.media], pool
        self.known, self.blocks = prompt, [list[int]() for _ in pool.setup.pages]
        self.states_at: Sequence[int] = ()
        """The lengths after which its tables have a state, once the step has run."""
        self.times_preempted, self.loading = 0, False
        self.error: HiradixError | None = None
        """Why its load has failed."""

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
    """Components that lie over the same memory take their blocks from one pool.

    It keeps the blocks of `ended` requests, and reuses them as soon as it has called them cold.
    """

    def __init__(self, beds: Sequence[Testbed]) -> None:
        self._beds, self.setup, self._pages = beds, beds[0].setup, ServerPages(beds)
        self.pool_of = {c: some[0] for some in alike_components(self.setup) for c in some}
        self.pages = self.setup.queues << 30
        self.ended: dict[BlockRequest, bool] = {}
        """Whether each has been called cold. The oldest comes first."""
        self.aborted: list[BlockRequest] = []
        """Requests that have ended under their load, whose blocks wait for it."""
        self.retained = 0

    def make_room(self, counts: Sequence[int]) -> bool:
        """Whether each component can now `take` so many blocks."""
        needs: Counter[int] = Counter()
        for component, count in enumerate(counts):
            needs[self.pool_of[component]] += count
        wanted = [needs[c] for c in range(len(counts))]
        for request, is_cold in list(self.ended.items()):
            if is_cold or not self._pages.has_room(wanted):
                self.free(request)
        return self._pages.has_room(wanted)

    def take(self, component: int, count: int) -> list[int]:
        return self._pages.take(self.pool_of[component], count)

    def share(self, component: int, blocks: list[int]) -> list[int]:
        return self._pages.share(self.pool_of[component], blocks)

    def give(self, component: int, blocks: Iterable[int]) -> None:
        self._pages.give(self.pool_of[component], blocks)

    def free(self, request: BlockRequest) -> None:
        self.ended.pop(request, None)
        for component, table in enumerate(request.blocks):
            self.give(component, table)
        request.blocks = [[] for _ in request.blocks]

    def free_blocks(self, component: int) -> Sequence[int]:
        """Those of the pool that is named after the component."""
        return self._pages.unused[component] if self.pool_of[component] == component else ()

    def overwrite_free_blocks(self) -> None:
        """As vLLM does when it zeroes blocks, which waits for no backup."""
        for c, component in enumerate(self.setup.layout.components):
            blocks = np.array(self.free_blocks(c), np.int64)
            for bed in self._beds:
                for buffer in component.buffers:
                    bed.as_bytes(bed.pool(buffer)).index_fill_(0, bed.upload(blocks), POISON)

    def coldest(self) -> list[int]:
        self.ended = dict.fromkeys(self.ended, True)
        return [block for request in self.ended for block in request.blocks[FULL]]

    def retain(self, backup: CopyPlan) -> Callable[[], None]:
        sources = [(c, self.share(c, blocks.tolist())) for c, blocks, _ in backup.transfers]
        self.retained += 1

        def let_go() -> None:
            self.retained -= 1
            for component, blocks in sources:
                self.give(component, blocks)

        return let_go

    def watch(self, backup: CopyPlan) -> Callable[[], bool]:
        keepers = set(self.ended)
        return lambda: not keepers <= self.ended.keys()

    def forget(self, running: Sequence[ServerRequest] = ()) -> None:
        for request in list(self.ended):
            self.free(request)
