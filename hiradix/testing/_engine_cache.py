"""A model of SGLang's requests and tables, joined to the real front end on a testbed's pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from hiradix._base.errors import CopyError, HiradixError, Violation
from hiradix._base.keys import Key, Media, Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Handles
from hiradix._base.stats import Match
from hiradix._planner.frontends.engine.requests import EngineRequests
from hiradix._planner.frontends.engine.storage import PREFETCH_POLICIES
from hiradix._planner.frontends.waiting import Patience
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.recording.setting import USUAL_CHUNK
from hiradix._planner.request import Request
from hiradix._runtime.engine_device import EngineDevice
from hiradix._runtime.pipeline import StageRuntime
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix._runtime.streams import Streams
from hiradix.testing._allocator import ServerPages
from hiradix.testing._internals import Internals
from hiradix.testing._model import Array, Client
from hiradix.testing._testbed import Testbed

# With bigrams, the first token and its media stand for each of the oracle's adapters.
_FIRST: dict[object, tuple[int, tuple[Media, ...]]] = {
    None: (7, ()),
    "x": (7 + (1 << 32), ()),
    b"x": (7, (Media(0, "cat"),)),
}


@dataclass(eq=False)
class RowClient(Client):
    """A request whose `row` lists its FULL pages, which the translation maps to its SWA pages.

    It has three slots of each state component. Its first forward copies the tree's `sources`.
    Each forward updates its `working` slots, and may leave a snapshot in its `tracking` slots.
    """

    request: Request
    row: list[int]
    locked: bool
    protected: int
    """How many pages of the row are the tree's. Those after them are the request's own."""
    freed: list[int]
    """For each window, the token up to which the request has freed its own pages."""
    as_read: Array = field(init=False, repr=False)
    """By component, the pages that the request's running forward reads."""
    finished: bool = False
    sources: list[int] = field(default_factory=list)
    working: list[int] = field(default_factory=list)
    tracking: list[int] = field(default_factory=list)
    tracked: int = 0
    """The tokens whose state was last known to be in the tracking slots, if any."""
    wanted: int = 0
    """The tokens after which the cache wants its next snapshot, if any."""
    reached: int = 0
    """The token up to which the request's last forward was launched."""

    @property
    def resuming(self) -> bool:
        return 0 < len(self.tokens) == self.hit

    @property
    def error(self) -> HiradixError | None:
        return self.request.hold.tip.error if self.locked else None


class ServerTables:
    """The `RequestRows` and the `SnapshotSlots` through which the front end reaches a client."""

    alternates = False

    def __init__(self, bed: Testbed, pages: ServerPages) -> None:
        self._bed, self._pages, self._states = bed, pages, bed.setup.geometry.states
        self.answer_grid = (1 + bed.setup.pages[0] // 2 % 3) * bed.setup.layout.page_size

    def pages(self, row: RowClient, component: int, start: int, end: int) -> torch.Tensor:
        return torch.from_numpy(self._pages.translation[component, row.row[start:end]])

    def pages_as_read(self, row: RowClient, component: int, start: int, end: int) -> torch.Tensor:
        return self._bed.upload(row.as_read[component, start:end].copy())

    def replace(self, row: RowClient, start: int, end: int, full: torch.Tensor) -> None:
        row.row[start:end] = full.tolist()

    def protect(self, row: RowClient, end: int) -> None:
        row.protected = end

    def last(self, row: RowClient, most_tokens: int) -> tuple[int, int]:
        return row.tracked, row.reached

    def slots(self, row: RowClient) -> Sequence[torch.Tensor]:
        return [torch.from_numpy(np.array([slot])) for slot in row.tracking]

    def give_up(self, row: RowClient) -> None:
        row.tracking, row.tracked = [] if row.finished else self.take_slots(), 0

    def take_slots(self) -> list[int]:
        return [self._pages.take(c, 1)[0] for c in self._states]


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
        self._pages = EnginePages(allocator, len(setup.pages), torch.device("cpu"))
        bed.pages_of = self._resolve
        self.tables = tables = ServerTables(bed, allocator)
        # Half of the setups have a limit on a prefill chunk.
        chunk = setup.pages[FULL] % 2 * 2 * self._size
        make: Any = partial(Runtime, pack=setup.pack)
        if setup.pipeline:
            make = partial(StageRuntime, lag=1 + setup.pages[FULL] % 6, stage=group)
        self.runtime: Runtime[EngineOwner] = make(
            bed.server_pools(),
            EngineOwner(self._pages, chunk, tables.answer_grid),
            setup.host_bytes,
            verify=setup.verify,
            eviction=setup.eviction,
            group=group,
            resolve=lambda component, handles: bed.upload(self._resolve(component, handles)),
            copy_engine=bed.attach,
        )
        self.runtime.start_recording(trace, "sglang", chunk or USUAL_CHUNK)
        super().__init__(self.runtime.planner, [bed])
        self.streams = Streams(self.runtime, None, setup.layout.layers[-1] + 1)
        device = EngineDevice(
            self.runtime, self._pages, tables, self.streams, lambda p: bed.upload(p.numpy())
        )
        self.stops: list[CopyError] = []
        """The errors for which SGLang would have stopped."""
        slots = tables if setup.geometry.states else None
        self.requests = EngineRequests(self.runtime, device, slots, self.stops.append)
        if setup.span:
            self.requests.storage.policy = list(PREFETCH_POLICIES)[setup.pages[FULL] // 2 % 3]
            self.attach_storage()

    def query(self, prompt: list[int], namespace: Namespace) -> tuple[Key, int]:
        """Return a prompt's key, and the most of its tokens that a hit may have."""
        key = self._key(prompt, namespace)
        return key, len(prompt) - 1 + key.lookahead

    def hit_of(self, request: Request) -> Match:
        return Match(request.found.hit * self._size, request.found.device_hit * self._size)

    def match(self, prompt: list[int], namespace: Namespace) -> Match:
        return self.hit_of(self.requests.match(*self.query(prompt, namespace)))

    def announce(self, prompt: list[int], namespace: Namespace) -> None:
        self.requests.expect(self._key(prompt, namespace))

    def attach_storage(self) -> None:
        self.runtime.attach_storage(self._bed.storage(), 1 + self._bed.setup.identical)
        self.requests.storage.attached(Patience(prefetch_threshold=0))
        self.turn_storage_on()

    def turn_storage_on(self) -> None:
        self.requests.storage.turn_on(lambda: self._bed.shelf.model)

    def restore(self, request: Request, after_wait: Callable[[], None]) -> bool:
        poll = self.requests.poll

        def watched(wait: bool) -> None:
            self.runtime.finish_storage()  # A real store goes on working during the wait.
            poll(wait=wait)
            after_wait()

        with mock.patch.object(self.requests, "poll", watched):
            return self.requests.restore(request)

    def row_of(self, request: Request) -> list[int]:
        """Return the FULL pages of a locked hit."""
        return list(self._resolve(FULL, request.hold.full_pages()).tolist())

    def checkpoint(self, client: RowClient) -> None:
        tokens = client.tokens
        if self._bed.setup.bigrams:
            tokens = [_FIRST[client.namespace.adapter][0], *tokens]
        self.requests.checkpoint(
            client.request, client, tokens, len(tokens), client.freed, client.finished
        )

    def evict_device(self, tokens: int | None, component: str) -> None:
        wanted, c = [0] * len(self._layout.components), self._layout.index(component)
        wanted[c] = self._pages.capacity(c) * self._size if tokens is None else tokens
        self.requests.evict(wanted)

    def backup(self) -> None:
        self.requests.back_up()

    def poll(self) -> list[Violation]:
        return self.requests.poll()

    def verdict(self) -> list[Violation]:
        return self.requests.poll(checks=True)

    def synchronize(self) -> list[Violation]:
        self.runtime.finish_storage()
        return self.requests.poll(wait=True)

    def flush(self) -> None:
        self.requests.reset()
        self.router.clear()

    def close(self) -> None:
        self.runtime.stop_recording()
        self.runtime.close()

    def _key(self, prompt: list[int], namespace: Namespace) -> Key:
        """With bigrams, the oracle's token at a position is the next one of the sequence.

        As in a server, the prompt's last position has no name until its forward has given a token.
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
