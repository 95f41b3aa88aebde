"""The ranks of a pipeline, which have different layers and must still decide alike.

Each stage runs a step after the one before it, so a collective would stall them all. Instead
nothing that one stage alone knows may steer a decision: neither its page's size, nor when its
copies end, nor what its canary finds. What storage has and the time are agreed on another thread,
and are used only when every stage has had the time to say.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist

from hiradix._base.errors import (
    CopyError,
    CorruptionError,
    InvalidArgumentError,
    UnsupportedError,
    Violation,
)
from hiradix._base.layout import Layout
from hiradix._base.options import require_type
from hiradix._base.plans.copies import Direction
from hiradix._base.plans.host_pages import ALONE, PageFormat, SharedLayout, fields_of, sharers_of
from hiradix._base.units import whole_number
from hiradix._runtime.canary import Stretch
from hiradix._runtime.exchange import failing_together
from hiradix._runtime.ranks import Outcome, Times, barrier, require_equal_facts, require_gloo
from hiradix._runtime.runtime import AnyDeviceOwner, Runtime
from hiradix._storage.config import Storage
from hiradix._storage.workers import Workers
from hiradix._transfer.device.pools import Pools

_LONGEST_LAG = 1 << 16
_SECONDS_FOR_LAST_VOTES = 5


@dataclass(frozen=True)
class Pipeline:
    """The options of one stage of a pipeline, whose caches make the same calls at different times.

    Args:
        gather: takes a picklable value, and returns that of every rank of every stage, in one
            order. It is called only while the caches are made.
        lag: a copy ends so many polls after the first that saw it, and that poll waits for it.
        stage_group: the gloo group of this stage's ranks, if they are `identical_ranks`.
    """

    gather: Callable[[Any], Sequence[Any]]
    _: KW_ONLY
    lag: int = 8
    stage_group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        if not callable(self.gather):
            raise InvalidArgumentError(f"gather must be callable, got {self.gather!r}")
        object.__setattr__(self, "lag", whole_number(self.lag, "lag", 1))
        if self.lag > _LONGEST_LAG:
            raise InvalidArgumentError(f"lag must be at most {_LONGEST_LAG:,}, got {self.lag:,}")
        require_gloo(self.stage_group)


def check_pipeline(
    pipeline: Pipeline,
    pack: bool | None,
    storage: Storage | None,
    ttl: float | None,
    group: dist.ProcessGroup | None,
    identical_ranks: int,
) -> None:
    """Refuse a pipeline that does not go with the other options of its cache."""
    require_type(pipeline, Pipeline, "pipeline")
    if pack:
        raise UnsupportedError("a pipeline does not pack: its stages' pages would differ in size")
    if (storage or ttl) and group is None:
        raise InvalidArgumentError(
            "a pipeline with storage or a ttl needs the group of all its ranks"
        )
    if identical_ranks != 1 and pipeline.stage_group is None:
        raise InvalidArgumentError("a pipeline with identical_ranks needs its stage_group")


@dataclass(frozen=True, kw_only=True)
class PaddedLayout(SharedLayout):
    """A layout whose pages take `padded_bytes` on the host and on the link."""

    padded_bytes: tuple[int, ...]

    @property
    def page_bytes(self) -> tuple[int, ...]:
        return self.padded_bytes


def host_page_bytes(layout: Layout) -> list[int]:
    return [page.raw_bytes for page in PageFormat.of(layout)]


def padded(layout: Layout, stages: Sequence[Sequence[int]]) -> Layout:
    """Pad the layout's pages to the largest of all the stages' `host_page_bytes`."""
    if len({tuple(map(bool, sizes)) for sizes in stages}) > 1:
        raise UnsupportedError(
            "the stages of the pipeline must have the same kinds of layers, but one has no FULL "
            "layer, or no layer with some window or state: share the layers out in another way"
        )
    sizes = tuple(map(max, zip(*stages, strict=True)))
    return PaddedLayout(**fields_of(layout), sharers=sharers_of(layout), padded_bytes=sizes)


class StageRuntime(Runtime[AnyDeviceOwner]):
    """The runtime of one pipeline stage. A copy ends `lag` polls after the first poll that saw it,
    and that later poll waits for it if need be.

    A stage does not pack, because each one's pages would need another stride. A shared arena needs
    the group of this `stage`, whose ranks do run in step. An engine may `gather` what the stages
    compare by its own means, and then only storage and a `ttl` need a `group` of all.
    """

    can_restart = False  # The other stages would not hear of a restart.

    def __init__(
        self,
        pools: Pools,
        owner: AnyDeviceOwner,
        host_bytes: int,
        *,
        lag: int,
        stage: dist.ProcessGroup | None = None,
        gather: Callable[[Any], Sequence[Any]] | None = None,
        **options: Any,
    ) -> None:
        self._lag, self._gather = lag, gather
        super().__init__(pools, owner, host_bytes, pack=False, **options)
        self._sharing = None if sharers_of(pools.layout) == ALONE else stage
        self._newest = deque([0] * (lag + 1), lag + 1)
        """The id of the newest copy at each of the last polls."""
        self._votes: deque[Future[tuple[Sequence[Sequence[Outcome]], Times]]] = deque()

    @property
    def alone(self) -> bool:
        return False

    @cached_property
    def _voter(self) -> Workers:
        workers = self.storage.storage.make_workers() if self.storage else Workers()
        weakref.finalize(self, workers.close)
        return workers

    def detach_storage(self) -> None:
        super().detach_storage()
        if self.ttl is None:
            self._votes.clear()

    def close(self) -> None:
        """A thread that is still in a collective when Python exits would abort the process."""
        wait(self._votes, _SECONDS_FOR_LAST_VOTES)
        super().close()

    def _compare(self, facts: dict[str, object]) -> None:
        if self._gather is None:
            super()._compare(facts)
        else:
            require_equal_facts(self._gather(facts | {"lag": self._lag}))

    def _take_in(self, copies: bool, checks: bool) -> list[Violation]:
        self._newest.append(max(self.planner.copies_in_flight, default=0))
        return super()._take_in(copies, checks)

    def _agree(self, *ended: Sequence[Outcome]) -> Sequence[Sequence[Outcome]]:
        # Every rank has waited for the same copies. The canary's verdicts come at different times,
        # but they steer nothing.
        if self._sharing is not None and any(ended[:2]):
            barrier(self._sharing)
        if self.storage is None and self.ttl is None:
            return ended
        if self._votes and self._votes[-1].done():
            self._votes[-1].result()  # A rank's death steers nothing, so it is raised at once.
        ours = partial(self._vote, [(), (), (), *ended[3:]], self._own_times())
        self._votes.append(self._voter.start("vote", ours))
        stored: Sequence[Sequence[Outcome]] = ()
        if len(self._votes) > self._lag:
            stored, self._times = self._votes.popleft().result()
        return [*ended[:3], *stored[3:]]

    def _vote(
        self, ended: Sequence[Sequence[Outcome]], times: Times
    ) -> tuple[Sequence[Sequence[Outcome]], Times]:
        with failing_together(self._sharing):
            return self.agreement.agree(ended, 0, times), self.agreement.times

    def _unretired_checks(self) -> range:
        return range(0)

    def _finished(self, direction: Direction, wait: bool) -> list[Outcome]:
        due = self._newest[-1 if wait else 0]
        results = self.executor.finished(direction, wait=True, up_to=due)
        for result in results:
            if result.error is not None:
                raise CopyError(f"a {direction} failed on one pipeline stage: {result.error}")
        return [Outcome(result.id, (), result.seconds) for result in results]

    def _condemn(self, stretch: Stretch, page: int, error: CorruptionError) -> None:
        """Keep the bad page, because the other stages do not know of it and would keep theirs."""
