"""Which pages go to the host packed, and when a component gives that up."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Sequence

from hiradix._format import PageFormat
from hiradix._layout import Layout
from hiradix._plans import PACKED, RAW
from hiradix._stats import Stats, add_at_once
from hiradix._tree.node import Part

logger = logging.getLogger("hiradix")

_TOLERATED = 16  # A backup is bad if it redoes more than this fraction, or drops any page.
_STRIKE = 8  # It takes this many good backups to make up for a bad one.
_LIMIT = 8 * _STRIKE


class Packing:
    """`formats` and `strides` are those that new host pages get, by component."""

    def __init__(self, layout: Layout, stats: Stats, *, enabled: bool) -> None:
        self._layout, self._stats, self._pages = layout, stats, PageFormat.of(layout)
        self.formats = [PACKED if enabled and page.value_bytes else RAW for page in self._pages]
        self.strides = list(map(PageFormat.stride, self._pages, self.formats))
        self._strikes = [0] * len(self._pages)

    def choose(self, part: Part) -> tuple[int, int]:
        """The stride and the format for a backup of the part."""
        c = part.component
        return (
            (self._pages[c].slice_bytes, RAW)
            if part.overflows
            else (self.strides[c], self.formats[c])
        )

    def size(self, part: Part) -> int:
        """What a backup of the part would take of each plane."""
        return part.node.pages * self.choose(part)[0]

    def record(self, component: int, pages: int, redone: int, dropped: int) -> None:
        """A backup that packed `pages` has ended."""
        add_at_once(
            self._stats,
            packed_pages=pages - redone - dropped,
            overflow_redone_pages=redone,
            overflow_dropped_pages=dropped,
        )
        change = _STRIKE if dropped or redone * _TOLERATED > pages else -1
        self._strikes[component] = strikes = max(0, self._strikes[component] + change)
        if strikes >= _LIMIT and self.formats[component] == PACKED:
            self.formats[component], self.strides[component] = (
                RAW,
                self._pages[component].slice_bytes,
            )
            logger.warning(
                "hiradix: the pages of component %r keep overflowing when packed, so from now "
                "on they are stored raw",
                self._layout.components[component].name,
            )


def overflowed_runs(part: Part, offsets: Sequence[int]) -> list[tuple[int, int]]:
    """The ranges of the part's pages whose host offsets are among the sorted `offsets`."""
    runs: list[tuple[int, int]] = []
    first = part.node.start
    for start, pages, stride, _ in part.host or ():
        low, high = bisect_left(offsets, start), bisect_left(offsets, start + pages * stride)
        for offset in offsets[low:high]:
            page = first + (offset - start) // stride
            runs.append((runs.pop()[0] if runs and runs[-1][1] >= page else page, page + 1))
        first += pages
    return runs
