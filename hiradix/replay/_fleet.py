"""Equal replicas behind a router, and the storage that they share."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable
from typing import Any

from hiradix._base.errors import InvalidArgumentError, NeverFitsError
from hiradix._base.keys import Key, Namespace, Tokens, TokensLike, as_tokens
from hiradix._base.layout import Layout
from hiradix._base.options import as_bool, require_type
from hiradix._base.plans.objects import span_pages
from hiradix._base.units import format_size, parse_size, whole_number
from hiradix._planner.frontends.waiting import Patience
from hiradix._planner.recording.recorder import prompt_identity
from hiradix._planner.tree.node import Hints
from hiradix._storage.store import BLOCK
from hiradix.replay._own_replica import OwnReplica
from hiradix.replay._replica import Overlaps, Replica
from hiradix.replay._routing import ROUTES, make_router
from hiradix.replay._setting import MAX_PAGES, Setting, Sizes, VllmSetting, sizes_of
from hiradix.replay._storage import SizeStore
from hiradix.replay._vllm_replica import VllmReplica

MAX_REPLICAS = 4096
MAX_BYTES = 1 << 52
"""The limit of the storage, and of all hosts together, whose arenas' records take real memory."""


class Fleet:
    """Empty caches that move no bytes: `replicas` of one setting, which share `storage` bytes.

    Storage takes no time: a fetch ends before its request runs, and a write before the next one.
    """

    def __init__(
        self,
        setting: Setting,
        *,
        replicas: int = 1,
        route: str = ROUTES[0],
        storage: int | str = 0,
        prefetch_threshold: int = Patience.prefetch_threshold,
    ) -> None:
        require_type(setting, Setting, "setting")
        replicas, budget = whole_number(replicas, "replicas", 1), parse_size(storage, "storage")
        self._setting, self._sizes = setting, sizes_of(setting)
        _check_limits(setting.layout, self._sizes, replicas, budget)
        self._threshold = whole_number(prefetch_threshold, "prefetch_threshold")
        self._route, self._router = route, make_router(route, replicas, setting)
        self._store, self._overlaps = SizeStore(budget), Overlaps()
        self._replicas: dict[int, Replica] = {}  # Each is made for its first request.
        self._unflushed: dict[Replica, None] = {}  # These have served since the last flush.
        self._waiting: dict[Hashable, deque[int]] = {}
        """For each `prompt_identity`, the replicas at which such requests wait."""
        self._requests = [0] * replicas
        self._never_fit = self._never_fit_tokens = self._nanoseconds = 0

    def expect(
        self, prompt: TokensLike, namespace: Namespace | None = None, *, answer: TokensLike = ()
    ) -> None:
        """Queues a request, so that its prefix is evicted last. It is served where it waits."""
        index = self._choose(key := _checked_key(prompt, namespace), as_tokens(answer))
        self._waiting.setdefault(prompt_identity(key), deque()).append(index)
        self._replicas[index].planner.expect(key)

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
        """Prefills a prompt, generates its `answer`, and returns its hit in tokens.

        The request keeps its pages while `overlap` later ones are served, unless they need them.
        """
        as_bool(keep, "keep")
        key, answer = _checked_key(prompt, namespace), as_tokens(answer)
        hints = Hints(whole_number(priority, "priority"), keep)
        overlap = whole_number(overlap, "overlap")
        if self._waiting and (queue := self._waiting.get(name := prompt_identity(key))):
            index = queue.popleft()
            if not queue:
                del self._waiting[name]
        else:
            index = self._choose(key, answer)
        self._requests[index] += 1
        self._unflushed[replica := self._replicas[index]] = None
        start = time.thread_time_ns()
        try:
            hit = replica.serve(key, answer, hints, overlap)
        except NeverFitsError:
            hit = 0
            self._never_fit += 1
            self._never_fit_tokens += len(key.tokens)
        self._nanoseconds += time.thread_time_ns() - start
        return hit

    def flush(self) -> None:
        """Empties every device and host. Storage keeps what it has."""
        for replica in self._unflushed:
            replica.flush()
        self._unflushed.clear()

    def finish(self) -> dict[str, Any]:
        """Ends the running requests and the copies in flight, and reports on all that was served.

        Counts are those of all replicas together, and sizes are those of one.
        """
        for replica in self._replicas.values():
            replica.finish()
        replicas, setting, sizes = self._replicas.values(), self._setting, self._sizes
        layout = setting.layout

        def total(name: str) -> int:
            return sum(getattr(replica.planner.stats, name) for replica in replicas)

        requests = total("requests") + self._never_fit
        tokens = total("prompt_tokens") + self._never_fit_tokens
        hits = {tier: total(f"hit_{tier}") for tier in ("device", "host", "storage")}
        misses = {why: total(f"miss_{why}") for why in ("unseen", "evicted", "window", "state")}
        return {
            "requests": requests,
            "prompt_tokens": tokens,
            "hit_rate": sum(hits.values()) / max(tokens, 1),
            "hits": hits,
            "misses": misses | {"never_fit": self._never_fit_tokens},
            "bytes_copied": {
                "to_host": total("backup_bytes"),
                "to_device": total("restore_bytes"),
                "to_storage": total("storage_write_bytes"),
                "from_storage": total("storage_read_bytes"),
            },
            "never_fit_requests": self._never_fit,
            "waits_for_copies": sum(replica.waits for replica in replicas),
            "us_per_request": round(self._nanoseconds / 1000 / max(requests, 1), 1),
            "page_size": layout.page_size,
            "chunk": sizes.chunk,
            "device_tokens": {
                component.name: pages * layout.page_size
                for component, pages in zip(layout.components, sizes.pages, strict=True)
                if component.buffers and not component.state
            },
            "device_states": sizes.pages[-1] if layout.components[-1].state else 0,
            "device_bytes": setting.device_bytes,
            "host_bytes": sizes.host_bytes,
            "packed": setting.pack,
            "eviction": setting.eviction,
            "replicas": len(self._requests),
            "route": self._route,
            "requests_by_replica": list(self._requests),
            "storage_bytes": self._store.budget,
            "storage_used_bytes": self._store.used,
        }

    def _choose(self, key: Key, answer: Tokens) -> int:
        """Routes a request, and returns the number of its replica."""
        if (index := self._router(key, answer)) not in self._replicas:
            setting, rest = self._setting, (self._sizes, self._overlaps, self._store)
            replica = self._replicas[index] = (
                VllmReplica(setting, *rest)
                if isinstance(setting, VllmSetting)
                else OwnReplica(setting, *rest)
            )
            if self._store.budget:
                replica.attach_storage(span_pages(replica.planner.geometry), self._threshold)
        return index


class Replayer(Fleet):
    """One empty cache: a fleet of one without storage, whose result leaves both out."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)

    def finish(self) -> dict[str, Any]:
        report = super().finish()
        del report["replicas"], report["route"], report["requests_by_replica"]
        del report["storage_bytes"], report["storage_used_bytes"], report["hits"]["storage"]
        del report["bytes_copied"]["to_storage"], report["bytes_copied"]["from_storage"]
        return report


def _check_limits(layout: Layout, sizes: Sizes, replicas: int, storage: int) -> None:
    if replicas > MAX_REPLICAS:
        raise InvalidArgumentError(f"replicas must be at most {MAX_REPLICAS:,}, got {replicas:,}")
    if replicas * max(sizes.pages) > MAX_PAGES or replicas * sizes.host_bytes > MAX_BYTES:
        raise InvalidArgumentError(
            f"replicas is too large for caches of this size: all together have at most "
            f"{MAX_PAGES:,} pages in a device pool and {format_size(MAX_BYTES)} of host memory"
        )
    if storage > MAX_BYTES:
        raise InvalidArgumentError(f"storage is too large: the most is {format_size(MAX_BYTES)}")
    if 0 < storage < (page := max(BLOCK, sum(layout.page_bytes))):
        raise InvalidArgumentError(
            f"storage is {format_size(storage)}, but one page takes {format_size(page)}. Give a "
            'size such as "2TiB", or 0 for none.'
        )
    if storage and not sizes.host_bytes:
        raise InvalidArgumentError("storage fills the host tier, so it needs host memory")


def _checked_key(prompt: TokensLike, namespace: Namespace | None) -> Key:
    if not len(tokens := as_tokens(prompt)):
        raise InvalidArgumentError("the prompt is empty")
    return Key(tokens, namespace)
