"""What the front end needs of the parts that have torch, and of the server.

A `row` is the server's own record of a request, and a `slot` is a tensor with a state's slot. The
front end only passes them on. Positions are in pages, unless a name says tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from hiradix._base.errors import Violation
from hiradix._base.keys import Key
from hiradix._base.plans.copies import Handles
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.planner import Planner
from hiradix._planner.request import PageTables, Request


class StorageSwitch(Protocol):
    """The calls of a `StorageExecutor` that decide which stored objects may be used."""

    @property
    def is_on(self) -> bool: ...
    def rename(self, model: str) -> None: ...
    def turn_off(self, reason: str | None) -> None: ...
    def delete(self, tags: str, end_writes: Callable[[], None]) -> None: ...
    def deletion(self, tags: str) -> Iterator[bool]: ...


class Poller(Protocol):
    """The calls of a `Runtime` that take in results on which all ranks agree."""

    planner: Planner[EngineOwner]

    @property
    def seconds(self) -> float: ...
    @property
    def storage(self) -> StorageSwitch | None: ...
    def poll(self, *, copies: bool = False, checks: bool = False) -> list[Violation]: ...
    def finish_storage(self) -> None: ...


class DeviceCalls(Protocol):
    """The calls of an `EngineDevice`, which queue work on the device and never wait for it."""

    verifies: bool

    def after_backup(self, backup: int) -> None: ...
    def take(self, row: Any, key: Key, starts: Sequence[int], end: int) -> PageTables: ...
    def share(self, row: Any, own: PageTables, full: Handles) -> None: ...
    def take_state(self, component: int, key: Key, page: int, slot: Any) -> Handles: ...
    def read_state(self, component: int, handle: Handles, restore: int) -> Any: ...
    def check(self, row: Any, request: Request, sources: Sequence[Any], restore: int) -> None: ...


class SnapshotSlots(Protocol):
    """The slots, one for each state component, to which a request's forwards write snapshots."""

    answer_grid: int
    """A forward writes a snapshot whenever an answer passes a multiple of so many tokens."""
    alternates: bool
    """Whether a request's next snapshot always goes to other slots than its last."""

    def last(self, row: Any, most_tokens: int) -> tuple[int, int]:
        """The tokens of the last known snapshot or 0, and the most that a forward has reached."""

    def slots(self, row: Any) -> Sequence[Any]:
        """The slots of that snapshot. The server never changes these tensors."""

    def give_up(self, row: Any) -> None:
        """Forget those slots. A request that goes on allocates others, for which there is room."""
