"""A server's queue of requests whose prompts are stored, on a clock that the test moves."""

import pytest
from stored import eventually, stored_cache, write
from support import prompt, serve

from hiradix._base.keys import Key, as_tokens
from hiradix._library.cache import context_of
from hiradix._planner.frontends.waiting import Patience, WaitingFetches

PROMPTS = [prompt(tag, 601) for tag in range(1, 13)]
TIMEOUT = 2


class Queue:
    def __init__(self, cache):
        self.cache, self._context = cache, context_of(cache)
        self._fetches = WaitingFetches(self._context.runtime.planner, Patience(32, TIMEOUT, 0))

    def arrive(self, *numbers, now=0):
        for n in numbers:
            self._context.call(self._fetches.arrive, n, Key(as_tokens(PROMPTS[n])), now)

    def must_wait(self, number, now):
        return self._context.call(self._fetches.must_wait, number, now)

    def leave(self, number, now):
        self._context.call(self._fetches.leave, number, now)

    def run(self, number, now):
        """Returns the hit, whose bytes are compared."""
        eventually(lambda: not self.must_wait(number, now))
        lease = self.cache.acquire(PROMPTS[number])
        self.leave(number, now)
        hit = serve(self.cache, PROMPTS[number]).hit
        lease.release()
        return hit

    def settle(self):
        planner = self._context.runtime.planner
        eventually(lambda: self._context.call(lambda: not planner.storage.jobs.in_flight))


@pytest.fixture
def queue(tmp_path):
    """Its host holds two and a half prompts."""
    size = write(tmp_path, *PROMPTS).storage_write_bytes // len(PROMPTS)
    with stored_cache(tmp_path, host=size * 5 // 2, full=640, swa=640) as cache:
        yield Queue(cache)
        cache.check()


def test_fetched_pages_stay_until_their_request_leaves(queue):
    queue.arrive(0)
    queue.settle()
    queue.cache.evict_host()
    assert queue.cache.match(PROMPTS[0]).hit == 600
    queue.leave(0, 0)
    queue.cache.evict_host()
    assert queue.cache.match(PROMPTS[0]).hit == 0


def test_a_line_that_moves_keeps_its_requests_waiting(queue):
    queue.arrive(*range(12))
    assert [queue.run(n, now=9 * TIMEOUT * n) for n in range(12)] == [600] * 12


def test_a_line_that_has_stopped_lets_its_requests_go(queue):
    queue.arrive(0, 1)
    queue.settle()
    assert queue.must_wait(1, 9 * TIMEOUT) and not queue.must_wait(1, 10 * TIMEOUT)
    queue.leave(0, 0), queue.leave(1, 0)


def test_a_slow_store_gets_one_timeout_for_the_whole_line(queue):
    def while_no_answer_is_taken_in():
        queue._fetches.arrive(0, Key(as_tokens(PROMPTS[0])), 0)
        queue._fetches.arrive(1, Key(as_tokens(PROMPTS[1])), 0)
        assert queue._fetches.must_wait(1, TIMEOUT / 2)
        queue._fetches.leave(0, TIMEOUT)
        assert not queue._fetches.must_wait(1, TIMEOUT)
        queue._fetches.leave(1, TIMEOUT)

    queue._context.call(while_no_answer_is_taken_in)


def test_a_hit_that_is_evicted_in_the_queue_is_fetched_again(queue):
    assert queue.cache.prefetch(PROMPTS[0]).wait(60)
    queue.arrive(0)
    queue.cache.evict_host()
    assert queue.cache.match(PROMPTS[0]).hit == 0
    queue.arrive(1)
    assert [queue.run(1, 0), queue.run(0, 0)] == [600, 600]
