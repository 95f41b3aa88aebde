"""Tags pages as they enter the tree, and checks them where attention finds them.

A tag is one more buffer of its component, so every backup and restore carries it with the KV:

    position + 1 (0 in a page that was never sealed) | chained hash | a checksum for each buffer
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hiradix._base.errors import Violation
from hiradix._base.keys import Key
from hiradix._base.layout import Buffer, Layout, with_buffers
from hiradix._base.options import Verify
from hiradix._base.plans.copies import Handles
from hiradix._base.plans.orders import Heads
from hiradix._planner.tree.node import Node
from hiradix._runtime.ranks import Outcome
from hiradix._transfer.device.checksum import checksums, page_hashes
from hiradix._transfer.device.gpu import is_inherited, leave_to_parent, on_device, private_stream
from hiradix._transfer.device.native import upload
from hiradix._transfer.device.pools import Pools

_HEAD = 2  # A tag has so many columns before its checksums.
# A check reports so many pages of one `Stretch`, as a wrong mapping can spoil them all.
_MAX_REPORTS = 8


def page_heads(key: Key, page_size: int, start: int, end: int) -> Heads:
    positions = np.arange(start, end) * page_size + 1
    return np.stack([positions, page_hashes(key, page_size, end)[start:]], 1)


def stored_layout(layout: Layout, verify: Verify) -> Layout:
    """Add the tags if the canary is on. They follow the last layer, so that none waits for them.

    Each rank keeps its own checksums, which is what shows that ranks are not identical.
    """
    if verify == "off":
        return layout
    layer, tags = layout.layers[-1] + 1, []
    for c in layout.components:
        shape, tokens = (_HEAD + len(c.buffers),), 1 if c.state else layout.page_size
        tags.append(
            [Buffer(layer, c.name, shape, "int64", tokens, sharded=True)] if c.buffers else []
        )
    return with_buffers(layout, tags)


class Stretch(NamedTuple):
    """Pages [start, end) of `key`, which lie on the path to `tip`."""

    key: Key
    tip: Node
    start: int
    end: int


class BadPage(NamedTuple):
    """A violation, with the index of the check's `Stretch` that has it, which all ranks share."""

    stretch: int
    violation: Violation


@dataclass
class _Check:
    id: int
    component: int
    heads: Sequence[Heads]
    pages: torch.Tensor
    found: torch.Tensor
    wrong: torch.Tensor
    any_wrong: torch.Tensor
    """Whether any page is wrong. The value is on the host once the event `ready` has passed."""
    ready: torch.cuda.Event | None


class Canary:
    """Seals pages with tags, and checks them. All its work is queued on the current stream.

    That stream must follow the pages' restores. It first waits for the pools' other users: a page
    may be written on one stream, sealed on a second as its lease is released, and checked on a
    third.
    """

    def __init__(self, pools: Pools, rank: int) -> None:
        self._pools, self._users, self._rank = pools, pools.users, rank
        self._layout, self._device = pools.layout, pools.device
        self._tags = {
            c: pools.tensors[tag.layer, tag.name][:, 0]
            for c, component in enumerate(pools.layout.components)
            for tag in component.buffers[-1:]
        }
        # A copy to the host can queue behind a whole backup, which compute must not wait for.
        self._readback = None
        if self._device.type == "cuda":
            self._readback = private_stream(self._device)
            leave_to_parent(self)
            # Making the tables waits for the GPU, which a seal must not.
            on_device(self._device, lambda: pools.tables)
        self._next_id = 1
        self._running: deque[_Check] = deque()
        self._stretches: dict[int, Sequence[Stretch]] = {}

    def seal(self, component: int, key: Key, start: int, pages: torch.Tensor | Handles) -> None:
        """Tag `pages`, which hold the pages of `key` from `start`."""
        if component in self._tags and len(pages):
            heads = page_heads(key, self._layout.page_size, start, start + len(pages))
            self.seal_as(component, heads, pages)

    def seal_as(self, component: int, heads: Heads, pages: torch.Tensor | Handles) -> None:
        """Do as `seal` does, with heads that were made elsewhere."""

        def queue() -> None:
            self._users.catch_up()
            index = pages if isinstance(pages, torch.Tensor) else upload(pages, self._device)
            tags = [upload(heads, self._device), self._checksums(component, index.int())]
            self._tags[component].index_copy_(0, index.long(), torch.cat(tags, 1))
            self._users.record_use()

        if not is_inherited(self):
            self._users.outside_capture(queue)

    def check(
        self, component: int, stretches: Sequence[Stretch], pages: torch.Tensor, *, read_bytes: bool
    ) -> None:
        """Queue a check that `pages`, as attention finds them, are those of `stretches` in turn."""
        if component in self._tags and len(pages):
            heads = [page_heads(s.key, self._layout.page_size, s.start, s.end) for s in stretches]
            check = self.check_as(component, heads, pages, read_bytes=read_bytes)
            self._stretches[check] = stretches

    def check_as(
        self, component: int, heads: Sequence[Heads], pages: torch.Tensor, *, read_bytes: bool
    ) -> int:
        """Do as `check` does, given each stretch's heads. The returned id needs no `retire`."""
        queue = partial(self._queue_check, component, heads, pages, read_bytes)
        return self._users.outside_capture(queue)

    def _queue_check(
        self, component: int, heads: Sequence[Heads], pages: torch.Tensor, read_bytes: bool
    ) -> int:
        self._users.catch_up()
        tags = self._tags[component]
        pages = pages.clamp(0, len(tags) - 1).int()  # A ruined table must be reported, not crash.
        expected = upload(np.concatenate(heads), self._device)
        if read_bytes:
            expected = torch.cat([expected, self._checksums(component, pages)], 1)
        found = tags[:, : expected.shape[1]].index_select(0, pages)
        wrong = found != expected
        any_wrong, ready = wrong.any(), None
        if self._readback is not None:
            self._readback.wait_stream(torch.cuda.current_stream(self._device))
            any_wrong.record_stream(self._readback)
            download = partial(any_wrong.to, "cpu", non_blocking=True)
            any_wrong = on_device(self._device, download, self._readback)
            ready = self._readback.record_event()
        check = _Check(self._next_id, component, heads, pages, found, wrong, any_wrong, ready)
        self._next_id += 1
        self._running.append(check)
        return check.id

    def finished(self, *, wait: bool = False) -> list[Outcome]:
        """Return the checks that have ended, in order, with a `BadPage` for each wrong page."""
        if not self._running or is_inherited(self):
            return []
        return self._users.outside_capture(lambda: self._take_finished(wait))

    def _take_finished(self, wait: bool) -> list[Outcome]:
        outcomes = []
        while self._running:
            check = self._running[0]
            if check.ready is not None:
                if wait:
                    check.ready.synchronize()
                elif not check.ready.query():
                    break
            outcomes.append(Outcome(check.id, self._findings(check) if check.any_wrong else ()))
            self._running.popleft()
        return outcomes

    @property
    def unretired(self) -> range:
        """The ids of the checks that `check` has queued, and that are not retired."""
        return range(next(iter(self._stretches), self._next_id), self._next_id)

    def retire(self, check: int) -> Sequence[Stretch]:
        """Forget a check that has ended, and return its stretches."""
        return self._stretches.pop(check)

    def _checksums(self, component: int, pages: torch.Tensor) -> torch.Tensor:
        return checksums(self._pools, component, self._tags[component].shape[1] - _HEAD, pages)

    def _findings(self, check: _Check) -> tuple[BadPage, ...]:
        component, size = self._layout.components[check.component], self._layout.page_size
        pages, found, wrong = (t.cpu().numpy() for t in (check.pages, check.found, check.wrong))
        findings, first = [], 0
        for index, heads in enumerate(check.heads):
            rows = wrong[first : first + len(heads)]
            for row in np.flatnonzero(rows.any(1))[:_MAX_REPORTS].tolist():
                column = int(rows[row].argmax())
                buffer = component.buffers[max(0, column - _HEAD)]
                position = int(found[first + row, 0])
                violation = Violation(
                    kind="tag" if column < _HEAD else "bytes",
                    component=component.name,
                    layer=buffer.layer,
                    buffer=buffer.name,
                    slot=int(pages[first + row]) * size,
                    found_position=position - 1 if position else None,
                    expected_position=int(heads[row, 0]) - 1,
                    rank=self._rank,
                )
                findings.append(BadPage(index, violation))
            first += len(rows)
        return tuple(findings)
