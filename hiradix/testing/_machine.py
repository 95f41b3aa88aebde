"""The machine's rules, which the seeded loop, hypothesis and a pasted failure all call.

A rule takes small whole numbers, and every value is valid in every state: numbers that pick a
lease or a length wrap around. So any part of a sequence is a sequence, which lets it shrink.
"""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

from hiradix._base.keys import Namespace
from hiradix._base.plans.copies import PLANES, Direction
from hiradix._base.stats import Usage
from hiradix.testing import _faults as faults
from hiradix.testing import _intrusions as intrusions
from hiradix.testing._driver import MAX_CLIENTS, device_pools
from hiradix.testing._expiry_rules import ExpiryRules
from hiradix.testing._harness import has_device_tier
from hiradix.testing._host_only_driver import BlockClient, HostOnlyDriver
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._prompts import TOKENS, pick
from hiradix.testing._rules import ANY, FLAG, PROMPT, RANK, RARELY, STEP, TOKEN, rule
from hiradix.testing._setups import LONG_ANSWER, Setup, fits_long_answers
from hiradix.testing._storage_rules import StorageRules

_DIRECTIONS: tuple[Direction, ...] = ("backup", "restore")
_LINE = (*range(40), *range(0, 200, 3), *range(0, 1200, 7))  # Calls run 20 to 2,000 lines.
_FLUSHED = (Namespace(), Namespace(), Namespace("x"), Namespace(None, "x"), Namespace("x", "x"))
_TARGET = STEP | {"call": range(len(intrusions.TARGETS)), "which": ANY, "line": _LINE}
_FORWARD = STEP | {"first": range(MAX_CLIENTS), "more": (0, 0, 1, 2, 3), "draft": (0, 0, 1, 2, 6)}
_DAMAGE = {"where": ANY, "remap": FLAG, "twin": range(3)} | PROMPT


def _has_leases(setup: Setup) -> bool:
    return setup.owner == "own"


def _is_host_only(setup: Setup) -> bool:
    return setup.owner == "host_only"


def _has_faults(setup: Setup) -> bool:
    return setup.faults and setup.device == "cpu"


def _has_one_scheduler(setup: Setup) -> bool:
    return _is_host_only(setup) or (setup.owner, setup.ranks) == ("engine", 1)


def _is_lone_cpu_library(setup: Setup) -> bool:
    return _has_leases(setup) and setup.ranks == 1 and setup.device == "cpu"


def _require_freed(pool: str, before: Usage, after: Usage, amount: int | None) -> None:
    least = before.evictable if amount is None else min(amount, before.evictable)
    freed = after.free - before.free
    require(freed >= least, "eviction", f"{freed} of the pool {pool!r} were freed, not {least}")


class Machine(StorageRules, ExpiryRules):
    """A cache under test. Leaving the `with` block checks that nothing is locked or leaked."""

    @rule(4, **PROMPT)
    def match(self, **prompt: int) -> None:
        driver, before = self._driver, self._driver.cache.capacity()
        driver.match(*(asked := self._history.make(**prompt)))
        require_equal(driver.cache.capacity(), before, "leak", "the capacity after a match")
        if driver.setup.queues:
            driver.announce(*asked)

    @rule(9, chunk=ANY, **PROMPT)
    def acquire(self, chunk: int, **prompt: int) -> None:
        self._acquire(chunk, **prompt)

    @rule(5, base=range(3), component=(0, 0, 1, 2), chunk=ANY, **STEP)
    def come_back(self, base: int, component: int, chunk: int, **options: int) -> None:
        """A recent request's next turn comes from the host. An odd `chunk` starts its step too."""
        for client in self._driver.clients[base:]:
            self._release(client)
        self._evict_all(component)
        if _is_host_only(self.setup) and chunk % 4:  # Or most hits would wait for their backups.
            self._driver.synchronize()
        turn = self._next_turn(chunk, base, options["token"])
        if turn and chunk % 2 and (forward := self._prepare([turn], **options)):
            forward.run(1)

    @rule(0.5, has_device_tier, pages=(1, 2, 3), **STEP)
    def share_two_restores(self, pages: int, **options: int) -> None:
        """Two turns of one chat come back from the host, and a third request reads both at once."""
        driver, token = self._driver, TOKENS[options["token"]]
        turns = [[token] * (hit * driver.size + 1) for hit in (pages, pages + 1)]
        self._release_all()
        for turn in turns:
            self._serve_prompt(turn, Namespace(), driver.size, **options)
        driver.synchronize()
        self._evict_all()
        for turn in turns:
            self._admit(turn, Namespace(), 1)
        self._serve_prompt(turns[-1], Namespace(), 1, **options)

    @rule(4, chunk=ANY, decode=(0, 0, 1, 2), **(PROMPT | STEP))
    def serve(self, chunk: int, decode: int, **both: int) -> None:
        """A request runs from its start to its end."""
        client = self._acquire(chunk, **{name: both[name] for name in PROMPT})
        self._serve(client, decode, 0, **{name: both[name] for name in STEP})

    @rule(0.4, windows=(2, 3, 5), draft=(0, 1, 2, 6), base=range(6), **STEP)
    def answer(self, windows: int, draft: int, base: int, **options: int) -> None:
        """A short request gets an answer that is some `windows` long, or that fills the pool."""
        client = self._acquire(0, base=base, cut=56, grow=2, token=options["token"], space=0)
        window = max(c.window or 0 for c in self.setup.layout.components) or 8
        self._serve(client, windows * window, draft + window // 16, **options)

    @rule(3, fits_long_answers, draft=(24, 40), base=range(6), **STEP)
    def long_answer(self, draft: int, base: int, token: int, **options: int) -> None:
        """An answer outgrows its request's page table, and then the next turn comes."""
        tokens, namespace = self._history.make(base, 64, 2, token, 0)
        self._release_all()
        self._serve(self._admit(tokens, namespace, 0), LONG_ANSWER, draft, token=token, **options)
        self._serve(self._next_turn(draft, 0, token, 15), token=token, **options)

    @rule(1.5, chunk=ANY, together=FLAG, **(PROMPT | STEP))
    def twins(self, chunk: int, together: int, **both: int) -> None:
        """Two requests compute the same prompt at the same time, in one step or in two."""
        prompt = self._history.make(**{name: both[name] for name in PROMPT})
        pair = [twin for _ in range(2) if (twin := self._admit(*prompt, chunk))]
        options = {name: both[name] for name in STEP}
        batches = [pair] if together else [[twin] for twin in pair]
        for forward in [self._prepare(batch, **options) for batch in batches]:
            if forward in self._driver.open:
                self._driver.commit(forward)

    @rule(0.4, lag=range(3), flush=FLAG, **STEP)
    def trail(self, lag: int, flush: int, **options: int) -> None:
        """A twin computes the pages that the other's window leaves in the same step."""
        driver, layout = self._driver, self.setup.layout
        self._release_all()
        lag += layout.pages_for(max(c.window or 1 for c in layout.components)) - 1
        tokens = [TOKENS[options["token"]]] * (lag + 3) * driver.size
        pair = [c for _ in range(2) if (c := self._admit(tokens, Namespace(), driver.size))]
        if flush:
            driver.flush()
        for step in range(lag + 3):
            batch = [twin for twin in pair[: 1 + (step >= lag)] if twin in driver.clients]
            self._forward(batch, **options)

    @rule(0.5, base=range(6), grow=ANY, rounds=(1, 3, 8), draft=(0, 0, 1, 2), **STEP)
    def crowd(self, base: int, grow: int, rounds: int, draft: int, **options: int) -> None:
        """As many requests as can run go on from one cached prompt, each in its own way."""
        tokens, namespace = self._history.make(base, 0, grow, options["token"], 0)
        self._release_all()
        self._serve_prompt(tokens, namespace, 2 * self._driver.size, **options)
        for token in TOKENS[:MAX_CLIENTS]:
            self._admit([*tokens, token], namespace, 0)
        for _ in range(rounds):
            self._forward(list(self._driver.clients), draft, 0, **options)

    @rule(0.7, _has_leases, **STEP)
    def finish_prompts(self, **options: int) -> None:
        """Each prompt takes a chunk in turn. None may be refused, though no request ends."""
        while waiting := [client for client in self._driver.clients if client.prefilling]:
            for client in waiting:
                if forward := self._prepare([client], **options):
                    self._driver.commit(forward)
                elif client in self._driver.clients:  # After a rollback a chunk may never fit.
                    self._release(client)

    @rule(1.5, lease=range(MAX_CLIENTS), token=TOKEN)
    def preempt(self, lease: int, token: int) -> None:
        """A request loses its pages, and comes again with the tokens that it has."""
        self._preempt(lease, token)

    @rule(2.5, _has_leases, lease=range(MAX_CLIENTS), rounds=(0, 1, 3), **STEP)
    def fork(self, lease: int, rounds: int, token: int, **options: int) -> None:
        """A request branches, and the two go on with different tokens."""
        for client in pick(self._driver.clients, lease):
            pair = [client, self._fork(client)]
            for step in range(2 * rounds):
                if (ours := pair[(step + lease) % 2]) and ours in self._driver.clients:
                    self._forward([ours], token=(token + step % 2) % len(TOKENS), **options)

    @rule(0.5, _has_leases, pages=(1, 2, 3), **STEP)
    def fork_under_backup(self, pages: int, token: int, **options: int) -> None:
        """A fork copies its last page into one that has just been evicted, and may be unsaved."""
        size = self._driver.size
        first, second = ([pick(TOKENS, token + i)[0]] * (pages * size + 1) for i in range(2))
        self._release_all()
        if client := self._admit(second, Namespace(), len(second)):
            self._forward([client], token=token, **options)
        self._serve_prompt(first, Namespace(), size, token=token, **options)
        self._evict_all()
        if client and client in self._driver.clients:
            self._fork(client)
        self._driver.synchronize()
        self._serve_prompt(first, Namespace(), size, token=token, **options)

    @rule(16, accept=(0,) * 12 + tuple(range(1, 9)), **_FORWARD)
    def forward(self, accept: int, first: int, more: int, draft: int, **options: int) -> None:
        """A batch takes a whole step."""
        self._forward(self._batch(first, more), draft, accept, **options)

    @rule(4, **_FORWARD)
    def prepare(self, first: int, more: int, draft: int, **options: int) -> None:
        """Leave a step open across other rules."""
        self._prepare(self._batch(first, more), draft, **options)

    @rule(0.3, _has_leases)
    def idle_step(self) -> None:
        self._own.idle_step()

    @rule(3, step=FLAG)
    def run_layer(self, step: int) -> None:
        for forward in pick(self._driver.open, step):
            forward.run(1)

    @rule(4, step=FLAG, accept=(0,) * 8 + tuple(range(1, 9)))
    def commit(self, step: int, accept: int) -> None:
        for forward in pick(self._driver.open, step):
            self._commit(forward, accept)

    @rule(1, step=FLAG)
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
        driver, before = self._own, self._driver.tally()
        if driver.last_released is not None:
            driver.last_released.lease.release()
        if driver.last_stale is not None:
            driver.last_stale.step.cancel()
        driver.require_unchanged(before, "ending twice")

    @rule(2, has_device_tier)
    def backup(self) -> None:
        self._tiered.cache.backup()

    @rule(5, has_device_tier, tokens=(0,) * 16 + tuple(range(1, 33)), component=(0, 0, 0, 1, 2))
    def evict_device(self, tokens: int, component: int) -> None:
        """Evict `tokens` 32nds of a component's device pool, or with 0 all that can go."""
        name = pick(self.setup.layout.components, component)[0].name
        before = device_pools(self._driver.tally()[0])[name]
        amount = before.total * tokens // 32 if tokens else None
        self._tiered.cache.evict_device(amount, name)
        _require_freed(name, before, device_pools(self._driver.cache.capacity())[name], amount)

    @rule(1.5, size=range(17))
    def evict_host(self, size: int) -> None:
        """Evict `size` 32nds of the host, or with 0 all that can go."""
        before = self._driver.tally()[0].host
        amount = before.total * size // 32 if size else None
        self._driver.cache.evict_host(amount)
        _require_freed("host", before, self._driver.cache.capacity().host, amount)

    @rule(0.4)
    def flush(self) -> None:
        self._driver.flush()

    @rule(0.6, lambda s: s.owner != "own", changed=FLAG, polls=range(3), preempt=FLAG)
    def update_weights(self, changed: int, polls: int, preempt: int) -> None:
        """Requests run on through the update, and one of them may then be preempted."""
        self._server.update_weights(bool(changed), polls)
        if preempt:
            self._preempt(0, 0)

    @rule(0.5, _is_host_only, zeroes=RARELY, polls=range(3))
    def reset_server(self, zeroes: int, polls: int) -> None:
        self._host_only.reset(zeroes_blocks=bool(zeroes), polls=polls)

    @rule(2, _is_host_only, pages=(1, 2, 3), reset=(0, 0, 1, 2), **STEP)
    def reuse_blocks(self, pages: int, reset: int, token: int, **options: int) -> None:
        """A second prompt takes the blocks of the first, whose backup or reclaim may still run.
        In between, the server may `reset` its cache, and if that is 1 it zeroes the blocks."""
        driver, size = self._host_only, self._driver.size
        first, second = ([pick(TOKENS, token + i)[0]] * (pages * size + 1) for i in range(2))
        self._release_all()
        driver.cache.evict_host(None)
        if client := self._admit(first, Namespace(), len(first)):
            self._forward([client], token=token, **options)
        if not reset:
            driver.synchronize()  # Its first backup would keep the blocks from being reused.
        self._release_all()
        if reset:
            driver.reset(zeroes_blocks=reset == 1, polls=0)
        self._serve_prompt(second, Namespace(), size, token=token, **options)
        driver.synchronize()
        self._serve_prompt(first, Namespace(), size, token=token, **options)

    @rule(1, _is_host_only, base=range(3), grow=ANY, by_reset=FLAG, **STEP)
    def reload_adapter(self, base: int, grow: int, by_reset: int, **options: int) -> None:
        """An adapter gets new weights between two requests, and perhaps only a reset tells."""
        tokens, namespace = self._history.make(base, 0, grow, options["token"], 0)
        namespace = replace(namespace, adapter="x")
        self._serve_prompt(tokens, namespace, len(tokens), **options)
        if by_reset:
            self._release_all()
            self._host_only.reset(zeroes_blocks=False, polls=0)
        else:
            self._host_only.reload_adapter("x")
        self._serve_prompt(tokens, namespace, len(tokens), **options)

    @rule(0.4, _has_leases, space=range(len(_FLUSHED)))
    def flush_namespace(self, space: int) -> None:
        self._own.flush_namespace(_FLUSHED[space])

    @rule(0.2, base=range(3))
    def flush_beside_copies(self, base: int) -> None:
        """Start a restore and a backup, if there is anything to copy, and flush at once."""
        self._evict_all()
        self._next_turn(0, base, 0)
        for client in self._driver.clients[:-1][:1]:
            self._release(client)
        self._driver.flush()

    @rule(14, restore=FLAG, copies=(0, 1, 1, 1, 2, 8), planes=range(PLANES + 1), rank=RANK)
    def let_run(self, restore: int, copies: int, planes: int, rank: int) -> None:
        for bed in self._driver.beds_of(rank):
            bed.let_run(_DIRECTIONS[restore], copies, planes)

    @rule(3, _has_faults, restore=FLAG, pages=range(5), at_launch=RARELY, rank=RANK)
    def fail_copy(self, restore: int, pages: int, at_launch: int, rank: int) -> None:
        for bed in self._driver.beds_of(rank):
            if at_launch:
                bed.manual.reject_next()
            else:
                bed.fail(_DIRECTIONS[restore], pages)

    @rule(1, lambda s: _has_faults(s) and has_device_tier(s), pages=range(3), rank=RANK, **PROMPT)
    def fail_under_restore(self, pages: int, rank: int, **prompt: int) -> None:
        """A restore reads a backup that fails, and the cache hears of the restore's end first."""
        driver, (tokens, namespace) = self._driver, self._history.make(**prompt)
        driver.synchronize()
        self._serve_prompt(tokens, namespace, len(tokens))
        self._evict_all()
        client = self._admit([*tokens, 0], namespace, 1)
        with ExitStack() as failures:
            for bed in driver.beds_of(rank):
                failures.enter_context(bed.failing_unheard(pages))
            driver.poll()
        self._serve(client)

    @rule(4, lambda s: s.faults and s.verify != "off", **_DAMAGE)
    def damage(self, where: int, remap: int, twin: int, **prompt: int) -> None:
        """Flip a bit of a hit, or `remap` a table entry. If the batch starts with a `twin`, which
        is in another namespace if it is 2, the entry may then name the twin's page."""
        driver, (tokens, namespace) = self._driver, self._history.make(**prompt)
        spaces = [namespace]
        if twin and remap and _has_leases(self.setup):
            spaces.insert(0, replace(namespace, salt="other") if twin == 2 else namespace)
        if prompt["grow"] % 2 or twin == 2:  # Or few requests would have a hit to damage.
            for space in dict.fromkeys(spaces):
                self._serve_prompt(tokens, space, len(tokens))
            if where % 3 == 0:
                self._evict_all()
        batch = [client for space in spaces if (client := self._admit(tokens, space, 1))]
        if isinstance(driver, HostOnlyDriver):
            for client in batch:
                faults.damage_load(driver, cast(BlockClient, client), where)
        elif forward := self._prepare(batch):
            faults.damage(driver, forward, where, remap=bool(remap))

    @rule(2.5, lambda s: _has_faults(s) and _has_leases(s), rank=FLAG, **_TARGET)
    def interrupt(self, line: int, rank: int, **target: int) -> None:
        """Ctrl-C strikes at a `line` of a public call."""
        if chosen := self._target(**target):
            intrusions.interrupt(self._own, chosen, line, rank)

    @rule(0.3, lambda s: _has_faults(s) and _has_one_scheduler(s), line=_LINE, **(PROMPT | STEP))
    def interrupt_server(self, line: int, **both: int) -> None:
        """Ctrl-C strikes at a `line` of the operations that serve a request."""
        serve = functools.partial(inspect.unwrap(Machine.serve), self, 0, 1, **both)
        intrusions.interrupt_server(self._driver, serve, line)

    @rule(2, _is_lone_cpu_library, inner=range(24), **_TARGET)
    def reenter(self, line: int, inner: int, **target: int) -> None:
        """A call comes at a `line` of another, as from a finalizer or a signal handler."""
        if chosen := self._target(**target):
            intrusions.reenter(self._own, chosen, line, inner)

    @rule(0.5, _is_lone_cpu_library, steps=range(3), **PROMPT)
    def drop_lease(self, steps: int, **prompt: int) -> None:
        """A request takes some `steps`, and its lease is then dropped without a release."""
        if client := self._acquire(prompt["grow"], **prompt):
            for _ in range(steps):
                if client in self._driver.clients:
                    self._forward([client])
            intrusions.drop_lease(self._own, client)

    @rule(1.5)
    def events(self) -> None:
        self._driver.internals.router.audit()

    @rule(5, wait=(0, 0, 0, 0, 0, 0, 1, 2))
    def poll(self, wait: int) -> None:
        """Poll at once, after the canary's checks if `wait` is 1, or after all work if it is 2."""
        if wait == 2:
            self._driver.synchronize()
        else:
            self._driver.poll(checks=bool(wait))

    @rule(3)
    def count(self) -> None:
        self._driver.audit_counts()

    @rule(1)
    def check(self) -> None:
        self._driver.cache.check()

    @rule(3, _has_leases, kind=(0, 1, 2) * 3 + (3,), which=range(24))
    def misuse(self, kind: int, which: int) -> None:
        before = self._driver.tally()
        kinds = (faults.bad_arguments, faults.bad_steps, faults.late_calls, faults.bad_caches)
        for what, error, call in pick(list(kinds[kind](self._own)), which):
            faults.require_refused(what, error, call)
            self._driver.require_unchanged(before, what)

    @rule(0.05, lambda s: _has_leases(s) and s.ranks == 1, line=(0, 0, 1, 5, 20))
    def reopen(self, line: int) -> None:
        """Close in the middle of everything, even at a `line` of a call. Go on with a new cache."""
        old = self._own
        if line and old.bed.on_cpu:
            intrusions.close_inside_a_call(old, line)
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
