"""Requests that keep their pages while later ones arrive."""

import pytest
from replaying import small
from support import prompt

from hiradix import InvalidArgumentError
from hiradix.replay import Fleet, Replayer

SETTING = small(256, layers=(1, 0), page=16, host_memory=0, eviction="lru")
A, B, C = (prompt(tag, 112) for tag in range(3))


@pytest.mark.parametrize(("overlap", "hit"), [(0, 32), (2, 96)])
def test_a_running_request_is_not_evicted(overlap, hit):
    replayer = Replayer(SETTING)
    replayer.serve(A, overlap=overlap)
    replayer.serve(B)
    replayer.serve(C)
    assert replayer.serve(A) == hit


def test_it_ends_early_if_a_later_one_needs_its_pages():
    replayer = Replayer(SETTING)
    for tokens in (A, B, C):
        replayer.serve(tokens, overlap=1 << 62)
    assert (replayer.serve(B), replayer.finish()["never_fit_requests"]) == (96, 0)


@pytest.mark.parametrize(("overlap", "hit"), [(1, 144), (2, 128)])
def test_arrivals_at_other_replicas_count_too(overlap, hit):
    """The end of an answer enters the tree when its request ends."""
    fleet = Fleet(SETTING, replicas=2)
    fleet.serve(A, answer=B[:32], overlap=overlap)
    fleet.serve(C)
    assert fleet.serve([*A, *B[:32], 0]) == hit


def test_a_negative_overlap_is_refused():
    with pytest.raises(InvalidArgumentError, match="overlap"):
        Replayer(SETTING).serve(A, overlap=-1)
