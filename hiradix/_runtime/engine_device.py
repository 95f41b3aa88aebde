"""Moves pages and states between a server's requests and the tree, and has the canary tag them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Handles
from hiradix._planner.request import PageTables, Request
from hiradix._runtime.canary import Stretch
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix._runtime.streams import Streams


class RequestRows(Protocol):
    """The server's table of each request's pages. `row` is its own record of the request."""

    def pages(self, row: Any, component: int, start: int, end: int) -> torch.Tensor:
        """A new tensor of the request's pages."""

    def pages_as_read(self, row: Any, component: int, start: int, end: int) -> torch.Tensor:
        """The pages that attention will read, with 0 for any that it would not read whole."""

    def replace(self, row: Any, start: int, end: int, full: torch.Tensor) -> None:
        """Make the request read these FULL pages instead of its own."""

    def protect(self, row: Any, end: int) -> None:
        """The pages before `end` are now the tree's, so the server must not free them."""


class EngineDevice:
    """The front end's `DeviceCalls`. `to_pools` uploads page numbers if they are on the CPU."""

    def __init__(
        self,
        runtime: Runtime[Any],
        pages: EnginePages,
        rows: RequestRows,
        streams: Streams,
        to_pools: Callable[[torch.Tensor], torch.Tensor] = lambda pages: pages,
    ) -> None:
        self._pages, self._rows, self._streams = pages, rows, streams
        self._executor, self._canary, self._to_pools = runtime.executor, runtime.canary, to_pools
        self._paged = Geometry(runtime.pools.layout).paged
        self.verifies = runtime.canary is not None

    def after_backup(self, backup: int) -> None:
        self._executor.wait(0, backup)

    def take(self, row: Any, key: Key, starts: Sequence[int], end: int) -> PageTables:
        """Handles for the request's pages of each component, from `starts[component]` to `end`."""
        if self._canary is not None:
            self._streams.after_forward()  # With overlap, these pages may still be being written.
        handles = [
            self._adopt(c, key, start, self._rows.pages(row, c, start, end))
            for c, start in enumerate(starts)
        ]
        return PageTables(starts[FULL], end, handles)

    def share(self, row: Any, own: PageTables, full: Handles) -> None:
        """Make a request that has published its `own` pages go on with the tree's `full` ones."""
        if not np.array_equal(full, own.tables[FULL]):
            self._rows.replace(row, own.start, own.end, self._pages.resolve(FULL, full))
        self._rows.protect(row, own.end)

    def take_state(self, component: int, key: Key, page: int, slot: torch.Tensor) -> Handles:
        """A handle for the slot that has the state after `page` pages."""
        if self._canary is not None:
            self._streams.after_forward()  # With overlap, a chunk may still be writing it.
        return self._adopt(component, key, page - 1, slot)

    def read_state(self, component: int, handle: Handles, restore: int) -> torch.Tensor:
        """The slot of a state that the next forward copies, once `restore` has written it."""
        self._streams.before_next_forward(restore)
        return self._pages.resolve(component, handle)

    def check(
        self, row: Any, request: Request, sources: Sequence[torch.Tensor], restore: int
    ) -> None:
        """Check the states in `sources`, the tags of all held pages, and the bytes of new ones."""
        assert self._canary is not None
        key, tip, paged = request.key, request.hold.tip, self._paged
        self._streams.after_restore(restore)
        for c, source in enumerate(sources, len(paged)):
            self._canary.check(
                c, [Stretch(key, tip, tip.end - 1, tip.end)], source, read_bytes=True
            )
        for c in paged:
            middle = max(first := request.hold.starts[c], request.checked)
            for read_bytes, start, end in ((False, first, middle), (True, middle, tip.end)):
                if start < end:
                    pages = self._rows.pages_as_read(row, c, start, end)
                    stretches = [Stretch(key, tip, start, end)]
                    self._canary.check(c, stretches, pages, read_bytes=read_bytes)
        request.checked = tip.end

    def _adopt(self, component: int, key: Key, start: int, pages: torch.Tensor) -> Handles:
        if self._canary is not None and len(pages):
            self._canary.seal(component, key, start, self._to_pools(pages))
        return self._pages.adopt(component, pages)
