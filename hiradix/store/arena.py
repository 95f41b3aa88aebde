"""The host budget as offsets: one best-fit, coalescing allocator for all components."""

from __future__ import annotations

from collections.abc import Iterable

from sortedcontainers import SortedList

from hiradix.plans import ArenaShape, Extent

_LONG_RUN = 1 << 20  # DMA reaches link speed from about half of this.
_SLACK = 64  # Up to this fraction of the arena stays free, so that holes can merge.


class Arena:
    """Sizes are bytes of one plane: an extent takes as much in each of the others."""

    def __init__(self, shape: ArenaShape) -> None:
        self.capacity = shape.chunks * shape.plane_bytes
        self.free = 0
        self._by_size: SortedList[tuple[int, int]] = SortedList()
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        # The other planes lie between two first planes, so no hole spans two chunks.
        for chunk in range(shape.chunks):
            self._add(chunk * shape.chunk_bytes, shape.plane_bytes)

    def allocate(self, pages: int, stride: int, *, scraps: bool) -> tuple[Extent, ...] | None:
        """Room for `pages` in as few runs as possible, or None.

        Without `scraps`, short runs are refused while the arena is nearly full. Filling every
        last hole would shorten the runs with each turnover; evicting a little more does not.
        """
        spare = self.free - pages * stride
        if spare < 0:
            return None
        shortest = 0 if scraps or spare >= self.capacity // _SLACK else _LONG_RUN
        extents, left = [], pages
        for size, offset in reversed(self._by_size):
            if size >= left * stride:
                break
            if size < max(stride, shortest):
                return None
            extents.append(Extent(offset, size // stride, stride))
            left -= size // stride
        else:
            return None
        for extent in extents:
            self._take(extent)
        _, offset = self._by_size[self._by_size.bisect_left((left * stride, 0))]
        extents.append(Extent(offset, left, stride))
        self._take(extents[-1])
        return tuple(extents)

    def room(self, stride: int) -> int:
        """How many pages would fit, scraps included."""
        return sum(size // stride for size, _ in self._by_size.irange((stride, 0)))

    def release(self, extents: Iterable[Extent]) -> None:
        for start, pages, stride in extents:
            end = start + pages * stride
            if end in self._end_of:
                end = self._remove(end)
            if start in self._start_of:
                start = self._start_of[start]
                self._remove(start)
            self._add(start, end - start)

    def holes(self) -> list[tuple[int, int]]:
        """The free ranges, as (start, end) in order."""
        return sorted(self._end_of.items())

    def _take(self, extent: Extent) -> None:
        used = extent.offset + extent.pages * extent.stride
        end = self._remove(extent.offset)
        if used < end:
            self._add(used, end - used)

    def _add(self, start: int, size: int) -> None:
        self._by_size.add((size, start))
        self._end_of[start], self._start_of[start + size] = start + size, start
        self.free += size

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        self._by_size.remove((end - start, start))
        self.free -= end - start
        return end
