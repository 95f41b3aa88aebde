"""A scheduler's part in `POST /hiradix/delete`. No step waits for the store or for another rank."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from hiradix._planner.frontends.engine.deletions import TenantDeletions
from hiradix.integrations.sglang._deletion_route import PENDING

logger = logging.getLogger("hiradix")


class DeletionSteps:
    """Pipeline stages and data-parallel ranks get each message at different times. So they leave
    their outcomes in their group's key-value store, and the rank that replies reads them there."""

    def __init__(self, deletions: TenantDeletions) -> None:
        assert dist.group.WORLD is not None
        self._deletions, self._group = deletions, dist.group.WORLD
        self.outdated: WeakSet[Any] = WeakSet()
        """The requests that the scheduler had when their tenant was deleted."""

    def take(self, reqs: Iterable[Any], step: str, salt: str, name: str) -> str | None:
        """Take a step beside the live `reqs`. Returns `PENDING` or a failure, if there is one."""
        store = self._group.get_group_store()
        keys = [f"hiradix/deletion/{name}/{rank}" for rank in range(self._group.size())]
        ours = keys[self._group.rank()]
        if step == "ask":
            if not store.check([ours]) and (outcome := self._deletions.outcome(salt, name)):
                store.set(ours, outcome.failure or "")
                if outcome.failure:
                    logger.error("hiradix: a tenant was not deleted, as %s", outcome.failure)
            if not store.check(keys):
                return PENDING
            return next((failure.decode() for failure in store.multi_get(keys) if failure), None)
        self.outdated.update(req for req in reqs if req._user_cache_salt == salt)  # noqa: SLF001
        if step == "begin":
            self._deletions.begin(salt, name)
        else:
            self._deletions.end(salt, name)
        return None
