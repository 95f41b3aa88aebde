"""What the drivers of all owners share: the oracle's expectations, and the audits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from hiradix._base.errors import CopyError, CorruptionError, RestartError, Violation
from hiradix._base.keys import Namespace
from hiradix._base.stats import Capacity, Match, Stats, Usage
from hiradix._library.cache import PrefixCache, context_of
from hiradix._planner.expiry import PERIODS_IN_A_TTL
from hiradix._runtime.runtime import Runtime
from hiradix.testing import _oracle as oracle
from hiradix.testing._engine_cache import EngineCache
from hiradix.testing._host_only_cache import HostOnlyCache
from hiradix.testing._internals import Internals
from hiradix.testing._model import Arrival, Client, Forward, Habits
from hiradix.testing._oracle import ABSENT, ON_HOST, require, require_equal
from hiradix.testing._ranks import Ranks
from hiradix.testing._tape import Tape
from hiradix.testing._testbed import Testbed

MAX_CLIENTS = 4
_PERIOD = 1e9  # So many seconds that the real clock does not matter.

Tally = tuple[Capacity, Stats]
C = TypeVar("C", bound=Client)
F = TypeVar("F", bound=Forward[Any])


def device_pools(capacity: Capacity) -> dict[str, Usage]:
    """Return the usage of each component's device pool, in the layout's order."""
    return capacity.device | capacity.states


def require_no_findings(findings: list[Violation]) -> None:
    require_equal(findings, [], "canary", "the findings on sound pages")


def _all_pools(capacity: Capacity) -> list[tuple[str, Usage]]:
    return [*device_pools(capacity).items(), ("host", capacity.host)]


class Driver(ABC, Generic[C, F]):
    """Calls one rank's cache as an engine does, and keeps its live `clients` and `open` steps."""

    cache: PrefixCache | EngineCache | HostOnlyCache
    internals: Internals
    _hit: Callable[[list[int], Namespace], Match]
    """The cache's `match`, under an owner that has a device tier."""

    def __init__(self, beds: Sequence[Testbed], ranks: Ranks) -> None:
        self.beds, self.bed, self._ranks = beds, beds[0], ranks
        self.setup = setup = self.bed.setup
        self.layout, self.size = setup.layout, setup.layout.page_size
        self.geometry, self.components = setup.geometry, setup.layout.components
        self.tape = Tape(setup, self.bed.rank)
        self.clients: list[C] = []
        self.open: list[F] = []
        self.intrusions: Counter[str] = Counter()
        self.spent = False
        """Whether a new cache must take this one's place after the rule."""
        self.disturbed = False
        """Whether a call that was put off may have changed the tally since the call under test."""
        self._committed = self.bed.shelf.committed if setup.span else {}
        self._counts: Counter[str] = Counter()
        self._alarms = self._arrivals = self._periods = 0
        self._aborts: list[Callable[[], object]] = []
        """For each request that waits in a server's queue, oldest first, how to abort it."""

    @abstractmethod
    def prefetch(self, prompt: list[int], namespace: Namespace) -> None:
        """Start to fetch a prompt from storage, for a request that is never admitted."""

    @abstractmethod
    def acquire(self, arrival: Arrival) -> C | None:
        """Admit a request, or return None if the cache refuses it."""

    @abstractmethod
    def prepare(self, clients: Sequence[C], news: Sequence[list[int]], habits: Habits) -> F | None:
        """Open a step, or return None after a refusal, which may have ended some of the clients."""

    @abstractmethod
    def commit(self, forward: F, accepted: list[int] | None = None) -> Sequence[Violation]:
        """End a step, and return the canary's findings if a fault may have given it cause."""

    @abstractmethod
    def release(self, client: C, *, preempted: bool = False) -> None: ...

    def match(self, prompt: list[int], namespace: Namespace) -> None:
        """Ask the cache for the hit, and judge its answer."""
        found = self._hit(prompt, namespace)
        require_equal(found, self.expect(prompt, namespace)[0], "hit", "the match")

    def ready(self, clients: list[C]) -> list[C]:
        """Return those of the clients that can take a step now."""
        return clients

    def cancel(self, forward: F) -> None:
        self._end(forward)

    def poll(self, *, checks: bool = False) -> None:
        """Take in the copies that have ended, and with `checks` wait for the canary first."""
        require_no_findings(self.cache.verdict() if checks else self.cache.poll())

    def synchronize(self) -> None:
        """Wait for the canary, the copies and storage."""
        require_no_findings(self.cache.synchronize())
        if not (self.disturbed or self.cache.capacity().storage_pending):
            require_equal(self.cache.capacity().copies_in_flight, 0, "leak", "copies in flight")

    def announce(self, prompt: list[int], namespace: Namespace) -> None:
        """Tell the cache that a request has begun to wait in the queue."""
        self.internals.announce(prompt, namespace)
        self.tape.note_wait(self.internals.probe.next_order, prompt, namespace)

    def calm_storage(self) -> None:
        """Let a store that hangs answer, and a pause after its failures pass."""
        self._abort_waiting(keep=0)
        for bed in self.beds if self.setup.span else ():
            bed.shelf.workers.wake(6)

    def start_expiry(self) -> None:
        (self._runtime() or self.internals).set_ttl(PERIODS_IN_A_TTL * _PERIOD)

    def pass_time(self, periods: int) -> None:
        """Move the clock on. The second rank's is a whole period ahead of the first one's."""
        ahead, self._periods = self.bed.rank * (not self._periods), self._periods + periods
        if runtime := self._runtime():
            runtime.born -= (periods + ahead * bool(periods)) * _PERIOD
        else:
            self.internals.pass_time(self._periods * _PERIOD)

    def flush(self) -> None:
        self.cache.flush()
        self.note_flush()

    def note_flush(self) -> None:
        self.tape.note_flush()
        if not self.setup.span:  # Storage keeps the flushed KV until the weights change.
            self._committed.clear()
        for client in self.clients:
            client.flushed = True

    def failure_unseen(self) -> bool:
        """Whether a copy has failed, and the cache cannot know yet."""
        return len(self.bed.failed) > self.internals.live_stats.failed_copies

    def on_any_rank(self, condition: bool) -> bool:
        """Return whether the condition holds on any rank, so that all ranks decide alike."""
        return any(self._ranks.gather("a decision of the machine", condition))

    def beds_of(self, rank: int) -> list[Testbed]:
        """Return this driver's testbed of `rank`, if any. Ranks count from 1, and 0 means all."""
        return [bed for bed in self.beds if not rank or (rank - 1) % self.setup.ranks == bed.rank]

    def tally(self) -> Tally:
        """Return the capacity and the counts, which a refusal must leave as they are."""
        return self.cache.capacity(), self.cache.stats()

    def require_unchanged(self, before: Tally, what: str) -> None:
        after = self.cache.capacity(), self.cache.stats()
        if not self.disturbed:
            require_equal(after, before, "refusal", f"the tally after {what}")

    def summary(self) -> object:
        """Return the facts that must be equal on all ranks."""
        stats = replace(self.cache.stats(), backup_seconds=0, restore_seconds=0)
        clients = [(c.hit, len(c.tokens), type(c.error)) for c in self.clients]
        return self.cache.capacity(), stats, clients, self.bed.plans_hash

    def expect(
        self, prompt: list[int], namespace: Namespace, local: int = 0, most: int | None = None
    ) -> tuple[Match, list[int]]:
        """Return the match that the resident pages allow, and the pages that a restore must move.

        The engine needs none of the first `local` pages, and wants at `most` so many tokens.
        """
        size, tiers = self.size, self.internals.tiers(prompt, namespace)
        limit = min(len(prompt) - 1, len(prompt) if most is None else most) // size
        hit = oracle.longest_hit(tiers, self.components, size, limit, ABSENT)
        on_device = oracle.longest_hit(tiers, self.components, size, hit, ABSENT + ON_HOST)
        if hit:
            prefix = int(oracle.prefixes(prompt[: hit * size], namespace)[-1])
            require(prefix in self._committed, "hit", "the tree has tokens that it must not serve")
        tiers = [(ABSENT * local + letters[local:]) for letters in tiers]
        needs = enumerate(oracle.needed(tiers, self.components, size, hit))
        missing = [need.count(ON_HOST) if self.layout.page_bytes[c] else 0 for c, need in needs]
        return Match(hit * size, on_device * size), missing

    def findings(self, call: Callable[[], list[Violation]]) -> Sequence[Violation]:
        """Return the findings of `call`, which must raise them only in the mode "raise"."""
        found: Sequence[Violation]
        try:
            found, raised = call(), False
        except CorruptionError as error:
            found, raised = error.violations, True
        wanted = bool(found) and self.setup.verify == "raise"
        require_equal(raised, wanted, "canary", "whether the verdict raised")
        self._alarms += len(found)
        return found

    def audit(self) -> None:
        """Check what must hold after every rule."""
        alarms = self.internals.live_stats.violations
        require_equal(alarms, self._alarms, "canary", "the number of alarms")
        for client in self.clients:
            if (error := client.error) is not None:
                cause = self.bed.failed if isinstance(error, CopyError) else self._alarms
                if isinstance(error, RestartError):
                    cause = self.internals.live_stats.restarts
                require(cause, "failure", f"a request failed without a cause: {error}")
            elif client.tainted and not self.failure_unseen():
                raise oracle.BrokenPromise("bytes", "a request read wrong KV and was never told")
        for bed in self.beds:
            bed.between_rules()

    def audit_counts(self, unsent: int = 0) -> None:
        """Check that the counts add up. `unsent` copies have not reached the copy engine yet."""
        capacity, stats = self.cache.capacity(), self.cache.stats()
        for name, count in self._counts.items():
            fetched = stats.hit_storage * (name == "hit_host")
            require_equal(getattr(stats, name) + fetched, count, "stats", name)
        misses = stats.miss_unseen + stats.miss_evicted + stats.miss_window + stats.miss_state
        hits = stats.hit_device + stats.hit_host + stats.hit_storage
        require_equal(hits + misses, stats.prompt_tokens, "stats", "hits and misses")
        copies = stats.backups + stats.restores + stats.failed_copies + capacity.copies_in_flight
        require_equal(copies, self.bed.submitted + unsent, "stats", "copies")
        require(stats.failed_copies <= len(self.bed.failed), "failure", "a copy failed by itself")
        unseen = self.failure_unseen() and not capacity.copies_in_flight
        require(not unseen, "failure", "a failed copy ended as a success")
        busy = capacity.copies_in_flight or capacity.storage_pending
        idle = not (self.clients or self._aborts or busy)
        for name, usage in _all_pools(capacity):
            sane = min(usage.free, usage.evictable, usage.held) >= 0
            require(sane, "stats", f"the {name!r} pool has {usage}")
            require(not (idle and usage.held), "leak", f"nothing runs, but {name!r} has {usage}")

    def drain(self) -> None:
        """End every request and copy. Nothing may stay locked, and a flush must free it all."""
        self.calm_storage()
        self.synchronize()
        self.audit()
        for client in list(self.clients):
            self.release(client)
        self.synchronize()
        self.settle()
        require_equal(self.cache.capacity().storage_pending, 0, "leak", "the work of storage")
        self.audit_counts()
        self.cache.check()
        self.internals.router.audit()
        self.flush()
        self.internals.router.audit()
        capacity = self.cache.capacity()
        for name, usage in _all_pools(capacity):
            require_equal(usage.free, usage.total, "leak", f"free in {name!r} after a flush")

    def check_tape(self) -> None:
        """Check the recorded trace. The cache must be closed."""
        for client in self.clients:
            client.cut_short = True
        self.tape.check(self.cache.stats().requests, self.intrusions["interrupts"])

    def settle(self) -> None:
        for bed in self.beds:
            bed.settle()

    def _runtime(self) -> Runtime[Any] | None:
        if isinstance(self.cache, HostOnlyCache):
            return None
        return (
            self.cache if isinstance(self.cache, EngineCache) else context_of(self.cache)
        ).runtime

    def _abort_waiting(self, keep: int) -> None:
        while len(self._aborts) > keep:
            self._aborts.pop(0)()

    def _outdate(self, covers: Callable[[Namespace], bool]) -> None:
        """Nothing that has been computed in these namespaces may be served again."""
        for prefix in [prefix for prefix, theirs in self._committed.items() if covers(theirs)]:
            del self._committed[prefix]
        for client in self.clients:
            client.flushed |= covers(client.namespace)

    def _join(self, client: C, hit: int) -> C:
        """Add an admitted client, which rounds in its own way if the setup has jitter."""
        self._arrivals += 1
        client.rounding = self._arrivals * self.setup.jitter
        client.leaves_snapshots = bool(self._arrivals % 4)
        client.hit, client.tokens = hit, client.prompt[:hit]
        self.clients.append(client)
        return client

    def _leave(self, client: C) -> None:
        self.clients.remove(client)
        for forward in [forward for forward in self.open if client in forward.clients]:
            self._end(forward)

    def _end(self, forward: F) -> None:
        self.open.remove(forward)

    def _keep(self, forward: F, accepted: Sequence[int] | None) -> None:
        """End the step. What its clients keep of it may be served from now on."""
        self._end(forward)
        for i, (client, new) in enumerate(zip(forward.clients, forward.news, strict=True)):
            start = len(client.tokens)
            client.tokens += new if accepted is None else new[: accepted[i]]
            if not client.flushed:
                kept = forward.prefixes[i][start : len(client.tokens)].tolist()
                self._committed.update(dict.fromkeys(kept, client.namespace))

    def _count_request(self, prompt: list[int], match: Match) -> None:
        hits = {"hit_device": match.device_hit, "hit_host": match.host_hit}
        self._counts.update(hits, requests=1, prompt_tokens=len(prompt))

    def _failed(self, client: C) -> bool:
        error = client.error
        fatal = isinstance(error, CopyError | RestartError) or self.setup.verify == "raise"
        return fatal and error is not None and client in self.clients

    def _require_restored(self, before: list[int], missing: list[int]) -> None:
        moved = [now - then for now, then in zip(self.bed.restored, before, strict=True)]
        require_equal(moved, missing, "restore", "the pages restored, by component")

    def _require_shared(self, forward: F) -> None:
        """Check that a prefill's whole pages can be hit at once. The layout must have no state."""
        for client, start in zip(forward.clients, forward.starts, strict=True):
            whole = len(client.tokens) // self.size * self.size
            prefilled = start < min(len(client.prompt), len(client.tokens))
            if prefilled and whole >= start:
                self._require_hit(client, whole)

    def _require_hit(self, client: C, tokens: int) -> None:
        """Check that a client's first `tokens` are hit, without relying on the tree's records."""
        if not (client.flushed or client.error or self.disturbed):
            found = self._hit([*client.tokens[:tokens], 0], client.namespace)
            require_equal(found, Match(tokens, tokens), "hit", "the match of a fresh commit")
