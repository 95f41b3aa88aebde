"""Requests that wait while earlier ones are admitted."""

from dataclasses import replace

import pytest
from recorded import replayed, requests_in
from replaying import small
from support import prompt, serve, small_cache, small_layout
from trace_files import write_lines

from hiradix import InvalidArgumentError, Media, Namespace
from hiradix.replay import Fleet, Replayer, Trace, TraceError

SETTING = small(256, layers=(1, 0), page=16, host_memory=0)
A, B, C = (prompt(tag, 112) for tag in range(3))
HEADER = {"hiradix_trace": 1, "block_size": 4}

text_and_bytes = pytest.mark.parametrize(
    ("text", "binary"),
    [
        (Namespace("acme"), Namespace(b"acme")),
        (Namespace(adapter="sql"), Namespace(adapter=b"sql")),
        (Namespace(media=[Media(3, "map")]), Namespace(media=[Media(3, b"map")])),
    ],
)


def line(order, **more):
    lengths = {"input_length": order + 1, "output_length": 0}
    return {"order": order, **lengths, "hash_ids": [7] * ((order + 1) // 4), **more}


def events(path, **options):
    with Trace(path, **options) as trace:
        return [(len(e.prompt) - 1, e.waiting, e.flush) for e in trace.entries(waiting=True)]


@pytest.mark.parametrize("eviction", ["lru", "learned"])
@pytest.mark.parametrize("cache", [Replayer, Fleet])
@pytest.mark.parametrize(("waits", "hit"), [(False, 32), (True, 96)])
def test_a_waiting_request_keeps_its_prefix(eviction, cache, waits, hit):
    replayer = cache(replace(SETTING, eviction=eviction))
    replayer.serve(A)
    replayer.serve(B)
    if waits:
        replayer.expect(A)
    replayer.serve(C)
    assert replayer.serve(A) == hit


def test_a_fleet_serves_a_request_where_it_has_waited():
    fleet = Fleet(SETTING, replicas=3)
    for tokens in (A, B, C, A, B, C):
        fleet.expect(tokens)
    assert [fleet.serve(tokens) for tokens in (A, B, C, C, B, A)] == [0, 0, 0, 96, 96, 96]
    assert fleet.serve(B) == 0  # It has not waited, and the turn is the first replica's.
    assert fleet.finish()["requests_by_replica"] == [3, 2, 2]


@text_and_bytes
def test_a_fleet_does_not_give_a_request_the_place_of_one_in_another_namespace(text, binary):
    fleet = Fleet(SETTING, replicas=3)
    fleet.expect(A, text)
    fleet.serve(A, binary)
    assert fleet.finish()["requests_by_replica"] == [0, 1, 0]


@text_and_bytes
def test_a_recorded_wait_belongs_to_the_namespace_that_began_it(text, binary, tmp_path):
    with small_cache(record=(path := tmp_path / "t.jsonl")) as cache:
        cache.prefetch(A[:12], text)
        for namespace in (None, binary, None, text):
            cache.acquire(A[:12], namespace).release()
    assert [request.get("waited") for request in requests_in(path)] == [None, None, None, 3]


@pytest.mark.parametrize("cache", [Replayer, Fleet])
def test_an_empty_prompt_cannot_wait(cache):
    with pytest.raises(InvalidArgumentError, match="empty"):
        cache(SETTING).expect([])


def test_an_arrival_has_its_place_among_admissions_flushes_and_runs(tmp_path):
    first_run = [line(3, waited=3), line(0), {"order": 1, "flush": True}, line(2, waited=1)]
    path = write_lines(tmp_path / "t.jsonl", [HEADER, *first_run, HEADER, line(1, waited=1)])
    first = [(3, True, False), (0, False, False), (2, True, False), (2, False, True)]
    assert events(path) == [*first, (3, False, False), (1, True, True), (1, False, False)]
    assert events(path, limit=2) == first[1:]
    with Trace(path) as trace:
        assert [entry.flush for entry in trace.entries()] == [False, True, False, True]


@pytest.mark.parametrize("waited", [-1, 3, 0.5, "long"])
def test_a_wait_that_cannot_be_is_refused(waited, tmp_path):
    with pytest.raises(TraceError, match=r"2.*waited must be"):
        Trace(write_lines(tmp_path / "t.jsonl", [HEADER, line(2, waited=waited)]))


def test_a_recorded_wait_begins_with_the_first_prefetch_and_saves_the_same_hit(tmp_path):
    a, b, c = (tokens[:28] for tokens in (A, B, C))
    path = tmp_path / "t.jsonl"
    with small_cache(small_layout([None]), host=0, eviction="lru", record=path) as cache:
        serve(cache, a)
        cache.prefetch(a, Namespace("another"))
        serve(cache, b)
        cache.prefetch(a)
        serve(cache, c)
        cache.prefetch(a)
        serve(cache, a)
        serve(cache, a)
    assert [request.get("waited") for request in requests_in(path)] == [None, None, None, 1, None]
    assert replayed(path)["hits"]["device"] == cache.stats().hit_device == 48
