"""The fetches of a server's waiting requests, and how long each request waits for its own."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from hiradix._base.keys import Key
from hiradix._base.units import require_seconds, whole_number
from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.storage_tier.fetches import StorageFetch

_TIMEOUTS_FOR_ROOM = 10  # Running requests may keep the host for long, so even this wait must end.


@dataclass(frozen=True)
class Patience:
    """How long a request waits for storage. The names and the defaults are SGLang's."""

    prefetch_threshold: int = 256
    prefetch_timeout_base: float = 1.0
    prefetch_timeout_per_ki_token: float = 0.25

    def __post_init__(self) -> None:
        whole_number(self.prefetch_threshold, "prefetch_threshold")
        for name in ("prefetch_timeout_base", "prefetch_timeout_per_ki_token"):
            require_seconds(getattr(self, name), name)

    def timeout(self, tokens: int) -> float:
        return self.prefetch_timeout_base + self.prefetch_timeout_per_ki_token * tokens / 1024


class _Waiting(NamedTuple):
    fetch: StorageFetch
    arrived: float


class WaitingFetches:
    """Keeps a request waiting while storage may still lengthen its hit, up to a deadline.

    In a burst, a fetch stands behind others. So its time starts anew whenever one of them has
    served its request, and it runs out only if the store is slow or the line has stopped.
    """

    def __init__(self, planner: Planner[Owner], patience: Patience) -> None:
        self._planner, self._patience, self._size = planner, patience, planner.layout.page_size
        self._waiting: dict[Hashable, _Waiting] = {}
        self._line_moved = -math.inf

    def arrive(self, request: Hashable, key: Key, now: float, most: int | None = None) -> None:
        """Start to fetch a queued request's hit, within `most` tokens."""
        self.leave(request, now)
        if fetch := self._planner.prefetch(key, most, awaited=True):
            self._waiting[request] = _Waiting(fetch, now)

    def leave(self, request: Hashable, now: float) -> None:
        """End the fetch of a request that has been admitted or aborted."""
        if waiting := self._waiting.pop(request, None):
            fetch = waiting.fetch
            if fetch.ready and fetch.reached >= fetch.end > 0:
                self._line_moved = now
            self._planner.end_fetch(fetch)

    def must_wait(self, request: Hashable, now: float, local: int = 0) -> bool:
        """Whether to wait for the fetch, if the server's own cache has `local` of the tokens."""
        if (waiting := self._waiting.get(request)) is None or waiting.fetch.ready:
            return False
        fetch = waiting.fetch
        timeout = self._patience.timeout((fetch.limit - fetch.start) * self._size)
        timeout *= _TIMEOUTS_FOR_ROOM if fetch.delayed else 1
        in_time = now < max(waiting.arrived, self._line_moved) + timeout
        gain = (fetch.end or fetch.limit) * self._size - local
        return in_time and gain >= max(1, self._patience.prefetch_threshold)

    def fetched(self, request: Hashable) -> range:
        """The tokens by which a request's fetch has lengthened its hit so far."""
        if (waiting := self._waiting.get(request)) is None or not waiting.fetch.end:
            return range(0)
        fetch = waiting.fetch
        hit = self._planner.match(fetch.key, fetch.end * self._size).hit
        return range(fetch.start * self._size, hit * self._size)
