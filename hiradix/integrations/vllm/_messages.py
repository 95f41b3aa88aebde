"""What the scheduler's half and the workers' halves send each other with every step."""

from __future__ import annotations

from typing import NamedTuple

from hiradix._errors import Violation
from hiradix._plans import CopyPlan, CopyResult
from hiradix._storage_plans import StoragePlan
from hiradix._verify.canary import Heads


class CopyOrder(NamedTuple):
    """A copy for a request. With the canary on, `heads` has an item for each transfer."""

    request: str
    plan: CopyPlan
    heads: tuple[Heads, ...] = ()


class StepOrders(NamedTuple):
    """A step's orders. Its forward may overwrite the sources of the backups up to `fence`.

    They were planned for an arena of so many `sharers`. After a `reset` the weights may be new.
    """

    orders: tuple[CopyOrder, ...] = ()
    fence: int = 0
    sharers: int = 1
    storage: tuple[StoragePlan, ...] = ()
    reset: bool = False


class CopyReport(NamedTuple):
    """How a copy ended on one worker."""

    result: CopyResult
    violations: tuple[Violation, ...] = ()

    @property
    def failed(self) -> bool:
        return self.result.error is not None or bool(self.violations)
