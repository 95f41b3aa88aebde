"""A model of vLLM's own device cache: one pool for all components, least recently used first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from hiradix._base.errors import NeverFitsError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import CopyPlan, round_up
from hiradix._planner.frontends.host_only.server import ServerCache
from hiradix._planner.owners.loans import COLD_SHARE
from hiradix.replay._setting import Sizes, VllmSetting


class VllmPool(ServerCache):
    """The pool is as large as all device pools of the setting together. Positions are in pages."""

    def __init__(self, setting: VllmSetting, sizes: Sizes) -> None:
        self._layout = layout = setting.layout
        self._chunk, self._costs = sizes.chunk, setting.blocks or layout.page_bytes
        self._rules = Geometry(layout).rules
        self._interval = layout.pages_for(setting.retention_interval)
        self._capacity, self._used = self._cost(sizes.pages), 0
        self.busy = 0
        """The room that running requests take beside the pages that they will leave cached."""
        self._cached: OrderedDict[tuple[int, int], None] = OrderedDict()
        """For each cached page, its component and its hash. The oldest comes first."""
        self.pages = self._capacity // (self._costs[FULL] or self._capacity)
        self.shows_coldest = False
        """vLLM looks for cold blocks only after many were taken, which here is once a prompt."""

    def match(self, hashes: Sequence[int], prompt: int) -> tuple[int, int]:
        """Returns the hit of a prompt of so many tokens, and how far FULL alone would go."""
        layout, cached = self._layout, self._cached
        if self._cost(self._peak(0, prompt)) > self._capacity:
            raise NeverFitsError("the request needs more blocks than vLLM's pool has")
        hit = full = (prompt - 1) // layout.page_size
        if self._costs[FULL]:
            hit = full = next((p for p in range(full) if (FULL, hashes[p]) not in cached), full)
        others = range(1, len(self._costs))
        while gaps := [gap for c in others if (gap := self._last_gap(c, hashes, hit)) is not None]:
            hit = min(gaps)
        return hit, full if self._costs[FULL] else hit

    def run(
        self, hashes: Sequence[int], prompt: int, total: int, hit: int, ends: Collection[int]
    ) -> int:
        """Takes a request from its `hit` to `total` tokens. vLLM keeps what resumes at the `ends`,
        and at the prompt's end. Returns what the request adds to `busy`."""
        size = self._layout.page_size
        ends = {hit, (prompt - 1) // size, prompt // size, *ends}
        if self._interval:
            ends.update(range(round_up(hit, self._interval), len(hashes) + 1, self._interval))
        kept = [self._kept(c, ends, hit, len(hashes)) for c in range(len(self._costs))]
        # Ends go before their prefixes, and windows before FULL.
        entries = [(c, hashes[p]) for c, pages in enumerate(kept) for p in pages][::-1]
        for entry in entries:
            if entry in self._cached:
                del self._cached[entry]
                self._used -= self._costs[entry[0]]
        last = [
            {*pages, *range(first, self._layout.pages_for(total))}
            for pages, first in zip(kept, self._layout.first_pages(total), strict=True)
        ]
        needs = self._cost(self._peak(hit * size, prompt)), self._cost(map(len, last))
        self._evict(self._capacity - self.busy - max(needs))
        self._cached.update(dict.fromkeys(entries))
        self._used += self._cost(map(len, kept))
        self._evict(self._capacity)
        self.busy += (busy := needs[1] - self._cost(map(len, kept)))
        return busy

    def cached(self, component: int, hashes: Sequence[int]) -> list[int]:
        """Returns an id for each of these pages that is cached in the component, or else 0."""
        entries = ((component, hash_) for hash_ in hashes)
        return [hash(entry) if entry in self._cached else 0 for entry in entries]

    def coldest(self) -> Iterator[int]:
        """Yields the ids of the pages that are evicted next, once the free room is taken."""
        left = self._capacity // COLD_SHARE - max(0, self._capacity - self.busy - self._used)
        for entry in self._cached if self.shows_coldest else ():
            if (left := left - self._costs[entry[0]]) < 0:
                break
            yield hash(entry)

    def retain(self, backup: CopyPlan) -> Callable[[], None]:
        return lambda: None  # No byte moves, so none can be overwritten.

    def watch(self, backup: CopyPlan) -> Callable[[], bool]:
        return lambda: False

    def forget(self) -> None:
        self._evict(0)

    def _last_gap(self, component: int, hashes: Sequence[int], end: int) -> int | None:
        pages = reversed(self._needs(component, end))
        return next((p for p in pages if (component, hashes[p]) not in self._cached), None)

    def _needs(self, component: int, end: int) -> range:
        return range(self._layout.first_page(component, end * self._layout.page_size), end)

    def _kept(self, c: int, ends: Collection[int], hit: int, last: int) -> Sequence[int]:
        component = self._layout.components[c]
        if not self._costs[c]:
            return ()
        if c == FULL or component.chunked:
            return range(self._needs(c, hit).start, last)
        # An answer leaves its last state, but not its last window.
        ends = (*ends, last) if component.state else ends
        return sorted({page for end in ends if end >= hit for page in self._needs(c, end)})

    def _peak(self, start: int, end: int) -> list[int]:
        """Returns the most pages that a prefill holds. A step reads one state and writes one."""
        pairs = zip(self._layout.components, self._rules, strict=True)
        return [2 if c.state else rule.peak_pages(start, end, self._chunk) for c, rule in pairs]

    def _cost(self, pages: Iterable[int]) -> int:
        return sum(count * cost for count, cost in zip(pages, self._costs, strict=True))

    def _evict(self, goal: int) -> None:
        while self._cached and self._used > goal:
            self._used -= self._costs[self._cached.popitem(last=False)[0][0]]
