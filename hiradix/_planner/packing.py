"""How much room a packed page gets, and which pages keep their spill.

Room is allocated before the kernel runs, so a component's stride follows what its recent pages
needed. Until its backup ends, each page also has a spill that is enough for any bytes.
"""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hiradix._base.layout import Layout
from hiradix._base.plans.codes import longest_packed
from hiradix._base.plans.copies import ALIGN, PACKED, RAW, Extent, round_up
from hiradix._base.plans.host_pages import PageFormat, is_worth_packing
from hiradix._base.stats import Stats, add_at_once
from hiradix._planner.tree.node import Backup

logger = logging.getLogger("hiradix")

# A survey is a backup that reports the packed size of each page. It costs the ranks a collective
# call, so after the first backups only some are surveys.
_FIRST_SURVEYS, _SURVEY_EVERY = 32, 16
_SAMPLES_OF_A_BACKUP, _SAMPLES = 64, 2048
_SAMPLES_TO_RAISE, _SAMPLES_TO_LOWER = 16, 256
_OUTLIER = 25  # A page more than 1/25 above the 90th percentile of sizes is left to overflow.
# A stride has 1/500 to spare, and shrinks only to gain at least 1/200.
_MARGIN, _LEAST_GAIN = 500, 200


class Footprint(NamedTuple):
    """The bytes that one host page takes of each plane, and the page's format."""

    stride: int
    format: int = RAW
    spill: int = 0


class _Rate:
    """The stride of one component, whose pages are each packed as `members` equal blocks."""

    def __init__(self, name: str, page: PageFormat, members: int, *, enabled: bool) -> None:
        self.members, self.packs, self.raw = members, enabled and bool(page.kinds), page.slice_bytes
        self.longest = members * longest_packed(self.raw // members)
        self.stride = round_up(page.usual_bytes, members * ALIGN) if self.packs else self.raw
        self._name, self._recent = name, np.zeros(0, np.int64)

    def observe(self, sizes: NDArray[np.int64]) -> None:
        """Learn from the packed sizes of one copy's pages, and change the stride if need be."""
        step = -(-len(sizes) // _SAMPLES_OF_A_BACKUP)
        self._recent = np.concatenate([self._recent, np.sort(sizes)[::-step]])[-_SAMPLES:]
        recent = np.sort(self._recent)
        most = recent[(len(recent) - 1) * 9 // 10]
        largest = int(recent[recent <= most + most // _OUTLIER][-1])
        wanted = round_up(largest + largest // _MARGIN, self.members * ALIGN)
        if largest > self.stride and len(recent) >= _SAMPLES_TO_RAISE:
            self._move_to(wanted)
        if wanted + wanted // _LEAST_GAIN < self.stride and len(recent) >= _SAMPLES_TO_LOWER:
            self._move_to(wanted)

    def _move_to(self, stride: int) -> None:
        if not is_worth_packing(stride, self.raw):
            stride = self.raw
            if self.stride < self.raw:
                logger.warning(
                    "hiradix: the pages of component %r do not shrink when packed, so they are "
                    "stored raw until they do",
                    self._name,
                )
        self.stride = stride


class Packing:
    """Chooses the format and the stride of each component's new host pages."""

    def __init__(
        self, layout: Layout, stats: Stats, members: Sequence[int] | None, *, enabled: bool
    ) -> None:
        counts = members or [1] * len(layout.components)
        self._rates = [
            _Rate(component.name, page, count, enabled=enabled)
            for component, page, count in zip(
                layout.components, PageFormat.of(layout), counts, strict=True
            )
        ]
        self._raw = [Footprint(rate.raw) for rate in self._rates]
        self.enabled = any(rate.packs for rate in self._rates)
        self._stats, self._backups = stats, 0

    @property
    def strides(self) -> list[int]:
        """By component, the bytes of a plane that a new page keeps after its backup."""
        return [rate.stride for rate in self._rates]

    @property
    def surveying(self) -> bool:
        """Whether the next backup reports its pages' sizes even if none overflows."""
        return self._backups < _FIRST_SURVEYS or self._backups % _SURVEY_EVERY == 0

    def raw(self, component: int) -> Footprint:
        return self._raw[component]

    def choose(self, component: int) -> Footprint:
        rate = self._rates[component]
        if rate.stride < rate.raw:
            return Footprint(rate.stride, PACKED, rate.longest - rate.stride)
        # Only a page that is packed shows whether packing pays again.
        if rate.packs and self.surveying:
            return Footprint(rate.longest, PACKED)
        return self._raw[component]

    def for_read(self, component: int) -> Footprint:
        """Return the footprint of pages from storage, where all that can be packed is packed."""
        rate = self._rates[component]
        if rate.packs and rate.stride == rate.raw:
            return Footprint(rate.longest, PACKED)
        return self.choose(component)

    def record(self, backup: Backup, reported: bytes) -> list[int]:
        """Count a backup that has succeeded, and return the sorted offsets of overflowed pages."""
        self._backups += 1
        overflowed = self.overflowed([(c, extents) for c, _, extents in backup.pieces], reported)
        fit = backup.packed_pages - len(overflowed)
        add_at_once(self._stats, packed_pages=fit, spilled_pages=len(overflowed))
        return overflowed

    def overflowed(
        self, pieces: Sequence[tuple[int, Sequence[Extent]]], reported: bytes
    ) -> list[int]:
        """Learn from the `reported` sizes of the pages in `pieces`, each a component and extents.

        Returns the sorted offsets of the pages that are longer than their stride.
        """
        overflowed, sizes = [], np.frombuffer(reported, np.int32).astype(np.int64)
        for c, rate in enumerate(self._rates if reported else ()):
            extents = [extent for piece in pieces if piece[0] == c for extent in piece[1]]
            counts = [extent.pages for extent in extents]
            ours, sizes = np.split(sizes, [sum(counts) * rate.members])
            ours = ours.reshape(-1, rate.members).max(1) * rate.members
            if ours.any():  # A raw page has the size 0.
                rate.observe(ours[ours > 0])
                over = ours > np.repeat([extent.stride for extent in extents], counts)
                offsets = np.concatenate([np.arange(e.offset, e.end, e.stride) for e in extents])
                overflowed += offsets[over].tolist()
        return sorted(overflowed)


def by_overflow(extent: Extent, overflowed: Sequence[int]) -> Iterator[tuple[Extent, bool]]:
    """Cut the extent into runs of pages, and say of each whether it is among the `overflowed`."""
    ours = set(
        overflowed[bisect_left(overflowed, extent.offset) : bisect_left(overflowed, extent.end)]
    )
    if not ours:
        yield extent, False
        return
    first = 0
    for over, run in groupby(range(extent.offset, extent.end, extent.stride), ours.__contains__):
        yield extent.piece(first, pages := len([*run])), over
        first += pages
