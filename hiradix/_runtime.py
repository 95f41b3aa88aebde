"""A planner, its executor and its canary in one process."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from typing import Generic, Literal, TypeVar, get_args

import torch.distributed as dist

from hiradix._errors import CorruptionError, InvalidArgumentError, Violation
from hiradix._format import ALONE, arena_shape, sharers_of
from hiradix._layout import Layout
from hiradix._planner.contract import Planner
from hiradix._planner.owners.device import DeviceOwner
from hiradix._planner.scope import operation
from hiradix._plans import PLANES, ArenaShape, CopyResult, Direction, merge_results
from hiradix._stats import Stats
from hiradix._store.pools import Pools
from hiradix._transfer.engine import MakeEngine, Resolve
from hiradix._transfer.ranks import Agreement, Outcome
from hiradix._transfer.shared_arena import start_executor
from hiradix._verify.canary import Canary, Span, with_tags

Verify = Literal["off", "log", "raise"]
AnyOwner = TypeVar("AnyOwner", bound=DeviceOwner)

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
        self._shape = arena_shape(pools.layout, host_bytes)
        self._pack = pools.device.type == "cuda" if pack is None else pack
        self.pools, self.verify = pools, verify
        self.agreement = Agreement(group, lanes=3)
        self.agreement.require_same(self._facts())
        self.executor = start_executor(pools, self._shape, group, resolve, engine)
        self._start(owner, Stats())

    def restart(self, owner: AnyOwner) -> None:
        """Drain the copies, and start empty with a new owner of the same pools."""
        self.executor.drain()
        self.agreement.restart(only_together=sharers_of(self.pools.layout) != ALONE)
        self._start(owner, self.planner.stats)
        self.planner.stats.restarts += 1

    def poll(self, *, copies: bool = False, checks: bool = False) -> list[Violation]:
        """Retire what has ended on every rank, after waiting for all `copies` or `checks`.

        Returns the canary's new findings, or raises them if it is told to.
        """
        if self.agreement.alone and self.canary is None and not self.planner.ledger.in_flight:
            return []
        if copies:
            # Outside the scope, so that an interrupt of a long wait loses nothing.
            with contextlib.suppress(RuntimeError):  # Each copy will report it.
                self.executor.synchronize()
        violations = self._take_in(copies, checks)
        for violation in violations:
            logger.error("%s", violation)
        if violations and self.verify == "raise":
            raise CorruptionError(violations)
        return violations

    def retire_backups_in_turn(self) -> None:
        """Freeing a backup's spills takes a while, which the later backups can hide."""
        copies = self.planner.ledger.in_flight.values() if self.agreement.alone else ()
        for id_ in [copy.id for copy in copies if copy.direction == "backup"][:-1]:
            with contextlib.suppress(RuntimeError):  # The copy will report it.
                self.executor.synchronize_backup(id_)
            self._take_in_backups()

    def _start(self, owner: AnyOwner, stats: Stats) -> None:
        layout, submit = self.pools.layout, self.executor.submit
        # Until they hear of this rank's restart, the others read its planes of a shared arena.
        shape = ArenaShape(0, 0) if self.agreement.withdrawn else self._shape
        self.planner = Planner(layout, owner, shape, submit, pack=self._pack, stats=stats)
        self.scope = self.planner.scope
        self.canary = None if self.verify == "off" else Canary(self.pools, self.agreement.rank)

    def _facts(self) -> dict[str, object]:
        """All that steers a decision of the planner."""
        layout = self.pools.layout
        return {
            "verify": self.verify,
            "page_size": layout.page_size,
            "the components and their windows": {c.name: c.window for c in layout.components},
            "the reuse rules": [type(rule).__name__ for rule in layout._rules],
            "the bytes of a page of each component": layout.page_bytes,
            "the pages of each device pool": list(self.pools.pages),
            "the bytes of the host tier": self._shape.total_bytes,
            "the ranks that share it": sharers_of(layout).ranks,
            "pack": self._pack,
            "the bytes of a page on the host, raw and packed": [
                (PLANES * page.slice_bytes, self._pack and PLANES * page.usual_bytes)
                for page in self.pools.formats
            ],
        }

    @operation
    def _take_in(self, copies: bool, checks: bool) -> list[Violation]:
        backups, restores, verdicts = self._agree(
            self._finished("backup", copies),
            self._finished("restore", copies),
            self.canary.finished(wait=checks) if self.canary else [],
        )
        self._retire(*backups, *restores)
        violations = list(dict.fromkeys(v for verdict in verdicts for v in self._judge(verdict)))
        self.planner.stats.violations += len(violations)
        return violations

    @operation
    def _take_in_backups(self) -> None:
        self._retire(*self._finished("backup", False))

    def _retire(self, *ended: Outcome) -> None:
        if ended:
            self.planner.retire(map(_result, ended))
            self.planner.owner.settle()

    def _agree(self, *ended: Sequence[Outcome]) -> Sequence[Sequence[Outcome]]:
        return self.agreement.agree(ended, self.planner.holds.clock)

    def _finished(self, direction: Direction, wait: bool) -> list[Outcome]:
        outcomes = []
        for result in self.executor.finished(direction, wait=wait):
            has_news = result.error is not None or result.sizes
            outcomes.append(Outcome(result.id, (result,) if has_news else (), result.seconds))
        return outcomes

    def _judge(self, verdict: Outcome) -> list[Violation]:
        assert self.canary is not None
        spans, violations = self.canary.retire(verdict.id), []
        for index in sorted({finding.span for finding in verdict.problems}):
            ours = [finding.violation for finding in verdict.problems if finding.span == index]
            page = min(v.expected_position for v in ours) // self.pools.layout.page_size
            self._condemn(spans[index], page, CorruptionError(ours))
            violations += ours
        return violations

    def _condemn(self, span: Span, page: int, error: CorruptionError) -> None:
        self.planner.condemn(span.tip, page, error)


def _result(outcome: Outcome) -> CopyResult:
    """A copy's problems are the results of the ranks that have an error or sizes to report."""
    result = merge_results(outcome.problems) if outcome.problems else CopyResult(outcome.id)
    if result.error is not None:
        logger.error("copy %d failed: %r", result.id, result.error)
    return result._replace(seconds=outcome.seconds)
