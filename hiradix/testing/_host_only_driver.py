"""The owner `host_only`: a scheduler like vLLM's, with a device cache of its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from hiradix._base.errors import HiradixError, Violation
from hiradix._base.keys import Namespace
from hiradix._base.plans.objects import tags_covered
from hiradix._planner.frontends.host_only.server import Lora, StateBlocks
from hiradix.testing import _oracle as oracle
from hiradix.testing._block_pool import BlockPool, BlockRequest
from hiradix.testing._driver import Driver, require_no_findings
from hiradix.testing._host_only_cache import HostOnlyCache
from hiradix.testing._model import Arrival, Client, Habits, TableForward
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._ranks import Ranks
from hiradix.testing._setups import raw_page_bytes
from hiradix.testing._testbed import Testbed

_PAST_ANY_DEADLINE = 1e3


@dataclass(eq=False)
class BlockClient(Client):
    """A request with `local` pages from vLLM's cache, whose prefill leaves states at `stops`."""

    request: BlockRequest
    local: int
    stops: list[int]

    @property
    def next_snapshot(self) -> int | None:
        return next((length for length in self.stops if length > len(self.tokens)), None)

    @property
    def error(self) -> HiradixError | None:
        return self.request.error


_Forward = TableForward[BlockClient]


class HostOnlyDriver(Driver[BlockClient, _Forward]):
    """vLLM's scheduler, which has at most one step open and ends it before its next decision.

    A request's state is in the entry of its last token's page, and goes on to a new slot from a
    page boundary. So the slot that it leaves there can be shared and saved.
    """

    cache: HostOnlyCache

    def __init__(self, beds: Sequence[Testbed], ranks: Ranks) -> None:
        super().__init__(beds, ranks)
        self._pool, self._page_bytes = BlockPool(beds), raw_page_bytes(self.setup)
        self.internals = self.cache = HostOnlyCache(beds, self._pool, self.tape.path)
        self._frontend, self._pages = self.cache.frontend, self._pool.allocator
        self._preempted: BlockClient | None = None
        self._adapters: set[Hashable] = set()
        self._media: set[Hashable] = set()
        """The media that the server has computed with since its last reset, like `_adapters`."""
        self._stale_adapters: set[Hashable] = set()
        self._stale_media: set[Hashable] = set()
        self._outdated: set[BlockRequest] = set()
        """The requests that had KV when the weights changed, or whose tenant was deleted."""
        self._deleting: str | None = None

    def match(self, prompt: list[int], namespace: Namespace) -> None:
        request = BlockRequest(object(), prompt, self.cache.keyed(namespace), self._pool)
        self._ask(request, namespace, 0)

    def prefetch(self, prompt: list[int], namespace: Namespace) -> None:
        self._abort_waiting(keep=2)
        request = self._arrive(object(), prompt, namespace)
        self._aborts.append(lambda: self._frontend.finish(request, 0))
        self.cache.idle_step()

    def acquire(self, arrival: Arrival) -> BlockClient | None:
        self._end_step()
        if arrival.again and self._preempted:
            request = self._preempted.request
            request.known = self._preempted.told = arrival.prompt
        else:
            request = self._arrive(arrival.name, arrival.prompt, arrival.namespace)
        restored, admitted = self.bed.restored.copy(), self._admit(arrival, request)
        self._report_preemption(abort=False)
        if admitted is None:
            self._frontend.finish(request, 0)
        self.cache.idle_step()
        if admitted is None:
            return None
        self._require_restored(restored, self.cache.moved_by_workers(admitted[1]))
        return admitted[0]

    def ready(self, clients: list[BlockClient]) -> list[BlockClient]:
        """Return the clients whose load has ended, as vLLM waits for it outside any forward."""
        self._end_step()
        idle = bool(clients) and all(client.request.loading for client in clients)
        require_no_findings(self.cache.poll(loads=idle))
        for client in clients:
            if client.error is not None:
                self.release(client)
        return [client for client in clients if not (client.error or client.request.loading)]

    def prepare(
        self, clients: Sequence[BlockClient], news: Sequence[list[int]], habits: Habits
    ) -> _Forward | None:
        ends = [len(client.tokens) + len(new) for client, new in zip(clients, news, strict=True)]
        if not self._allocate(clients, ends):
            self.release(clients[-1], preempted=True)
            self._report_preemption(abort=True)
            self.cache.idle_step()
            return None
        tables = [np.array(client.request.blocks, np.int64) for client in clients]
        forward = TableForward(self.beds, lambda: False, clients, news, habits, tables)
        self.open.append(forward)
        for client, new, end, prefixes in zip(clients, news, ends, forward.prefixes, strict=True):
            request, start = client.request, len(client.tokens)
            if start == client.hit > client.local * self.size:  # The request's load has just ended.
                began = self._frontend.admit(request, 0, request.times_preempted)
                require(not began, "stats", "a request began anew after its load")
            # What follows the prompt, or the one token that was sampled, is a draft.
            client.told = known = client.prompt if client.prefilling else client.tokens + new[:1]
            if not client.flushed:
                new = prefixes[start : len(known)].tolist()
                self._committed.update(dict.fromkeys(new, client.namespace))
            request.known, request.states_at = known, [start, *[end] * (end <= len(known))]
            free = self.cache.capacity().host.free
            self._frontend.advance(request, end, self._offer(request, end))
            if client.prefilling:
                self._require_saved(client, end, free)
        for other in (client for client in self.clients if client not in clients):
            offer = self._offer(other.request, len(other.tokens))
            self._frontend.advance(other.request, None, offer)
        self.cache.begin_step()
        return forward

    def commit(self, forward: _Forward, accepted: list[int] | None = None) -> Sequence[Violation]:
        """End a step. Only its drafts can be rejected, because the rest has been saved."""
        forward.run()
        if accepted is not None:
            pairs = zip(forward.clients, accepted, strict=True)
            accepted = [max(count, len(c.prompt) - len(c.tokens), 1) for c, count in pairs]
        self._keep(forward, accepted)
        for client in forward.clients:
            client.request.known, client.request.states_at = client.tokens, [len(client.tokens)]
            if self.geometry.states:
                self._move_states(forward, client)
        self.cache.end_step()
        return ()

    def cancel(self, forward: _Forward) -> None:
        self.commit(forward, [0] * len(forward.clients))

    def release(self, client: BlockClient, *, preempted: bool = False) -> None:
        """End a request. After a preemption the caller must admit it again, or report it."""
        self._end_step()
        request, pool = client.request, self._pool
        client.cut_short = preempted or not request.computing
        self._leave(client)
        if preempted and not request.loading:
            request.times_preempted += 1
            self._preempted = client
            if self._arrivals % 2:  # Or the front end hears of it only after the next admission.
                self._frontend.preempt(request, request.times_preempted)
            pool.free(request)
            request.error = None
            return
        if request.computing and pool.pages and not client.flushed:
            pool.ended[request] = False
        self._frontend.finish(request, len(client.tokens))
        if request in pool.ended:
            self.cache.drop_a_lent_part()
        elif request.loading:
            pool.aborted.append(request)
        else:
            pool.free(request)
        self.cache.idle_step()

    def synchronize(self) -> None:
        self._end_step()
        super().synchronize()

    def update_weights(self, changed: bool, polls: int) -> None:
        self._end_step()
        self._frontend.doubt_weights(self._media if changed else None)
        for bed in self.beds:
            bed.shelf.weights += changed
        self._ask_workers(polls)
        if changed:
            self._outdated.update(client.request for client in self.clients if client.tokens)
            self._stale_media |= self._media
            self._committed.clear()
            self.note_flush()

    def delete_tenant(self, salt: str, meanwhile: Callable[[], None]) -> None:
        """Delete a tenant while requests are served `meanwhile`, and again if that fails."""
        self._end_step()
        spared = [(c.tokens, c.namespace) for c in self.clients if c.namespace.salt != salt]
        before, failures = [self.cache.tiers(*prefix) for prefix in spared], list[str | None]()

        def on_end(failure: str | None) -> None:
            failures.append(failure)
            if failure is None:
                self._deleting = None
                left = list(self.bed.shelf.store.scan(tags_covered(Namespace(salt))))
                require_equal(left, [], "hit", "the objects of a deleted tenant")

        self._frontend.delete_tenant(salt, on_end)
        after = [self.cache.tiers(*prefix) for prefix in spared]
        require_equal(after, before, "hit", "the pages of other tenants")
        self._outdate(lambda namespace: namespace.salt == salt)
        self._outdated.update(c.request for c in self.clients if c.namespace.salt == salt)
        self._deleting = salt
        meanwhile()
        self.synchronize()
        self.calm_storage()
        self.synchronize()
        if failures != [None]:  # Only a write that hangs can cause that.
            self._frontend.delete_tenant(salt, on_end)
            self.synchronize()
        require(None in failures, "failure", f"a sound store's deletion ended in {failures}")

    def reload_adapter(self, name: str) -> None:
        """Give an adapter new weights under its old name."""
        if self.setup.span:
            self._load_adapter(f"not {name}")
            return
        self._frontend.load_adapter(name)
        self._stale_adapters |= self._adapters & {name}
        self._outdate(lambda namespace: namespace.adapter == name)

    def reset(self, *, zeroes_blocks: bool, polls: int) -> None:
        """Empty the server's encoder cache, and its prefix cache unless a request has blocks."""
        self._end_step()
        was_retained, succeeds = self._pool.retained, not (self.clients or self._pool.aborted)
        self._media.clear()
        self._frontend.doubt_weights(self._media)
        self._frontend.reset(lambda: succeeds, zeroes_blocks=zeroes_blocks)
        require(not self._pool.retained, "leak", "a backup keeps the server from its reset")
        if zeroes_blocks and was_retained:
            for bed, (c, blocks) in product(self.beds, enumerate(self._pages.unused)):
                bed.poison(c, blocks)  # vLLM waits for no backup as it zeroes them.
            self.note_flush()
        if succeeds:
            self._pool.forget()
            # An adapter's new weights may be why the server was reset.
            self._outdate(lambda namespace: namespace.adapter in self._adapters - {None})
            self._adapters, self._stale_adapters, self._stale_media = set(), set(), set()
        self._ask_workers(polls)

    def audit_counts(self, unsent: int = 0) -> None:
        super().audit_counts(self.cache.unsent)

    def _ask_workers(self, polls: int) -> None:
        """Let a request arrive, which gets no hit until all workers have named their weights."""
        request = self._arrive(object(), [0], Namespace())
        for left in reversed(range(1 + polls)):
            waits = self._frontend.match(request, 0) is None
            require(waits, "hit", "a request was admitted while the weights were in doubt")
            require_no_findings(self.cache.poll(answers=not left))
        require(not self._frontend.in_doubt, "wait", "the weights stay in doubt")
        self._frontend.finish(request, 0)
        self.cache.idle_step()

    def _offer(self, request: BlockRequest, length: int) -> dict[int, StateBlocks]:
        """vLLM offers the state at the end of a page, even if a draft may have spoiled it."""
        page, within = divmod(length, self.size)
        return {page: request.state_blocks(page)} if self.geometry.states and not within else {}

    def _is_cached(self, request: BlockRequest, namespace: Namespace) -> bool:
        """Whether the server can have given the request nothing of former weights."""
        media = any(item.identity in self._stale_media for item in namespace.media)
        return not (media or request in self._outdated or namespace.adapter in self._stale_adapters)

    def _arrive(self, name: Hashable, prompt: list[int], namespace: Namespace) -> BlockRequest:
        content = namespace.adapter if self.setup.span else None
        unnamed = namespace if content is None else replace(namespace, adapter=None)
        request = BlockRequest(name, prompt, unnamed, self._pool)
        if content is not None:
            request.lora = Lora(1, "the label", None)
            self._end_step()
            if content != self.cache.loaded:
                self._load_adapter(content)
        if self._deleting is not None and namespace.salt == self._deleting:
            self._outdated.add(request)
        if self._is_cached(request, namespace):
            self.tape.note_wait(self.internals.probe.next_order, prompt, namespace)
        self._frontend.arrive(request)
        if request.lora:
            require_no_findings(self.cache.poll())
            named = self.cache.keyed(namespace).adapter
            require_equal(request.key.root[1], named, "hit", "the adapter in a request's key")
        return request

    def _load_adapter(self, content: str | bytes) -> None:
        """The workers report this with their next step. Requests that run on are mixed by then."""
        self._end_step()
        self.cache.load_adapter(content)
        for client in self.clients:
            if client.request.lora:
                client.flushed = True
                self._outdated.add(client.request)

    def _admit(
        self, arrival: Arrival, request: BlockRequest
    ) -> tuple[BlockClient, list[int]] | None:
        """Admit a request if it can be, and return its client and the pages that it must load."""
        namespace = arrival.namespace
        # A batch-invariant model wants at least two tokens to prefill.
        request.limit = max(len(arrival.prompt) - 2, 0) if self._arrivals % 3 == 2 else None
        local, tables = self._local_hit(arrival.prompt, namespace, request.limit)
        if self.setup.span and self._frontend.match(request, local * self.size) is None:
            if self._arrivals % 2 and not arrival.again:
                self.synchronize()
            self.cache.now += _PAST_ANY_DEADLINE
        hit, missing = self._ask(request, namespace, local)
        if hit is None:
            return None
        firsts = self._firsts(hit * self.size)
        if not self._pool.make_room(new := [hit - max(first, local) for first in firsts]):
            return None
        for c, first in enumerate(firsts):
            ours = self._pages.share(c, tables[c][first:local]) + self._pages.take(c, new[c])
            request.blocks[c] = [0] * first + ours
        stops, request.loading = self._frontend.wanted_states(request) or [], hit > local
        began = self._frontend.admit(request, (hit - local) * self.size, request.times_preempted)
        require_equal(began, self._is_cached(request, namespace), "hit", "being cached")
        client = self._join(BlockClient(arrival, request, local, stops), hit * self.size)
        client.flushed = not began
        self._adapters.add(request.adapter)
        self._media.update(request.media)
        if began:
            self.tape.note(self.cache.probe.order_of(arrival.name), client)
        return client, missing

    def _report_preemption(self, *, abort: bool) -> None:
        if client := self._preempted:
            self._preempted = None
            self._frontend.preempt(client.request, client.request.times_preempted)
            if abort:
                self._frontend.finish(client.request, 0)

    def _end_step(self) -> None:
        for forward in list(self.open):
            self.commit(forward)

    def _firsts(self, position: int) -> list[int]:
        return [oracle.first_read(rule, position) // self.size for rule in self.components]

    def _ask(
        self, request: BlockRequest, namespace: Namespace, local: int
    ) -> tuple[int | None, list[int]]:
        """Return the hit in pages, or None for "ask again", and the pages that a load must move."""
        expected, missing = local, [0] * len(self.components)
        if self._is_cached(request, namespace):
            match, missing = self.expect(request.known, namespace, local, request.limit)
            expected = max(local, match.hit // self.size)
        external = self._frontend.match(request, local * self.size)
        hit = None if external is None else local + external // self.size
        if hit is None:
            cause = expected > local and self.cache.capacity().copies_in_flight
            require(cause, "wait", "a request was told to wait for nothing")
        else:
            require_equal(hit, expected, "hit", "the pages of the hit")
        return hit, missing

    def _local_hit(
        self, prompt: list[int], namespace: Namespace, limit: int | None
    ) -> tuple[int, list[list[int]]]:
        """Return the pages that the server's cache, its last request, can share, and its tables."""
        for other in self.clients[-1:]:
            if other.request.computing and not other.flushed:
                count = min(len(prompt) - 1 if limit is None else limit, len(other.tokens))
                ours = oracle.prefixes(prompt[:count], namespace)
                same = int((ours == oracle.prefixes(other.tokens[:count], other.namespace)).sum())
                tiers = [
                    "".join(oracle.ON_DEVICE if page else oracle.ABSENT for page in table)
                    for table in other.request.blocks
                ]
                most = same // self.size
                local = oracle.longest_hit(tiers, self.components, self.size, most, oracle.ABSENT)
                return local, list(other.request.blocks)
        return 0, [[] for _ in self.components]

    def _allocate(self, clients: Sequence[BlockClient], ends: Sequence[int]) -> bool:
        """Free the pages behind the windows, and give each client pages up to its end."""
        empty: list[list[tuple[list[int], int]]] = [[] for _ in self.components]
        for client, end in zip(clients, ends, strict=True):
            start, last = len(client.tokens), self.layout.pages_for(end)
            least = min(end, max(len(client.prompt), start + 1))  # The rest are drafts.
            for c, first in enumerate(self._firsts(start)):
                self._pages.give(c, (table := client.request.blocks[c])[:first])
                table[:first] = [0] * first
                table += [0] * (last - len(table))
                written = (least - 1 if self.components[c].state else start) // self.size
                empty[c] += [(table, page) for page in range(written, last) if not table[page]]
        if not self._pool.make_room(needed := list(map(len, empty))):
            self.cache.poll(backups=True)  # Backups may be all that keeps pages from being free.
            if not self._pool.make_room(needed):
                return False
        for c, entries in enumerate(empty):
            for table, page in entries:
                (table[page],) = self._pages.take(c, 1)
        return True

    def _move_states(self, forward: _Forward, client: BlockClient) -> None:
        """Keep only the slots with the state after the accepted tokens."""
        last, slots = (len(client.tokens) - 1) // self.size, []
        for c in self.geometry.states:
            table = client.request.blocks[c]
            self._pages.give(c, table[:last] + table[last + 1 :])
            slots.append(table[last])
            table[:] = [slot * (page == last) for page, slot in enumerate(table)]
        forward.leave_state(client, len(client.tokens), slots)

    def _require_saved(self, client: BlockClient, reached: int, free: int) -> None:
        """Check that a host with ample `free` bytes takes a prompt's new whole pages at once."""
        end = min(reached, len(client.prompt)) // self.size
        if self.geometry.states and end * self.size < reached:
            return  # The step leaves no state there.
        ample = free >= 2 * (end + self.setup.chunks) * self._page_bytes
        life = client.request.life  # A flush, or the loss of a saved page, kills its path.
        if ample and life and not life.hold.tip.dead and end * self.size > len(client.tokens):
            hit = self.expect([*client.prompt[: end * self.size], 0], client.namespace)[0].hit
            require_equal(hit, end * self.size, "hit", "the match of a fresh save")
