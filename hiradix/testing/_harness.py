"""What the rules share: a driver on each rank, and the moves of a request."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from typing import Any, Self, cast

from hiradix._base.keys import Namespace
from hiradix._library.lease import Lease
from hiradix._library.step.step import Step
from hiradix.testing._cuda_testbed import CudaTestbed
from hiradix.testing._driver import MAX_CLIENTS, Driver
from hiradix.testing._engine_driver import EngineDriver
from hiradix.testing._host_only_driver import HostOnlyDriver
from hiradix.testing._internals import small_chunks
from hiradix.testing._intrusions import TARGETS, Target
from hiradix.testing._model import Arrival, Client, Forward, Habits, Style
from hiradix.testing._oracle import require_equal
from hiradix.testing._own_driver import OwnDriver
from hiradix.testing._prompts import TOKENS, Prompts, pick
from hiradix.testing._ranks import Ranks
from hiradix.testing._setups import Setup
from hiradix.testing._step_model import LeaseClient
from hiradix.testing._store import FaultyStore, Shelf
from hiradix.testing._testbed import Testbed

_HINTS: tuple[dict[str, Any], ...] = (*[{}] * 8, {"priority": 1}, {"priority": 3}, {"keep": False})
_DRIVERS: dict[str, Callable[[Sequence[Testbed], Ranks], Driver[Any, Any]]] = {
    "own": OwnDriver,
    "engine": EngineDriver,
    "host_only": HostOnlyDriver,
}


def has_device_tier(setup: Setup) -> bool:
    return setup.owner != "host_only"


class Harness:
    """Opens and closes the caches of a setup. `_driver` is that of the rank that runs."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.totals: Counter[str] = Counter()
        """The statistics and intrusions of the caches that have been closed, on the first rank."""
        # Each rank applies every rule, but for host-only ranks, which share one scheduler.
        self._ranks = Ranks(setup.ranks if has_device_tier(setup) else 1)
        self._drivers: dict[int, Driver[Any, Any]] = {}
        self._store = FaultyStore(slow_to_ask=setup.pages[0] % 3 == 0)
        self._shelves = [Shelf(self._store) for _ in range(setup.ranks)]
        try:
            self._open()
        except BaseException:
            self._ranks.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: Any) -> None:
        failed = True
        with closing(self._ranks):
            try:
                if kind is None:
                    self._ranks.run(lambda: self._driver.drain())
                    failed = False
            finally:
                self._close(failed=failed)

    @property
    def _driver(self) -> Driver[Any, Any]:
        return self._drivers[self._ranks.current]

    @property
    def _own(self) -> OwnDriver:
        return cast(OwnDriver, self._driver)

    @property
    def _server(self) -> EngineDriver | HostOnlyDriver:
        return cast(EngineDriver | HostOnlyDriver, self._driver)

    @property
    def _engine(self) -> EngineDriver:
        return cast(EngineDriver, self._driver)

    @property
    def _host_only(self) -> HostOnlyDriver:
        return cast(HostOnlyDriver, self._driver)

    @property
    def _tiered(self) -> OwnDriver | EngineDriver:
        return cast(OwnDriver | EngineDriver, self._driver)

    @property
    def _history(self) -> Prompts:
        return self._prompts[self._ranks.current]

    def _open(self) -> None:
        setup, ranks = self.setup, self._ranks
        # With storage, the last cache's prompts are still worth asking for.
        prompts = self._prompts[0] if self._drivers and setup.span else Prompts(setup)
        self._prompts: list[Prompts] = [deepcopy(prompts) for _ in range(ranks.count)]
        failed: set[int] = set()
        make_bed = Testbed if setup.device == "cpu" else CudaTestbed
        beds = [make_bed(setup, rank, failed, shelf) for rank, shelf in enumerate(self._shelves)]

        def open_rank() -> None:
            rank = ranks.current
            self._drivers[rank] = _DRIVERS[setup.owner](beds[rank :: ranks.count], ranks)
            if setup.ttl:
                self._drivers[rank].start_expiry()

        with small_chunks(setup):
            ranks.run(open_rank)

    def _audit(self) -> None:
        if self._driver.spent:
            self._close(failed=False)
            self._open()
        for driver in self._drivers.values():
            driver.audit()
        if self._ranks.count > 1:
            first, second = (self._drivers[rank].summary() for rank in range(2))
            require_equal(second, first, "ranks", "the records of the second rank")

    def _close(self, *, failed: bool) -> None:
        try:
            self._ranks.run(lambda: self._driver.cache.close())
        except Exception:
            if not failed:  # Otherwise it would hide the first failure.
                raise
        self.totals.update(asdict(self._driver.cache.stats()), **self._driver.intrusions)
        for driver in self._drivers.values():
            driver.settle()
            with closing(driver.tape):
                if not failed:
                    driver.check_tape()
        if self._driver.cache.stats().violations:  # The canary's message asks to clear the store.
            self._store.clear()

    def _acquire(self, chunk: int, **prompt: int) -> Client | None:
        return self._admit(*self._history.make(**prompt), chunk)

    def _next_turn(self, chunk: int, base: int, token: int, grow: int = 2) -> Client | None:
        """Admit all of an earlier sequence in its namespace, and by default one more token."""
        return self._acquire(chunk, base=base, cut=0, grow=grow, token=token, space=0)

    def _admit(self, tokens: list[int], namespace: Namespace, chunk: int) -> Client | None:
        if len(self._driver.clients) == MAX_CLIENTS:
            self._release(self._driver.clients[0])
        most = min(self.setup.pages[c] for c in self.setup.geometry.paged) * self._driver.size
        hints = pick(_HINTS, chunk)[0]
        arrival = Arrival(tokens, namespace, chunk % (most + 1) or None, hints, name=object())
        if self.setup.owner == "own" and chunk % 13 == 12:
            arrival = arrival._replace(max_hit=chunk // 13 % (len(tokens) + 1))
        client: Client | None = self._driver.acquire(arrival)
        if client is not None:
            self._history.remember(tokens, namespace)
        return client

    def _fork(self, client: Client) -> Client | None:
        if len(self._driver.clients) == MAX_CLIENTS:
            self._release(next(other for other in self._driver.clients if other is not client))
        return self._own.fork(cast(LeaseClient, client))

    def _serve_prompt(
        self, tokens: list[int], space: Namespace, chunk: int, /, **step: int
    ) -> None:
        self._serve(self._admit(tokens, space, chunk), **step)

    def _serve(self, client: Client | None, answer: int = 0, draft: int = 0, **step: int) -> None:
        """Run a request to the end of its `answer`, unless it is refused before, and release it."""
        while client is not None and client in self._driver.clients:
            forward = None
            if len(client.tokens) < len(client.prompt) + answer:
                forward = self._prepare([client], draft, **step)
            if forward is not None:
                self._driver.commit(forward)
            elif client in self._driver.clients:
                self._release(client)

    def _release(self, client: Client) -> None:
        self._driver.release(client)
        if len(client.tokens) > len(client.prompt):
            self._history.remember(client.tokens, client.namespace)

    def _preempt(self, lease: int, token: int) -> None:
        for client in pick(self._driver.clients, lease):
            self._driver.release(client, preempted=True)
            tokens = client.prompt if client.prefilling else [*client.tokens, TOKENS[token]]
            self._driver.acquire(client.arrival._replace(prompt=tokens, again=True))

    def _release_all(self) -> None:
        for client in list(self._driver.clients):
            self._release(client)

    def _evict_all(self, component: int = 0) -> None:
        """Evict all of a component that can go from the device, if the owner has that tier."""
        if has_device_tier(self.setup):
            name = pick(self.setup.layout.components, component)[0].name
            self._tiered.cache.evict_device(None, name)

    def _batch(self, first: int, more: int) -> list[Client]:
        clients = self._driver.clients
        at = first % max(len(clients), 1)
        return (clients[at:] + clients[:at])[: 1 + more]

    def _prepare(
        self, clients: list[Client], draft: int = 0, token: int = 0, style: int = 0, **flags: int
    ) -> Forward[Any] | None:
        """Open a step of each client's next chunk or token, with drafts after a prompt's end."""
        clients, news = self._driver.ready(clients), []
        for client in clients:
            rest, chunk = client.prompt[len(client.tokens) :], client.next_chunk
            extra = draft + (not rest) if len(rest) <= chunk else 0
            news.append(rest[:chunk] + [TOKENS[token]] * extra)
        switches = {name: bool(value) for name, value in flags.items()}
        habits = Habits(Style(style), late=(token + draft + style) % 3, **switches)
        return self._driver.prepare(clients, news, habits) if clients else None

    def _target(self, call: int, which: int, **options: int) -> Target | None:
        """Make ready for one of `PrefixCache`'s calls, which a fault will strike."""
        driver, cache = self._own, self._own.cache
        name, token = TARGETS[call % len(TARGETS)], options["token"]
        if name == "acquire":
            for client in driver.clients[MAX_CLIENTS - 1 :]:
                self._release(client)
            if which % 2:
                cache.evict_device()
            return Target(cache.acquire, partial(self._next_turn, which, which // 2, token, which))
        if not driver.clients:
            self._next_turn(which, which, token, which)
        batch = self._batch(which, which // 4 % 3)
        if name == "prepare":
            return Target(cache.prepare, lambda: self._prepare(batch, which % 3, **options))
        if name == "release":
            return Target(Lease.release, partial(self._release, batch[0])) if batch else None
        if name == "fork":
            return Target(Lease.fork, partial(self._fork, batch[0])) if batch else None
        if name in ("commit", "cancel", "write"):
            if not driver.open:
                self._prepare(batch, which % 3, **options)
            for step in pick(driver.open, which):
                move = step.run if name == "write" else partial(getattr(driver, name), step)
                states = name == "write" and which % 2 and self.setup.geometry.states
                function = Step.write_states if states else getattr(Step, name)
                return Target(function, move, step)
            return None
        function = getattr(cache, name)
        if name == "prefetch":
            asked = self._history.make(which, 0, 2, token, 0)
            return Target(function, partial(driver.prefetch, *asked))
        if name == "synchronize":
            return Target(function, driver.synchronize)
        return Target(function, driver.flush if name == "flush" else function)

    def _forward(self, clients: list[Client], draft: int = 0, accept: int = 0, **step: int) -> None:
        if forward := self._prepare(clients, draft, **step):
            self._commit(forward, accept)

    def _commit(self, forward: Forward[Any], accept: int) -> None:
        """Commit a step. With `accept`, each client keeps some of its tokens, from none to all."""
        counts = [(accept + i - 1) % (len(new) + 1) for i, new in enumerate(forward.news)]
        self._driver.commit(forward, counts if accept else None)
