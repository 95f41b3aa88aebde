"""A cache on a test bench. All that the machine knows of the cache's insides is in this file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._cache import PrefixCache
from hiradix._keys import Namespace
from hiradix._plans import CopyPlan, Direction, Extent, Handles
from hiradix._store.pools import Tensors
from hiradix._transfer.engine import Engine, Job, Memory
from hiradix.testing._engine import ManualEngine
from hiradix.testing._oracle import ABSENT, ON_DEVICE, ON_HOST
from hiradix.testing._setups import Setup

POISON = 0xFF  # NaN in every float type.


class Rig:
    """On the CPU: copies are held, and every read is judged at once."""

    name = "rig"
    on_cpu = True

    def __init__(self, setup: Setup) -> None:
        self.setup, layout = setup, setup.layout
        self.submitted = 0
        self.restored = [0] * len(setup.pages)
        self._backups: list[tuple[CopyPlan, Job]] = []
        self._views: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        names = [component.name for component in layout.components]
        tokens = {name: n * layout.page_size for name, n in zip(names, setup.pages, strict=True)}
        self.cache = PrefixCache(
            layout,
            device=setup.device,
            device_tokens=None if setup.adopt else tokens,
            pools=_interleaved_pools(setup) if setup.adopt else None,
            host_memory=setup.host_bytes,
            verify=setup.verify,
            pack=setup.pack,
            engine=self._attach,
        )
        requests = self.cache._context.requests
        self._planner, self._pages = requests.planner, requests.pages
        self.stats, self.stride = self._planner.stats, requests.stride
        self._freed = [set(range(1, count + 1)) for count in setup.pages]
        self._watch_frees()

    @property
    def failures(self) -> int:
        return self._manual.failures

    @property
    def failure_unseen(self) -> bool:
        """Whether a copy has failed, and the cache cannot know yet."""
        return self.failures > self.stats.failed_copies

    def submit(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        self.submitted += 1
        if plan.direction == "restore":
            for transfer in plan.transfers:
                self.restored[transfer.component] += len(transfer.handles)
        job = self._start(plan, after, streams)
        if plan.direction == "backup":
            self._backups.append((plan, job))
        return job

    def drain(self) -> None:
        self._manual.drain()

    def let_run(self, direction: Direction, copies: int, planes: int) -> None:
        """End up to `copies` of the direction, and move `planes` of the next."""
        pending = sum(plan.direction == direction for plan in self._manual.pending)
        for _ in range(min(copies, pending)):
            self._manual.complete_next(direction)
        if pending > copies:
            self._manual.advance(direction, planes)

    def fail(self, direction: Direction, pages: int) -> None:
        if any(plan.direction == direction for plan in self._manual.pending):
            self._manual.fail(direction, pages)

    def reject(self) -> None:
        self._manual.reject_next()

    @contextmanager
    def after_waits(self, call: Callable[[], None]) -> Iterator[None]:
        """Meanwhile, `call` runs whenever the cache has waited for its copies."""
        runtime: Any = self.cache._context.runtime
        poll = runtime.poll

        def watched(**waits: bool) -> object:
            found = poll(**waits)
            if waits.get("copies"):
                call()
            return found

        runtime.poll = watched
        try:
            yield
        finally:
            del runtime.poll

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array)

    def observe(self, judge: Callable[..., None], *tensors: torch.Tensor) -> None:
        """Show `judge`, as arrays, what the tensors hold at this point of the stream."""
        judge(*[tensor.numpy() for tensor in tensors])

    def settle(self) -> None:
        """Judge whatever `observe` has put off."""

    def pools(self, layer: int, component: str) -> list[torch.Tensor]:
        """As an engine that owns them has them: without a call that waits."""
        layout = self.setup.layout
        buffers = layout.components[layout.index(component)].buffers
        return [self._memory.pools.tensors[layer, b.name] for b in buffers if b.layer == layer]

    def as_bytes(self, pool: torch.Tensor) -> torch.Tensor:
        """A pool as (pages, rows, row bytes)."""
        if id(pool) not in self._views:
            self._views[id(pool)] = pool, pool.view(torch.uint8).view(*pool.shape[:2], -1)
        return self._views[id(pool)][1]

    def between_rules(self) -> None:
        """Poison the freed device pages.

        A page under backup may be freed at once, so its turn comes when that backup has ended.
        Until then only the cache's own writers touch it, which is what tests their fence.
        """
        if not any(self._freed):
            return
        self._backups = [(plan, job) for plan, job in self._backups if not job.done()]
        for c, freed in enumerate(self._freed):
            if freed:
                freed.intersection_update(self._pages.free_lists[c].contents().tolist())
                if ready := freed.difference(self._sources(c)):
                    freed -= ready
                    self._poison(self._memory.pools.raw[c], np.array(list(ready), np.int64))

    def tiers(self, tokens: Sequence[int], namespace: Namespace) -> list[str]:
        """For each component, where the tree has each page of `tokens`. It uses no tree code."""
        size = self.setup.layout.page_size
        data, width = np.array(tokens, np.int64).tobytes(), 8 * size

        def has(node: Any, page: int) -> bool:
            at = (page - node.start) * width
            if node.tokens[at : at + width] != data[page * width : (page + 1) * width]:
                return False
            return not (node.media or namespace.media) or (
                [m for m in node.media if m.position // size == page]
                == [m for m in namespace.media if m.position // size == page]
            )

        letters, page = [""] * len(self.setup.pages), 0
        node = self._planner.radix.roots.get((namespace.salt, namespace.adapter))
        while node is not None and page == node.end:
            node = next((child for child in node.children.values() if has(child, page)), None)
            if node is not None:
                while page < node.end and has(node, page):
                    page += 1
                for c, part in enumerate(node.parts):
                    off_device = ABSENT if part.host is None else ON_HOST
                    letter = off_device if part.device is None else ON_DEVICE
                    letters[c] += letter * (page - node.start)
        return letters

    def _attach(self, memory: Memory) -> Engine:
        self._memory = memory
        self._manual = ManualEngine(memory)
        return self

    def _start(
        self, plan: CopyPlan, after: Job | None, streams: Sequence[torch.cuda.Stream]
    ) -> Job:
        return self._manual.submit(plan, after, streams)

    def _poison(self, buffers: Sequence[torch.Tensor], pages: NDArray[np.int64]) -> None:
        for raw in buffers:
            raw.numpy()[pages] = POISON

    def _sources(self, component: int) -> Iterator[int]:
        for plan, _ in self._backups:
            for transfer in plan.transfers:
                if transfer.component == component:
                    yield from transfer.handles.tolist()

    def _watch_frees(self) -> None:
        pages: Any = self._pages
        arena: Any = self._planner.tiers.arena
        free, release = pages.free, arena.release

        def free_pages(component: int, handles: Handles) -> None:
            self._freed[component].update(handles.tolist())
            free(component, handles)

        def release_extents(extents: Iterable[Extent]) -> None:
            extents = tuple(extents)
            for extent in extents:  # No copy may touch a free host page, so there is no waiting.
                self._memory.host.view(extent).fill_(POISON)
            release(extents)

        pages.free, arena.release = free_pages, release_extents


def _interleaved_pools(setup: Setup) -> Tensors:
    layout, pools = setup.layout, {}
    for component, pages in zip(layout.components, setup.pages, strict=True):
        sizes = [layout.buffer_bytes(buffer) for buffer in component.buffers]
        *starts, width = accumulate((-(-size // 8) * 8 for size in sizes), initial=0)
        block = torch.full((pages + 1, width), POISON, dtype=torch.uint8, device=setup.device)
        for buffer, start, size in zip(component.buffers, starts, sizes, strict=True):
            typed = block[:, start : start + size].view(getattr(torch, buffer.dtype))
            shape = (layout.rows_per_page(buffer), *buffer.shape)
            pools[buffer.layer, buffer.name] = typed.unflatten(1, shape)
    return pools
