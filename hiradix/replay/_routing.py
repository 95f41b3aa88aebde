"""Routers choose the replica for a request. No router looks into a cache, or at every replica."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from itertools import cycle
from random import Random
from typing import TypeAlias

from sortedcontainers import SortedList

from hiradix._base.keys import Key, Tokens
from hiradix._base.layout import FULL
from hiradix._base.options import one_of
from hiradix.replay._hashes import block_hashes
from hiradix.replay._setting import Setting, sizes_of

ROUTES = ("round-robin", "random", "prefix")

Router: TypeAlias = Callable[[Key, Tokens], int]
"""A router takes a request's key and its answer, and returns its replica."""

_LEAST_BLOCK = 16  # A block has at least so many tokens, as each costs a hash and an entry.
_RECENT = 64  # Load is counted over so many requests for each replica.
_LEAD = 32  # A replica that has the whole prompt may be so many requests ahead of the idlest.
_LEAST_COMMON = 8  # Fewer requests are too few to tell that a prefix is common.


def make_router(route: str, replicas: int, setting: Setting) -> Router:
    one_of(route, ROUTES, "route")
    if route == "round-robin" or replicas == 1:
        in_turn = cycle(range(replicas))
        return lambda key, answer: next(in_turn)
    if route == "random":
        random = Random(0).random  # Python keeps the results of only this method stable.
        return lambda key, answer: int(random() * replicas)
    return PrefixRouter(replicas, setting)


class PrefixRouter:
    """Follows the longest prefix to the replica that was last sent it, or else takes the idlest.

    It does not follow a prefix that is too common for one replica, nor to a replica that is too
    busy for the share of the prompt that it would save.
    """

    def __init__(self, replicas: int, setting: Setting) -> None:
        layout = setting.layout
        self._replicas, self._block = replicas, layout.pages_for(_LEAST_BLOCK) * layout.page_size
        self._sent = _Sent(replicas * _most_tokens(setting) // self._block)
        self._loads = [0] * replicas
        self._by_load = SortedList((0, replica) for replica in range(replicas))
        self._recent: deque[tuple[int, int | None]] = deque()
        """For each recent request, its replica and the last block of its match."""
        self._matches: Counter[int | None] = Counter()

    def __call__(self, key: Key, answer: Tokens) -> int:
        # The next turn starts with the answer, which a router sees on its way back.
        blocks = block_hashes(key, answer, self._block)
        prompt = len(key.tokens) // self._block
        matched = bisect_left(blocks, True, hi=prompt, key=lambda b: self._sent.get(b) is None)
        last = blocks[matched - 1] if matched else None
        least, replica = self._by_load[0]
        if last is not None and not self._is_common(last):
            holder = self._sent.get(last)
            if holder is not None and self._loads[holder] - least <= _LEAD * matched / prompt:
                replica = holder
        self._sent.add(blocks, replica)
        self._recent.append((replica, last))
        self._count(replica, last, 1)
        if len(self._recent) > _RECENT * self._replicas:
            self._count(*self._recent.popleft(), -1)
        return replica

    def _is_common(self, block: int) -> bool:
        """Whether the matches that end there are more than one replica's share of the requests."""
        return self._matches[block] >= max(_LEAST_COMMON, len(self._recent) / self._replicas)

    def _count(self, replica: int, block: int | None, change: int) -> None:
        self._by_load.remove((self._loads[replica], replica))
        self._loads[replica] += change
        self._by_load.add((self._loads[replica], replica))
        self._matches[block] += change
        if not self._matches[block]:
            del self._matches[block]


def _most_tokens(setting: Setting) -> int:
    """Returns a bound on the tokens that one replica's device and host hold together."""
    sizes, page_bytes = sizes_of(setting), setting.layout.page_bytes
    # Packing never halves a page.
    on_host = 2 * sizes.host_bytes // (page_bytes[FULL] or sum(page_bytes))
    return (sizes.pages[FULL] + on_host) * setting.layout.page_size


class _Sent:
    """Remembers which replica was last sent each block, for at least the `most` latest blocks.

    It forgets a whole generation at a time, so it knows a block only with all those before it.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._young: dict[int, int] = {}
        self._old: dict[int, int] = {}

    def get(self, block: int) -> int | None:
        return self._young.get(block, self._old.get(block))

    def add(self, blocks: list[int], replica: int) -> None:
        if len(self._young) > self._most:
            self._old, self._young = self._young, {}
        self._young.update(dict.fromkeys(blocks, replica))
