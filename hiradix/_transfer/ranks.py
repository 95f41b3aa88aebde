"""Agreement between ranks on which asynchronous work has ended, and how."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hiradix._errors import InvalidArgumentError, RestartError


class Outcome(NamedTuple):
    """Work that has ended. `problems` are picklable, and empty if all went well."""

    id: int
    problems: tuple[Any, ...]
    seconds: float = 0.0


class Agreement:
    """Every rank queues the same work in each lane, and each lane ends in order."""

    def __init__(self, group: dist.ProcessGroup | None, lanes: int) -> None:
        if group is not None and (
            not isinstance(group, dist.ProcessGroup) or "gloo" not in dist.get_backend(group)
        ):
            raise InvalidArgumentError(
                "group must be a torch.distributed group with the gloo backend: agreeing through "
                "the GPU would make the scheduler wait for it"
            )
        self._group = group if group is not None and group.size() > 1 else None
        self._pending: list[deque[Outcome]] = [deque() for _ in range(lanes)]
        self.rank = 0 if group is None else group.rank()
        self._restarts = 0

    @property
    def alone(self) -> bool:
        return self._group is None

    def require_same(self, facts: Mapping[str, object]) -> None:
        """A collective call. Every rank raises the same error, which names the first difference."""
        if self._group is None:
            return
        ranks = self._gather(facts)
        for name, first in ranks[0].items():
            for rank, theirs in enumerate(ranks):
                if theirs[name] != first:
                    raise InvalidArgumentError(
                        f"the ranks differ in {name}: rank 0 has {first!r}, and rank {rank} has "
                        f"{theirs[name]!r}"
                    )

    def restart(self) -> None:
        """This rank has started empty. Unless all have, the next `agree` makes them."""
        self._restarts += 1
        for lane in self._pending:
            lane.clear()

    def agree(self, ended: Sequence[Sequence[Outcome]], clock: int) -> Sequence[Sequence[Outcome]]:
        """Of what has ended here, that which has ended everywhere, with every rank's problems.

        A collective call, also for a rank with nothing to report. Ranks that have made the same
        calls have the same `clock`. If they have not, all of them raise.
        """
        if self._group is None:
            return ended
        for lane, outcomes in zip(self._pending, ended, strict=True):
            lane.extend(outcomes)
        clean = not any(outcome.problems for lane in self._pending for outcome in lane)
        state = [self._restarts, -self._restarts, clock, -clock]  # The least, and the most.
        votes = torch.tensor([*state, int(clean), *map(len, self._pending)], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MIN, self._group)
        fewest, most, earliest, latest, all_clean, *counts = votes.tolist()
        if (fewest, earliest) != (-most, -latest):
            self._restarts = -most
            raise RestartError("the ranks have not made the same calls, or one was cut short")
        agreed = [
            [lane.popleft() for _ in range(count)]
            for lane, count in zip(self._pending, counts, strict=True)
        ]
        if all_clean:
            return agreed
        ranks = self._gather(agreed)
        return [
            [
                outcome._replace(problems=tuple(p for rank in ranks for p in rank[i][j].problems))
                for j, outcome in enumerate(lane)
            ]
            for i, lane in enumerate(agreed)
        ]

    def _gather(self, ours: object) -> list[Any]:
        assert self._group is not None
        ranks: list[Any] = [None] * self._group.size()
        dist.all_gather_object(ranks, ours, self._group)
        return ranks
