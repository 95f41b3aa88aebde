"""What the scheduler's half and the workers' halves send each other with every step."""

from __future__ import annotations

from typing import NamedTuple

from hiradix._base.errors import Violation
from hiradix._base.plans.copies import CopyPlan, CopyResult
from hiradix._base.plans.storage import StoragePlan
from hiradix._runtime.canary import Heads


class CopyOrder(NamedTuple):
    """A copy for a request. With the canary on, `heads` has an item for each transfer."""

    request: str
    plan: CopyPlan
    heads: tuple[Heads, ...] = ()


class StepOrders(NamedTuple):
    """A step's orders. Its forward may overwrite the sources of the backups up to `fence`.

    The `storage` plans are for the KV of these `weights`, and fail without any. A `question` above
    0 asks for a digest of the weights.
    """

    orders: tuple[CopyOrder, ...] = ()
    fence: int = 0
    storage: tuple[StoragePlan, ...] = ()
    weights: str | None = None
    question: int = 0


class Answer(NamedTuple):
    """The `digest` of the weights that the worker of this `rank` had when the `question` came."""

    question: int
    rank: int
    digest: str


class CopyReport(NamedTuple):
    """How a copy ended on one worker."""

    result: CopyResult
    violations: tuple[Violation, ...] = ()

    @property
    def failed(self) -> bool:
        return self.result.error is not None or bool(self.violations)
