"""A planner, its executor and its canary in one process."""

from __future__ import annotations

import logging
from typing import Generic, Literal, get_args

import torch.distributed as dist

from hiradix._errors import CorruptionError, InvalidArgumentError, Violation
from hiradix._layout import Layout
from hiradix._planner.contract import AnyOwner, Planner
from hiradix._plans import ArenaShape, CopyResult, Direction
from hiradix._store.pools import Pools
from hiradix._transfer.engine import MakeEngine, Resolve
from hiradix._transfer.executor import Executor
from hiradix._transfer.ranks import Agreement, Outcome
from hiradix._verify.canary import Canary, with_tags

Verify = Literal["off", "log", "raise"]

logger = logging.getLogger("hiradix")


def require_mode(verify: object) -> None:
    if verify not in get_args(Verify):
        raise InvalidArgumentError(f"verify must be 'off', 'log' or 'raise', got {verify!r}")


def stored_layout(layout: Layout, verify: Verify) -> Layout:
    """The layout with whatever else travels with its pages."""
    require_mode(verify)
    return layout if verify == "off" else with_tags(layout)


class Runtime(Generic[AnyOwner]):
    """`pools` have the `stored_layout`."""

    def __init__(
        self,
        pools: Pools,
        owner: AnyOwner,
        host_bytes: int,
        *,
        verify: Verify = "off",
        pack: bool | None = None,
        group: dist.ProcessGroup | None = None,
        resolve: Resolve | None = None,
        engine: MakeEngine | None = None,
    ) -> None:
        shape = ArenaShape.for_budget(host_bytes)
        self.pools, self.verify = pools, verify
        self.agreement = Agreement(group, lanes=3)
        self.executor = Executor(pools, shape, resolve, engine)
        pack = pools.device.type == "cuda" if pack is None else pack
        self.planner = Planner(pools.layout, owner, shape, self.executor.submit, pack=pack)
        self.canary = None if verify == "off" else Canary(pools, self.agreement.rank)

    def poll(self, *, copies: bool = False, checks: bool = False) -> list[Violation]:
        """Retire what has ended on every rank, after waiting for all `copies` or `checks`.

        Returns the canary's new findings, or raises them if it is told to.
        """
        if self.agreement.alone and self.canary is None and not self.planner.ledger.in_flight:
            return []
        backups, restores, verdicts = self.agreement.agree(
            [
                self._finished("backup", copies),
                self._finished("restore", copies),
                self.canary.finished(wait=checks) if self.canary else [],
            ]
        )
        if backups or restores:
            self.planner.retire(map(_result, (*backups, *restores)))
            if copies and self.planner.ledger.in_flight:  # Pages that overflowed, going again.
                redone, *_ = self.agreement.agree([self._finished("backup", True), [], []])
                self.planner.retire(map(_result, redone))
        violations = list(dict.fromkeys(v for verdict in verdicts for v in self._judge(verdict)))
        self.planner.stats.violations += len(violations)
        for violation in violations:
            logger.error("%s", violation)
        if violations and self.verify == "raise":
            raise CorruptionError(violations)
        return violations

    def _finished(self, direction: Direction, wait: bool) -> list[Outcome]:
        return [
            Outcome(id_, overflowed if error is None else (error,), seconds)
            for id_, error, seconds, overflowed in self.executor.finished(direction, wait=wait)
        ]

    def _judge(self, verdict: Outcome) -> list[Violation]:
        assert self.canary is not None
        spans, violations = self.canary.retire(verdict.id), []
        for index in sorted({finding.span for finding in verdict.problems}):
            ours = [finding.violation for finding in verdict.problems if finding.span == index]
            page = min(v.expected_position for v in ours) // self.pools.layout.page_size
            self.planner.condemn(spans[index].tip, page, CorruptionError(ours))
            violations += ours
        return violations


def _result(outcome: Outcome) -> CopyResult:
    """A copy's problems, from all ranks, are errors as text and overflowed pages as offsets."""
    for problem in outcome.problems:
        if isinstance(problem, str):
            logger.error("copy %d failed: %r", outcome.id, problem)
            return CopyResult(outcome.id, problem)
    return CopyResult(outcome.id, None, outcome.seconds, tuple(set(outcome.problems)))
