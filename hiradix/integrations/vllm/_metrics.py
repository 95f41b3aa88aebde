"""hiradix's series on vLLM's /metrics, which is in another process than the scheduler."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

from hiradix._base.stats import Capacity, Stats, Usage
from hiradix._planner.frontends.host_only.frontend import HostOnlyFrontend
from hiradix.metrics import families

_GAUGES = ("copies_in_flight", "storage_pending", "storage_on")


@dataclass
class Changes(metrics.KVConnectorStats):  # type: ignore[misc]
    """`data` has the latest occupancy, and the growth of each count. Totals would be wrong, because
    each message reaches only one of several API servers."""

    def aggregate(self, other: Changes) -> Changes:
        if self.is_empty() or other.is_empty():
            return Changes(self.data or other.data)
        ours, theirs = self.data["counts"], other.data["counts"]
        counts = {name: ours.get(name, 0) + theirs.get(name, 0) for name in ours | theirs}
        return Changes({**other.data, "counts": counts})

    def reduce(self) -> dict[str, float]:
        return {name: round(count, 3) for name, count in self.data["counts"].items()}

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def stats(self) -> Stats:
        return Stats(**self.data["counts"])

    def capacity(self) -> Capacity:
        return Capacity({}, Usage(*self.data["host"]), **self.data["gauges"])


class Reporter:
    """Tells the API server, from the scheduler, how the counts have changed."""

    def __init__(self, frontend: HostOnlyFrontend) -> None:
        self._frontend, self._stats = frontend, vars(Stats())
        self._capacity: Capacity | None = None

    def changes(self) -> Changes | None:
        stats, capacity = vars(self._frontend.planner.stats), self._frontend.capacity()
        if (stats, capacity) == (self._stats, self._capacity):
            return None
        before, self._stats, self._capacity = self._stats, dict(stats), capacity
        counts = {name: n - before[name] for name, n in stats.items() if n != before[name]}
        host = [capacity.host.total, capacity.host.free, capacity.host.evictable]
        gauges = {name: getattr(capacity, name) for name in _GAUGES}
        return Changes({"counts": counts, "host": host, "gauges": gauges})


class Series(metrics.KVConnectorPromMetrics):  # type: ignore[misc]
    """Turns the reported changes into Prometheus series, in the API server."""

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for family in families(Changes(transfer_stats_data)):
            kind = self._counter_cls if family.is_counter else self._gauge_cls
            metric = _metric(kind, family.name, family.help, (*self._labelnames, *family.labels))
            for labels, value in family.values.items():
                sample = metric.labels(*engine, *labels)
                (sample.inc if family.is_counter else sample.set)(value)


@functools.cache  # For a second engine in a process, vLLM unregisters only its own series.
def _metric(kind: Any, name: str, help_: str, labels: tuple[str, ...]) -> Any:
    mode = {} if name.endswith("_total") else {"multiprocess_mode": "mostrecent"}
    return kind(name=name, documentation=help_, labelnames=labels, **mode)
