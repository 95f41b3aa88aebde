"""Tokens whose ids come with the commit."""

import numpy as np
import pytest
import torch
from support import Request, assert_idle, assert_reads, prompt, serve, small_cache, write_all

from hiradix import PLACEHOLDER, InvalidArgumentError

A, ANSWER = prompt(1, 14), prompt(2, 18)


def run(cache, batch, given):
    """A step that is prepared with `given`, and computed from the batch's real tokens."""
    step = cache.prepare([(r.lease, ids) for (r, _), ids in zip(batch, given, strict=True)])
    write_all(cache, step, batch)
    assert_reads(cache, step, batch)
    return step


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
@pytest.mark.parametrize("placeholder", [PLACEHOLDER, 0])
def test_an_answer_is_cached_under_its_real_ids(placeholder, container, device):
    with small_cache(device=device, verify="raise") as cache:
        request = Request(cache, A).prefill()
        for token in ANSWER:
            run(cache, [(request, [token])], [[placeholder]]).commit(tokens=container([[token]]))
            request.tokens.append(token)
        request.lease.release()
        assert cache.match(A + [0] * 19).hit == 12
        assert serve(cache, [*A, *ANSWER, 0]).hit == 32
        assert_idle(cache)


def test_a_prefill_in_the_same_step_keeps_its_ids():
    with small_cache() as cache:
        decoding, new = Request(cache, A).prefill(), Request(cache, other := prompt(3, 9))
        step = run(cache, [(new, other), (decoding, ANSWER[:2])], [other, [PLACEHOLDER] * 2])
        assert step.tokens.tolist() == [*other, -1, -1]
        step.commit(tokens=[None, ANSWER[:2]])
        for request in (decoding, new):
            request.lease.release()
        assert [serve(cache, [*ids, 0]).hit for ids in (other, A + ANSWER[:2])] == [8, 16]


def test_the_accepted_path_of_a_tree_is_cached():
    with small_cache() as cache:
        request, nodes, path = Request(cache, A[:13]).prefill(), [10, 20, 30, 21, 31], [10, 30, 31]
        step = run(cache, [(request, [*path, 0, 0])], [nodes])  # As after moving the path's KV.
        step.commit([3], tokens=[path])
        request.lease.release()
        assert cache.match([*A[:13], *nodes]).hit == 12
        assert serve(cache, [*A[:13], *path, 0]).hit == 16


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        (None, "lease 0 of the step would keep a placeholder"),
        ([None], "would keep a placeholder"),
        ([[A[12], A[13], PLACEHOLDER]], "would keep a placeholder"),
        ([[A[12], A[13], -2]], "negative"),
        ([[A[12], A[13], 0.5]], "integers"),
        ([[A[12], 0, 7]], "must go on with prompt"),
        ([[7]], "keeps 3 tokens, but is given 1"),
        ([7], "a sequence of ids"),
        ([], "each of 1 leases"),
        (7, "a sequence of ids"),
    ],
)
def test_a_refused_commit_leaves_the_step_open(tokens, cause):
    with small_cache() as cache:
        serve(cache, A)
        request, real = Request(cache, A), [*A[12:], 7]
        step = run(cache, [(request, real)], [[*A[12:], PLACEHOLDER]])
        with pytest.raises(InvalidArgumentError, match=cause):
            step.commit(tokens=tokens)
        step.commit(tokens=[real])
        assert request.lease.length == 15


def test_placeholders_that_are_not_kept_need_no_ids():
    with small_cache() as cache:
        first, second = (Request(cache, prompt(tag, 6)).prefill() for tag in (1, 2))
        step = run(cache, [(first, [7, 8]), (second, [9])], [[7, PLACEHOLDER], [PLACEHOLDER]])
        second.lease.release()
        step.commit([1, 1])
        assert (first.lease.length, second.lease.length) == (7, 6)


def test_a_prompt_has_no_placeholders():
    with small_cache() as cache, cache.acquire(A) as lease:
        with pytest.raises(InvalidArgumentError, match="negative"):
            cache.acquire([1, PLACEHOLDER])
        with pytest.raises(InvalidArgumentError, match="negative"):
            cache.prepare([(lease, [PLACEHOLDER])])
