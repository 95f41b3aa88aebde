"""What passes between the planner and a rank's storage: picklable plans, and their results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias, get_args

from hiradix._base.plans.copies import Extent, largest_sizes
from hiradix._base.plans.objects import Chain, Object

Lane: TypeAlias = Literal["lookup", "read", "write"]
LANES: tuple[Lane, ...] = get_args(Lane)
"""The kinds of storage work. The plans of one lane end in the order of their ids."""


class HostPages(NamedTuple):
    """Where an object's pages lie in the arena, as pages of one of the rank's components."""

    item: Object
    component: int
    extents: tuple[Extent, ...]


@dataclass(frozen=True)
class Search:
    """Find the last page from `least` to `limit` at which the store lets a request resume.

    The cache has all that resuming at `hit` needs, and FULL up to `stored`.
    """

    lane: ClassVar[Lane] = "lookup"
    id: int
    chain: Chain
    hit: int
    stored: int
    least: int
    limit: int
    cancel: bool = False


@dataclass(frozen=True)
class Read:
    """Read these objects into their host pages."""

    lane: ClassVar[Lane] = "read"
    id: int
    pages: Sequence[HostPages]
    cancel: bool = False


@dataclass(frozen=True)
class Write:
    """Store any `pages`. Then count the `chain` as used, in its order, and say what is missing."""

    lane: ClassVar[Lane] = "write"
    id: int
    pages: Sequence[HostPages]
    chain: Sequence[Object]


StoragePlan: TypeAlias = Search | Read | Write
"""A search or a read that nobody needs any more is sent again with `cancel`. What has not started
of it is then skipped. It still has exactly one result, which fails if anything was skipped."""


class StorageResult(NamedTuple):
    """The result of a plan that no longer touches the arena. If it has `failed`, nothing else in it
    is known.

    A search has an end from each rank that searched. `missing` are indices of a read's pages or of
    a write's chain. A read has `sizes` as a backup does.
    """

    id: int
    failed: bool = False
    errors: int = 0
    seconds: float = 0.0
    stored_bytes: int = 0
    ends: tuple[int, ...] = ()
    missing: frozenset[int] = frozenset()
    sizes: bytes = b""


def merge_storage_results(results: Sequence[StorageResult]) -> StorageResult:
    """Merge the results that all ranks, or all tasks, have for one plan."""
    return StorageResult(
        results[0].id,
        any(result.failed for result in results),
        sum(result.errors for result in results),
        max(result.seconds for result in results),
        sum(result.stored_bytes for result in results),
        tuple(end for result in results for end in result.ends),
        frozenset().union(*(result.missing for result in results)),
        largest_sizes([result.sizes for result in results]),
    )
