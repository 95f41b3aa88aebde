"""The owner `host_only`: a scheduler like vLLM's, with a device cache of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hiradix._base.errors import HiradixError, Violation
from hiradix._base.keys import Namespace
from hiradix.testing import _oracle as oracle
from hiradix.testing._allocator import ServerPages
from hiradix.testing._driver import Driver
from hiradix.testing._host_only_cache import HostOnlyCache, Ticket
from hiradix.testing._model import Arrival, Client, Habits, TableForward
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._ranks import Ranks
from hiradix.testing._setups import raw_page_bytes
from hiradix.testing._testbed import Testbed


@dataclass(eq=False)
class BlockClient(Client):
    """Its first `local` pages came from the engine's own cache."""

    ticket: Ticket
    local: int
    page_size: int
    computing: bool = False

    @property
    def next_snapshot(self) -> int | None:
        lengths = (snapshot.page * self.page_size for snapshot in self.ticket.request.snapshots)
        return next((length for length in lengths if length > len(self.tokens)), None)

    @property
    def error(self) -> HiradixError | None:
        return self.ticket.error


class HostOnlyDriver(Driver[BlockClient, TableForward[BlockClient]]):
    """At most one step is open, and it ends before the scheduler's next decision.

    A request's state is in the entry of its last token's page, and goes on to a new slot from a
    page boundary. So the slot that it leaves there can be shared and saved.
    """

    cache: HostOnlyCache

    def __init__(self, beds: Sequence[Testbed], ranks: Ranks) -> None:
        super().__init__(beds, ranks)
        self._pages, self._page_bytes = ServerPages(beds), raw_page_bytes(self.setup)
        self.internals = self.cache = HostOnlyCache(beds, self._pages, self.tape.path)

    def match(self, prompt: list[int], namespace: Namespace) -> None:
        self._ask(prompt, namespace, 0)

    def acquire(self, arrival: Arrival) -> BlockClient | None:
        self._end_step()
        prompt, namespace = arrival.prompt, arrival.namespace
        local, tables = self._local_hit(prompt, namespace)
        hit, missing = self._ask(prompt, namespace, local)
        if hit is None:
            return None
        firsts = self._firsts(hit * self.size)
        if not self._pages.has_room(new := [hit - max(first, local) for first in firsts]):
            return None
        for c, first in enumerate(firsts):
            ours = self._pages.share(c, tables[c][first:local]) + self._pages.take(c, new[c])
            tables[c] = [0] * first + ours
        restored, start = self.bed.restored.copy(), local if hit > local else None
        ticket = self.cache.begin(arrival, tables, load_from=start)
        if hit > local:
            self.cache.send()
            self._require_restored(restored, missing)
        client = self._join(BlockClient(arrival, ticket, local, self.size), hit * self.size)
        self.tape.note(self.cache.order_of(arrival.name), client)
        return client

    def ready(self, clients: list[BlockClient]) -> list[BlockClient]:
        """A request waits for its whole load outside any forward."""
        self._end_step()
        idle = bool(clients) and all(client.ticket.loading for client in clients)
        require_equal(self.cache.poll(loads=idle), [], "canary", "the findings on sound pages")
        for client in clients:
            if client.error is not None:
                self.release(client)
        return [client for client in clients if not (client.error or client.ticket.loading)]

    def prepare(
        self, clients: Sequence[BlockClient], news: Sequence[list[int]], habits: Habits
    ) -> TableForward[BlockClient] | None:
        ends = [len(client.tokens) + len(new) for client, new in zip(clients, news, strict=True)]
        if not self._allocate(clients, ends):
            self.release(clients[-1], preempted=True)
            return None
        tables = [np.array(client.ticket.tables, np.int64) for client in clients]
        forward = TableForward(self.beds, lambda: False, clients, news, habits, tables)
        self.open.append(forward)
        for client, new, end, prefixes in zip(clients, news, ends, forward.prefixes, strict=True):
            # What follows the prompt, or the one token that was sampled, is a draft.
            client.told = known = client.prompt if client.prefilling else client.tokens + new[:1]
            if not client.flushed:
                new = prefixes[len(client.tokens) : len(known)].tolist()
                self._committed.update(dict.fromkeys(new, client.namespace))
            client.computing, free = True, self.cache.capacity().host.free
            self.cache.save(client.ticket, known, end)
            if client.prefilling:
                self._require_saved(client, end, free)
        return forward

    def commit(
        self, forward: TableForward[BlockClient], accepted: list[int] | None = None
    ) -> Sequence[Violation]:
        """Only drafts can be rejected: the rest has been saved."""
        forward.run()
        if accepted is not None:
            pairs = zip(forward.clients, accepted, strict=True)
            accepted = [max(count, len(c.prompt) - len(c.tokens), 1) for c, count in pairs]
        self._keep(forward, accepted)
        for client in forward.clients if self.geometry.states else ():
            self._move_states(forward, client)
        self.cache.send()
        return ()

    def cancel(self, forward: TableForward[BlockClient]) -> None:
        self.commit(forward, [0] * len(forward.clients))

    def release(self, client: BlockClient, *, preempted: bool = False) -> None:
        self._end_step()
        if client.computing and not preempted:
            self.cache.save(client.ticket, client.tokens, len(client.tokens), last=True)
            self.cache.send()
        self.cache.end(client.ticket)
        if self.setup.queues and client.computing and not (preempted or client.error):
            self.cache.lend_and_reclaim(client.ticket)
            self.cache.send()
        client.cut_short = preempted or not client.computing
        if not preempted:
            self.cache.forget(client.arrival.name)
        for c, table in enumerate(client.ticket.tables):
            self._pages.give(c, table)
        self._leave(client)

    def poll(self, wait: int) -> None:
        if wait == 2:
            self._end_step()
        super().poll(wait)

    def audit_counts(self, unsent: int = 0) -> None:
        super().audit_counts(len(self.cache.unsent))

    def _free_pages(self, component: int) -> Iterable[int]:
        return self._pages.unused[component]

    def _end_step(self) -> None:
        for forward in list(self.open):
            self.commit(forward)

    def _firsts(self, position: int) -> list[int]:
        return [oracle.first_read(rule, position) // self.size for rule in self.components]

    def _ask(
        self, prompt: list[int], namespace: Namespace, local: int
    ) -> tuple[int | None, list[int]]:
        """The hit in pages, or None for "ask again", and the pages that its load must move."""
        match, missing = self.expect(prompt, namespace, local)
        hit, expected = self.cache.hit(prompt, namespace, local), max(local, match.hit // self.size)
        if hit is None:
            cause = expected > local and self.cache.capacity().copies_in_flight
            require(cause, "wait", "a request was told to wait for nothing")
        else:
            require_equal(hit, expected, "hit", "the pages of the hit")
        return hit, missing

    def _local_hit(self, prompt: list[int], namespace: Namespace) -> tuple[int, list[list[int]]]:
        """The engine's own cache is its last request: the pages that can be shared, and whose."""
        for other in self.clients[-1:]:
            if other.computing and not other.flushed:
                count = min(len(prompt) - 1, len(other.tokens))
                ours = oracle.prefixes(prompt[:count], namespace)
                same = int((ours == oracle.prefixes(other.tokens[:count], other.namespace)).sum())
                tiers = [
                    "".join(oracle.ON_DEVICE if page else oracle.ABSENT for page in table)
                    for table in other.ticket.tables
                ]
                most = same // self.size
                local = oracle.longest_hit(tiers, self.components, self.size, most, oracle.ABSENT)
                return local, list(other.ticket.tables)
        return 0, [[] for _ in self.components]

    def _allocate(self, clients: Sequence[BlockClient], ends: Sequence[int]) -> bool:
        """Free the pages behind the windows, and give each client pages up to its end."""
        empty: list[list[tuple[list[int], int]]] = [[] for _ in self.components]
        for client, end in zip(clients, ends, strict=True):
            start, last = len(client.tokens), self.layout.pages_for(end)
            least = min(end, max(len(client.prompt), start + 1))  # The rest are drafts.
            for c, first in enumerate(self._firsts(start)):
                self._pages.give(c, (table := client.ticket.tables[c])[:first])
                table[:first] = [0] * first
                table += [0] * (last - len(table))
                written = (least - 1 if self.components[c].state else start) // self.size
                empty[c] += [(table, page) for page in range(written, last) if not table[page]]
        if not self._pages.has_room(needed := list(map(len, empty))):
            self.cache.poll(backups=True)  # They may be all that keeps pages from being free.
            if not self._pages.has_room(needed):
                return False
        for c, entries in enumerate(empty):
            for table, page in entries:
                (table[page],) = self._pages.take(c, 1)
        return True

    def _move_states(self, forward: TableForward[BlockClient], client: BlockClient) -> None:
        """Keep only the slots with the state after the accepted tokens."""
        last, slots = (len(client.tokens) - 1) // self.size, []
        for c in self.geometry.states:
            table = client.ticket.tables[c]
            self._pages.give(c, table[:last] + table[last + 1 :])
            slots.append(table[last])
            table[:] = [slot * (page == last) for page, slot in enumerate(table)]
        forward.leave_state(client, len(client.tokens), slots)

    def _require_saved(self, client: BlockClient, reached: int, free: int) -> None:
        """A host with `free` bytes to spare takes the new whole pages of a prompt at once."""
        end = min(reached, len(client.prompt)) // self.size
        if self.geometry.states and end * self.size < reached:
            return  # The step leaves no state there.
        ample = free >= 2 * (end + self.setup.chunks) * self._page_bytes
        if ample and client.ticket.saving and end * self.size > len(client.tokens):
            hit = self.expect([*client.prompt[: end * self.size], 0], client.namespace)[0].hit
            require_equal(hit, end * self.size, "hit", "the match of a fresh save")
