"""How the caches of a pipeline's stages come to agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch.distributed as dist

from hiradix._base.errors import InvalidArgumentError, UnsupportedError
from hiradix._base.options import require_type
from hiradix._base.units import whole_number
from hiradix._runtime.ranks import require_gloo
from hiradix._storage.config import Storage

_LONGEST_LAG = 1 << 16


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
    group: dist.ProcessGroup | None,
    identical_ranks: int,
) -> None:
    """Refuse a pipeline that does not go with the other options of its cache."""
    require_type(pipeline, Pipeline, "pipeline")
    if pack:
        raise UnsupportedError("a pipeline does not pack: its stages' pages would differ in size")
    if storage and group is None:
        raise InvalidArgumentError("a pipeline with storage needs the group of all its ranks")
    if identical_ranks != 1 and pipeline.stage_group is None:
        raise InvalidArgumentError("a pipeline with identical_ranks needs its stage_group")
