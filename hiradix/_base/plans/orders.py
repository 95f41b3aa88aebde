"""What a host-only front end and its workers send each other with every step."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hiradix._base.errors import Violation
from hiradix._base.plans.copies import CopyPlan, CopyResult
from hiradix._base.plans.storage import StoragePlan

Heads: TypeAlias = NDArray[np.int64]
"""For each page, its position and the hash of its tokens, as the canary's tag must have them."""


class CopyOrder(NamedTuple):
    """A copy for a request. With the canary on, `heads` has an item for each transfer."""

    request: Hashable
    plan: CopyPlan
    heads: tuple[Heads, ...] = ()


class AdapterOrder(NamedTuple):
    """Keep the LoRA adapter with this `id` loaded, from its `source` if need be, and report it."""

    question: int
    id: int
    source: object


class AdapterReport(NamedTuple):
    """The `digest` of an adapter that a worker keeps, or None once it does not have that one."""

    question: int
    id: int
    rank: int
    digest: str | None


class DeletionOrder(NamedTuple):
    """Delete the stored objects with these `tags`."""

    id: int
    tags: str


class DeletionReport(NamedTuple):
    """How a deletion ended on one worker. Without a `failure`, none of its objects is left."""

    id: int
    failure: str | None = None


class StepOrders(NamedTuple):
    """A step's orders. Its forward may overwrite the sources of the backups up to `fence`.

    The `storage` plans are for the KV of these `weights`, and fail without any. A `question` above
    0 asks for a digest of the weights. `adapters` are all that are to be kept, if that has changed.
    """

    orders: tuple[CopyOrder, ...] = ()
    fence: int = 0
    storage: tuple[StoragePlan, ...] = ()
    weights: str | None = None
    question: int = 0
    deletions: tuple[DeletionOrder, ...] = ()
    adapters: tuple[AdapterOrder, ...] | None = None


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
    def id(self) -> int:
        return self.result.id

    @property
    def failed(self) -> bool:
        return self.result.error is not None or bool(self.violations)
