"""The owner `own`: an engine on the public API of `PrefixCache`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hiradix._base.errors import (
    CacheFullError,
    CopyError,
    CorruptionError,
    NeverFitsError,
    RestartError,
    StorageError,
    Violation,
)
from hiradix._base.keys import Namespace
from hiradix._base.stats import Fit, Match
from hiradix._library.cache import PrefixCache
from hiradix._library.lease import Lease
from hiradix._runtime.pipeline import Pipeline
from hiradix.testing import _oracle as oracle
from hiradix.testing._driver import MAX_CLIENTS, Driver, Tally
from hiradix.testing._internals import OwnInternals
from hiradix.testing._model import Array, Arrival, Habits, Style
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._ranks import Ranks
from hiradix.testing._setups import longest
from hiradix.testing._shortage import Shortage
from hiradix.testing._step_model import Graph, LeaseClient, StepForward, as_given
from hiradix.testing._testbed import Testbed

_FAILURES = (CopyError, CorruptionError, RestartError)
_CONTAINERS: tuple[Callable[[list[int]], Any], ...] = (
    list,
    tuple,
    np.array,
    partial(np.array, dtype=np.uint64),
    partial(torch.tensor, device="cpu"),
)


def _steps(first: int, end: int, chunk: int) -> list[tuple[int, int]]:
    """Return the longest step from each token between `first` and `end`."""
    return [(start, min(start + chunk, end)) for start in range(first, end)]


class OwnDriver(Driver[LeaseClient, StepForward]):
    cache: PrefixCache
    internals: OwnInternals

    def __init__(self, beds: Sequence[Testbed], ranks: Ranks) -> None:
        super().__init__(beds, ranks)
        setup, paged = self.setup, self.geometry.paged
        self._pools = {self.components[c]: setup.pages[c] for c in paged}
        tokens = {component.name: pages * self.size for component, pages in self._pools.items()}
        group, pipeline = ranks.groups[self.bed.rank], None
        if setup.pipeline:
            gather = partial(ranks.gather, "the engine's own collective")
            pipeline = Pipeline(gather, lag=1 + setup.pages[0] % 6, stage_group=group)
            group = group if setup.span or setup.identical or setup.record else None
        self.cache = PrefixCache(
            self.layout,
            device=setup.device,
            device_tokens=None if setup.adopt else tokens,
            device_states=setup.pages[-1] if self.geometry.states and not setup.adopt else None,
            pools=self.bed.interleaved_tensors() if setup.adopt else None,
            host_memory=setup.host_bytes,
            storage=self.bed.storage(),
            verify=setup.verify,
            pack=setup.pack,
            eviction=setup.eviction,
            group=group,
            identical_ranks=1 + setup.identical,
            pipeline=pipeline,
            record=self.tape.path,
            engine=self.bed.attach,
        )
        self.internals = OwnInternals(self.cache, self.bed)
        self._hit = self.cache.match
        self.last_released: LeaseClient | None = None
        self.last_stale: StepForward | None = None
        self.last_fetch = self.cache.prefetch([])
        self.buffer_tokens = max(self._pools.values()) * self.size // 2 + 3
        self.buffers = self.cache.step_buffers(
            tokens=self.buffer_tokens, requests=MAX_CLIENTS + 1, length=longest(setup)
        )
        self._graph: Graph = {}
        self._stragglers: list[StepForward] = []
        """Steps from before a restart, which go on writing until their leases are released."""

    def tally(self) -> Tally:
        """Return the capacity and counts, after the poll with which a lone rank's calls begin."""
        if self.setup.ranks == 1:
            for _ in range(8 if self.setup.span else 1):  # Each poll moves storage on.
                self.cache.poll()
        return super().tally()

    def announce(self, prompt: list[int], namespace: Namespace) -> None:
        if not self.setup.span:  # Storage has rules of its own.
            self.prefetch(prompt, namespace)

    def prefetch(self, prompt: list[int], namespace: Namespace) -> None:
        given = np.array(prompt, np.int64)
        order = self.internals.probe.next_order  # A flush inside the call would raise it.
        self.last_fetch = self.cache.prefetch(given, namespace)
        given[:] = 7  # The caller may reuse its array after the call.
        self.tape.note_wait(order, prompt, namespace)

    def flush(self) -> None:
        """Flush the cache, and give storage a new name for the weights."""
        shelf = self.bed.shelf
        shelf.weights += 1
        self.cache.flush(model=shelf.model)
        self._committed.clear()
        self.note_flush()

    def flush_namespace(self, namespace: Namespace) -> None:
        def covers(other: Namespace) -> bool:
            salt, adapter = namespace.salt == other.salt, namespace.adapter == other.adapter
            if namespace.salt is None and namespace.adapter is None:
                return salt and adapter
            return (salt or namespace.salt is None) and (adapter or namespace.adapter is None)

        spared = [(c.tokens, c.namespace) for c in self.clients if not covers(c.namespace)]
        before = [self.internals.tiers(*prefix) for prefix in spared]
        try:
            self.cache.flush(namespace=namespace)
            failed = False
        except StorageError:
            failed = True
        after = [self.internals.tiers(*prefix) for prefix in spared]
        require_equal(after, before, "hit", "the pages of other namespaces")
        self._outdate(covers)
        if self.on_any_rank(failed):  # A write that hangs may land yet, so the weights are renamed.
            self.flush()

    def fork(self, client: LeaseClient) -> LeaseClient | None:
        before = self.tally()
        if any(client in forward.clients for forward in self.open):
            return None
        try:
            lease = client.lease.fork()
        except _FAILURES:
            self._drop_failed([client])
            return None
        except CacheFullError:
            self.require_unchanged(before, "a refused fork")
            if not self.disturbed:
                self._shortage().require_for_fork(client, before[0])
            return None
        fork = self._join(LeaseClient(client.arrival._replace(name=object()), lease), client.hit)
        fork.tokens = client.tokens.copy()
        fork.flushed, fork.tainted = client.flushed, client.tainted
        return fork

    def acquire(self, arrival: Arrival) -> LeaseClient | None:
        prompt, namespace, chunk, hints, again, _, most = arrival
        before = self.tally()
        fit: Fit | None = self._ask_whether_it_fits(arrival)
        self.require_unchanged(before, "asking whether a request fits")
        resume = self.last_released.lease if again and self.last_released else None
        match, missing = self.expect(prompt, namespace, most=most)
        step, restored = chunk or len(prompt), self.bed.restored.copy()
        given = _CONTAINERS[len(prompt) % len(_CONTAINERS)](prompt)

        def look_again() -> None:
            nonlocal before, match, missing, fit
            cause = self.setup.identical and match.host_hit
            require(cause, "wait", "an acquire waited for nothing")
            before = self.cache.capacity(), self.cache.stats()
            match, missing = self.expect(prompt, namespace, most=most)
            fit = None

        lease: Lease | CacheFullError | NeverFitsError
        try:
            with self.internals.after_waits(look_again):
                lease = self.cache.acquire(
                    given, namespace, chunk=chunk, max_hit=most, resume=resume, **hints
                )
        except (CacheFullError, NeverFitsError) as error:
            lease = error
        if isinstance(given, np.ndarray | torch.Tensor):
            given[:] = 7  # The caller may reuse its array after the call.
        self._require_foreseen(fit, lease)
        fits = self._fit(_steps(match.hit, len(prompt), step)[::step])
        if fits and self.geometry.states and isinstance(lease, NeverFitsError):
            # A step may also start at a snapshot, and so anywhere.
            fits = self._fit(_steps(match.hit, len(prompt), step))
        if not isinstance(lease, Lease):
            require_equal(isinstance(lease, CacheFullError), fits, "refusal", "whether it can fit")
            if fits:
                busy = self.clients or before[0].copies_in_flight
                require(busy, "progress", "a request was refused by an idle cache")
            if fits and not self.disturbed:
                tiers = self.internals.tiers(prompt, namespace)
                self._shortage().require_for_request(tiers, match.hit, len(prompt), step, before[0])
            self.require_unchanged(before, "a refused acquire")
            return None
        client = self._join(LeaseClient(arrival, lease), lease.hit)
        require_equal(Match(lease.hit, lease.hit - lease.host_hit), match, "hit", "the lease's hit")
        require(fits, "refusal", "a request that can never fit was admitted")
        self._require_restored(restored, missing)
        if not again:
            self._count_request(prompt, match)
        self.tape.note(self.internals.order_of_lease(lease), client)
        return client

    def prepare(
        self, clients: Sequence[LeaseClient], news: Sequence[list[int]], habits: Habits
    ) -> StepForward | None:
        style, padded, inspect, scribble, late = habits
        before = self.tally()
        pairs = zip(clients, news, strict=True)
        spans = [(len(client.tokens), len(client.tokens) + len(new)) for client, new in pairs]
        padded &= sum(map(len, news)) <= self.buffer_tokens
        padded &= max(end for _, end in spans) <= longest(self.setup)
        if style.writes_itself and not self.bed.on_cpu:
            style = Style.WRITE  # On a GPU the write kernel is what is under test.
        buffers, graph = (self.buffers, self._graph) if padded else (None, None)
        batch = [*zip([c.lease for c in clients], as_given(clients, news, late), strict=True)]
        fit = self.cache.can_prepare(batch)
        self.require_unchanged(before, "asking whether a step fits")
        try:
            step = self.cache.prepare(batch, buffers=buffers, layerwise=style != Style.REPLAY)
        except _FAILURES:
            self._drop_failed(clients)
            return None
        except (CacheFullError, NeverFitsError) as error:
            self._require_foreseen(fit, error)
            if self._judge_refusal(isinstance(error, CacheFullError), clients, spans, before):
                self.synchronize()
                return self.prepare(clients, news, habits)
            return None
        self._require_sound(clients, "got a step")
        if not before[0].copies_in_flight:  # Otherwise `prepare` may have waited for the copies.
            self._require_foreseen(fit, step)
        for other in list(self.open):
            if (padded and other.graph is not None) or not set(clients).isdisjoint(other.clients):
                self._end(other)
        habits = Habits(style, padded, inspect, scribble and padded, late)
        forward = StepForward(self.beds, self.failure_unseen, clients, news, habits, step, graph)
        self.open.append(forward)
        return forward

    def idle_step(self) -> None:
        """Take a step of nothing but padding, as a capture or a rank without requests does."""
        before, step = self.tally(), self.cache.prepare([], buffers=self.buffers)
        aborted = self._aborted()  # Their pages come back if this step ends theirs.
        for other in [forward for forward in self.open if forward.graph is not None]:
            self._end(other)

        def judge(*arrays: Array) -> None:
            require(not any(map(np.any, arrays)), "padding", "an empty step has content")

        self.bed.observe(judge, step.tokens, step.positions, step.query_starts)
        step.commit()
        if not aborted:
            self.require_unchanged(before, "an empty step")

    def commit(
        self, forward: StepForward, accepted: list[int] | None = None
    ) -> Sequence[Violation]:
        forward.run()
        pairs = zip(accepted or (), forward.news, strict=False)
        if rewound := any(0 < count < len(new) for count, new in pairs):
            forward.rewind(accepted or ())
        # A lease gives the tree a snapshot only if it can have another slot for it.
        spare = [usage.available for usage in self.cache.capacity().states.values()]
        try:
            forward.step.commit(accepted, tokens=forward.names(accepted), rewound=rewound)
        except _FAILURES:
            self._drop_failed(forward.clients)
            return ()
        self._require_sound(forward.clients, "committed")
        return self.note_commit(forward, accepted, min(spare, default=0))

    def note_commit(
        self, forward: StepForward, accepted: list[int] | None = None, spare_slots: int = 0
    ) -> Sequence[Violation]:
        counts = zip(forward.clients, accepted or map(len, forward.news), strict=True)
        self._keep(forward, [count * (client in self.clients) for client, count in counts])
        for client, start in zip(forward.clients, forward.starts, strict=True):
            length = len(client.tokens)
            require_equal(client.lease.length, length, "step", "a lease's length")
            if self.geometry.states and length > start and not length % self.size:
                client.boundary = length
                if length <= len(client.prompt) and spare_slots >= len(forward.clients):
                    self._require_hit(client, length)
        if not self.geometry.states:
            self._require_shared(forward)
        if self.setup.verify != "off" and self.on_any_rank(self.failure_unseen()):
            return self.findings(self.cache.verdict)
        return ()

    def cancel(self, forward: StepForward) -> None:
        forward.step.cancel()
        self._end(forward)

    def release(self, client: LeaseClient, *, preempted: bool = False) -> None:
        client.lease.preempt() if preempted else client.lease.release()
        self.last_released = client
        # Nothing but an answer's window can have left the device before its last state came.
        ended = not any(client in forward.clients for forward in self.open)
        if ended and client.boundary > len(client.prompt) and not self.geometry.windows:
            self._require_hit(client, client.boundary)
        self.note_release(client)

    def note_release(self, client: LeaseClient) -> None:
        """Forget a client. Its step goes on, and writes its pages, while it has other leases."""
        self.clients.remove(client)
        for forward in [f for f in self.open if set(f.clients).isdisjoint(self.clients)]:
            self._end(forward)

    def note_lost_acquire(self) -> None:
        """Check that an interrupted acquire was counted whole or not at all."""
        if self.cache.stats().requests == self._counts["requests"] + 1:
            self._recount()
        self.audit_counts()

    def note_restart(self) -> None:
        """Follow a restart, which fails every request and ends the copies in flight uncounted."""
        for client in (*self.clients, *self._aborted()):
            client.cut_short = True
        self.clients = [c for c in self.clients if not self.internals.is_released(c.lease)]
        for client in self.clients:
            require(isinstance(client.error, RestartError), "atomic", "a lease outlived a restart")
            client.tokens += [0] * (client.lease.length - len(client.tokens))  # A commit began.
        for forward in list(self.open):
            reason = forward.why_stale()
            require(reason, "atomic", "a step outlived a restart")
            if any(str(client.error) in reason for client in forward.clients):
                self._stragglers.append(forward)
            self._end(forward)
        self.note_flush()
        self._recount()
        self.bed.restart(self.cache.stats())
        self.internals = OwnInternals(self.cache, self.bed)

    def audit(self) -> None:
        self._stragglers = [f for f in self._stragglers if set(f.clients) & set(self.clients)]
        for forward in self._stragglers:
            for c, pages in enumerate(self.internals.targets(forward.step)):
                self.bed.poison(c, pages)
        for client in self.clients:
            require_equal(client.lease.length, len(client.tokens), "step", "a lease's length")
            stop = client.next_snapshot
            ahead = stop is not None and stop > len(client.tokens) and not stop % self.size
            sound = ahead if self.geometry.states else stop is None
            require(sound, "step", f"a snapshot at {stop}")
        super().audit()

    def _end(self, forward: StepForward) -> None:
        super()._end(forward)
        self.last_stale = forward

    def _drop_failed(self, clients: Sequence[LeaseClient]) -> None:
        failed = list(filter(self._failed, clients))
        require(failed, "failure", "a step failed, but none of its leases has an error")
        for client in failed:
            self.release(client)

    def _recount(self) -> None:
        stats = self.cache.stats()
        self._alarms = stats.violations
        for name in ("requests", "prompt_tokens", "hit_device", "hit_host"):
            self._counts[name] = getattr(stats, name)
        self._counts["hit_host"] += stats.hit_storage

    def _aborted(self) -> list[LeaseClient]:
        return [c for forward in self.open for c in forward.clients if c not in self.clients]

    def _ask_whether_it_fits(self, arrival: Arrival) -> Fit:
        """Return what `can_acquire` says of a request, and check what it says with an answer.

        It must then be possible to finish from any token. The cache may round up by a page.
        """
        prompt, namespace, chunk, *_, most = arrival
        ask = partial(self.cache.can_acquire, prompt, namespace, chunk=chunk, max_hit=most)
        fit, answer = ask(), 1 + self._arrivals * 7 % longest(self.setup)
        if len(prompt) % 3 == 0:
            steps = _steps(0, len(prompt) + answer, chunk or len(prompt))
            if (answered := ask(answer=answer)).ever:
                require(self._fit(steps), "refusal", "an answer that cannot fit was said to")
                require_equal(answered, fit, "refusal", "what was said to fit with an answer")
            else:
                tight = not (fit.ever and self._fit(steps, spare=1))
                require(tight, "refusal", "an answer that can fit was refused for good")
        return fit

    def _fit(self, spans: Sequence[tuple[int, int]], spare: int = 0) -> bool:
        """Whether each of these steps would fit empty pools, with `spare` pages left in each."""
        return all(
            oracle.pages_touched(component, self.size, start, end) + spare <= pool
            for start, end in spans
            for component, pool in self._pools.items()
        )

    def _shortage(self) -> Shortage:
        return Shortage(self.setup, self.internals, [*self.clients, *self._aborted()])

    def _require_foreseen(self, fit: Fit | None, outcome: object) -> None:
        if fit is not None and not self.disturbed:
            ever = not isinstance(outcome, NeverFitsError)
            happened = ever and not isinstance(outcome, CacheFullError), ever
            require_equal((fit.now, fit.ever), happened, "refusal", "what was said to fit")

    def _require_sound(self, clients: Sequence[LeaseClient], what: str) -> None:
        sound = self.disturbed or not any(map(self._failed, clients))
        require(sound, "failure", f"a failed lease {what}")

    def _judge_refusal(
        self,
        for_now: bool,
        clients: Sequence[LeaseClient],
        spans: list[tuple[int, int]],
        before: Tally,
    ) -> bool:
        """Check a step's refusal, and return whether it must succeed once the copies have ended."""
        if self.disturbed:
            return False
        capacity = self.cache.capacity()
        # It may have waited for a lease's own restore, which ends copies.
        if capacity.copies_in_flight == before[0].copies_in_flight:
            self.require_unchanged(before, "a refused step")
        if not for_now:
            require(not self._fit(spans), "refusal", "a step that can fit was refused for good")
            return False
        steps = list(zip(clients, spans, strict=True))
        self._shortage().require_for_step({client: end for client, (_, end) in steps})
        lone = len(self.clients) + len(self._aborted()) == 1
        due = lone or all(end <= min(len(c.prompt), at + c.chunk) for c, (at, end) in steps)
        what = "a lone request" if lone else "the next chunk of an admitted prompt"
        require(not due or capacity.copies_in_flight, "progress", f"{what} was refused")
        return due
