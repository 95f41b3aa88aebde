"""Counters and occupancy, as users see them."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    """Counts since the cache was made.

    Each prompt token is in exactly one of the seven `hit_` and `miss_` counts. A host hit is a
    token that the device alone could not have served, and a storage hit is the first use of one
    that a prefetch has brought. Copies count their bytes as unpacked, and storage as stored, by
    all ranks together.
    """

    requests: int = 0
    prompt_tokens: int = 0
    hit_device: int = 0
    hit_host: int = 0
    miss_unseen: int = 0
    miss_evicted: int = 0
    miss_window: int = 0
    backups: int = 0
    restores: int = 0
    backup_bytes: int = 0
    restore_bytes: int = 0
    backup_seconds: float = 0.0
    restore_seconds: float = 0.0
    failed_copies: int = 0
    packed_pages: int = 0
    spilled_pages: int = 0
    device_evicted_pages: int = 0
    host_evicted_pages: int = 0
    violations: int = 0
    restarts: int = 0
    miss_state: int = 0
    hit_storage: int = 0
    storage_lookups: int = 0
    storage_reads: int = 0
    storage_writes: int = 0
    storage_read_bytes: int = 0
    storage_write_bytes: int = 0
    storage_lookup_seconds: float = 0.0
    storage_read_seconds: float = 0.0
    storage_write_seconds: float = 0.0
    storage_drops: int = 0
    storage_errors: int = 0

    @property
    def hit_rate(self) -> float:
        return (self.hit_device + self.hit_host + self.hit_storage) / max(self.prompt_tokens, 1)


def add_at_once(stats: Stats, **amounts: float) -> None:
    """Add to several counts in one step, so that an interrupt cannot leave them inconsistent."""
    counts = vars(stats)
    counts.update({name: counts[name] + amount for name, amount in amounts.items()})


@dataclass(frozen=True)
class Usage:
    """The occupancy of one pool: `free` is unused, `evictable` is cached, and the rest is held."""

    total: int
    free: int
    evictable: int

    @property
    def held(self) -> int:
        return self.total - self.free - self.evictable

    @property
    def available(self) -> int:
        return self.free + self.evictable


@dataclass(frozen=True)
class Capacity:
    """The occupancy of a cache. `device` is in tokens and `states` in states, both by component
    name, and `host` is in bytes."""

    device: dict[str, Usage]
    host: Usage
    copies_in_flight: int
    states: dict[str, Usage] = field(default_factory=dict)
    storage_pending: int = 0
    """The unfinished work in storage, which is 0 once every prefetch and every write has ended."""
    storage_on: bool = False
    """Whether the cache has storage, and knows for which weights to read and write it."""


@dataclass(frozen=True)
class Fit:
    """Whether a request or a step fits `now`, which is also the truth value, or `ever` could."""

    now: bool
    ever: bool = True
    reason: str = ""

    def __bool__(self) -> bool:
        return self.now


@dataclass(frozen=True)
class Match:
    """A prompt's `hit` in tokens, and how much of it needs no restore."""

    hit: int
    device_hit: int

    @property
    def host_hit(self) -> int:
        return self.hit - self.device_hit
