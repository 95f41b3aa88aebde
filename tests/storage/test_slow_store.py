"""A store that answers every call, but more slowly than requests come. The tests move its clock."""

import pickle

import pytest
from stored import A, B
from support import assert_idle, prompt, serve, small_cache

from hiradix._base.keys import Key, as_tokens
from hiradix._planner.frontends.waiting import Patience, WaitingFetches
from hiradix._planner.storage_tier import fetches
from hiradix.testing import LAYOUTS, Machine, Setup
from hiradix.testing._setups import OWNERS
from hiradix.testing._store import FaultyStore, Shelf

TIMEOUT = 10


class Rig:
    """A cache whose store has A and B, and a server's queue in front of it."""

    def __init__(self):
        shelf = Shelf(FaultyStore())
        sizes = {"full": 2048, "swa": 2048, "host": "4MiB"}
        with small_cache(storage=shelf.storage(64), **sizes) as cache:
            serve(cache, A)
            serve(cache, B)
        self.cache = small_cache(storage=shelf.storage(64), **sizes)
        self.store, self.workers = shelf.store, shelf.workers
        runtime = self.cache._context.runtime
        # As under vLLM, the executor gets only a copy of each plan.
        submit = runtime.storage.submit
        runtime.planner.storage.jobs._submit = lambda plan: submit(pickle.loads(pickle.dumps(plan)))
        self.queue = WaitingFetches(runtime.planner, Patience())

    def arrive(self, name, tokens):
        self.queue.arrive(name, Key(as_tokens(tokens)), now=0.0)

    def leave(self, name):
        self.queue.leave(name, now=0.0)

    def crawl(self, lane, tasks, seconds=0):
        self.workers.crawl(lane, tasks, seconds)
        self.cache.poll()

    def calls_of(self, method):
        calls, real = [], getattr(self.store, method)
        setattr(self.store, method, lambda *given: calls.append(given) or real(*given))
        return calls

    @property
    def pending(self):
        return self.cache.capacity().storage_pending


@pytest.fixture
def rig():
    rig = Rig()
    with rig.cache:
        yield rig
        assert_idle(rig.cache)
        assert rig.pending == 0


def test_a_lookup_that_has_queued_past_the_timeout_is_given_up_counted_and_logged(rig, caplog):
    first, second = rig.cache.prefetch(A), rig.cache.prefetch(B)
    rig.crawl("lookup", 2, 0.6 * TIMEOUT)
    assert second.ready and first.wait()
    assert [rig.cache.match(tokens).hit for tokens in (A, B)] == [600, 0]
    assert rig.cache.stats().storage_errors == 1
    assert "too slow" in caplog.text
    assert rig.cache.prefetch(B).wait() and rig.cache.match(B).hit == 600


def test_a_burst_that_the_store_answers_within_the_timeout_loses_nothing(rig):
    for tag in range(3, 2000):  # A server's own queue is their only bound.
        rig.arrive(tag, prompt(tag, 9))
    rig.arrive("last", A)
    rig.crawl("lookup", 2000, 0.9 * TIMEOUT / 2000)
    rig.cache.synchronize()
    assert rig.cache.match(A).hit == 600
    rig.leave("last")
    assert rig.cache.stats().storage_errors == rig.cache.stats().storage_drops == 0


def test_under_lasting_overload_the_queue_stays_short_and_lookups_are_in_time(rig):
    """Twenty requests come each second, and leave after two. The store manages five lookups."""
    calls, answered = rig.calls_of("exists"), []
    for tick in range(150):
        for name in range(4 * tick, 4 * tick + 4):
            rig.arrive(name, prompt(3 + name, 9))
            rig.leave(name - 40)
        rig.workers.wake(0.2)
        before, queue = len(calls), rig.cache._context.runtime.storage._lanes["lookup"].queue
        while len(calls) == before:  # Only a call of the store takes time.
            name = queue[0].plan.id - 1
            rig.crawl("lookup", 1)
        answered.append(4 * tick - name)
        assert rig.pending <= 2 * 44
    # They are answered within a second of their arrival, not just as they leave.
    assert answered[40] > 30 and max(answered[60:]) < 20


def test_the_store_is_not_asked_for_a_request_that_has_left(rig):
    calls = rig.calls_of("exists")
    rig.arrive("a", A)
    rig.leave("a")
    rig.crawl("lookup", 1)
    assert (calls, rig.pending, rig.cache.stats().storage_errors) == ([], 0, 0)


def test_a_read_is_skipped_for_a_request_that_has_left_but_not_for_one_that_waits(rig):
    calls = rig.calls_of("get")
    rig.arrive("leaves", A)
    rig.arrive("stays", A)
    rig.crawl("lookup", 2)
    rig.leave("leaves")
    rig.workers.run("read", 8)
    assert not calls
    rig.cache.synchronize()
    assert serve(rig.cache, A).storage_hit == 600
    rig.leave("stays")


def test_a_prefetch_ends_once_its_prompt_has_been_computed(rig):
    ours, longer = rig.cache.prefetch(A[:301]), rig.cache.prefetch(A)
    alike = rig.cache.prefetch([7, *A[1:301]])
    serve(rig.cache, A[:301])
    assert (ours.ready, longer.ready, alike.ready) == (True, False, False)


@pytest.mark.parametrize("queued", [False, True])
def test_what_no_queued_request_waits_for_has_a_bound(rig, monkeypatch, queued):
    monkeypatch.setattr(fetches, "_MOST_UNAWAITED", 8)
    for tag in range(3, 33):
        if queued:
            rig.arrive(tag, prompt(tag, 9))
            rig.leave(tag)
        else:
            rig.cache.prefetch(prompt(tag, 9))
    assert rig.pending <= 2 * 8 and rig.cache.stats().storage_drops == 30 - 8
    rig.crawl("lookup", 8)
    assert rig.cache.prefetch(A).wait() and rig.cache.match(A).hit == 600


@pytest.mark.parametrize("owner", OWNERS)
def test_ranks_decide_alike_when_only_one_gives_a_lookup_up(owner):
    setup = Setup(LAYOUTS["hybrid"], (40, 40), 1 << 15, owner=owner, ranks=2, span=2)
    with Machine(setup) as machine:  # It compares the ranks after each rule.
        machine.slow_store(burst=3, seconds=9, rank=2, grow=33)
        machine.poll(wait=2)
        assert machine._driver.cache.stats().storage_errors == 2
