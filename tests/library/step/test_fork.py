"""A lease that branches. Every step compares all the bytes that it reads."""

import copy

import pytest
import recurrent
import torch
from support import (
    Request,
    assert_idle,
    copy_streams,
    forward,
    new_rows,
    odd_layout,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    stall,
)

from hiradix import CacheFullError, ClosedError, InvalidArgumentError

A = prompt(1, 14)


def fork(request):
    other = copy.copy(request)
    other.lease, other.tokens = request.lease.fork(), request.tokens.copy()
    assert other.lease.length == len(other.tokens)
    return other


@pytest.mark.parametrize("decoded", [0, 2, 21])
@pytest.mark.parametrize("verify", ["off", "raise"])
def test_both_go_on_and_are_cached(decoded, verify, device):
    with small_cache(odd_layout(4), full=128, swa=128, device=device, verify=verify) as cache:
        serve(cache, A[:9])
        first = Request(cache, A).prefill().decode(prompt(2, decoded))
        second = fork(first)
        for tokens in zip(prompt(3, 7), prompt(4, 7), strict=True):
            forward(cache, [(first, [tokens[0]]), (second, [tokens[1]])])
        first.lease.release()
        second.decode(prompt(5, 9)).lease.release()
        overwrite_pools(cache)
        for request in (first, second):
            assert serve(cache, [*request.tokens, 0]).hit == len(request.tokens) // 4 * 4
        assert cache.stats().requests == 4
        assert_idle(cache)


def test_beams_take_a_page_each():
    with small_cache(full=64, swa=64) as cache:
        first = Request(cache, prompt(1, 30)).prefill().decode(prompt(2, 11))
        beams = [fork(first) for _ in range(5)]
        assert cache.capacity().device["full"].held == 64
        before = cache.capacity()
        with pytest.raises(CacheFullError, match="'full' pages"):
            first.lease.fork()
        assert cache.capacity() == before
        forward(cache, [(beam, [tag]) for tag, beam in enumerate([first, *beams])])


def test_a_fork_can_finish_the_prompt():
    with small_cache(full=128, swa=64) as cache:
        first = Request(cache, prompt(1, 30), chunk=6)
        forward(cache, [(first, first.next_chunk())])
        second = fork(first)
        first.lease.release()
        second.prefill().decode([1, 2]).lease.release()
        assert serve(cache, [*second.tokens, 0]).hit == 32
        assert_idle(cache)


@pytest.mark.parametrize("steps", ["none", "prompt", "answer"])
def test_each_has_its_own_state(steps, device):
    with recurrent.state_cache(device=device, verify="raise") as cache:
        recurrent.serve(cache, A)
        cache.evict_device()
        first = recurrent.Request(cache, A)
        if steps != "none":
            first.prefill().decode(prompt(2, 2 * (steps == "answer")))
        second = fork(first)
        for tag, request in enumerate((first, second), 3):
            request.prefill().decode(prompt(tag, 7)).lease.release()
        assert recurrent.serve(cache, [*second.tokens, 0]).hit == 20
        assert_idle(cache)


def test_what_follows_a_flush_is_not_hit():
    with small_cache() as cache:
        first = Request(cache, A).prefill()
        cache.flush()
        fork(first).decode(prompt(2, 6)).lease.release()
        first.lease.release()
        assert cache.match([*A, *prompt(2, 7)]).hit == 0
        assert_idle(cache)


def test_refusals():
    with small_cache() as cache:
        lease = cache.acquire(A)
        cache.prepare([(lease, A)])
        with pytest.raises(InvalidArgumentError, match="open step"):
            lease.fork()
        lease.release()
        with pytest.raises(ClosedError):
            lease.fork()
        assert_idle(cache)


@pytest.mark.gpu
def test_the_copy_follows_a_backup_of_its_target_and_a_step_on_another_stream():
    with small_cache(full=32, swa=32, device="cuda") as cache:
        first = Request(cache, A)
        stall(*copy_streams(cache, "backup"))
        serve(cache, old := prompt(2, 16))
        with torch.cuda.stream(side := torch.cuda.Stream()):
            step = cache.prepare([(first.lease, A)])
            rows = {layer: new_rows(cache, [(first, A)], layer) for layer in cache.layout.layers}
            stall(side)
            for layer, tensors in rows.items():
                step.write(layer, *tensors)
            step.commit()
        first.tokens += A
        fork(first).decode([1]).lease.release()
        first.lease.release()
        overwrite_pools(cache)
        assert serve(cache, [*old, 0]).hit == 16
