"""The rules. The seeded loop, the hypothesis machine and a pasted failure all call these.

A rule takes small whole numbers, and every value is valid in every state: numbers that pick a
lease or a length wrap around. So any part of a sequence is a sequence, which lets it shrink.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any, NamedTuple, Self, TypeVar, cast

from hiradix._errors import InvalidArgumentError
from hiradix._keys import Namespace
from hiradix._plans import PLANES, Direction
from hiradix.testing import _faults as faults
from hiradix.testing._cuda_testbed import CudaTestbed
from hiradix.testing._driver import MAX_CLIENTS, Driver
from hiradix.testing._engine_driver import EngineDriver
from hiradix.testing._host_only_driver import BlockClient, HostOnlyDriver
from hiradix.testing._internals import small_chunks
from hiradix.testing._model import Arrival, Client, Forward, Habits, Style
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._own_driver import OwnDriver
from hiradix.testing._prompts import TOKENS, Prompts, namespaces, pick
from hiradix.testing._ranks import Ranks
from hiradix.testing._setups import Setup
from hiradix.testing._testbed import Testbed


class Rule(NamedTuple):
    """How often the seeded loop picks a rule, and the values that each argument is drawn from."""

    weight: float
    arguments: dict[str, Sequence[int]]
    applies: Callable[[Setup], bool]


RULES: dict[str, Rule] = {}

_ANY = range(1 << 14)
_FLAG = (0, 1)
_RARELY = (0, 0, 0, 1)
_HINTS: tuple[dict[str, Any], ...] = (*[{}] * 8, {"priority": 1}, {"priority": 3}, {"keep": False})
# Mostly the same few tokens, so that requests often compute the same pages.
_TOKEN = (0, 1, 2) * 3 + tuple(range(3, len(TOKENS)))
_RANK = (0, 1, 2)  # All ranks, the first, or the second.
_DIRECTIONS: tuple[Direction, ...] = ("backup", "restore")
_PROMPT: dict[str, Sequence[int]] = {
    "base": range(6),
    "cut": (0,) * 48 + tuple(range(1, 65)),
    "grow": _ANY,
    "token": _TOKEN,
    "space": (0,) * 72 + (1, 1, 2) + tuple(range(1, len(namespaces(1)) + 1)),
}
_STEP: dict[str, Sequence[int]] = {
    "token": _TOKEN,
    "style": (0, 0, 1, 1, 1, 2, 3, 4, 4),
    "padded": _FLAG,
    "inspect": (0,) * 7 + (1,),
    "scribble": _RARELY,
}
_FORWARD = _STEP | {"first": range(MAX_CLIENTS), "more": (0, 0, 1, 2, 3), "draft": (0, 0, 1, 2, 6)}
_DRIVERS: dict[str, Callable[[Sequence[Testbed], Ranks], Driver[Any, Any]]] = {
    "own": OwnDriver,
    "engine": EngineDriver,
    "host_only": HostOnlyDriver,
}

Method = TypeVar("Method", bound=Callable[..., None])


def rule(
    weight: float, applies: Callable[[Setup], bool] = lambda _: True, /, **arguments: Sequence[int]
) -> Callable[[Method], Method]:
    """Register a rule for the setups to which it `applies`. An argument that is left out is 0."""

    def register(method: Method) -> Method:
        RULES[method.__name__] = Rule(weight, arguments, applies)
        zeros = dict.fromkeys(arguments, 0)

        @functools.wraps(method)
        def apply(self: Machine, **given: int) -> None:
            if unknown := given.keys() - zeros.keys():
                raise InvalidArgumentError(f"{method.__name__} takes {[*zeros]}, not {unknown}")
            if applies(self.setup):
                self._ranks.run(lambda: method(self, **(zeros | given)))
                self._audit()

        return cast(Method, apply)

    return register


def _has_leases(setup: Setup) -> bool:
    return setup.owner == "own"


def _has_device_tier(setup: Setup) -> bool:
    return setup.owner != "host_only"


class Machine:
    """A cache under test. Leaving the `with` block checks that nothing is locked or leaked."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.totals: Counter[str] = Counter()
        """The statistics of the caches that have been closed, on the first rank."""
        # Each rank applies every rule, but for host-only ranks, which share one scheduler.
        self._ranks = Ranks(setup.ranks if _has_device_tier(setup) else 1)
        self._prompts = [Prompts(setup) for _ in range(self._ranks.count)]
        self._drivers: dict[int, Driver[Any, Any]] = {}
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

    @rule(4, **_PROMPT)
    def match(self, **prompt: int) -> None:
        driver, before = self._driver, self._driver.cache.capacity()
        driver.match(*self._history.make(**prompt))
        require_equal(driver.cache.capacity(), before, "leak", "the capacity after a match")

    @rule(9, chunk=_ANY, **_PROMPT)
    def acquire(self, chunk: int, **prompt: int) -> None:
        self._acquire(chunk, **prompt)

    @rule(5, base=range(3), component=(0, 0, 1, 2), chunk=_ANY, **_STEP)
    def come_back(self, base: int, component: int, chunk: int, **options: int) -> None:
        """A recent request's next turn, from the host. An odd `chunk` starts its step too."""
        for client in self._driver.clients[base:]:
            self._release(client)
        if _has_device_tier(self.setup):
            self._tiered.evict_device(None, pick(self.setup.layout.components, component)[0].name)
        elif chunk % 4:  # Or the hit would mostly be told to wait for its backup.
            self._driver.poll(2)
        turn = self._acquire(chunk, base=base, cut=0, grow=2, token=options["token"], space=0)
        if turn and chunk % 2 and (forward := self._prepare([turn], 0, **options)):
            forward.run(1)

    @rule(4, chunk=_ANY, decode=(0, 0, 1, 2), **(_PROMPT | _STEP))
    def serve(self, chunk: int, decode: int, **both: int) -> None:
        """A request from its start to its end."""
        client = self._acquire(chunk, **{name: both[name] for name in _PROMPT})
        self._serve(client, decode, 0, **{name: both[name] for name in _STEP})

    @rule(0.4, windows=(2, 3, 5), draft=(0, 1, 2, 6), base=range(6), **_STEP)
    def answer(self, windows: int, draft: int, base: int, **options: int) -> None:
        """A short request whose answer is some `windows` long, or fills the pool."""
        client = self._acquire(0, base=base, cut=56, grow=2, token=options["token"], space=0)
        window = max(c.window or 0 for c in self.setup.layout.components) or 8
        self._serve(client, windows * window, draft + window // 16, **options)

    @rule(1.5, chunk=_ANY, together=_FLAG, **(_PROMPT | _STEP))
    def twins(self, chunk: int, together: int, **both: int) -> None:
        """Two requests compute the same prompt at the same time, in one step or in two."""
        prompt = self._history.make(**{name: both[name] for name in _PROMPT})
        pair = [twin for _ in range(2) if (twin := self._admit(*prompt, chunk))]
        options = {name: both[name] for name in _STEP}
        batches = [pair] if together else [[twin] for twin in pair]
        for forward in [self._prepare(batch, 0, **options) for batch in batches]:
            if forward in self._driver.open:
                self._driver.commit(forward)

    @rule(1.5, lease=range(MAX_CLIENTS), token=_TOKEN)
    def preempt(self, lease: int, token: int) -> None:
        """A request loses its pages, and comes again with the tokens that it has."""
        for client in pick(self._driver.clients, lease):
            self._driver.release(client, preempted=True)
            tokens = client.prompt if client.prefilling else [*client.tokens, TOKENS[token]]
            self._driver.acquire(client.arrival._replace(prompt=tokens, again=True))

    @rule(16, accept=(0,) * 12 + tuple(range(1, 9)), **_FORWARD)
    def forward(self, accept: int, first: int, more: int, draft: int, **options: int) -> None:
        """A whole step, for a batch."""
        if forward := self._prepare(self._batch(first, more), draft, **options):
            self._commit(forward, accept)

    @rule(4, **_FORWARD)
    def prepare(self, first: int, more: int, draft: int, **options: int) -> None:
        """Leave a step open across other rules."""
        self._prepare(self._batch(first, more), draft, **options)

    @rule(0.3, _has_leases)
    def idle_step(self) -> None:
        self._own.idle_step()

    @rule(3, step=_FLAG)
    def run_layer(self, step: int) -> None:
        for forward in pick(self._driver.open, step):
            forward.run(1)

    @rule(4, step=_FLAG, accept=(0,) * 8 + tuple(range(1, 9)))
    def commit(self, step: int, accept: int) -> None:
        for forward in pick(self._driver.open, step):
            self._commit(forward, accept)

    @rule(1, step=_FLAG)
    def cancel(self, step: int) -> None:
        for forward in pick(self._driver.open, step):
            self._driver.cancel(forward)

    @rule(6, lease=(0, 0, 0, 1, 2, 3))
    def release(self, lease: int) -> None:
        for client in pick(self._driver.clients, lease):
            self._release(client)

    @rule(1, _has_leases)
    def end_again(self) -> None:
        """A second release, and cancelling a step that has ended, change nothing."""
        driver, before = self._own, self._driver.state()
        if driver.last_released is not None:
            driver.last_released.lease.release()
        if driver.last_stale is not None:
            driver.last_stale.step.cancel()
        driver.require_unchanged(before, "ending twice")

    @rule(2, _has_device_tier)
    def backup(self) -> None:
        self._tiered.backup()

    @rule(5, _has_device_tier, tokens=(0,) * 16 + tuple(range(1, 33)), component=(0, 0, 0, 1, 2))
    def evict_device(self, tokens: int, component: int) -> None:
        """All that can go, or `tokens` 32nds of the pool."""
        name = pick(self.setup.layout.components, component)[0].name
        before = self._driver.state()[0].device[name]
        amount = before.total * tokens // 32 if tokens else None
        self._tiered.evict_device(amount, name)
        freed = self._driver.cache.capacity().device[name].free - before.free
        least = before.evictable if amount is None else min(amount, before.evictable)
        require(freed >= least, "eviction", f"{freed} tokens of {name!r} were freed, not {least}")

    @rule(1.5, size=range(17))
    def evict_host(self, size: int) -> None:
        """All that can go, or `size` 32nds of the host."""
        before = self._driver.state()[0].host
        amount = before.total * size // 32 if size else None
        self._driver.cache.evict_host(amount)
        freed = self._driver.cache.capacity().host.free - before.free
        least = before.evictable if amount is None else min(amount, before.evictable)
        require(freed >= least, "eviction", f"{freed} host bytes were freed, not {least}")

    @rule(0.4)
    def flush(self) -> None:
        self._driver.flush()

    @rule(0.2, base=range(3))
    def flush_beside_copies(self, base: int) -> None:
        """Start a restore and a backup, if there is anything to copy, and flush at once."""
        if _has_device_tier(self.setup):
            self._tiered.evict_device(None, self.setup.layout.components[0].name)
        self._acquire(0, base=base, cut=0, grow=2, token=0, space=0)
        for client in self._driver.clients[:-1][:1]:
            self._release(client)
        self._driver.flush()

    @rule(14, restore=_FLAG, copies=(0, 1, 1, 1, 2, 8), planes=range(PLANES + 1), rank=_RANK)
    def let_run(self, restore: int, copies: int, planes: int, rank: int = 0) -> None:
        for bed in self._driver.beds_of(rank):
            bed.let_run(_DIRECTIONS[restore], copies, planes)

    @rule(
        3,
        lambda s: s.faults and s.device == "cpu",
        restore=_FLAG,
        pages=range(5),
        at_launch=_RARELY,
        rank=_RANK,
    )
    def fail_copy(self, restore: int, pages: int, at_launch: int, rank: int = 0) -> None:
        for bed in self._driver.beds_of(rank):
            if at_launch:
                bed.reject()
            else:
                bed.fail(_DIRECTIONS[restore], pages)

    @rule(4, lambda s: s.faults and s.verify != "off", where=_ANY, remap=_FLAG, **_PROMPT)
    def damage(self, where: int, remap: int, **prompt: int) -> None:
        driver, client = self._driver, self._acquire(1, **prompt)
        if isinstance(driver, HostOnlyDriver) and isinstance(client, BlockClient):
            faults.damage_load(driver, client, where)
        elif client and (forward := self._prepare([client], 0, token=0, style=Style.WRITE)):
            faults.damage(driver, forward, where, remap=bool(remap))

    @rule(5, wait=(0, 0, 0, 0, 0, 0, 1, 2))
    def poll(self, wait: int) -> None:
        self._driver.poll(wait)

    @rule(3)
    def count(self) -> None:
        self._driver.audit_counts()

    @rule(1)
    def check(self) -> None:
        self._driver.cache.check()

    @rule(3, _has_leases, kind=range(3), which=range(24))
    def misuse(self, kind: int, which: int) -> None:
        before = self._driver.state()
        calls = (faults.bad_arguments, faults.bad_steps, faults.late_calls)[kind](self._own)
        for what, error, call in pick(list(calls), which):
            faults.require_refused(what, error, call)
            self._driver.require_unchanged(before, what)

    @rule(0.05, lambda s: _has_leases(s) and s.ranks == 1)
    def reopen(self) -> None:
        """Close in the middle of everything, and go on with a new cache."""
        old = self._own
        self._close(failed=False)
        self._open()
        old.cache.close()
        stats = old.cache.stats()
        ended = stats.backups + stats.restores + stats.failed_copies
        require_equal(ended, old.bed.submitted, "leak", "the copies that ended before the close")
        for bad in faults.calls_after_close(old):
            faults.require_refused(*bad)
        for client in old.clients:
            client.lease.release()

    @property
    def _driver(self) -> Driver[Any, Any]:
        return self._drivers[self._ranks.current]

    @property
    def _own(self) -> OwnDriver:
        return cast(OwnDriver, self._driver)

    @property
    def _tiered(self) -> Any:
        """The cache of an owner that has a device tier."""
        return self._driver.cache

    @property
    def _history(self) -> Prompts:
        return self._prompts[self._ranks.current]

    def _open(self) -> None:
        setup, ranks = self.setup, self._ranks
        failed: set[int] = set()
        make_bed = Testbed if setup.device == "cpu" else CudaTestbed
        beds = [make_bed(setup, rank, failed) for rank in range(setup.ranks)]

        def open_rank() -> None:
            rank = ranks.current
            self._drivers[rank] = _DRIVERS[setup.owner](beds[rank :: ranks.count], ranks)

        with small_chunks(setup):
            ranks.run(open_rank)

    def _audit(self) -> None:
        for driver in self._drivers.values():
            driver.audit()
        if self._ranks.count > 1:
            first, second = (self._drivers[rank].summary() for rank in range(2))
            require_equal(second, first, "ranks", "the state of the second rank")

    def _close(self, *, failed: bool) -> None:
        try:
            self._ranks.run(lambda: self._driver.cache.close())
        except Exception:
            if not failed:  # Otherwise it would hide the first failure.
                raise
        self.totals.update(asdict(self._driver.cache.stats()))
        for driver in self._drivers.values():
            driver.settle()

    def _acquire(self, chunk: int, **prompt: int) -> Client | None:
        return self._admit(*self._history.make(**prompt), chunk)

    def _admit(self, tokens: list[int], namespace: Namespace, chunk: int) -> Client | None:
        if len(self._driver.clients) == MAX_CLIENTS:
            self._release(self._driver.clients[0])
        most = min(self.setup.pages) * self._driver.size
        arrival = Arrival(tokens, namespace, chunk % (most + 1) or None, pick(_HINTS, chunk)[0])
        client: Client | None = self._driver.acquire(arrival)
        if client is not None:
            self._history.remember(tokens, namespace)
        return client

    def _serve(self, client: Client | None, answer: int, draft: int, **options: int) -> None:
        while client is not None and client in self._driver.clients:
            forward = None
            if len(client.tokens) < len(client.prompt) + answer:
                forward = self._prepare([client], draft, **options)
            if forward is not None:
                self._driver.commit(forward)
            elif client in self._driver.clients:
                self._release(client)

    def _release(self, client: Client) -> None:
        self._driver.release(client)
        if len(client.tokens) > len(client.prompt):
            self._history.remember(client.tokens, client.namespace)

    def _batch(self, first: int, more: int) -> list[Client]:
        clients = self._driver.clients
        at = first % max(len(clients), 1)
        return (clients[at:] + clients[:at])[: 1 + more]

    def _prepare(
        self, clients: list[Client], draft: int, token: int, style: int, **flags: int
    ) -> Forward[Any] | None:
        """Each client's next chunk or token. A step that reaches the prompt's end has drafts."""
        clients, news = self._driver.ready(clients), []
        for client in clients:
            rest = client.prompt[len(client.tokens) :]
            extra = draft + (not rest) if len(rest) <= client.chunk else 0
            news.append(rest[: client.chunk] + [TOKENS[token]] * extra)
        habits = Habits(Style(style), **{name: bool(value) for name, value in flags.items()})
        return self._driver.prepare(clients, news, habits) if clients else None

    def _commit(self, forward: Forward[Any], accept: int) -> None:
        """With `accept`, each lease keeps some of its tokens: from none to all."""
        counts = [(accept + i - 1) % (len(new) + 1) for i, new in enumerate(forward.news)]
        self._driver.commit(forward, counts if accept else None)
