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
from hiradix._planner.tree.node import Hold, Part, Restore
from hiradix._planner.tree.radix import Lookup


class Owner(ABC):
    """Whoever allocates device pages. The defaults suit an owner that keeps them all itself."""

    longest = 1 << 62
    """The most pages of one request that are worth caching."""
    grid = 0
    """The engine can leave a state only at multiples of this many tokens. 0 means at any page."""
    confirms_backups = False
    """Whether a restore must wait until the backups that it reads are known to have succeeded."""

    def attach(self, holds: Holds, retention: Retention) -> None:
        """Take the records of a new planner, which calls this once."""
        self.residency, self.holds, self.retention = holds.residency, holds, retention
        self.geometry, self.scope = self.residency.radix.geometry, self.residency.scope
        self.scope.on_exit.append(self.settle)

    def settle(self) -> None:
        self.residency.settle()

    def capacity(self, component: int) -> int:
        """Return the number of the component's device pages that the tree may keep."""
        return 0

    def usage(self, components: range) -> dict[str, Usage]:
        return {}

    def shortage(self, found: Lookup, extra: Sequence[int]) -> NotYet | None:
        """Say why the device has no room for the hit and `extra` free pages, or return None."""
        return None

    @abstractmethod
    def fill(
        self, hold: Hold, start: int, extra: Sequence[int], targets: PageTables | None
    ) -> list[Restore]:
        """Start to restore what the device lacks of the hold, from page `start` on."""

    @abstractmethod
    def take(self, hold: Hold, key: Key, pages: PageTables) -> None:
        """Grow the hold over these pages, as far as there is room for them."""

    @abstractmethod
    def take_state(self, request: Request, part: Part, slot: Handles) -> bool:
        """Fill an empty part from the slot if there is room, and return whether that was done."""

    @abstractmethod
    def published(self, request: Request, pages: PageTables) -> None:
        """React to pages that `take` was given, now that their worth is known."""

    def admitted(self, request: Request) -> None:  # noqa: B027
        """Note that the request is about to run."""

    def finished(self, request: Request) -> None:  # noqa: B027
        """Note that the request will publish no more."""
