"""The rules. The seeded loop, the hypothesis machine and a pasted failure all call these.

A rule takes small whole numbers, and every value is valid in every state: numbers that pick a
lease or a length wrap around. So any part of a sequence is a sequence, which lets it shrink.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Self, TypeVar, cast

from hiradix._errors import ClosedError, InvalidArgumentError
from hiradix._keys import Media, Namespace
from hiradix._plans import PLANES, Direction
from hiradix._tree.node import Hints
from hiradix.testing import _faults as faults
from hiradix.testing._driver import MAX_CLIENTS, Driver
from hiradix.testing._model import Client, Forward, Style
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._setups import Setup


class Rule(NamedTuple):
    """How often the seeded loop picks a rule, and the values that each argument is drawn from."""

    weight: float
    arguments: dict[str, Sequence[int]]
    applies: Callable[[Setup], bool]


RULES: dict[str, Rule] = {}

_ANY = range(1 << 14)
_FLAG = (0, 1)
_RARELY = (0, 0, 0, 1)
_HINTS = (*[Hints()] * 8, Hints(priority=1), Hints(priority=3), Hints(keep=False))
# Few distinct tokens, so that requests often compute the same pages. Two differ only in bit 32.
_TOKENS = (0, 1, 1 << 32)
_DIRECTIONS: tuple[Direction, ...] = ("backup", "restore")
_PROMPT: dict[str, Sequence[int]] = {
    "base": range(6),
    "cut": (0,) * 48 + tuple(range(1, 65)),
    "grow": _ANY,
    "token": range(len(_TOKENS)),
    "space": (0,) * 28 + tuple(range(1, 8)),
}
_STEP: dict[str, Sequence[int]] = {
    "token": range(len(_TOKENS)),
    "style": (0, 0, 1, 1, 1, 2, 3, 4, 4),
    "padded": _FLAG,
    "inspect": (0,) * 7 + (1,),
    "scribble": _RARELY,
}
_BATCH = _STEP | {"first": range(MAX_CLIENTS), "more": (0, 0, 1, 2, 3), "draft": (0, 0, 1, 2, 6)}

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
                method(self, **(zeros | given))
                self._driver.audit()

        return cast(Method, apply)

    return register


class Machine:
    """A cache under test. Leaving the `with` block checks that nothing is locked or leaked."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self._driver = setup, Driver(setup)
        self.totals: Counter[str] = Counter()
        """The statistics of the caches that have been closed."""
        self._history: deque[tuple[list[int], Namespace]] = deque([([], Namespace())], maxlen=6)
        size = setup.layout.page_size
        self._spaces = [
            Namespace(),
            Namespace(salt="x"),
            Namespace(adapter="x"),
            Namespace(salt=b"x"),
            Namespace(media=[Media(size, "cat")]),
            Namespace(media=[Media(size, "dog")]),
            Namespace(media=[Media(size, "cat"), Media(3 * size - 1, "cat")]),
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: Any) -> None:
        try:
            if kind is None:
                self._driver.drain()
        finally:
            self._close(failed=kind is not None)

    @rule(4, **_PROMPT)
    def match(self, **prompt: int) -> None:
        tokens, namespace = self._prompt(**prompt)
        driver, before = self._driver, self._driver.cache.capacity()
        found = driver.cache.match(tokens, namespace)
        require_equal(found, driver.expect(tokens, namespace)[0], "hit", "the match")
        require_equal(driver.cache.capacity(), before, "leak", "the capacity after a match")

    @rule(9, chunk=_ANY, **_PROMPT)
    def acquire(self, chunk: int, **prompt: int) -> None:
        self._acquire(chunk, **prompt)

    @rule(5, base=range(3), component=(0, 0, 1, 2), chunk=_ANY, **_STEP)
    def come_back(self, base: int, component: int, chunk: int, **options: int) -> None:
        """A recent request's next turn, from the host. An odd `chunk` starts its step too."""
        for client in self._driver.clients[base:]:
            self._release(client)
        self._driver.cache.evict_device(
            None, _pick(self.setup.layout.components, component)[0].name
        )
        turn = self._acquire(chunk, base=base, cut=0, grow=2, token=options["token"], space=0)
        if turn and chunk % 2 and (forward := self._prepare([turn], 0, **options)):
            forward.run(1)

    @rule(4, chunk=_ANY, decode=(0, 0, 1, 2), **(_PROMPT | _STEP))
    def serve(self, chunk: int, decode: int, **both: int) -> None:
        """A request from its start to its end."""
        client = self._acquire(chunk, **{name: both[name] for name in _PROMPT})
        options = {name: both[name] for name in _STEP}
        while client is not None and client in self._driver.clients:
            forward = None
            if len(client.tokens) < len(client.prompt) + decode:
                forward = self._prepare([client], 0, **options)
            if forward is not None:
                self._driver.commit(forward)
            elif client in self._driver.clients:
                self._release(client)

    @rule(16, accept=(0,) * 12 + tuple(range(1, 9)), **_BATCH)
    def forward(self, accept: int, first: int, more: int, draft: int, **options: int) -> None:
        """A whole step, for a batch."""
        if forward := self._prepare(self._batch(first, more), draft, **options):
            self._commit(forward, accept)

    @rule(4, **_BATCH)
    def prepare(self, first: int, more: int, draft: int, **options: int) -> None:
        """Leave a step open across other rules."""
        self._prepare(self._batch(first, more), draft, **options)

    @rule(0.3)
    def idle_step(self) -> None:
        self._driver.idle_step()

    @rule(3, step=_FLAG)
    def run_layer(self, step: int) -> None:
        for forward in _pick(self._driver.open, step):
            forward.run(1)

    @rule(4, step=_FLAG, accept=(0,) * 8 + tuple(range(1, 9)))
    def commit(self, step: int, accept: int) -> None:
        for forward in _pick(self._driver.open, step):
            self._commit(forward, accept)

    @rule(1, step=_FLAG)
    def cancel(self, step: int) -> None:
        for forward in _pick(self._driver.open, step):
            self._driver.cancel(forward)

    @rule(6, lease=(0, 0, 0, 1, 2, 3))
    def release(self, lease: int) -> None:
        for client in _pick(self._driver.clients, lease):
            self._release(client)

    @rule(1)
    def end_again(self) -> None:
        """A second release, and cancelling a step that has ended, change nothing."""
        driver, before = self._driver, self._driver.state()
        if driver.last_released is not None:
            driver.last_released.lease.release()
        if driver.last_stale is not None:
            driver.last_stale.step.cancel()
        driver.require_unchanged(before, "ending twice")

    @rule(2)
    def backup(self) -> None:
        self._driver.cache.backup()

    @rule(5, tokens=(0,) * 16 + tuple(range(1, 33)), component=(0, 0, 0, 1, 2))
    def evict_device(self, tokens: int, component: int) -> None:
        """All that can go, or `tokens` 32nds of the pool."""
        name = _pick(self.setup.layout.components, component)[0].name
        before = self._driver.state()[0].device[name]
        amount = before.total * tokens // 32 if tokens else None
        self._driver.cache.evict_device(amount, name)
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

    @rule(14, restore=_FLAG, copies=(0, 1, 1, 1, 2, 8), planes=range(PLANES + 1))
    def let_run(self, restore: int, copies: int, planes: int) -> None:
        self._driver.rig.let_run(_DIRECTIONS[restore], copies, planes)

    @rule(
        3,
        lambda s: s.faults and s.device == "cpu",
        restore=_FLAG,
        pages=range(5),
        at_launch=_RARELY,
    )
    def fail_copy(self, restore: int, pages: int, at_launch: int) -> None:
        if at_launch:
            self._driver.rig.reject()
        else:
            self._driver.rig.fail(_DIRECTIONS[restore], pages)

    @rule(4, lambda s: s.faults and s.verify != "off", where=_ANY, remap=_FLAG, **_PROMPT)
    def damage(self, where: int, remap: int, **prompt: int) -> None:
        client = self._acquire(1, **prompt)
        if client and (forward := self._prepare([client], 0, token=0, style=Style.WRITE)):
            faults.damage(self._driver, forward, where, remap=bool(remap))

    @rule(5, wait=(0, 0, 0, 0, 0, 0, 1, 2))
    def poll(self, wait: int) -> None:
        cache = self._driver.cache
        findings = (cache.poll, cache.verdict, cache.synchronize)[wait]()
        require_equal(findings, [], "canary", "the findings on sound pages")
        if wait == 2:
            require_equal(cache.capacity().copies_in_flight, 0, "leak", "copies in flight")

    @rule(3)
    def count(self) -> None:
        self._driver.audit_counts()

    @rule(1)
    def check(self) -> None:
        self._driver.cache.check()

    @rule(3, kind=range(3), which=range(24))
    def misuse(self, kind: int, which: int) -> None:
        before = self._driver.state()
        calls = (faults.bad_arguments, faults.bad_steps, faults.late_calls)[kind](self._driver)
        for what, error, call in _pick(list(calls), which):
            faults.require_refused(what, error, call)
            self._driver.require_unchanged(before, what)

    @rule(0.05)
    def reopen(self) -> None:
        """Close in the middle of everything, and go on with a new cache."""
        old, cache = self._driver, self._driver.cache
        self._close(failed=False)
        self._driver = Driver(self.setup)
        cache.close()
        stats = cache.stats()
        ended = stats.backups + stats.restores + stats.failed_copies
        require_equal(ended, old.rig.submitted, "leak", "the copies that ended before the close")
        for call in (cache.poll, cache.flush, cache.capacity, lambda: cache.acquire([0])):
            faults.require_refused("a call after close", ClosedError, call)
        for forward in old.open:
            for bad in faults.stale_calls(forward):
                faults.require_refused(*bad)
        for client in old.clients:
            client.lease.release()

    def _close(self, *, failed: bool) -> None:
        try:
            self._driver.cache.close()
        except Exception:
            if not failed:  # Otherwise it would hide the first failure.
                raise
        self.totals.update(asdict(self._driver.cache.stats()))
        self._driver.rig.settle()

    def _prompt(
        self, base: int, cut: int, grow: int, token: int, space: int
    ) -> tuple[list[int], Namespace]:
        """An earlier sequence, less `cut` 64ths of it, and then some new tokens."""
        tokens, namespace = _pick(self._history, base)[0]
        room = self._driver.longest
        # Mostly short of the pool, so that several fit. Now and then beyond it.
        limit = room + 2 if grow % 16 == 15 else room * 2 // 3
        kept = tokens[: len(tokens) - len(tokens) * cut // 64][:limit]
        new = grow // 2 % (room // 2 + 1 if grow % 2 else self._driver.size + 2)
        prompt = (kept + [_TOKENS[token]] * new)[:limit] or [_TOKENS[token]]
        return prompt, self._spaces[space - 1] if space else namespace

    def _acquire(self, chunk: int, **prompt: int) -> Client | None:
        tokens, namespace = self._prompt(**prompt)
        if len(self._driver.clients) == MAX_CLIENTS:
            self._release(self._driver.clients[0])
        most = min(self.setup.pages) * self._driver.size
        hints = _HINTS[chunk % len(_HINTS)]
        client = self._driver.acquire(tokens, namespace, chunk % (most + 1) or None, hints)
        if client is not None:
            self._remember(tokens, namespace)
        return client

    def _release(self, client: Client) -> None:
        self._driver.release(client)
        if len(client.tokens) > len(client.prompt):
            self._remember(client.tokens, client.namespace)

    def _remember(self, tokens: list[int], namespace: Namespace) -> None:
        if (tokens, namespace) not in self._history:
            self._history.appendleft((tokens, namespace))

    def _batch(self, first: int, more: int) -> list[Client]:
        clients = self._driver.clients
        at = first % max(len(clients), 1)
        return (clients[at:] + clients[:at])[: 1 + more]

    def _prepare(
        self, clients: list[Client], draft: int, token: int, style: int, **flags: int
    ) -> Forward | None:
        """Each client's next chunk or token. A step that reaches the prompt's end has drafts."""
        news = []
        for client in clients:
            rest = client.prompt[len(client.tokens) :]
            extra = draft + (not rest) if len(rest) <= client.chunk else 0
            news.append(rest[: client.chunk] + [_TOKENS[token]] * extra)
        options = {name: bool(value) for name, value in flags.items()}
        return self._driver.prepare(clients, news, Style(style), **options) if clients else None

    def _commit(self, forward: Forward, accept: int) -> None:
        """With `accept`, each lease keeps some of its tokens: from none to all."""
        counts = [(accept + i - 1) % (len(new) + 1) for i, new in enumerate(forward.news)]
        self._driver.commit(forward, counts if accept else None)


T = TypeVar("T")


def _pick(items: Sequence[T], index: int) -> list[T]:
    """One of the items, unless there is none."""
    return [items[index % len(items)]] if items else []
