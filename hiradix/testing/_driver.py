"""Calls a cache as an engine does, and holds each answer against the oracle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from hiradix._errors import CacheFullError, CopyError, CorruptionError, NeverFitsError, Violation
from hiradix._keys import Namespace
from hiradix._lease import Lease
from hiradix._stats import Capacity, Match, Stats
from hiradix._tree.node import Hints
from hiradix.testing import _oracle as oracle
from hiradix.testing._cuda_rig import CudaRig
from hiradix.testing._model import Client, Forward, Graph, Style
from hiradix.testing._oracle import ABSENT, ON_HOST, require, require_equal
from hiradix.testing._rig import Rig
from hiradix.testing._setups import Setup

MAX_CLIENTS = 4

State = tuple[Capacity, Stats]


class Driver:
    """One cache, its live `clients`, and its `open` steps."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.size = setup, setup.layout.page_size
        self.rig = Rig(setup) if setup.device == "cpu" else CudaRig(setup)
        self.cache = self.rig.cache
        self.windows = [component.window for component in setup.layout.components]
        self.clients: list[Client] = []
        self.open: list[Forward] = []
        self.last_released: Client | None = None
        self.last_stale: Forward | None = None
        self.buffer_tokens = max(setup.pages) * self.size // 2 + 3
        self.buffers = self.cache.step_buffers(
            tokens=self.buffer_tokens, requests=MAX_CLIENTS + 1, length=self.longest
        )
        self._graph: Graph = {}
        self._committed: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._alarms = 0

    @property
    def longest(self) -> int:
        """No request can have this many tokens."""
        return self.setup.pages[0] * self.size + 1

    def state(self) -> State:
        """What a refusal must leave as it is. Most calls poll first, so this does too."""
        self.cache.poll()
        return self.cache.capacity(), self.cache.stats()

    def require_unchanged(self, before: State, what: str) -> None:
        after = self.cache.capacity(), self.cache.stats()
        require_equal(after, before, "refusal", f"the state after {what}")

    def expect(self, prompt: list[int], namespace: Namespace) -> tuple[Match, list[int]]:
        """The match that the resident pages allow, and the pages that its restore must move."""
        size, tiers = self.size, self.rig.tiers(prompt, namespace)
        hit = oracle.longest_hit(tiers, self.windows, size, (len(prompt) - 1) // size, ABSENT)
        on_device = oracle.longest_hit(tiers, self.windows, size, hit, ABSENT + ON_HOST)
        if hit:
            prefix = int(oracle.prefixes(prompt[: hit * size], namespace)[-1])
            require(prefix in self._committed, "hit", "the tree has tokens that it must not serve")
        missing = [need.count(ON_HOST) for need in oracle.needed(tiers, self.windows, size, hit)]
        return Match(hit * size, on_device * size), missing

    def acquire(
        self, prompt: list[int], namespace: Namespace, chunk: int | None, hints: Hints
    ) -> Client | None:
        before = self.state()
        match, missing = self.expect(prompt, namespace)
        step, restored = chunk or len(prompt), self.rig.restored.copy()

        def look_again() -> None:
            nonlocal before, match, missing
            require(self.setup.pack and match.host_hit, "wait", "an acquire waited for nothing")
            before = self.cache.capacity(), self.cache.stats()
            match, missing = self.expect(prompt, namespace)

        lease: Lease | CacheFullError | NeverFitsError
        try:
            with self.rig.after_waits(look_again):
                lease = self.cache.acquire(prompt, namespace, chunk=chunk, **hints._asdict())
        except (CacheFullError, NeverFitsError) as error:
            lease = error
        peaks = [
            max(
                oracle.pages_touched(window, self.size, start, min(start + step, len(prompt)))
                for start in range(match.hit, len(prompt), step)
            )
            for window in self.windows
        ]
        fits = all(peak <= pool for peak, pool in zip(peaks, self.setup.pages, strict=True))
        if not isinstance(lease, Lease):
            require_equal(isinstance(lease, CacheFullError), fits, "refusal", "whether it can fit")
            if fits:
                self._require_shortage(before[0], peaks, others=len(self.clients))
            self.require_unchanged(before, "a refused acquire")
            return None
        client = Client(lease, prompt, namespace, step, prompt[: lease.hit])
        self.clients.append(client)
        require_equal(Match(lease.hit, lease.hit - lease.host_hit), match, "hit", "the lease's hit")
        require(fits, "refusal", "a request that can never fit was admitted")
        missing = [
            n if b else 0 for n, b in zip(missing, self.setup.layout.page_bytes, strict=True)
        ]
        moved = [now - then for now, then in zip(self.rig.restored, restored, strict=True)]
        require_equal(moved, missing, "restore", "the pages restored, by component")
        self._counts.update(
            requests=1,
            prompt_tokens=len(prompt),
            hit_device=match.device_hit,
            hit_host=match.host_hit,
        )
        return client

    def prepare(
        self,
        clients: Sequence[Client],
        news: Sequence[list[int]],
        style: Style = Style.WRITE,
        *,
        padded: bool = False,
        inspect: bool = False,
        scribble: bool = False,
    ) -> Forward | None:
        before = self.state()
        spans = [
            (len(c.tokens), len(c.tokens) + len(n)) for c, n in zip(clients, news, strict=True)
        ]
        padded &= sum(map(len, news)) <= self.buffer_tokens
        padded &= max(end for _, end in spans) <= self.longest
        if style in (Style.OWN_WRITE, Style.REPLAY) and not self.rig.on_cpu:
            style = Style.WRITE  # On a GPU the write kernel is what is under test.
        try:
            step = self.cache.prepare(
                [(client.lease, new) for client, new in zip(clients, news, strict=True)],
                buffers=self.buffers if padded else None,
                layerwise=style != Style.REPLAY,
            )
        except (CopyError, CorruptionError):
            self._drop_failed(clients)
            return None
        except (CacheFullError, NeverFitsError) as error:
            self._judge_refusal(isinstance(error, CacheFullError), clients, spans, before)
            return None
        require(not any(map(self._failed, clients)), "failure", "a failed lease got a step")
        for other in list(self.open):
            if (padded and other.graph is not None) or not set(clients).isdisjoint(other.clients):
                self._end(other)
        graph = self._graph if padded else None
        forward = Forward(self.rig, step, clients, news, style, graph, inspect, scribble and padded)
        self.open.append(forward)
        return forward

    def idle_step(self) -> None:
        """A step of nothing but padding, as a capture or a rank without requests makes."""
        before, step = self.state(), self.cache.prepare([], buffers=self.buffers)
        for other in [forward for forward in self.open if forward.graph is not None]:
            self._end(other)
        self.rig.observe(
            lambda *arrays: require(
                not any(array.any() for array in arrays), "padding", "an empty step has content"
            ),
            step.tokens,
            step.positions,
            step.query_starts,
        )
        step.commit()
        self.require_unchanged(before, "an empty step")

    def commit(self, forward: Forward, accepted: list[int] | None = None) -> Sequence[Violation]:
        """Returns what the canary has found, if a failed copy may have given it cause."""
        forward.run()
        try:
            forward.step.commit(accepted)
        except (CopyError, CorruptionError):
            self._drop_failed(forward.clients)
            return ()
        require(not any(map(self._failed, forward.clients)), "failure", "a failed lease committed")
        self._end(forward)
        for i, (client, new) in enumerate(zip(forward.clients, forward.news, strict=True)):
            start = len(client.tokens)
            client.tokens += new if accepted is None else new[: accepted[i]]
            if not client.flushed:
                self._committed.update(forward.states[i][start : len(client.tokens)].tolist())
                if start < min(len(client.prompt), len(client.tokens)):
                    self._require_shared(client, start)
        if self.setup.verify != "off" and self.rig.failure_unseen:
            return self.findings(self.cache.verdict)
        return ()

    def cancel(self, forward: Forward) -> None:
        forward.step.cancel()
        self._end(forward)

    def release(self, client: Client) -> None:
        client.lease.release()
        self.clients.remove(client)
        self.last_released = client
        for forward in [forward for forward in self.open if client in forward.clients]:
            self._end(forward)

    def flush(self) -> None:
        self.cache.flush()
        self._committed.clear()
        for client in self.clients:
            client.flushed = True

    def findings(self, call: Callable[[], list[Violation]]) -> Sequence[Violation]:
        """What the canary reports from `call`, in the way that its mode promises."""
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
        """What must hold after every rule."""
        rig = self.rig
        require_equal(rig.stats.violations, self._alarms, "canary", "the number of alarms")
        for client in self.clients:
            require_equal(client.lease.length, len(client.tokens), "step", "a lease's length")
            if (error := client.lease.error) is not None:
                cause = rig.failures if isinstance(error, CopyError) else self._alarms
                require(cause, "failure", f"a lease failed without a cause: {error}")
            elif client.tainted and not rig.failure_unseen:
                raise oracle.BrokenPromise("bytes", "a lease read wrong KV and was never told")
        rig.between_rules()

    def audit_counts(self) -> None:
        capacity, stats = self.cache.capacity(), self.cache.stats()
        for name, count in self._counts.items():
            require_equal(getattr(stats, name), count, "stats", name)
        misses = stats.miss_unseen + stats.miss_evicted + stats.miss_window
        hits = stats.hit_device + stats.hit_host
        require_equal(hits + misses, stats.prompt_tokens, "stats", "hits and misses")
        copies = stats.backups + stats.restores + stats.failed_copies + capacity.copies_in_flight
        require_equal(copies, self.rig.submitted, "stats", "copies")
        require(stats.failed_copies <= self.rig.failures, "failure", "a copy failed by itself")
        unseen = self.rig.failure_unseen and not capacity.copies_in_flight
        require(not unseen, "failure", "a failed copy ended as a success")
        idle = not self.clients and not capacity.copies_in_flight
        for name, usage in (*capacity.device.items(), ("host", capacity.host)):
            sane = min(usage.free, usage.evictable, usage.held) >= 0
            require(sane, "stats", f"the {name!r} pool has {usage}")
            require(not (idle and usage.held), "leak", f"nothing runs, but {name!r} has {usage}")

    def drain(self) -> None:
        """End every request and copy. Nothing may stay locked, and a flush must free it all."""
        self.cache.synchronize()
        self.audit()
        for client in list(self.clients):
            self.release(client)
        self.cache.synchronize()
        self.rig.settle()
        require_equal(self.cache.capacity().copies_in_flight, 0, "leak", "copies in flight")
        self.audit_counts()
        self.cache.check()
        self.flush()
        capacity = self.cache.capacity()
        for name, usage in (*capacity.device.items(), ("host", capacity.host)):
            require_equal(usage.free, usage.total, "leak", f"free in {name!r} after a flush")

    def _end(self, forward: Forward) -> None:
        self.open.remove(forward)
        self.last_stale = forward

    def _failed(self, client: Client) -> bool:
        error = client.lease.error
        return isinstance(error, CopyError) or (error is not None and self.setup.verify == "raise")

    def _drop_failed(self, clients: Sequence[Client]) -> None:
        failed = list(filter(self._failed, clients))
        require(failed, "failure", "a step failed, but none of its leases has an error")
        for client in failed:
            self.release(client)

    def _require_shared(self, client: Client, start: int) -> None:
        """A prefill's whole pages can be hit at once. This does not rely on the tree's records."""
        whole = len(client.tokens) // self.size * self.size
        if whole >= start and client.lease.error is None:
            match = self.cache.match([*client.tokens, 0], client.namespace)
            require_equal(match, Match(whole, whole), "hit", "the match of a fresh commit")

    def _judge_refusal(
        self, for_now: bool, clients: Sequence[Client], spans: list[tuple[int, int]], before: State
    ) -> None:
        size, capacity = self.size, self.cache.capacity()
        if for_now:
            new = sum((end - 1) // size - (start - 1) // size for start, end in spans)
            self._require_shortage(capacity, [new] * len(self.windows), len(self.clients) - 1)
        else:
            # The window moves on when tokens enter the tree, which decoded ones do in batches.
            held = [
                (max(min(start, len(client.prompt)), start - self.rig.stride + 1), end)
                for client, (start, end) in zip(clients, spans, strict=True)
            ]
            too_large = any(
                oracle.pages_touched(window, size, start, end) > pool
                for start, end in held
                for window, pool in zip(self.windows, self.setup.pages, strict=True)
            )
            require(too_large, "refusal", "a step that can fit was refused for good")
        # It may have waited for a lease's own restore, which ends copies.
        if capacity.copies_in_flight == before[0].copies_in_flight:
            self.require_unchanged(before, "a refused step")

    def _require_shortage(self, capacity: Capacity, pages: list[int], others: int) -> None:
        require(others or capacity.copies_in_flight, "refusal", "a lone request must wait for none")
        pools = zip(pages, capacity.device.values(), strict=True)
        short = any(count * self.size > usage.available for count, usage in pools)
        require(short, "refusal", "a request was refused although every pool has room")
