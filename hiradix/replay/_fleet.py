"""Equal replicas behind a router, and the storage that they share."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import Key, Namespace, Tokens, TokensLike, as_tokens
from hiradix._base.units import format_size, parse_size, whole_number
from hiradix._planner.recording.recorder import prompt_identity
from hiradix._storage.store import BLOCK
from hiradix.replay._overlaps import Overlaps
from hiradix.replay._routing import ROUTES, make_router
from hiradix.replay._run import MAX_PAGES, Replayer, Setting, checked_key, checked_request
from hiradix.replay._storage import SizeStore, StorageLink

MAX_REPLICAS = 4096
MAX_BYTES = 1 << 52
"""Of all hosts together, whose arenas' records are real, and of the storage."""
PREFETCH_THRESHOLD = 256  # The default of both servers.

_SUMS = ("requests", "prompt_tokens", "never_fit_requests", "waits_for_copies")
_GROUPS_OF_SUMS = ("hits", "misses", "bytes_copied")


class Fleet:
    """So many `replicas` of a setting, which share `storage` bytes.

    Storage takes no time: a fetch ends before its request runs, and a write before the next one.
    """

    def __init__(
        self,
        setting: Setting,
        *,
        replicas: int = 1,
        route: str = ROUTES[0],
        storage: int | str = 0,
        prefetch_threshold: int = PREFETCH_THRESHOLD,
    ) -> None:
        replicas, budget = whole_number(replicas, "replicas", 1), parse_size(storage, "storage")
        check_fleet(setting, replicas, budget)
        self._setting, self._route, self._store = setting, route, SizeStore(budget)
        self._threshold = whole_number(prefetch_threshold, "prefetch_threshold")
        self._router, self._requests = make_router(route, replicas, setting), [0] * replicas
        self._overlaps = Overlaps()
        self._replicas = {0: self._new_replica()}  # The others are made for their first request.
        self._unflushed: dict[Replayer, None] = {}
        self._waiting: dict[Hashable, deque[int]] = {}
        """By `prompt_identity`, the replicas at which requests wait."""

    def expect(
        self, prompt: TokensLike, namespace: Namespace | None = None, *, answer: TokensLike = ()
    ) -> None:
        """`Replayer.expect`. The request is routed now, and later served where it has waited."""
        index = self._choose(key := checked_key(prompt, namespace), as_tokens(answer))
        self._waiting.setdefault(prompt_identity(key), deque()).append(index)
        self._replicas[index]._planner.expect(key)

    def serve(
        self,
        prompt: TokensLike,
        namespace: Namespace | None = None,
        *,
        answer: TokensLike = (),
        priority: int = 0,
        keep: bool = True,
        overlap: int = 0,
    ) -> int:
        """`Replayer.serve`, on the replica that the router chooses."""
        request = checked_request(prompt, namespace, answer, priority, keep, overlap)
        if self._waiting and (queue := self._waiting.get(name := prompt_identity(request[0]))):
            index = queue.popleft()
            if not queue:
                del self._waiting[name]
        else:
            index = self._choose(*request[:2])
        self._requests[index] += 1
        self._unflushed[replica := self._replicas[index]] = None
        return replica._serve(*request)

    def flush(self) -> None:
        """Empty every device and host. Storage keeps what it has."""
        for replica in self._unflushed:
            replica.flush()
        self._unflushed.clear()

    def finish(self) -> dict[str, Any]:
        """`Replayer.finish` for all replicas together. The sizes are those of one."""
        replicas = self._replicas.values()
        report = _add_up([replica.finish() for replica in replicas])
        stats = [replica._planner.stats for replica in replicas]
        report["hits"]["storage"] = sum(ours.hit_storage for ours in stats)
        report["bytes_copied"] |= {
            "to_storage": sum(ours.storage_write_bytes for ours in stats),
            "from_storage": sum(ours.storage_read_bytes for ours in stats),
        }
        nanoseconds = sum(replica._nanoseconds for replica in replicas)
        return report | {
            "hit_rate": sum(report["hits"].values()) / max(report["prompt_tokens"], 1),
            "us_per_request": round(nanoseconds / 1000 / max(report["requests"], 1), 1),
            "replicas": len(self._requests),
            "route": self._route,
            "requests_by_replica": list(self._requests),
            "storage_bytes": self._store.budget,
            "storage_used_bytes": self._store.used,
        }

    def _choose(self, key: Key, answer: Tokens) -> int:
        if (index := self._router(key, answer)) not in self._replicas:
            self._replicas[index] = self._new_replica()
        return index

    def _new_replica(self) -> Replayer:
        replica = Replayer(self._setting)
        replica._driver.overlaps = self._overlaps
        if self._store.budget:
            replica._driver.storage = StorageLink(replica._planner, self._store, self._threshold)
        return replica


def check_fleet(setting: Setting, replicas: int, storage: int) -> None:
    if not isinstance(setting, Setting):
        raise InvalidArgumentError(f"setting must be a Setting, got {type(setting).__name__}")
    if replicas > MAX_REPLICAS:
        raise InvalidArgumentError(f"replicas must be at most {MAX_REPLICAS:,}, got {replicas:,}")
    if replicas * max(setting._pages) > MAX_PAGES or replicas * setting._host_bytes > MAX_BYTES:
        raise InvalidArgumentError(
            f"replicas is too large for caches of this size: all together have at most "
            f"{MAX_PAGES:,} pages in a device pool and {format_size(MAX_BYTES)} of host memory"
        )
    if storage > MAX_BYTES:
        raise InvalidArgumentError(f"storage is too large: the most is {format_size(MAX_BYTES)}")
    if 0 < storage < (page := max(BLOCK, sum(setting.layout.page_bytes))):
        raise InvalidArgumentError(
            f"storage is {format_size(storage)}, but one page takes {format_size(page)}. Give a "
            'size such as "2TiB", or 0 for none.'
        )
    if storage and not setting._host_bytes:
        raise InvalidArgumentError("storage fills the host tier, so it needs host memory")


def _add_up(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    total = dict(reports[0])
    for name in _SUMS:
        total[name] = sum(report[name] for report in reports)
    for group in _GROUPS_OF_SUMS:
        total[group] = {name: sum(r[group][name] for r in reports) for name in total[group]}
    return total
