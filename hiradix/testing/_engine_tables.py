"""The requests of a server like SGLang, and its tables of their pages and state slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from hiradix._base.errors import HiradixError
from hiradix._planner.request import Request
from hiradix.testing._allocator import ServerPages
from hiradix.testing._model import Array, Client
from hiradix.testing._testbed import Testbed


@dataclass(eq=False)
class RowClient(Client):
    """`row` has its FULL pages. Its SWA pages are found through the translation.

    It has three slots of each state component. Its first forward copies the tree's `sources`.
    Each forward updates its `working` slots, and may leave a snapshot in its `tracking` slots.
    """

    request: Request
    row: list[int]
    locked: bool
    protected: int
    """The pages that are the tree's. Those after them are the request's own."""
    freed: list[int]
    """For each window, the tokens whose own pages it has freed."""
    as_read: Array = field(init=False, repr=False)
    """By component, the pages that its running forward reads."""
    finished: bool = False
    sources: list[int] = field(default_factory=list)
    working: list[int] = field(default_factory=list)
    tracking: list[int] = field(default_factory=list)
    tracked: int = 0
    """The tokens whose state was last known to be in the tracking slots, if any."""
    wanted: int = 0
    """The tokens after which the cache wants its next snapshot, if any."""
    reached: int = 0
    """The tokens up to which its last forward was launched."""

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
