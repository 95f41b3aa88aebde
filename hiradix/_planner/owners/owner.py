"""What a request's life asks of whoever owns the device pages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hiradix._base.keys import Key
from hiradix._base.plans.copies import Handles
from hiradix._base.stats import Usage
from hiradix._planner.holds import Holds
from hiradix._planner.policy.retention import Retention
from hiradix._planner.request import NotYet, PageTables, Request
from hiradix._planner.residency import Residency
from hiradix._planner.tree.node import Hold, Part, Restore
from hiradix._planner.tree.radix import Lookup


class Owner(ABC):
    """The defaults are those of an owner that leaves the tree no device pages."""

    longest = 1 << 62
    """The most pages of one request that are worth caching."""
    grid = 0
    """The engine can leave a state only at multiples of so many tokens, or else of a page."""
    confirms_backups = False
    """Whether no restore may follow a backup that can still fail. Packed ones never may."""

    def attach(self, residency: Residency, holds: Holds, retention: Retention) -> None:
        self.residency, self.holds, self.retention = residency, holds, retention
        self.geometry, self.scope = residency.radix.geometry, residency.scope
        self.scope.on_exit.append(self.settle)

    def settle(self) -> None:
        """Carry out what an operation has gathered."""
        self.residency.settle()

    def capacity(self, component: int) -> int:
        """The device pages that the tree may keep."""
        return 0

    def usage(self, components: range) -> dict[str, Usage]:
        return {}

    def shortage(self, found: Lookup, extra: Sequence[int]) -> NotYet | None:
        """Why the hit cannot be on the device beside `extra` free pages. Changes nothing."""
        return None

    @abstractmethod
    def fill(
        self, hold: Hold, start: int, extra: Sequence[int], targets: PageTables | None
    ) -> list[Restore]:
        """Start to copy what the device lacks of the hold. It has the pages before `start`."""

    @abstractmethod
    def take(self, hold: Hold, key: Key, pages: PageTables) -> None:
        """Grow the hold over these pages, as far as there is room for them."""

    @abstractmethod
    def take_state(self, request: Request, part: Part, slot: Handles) -> bool:
        """Fill the part from the slot, if it lacks the state and there is room."""

    @abstractmethod
    def published(self, request: Request, pages: PageTables) -> None:
        """The worth of the pages that it has taken is now known."""

    def admitted(self, request: Request) -> None:  # noqa: B027
        """The request is about to run."""

    def finished(self, request: Request) -> None:  # noqa: B027
        """The request will publish no more."""
