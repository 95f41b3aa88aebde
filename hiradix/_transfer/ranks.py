"""Agreement between ranks on which asynchronous work has ended, and how."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hiradix._errors import InvalidArgumentError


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

    @property
    def alone(self) -> bool:
        return self._group is None

    def agree(self, ended: Sequence[Sequence[Outcome]]) -> Sequence[Sequence[Outcome]]:
        """Of what has ended here, that which has ended everywhere, with every rank's problems.

        A collective call, also for a rank with nothing to report.
        """
        if self._group is None:
            return ended
        for lane, outcomes in zip(self._pending, ended, strict=True):
            lane.extend(outcomes)
        clean = not any(outcome.problems for lane in self._pending for outcome in lane)
        votes = torch.tensor([*map(len, self._pending), int(clean)], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MIN, self._group)
        *counts, all_clean = votes.tolist()
        agreed = [
            [lane.popleft() for _ in range(count)]
            for lane, count in zip(self._pending, counts, strict=True)
        ]
        if all_clean:
            return agreed
        ranks: list[Any] = [None] * self._group.size()
        dist.all_gather_object(ranks, agreed, self._group)
        return [
            [
                outcome._replace(problems=tuple(p for rank in ranks for p in rank[i][j].problems))
                for j, outcome in enumerate(lane)
            ]
            for i, lane in enumerate(agreed)
        ]
