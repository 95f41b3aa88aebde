"""The host budget as offsets: one coalescing allocator for all components."""

from __future__ import annotations

from collections.abc import Iterable

from sortedcontainers import SortedList

from hiradix._base.plans.copies import RAW, ArenaShape, Extent

_LONG_RUN = 2 << 20  # From about this size, a DMA piece's own cost no longer shows.
_FREE_SHARE = 40  # Up to this fraction of the arena stays free, so that holes can merge.


class Arena:
    """Allocates offsets in the host arena. Sizes are in bytes of one plane, as an extent takes the
    same range of every plane."""

    def __init__(self, shape: ArenaShape) -> None:
        self.capacity = shape.chunks * shape.plane_bytes
        self.free = self._next = 0
        self._by_size: SortedList[tuple[int, int]] = SortedList()
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        # A chunk's other planes lie between its first plane and the next chunk's, so holes of two
        # chunks never merge.
        for chunk in range(shape.chunks):
            self._add(chunk * shape.chunk_bytes, shape.plane_bytes)

    def allocate(
        self, pages: int, stride: int, format_: int = RAW, spill: int = 0, *, scraps: bool
    ) -> tuple[Extent, ...] | None:
        """Take room for `pages`, or return None. They go right after the last allocation, or else
        in the smallest hole that takes them all, or else in several holes, the largest first.

        Pages that come together tend to leave together, so the first choice leaves far longer holes
        than best fit alone. Without `scraps`, short runs are refused while the arena is nearly
        full: filling every last hole would shorten the runs with each turnover.
        """
        spare = self.free - pages * stride
        if spare < pages * spill:
            return None
        shortest = 0 if scraps or spare >= self.capacity // _FREE_SHARE else _LONG_RUN
        extents = []
        count = min(pages, (self._end_of.get(self._next, self._next) - self._next) // stride)
        if count < pages and (hole := next(self._by_size.irange((pages * stride, 0)), None)):
            self._next, count = hole[1], pages
        if count:
            extents.append(Extent(self._next, count, stride, format_))
            pages -= count
        for size, offset in reversed(self._by_size):
            if not pages or size < max(stride, min(shortest, pages * stride)):
                break
            if offset != self._next:
                extents.append(Extent(offset, min(pages, size // stride), stride, format_))
                pages -= extents[-1].pages
        if pages:
            return None
        for extent in extents:
            end, self._next = self._remove(extent.offset), extent.end
            if self._next < end:
                self._add(self._next, end - self._next)
        return self._with_spills(extents, spill) if spill else tuple(extents)

    def room(self, stride: int) -> int:
        """Return how many pages of this stride would fit, even in the smallest holes."""
        return sum(size // stride for size, _ in self._by_size.irange((stride, 0)))

    def release(self, extents: Iterable[Extent]) -> None:
        for range_ in [range_ for extent in extents for range_ in extent.ranges]:
            start, end = range_.offset, range_.end
            if end in self._end_of:
                end = self._remove(end)
            if start in self._start_of:
                start = self._start_of[start]
                self._remove(start)
            self._add(start, end - start)

    def holes(self) -> list[tuple[int, int]]:
        """Return the free ranges in order, each as a start and an end."""
        return sorted(self._end_of.items())

    def _with_spills(self, extents: list[Extent], spill: int) -> tuple[Extent, ...] | None:
        """Give each page a spill, or free the extents and return None if there is no room.

        Spills are soon free again. They go at the ends of holes, where they shorten no run.
        """
        done: list[Extent] = []
        left = extents[::-1]
        while left:
            extent = left.pop()
            size, start = next(self._by_size.irange((extent.pages * spill, 0)), self._by_size[-1])
            if not (pages := min(extent.pages, size // spill)):
                self.release([*done, extent, *left])
                return None
            offset = self._remove(start) - pages * spill
            if offset > start:
                self._add(start, offset - start)
            done.append(Extent(*extent.piece(0, pages)[:4], offset, spill))
            if pages < extent.pages:
                left.append(extent.piece(pages, extent.pages - pages))
        return tuple(done)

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
