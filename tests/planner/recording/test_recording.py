"""What a trace says, and what it does not."""

import time
from pathlib import Path

import numpy as np
import pytest
from recorded import lines, replayed, requests_in
from support import commit_unwritten, packable_layout, prompt, serve, small_cache, small_layout

from hiradix import Media, Namespace, NeverFitsError
from hiradix._base.keys import Key
from hiradix._base.plans.host_pages import Sharers, arena_shape, shared
from hiradix._planner.recording.blocks import BlockIds
from hiradix._planner.recording.setting import describe

VERSION_1 = Path(__file__).with_name("version_1.jsonl")
A = prompt(1, 16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def without_chance(path):
    """Its lines without their times, and with each id numbered by its first use."""
    numbers, found = {}, lines(path)
    for line in (line for line in found if "hash_ids" in line):
        line["timestamp"] = type(line["timestamp"])
        line["hash_ids"] = [numbers.setdefault(id_, len(numbers)) for id_ in line["hash_ids"]]
    return found


def test_version_1_is_still_read():
    result = replayed(VERSION_1)
    assert (result["requests"], result["prompt_tokens"]) == (5, 49)
    assert result["hits"]["device"] == 12
    assert (result["device_tokens"], result["host_bytes"]) == ({"full": 64, "swa": 32}, 1 << 20)


def test_version_1_is_still_written(path):
    with small_cache(record=path) as cache:
        with cache.acquire(A[:10]) as lease:
            cache.prefetch(A[:15])
            cache.acquire(A[:6], Namespace("salt"), priority=2, keep=False).release()
            commit_unwritten(cache, lease, A[:13])
        cache.acquire(A[:15]).release()
        cache.flush()
        serve(cache, A[:9])
    with small_cache(record=str(path)) as cache:  # With another key.
        serve(cache, A[:9])
    assert without_chance(path) == without_chance(VERSION_1)


def test_the_time_is_that_of_the_admission_in_milliseconds(path):
    with small_cache(record=path) as cache:
        before = time.time()
        with cache.acquire(A):
            after = time.time()
            time.sleep(0.05)
    assert before - 0.01 < requests_in(path)[0]["timestamp"] / 1000 < after + 0.01


def test_ids_cover_the_namespace_and_media_from_their_block_on(path):
    cat, dog, moved = ([Media(*media)] for media in ((5, "cat"), (5, "dog"), (6, "cat")))
    spaces = [Namespace("x"), Namespace(b"x"), Namespace(None, "x"), Namespace("\ud800")]
    spaces += [Namespace(media=media) for media in (cat, dog, moved, ())]
    with small_cache(record=path) as cache:
        for namespace in spaces * 2:
            cache.acquire(A, namespace).release()
    ids = np.array([request["hash_ids"] for request in requests_in(path)])
    assert [len(set(column)) for column in ids.T] == [5, 8, 8, 8]
    assert 1 << 58 < ids.max() < 1 << 62


def test_a_key_that_looks_ahead_has_the_ids_of_its_sequence():
    blocks, namespace = BlockIds(4), Namespace(media=[Media(0, "cat"), Media(8, "dog")])
    plain, ahead = (Key(np.array(A), namespace, lookahead) for lookahead in range(2))
    assert blocks.ids(ahead, 16) == blocks.ids(plain, 16)


def test_the_caller_may_change_its_prompt_after_a_hit(path):
    with small_cache(record=path) as cache:
        serve(cache, A)
        with cache.acquire(given := np.array(A)) as lease:
            given[:] = 7
    first, second = requests_in(path)
    assert lease.hit and first["hash_ids"] == second["hash_ids"]


def test_what_is_not_admitted_is_not_recorded_and_what_runs_at_the_close_is(path):
    with small_cache(record=path) as cache:
        cache.match(A)
        with pytest.raises(NeverFitsError):
            cache.acquire(prompt(2, 1000))
        running = cache.acquire(A, chunk=6)
    running.release()
    header, line = lines(path)
    assert (header["setting"]["chunk"], line["order"], line["input_length"]) == (6, 0, 16)


@pytest.mark.parametrize(("page", "block"), [(1, 4), (3, 6), (16, 16)])
def test_a_block_is_a_page_or_a_few_tiny_ones(page, block, path):
    with small_cache(small_layout(page_size=page), record=path) as cache:
        serve(cache, A)
    header, line = lines(path)
    assert (header["block_size"], len(line["hash_ids"])) == (block, 16 // block)
    result = replayed(path)
    assert result["page_size"] == block
    assert 0 <= result["device_tokens"]["full"] - 64 < block


def test_the_replay_packs_if_the_cache_did(path):
    with small_cache(packable_layout(), pack=True, record=path) as cache:
        serve(cache, A)
    assert replayed(path)["packed"]


@pytest.mark.parametrize(("sharers", "copies"), [(1, 4), (2, 2)])
def test_bytes_are_those_of_all_ranks_and_what_they_share_counts_once(sharers, copies):
    layout = shared(small_layout([None]), Sharers(sharers))
    shape = arena_shape(layout, 1 << 20)
    setting = describe("library", layout, [8], shape, ranks=4, chunk=64, pack=False, eviction="lru")
    assert setting["host_bytes"] == 4 << 20
    assert setting["components"][0]["page_bytes"] == copies * layout.page_bytes[0]
