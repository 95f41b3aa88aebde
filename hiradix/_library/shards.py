"""Refuses storage to a cache that cannot tell which part of a model's KV it has.

The shards of a model have the same layout, so they would read each other's objects. A rank's number
in the whole job is no answer, because data-parallel replicas should share.
"""

from __future__ import annotations

import os

import torch.distributed as dist

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Layout
from hiradix._storage.config import WHOLE, Storage


def require_known_shard(
    storage: Storage, layout: Layout, group: dist.ProcessGroup | None, pipeline_ranks: int | None
) -> None:
    """Raise unless every rank of the model gets its own names for objects. The model has
    `pipeline_ranks` in a pipeline, and otherwise it may have all the ranks of the job."""
    ranks = pipeline_ranks or _ranks_of_the_job()
    # Names have the group's rank and the context-parallel one, and the first may imply the second.
    told_apart = max(group.size() if group else 1, layout.context_parallel[0])
    if storage.shard is None and told_apart < ranks:
        why = f"its group has only {group.size()}" if group else "it has no group"
        raise InvalidArgumentError(
            f"the cache cannot tell which shard of the model it stores: there are {ranks} ranks, "
            f"and {why}. Pass the group of all ranks, or name the shard, as in "
            f"Storage(shard='heads 2 of 4'). Say Storage(shard={WHOLE!r}) if this rank or its "
            "group has the whole model, or if `model` names the shard already"
        )


def _ranks_of_the_job() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    # A launcher such as torchrun has said so before the program makes its process group.
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else 1
