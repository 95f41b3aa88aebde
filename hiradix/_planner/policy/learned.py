"""Evicts what is expected to give the fewest hit tokens for its bytes.

A request uses the deepest resume point that an earlier one left on its path, and leaves up to
three of its own:

    | common prefix | earlier turns | new message | answer |
                    base            branch        prompt   answer

The policy watches points as a cache without limits would, whatever the tree keeps. Time is
counted in requests, on which all ranks agree.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hiradix._base.geometry import Geometry
from hiradix._base.layout import FULL
from hiradix._planner.policy.eviction import Policy
from hiradix._planner.policy.hazards import EDGES, Hazards
from hiradix._planner.policy.prefix_hashes import PrefixHashes, weights_for
from hiradix._planner.request import Request
from hiradix._planner.tree.node import EXPECTED, Part, Point

# A point's kind is its family, a count of turns or uses in powers of two, and a length in powers of
# four. The length is that of the new tokens, or for _COMMON the time since the prefix's last use.
_BRANCH, _COMMON, _PROMPT, _ANSWER = range(4)
_COUNTS, _LENGTHS = 5, 7
_SIZES = 32  # A cohort has the points of one kind that add about as many pages.
_INTERVAL_TOKENS = 64
_MOST_POINTS = 1 << 16
_COMMON_USES = 3  # A prefix from which so many requests go on belongs to none of them.
_LOSSES = 4  # The order is LRU until LRU has evicted so many points that were later wanted.
_STEPS = 16  # Scores are refreshed, and rates learned anew, this many times in a turnover.
_LESSON = 64  # After the start, at least this many requests pass before rates are learned anew.
# What was learned fades over so many requests or turnovers, whichever is longer.
_MEMORY, _TURNOVERS = 1024, 8
_CERTAIN = 1e30


class _Lineage(NamedTuple):
    """What a request takes over from the point that it uses."""

    base: int = 0
    """The pages of common prefix, which would be cached even without this conversation."""
    turn: int = 0  # The earlier turns of the conversation.
    uses: int = 0  # The requests that have gone on from this prefix.


@dataclass(eq=False, slots=True, kw_only=True)
class _Watched(Point):
    """A resume point whose use the policy waits for."""

    number: int
    lineage: _Lineage
    hashes: Sequence[int]
    """The prefix hashes by which a later request finds the point."""


class Learned(Policy):
    """Scores points by their learned rate of use. The cache has room for `turnover` FULL pages."""

    def __init__(self, geometry: Geometry, turnover: int) -> None:
        self._geometry, self._turnover = geometry, turnover
        self._interval = max(1, min(geometry.pages_for(_INTERVAL_TOKENS), turnover // 1024))
        self._weights = weights_for(self._interval * geometry.page_size)
        self._room = min(_MOST_POINTS, max(256, turnover // self._interval))
        self._hazards = Hazards((4, _COUNTS, _LENGTHS), self._room)
        self._by_hash: dict[int, _Watched] = {}
        self._watched: deque[_Watched] = deque()
        self._now = self._next_lesson = self._numbers = self._losses = 0
        self._lifetime = 1
        """The number of requests in which the cache turns over once."""
        self._rates: list[list[float]] = []
        self._yields = self._yields_by_size(0)

    def admitted(self, request: Request, again: bool, clock: int, slack: int) -> int:
        if not again:
            self._tick(clock, slack)
        request.points, request.prefix_hashes = [], PrefixHashes(request.key, self._weights)
        start, lineage, pause = self._follow(request, counts=not again)
        size = self._geometry.page_size
        end = request.prompt_tokens // size
        length = (new := max(0, end - start)) * size // 32
        if start and new > 1:
            if lineage.uses < _COMMON_USES:
                self._leave(request, _kind(_BRANCH, lineage.uses, length), 0, start, lineage)
            else:
                self._leave(request, _kind(_COMMON, lineage.uses // 4, pause), 0, start, lineage)
                lineage = _Lineage(start)
        kind = _kind(_PROMPT, lineage.turn, length)
        self._leave(request, kind, new, end, lineage._replace(uses=0))
        return start if self._rates else 0

    def forked(self, request: Request, fork: Request) -> None:
        fork.points = request.points.copy()
        fork.prefix_hashes = request.prefix_hashes.for_copy(fork.key)

    def ended(self, request: Request) -> None:
        last, size = request.points[-1], self._geometry.page_size
        assert isinstance(last, _Watched)
        if (new := request.end - last.page) > 0:
            request.prefix_hashes.catch_up(request.end * size)
            kind = _kind(_ANSWER, last.lineage.turn, new * size // 32)
            self._leave(request, kind, new, request.end, last.lineage)

    def score(self, point: Point | None, component: int, on_host: bool = True) -> float:
        if point is None or not self._rates:
            return 0.0
        age = self.epoch - point.time
        if point.cohort == EXPECTED:  # The request that has waited longest runs first.
            return _CERTAIN * (2 + age / self._lifetime) if age <= self._lifetime else 0.0
        if point.time > self._now:  # A priority has put the point in the future.
            return _CERTAIN
        kind, size = divmod(point.cohort, _SIZES)
        rates = self._rates[kind]
        rate = rates[bisect_right(EDGES, age, 1, len(rates)) - 1]
        # The point's windows take nothing from the FULL pool.
        if component == FULL and not on_host:
            return rate
        return rate * self._yields[size][component != FULL]

    def renewed(self, part: Part) -> Point | None:
        """Return the newest point on the same prefix as the part's own, if there is one.

        A part gets its point only when a request ends. On a busy prefix, newer points exist by
        then, and the old point's age would wrongly say that nobody wants the prefix.
        """
        old = part.point
        if not (isinstance(old, _Watched) and old.hashes):
            return None
        newer = self._by_hash.get(hash_ := old.hashes[0])
        # Beyond the hashed prefix, the two requests may have different tokens.
        shared = part.node.start < old.page - old.page % self._interval
        return newer if shared and newer and newer.hashes[0] == hash_ else None

    def skip_lru(self) -> None:
        """Use the next rates that are learned, as if LRU had already lost enough points."""
        self._losses = _LOSSES

    def _tick(self, clock: int, slack: int) -> None:
        """Count a request, and now and then learn the rates anew or refresh the scores.

        Both take time for every cohort or point, so they are rarer in a large cache.
        """
        now = self._now = self._now + 1
        if now >= self._next_lesson:
            self._next_lesson = now + min(now // _STEPS, max(_LESSON, self._lifetime // _STEPS))
            self._lifetime = max(1, self._turnover * now // max(clock, self._turnover))
            self._hazards.count_waiting(now, max(_MEMORY, _TURNOVERS * self._lifetime))
            if self._losses >= _LOSSES:
                self._rates, self._yields = self._hazards.rates(), self._yields_by_size(slack)
        elif now - self.epoch <= self._lifetime // _STEPS:
            return
        self.epoch, self.expected = now, Point(EXPECTED, now)

    def _follow(self, request: Request, *, counts: bool) -> tuple[int, _Lineage, int]:
        """Return the page where the prompt diverges from all earlier ones, and the lineage and age
        of the point that it uses there. Only a request that `counts` is learned from."""
        hashes = request.prefix_hashes.values
        hash_ = next(filter(self._by_hash.__contains__, reversed(hashes)), None)
        if hash_ is None:
            return request.found.seen, _Lineage(), 0
        used, reached = self._by_hash[hash_], hashes.index(hash_) * self._interval
        if counts and not used.spent:
            self._hazards.used(used.number, self._now)
            self._losses += request.found.stored < reached - 1
        used.spent = True
        start, (base, turn, uses) = max(request.found.seen, reached), used.lineage
        # The prompt has more in common with another request than with this point.
        if uses and start > used.page + self._interval:
            return start, _Lineage(used.page), 0
        return start, _Lineage(base, turn + counts, uses + counts), max(0, self._now - used.time)

    def _leave(self, request: Request, kind: int, new: int, page: int, lineage: _Lineage) -> None:
        """Give the request a point of this kind at `page`, and watch it.

        A next turn often diverges a little early, so a later request counts as using the point if
        it shares at least half of the `new` pages before the point.
        """
        last, intervals = page // self._interval, new // self._interval // 2
        places = [last, *(last - (1 << shift) for shift in range(intervals.bit_length()))]
        point = _Watched(
            kind * _SIZES + max(1, page - lineage.base).bit_length(),
            self._now + request.hold.hints.priority * self._lifetime,
            page,
            number=self._numbers,
            lineage=lineage,
            hashes=[request.prefix_hashes.values[place] for place in places if place],
        )
        if len(self._watched) == self._room:
            for hash_ in (oldest := self._watched.popleft()).hashes:
                if self._by_hash.get(hash_) is oldest:
                    del self._by_hash[hash_]
        self._numbers += 1
        self._watched.append(point)
        self._by_hash.update(dict.fromkeys(point.hashes, point))
        self._hazards.watch(point.number, kind, self._now)
        request.points.append(point)

    def _yields_by_size(self, slack: int) -> list[tuple[float, float]]:
        """Return for each size of point the pages that a hit gains, divided by all the point's
        bytes, and divided by the bytes of its windows and state alone."""
        geometry, yields = self._geometry, []
        windows = sum(
            (geometry.pages_for(c.window) + slack if c.window else c.state) * size
            for c, size in zip(geometry.components, geometry.page_bytes, strict=True)
        )
        for size in range(_SIZES):
            pages = 3 << size >> 2
            whole = pages * geometry.page_bytes[FULL] + windows
            yields.append((pages / max(1, whole), pages / max(1, windows)))
        return yields


def _kind(family: int, count: int, length: int) -> int:
    counts = family * _COUNTS + min(count.bit_length(), _COUNTS - 1)
    return counts * _LENGTHS + min(length.bit_length() // 2, _LENGTHS - 1)
