"""What a scheduler asks and does: whether there is room, shorter hits, and preemption."""

import pytest
import recurrent
from recorded import requests_in
from support import Request, assert_idle, prompt, serve, small_cache

from hiradix import CacheFullError, Fit, InvalidArgumentError, Namespace
from hiradix.testing import ManualCopies

A, B = prompt(1, 30), prompt(2, 30)


def resume(request):
    old, request.prompt = request.lease, [*request.tokens, 0]
    request.lease = request.cache.acquire(request.prompt, chunk=request.chunk, resume=old)
    request.tokens = request.prompt[: request.lease.hit]
    old.release()  # As the end of its `with` block does.
    return request


@pytest.mark.parametrize(("most", "hit"), [(0, 0), (3, 0), (17, 16), (28, 28), (1 << 70, 28)])
def test_max_hit(most, hit):
    with small_cache(swa=64) as cache:
        serve(cache, A)
        assert cache.match(A, max_hit=most).hit == hit
        request = Request(cache, A, max_hit=most)
        request.prefill().lease.release()
        assert request.lease.hit == hit
        assert cache.capacity().device["full"].evictable == 28  # It is cached once.


def test_max_hit_ends_at_a_cached_state():
    with recurrent.state_cache() as cache:
        recurrent.serve(cache, A, chunk=12)
        assert recurrent.serve(cache, A, max_hit=23).hit == 12


@pytest.mark.parametrize("most", [-1, 2.0, "3", True])
def test_a_bad_max_hit_is_refused(most):
    with small_cache() as cache, pytest.raises(InvalidArgumentError, match="max_hit"):
        cache.acquire(A, max_hit=most)


def test_asking_for_a_request_evicts_and_counts_nothing():
    with small_cache(host=0) as cache:
        serve(cache, A)
        before = cache.capacity(), cache.stats()
        assert cache.can_acquire(prompt(3, 60), chunk=8) == Fit(True)
        assert not cache.can_acquire(prompt(3, 60)).ever
        assert (cache.capacity(), cache.stats()) == before
        with cache.acquire(prompt(4, 40), chunk=8):
            fit = cache.can_acquire(B, chunk=8)
            assert (bool(fit), fit.ever) == (False, True)
            with pytest.raises(CacheFullError, match=fit.reason):
                cache.acquire(B, chunk=8)


def test_an_answer_counts_for_what_can_ever_fit():
    with small_cache() as cache:
        assert cache.can_acquire(A, chunk=8, answer=34)
        fit = cache.can_acquire(A, chunk=8, answer=35)
        assert not fit.ever and "17 'full' pages" in fit.reason


def test_asking_for_a_step():
    with small_cache(swa=64) as cache:
        first, second = (Request(cache, tokens).prefill().lease for tokens in (A, B))
        cache.poll()
        before = cache.capacity()
        assert cache.can_prepare([(first, [1, 2]), (second, [1, 2])]) and cache.can_prepare([])
        fit = cache.can_prepare([(first, [1, 2, 3])])
        assert (fit.now, fit.ever) == (False, True)
        assert not cache.can_prepare([(first, [1] * 40)]).ever
        assert cache.capacity() == before
        second.preempt()
        assert cache.can_prepare([(first, [1, 2, 3])])


def test_a_lease_whose_restore_has_failed_never_fits():
    with small_cache(engine=(copies := ManualCopies())) as cache:
        serve(cache, A)
        cache.evict_device()
        cache.synchronize()
        with cache.acquire(A) as lease:
            copies.fail()
            fit = cache.can_prepare([(lease, A[28:])])
        assert not fit.ever and "restore failed" in fit.reason


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_a_preempted_request_resumes_from_the_host_and_counts_once(eviction, tmp_path, device):
    path = tmp_path / "trace.jsonl"
    with small_cache(device=device, eviction=eviction, record=path) as cache:
        request = Request(cache, A, chunk=8).prefill().decode(prompt(3, 11))
        request.lease.preempt()
        serve(cache, prompt(4, 60), chunk=8)
        assert (resume(request).lease.hit, request.lease.device_hit) == (40, 0)
        request.prefill().decode(prompt(5, 6)).lease.release()
        assert (cache.stats().requests, cache.stats().prompt_tokens) == (2, 90)
        assert_idle(cache)
    lengths = [(r["input_length"], r["output_length"]) for r in requests_in(path)]
    assert lengths == [(30, 18), (60, 0)]


@pytest.mark.parametrize(("end", "hit"), [("preempt", 28), ("release", 0)])
def test_what_it_resumes_from_outlasts_other_pages(end, hit):
    with small_cache(swa=64, host=0) as cache:
        serve(cache, B)
        getattr(Request(cache, A, keep=False).prefill().lease, end)()
        serve(cache, prompt(3, 36))
        assert cache.match(A).hit == hit


def test_a_preempted_request_resumes_from_its_last_state():
    with recurrent.state_cache() as cache:
        request = recurrent.Request(cache, A).prefill().decode(prompt(3, 11))
        request.lease.preempt()
        cache.evict_device()
        assert resume(request).prefill().lease.hit == 40


def test_only_a_preempted_lease_of_the_same_request_resumes():
    with small_cache() as cache, small_cache() as other:
        lease, foreign = cache.acquire(A), other.acquire(A)
        foreign.preempt()
        for wrong in (lease, foreign, 1):
            with pytest.raises(InvalidArgumentError, match="was preempted"):
                cache.acquire(A, resume=wrong)
        lease.preempt()
        for arguments in ((A[:9],), (A, Namespace("salt"))):
            with pytest.raises(InvalidArgumentError, match="resumes in its namespace"):
                cache.acquire(*arguments, resume=lease)
        assert_idle(cache)
