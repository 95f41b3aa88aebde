"""Moves pages between a request's row in SGLang's table and the tree, past the canary."""

from __future__ import annotations

import torch

from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Handles
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import PageTables, Request
from hiradix._runtime.canary import Span
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix.integrations.sglang._allocator import SglangAllocator
from hiradix.integrations.sglang._streams import Streams


class Rows:
    """A row has a FULL slot for each token. Positions are in pages."""

    def __init__(
        self,
        runtime: Runtime[EngineOwner],
        allocator: SglangAllocator,
        pages: EnginePages,
        streams: Streams,
    ) -> None:
        self._canary, self._size = runtime.canary, runtime.pools.layout.page_size
        self._allocator, self._pages, self._streams = allocator, pages, streams
        self._paged = Geometry(runtime.pools.layout).paged

    def slots(self, full: Handles) -> torch.Tensor:
        return self._allocator.slots(self._pages.resolve(FULL, full))

    def take(self, row: torch.Tensor, key: Key, starts: list[int], end: int) -> PageTables:
        """Handles for each component's pages from `starts[component]` to `end`."""
        if self._canary is not None:
            self._streams.after_forward()  # With overlap, these pages may still be being written.
        handles = []
        for c, start in enumerate(starts):
            pages = self._allocator.pages(c, row[start * self._size : end * self._size])
            if self._canary is not None:
                self._canary.seal(c, key, start, pages)
            handles.append(self._pages.adopt(c, pages))
        return PageTables(starts[FULL], end, handles)

    def check(self, row: torch.Tensor, request: Request, restore: int) -> None:
        """Check the held pages where attention will find them: all tags, and unread bytes."""
        key, hold = request.key, request.hold
        if self._canary is None or hold.tip.error is not None:
            return
        self._streams.after_restore(restore)
        end = hold.tip.end
        for c in self._paged:
            middle = max(first := hold.starts[c], request.checked)
            for read_bytes, start, stop in ((False, first, middle), (True, middle, end)):
                if start < stop:
                    slots = row[start * self._size : stop * self._size]
                    self._canary.check(
                        c,
                        [Span(key, hold.tip, start, stop)],
                        self._allocator.pages_as_read(c, slots),
                        read_bytes=read_bytes,
                    )
        request.checked = end
