"""Agreement between ranks on which asynchronous work has ended, and how."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from hiradix._base.errors import HiradixError, InvalidArgumentError, RestartError
from hiradix._runtime.exchange import exchange

T = TypeVar("T")


class Outcome(NamedTuple):
    """Work that has ended. `problems` are picklable, and empty if all went well."""

    id: int
    problems: tuple[Any, ...]
    seconds: float = 0.0


class Times(NamedTuple):
    """For how many seconds a cache's storage has had work, and the cache has had a `ttl`."""

    busy: float = 0.0
    age: float = 0.0


def require_gloo(group: object) -> None:
    if group is not None and (
        not isinstance(group, dist.ProcessGroup) or "gloo" not in dist.get_backend(group)
    ):
        raise InvalidArgumentError(
            "group must be a torch.distributed group with the gloo backend: agreeing through "
            "the GPU would make the scheduler wait for it"
        )


def least(group: dist.ProcessGroup, votes: Sequence[int]) -> list[int]:
    """Return the least of each vote over all ranks. This is a collective call."""
    ours = torch.tensor([votes] * group.size(), device="cpu")
    return exchange(group, ours).amin(0).tolist()


def barrier(group: dist.ProcessGroup) -> None:
    least(group, [0])


def gather(group: dist.ProcessGroup | None, ours: object) -> list[Any]:
    """Return each rank's value, or only ours if there is no group. This is a collective call."""
    if group is None:
        return [ours]
    data = pickle.dumps(ours)
    longest = -least(group, [-len(data)])[0]
    # `loads` stops at the end of the value, and so ignores the padding.
    rows = bytearray(data.ljust(longest)) * group.size()
    theirs = exchange(group, torch.frombuffer(rows, dtype=torch.uint8).view(-1, longest))
    return [pickle.loads(row) for row in theirs.numpy()]


def require_same(group: dist.ProcessGroup | None, facts: Mapping[str, object]) -> None:
    """Raise on every rank if the ranks' facts differ, and name the first difference."""
    require_equal_facts(gather(group, facts))


def require_equal_facts(ranks: Sequence[Mapping[str, object]]) -> None:
    for name, first in ranks[0].items():
        for rank, theirs in enumerate(ranks):
            if theirs[name] != first:
                raise InvalidArgumentError(
                    f"the ranks differ in {name}: rank 0 has {first!r}, and rank {rank} has "
                    f"{theirs[name]!r}"
                )


def together(
    group: dist.ProcessGroup | None, step: Callable[[], T], error: type[HiradixError], what: str
) -> T:
    """Take the step on every rank, and raise the first rank's error on all. This is collective."""
    if group is None:
        return step()
    try:
        results, failure = [step()], None
    except (HiradixError, OSError, RuntimeError) as cause:
        results, failure = [], str(cause)
    for rank, theirs in enumerate(gather(group, failure)):
        if theirs is not None:
            raise error(f"rank {rank} cannot {what}: {theirs}")
    return results[0]


class Agreement:
    """Finds the work that has ended on every rank.

    A lane is a sequence of work that ends in order. Every rank queues the same work in each lane.
    """

    def __init__(self, group: dist.ProcessGroup | None, lanes: int) -> None:
        require_gloo(group)
        self._group = group if group is not None and group.size() > 1 else None
        self._pending: list[deque[Outcome]] = [deque() for _ in range(lanes)]
        self.rank = 0 if group is None else group.rank()
        self._restarts = 0
        self._all_restart = False
        self.withdrawn = False
        """Whether this rank has started empty, and waits for the others to do so."""
        self.times = Times()
        """The least of the `times` that the ranks gave to the last `agree`."""

    @property
    def alone(self) -> bool:
        return self._group is None

    def restart(self, *, only_together: bool) -> None:
        """Note that this rank has started empty. Unless all have, the next `agree` makes them.

        With `only_together`, that `agree` makes them restart even if all have, unless this restart
        was itself ordered by an `agree`.
        """
        self.withdrawn, self._all_restart = only_together and not self._all_restart, False
        self._restarts += 1
        for lane in self._pending:
            lane.clear()

    def agree(
        self, ended: Sequence[Sequence[Outcome]], clock: int, times: Times
    ) -> Sequence[Sequence[Outcome]]:
        """Return by lane the work that has now ended everywhere, with every rank's problems.

        A collective call, also for a rank with nothing to report. Ranks that have made the same
        calls have the same `clock`. If they have not, all of them raise.
        """
        if self._group is None:
            self.times = times
            return ended
        for lane, outcomes in zip(self._pending, ended, strict=True):
            lane.extend(outcomes)
        clean = not any(outcome.problems for lane in self._pending for outcome in lane)
        restarts = -1 if self.withdrawn else self._restarts
        # The least of a negated vote gives the most.
        history = [restarts, -self._restarts, clock, -clock]
        votes = [
            *history,
            *(int(time * 1e6) for time in times),
            int(clean),
            *map(len, self._pending),
        ]
        fewest, most, earliest, latest, busy, age, all_clean, *counts = least(self._group, votes)
        self.times = Times(busy / 1e6, age / 1e6)
        if (fewest, earliest) != (-most, -latest):
            self._restarts, self._all_restart = -most, True
            raise RestartError("the ranks have not made the same calls, or one was cut short")
        agreed = [
            [lane.popleft() for _ in range(count)]
            for lane, count in zip(self._pending, counts, strict=True)
        ]
        if all_clean:
            return agreed
        ranks = gather(self._group, agreed)
        return [
            [
                outcome._replace(problems=tuple(p for rank in ranks for p in rank[i][j].problems))
                for j, outcome in enumerate(lane)
            ]
            for i, lane in enumerate(agreed)
        ]
