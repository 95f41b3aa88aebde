"""When the library may say "not now": what a request or a step needs, and what the others leave."""

from __future__ import annotations

from collections.abc import Sequence

from hiradix._base.stats import Capacity
from hiradix.testing import _oracle as oracle
from hiradix.testing._internals import OwnInternals
from hiradix.testing._oracle import require
from hiradix.testing._setups import Setup
from hiradix.testing._step_model import LeaseClient

_LEASE_SLOTS = 3


class Shortage:
    """Checks a refusal. The `running` clients include those that were aborted in an open step."""

    def __init__(
        self, setup: Setup, internals: OwnInternals, running: Sequence[LeaseClient]
    ) -> None:
        self._geometry, self._size = setup.geometry, setup.layout.page_size
        self._components = setup.layout.components
        self._pools = setup.pages[: len(setup.geometry.paged)]
        self._internals = internals
        self._tables = {
            client: tables for client in running if (tables := internals.tables(client.lease))
        }

    def require_for_request(
        self, tiers: Sequence[str], hit: int, tokens: int, chunk: int, capacity: Capacity
    ) -> None:
        """Check that the first step does not fit, or later ones might not beside what is owed."""
        size, short = self._size, False
        shared = oracle.needed(tiers, self._components, size, hit // size)
        for c, usage in enumerate(capacity.device.values()):
            rule, owed = self._components[c], self._owed(c)
            end = tokens if rule.window is None else min(tokens, hit + chunk)
            pages = oracle.pages_touched(rule, size, hit, end) - shared[c].count(oracle.HELD)
            if rule.window is not None and (owed or end < tokens):
                # Whoever shares its window may stay behind, so here that counts whole.
                pages = self._most(c, hit, tokens, chunk) + sum(owed.values())
            short |= pages * size > usage.available
        for c, usage in zip(self._geometry.states, capacity.states.values(), strict=True):
            short |= _LEASE_SLOTS + len(shared[c].replace(oracle.HELD, "")) > usage.available
        require(short, "refusal", "a request was refused although every pool has room")

    def require_for_fork(self, client: LeaseClient, capacity: Capacity) -> None:
        """Check a fork's refusal. After the prompt, it needs only a begun page and its slots."""
        start = len(client.tokens)
        if client.prefilling:
            nothing = [""] * len(self._components)
            self.require_for_request(nothing, start, len(client.prompt), client.chunk, capacity)
            return
        short = any(usage.available < _LEASE_SLOTS for usage in capacity.states.values())
        for c, usage in enumerate(capacity.device.values()):
            pages = bool(start % self._size) + sum(self._owed(c).values())
            short |= pages * self._size > usage.available
        require(short, "refusal", "a fork was refused although every pool has room")

    def require_for_step(self, ends: dict[LeaseClient, int]) -> None:
        """Check that a step lacks pages beside those that attention or a copy will read again."""
        short = False
        for c, pool in enumerate(self._pools):
            owed, used = self._owed(c), self._internals.pinned(c)
            used.update(page for client in self._tables for page in self._needed(client, c))
            new = {
                client: max(0, self._geometry.pages_for(end) - len(self._tables[client][c]))
                for client, end in ends.items()
            }
            beyond = sum(max(0, pages - owed.get(client, 0)) for client, pages in new.items())
            pages = beyond + sum(owed.values()) if beyond else sum(new.values())
            short |= pages > pool - len(used)
        require(short, "refusal", "a step was refused although every pool has room")

    def _needed(self, client: LeaseClient, component: int) -> list[int]:
        first = oracle.first_read(self._components[component], len(client.tokens)) // self._size
        return self._tables[client][component][first:]

    def _owed(self, component: int) -> dict[LeaseClient, int]:
        """Return the pages that each prompt may yet take, beyond those that it alone holds."""
        owed, holders = {}, self._internals.holders(component)
        for client, tables in self._tables.items():
            end = len(client.prompt)
            if (rest := self._geometry.pages_for(end) - len(tables[component])) > 0:
                own = sum(holders[page] < 2 for page in self._needed(client, component))
                most = self._most(component, len(client.tokens), end, client.chunk)
                owed[client] = max(0, min(rest, most - own))
        return owed

    def _most(self, component: int, start: int, end: int, chunk: int) -> int:
        """Return the most pages that a prefill may hold at once, wherever its steps begin."""
        rule = self._components[component]
        widest = self._geometry.pages_for((rule.window or end) + chunk - 2) + 1
        whole = oracle.pages_touched(rule, self._size, start, end)
        return min(widest, whole, self._pools[component])
