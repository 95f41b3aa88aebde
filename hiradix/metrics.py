"""Prometheus metrics for a cache in any server. Needs the extra [metrics].

    REGISTRY.register(Collector(cache, labels={"model": name}))

A server in prometheus_client's multiprocess mode never asks a worker's collectors, so there the
worker makes a `Publisher` and calls its `update`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from hiradix._base.errors import ClosedError, InvalidArgumentError, missing_extra
from hiradix._base.stats import Capacity, Stats, Usage

try:
    from prometheus_client import Counter, Gauge
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise missing_extra(error, "metrics") from error

__all__ = ["Collector", "Publisher"]

_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_OWN_LABELS = ("tier", "reason", "direction", "component", "state", "result")


class _Cache(Protocol):
    """A `PrefixCache`, or anything else that reports like one."""

    def stats(self) -> Stats: ...

    def capacity(self) -> Capacity: ...


class _Family(NamedTuple):
    """One metric. Each key of `values` has a value for each of the `labels`."""

    name: str
    help: str
    labels: tuple[str, ...]
    values: Mapping[tuple[str, ...], float]

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


def _one(name: str, help_: str, value: float) -> _Family:
    return _Family(f"hiradix_{name}", help_, (), {(): value})


def _by(name: str, help_: str, label: str, values: Mapping[str, float]) -> _Family:
    return _Family(f"hiradix_{name}", help_, (label,), {(k,): v for k, v in values.items()})


def _occupancy(usage: Usage) -> dict[str, int]:
    return {"free": usage.free, "evictable": usage.evictable, "held": usage.held}


def _pools(name: str, help_: str, pools: Mapping[str, Usage]) -> _Family:
    values: dict[tuple[str, ...], float] = {
        (component, state): count
        for component, usage in pools.items()
        for state, count in _occupancy(usage).items()
    }
    return _Family(f"hiradix_{name}", help_, ("component", "state"), values)


def families(cache: _Cache) -> Iterator[_Family]:
    """Yield every metric with its present values, for the classes below and for vLLM."""
    s = cache.stats()
    yield _one("requests_total", "Requests admitted.", s.requests)
    yield _one("prompt_tokens_total", "Prompt tokens, both hits and misses.", s.prompt_tokens)
    hits = {"device": s.hit_device, "host": s.hit_host, "storage": s.hit_storage}
    yield _by("hit_tokens_total", "Prompt tokens served from the cache.", "tier", hits)
    yield _by(
        "miss_tokens_total",
        "Prompt tokens computed: never seen, FULL pages evicted, or a window or state missing.",
        "reason",
        {
            "unseen": s.miss_unseen,
            "evicted": s.miss_evicted,
            "window": s.miss_window,
            "state": s.miss_state,
        },
    )
    for name, help_, backup, restore in (
        ("copies_total", "Copies that succeeded.", s.backups, s.restores),
        ("copy_bytes_total", "Bytes that copies moved.", s.backup_bytes, s.restore_bytes),
        ("copy_seconds_total", "Time that copies took.", s.backup_seconds, s.restore_seconds),
    ):
        yield _by(name, help_, "direction", {"backup": backup, "restore": restore})
    yield _one("failed_copies_total", "Copies that failed.", s.failed_copies)
    packed = {"fit": s.packed_pages, "spilled": s.spilled_pages}
    yield _by("packed_pages_total", "Packed pages that fit or spilled.", "result", packed)
    evicted = {"device": s.device_evicted_pages, "host": s.host_evicted_pages}
    yield _by("evicted_pages_total", "Pages evicted, of all components.", "tier", evicted)
    batches = {"lookup": s.storage_lookups, "read": s.storage_reads, "write": s.storage_writes}
    yield _by("storage_operations_total", "Batches that storage answered.", "direction", batches)
    seconds = {
        "lookup": s.storage_lookup_seconds,
        "read": s.storage_read_seconds,
        "write": s.storage_write_seconds,
    }
    yield _by("storage_seconds_total", "Time until storage answered.", "direction", seconds)
    moved = {"read": s.storage_read_bytes, "write": s.storage_write_bytes}
    yield _by("storage_bytes_total", "Bytes moved, as they are stored.", "direction", moved)
    yield _one(
        "storage_drops_total", "Prefixes not written whole, and refused fetches.", s.storage_drops
    )
    yield _one(
        "storage_errors_total", "Failed calls, and objects that failed a check.", s.storage_errors
    )
    yield _one("canary_violations_total", "Pages that failed the canary's check.", s.violations)
    yield _one("restarts_total", "Fresh starts after a call was cut short.", s.restarts)
    try:
        capacity = cache.capacity()
    except ClosedError:
        return  # A closed cache keeps its counts, and must not fail the whole scrape.
    yield _pools("device_tokens", "Occupancy of the device pools.", capacity.device)
    if capacity.states:
        yield _pools("device_states", "Occupancy of the pools of recurrent state.", capacity.states)
    yield _by("host_bytes", "Occupancy of the host tier.", "state", _occupancy(capacity.host))
    yield _one("copies_in_flight", "Copies not yet retired.", capacity.copies_in_flight)
    yield _one(
        "storage_pending", "Prefetches and writes that have not ended.", capacity.storage_pending
    )
    yield _one("storage_on", "1 while storage is read and written.", int(capacity.storage_on))


def _checked(labels: Mapping[str, object] | None) -> dict[str, str]:
    for name in labels or ():
        if not isinstance(name, str) or not _LABEL_NAME.fullmatch(name):
            raise InvalidArgumentError(f"{name!r} is not a valid Prometheus label name")
        if name in _OWN_LABELS:
            raise InvalidArgumentError(f"the label {name!r} is one of hiradix's own: {_OWN_LABELS}")
    return {name: str(value) for name, value in (labels or {}).items()}


class Collector:
    """Reads `cache` at each scrape. `labels` go on every sample."""

    def __init__(self, cache: _Cache, labels: Mapping[str, object] | None = None) -> None:
        self._cache, self._labels = cache, _checked(labels)

    def collect(self) -> Iterator[Metric]:
        for family in families(self._cache):
            kind = CounterMetricFamily if family.is_counter else GaugeMetricFamily
            metric = kind(family.name, family.help, labels=[*self._labels, *family.labels])
            for labels, value in family.values.items():
                metric.add_metric([*self._labels.values(), *labels], value)
            yield metric


class Publisher:
    """Writes the same metrics to the files under PROMETHEUS_MULTIPROC_DIR."""

    def __init__(self, cache: _Cache, labels: Mapping[str, object] | None = None) -> None:
        self._cache, self._labels = cache, _checked(labels)
        self._metrics: dict[str, Counter | Gauge] = {}
        self._written: dict[tuple[str, ...], float] = {}
        self.update()

    def update(self) -> None:
        for family in families(self._cache):
            for labels, value in family.values.items():
                before = self._written.get(key := (family.name, *labels))
                if value == before:
                    continue
                self._written[key] = value
                metric = self._metric(family)
                if values := (*self._labels.values(), *labels):
                    metric = metric.labels(*values)
                if isinstance(metric, Counter):
                    metric.inc(value - (before or 0))
                else:
                    metric.set(value)

    def _metric(self, family: _Family) -> Counter | Gauge:
        if family.name not in self._metrics:
            what = (family.name, family.help, [*self._labels, *family.labels])
            self._metrics[family.name] = (
                Counter(*what, registry=None)
                if family.is_counter
                else Gauge(*what, registry=None, multiprocess_mode="livesum")
            )
        return self._metrics[family.name]
