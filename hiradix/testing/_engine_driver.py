"""The owner `engine`: a scheduler like SGLang's, which allocates, evicts and retracts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import mul

import numpy as np

from hiradix._base.errors import HiradixError, Violation
from hiradix._base.keys import Namespace
from hiradix._base.layout import FULL
from hiradix.testing._allocator import ServerPages
from hiradix.testing._driver import Driver, device_pools
from hiradix.testing._engine_cache import EngineCache, Place
from hiradix.testing._model import Array, Arrival, Client, Habits, Style, TableForward
from hiradix.testing._oracle import first_read, require, require_equal
from hiradix.testing._ranks import Ranks
from hiradix.testing._testbed import Testbed


@dataclass(eq=False)
class RowClient(Client):
    """`row` has its FULL pages. Its SWA pages are found through the translation.

    It has three slots of each state component. Its first forward copies the tree's `sources`.
    Each forward updates its `working` slots, and may leave a snapshot in its `tracking` slots.
    """

    place: Place
    row: list[int]
    admitted: bool = False
    sources: list[int] = field(default_factory=list)
    working: list[int] = field(default_factory=list)
    tracking: list[int] = field(default_factory=list)
    tracked: int = 0
    """The tokens whose state is in the tracking slots, if any."""

    @property
    def resuming(self) -> bool:
        return 0 < len(self.tokens) == self.hit

    @property
    def error(self) -> HiradixError | None:
        return self.place.error


class EngineDriver(Driver[RowClient, TableForward[RowClient]]):
    cache: EngineCache

    def __init__(self, beds: Sequence[Testbed], ranks: Ranks) -> None:
        super().__init__(beds, ranks)
        self._pages = ServerPages(beds)
        self.internals = self.cache = EngineCache(
            self.bed, self._pages, ranks.groups[self.bed.rank], self.tape.path
        )
        self._swa, self._states = self.geometry.windows, self.geometry.states
        self._units = [1 if component.state else self.size for component in self.components]
        """What a page counts for in a capacity or an eviction."""

    def match(self, prompt: list[int], namespace: Namespace) -> None:
        found = self.cache.match(prompt, namespace)
        require_equal(found, self.expect(prompt, namespace)[0], "hit", "the match")

    def acquire(self, arrival: Arrival) -> RowClient | None:
        match, missing = self.expect(arrival.prompt, arrival.namespace)
        place = self.cache.find(arrival.prompt, arrival.namespace)
        require_equal(place.match, match, "hit", "the request's hit")
        with self.cache.considering(place):
            if match.host_hit and not self._restore(arrival, place, missing):
                return None
            client = RowClient(arrival, place, self.cache.lock(place))
            client.sources = self.cache.sources(place)
            if not self._make_room(states=2):
                self.cache.release(place, finished=False)
                return None
            client.working, client.tracking = self._take_slots(), self._take_slots()
            return self._join(client, match.hit)

    def prepare(
        self, clients: Sequence[RowClient], news: Sequence[list[int]], habits: Habits
    ) -> TableForward[RowClient] | None:
        self.cache.backup()
        self.poll(0)
        if self._drop_failed(clients):
            return None
        for other in [other for other in self.open if not set(clients).isdisjoint(other.clients)]:
            self._end(other)
        growth = []
        for client, new in zip(clients, news, strict=True):
            self._free_from(client, self.layout.pages_for(len(client.tokens)))
            if not client.prefilling:
                self._free_behind_windows(client)
            growth.append(self.layout.pages_for(len(client.tokens) + len(new)) - len(client.row))
        if not self._make_room(pages=sum(growth)):
            self.release(clients[-1], preempted=True)
            return None
        for client, count in zip(clients, growth, strict=True):
            client.row += (full := self._pages.take(FULL, count))
            for c in self._swa:
                self._pages.translation[c, full] = self._pages.take(c, count)
            if client.prefilling:
                self.cache.admit(client.place)
            if not client.admitted:
                client.admitted = True
                self._count_request(client.prompt, client.place.match)
                self.tape.note(self.cache.order_of(), client)
        tables = list(map(self._tables, clients))
        forward = TableForward(self.beds, self.failure_unseen, clients, news, habits, tables)
        wait, last = self.cache.restore_waiter(), self.layout.layers[-1]
        # A graph's replay calls nothing between layers. The last layer stands for the tags too.
        whole = habits.style == Style.REPLAY
        forward.wait = lambda layer: wait(None if whole or layer == last else layer)
        forward.wait_for_states = self.cache.state_waiter([c.place for c in clients if c.resuming])
        self.open.append(forward)
        return forward

    def commit(
        self, forward: TableForward[RowClient], accepted: list[int] | None = None
    ) -> Sequence[Violation]:
        prefills = [client for client in forward.clients if client.prefilling]
        for i, client in enumerate(forward.clients):
            if client.prefilling:
                self.cache.verify(client.place, [*forward.tables[:, i]], resuming=client.resuming)
        forward.run()
        found: Sequence[Violation] = ()
        if prefills and self.on_any_rank(self.failure_unseen() or prefills[0].tainted):
            found = self.findings(self.cache.verdict)
        elif prefills:
            self.poll(0)
        if self._drop_failed(forward.clients):
            return found
        self._keep(forward, accepted)
        for client, start in zip(forward.clients, forward.starts, strict=True):
            if self._states and len(client.tokens) > start:
                self._leave_states(forward, client, start)
        for client in prefills:
            self._publish(client)
            if client.tracked and self._make_room(states=1):  # Or it skips the checkpoint.
                self._donate(client, self._take_slots())
            self.cache.slide(client.place, len(client.tokens))
        if not self._states:
            self._require_shared(forward, self.cache.match)
        self.cache.backup()
        return found

    def release(self, client: RowClient, *, preempted: bool = False) -> None:
        """A retracted request's own pages are freed. Any other hands them to the tree."""
        client.cut_short = preempted
        if not preempted:
            self._publish(client)
            if client.tracked:
                self._donate(client, [])
        self._free_from(client, client.place.published)
        self.cache.release(client.place, finished=client.admitted and not preempted)
        self._leave(client)

    def flush(self) -> None:
        """SGLang's reset waits for the copies, and no request outlives it."""
        self.poll(2)
        for client in list(self.clients):
            client.cut_short = True
            self._free_from(client, client.place.published)
            self._leave(client)
        super().flush()

    def update_weights(self, changed: bool, polls: int) -> None:
        super().update_weights(changed, polls)
        for client in self.clients:  # A miss is held from its first forward, and has no KV before.
            client.flushed &= client.place.held

    def audit_counts(self, unsent: int = 0) -> None:
        super().audit_counts(unsent)
        for c in self._swa:
            linked = sorted(filter(None, self._pages.translation[c].tolist()))
            used = sorted({*range(1, self.setup.pages[c] + 1)} - {*self._pages.unused[c]})
            require_equal(linked, used, "leak", f"the translated pages of component {c}")

    def _free_pages(self, component: int) -> Iterable[int]:
        return self._pages.unused[component]

    def _leave(self, client: RowClient) -> None:
        for slots in (client.working, client.tracking):
            for c, slot in zip(self._states, slots, strict=False):
                self._pages.give(c, [slot])
        super()._leave(client)

    def _tables(self, client: RowClient) -> Array:
        tables: Array = self._pages.translation[:, client.row]
        if client.tokens:
            slots = client.sources if client.resuming else client.working
            tables[self._states, (len(client.tokens) - 1) // self.size] = slots
        return tables

    def _take_slots(self) -> list[int]:
        return [self._pages.take(c, 1)[0] for c in self._states]

    def _leave_states(
        self, forward: TableForward[RowClient], client: RowClient, start: int
    ) -> None:
        """A forward takes one snapshot: a wanted one, or else the last on the grid."""
        end, grid = len(client.tokens), self.cache.grid
        forward.leave_state(client, end, client.working)
        wanted = self.cache.wanted_snapshots(client.place)
        require(not any(tokens % grid for tokens in wanted), "step", "a snapshot is off the grid")
        choices = [end // grid * grid, *(wanted if client.leaves_snapshots else ())]
        if passed := [tokens for tokens in choices if start < tokens <= end]:
            client.tracked = passed[-1]
            forward.leave_state(client, client.tracked, client.tracking)

    def _donate(self, client: RowClient, fresh: list[int]) -> None:
        self.cache.snapshot(client.place, client.tracked, client.tracking)
        if not self._swa:  # Or the request may have let go of the window there.
            self._require_hit(client, client.tracked, self.cache.match)
        client.tracking, client.tracked = fresh, 0

    def _restore(self, arrival: Arrival, place: Place, missing: list[int]) -> bool:
        before, restored, match = self.tally(), self.bed.restored.copy(), place.match
        most = self.cache.restore_pages(place)

        def wait() -> None:
            nonlocal before, match, missing
            require(self.setup.identical, "wait", "a restore waited for nothing")
            self.poll(2)
            before = self.tally()
            match, _ = self.expect(arrival.prompt, arrival.namespace)
            # A fetch may have ended too, but the scheduler has counted on the hit that it matched.
            _, missing = self.expect(arrival.prompt, arrival.namespace, most=place.match.hit)

        if self.cache.restore(place, wait):
            self._require_restored(restored, missing)
            return True
        pools = zip(most, self._units, device_pools(before[0]).values(), strict=True)
        short = any(pages * unit > usage.available for pages, unit, usage in pools)
        require(short or match != place.match, "refusal", "a restore with room was refused")
        self.require_unchanged(before, "a refused restore")
        return False

    def _make_room(self, *, pages: int = 0, states: int = 0) -> bool:
        needed = [states if component.state else pages for component in self.components]
        if self._pages.has_room(needed):
            return True
        amounts = map(mul, needed, self._units)
        pools = list(zip(amounts, device_pools(self.cache.capacity()).values(), strict=True))
        self.cache.evict([max(0, amount - usage.free) for amount, usage in pools])
        possible = all(amount <= usage.available for amount, usage in pools)
        require_equal(self._pages.has_room(needed), possible, "eviction", "whether there is room")
        return possible

    def _drop_failed(self, clients: Sequence[RowClient]) -> bool:
        """SGLang would stop here. The machine drops the requests, and goes on."""
        for client in (failed := list(filter(self._failed, clients))):
            self.release(client, preempted=True)
        return bool(failed)

    def _publish(self, client: RowClient) -> None:
        start, end = client.place.published, len(client.tokens) // self.size
        if end > start:
            tables = self._pages.translation[: len(self.geometry.paged), client.row[start:end]]
            own = [pages[pages > 0] for pages in tables]
            if (shared := self.cache.publish(client.place, client.tokens, own)) is not None:
                client.row[start:end] = shared

    def _free_behind_windows(self, client: RowClient) -> None:
        """A decoding request frees its own old SWA pages, and unlocks the tree's."""
        whole = len(client.tokens) // self.size * self.size
        for c in self._swa:
            first = first_read(self.components[c], whole) // self.size
            self._free_swa(c, client.row[client.place.published : first])
        self.cache.slide(client.place, len(client.tokens))

    def _free_from(self, client: RowClient, page: int) -> None:
        if full := client.row[page:]:
            for c in self._swa:
                self._free_swa(c, full)
            self._pages.give(FULL, full)
            del client.row[page:]

    def _free_swa(self, component: int, full: list[int]) -> None:
        table, index = self._pages.translation[component], np.array(full, np.intp)
        self._pages.give(component, table[index].tolist())
        table[index] = 0
