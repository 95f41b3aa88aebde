"""A search finds the last end that is whole, in few calls and with few questions."""

import random

import pytest
from stored import fetch_and_serve, names, opened, stored_cache, write
from support import assert_idle, prompt, small_layout

from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, as_tokens
from hiradix._base.layout import FULL
from hiradix._base.plans.objects import Chain
from hiradix._base.plans.storage import Search
from hiradix._storage.search import last_end

WINDOWS = {"full only": (None,), "hybrid": (None, 8), "wide window": (None, 100), "no full": (40,)}


def chain_of(windows, pages, span, page_size=4):
    geometry = Geometry(small_layout(windows, page_size=page_size))
    return Chain(Key(as_tokens(range(pages * page_size))), geometry, span, pages)


def saved(chain, *ends):
    return {item for end in ends for item in (*chain.objects(end), chain.mark(end))}


def search(chain, store, limit, *, sample):
    """The end, and the size of each call that asked something."""
    calls = []

    def exists(objects):
        calls.append(len(objects))
        return [item in store for item in objects]

    end = last_end(Search(0, chain, 0, 0, 1, limit), exists, sample=sample)
    return end, [*filter(None, calls)]


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("kind", WINDOWS)
def test_after_at_most_one_failed_read_it_has_the_last_whole_end(kind, sample):
    chain, overlooked = chain_of(WINDOWS[kind], 200, 4), 0
    for draw in map(random.Random, range(150)):
        store = saved(chain, *draw.sample(range(1, 201), draw.randrange(1, 5)))
        holes = sorted(item for item in store if item.pages)
        store -= set(draw.choices(holes, k=draw.randrange(4)))
        limit = draw.randrange(1, 201)
        whole = [end for end in range(1, limit + 1) if store.issuperset(chain.objects(end))]
        marked = [end for end in whole if chain.mark(end) in store or kind == "full only"]
        end, _ = search(chain, store, limit, sample=sample)
        if holes := [item for item in chain.objects(end) if item not in store]:
            assert sample and holes[0].component == FULL
            end, _ = search(chain, store, holes[0].end - 1, sample=sample)
            overlooked += 1
        assert end == max(marked, default=0)
    assert bool(overlooked) == (sample and kind != "no full")


@pytest.mark.parametrize("kind", ["full only", "hybrid"])
@pytest.mark.parametrize(
    ("stored", "most_calls", "most_names"), [(0, 2, 13), (2048, 4, 24), (1999, 5, 48), (700, 5, 48)]
)
def test_a_prompt_of_128_spans_takes_few_questions(kind, stored, most_calls, most_names):
    chain = chain_of(WINDOWS[kind], 2048, 16, page_size=16)
    end, calls = search(chain, saved(chain, stored) if stored else (), 2048, sample=True)
    assert end == stored
    assert len(calls) <= most_calls and sum(calls) <= most_names


def test_an_end_far_before_the_last_span_is_found_in_a_few_calls():
    chain = chain_of(WINDOWS["hybrid"], 2048, 16, page_size=16)
    store = saved(chain, 35) | set(chain.cut(FULL, range(2048)))
    end, calls = search(chain, store, 2048, sample=True)
    assert end == 35 and len(calls) <= 7


@pytest.mark.parametrize(("windows", "hit"), [((None,), 6 * 256), ((None, 8), 1300)])
def test_a_cache_gets_the_longest_hit_before_holes_that_its_lookup_skips(url, windows, hit):
    tokens = prompt(1, 16 * 256 + 1)
    options = {"layout": small_layout(windows), "full": 8192, "swa": 8192}
    write(url, tokens[:1301], tokens, **options)
    with stored_cache(url, **options) as cache, opened(url) as store:
        spans = names(cache, tokens, FULL)
        store.delete([spans[6], spans[8], spans[13]])
        assert fetch_and_serve(cache, tokens) == hit
        assert_idle(cache)
        assert all(store.exists(spans))
