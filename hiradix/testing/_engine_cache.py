"""The calls that the SGLang integration makes, in its order. Positions are in pages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from hiradix._errors import HiradixError, Violation
from hiradix._keys import Key, Namespace
from hiradix._layout import FULL
from hiradix._planner.driven import Driven, Prefix
from hiradix._planner.packing import UnconfirmedError
from hiradix._planner.planner import full_pages
from hiradix._plans import Handles
from hiradix._runtime import Runtime
from hiradix._stats import Match
from hiradix._store.slots import EnginePages
from hiradix._tree.node import Hold
from hiradix._verify.canary import Span
from hiradix.testing._allocator import ServerPages
from hiradix.testing._internals import Internals
from hiradix.testing._model import Array
from hiradix.testing._testbed import Testbed


@dataclass(eq=False)
class Place:
    """A request as the cache knows it. A miss has no hold until it runs."""

    prefix: Prefix
    match: Match
    hold: Hold | None = None

    @property
    def published(self) -> int:
        """The pages that are the tree's. Those after them are the request's own."""
        return self.prefix.end

    @property
    def error(self) -> HiradixError | None:
        return self.hold.tip.error if self.hold else None


class EngineCache(Internals):
    def __init__(
        self, bed: Testbed, allocator: ServerPages, group: dist.ProcessGroup | None
    ) -> None:
        setup, self._bed = bed.setup, bed
        self._layout, self._size = setup.layout, setup.layout.page_size
        self._pages = EnginePages(allocator, len(setup.pages), torch.device("cpu"))
        bed.pages_of = self._resolve
        self._runtime = Runtime(
            bed.server_pools(),
            self._pages,
            setup.host_bytes,
            verify=setup.verify,
            pack=setup.pack,
            group=group,
            resolve=lambda component, handles: bed.upload(self._resolve(component, handles)),
            engine=bed.attach,
        )
        super().__init__(self._runtime.planner, [bed])
        # Half of the setups have a limit on a prefill chunk.
        self._driven = Driven(self._planner, setup.pages[FULL] % 2 * 2 * self._size)
        self._fenced = 0

    def match(self, prompt: list[int], namespace: Namespace) -> Match:
        return self.find(prompt, namespace).match

    def find(self, prompt: list[int], namespace: Namespace) -> Place:
        prefix = self._driven.match(Key(np.array(prompt, np.int64), namespace), len(prompt) - 1)
        on_device = prefix.end * self._size
        return Place(prefix, Match(on_device + prefix.on_host * self._size, on_device))

    @contextmanager
    def considering(self, place: Place) -> Iterator[None]:
        """The scheduler locks the device's hit while it decides on a request."""
        hold = self._driven.lock(place.prefix) if place.published else None
        yield
        self._release(hold)

    def restore_pages(self, place: Place) -> list[int]:
        return [self._driven.restore_pages(place.prefix, c) for c in self._planner.components]

    def restore(self, place: Place, wait: Callable[[], None]) -> bool:
        """`wait` must end all copies."""
        try:
            with self._pages.batched():
                restored = self._driven.restore(place.prefix)
        except UnconfirmedError:
            wait()
            return self.restore(place, wait)
        self._fence()
        return restored

    def lock(self, place: Place) -> list[int]:
        """Returns the FULL pages of the hit."""
        if not place.published:
            return []
        place.hold = self._driven.lock(place.prefix)
        return list(self._resolve(FULL, full_pages(place.hold.tip)).tolist())

    def evict(self, tokens: Sequence[int]) -> None:
        with self._pages.batched():
            self._driven.evict(tokens)
        self._fence()

    def admit(self, place: Place) -> None:
        """With each prefill chunk."""
        place.hold = place.hold or self._driven.lock(place.prefix)
        self._driven.admit(place.prefix, place.hold)

    def restore_waiter(self) -> Callable[[int | None], None]:
        """Orders a forward that is planned now after the restores, for one layer or for all."""
        restore = self._driven.last_restore
        return lambda layer: self._runtime.executor.wait(restore, 0, layer)

    def verify(self, place: Place, tables: Sequence[Array]) -> None:
        """Have the canary check the held pages in a prefill's tables."""
        canary, hold = self._runtime.canary, place.hold
        if canary is None or hold is None or place.error is not None:
            return
        self.restore_waiter()(None)
        for c, first in enumerate(hold.starts):
            middle = max(first, hold.checked)
            for read_bytes, start, end in ((False, first, middle), (True, middle, hold.tip.end)):
                if start < end:
                    spans = [Span(place.prefix.key, hold.tip, start, end)]
                    pages = self._bed.upload(tables[c][start:end].copy())
                    canary.check(c, spans, pages, read_bytes=read_bytes)
        hold.checked = hold.tip.end

    def publish(self, place: Place, tokens: list[int], own: Sequence[Array]) -> list[int] | None:
        """Hand over the whole pages. Returns the FULL pages to use, if they are not `own`."""
        assert place.hold is not None
        key, end, canary = place.prefix.key, len(tokens) // self._size, self._runtime.canary
        key.extend(tokens[len(key.tokens) : end * self._size])
        if canary is not None:
            for c, pages in enumerate(own):
                if len(pages):
                    canary.seal(c, key, end - len(pages), self._bed.upload(pages))
        handles = [self._pages.adopt(c, torch.from_numpy(pages)) for c, pages in enumerate(own)]
        with self._pages.batched():
            shared = self._driven.publish(place.prefix, place.hold, handles)
        self._fence()
        return None if shared is None else list(self._resolve(FULL, shared).tolist())

    def slide(self, place: Place, tokens: int) -> None:
        assert place.hold is not None
        self._driven.slide(place.hold, tokens)
        self._fence()

    def release(self, place: Place, *, finished: bool) -> None:
        if finished and place.hold is not None:
            self._driven.finish(place.hold)
        self._release(place.hold)

    def evict_device(self, tokens: int | None, component: str) -> None:
        wanted, c = [0] * len(self._layout.components), self._layout.index(component)
        wanted[c] = self._pages.capacity(c) * self._size if tokens is None else tokens
        self.evict(wanted)

    def backup(self) -> None:
        self._driven.back_up()
        self._fence()

    def poll(self, *, copies: bool = False, checks: bool = False) -> list[Violation]:
        try:
            return self._runtime.poll(copies=copies, checks=checks)
        finally:
            self._fence()

    def verdict(self) -> list[Violation]:
        return self.poll(checks=True)

    def synchronize(self) -> list[Violation]:
        return self.poll(copies=True, checks=True)

    def flush(self) -> None:
        with self._pages.batched():
            self._planner.flush()

    def close(self) -> None:
        self._runtime.executor.close()

    def _resolve(self, component: int, handles: Handles) -> Array:
        return self._pages.resolve(component, handles).numpy()

    def _release(self, hold: Hold | None) -> None:
        if hold is not None:
            self._planner.release(hold)
            self._fence()

    def _fence(self) -> None:
        """Whatever writes a freed page next follows its backup."""
        if (fence := self._planner.ledger.fence) > self._fenced:
            self._fenced = fence
            self._runtime.executor.wait(0, fence)
