"""What was admitted can finish its prompt."""

import contextlib
import random

import pytest
from support import Request, assert_idle, forward, prompt, serve, small_cache, small_layout

from hiradix import CacheFullError, NeverFitsError


@pytest.mark.parametrize("shared", [0, 60])
@pytest.mark.parametrize("seed", range(3))
def test_long_prompts_never_wait_for_each_other(seed, shared):
    cache, draw = (
        small_cache(small_layout((None, 32)), full=4096, swa=160, host=0),
        random.Random(seed),
    )
    waiting = [prompt(0, shared) + prompt(tag, draw.randint(1, 130)) for tag in range(1, 17)]
    running, most = [], 0
    while waiting or running:
        with contextlib.suppress(CacheFullError):
            while waiting:
                running.append(Request(cache, waiting[0], chunk=draw.choice([7, 16, 32])))
                waiting.pop(0)
        most = max(most, len(running))
        # Any of them together, in steps of any size up to the chunk, are never refused.
        chosen = draw.sample(running, draw.randint(1, len(running)))
        forward(cache, [(r, r.next_chunk()[: draw.choice([5, 32, 32])]) for r in chosen])
        for request in [r for r in running if not r.next_chunk()]:
            request.lease.release()
            running.remove(request)
    assert most > 2
    assert_idle(cache)


def test_an_answer_leaves_the_pages_that_a_prompt_was_promised():
    cache = small_cache(small_layout((None, 32)), full=1024, swa=64, host=0)
    answer = Request(cache, prompt(1, 4)).prefill()
    long = Request(cache, prompt(2, 200), chunk=8)
    with pytest.raises(CacheFullError):
        answer.decode(range(32))
    assert answer.lease.length == 20
    long.prefill().lease.release()
    answer.decode(range(32)).lease.release()
    assert_idle(cache)


@pytest.mark.parametrize("twins", [1, 2])
def test_an_answer_fits_a_pool_of_one_window_and_a_page(twins):
    cache = small_cache(small_layout((None, 128)), full=1024, swa=128 + 4 * twins, host=0)
    tokens = prompt(1, 141)
    serve(cache, tokens, chunk=1)
    requests = [Request(cache, tokens, chunk=1).prefill() for _ in range(twins)]
    for token in range(3 if twins > 1 else 80):
        forward(cache, [(request, [token]) for request in requests])
    with pytest.raises(NeverFitsError):
        cache.prepare([(requests[0].lease, [0] * 16)])
    for request in requests:
        request.lease.release()
    assert_idle(cache)
