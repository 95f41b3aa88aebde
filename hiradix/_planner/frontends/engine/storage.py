"""When a server may use its storage, and how long its queued requests wait for it.

Storage is on only while the weights are known on all ranks and the store can be trusted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

from hiradix._base.errors import StorageError
from hiradix._base.keys import Key
from hiradix._planner.frontends.engine.deletions import TenantDeletions
from hiradix._planner.frontends.engine.needs import Poller
from hiradix._planner.frontends.waiting import Patience, WaitingFetches

PREFETCH_POLICIES = {"best_effort": math.inf, "wait_complete": -math.inf, "timeout": None}
"""For each policy, the time that a request's deadline is held against, if not the real one."""


class EngineStorage:
    def __init__(self, runtime: Poller) -> None:
        self._runtime, self._planner = runtime, runtime.planner
        self._waiting = WaitingFetches(self._planner, Patience())
        self.deletions = TenantDeletions(runtime)
        self.policy = "timeout"
        self.weights_are_changing = False
        self._trusted_at: int | None = 0
        """The canary's findings when the store was last attached or cleared, or None after a clear
        that failed. With any more of them, the store may have wrong KV."""

    def attached(self, patience: Patience) -> None:
        """The runtime has a new store, which stays off until `turn_on`."""
        self._turn_off()
        self._trusted_at = self._planner.stats.violations
        self._waiting = WaitingFetches(self._planner, patience)

    def turn_on(self, identify: Callable[[], str | None]) -> bool:
        """Turn this rank's storage on if it is off and may be on, and return whether it did.

        `identify` names the weights of all ranks, or gives None while it does not know them.
        """
        switch, trusted = self._runtime.storage, self._trusted_at == self._planner.stats.violations
        if switch is None or switch.is_on or self.weights_are_changing or not trusted:
            return False
        if name := identify():
            switch.rename(name)
        return bool(name)

    def arrive(self, attempt: Hashable, key: Key, most: int) -> None:
        """Start to fetch a queued request's hit, within `most` tokens."""
        if not self.deletions.bars_storage(key):
            self._waiting.arrive(attempt, key, self._runtime.seconds, max(0, most - key.lookahead))

    def must_wait(self, attempt: Hashable) -> bool:
        """Ranks may ask about different requests, so this only reads what they have agreed on."""
        now = PREFETCH_POLICIES[self.policy] or self._runtime.seconds
        return self._waiting.must_wait(attempt, now)

    def fetched(self, attempt: Hashable) -> range:
        """The tokens by which storage has lengthened the request's hit so far."""
        return self._waiting.fetched(attempt)

    def leave(self, attempt: Hashable) -> None:
        self._waiting.leave(attempt, self._runtime.seconds)

    def begin_weight_update(self) -> None:
        """Call it before each write to the weights. Even one that fails may have changed some."""
        self.weights_are_changing = True
        self._turn_off()
        self._planner.flush()

    def end_weight_update(self) -> None:
        """The weights are whole again, and no forward has run since the last write began."""
        self.weights_are_changing = False

    def clear(self, first_failure: Callable[[str | None], str | None]) -> str | None:
        """Empty the store, or else return why not, and leave it off until a clear succeeds.

        `first_failure` is a collective call, from this rank's failure to that of any rank.
        """
        switch, tier, cause = self._runtime.storage, self._planner.storage, None
        try:
            if switch is None or tier is None:
                raise StorageError("no backend is attached")
            switch.delete("", tier.flush)
        except StorageError as error:
            cause = str(error)
        if cause := first_failure(cause):
            self._turn_off()
        self._trusted_at = None if cause else self._planner.stats.violations
        return cause

    def finish(self) -> None:
        """Give up the fetches and wait for the writes, on all ranks, as the server shuts down."""
        if self._planner.storage is not None:
            self._planner.end_fetches()
            self._runtime.finish_storage()

    def _turn_off(self) -> None:
        if self._runtime.storage is not None:
            self._runtime.storage.turn_off(None)
