"""The calls of `BasePrefixCache` that only read. The scheduler asks for sizes on every step."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sglang.srt.mem_cache import base_prefix_cache as base
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from hiradix._base.layout import FULL
from hiradix._base.plans.copies import CopyResult
from hiradix._base.stats import Capacity, Stats
from hiradix._planner.frontends.engine.requests import EngineRequests
from hiradix._planner.frontends.engine.view import EngineView
from hiradix._planner.invariants import check_planner
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import Request
from hiradix._planner.tree.node import Copy, Node
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix.integrations.sglang._adapters import Adapters
from hiradix.integrations.sglang._events import KVEvents
from hiradix.integrations.sglang._pools import STATE, SWA

if TYPE_CHECKING:
    from hiradix.metrics import Publisher

logger = logging.getLogger("hiradix")


class _Top:
    """SGLang's root, above the namespaces' roots. As a node handle it means a miss."""

    def __init__(self, roots: dict[Hashable, Node]) -> None:
        self.children = roots


class _HostPool:
    """Gives SGLang's own gauges the host tier's size, as the FULL tokens that it could hold."""

    def __init__(self, view: EngineView, page_size: int) -> None:
        self._view, self._size = view, page_size
        self.logical_size = view.host_pages()[0] * page_size

    def available_size(self) -> int:
        return self._view.host_pages()[1] * self._size


class ReadingCalls(base.BasePrefixCache):  # type: ignore[misc]
    request_mamba_only = False
    swa_retain_window: int | None = None  # SGLang's property would work it out on every step.

    def __init__(
        self,
        context: Any,
        runtime: Runtime[EngineOwner],
        pages: EnginePages,
        requests: EngineRequests,
    ) -> None:
        self.context, self.runtime, self.pages, self.requests = context, runtime, pages, requests
        planner, params = runtime.planner, context.params
        self.view = EngineView(planner)
        self.req_to_token_pool = params.req_to_token_pool
        self.token_to_kv_pool_allocator = params.token_to_kv_pool_allocator
        self.page_size: int = params.page_size
        self.logical_page_size, self.disable = self.page_size, False
        self.sliding_window_size = params.sliding_window_size
        self.supports_media_prefix = params.enable_media_prefix
        self.window: str | None = self.token_to_kv_pool_allocator.target_window_pool()
        """SGLang's name for the SWA pool."""
        self.root_node = _Top(self.view.roots)
        self.full_kv_pool_host = _HostPool(self.view, self.page_size)
        self.adapters = Adapters()
        self.kv_events = None
        if params.enable_kv_cache_events:
            self.kv_events = KVEvents(planner, params, self.adapters.names)
        self.swa_retain_window = params.swa_retain_window
        self._windows = ((self.window, self.swa_retain_window),) if self.window else ()
        self._evictable = self.view.evictable
        self.publisher: Publisher | None = None

    # These answers are also SGLang's defaults, which a release may change.
    def supports_prefix_sharing(self) -> bool:
        return True

    def supports_fast_match_prefix(self) -> bool:
        return False

    load_back_is_cache_owned = supports_prefix_sharing
    probes_external_store = forwards_kv_hints = supports_fast_match_prefix
    can_poll_prefetch_progress = supports_fast_match_prefix
    storage_kv_events_enabled = False

    def supports_swa(self) -> bool:
        return self.window is not None

    def window_slots(self) -> tuple[Any, ...]:
        return (ComponentType.SWA,) if self.window else ()

    def window_sub_pools(self) -> tuple[tuple[str, int], ...]:
        return self._windows

    window_lengths = window_sub_pools

    def full_evictable_size(self) -> int:
        return self._evictable[FULL].weight * self.page_size

    def full_protected_size(self) -> int:
        return self.total_size() - self.full_evictable_size()

    evictable_size, protected_size = full_evictable_size, full_protected_size

    def window_evictable_size(self, sub_pool: str) -> int:
        return self._evictable[SWA].weight * self.page_size

    def window_protected_size(self, sub_pool: str) -> int:
        return self.pages.owned(SWA) * self.page_size - self.window_evictable_size(sub_pool)

    def supports_mamba(self) -> bool:
        return self.requests.states is not None

    def mamba_evictable_size(self, include_pinned: bool = True) -> int:
        return self._evictable[STATE].weight

    def mamba_protected_size(self) -> int:
        return self.pages.owned(STATE) - self.mamba_evictable_size()

    def all_values_flatten(self) -> torch.Tensor:
        """This method and the next serve only SGLang's report of a leak."""
        slots = torch.arange(self.page_size) + self._owned(FULL).cpu()[:, None] * self.page_size
        return slots.flatten()

    def all_mamba_values_flatten(self) -> torch.Tensor:
        return self._owned(STATE)

    def total_size(self) -> int:
        return self.pages.owned(FULL) * self.page_size

    def resolve_node_handle(self, handle: object) -> Node | _Top:
        if isinstance(handle, Request) and handle.end:
            return next(node for node in handle.hold.tip.ancestry() if node.start < handle.end)
        return self.root_node

    def path_token_lens(self, nodes: Sequence[Any]) -> list[tuple[tuple[int, int], ...]]:
        paths = [
            list(tip.ancestry()) if isinstance(tip, Node) else []
            for tip in map(self.resolve_node_handle, nodes)
        ]
        size = self.page_size
        return [tuple((n.serial, (n.end - n.start) * size) for n in path[::-1]) for path in paths]

    def stats(self) -> Stats:
        return self.runtime.planner.stats

    def capacity(self) -> Capacity:
        return self.runtime.capacity()

    def start_metrics(self, labels: Mapping[str, object]) -> None:
        from hiradix.metrics import Publisher

        self.publisher = Publisher(self, labels)
        self.init_metrics_collector()
        self.view.watch_copies(self._count_copy)

    def publish_metrics(self) -> None:
        self.requests.changed = False
        if self.publisher is not None:
            self.publisher.update()

    def sanity_check(self) -> None:
        check_planner(self.runtime.planner)

    def pretty_print(self) -> None:
        logger.info("%s, %s", self.capacity(), self.stats())

    def _count_copy(self, copy: Copy, result: CopyResult) -> None:
        """Feed the series of SGLang's own cache, so that dashboards built on them keep working."""
        if result.error is not None:
            return
        series = self.metrics_collector
        name = "backup" if copy.direction == "backup" else "load_back"
        for component, pages, _ in copy.pieces:
            count = getattr(series, f"increment_{name}_num_tokens")
            if component == STATE and self.requests.states:
                count(len(pages), "mamba")
            else:
                count(len(pages) * self.page_size, "kv" if component == FULL else "swa")
        getattr(series, f"increment_{name}_num_bytes")(copy.bytes)
        getattr(series, f"observe_{name}_duration")(result.seconds)

    def _owned(self, component: int) -> torch.Tensor:
        free = self.pages.free_lists[component]
        handles = np.arange(1, free.capacity + 1, dtype=np.int32)
        return self.pages.resolve(component, np.setdiff1d(handles, free.contents()))
