"""The calls that the SGLang integration makes, in its order. Positions are in pages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist

from hiradix._base.errors import HiradixError, Violation
from hiradix._base.keys import Key, Media, Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Handles
from hiradix._base.stats import Match
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.recording.setting import USUAL_CHUNK
from hiradix._planner.request import PageTables, Request
from hiradix._runtime.canary import Span
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix._runtime.stages import StageRuntime
from hiradix._storage.executor import StorageExecutor
from hiradix.testing._allocator import ServerPages
from hiradix.testing._internals import Internals
from hiradix.testing._model import Array
from hiradix.testing._testbed import Testbed

_FIRST: dict[object, tuple[int, tuple[Media, ...]]] = {
    None: (7, ()),
    "x": (7 + (1 << 32), ()),
    b"x": (7, (Media(0, "cat"),)),
}


@dataclass(eq=False)
class Place:
    """A request as the cache knows it. A miss has no hold until it runs."""

    request: Request
    match: Match
    held: bool = False

    @property
    def published(self) -> int:
        """The pages that are the tree's. Those after them are the request's own."""
        return self.request.end

    @property
    def error(self) -> HiradixError | None:
        return self.request.hold.tip.error if self.held else None


class EngineCache(Internals):
    def __init__(
        self,
        bed: Testbed,
        allocator: ServerPages,
        group: dist.ProcessGroup | None,
        trace: Path | None,
    ) -> None:
        setup, self._bed = bed.setup, bed
        self._layout, self._size = setup.layout, setup.layout.page_size
        self._geometry = setup.geometry
        self._pages = EnginePages(allocator, len(setup.pages), torch.device("cpu"))
        bed.pages_of = self._resolve
        # Half of the setups have a limit on a prefill chunk.
        chunk = setup.pages[FULL] % 2 * 2 * self._size
        self.grid = (1 + setup.pages[FULL] // 2 % 3) * self._size
        """A forward can leave a state at the multiples of these tokens."""
        self._owner = EngineOwner(self._pages, chunk, self.grid)
        make: Any = partial(Runtime, pack=setup.pack)
        if setup.pipeline:
            make = partial(StageRuntime, lag=1 + setup.pages[FULL] % 6, stage=group)
        self._runtime: Runtime[EngineOwner] = make(
            bed.server_pools(),
            self._owner,
            setup.host_bytes,
            verify=setup.verify,
            eviction=setup.eviction,
            group=group,
            resolve=lambda component, handles: bed.upload(self._resolve(component, handles)),
            engine=bed.attach,
        )
        self._runtime.start_recording(trace, "sglang", chunk or USUAL_CHUNK)
        if setup.span:
            self._runtime.attach_storage(bed.storage(), 1 + setup.identical)
        super().__init__(self._runtime.planner, [bed])
        self._fenced = self._last_restore = 0
        self._planner.scope.on_exit.append(self._follow_fence)

    def match(self, prompt: list[int], namespace: Namespace) -> Match:
        return self.find(prompt, namespace).match

    def find(self, prompt: list[int], namespace: Namespace) -> Place:
        found = self._planner.match(key := self._key(prompt, namespace))
        match = Match(found.hit * self._size, found.device_hit * self._size)
        return Place(Request(key, found), match)

    @contextmanager
    def considering(self, place: Place) -> Iterator[None]:
        """The scheduler locks the device's hit while it decides on a request."""
        if held := place.published:
            self._planner.hold(place.request)
        yield
        if held:
            self._planner.release(place.request)

    def restore_pages(self, place: Place) -> list[int]:
        return [self._owner.restore_pages(place.request, c) for c in self._planner.components]

    def restore(self, place: Place, wait: Callable[[], None]) -> bool:
        """`wait` must end all copies."""
        self._planner.hold(request := place.request)
        while (refusal := self._planner.restore(request)) and refusal.copies:
            wait()
        self._last_restore = max(self._last_restore, request.hold.restore)
        self._planner.release(request)
        return not refusal

    def lock(self, place: Place) -> list[int]:
        """Returns the FULL pages of the hit."""
        if not place.published:
            return []
        self._hold(place)
        return list(self._resolve(FULL, place.request.hold.full_pages()).tolist())

    def sources(self, place: Place) -> list[int]:
        """The slots of the locked hit's states, which its first forward copies."""
        parts = place.request.hold.tip.parts
        handles = [(c, parts[c].device) for c in self._geometry.states if place.published]
        return [int(self._resolve(c, cast(Handles, handle))[0]) for c, handle in handles]

    def evict(self, tokens: Sequence[int]) -> None:
        self._owner.evict_tokens(tokens)

    def admit(self, place: Place) -> None:
        """With each prefill chunk."""
        self._hold(place)
        self._planner.admit(place.request)

    def restore_waiter(self) -> Callable[[int | None], None]:
        """Orders a forward that is planned now after the restores, for one layer or for all."""
        restore = self._last_restore
        return lambda layer: self._runtime.executor.wait(restore, 0, layer)

    def state_waiter(self, places: Sequence[Place]) -> Callable[[], None]:
        """Orders a forward after the copies of the states that these requests start from."""
        parts = [place.request.hold.tip.parts[c] for place in places for c in self._geometry.states]
        restore = max((part.restore.id for part in parts if part.restore), default=0)
        return lambda: self._runtime.executor.wait(restore, 0)

    def verify(self, place: Place, tables: Sequence[Array], *, resuming: bool) -> None:
        """Have the canary check the held pages in a prefill's tables, and the hit's states."""
        canary, request, hold = self._runtime.canary, place.request, place.request.hold
        if canary is None or not place.held or place.error is not None:
            return
        self.restore_waiter()(None)
        for c, first in enumerate(hold.starts[: None if resuming else len(self._geometry.paged)]):
            middle = max(first, request.checked)
            for read_bytes, start, end in ((False, first, middle), (True, middle, hold.tip.end)):
                if start < end:
                    spans = [Span(place.request.key, hold.tip, start, end)]
                    pages = self._bed.upload(tables[c][start:end].copy())
                    canary.check(c, spans, pages, read_bytes=read_bytes)
        request.checked = hold.tip.end

    def publish(self, place: Place, tokens: list[int], own: Sequence[Array]) -> list[int] | None:
        """Hand over the whole pages. Returns the FULL pages to use, if they are not `own`."""
        key, end, canary = place.request.key, len(tokens) // self._size, self._runtime.canary
        key.extend(tokens[len(key.tokens) : end * self._size])
        if canary is not None:
            for c, pages in enumerate(own):
                if len(pages):
                    canary.seal(c, key, end - len(pages), self._bed.upload(pages))
        handles = [self._pages.adopt(c, torch.from_numpy(pages)) for c, pages in enumerate(own)]
        start = place.published
        self._planner.publish(place.request, PageTables(start, end, handles))
        shared = place.request.hold.full_pages(start)
        same = np.array_equal(shared, handles[FULL])
        return None if same else list(self._resolve(FULL, shared).tolist())

    def wanted_snapshots(self, place: Place) -> list[int]:
        """In tokens. The later of two is the one to take."""
        snapshots = sorted(place.request.snapshots, key=lambda snapshot: snapshot.worth)
        return [snapshot.page * self._size for snapshot in snapshots]

    def snapshot(self, place: Place, tokens: int, slots: Sequence[int]) -> None:
        """Hand over the states after `tokens`. A slot that the tree does not want is freed."""
        page, canary = tokens // self._size, self._runtime.canary
        for c, slot in zip(self._geometry.states, slots, strict=True):
            if canary is not None:
                canary.seal(c, place.request.key, page - 1, self._bed.upload(np.array([slot])))
            handle = self._pages.adopt(c, torch.tensor([slot], device="cpu"))
            if not self._planner.snapshot(place.request, page, c, handle):
                self._pages.free(c, handle)
                self._pages.flush()

    def slide(self, place: Place, tokens: int) -> None:
        self._planner.slide(place.request, tokens)

    def release(self, place: Place, *, finished: bool) -> None:
        if place.held:
            if finished:
                self._planner.finish(place.request)
            self._planner.release(place.request)

    def evict_device(self, tokens: int | None, component: str) -> None:
        wanted, c = [0] * len(self._layout.components), self._layout.index(component)
        wanted[c] = self._pages.capacity(c) * self._size if tokens is None else tokens
        self.evict(wanted)

    def backup(self) -> None:
        self._owner.back_up()

    def poll(self, *, copies: bool = False, checks: bool = False) -> list[Violation]:
        return self._runtime.poll(copies=copies, checks=checks)

    def verdict(self) -> list[Violation]:
        return self.poll(checks=True)

    def synchronize(self) -> list[Violation]:
        self._runtime.finish_storage()
        return self.poll(copies=True, checks=True)

    def flush(self) -> None:
        self._planner.release_all()
        self._planner.flush()
        self.router.clear()

    def storage_executors(self) -> Sequence[StorageExecutor]:
        return [self._runtime.storage] if self._runtime.storage else []

    def close(self) -> None:
        self._runtime.stop_recording()
        self._runtime.detach_storage()
        self._runtime.executor.close()

    def _key(self, prompt: list[int], namespace: Namespace) -> Key:
        """With bigrams, the oracle's token at a position is the next one of the sequence.

        The sequence's first token, and media there, then stand for the oracle's adapter. As in a
        server, the prompt's last position has no name until its forward has given a token.
        """
        if not self._bed.setup.bigrams:
            return super()._key(prompt, namespace)
        first, media = _FIRST[namespace.adapter]
        media += tuple(Media(m.position + 1, m.identity) for m in namespace.media)
        sequence = np.array([first, *prompt[:-1]], np.int64)
        return Key(sequence, Namespace(namespace.salt, None, media), 1)

    def _root_of(self, namespace: Namespace) -> tuple[object, ...]:
        if not self._bed.setup.bigrams:
            return super()._root_of(namespace)
        first, media = _FIRST[namespace.adapter]
        return namespace.salt, None, np.int64(first).tobytes(), media

    def _resolve(self, component: int, handles: Handles) -> Array:
        return self._pages.resolve(component, handles).numpy()

    def _hold(self, place: Place) -> None:
        if not place.held:
            place.held = True
            self._planner.hold(place.request)

    def _follow_fence(self) -> None:
        """Whatever writes a freed page next follows its backup."""
        if (fence := self._planner.ledger.fence) > self._fenced:
            self._fenced = fence
            self._runtime.executor.wait(0, fence)
