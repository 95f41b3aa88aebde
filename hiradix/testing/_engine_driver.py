"""The owner `engine`: a scheduler like SGLang's, which allocates, evicts and retracts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import mul

import numpy as np

from hiradix._base.errors import CopyError, Violation
from hiradix._base.keys import Namespace
from hiradix._base.layout import FULL
from hiradix._base.plans.objects import tags_covered
from hiradix._base.stats import Match
from hiradix._planner.request import Request
from hiradix._planner.tree.node import Hints
from hiradix.testing._allocator import ServerPages
from hiradix.testing._driver import Driver, device_pools
from hiradix.testing._engine_cache import EngineCache, RowClient
from hiradix.testing._model import Array, Arrival, Habits, Style, TableForward
from hiradix.testing._oracle import first_read, require, require_equal
from hiradix.testing._ranks import Ranks
from hiradix.testing._testbed import Testbed

_Forward = TableForward[RowClient]


def _attempt_of(prompt: list[int], namespace: Namespace) -> Hashable:
    """Name a queued request's fetch. The rules know such a request only by its prompt."""
    return namespace, *prompt


class EngineDriver(Driver[RowClient, _Forward]):
    cache: EngineCache

    def __init__(self, beds: Sequence[Testbed], ranks: Ranks) -> None:
        super().__init__(beds, ranks)
        self._pages = ServerPages(beds)
        group = ranks.groups[self.bed.rank]
        self.internals = self.cache = EngineCache(self.bed, self._pages, group, self.tape.path)
        self._hit = self.cache.match
        self._swa, self._states = self.geometry.windows, self.geometry.states
        self._units = [1 if component.state else self.size for component in self.components]
        """By component, the tokens or slots that a page counts for in a capacity."""
        self._requests, self._grid = self.cache.requests, self.cache.tables.answer_grid
        self._retracted: list[object] = []
        """The names of the requests that have run, and are back in the queue."""
        self._outdated: set[object] = set()
        """The names of the requests that the server had when their tenant was deleted."""
        self._last_finished: tuple[list[int], Namespace] | None = None

    def prefetch(self, prompt: list[int], namespace: Namespace) -> None:
        self._abort_waiting(keep=2)
        attempt = _attempt_of(prompt, namespace)
        self._aborts.append(lambda: self._requests.abort(None, attempt))
        self._requests.storage.arrive(attempt, *self.cache.query(prompt, namespace))

    def acquire(self, arrival: Arrival) -> RowClient | None:
        prompt, namespace, requests = arrival.prompt, arrival.namespace, self._requests
        arrival = arrival._replace(again=arrival.name in self._retracted)
        while self._retracted:  # One that does not come again at once is aborted.
            if (name := self._retracted.pop()) is not arrival.name:
                requests.abort(name, None)
        match, missing = self.expect(prompt, namespace)
        if requests.storage.must_wait(attempt := _attempt_of(prompt, namespace)):
            require(self.cache.capacity().storage_pending, "wait", "a request waits for no fetch")
            return None
        fetched = requests.storage.fetched(attempt)
        require(fetched.stop <= match.hit, "hit", "storage is credited with more than the hit")
        hints = Hints(arrival.hints.get("priority", 0))
        request = requests.match(*self.cache.query(prompt, namespace), hints)
        require_equal(self.cache.hit_of(request), match, "hit", "the request's hit")
        considered = requests.lock(request)  # The scheduler locks a hit while it decides on it.
        client = None
        if not match.host_hit or self._restore(arrival, request, missing):
            client = self._start(arrival, request)
        if considered:
            requests.unlock(request)
        return client and self._join(client, match.hit)

    def prepare(
        self, clients: Sequence[RowClient], news: Sequence[list[int]], habits: Habits
    ) -> _Forward | None:
        self._requests.back_up()
        self.cache.turn_storage_on()
        if self.cache.runtime.busy:
            self.poll()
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
        if not self._make_room(sum(growth)):
            self.release(clients[-1], preempted=True)
            return None
        for client, new, count in zip(clients, news, growth, strict=True):
            client.reached = len(client.tokens) + len(new)
            client.row += (full := self._pages.take(FULL, count))
            for c in self._swa:
                self._pages.translation[c, full] = self._pages.take(c, count)
            if client.prefilling:
                self._admit(client)
        tables = list(map(self._tables, clients))
        forward = TableForward(self.beds, self.failure_unseen, clients, news, habits, tables)
        self._order_after_restores(forward)
        self.open.append(forward)
        return forward

    def commit(self, forward: _Forward, accepted: list[int] | None = None) -> Sequence[Violation]:
        prefills = [client for client in forward.clients if client.prefilling]
        for client in prefills:  # SGLang verifies as it admits, but damage comes after that.
            client.as_read = forward.tables[:, forward.clients.index(client)]
            last = client.hit // self.size - 1
            states = self._states if client.resuming else ()
            sources = [self.cache.tables.pages_as_read(client, c, last, last + 1) for c in states]
            self._requests.verify(client.request, client, sources)
        forward.run()
        found: Sequence[Violation] = ()
        if prefills and self.on_any_rank(self.failure_unseen() or prefills[0].tainted):
            found = self.findings(self.cache.verdict)
        elif prefills:
            self._requests.after_prefill()
        if self._drop_failed(forward.clients):
            return found
        self._keep(forward, accepted)
        for client, start in zip(forward.clients, forward.starts, strict=True):
            if self._states and len(client.tokens) > start:
                self._leave_states(forward, client, start)
        for client in prefills:
            self._checkpoint(client)
        if not self._states:
            self._require_shared(forward)
        self._requests.back_up()
        return found

    def release(self, client: RowClient, *, preempted: bool = False) -> None:
        """End a request. A retracted one frees its own pages, and any other gives them away."""
        client.cut_short, name = preempted, client.arrival.name
        client.finished = client.request.admitted and not preempted
        if client.finished:
            self._last_finished = client.prompt, client.namespace
            if self._states and not client.prefilling:
                self._overrun(client)
            self._checkpoint(client)
        self._free_from(client, client.protected)
        if client.locked:
            self._requests.unlock(client.request)
        if client.request.admitted:
            self._requests.end(name, client.finished)
        if preempted and (client.request.admitted or client.arrival.again):
            self._retracted.append(name)
        elif not client.finished:
            self._requests.abort(name, None)
        if name not in self._retracted:
            require(self.cache.probe.order_of(name) is None, "record", "a life outlasts its end")
        self._leave(client)

    def flush(self) -> None:
        """No request outlives SGLang's reset, and the server frees their own pages."""
        for client in list(self.clients):
            client.cut_short = True
            self._free_from(client, client.protected)
            self._leave(client)
        super().flush()
        require_equal(self.cache.capacity().copies_in_flight, 0, "leak", "copies after a reset")
        if self._arrivals % 5 == 0:
            self._clear_store()

    def update_weights(self, changed: bool, polls: int) -> None:
        """An update of several calls empties both tiers at each, and requests may run between."""
        storage = self._requests.storage
        for call in range(polls + 1):
            if call:
                self.poll()
                self._serve_during_update()
            storage.begin_weight_update()
            self.note_flush()
        for client in self.clients:  # A miss is held from its first forward, and has no KV before.
            client.flushed &= client.locked
        if changed:
            self._committed.clear()
            for bed in self.beds:
                bed.shelf.weights += 1
        storage.end_weight_update()
        require(not storage.turn_on(lambda: None), "hit", "storage is on for unknown weights")
        self.cache.turn_storage_on()
        if changed and self.setup.span and self._last_finished:
            self.prefetch(*self._last_finished)  # Storage has it under the former weights' name.
            self.synchronize()
            self.match(*self._last_finished)

    def delete_tenant(self, salt: str, meanwhile: Callable[[], None]) -> None:
        """Lead the ranks through a deletion, as the route does, and serve requests `meanwhile`."""
        deletions, name = self._requests.storage.deletions, object()
        self._drop_tenant(salt, lambda: deletions.begin(salt, name))
        outcome = deletions.outcome(salt, name)
        meanwhile()
        while outcome is None:
            self.bed.shelf.workers.pause()
            outcome = deletions.outcome(salt, name)
        if self.on_any_rank(outcome.failure is not None):  # Only a write that hangs can cause it.
            self.calm_storage()
            self._drop_tenant(salt, lambda: deletions.begin(salt, name))
            while (outcome := deletions.outcome(salt, name)) is None:
                self.bed.shelf.workers.pause()
            require_equal(outcome.failure, None, "failure", "a sound store's deletion")
            self.on_any_rank(True)
        self._drop_tenant(salt, lambda: deletions.end(salt, name))
        if self.cache.runtime.storage is not None:
            left = list(self.bed.shelf.store.scan(tags_covered(Namespace(salt))))
            require_equal(left, [], "hit", "the objects of a deleted tenant")
            self.on_any_rank(True)  # No rank writes new ones until all have looked.

    def detach_storage(self) -> bool:
        """Detach the storage of an idle server, and return whether SGLang's endpoint would."""
        self.calm_storage()
        self.synchronize()
        if self.cache.runtime.storage_busy or self._alarms:  # A new attach would trust wrong KV.
            return False
        self.cache.runtime.detach_storage()
        return True

    def drain(self) -> None:
        self.calm_storage()
        self._requests.storage.finish()
        super().drain()

    def audit_counts(self, unsent: int = 0) -> None:
        super().audit_counts(unsent)
        for c in self._swa:
            linked = sorted(filter(None, self._pages.translation[c].tolist()))
            used = sorted({*range(1, self.setup.pages[c] + 1)} - {*self._pages.unused[c]})
            require_equal(linked, used, "leak", f"the translated pages of component {c}")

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

    def _start(self, arrival: Arrival, request: Request) -> RowClient | None:
        """Lock the hit, and allocate the request's state slots if there is room for them."""
        locked = self._requests.lock(request)
        row = self.cache.row_of(request) if locked else []
        client = RowClient(arrival, request, row, locked, len(row), [0] * len(self._swa))
        if states := self._requests.states:
            client.wanted = states.next_wanted(request, len(row) * self.size) or 0
            needed = [2 * component.state for component in self.components]
            missing = [n and self._requests.missing_slots(c, n) for c, n in enumerate(needed)]
            if not self._evict(needed, missing):
                if locked:
                    self._requests.unlock(request)
                return None
        client.working, client.tracking = (self.cache.tables.take_slots() for _ in range(2))
        return client

    def _admit(self, client: RowClient) -> None:
        request, arrival = client.request, client.arrival
        client.locked = client.locked or self._requests.lock(request, runs=True)
        first, attempt = not request.admitted, _attempt_of(client.prompt, client.namespace)
        outdated = arrival.name in self._outdated
        if sources := self._requests.admit(request, arrival.name, attempt, arrival.again, outdated):
            client.sources = [int(slot) for slot in sources]
        if first and outdated:
            # Storage keeps the tenant's newer KV, so only the requests are outdated.
            for other in self.clients:
                other.flushed |= other.locked and other.namespace.salt == client.namespace.salt
        if first:
            if not arrival.again:
                self._count_request(client.prompt, self.cache.hit_of(request))
            self.tape.note(order := self.cache.probe.order_of(arrival.name), client)
            is_recording = self.cache.probe.next_order is not None
            require(order is not None or not is_recording, "record", "a life is lost")

    def _order_after_restores(self, forward: _Forward) -> None:
        """Give a forward its waits. An unpadded one has none, as with an embedding model."""
        streams, style = self.cache.streams, forward.habits.style
        index = streams.announce(self._requests.last_restore, style != Style.UNPADDED)

        @functools.cache  # The forward starts once, whichever of its waits comes first.
        def start() -> None:
            streams.set_consumer(-1 if style == Style.REPLAY else index)

        def wait(layer: int) -> None:
            start()
            if style != Style.REPLAY:  # A graph's replay calls nothing between layers.
                streams.wait_until(layer)

        if style != Style.UNPADDED:
            forward.wait_for_states, forward.wait = start, wait

    def _leave_states(self, forward: _Forward, client: RowClient, start: int) -> None:
        """Write a client's state and one snapshot: a wanted one, or else the last on the grid."""
        end, grid = len(client.tokens), self._grid
        forward.leave_state(client, end, client.working)
        planned = {snapshot.page * self.size for snapshot in client.request.snapshots}
        require(not any(t % grid for t in planned - {client.hit}), "step", "a snapshot is off grid")
        choices = [end // grid * grid, client.wanted * client.leaves_snapshots]
        if passed := [tokens for tokens in choices if start < tokens <= end]:
            client.tracked = passed[-1]
            forward.leave_state(client, client.tracked, client.tracking)
        if not client.prefilling and client.reached // grid > end // grid:
            client.tracked = client.reached // grid * grid  # This snapshot is of rejected drafts.
            forward.leave_state(client, client.tracked, client.tracking)

    def _overrun(self, client: RowClient) -> None:
        """With overlap, one more forward is launched before the scheduler sees an answer end. If
        it reaches the grid, it overwrites the last snapshot, and the scheduler never hears."""
        client.reached = max(client.reached, len(client.tokens) + client.leaves_snapshots)
        if client.reached // self._grid > len(client.tokens) // self._grid:
            for c, slot in zip(self._states, client.tracking, strict=True):
                self.bed.poison(c, [slot])

    def _checkpoint(self, client: RowClient) -> None:
        """Give the tree a client's pages. A sound snapshot that could be kept must then be hit."""
        tracked, unused = client.tracked, self._pages.unused
        sound = 0 < tracked <= len(client.tokens) and not tracked % self.size
        if client.finished:
            kept = client.reached // self._grid == tracked // self._grid
        else:
            kept = all(unused[c] for c in self._states)
        self.cache.checkpoint(client)
        if states := self._requests.states:
            client.wanted = states.next_wanted(client.request, len(client.tokens)) or 0
        if sound and kept and not self._swa:  # Or the request may have let go of the window there.
            self._require_hit(client, tracked)

    def _drop_tenant(self, salt: str, step: Callable[[], None]) -> None:
        """Take a step of a deletion that empties memory of the tenant, and of nobody else."""
        spared = [(c.tokens, c.namespace) for c in self.clients if c.namespace.salt != salt]
        before = [self.internals.tiers(*prefix) for prefix in spared]
        step()
        after = [self.internals.tiers(*prefix) for prefix in spared]
        require_equal(after, before, "hit", "the pages of other tenants")
        self._outdate(lambda namespace: namespace.salt == salt)
        self._outdated |= {c.arrival.name for c in self.clients if c.namespace.salt == salt}

    def _clear_store(self) -> None:
        """A clear may fail only while the store hangs, and storage is then off until the next."""

        def clear() -> str | None:
            cause = self._requests.storage.clear(first_failure)
            self.cache.turn_storage_on()
            is_on = self.cache.runtime.capacity().storage_on
            require_equal(is_on, cause is None, "hit", "whether storage is on after a clear")
            return cause

        def first_failure(cause: str | None) -> str | None:
            return "a rank has failed" if self.on_any_rank(cause is not None) else None

        if self.cache.runtime.storage is None:
            require(clear(), "failure", "a clear without a store succeeded")
            return
        if clear():
            self.calm_storage()
            require_equal(clear(), None, "failure", "the failure of a sound store's clear")
        self._committed.clear()

    def _serve_during_update(self) -> None:
        """What a request computes from weights that are half written must never be hit."""
        prompt, namespace = [0] * (self.size + 1), Namespace()
        if client := self.acquire(Arrival(prompt, namespace, None, {}, name=object())):
            client.flushed = True
            if forward := self.prepare([client], [prompt], Habits()):
                self.commit(forward)
            if client in self.clients:
                self.release(client)
        require_equal(self.cache.match(prompt, namespace), Match(0, 0), "hit", "a hit in an update")
        require(not self.cache.runtime.capacity().storage_on, "hit", "storage is on in an update")

    def _restore(self, arrival: Arrival, request: Request, missing: list[int]) -> bool:
        before, restored = self.tally(), self.bed.restored.copy()
        match = matched = self.cache.hit_of(request)
        most = [self._requests.restore_pages(request, c) for c in range(len(self.components))]

        def after_wait() -> None:
            nonlocal before, match, missing
            require(self.setup.identical, "wait", "a restore waited for nothing")
            before = self.tally()
            match, _ = self.expect(arrival.prompt, arrival.namespace)
            # A fetch may have ended too, but the scheduler has counted on the hit that it matched.
            _, missing = self.expect(arrival.prompt, arrival.namespace, most=matched.hit)

        if self.cache.restore(request, after_wait):
            self._require_restored(restored, missing)
            return True
        pools = zip(most, self._units, device_pools(before[0]).values(), strict=True)
        short = any(pages * unit > usage.available for pages, unit, usage in pools)
        require(short or match != matched, "refusal", "a restore with room was refused")
        self.require_unchanged(before, "a refused restore")
        return False

    def _make_room(self, pages: int) -> bool:
        needed = [0 if component.state else pages for component in self.components]
        missing = [max(0, count - self._pages.free_pages(c)) for c, count in enumerate(needed)]
        return self._evict(needed, missing)

    def _evict(self, needed: list[int], missing: list[int]) -> bool:
        """Ask for the `missing` pages, and return whether the `needed` ones are then free."""
        if self._pages.has_room(needed):
            return True
        pools = zip(needed, self._units, device_pools(self.cache.capacity()).values(), strict=True)
        possible = all(pages * unit <= usage.available for pages, unit, usage in pools)
        self._requests.evict(list(map(mul, missing, self._units)))
        require_equal(self._pages.has_room(needed), possible, "eviction", "whether there is room")
        return possible

    def _drop_failed(self, clients: Sequence[RowClient]) -> bool:
        """Drop the failed requests, for which SGLang would stop. Return whether there were any."""
        for client in (failed := list(filter(self._failed, clients))):
            if isinstance(client.error, CopyError) and not self._alarms:  # An alarm comes first.
                require(client.error in self.cache.stops, "failure", "the server was not stopped")
            self.release(client, preempted=True)
        return bool(failed)

    def _free_behind_windows(self, client: RowClient) -> None:
        """A decoding request frees its own old SWA pages, and unlocks the tree's."""
        whole = len(client.tokens) // self.size * self.size
        for window, c in enumerate(self._swa):
            first = first_read(self.components[c], whole) // self.size
            self._free_swa(c, client.row[client.protected : first])
            client.freed[window] = first * self.size
        self._requests.slide(client.request, len(client.tokens))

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
