"""Deletes a tenant's KV from all three tiers, while the server goes on serving.

    begin ─▶ outcome, asked again until every rank has one ─▶ end, unless a rank has failed

Ranks that share a store finish at different times, and one could fetch what another has yet to
delete. So the tenant does without storage from `begin` to `end`, and after a failure until a later
deletion ends. Ranks that share a tree must make `begin` and `end` in the same step.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from hiradix._base.errors import StorageError
from hiradix._base.keys import Key, Namespace
from hiradix._base.plans.objects import tags_covered
from hiradix._planner.frontends.engine.needs import Poller, StorageSwitch


class Outcome(NamedTuple):
    """How a deletion has ended on this rank. Without a `failure`, it has left nothing."""

    failure: str | None = None


class _Deletion(NamedTuple):
    name: Hashable
    switch: StorageSwitch | None
    steps: Iterator[bool]


class TenantDeletions:
    """A tenant is a salt. Each deletion has a `name`, as several of one tenant may overlap."""

    def __init__(self, runtime: Poller) -> None:
        self._runtime, self._planner = runtime, runtime.planner
        self._latest: dict[str, _Deletion] = {}

    def bars_storage(self, key: Key) -> bool:
        return key.root[0] in self._latest

    def begin(self, salt: str, name: Hashable) -> None:
        """Drop the tenant's KV from memory, and take over from its earlier deletion, if any."""
        self._planner.flush(tenant := Namespace(salt))
        switch = self._runtime.storage
        steps = switch.deletion(tags_covered(tenant)) if switch else iter([True])
        self._latest[salt] = _Deletion(name, switch, steps)

    def outcome(self, salt: str, name: Hashable) -> Outcome | None:
        """Move the deletion on without waiting. Once it has an outcome, do not ask again."""
        deletion = self._latest.get(salt)
        if deletion is None or deletion.name != name:
            return Outcome("a later deletion of this tenant has taken over")
        if deletion.switch is not self._runtime.storage:
            return Outcome("storage was attached or detached meanwhile")
        try:
            return Outcome() if next(deletion.steps) else None
        except StorageError as error:
            return Outcome(str(error))

    def end(self, salt: str, name: Hashable) -> None:
        """Drop what the tenant has cached since `begin`, and let it use storage again."""
        self._planner.flush(Namespace(salt))
        if salt in self._latest and self._latest[salt].name == name:
            del self._latest[salt]
