"""Where requests are likely to resume, which is where SWA and state are worth their bytes."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from hiradix._base.geometry import Geometry
from hiradix._base.layout import FULL
from hiradix._planner.tree.node import CHECKPOINT, KEPT, Node, Resume, Snapshot
from hiradix._planner.tree.radix import Lookup

_MEMORY = 1024  # The slack and the lead are learned from this many of the latest requests.
_RELEARN = 64  # Both are learned anew each time that this many requests have come.
_FARTHEST_TOKENS = 8192  # A next turn diverges at most this far before the last turn's end.
_POOL_SHARE = 8  # One end's slack takes at most this fraction of an SWA pool.


class _Sample(NamedTuple):
    """What one prompt shows, in pages. It could resume at an earlier request's end, after `resumed`
    pages. A slack of `slack` would have added `gain` pages, and `new` pages were never seen."""

    resumed: int
    slack: int
    gain: int
    new: int


class Retention:
    """Chooses the windows to keep: at the ends of prompts and answers, and where paths branch.

    The next turn often diverges a little before the last one's end. So an end also keeps `slack`
    pages before its window, and a prompt leaves its state `lead` pages early. The engine can
    leave states every `grid` tokens.
    """

    def __init__(self, geometry: Geometry, swa_pools: Sequence[int], grid: int = 0) -> None:
        self.slack = self.lead = 0
        self._geometry = geometry
        self._grid = math.lcm(grid or 1, geometry.page_size) // geometry.page_size
        shares = [pages // _POOL_SHARE for pages in swa_pools if pages]
        self._farthest = min([geometry.pages_for(_FARTHEST_TOKENS), *shares])
        self._samples: deque[_Sample] = deque(maxlen=_MEMORY)
        self._count = 0

    def for_prompt(self, tokens: int, found: Lookup) -> list[Resume]:
        """Learn from a prompt, and return where later requests should be able to resume on it."""
        self._observe(tokens, found)
        size = self._geometry.page_size
        return [
            Resume(found.hit, found.hit),
            # An earlier request shares the prompt this far, so a third may too.
            Resume(found.seen, found.seen),
            # A repeat resumes before the last token, and the next turn after it.
            Resume(max(0, (tokens - 1) // size - self.slack), tokens // size, is_end=True),
        ]

    def for_end(self, page: int) -> Resume:
        return Resume(max(0, page - self.slack), page, is_end=True)

    def snapshots(self, tokens: int, found: Lookup) -> list[Snapshot]:
        """Return in order where a prompt should leave its state. This changes nothing."""
        if not self._geometry.states:
            return []
        last = max(0, tokens - 1) // self._geometry.page_size
        seen, early, end = (
            max(page - page % self._grid, found.hit)
            for page in (found.seen, max(last - self.lead, found.seen), last)
        )
        # No third request is likely to come where a next turn diverges from the last one. But if
        # that is further back than the lead, it may also be the end of a shared prompt.
        sample, ends = self._follow(tokens, found)
        branch, wanted = not ends, {end: Snapshot(end, CHECKPOINT)}
        if branch or sample.slack > self.lead:
            wanted[seen] = Snapshot(seen, KEPT if branch else CHECKPOINT, branch)
        wanted[early] = Snapshot(early, KEPT, branch and early == seen)
        return sorted(snapshot for snapshot in wanted.values() if snapshot.page)

    def _follow(self, tokens: int, found: Lookup) -> tuple[_Sample, list[Node]]:
        """Return the prompt's sample, and the open ends that it passes or nearly reaches."""
        ends = [node for node in found.path if node.open_end and node.end <= found.seen]
        resumed = ends[-1].end if ends else 0
        slack = gain = 0
        if resumed < found.seen and (missed := self._end_after(found)) is not None:
            slack, gain = missed.end - found.seen, found.seen - resumed
            ends.append(missed)
        return _Sample(resumed, slack, gain, tokens // self._geometry.page_size - found.seen), ends

    def _observe(self, tokens: int, found: Lookup) -> None:
        sample, ends = self._follow(tokens, found)
        for node in ends:
            node.open_end = False
        self._samples.append(sample)
        self._count += 1
        if self._count < _RELEARN or self._count % _RELEARN == 0:
            self.slack = self._best_slack() if self._geometry.windows else 0
            self.lead = self._best_lead() if self._geometry.states else 0

    def _end_after(self, found: Lookup) -> Node | None:
        """Return the open end of the path that the prompt diverged from, if near and unbranched."""
        node = found.path[-1]
        while node.end - found.seen <= self._farthest:
            if node.open_end:
                return node
            if len(node.children) != 1:
                break
            (node,) = node.children.values()
        return None

    def _best_slack(self) -> int:
        """Return the slack that would have given the samples the most hits.

        Slack wins resumes but costs capacity, and hits grow about as the square root of capacity.
        """
        geometry, samples = self._geometry, self._samples
        gains = Counter({0: sum(sample.resumed for sample in samples)})
        for sample in samples:
            gains[sample.slack] += sample.gain
        swa_bytes = sum(geometry.page_bytes[c] for c in geometry.windows)
        fixed = sum(s.new for s in samples) * geometry.page_bytes[FULL] // len(samples) + sum(
            geometry.pages_for(component.window or 0) * size
            for component, size in zip(geometry.components, geometry.page_bytes, strict=True)
        )
        slacks = sorted(gains)
        worth = [
            won * won / max(1, fixed + slack * swa_bytes)
            for slack, won in zip(slacks, accumulate(gains[s] for s in slacks), strict=True)
        ]
        return slacks[worth.index(max(worth))]

    def _best_lead(self) -> int:
        """Return the lead that would have saved the samples the most pages.

        A lead gives a hit to the turns that diverge within it, but each recomputes the whole lead.
        """
        best = most = won = turns = 0
        next_turns = [sample for sample in self._samples if sample.resumed or sample.gain]
        for sample in sorted(next_turns, key=attrgetter("slack")):
            won, turns = won + sample.gain + sample.slack, turns + 1
            if won - turns * sample.slack > most:
                best, most = sample.slack, won - turns * sample.slack
        return best
