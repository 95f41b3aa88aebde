"""The machine's rules for a cache with storage."""

from __future__ import annotations

from hiradix._base.keys import Namespace
from hiradix._base.plans.storage import LANES
from hiradix.testing._harness import Harness, has_device_tier
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._prompts import TOKENS, namespaces
from hiradix.testing._rules import ANY, PROMPT, RANK, RARELY, STEP, TOKEN, rule
from hiradix.testing._setups import Setup, raw_page_bytes
from hiradix.testing._store import FAULTS

_TURN = STEP | {"base": range(3)}


def _has_storage(setup: Setup) -> bool:
    return setup.span > 0


class StorageRules(Harness):
    @rule(8, _has_storage, forget=RARELY, **PROMPT)
    def prefetch(self, forget: int, **prompt: int) -> None:
        if forget:
            self._forget()
        self._driver.prefetch(*self._history.make(**prompt))

    @rule(16, _has_storage, lane=range(3), tasks=(1, 1, 2, 8), rank=RANK)
    def let_store(self, lane: int, tasks: int, rank: int) -> None:
        for bed in self._driver.beds_of(rank):
            bed.shelf.workers.run(LANES[lane], tasks)
        self._driver.poll()

    @rule(3, _has_storage, fault=range(len(FAULTS)), which=(*range(8), *range(0, 4000, 333)))
    def spoil_store(self, fault: int, which: int) -> None:
        if not self._ranks.current:
            self._store.strike(FAULTS[fault], which)

    @rule(2, _has_storage, lane=range(3), seconds=(0, 11), wake=(0, 1, 1), rank=RANK)
    def hang_store(self, lane: int, seconds: int, wake: int, rank: int) -> None:
        """A call hangs, or those that hang answer, which may be long after they were given up."""
        for bed in self._driver.beds_of(rank):
            if wake:
                bed.shelf.workers.wake(seconds)
            else:
                bed.shelf.workers.hang(LANES[lane], seconds)

    @rule(
        1, _has_storage, lane=(0, 0, 1, 2), burst=range(5), seconds=(1, 4, 9), rank=RANK, **PROMPT
    )
    def slow_store(self, lane: int, burst: int, seconds: int, rank: int, **prompt: int) -> None:
        """Requests arrive at a store that takes `seconds` for each task, but never hangs. Their
        lookups wait past the timeout, or outlast their requests, on one rank or on all."""
        for older in range(burst):
            token = (prompt["token"] + older) % len(TOKENS)
            other = prompt | {"base": prompt["base"] + older, "token": token}
            self._driver.prefetch(*self._history.make(**other))
        for bed in self._driver.beds_of(rank):
            bed.shelf.workers.crawl(LANES[lane], burst + 1, seconds)
        self._driver.poll()

    @rule(0.5, lambda s: _has_storage(s) and s.owner == "own", seconds=(0, 1, 20))
    def wait_for_fetch(self, seconds: int) -> None:
        fetch = self._own.last_fetch
        require_equal(fetch.wait(seconds), fetch.ready, "wait", "what a fetch's wait returns")

    @rule(3, _has_storage, fault=range(2 * len(FAULTS)), which=ANY, **_TURN)
    def come_back_from_storage(self, fault: int, which: int, base: int, **options: int) -> None:
        """A recent request's next turn comes from the store. Half of the time a fault awaits it.

        Under `engine`, a third of these turns follow a time without storage.
        """
        if self.setup.owner == "engine" and which % 3 == 2:
            self._serve_without_storage(base, **options)
            if self._driver.spent:
                return
        prompt = self._start_reading(base, options["token"])
        if fault < len(FAULTS):
            self._store.ambush = FAULTS[fault], which
        self._driver.synchronize()
        self._serve_prompt(*prompt, which, **options)

    @rule(1, _has_storage, base=range(3), token=TOKEN)
    def flush_under_read(self, base: int, token: int) -> None:
        prompt = self._start_reading(base, token)
        for bed in self._driver.beds:  # A read that has not started would only be skipped.
            bed.shelf.workers.run("read", 8)
        self._driver.flush()
        self._driver.synchronize()
        self._driver.match(*prompt)

    @rule(1, _has_storage, base=range(3), space=range(1, len(namespaces(1)) + 1))
    def fetch_in_another_namespace(self, base: int, space: int) -> None:
        prompt = self._start_reading(base, 0, space)
        self._driver.synchronize()
        self._driver.match(*prompt)

    @rule(1, _has_storage, grow=ANY, **_TURN)
    def flush_under_write(self, grow: int, base: int, **options: int) -> None:
        driver = self._driver
        self._serve(self._next_turn(0, base, options["token"], grow), **options)
        self._advance_storage("write")
        driver.flush()
        self._start_reading(0, options["token"])
        driver.synchronize()
        self._serve(self._next_turn(0, 0, 0), **options)

    @rule(2, lambda s: _has_storage(s) and s.owner != "own", grow=ANY, **_TURN)
    def update_under_write(self, grow: int, base: int, **options: int) -> None:
        """The weights change just as the store says which objects of a save it lacks."""
        driver = self._driver
        self._serve(self._next_turn(0, base, options["token"], grow), **options)
        for tasks in (0, 8):
            driver.poll()
            for bed in driver.beds:
                bed.let_run("backup", 8, 0)
                bed.shelf.workers.run("write", tasks)
        self._server.update_weights(True, 0)
        prompt = self._start_reading(0, options["token"])
        driver.synchronize()
        driver.match(*prompt)

    @rule(3, lambda s: _has_storage(s) and s.ranks == 1, base=range(3), token=TOKEN)
    def answer_late(self, base: int, token: int) -> None:
        """A read hangs and is given up. When it answers, no byte of the host may change."""
        driver, workers = self._driver, self._driver.bed.shelf.workers
        self._start_reading(base, token)
        workers.hang("read", 11)
        driver.synchronize()
        before = driver.bed.host_contents()
        workers.wake()
        require(driver.bed.host_contents() == before, "bytes", "a late answer has reached the host")

    @rule(3, _has_storage, pages=range(1, 10), fault=(0, 2, 4, *range(7)), which=ANY, **STEP)
    def round_trip(self, pages: int, fault: int, which: int, **options: int) -> None:
        """A sound store gives back what a roomy cache has had. Each `fault` strikes its read."""
        driver, size = self._driver, self._driver.size
        tokens = [TOKENS[options["token"]]] * (pages * size + 1)
        self._release_all()
        driver.calm_storage()
        driver.synchronize()
        driver.calm_storage()
        self._forget()
        driver.on_any_rank(True)  # No rank is still calling the store.
        self._store.clear()
        driver.on_any_rank(True)
        before = driver.cache.stats()
        self._serve_prompt(tokens, Namespace(), size, **options)
        had = driver.expect(tokens, Namespace())[0].hit
        for _ in range(2):  # The store is faster than the backups.
            self._advance_storage("write", backups=0)
        driver.synchronize()
        self._forget()
        driver.prefetch(tokens, Namespace())
        self._store.ambush = (FAULTS[fault - 1], which) if fault else None
        driver.synchronize()
        after, hit = driver.cache.stats(), driver.expect(tokens, Namespace())[0].hit
        ample = 3 * (pages + self.setup.chunks) * raw_page_bytes(self.setup)
        roomy = self.setup.host_bytes >= ample
        dropped = after.storage_drops != before.storage_drops
        sound = not (fault or dropped or after.failed_copies != before.failed_copies)
        if roomy and sound and had == pages * size and not self.setup.geometry.states:
            least = had - (driver.internals.probe.slack + self.setup.bigrams) * size
            require(hit >= least, "hit", f"storage gave back {hit} of {had} tokens")
        self._serve_prompt(tokens, Namespace(), size, **options)

    @rule(1, lambda s: s.owner != "own", phase=range(4), hang=RARELY, grow=ANY, **_TURN)
    def delete_tenant(self, phase: int, hang: int, grow: int, base: int, **step: int) -> None:
        """A tenant is deleted while a request of its is written, is read, runs or is queued."""
        driver, tenant, stores = self._server, Namespace("x"), _has_storage(self.setup)
        tokens = self._history.make(base, 0, grow, step["token"], 0)[0]

        def serve(rounds: int = 3) -> None:
            driver.prefetch(tokens, tenant)
            self._serve_prompt(tokens, tenant, 0, **step)
            for _ in range(rounds * stores):  # A save asks, backs up and writes, each in a round.
                self._advance_storage("write")

        serve(rounds=1)
        if stores and phase == 1:
            driver.synchronize()
            self._forget()
            driver.prefetch(tokens, tenant)
            self._advance_storage("lookup")
        if stores and hang:
            driver.bed.shelf.workers.hang("write", 0)
        client = self._admit([*tokens, 0], tenant, grow) if phase > 1 else None
        if client and phase == 2:
            self._forward([client], **step)
        driver.delete_tenant("x", serve)
        if grow % 2:
            self._preempt(len(driver.clients) - 1, 0)
        for client in list(driver.clients):
            self._serve(client, **step)
        driver.prefetch(tokens, tenant)
        driver.synchronize()
        driver.match([*tokens, 0], tenant)

    def _serve_without_storage(self, base: int, **options: int) -> None:
        """Detach the storage, serve a request that must not use it, and attach it again."""
        driver, prompt = self._engine, self._history.make(base, 0, 2, options["token"], 0)
        self._release_all()
        if not driver.detach_storage():
            return
        driver.prefetch(*prompt)
        self._serve_prompt(*prompt, 0, **options)
        require_equal(driver.cache.capacity().storage_pending, 0, "leak", "detached storage's work")
        if self.setup.pipeline:  # Its stages cannot open a store together.
            driver.drain()
            driver.spent = True
        else:
            driver.cache.attach_storage()
            require(driver.cache.runtime.capacity().storage_on, "hit", "new storage stays off")

    def _start_reading(self, base: int, token: int, space: int = 0) -> tuple[list[int], Namespace]:
        prompt = self._history.make(base, 0, 2, token, space)
        self._driver.synchronize()
        self._forget()
        self._driver.prefetch(*prompt)
        self._advance_storage("lookup")
        return prompt

    def _advance_storage(self, lane: str, backups: int = 8) -> None:
        """Run the lane's tasks, and start what follows them."""
        self._driver.poll()
        for bed in self._driver.beds:
            bed.shelf.workers.run(lane, 8)
            bed.let_run("backup", backups, 0)
        self._driver.poll()

    def _forget(self) -> None:
        """Evict all that can go from both tiers."""
        if has_device_tier(self.setup):
            self._evict_all()
            self._driver.synchronize()
        self._driver.cache.evict_host(None)
