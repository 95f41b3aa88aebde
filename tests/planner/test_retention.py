"""Which windows survive pressure, and the hints that steer eviction."""

import numpy as np
import pytest
from support import assert_idle, commit_unwritten, prompt, serve, small_cache, small_layout

from hiradix import InvalidArgumentError, Layout
from hiradix._base.keys import Key
from hiradix._base.plans.copies import ArenaShape, CopyResult
from hiradix._planner.device_pages import OwnPages
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.planner import Planner
from hiradix._planner.request import PageTables, Request

PAGE_BYTES = 256


def run(cache, tokens, generate=(), chunk=16, **hints):
    """A request that writes no KV. Returns its hit."""
    with cache.acquire(tokens, chunk=chunk, **hints) as lease:
        while lease.length < len(tokens):
            commit_unwritten(cache, lease, tokens[lease.length :][:chunk])
        for token in generate:
            commit_unwritten(cache, lease, [token])
    return lease.hit


def flood_swa(cache):
    """One long prompt that passes through every free or spare SWA page."""
    run(cache, prompt(99, 2 * cache.capacity().device["swa"].total))


def hits(cache, tokens, lengths):
    return [cache.match([*tokens[:n], 0]).hit for n in lengths]


def test_mid_prompt_windows_stay_while_memory_is_free_and_go_first():
    cache, tokens, answer = small_cache(full=1024, swa=128, host=0), prompt(1, 60), prompt(2, 40)
    run(cache, tokens, answer, chunk=64)
    assert hits(cache, tokens + answer, (20, 60, 80, 100)) == [20, 60, 80, 100]
    flood_swa(cache)
    assert hits(cache, tokens + answer, (20, 60, 80, 100)) == [0, 60, 60, 100]


def test_the_end_of_a_chunk_outlasts_other_mid_prompt_swa():
    cache, tokens = small_cache(full=1024, swa=96, host=0), prompt(1, 160)
    run(cache, tokens, chunk=32)
    assert hits(cache, tokens, (28, 32, 60, 64)) == [0, 32, 32, 64]


def test_a_branch_is_remembered_after_its_path_was_evicted():
    cache, shared = small_cache(full=512, swa=64, host=0), prompt(1, 20)
    run(cache, shared + prompt(2, 60))
    cache.evict_device()
    assert run(cache, shared + prompt(3, 60)) == 0
    assert cache.stats().miss_evicted == 20
    flood_swa(cache)
    assert run(cache, shared + prompt(4, 60)) == 20


def test_full_pages_that_no_window_serves_are_freed():
    cache, tokens = small_cache(full=256, swa=64, host=0), prompt(1, 100)
    run(cache, tokens)
    run(cache, tokens[:21])
    while hits(cache, tokens, (100,)) == [100]:
        cache.evict_device(4, "swa")
    cache.evict_device(8, "swa")
    assert hits(cache, tokens, (100,)) == [20]
    assert cache.capacity().device["full"].evictable == 20


def test_under_host_pressure_only_a_reserve_is_in_both_tiers():
    cache = small_cache(small_layout([None]), full=256, host=128 * PAGE_BYTES)
    for tag in range(100):
        run(cache, prompt(tag, 16))
    cached = sum(hits(cache, prompt(tag, 16), (16,))[0] for tag in range(100))
    assert cached >= 256 + 512 - 256 // 4 - 16


class Engine:
    """The pools and the order of calls of an SGLang server with overlap scheduling."""

    def __init__(self, size, chunk):
        self.size, self.started, self.computing, self.running = size, [], [], []
        layout = Layout.for_attention(
            [None, 1024], kv_heads=4, head_dim=256, dtype="bfloat16", page_size=size
        )
        self.pages = OwnPages([57344 // size, 50176 // size])
        shape = ArenaShape.for_budget(2 * 107520 // size * layout.page_bytes[0])
        self.owner, self.tags = EngineOwner(self.pages, chunk), iter(range(10_000))
        self.planner = Planner(layout, self.owner, shape, lambda plan: self.started.append(plan.id))

    def make_room(self, tokens):
        """Returns whether the cache had to evict."""
        short = [max(0, tokens - self.size * self.pages.free_pages(c)) for c in (0, 1)]
        self.owner.evict_tokens(short)
        return any(short)

    def publish(self):
        for request, pages in self.computing:
            self.planner.publish(request, PageTables(0, len(pages[0]), pages))
            self.running.append(request)
        self.computing.clear()

    def end_requests(self):
        self.publish()
        while self.running:
            self.planner.finish(request := self.running.pop(0))
            self.planner.release(request)

    def end_step(self):
        self.planner.retire(map(CopyResult, self.started))
        self.started.clear()
        self.owner.back_up()

    def prefill(self, *, end=True):
        """16 x 512 tokens. Returns whether they got pages that the last forward held up."""
        self.make_room(16 * (512 + self.size))  # SGLang adds a page for each request.
        stalled = bool(self.started) and self.planner.copies.fence >= self.started[0]
        self.publish()
        for _ in range(16):
            key = Key(np.array(prompt(next(self.tags), 512)))
            self.planner.hold(request := Request(key, self.planner.match(key)))
            self.planner.admit(request)
            pages = [self.pages.allocate(c, 512 // self.size) for c in (0, 1)]
            self.computing.append((request, pages))
        if end:
            self.end_requests()
        self.end_step()
        return stalled


@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize(("chunk", "stalls"), [(0, 40), (8192, 0)])
def test_a_known_chunk_gets_a_reserve_that_no_prefill_waits_for(size, chunk, stalls):
    engine = Engine(size, chunk)
    assert sum([engine.prefill() for _ in range(60)][20:]) == stalls


@pytest.mark.parametrize("chunks", [4, 5])
def test_the_reserve_follows_waves_of_requests_that_fill_the_pool(chunks):
    engine, stalls = Engine(64, 8192), []
    for _ in range(15):
        stalls += [engine.prefill(end=False) for _ in range(chunks)]
        engine.publish()
        engine.make_room(8192)  # for the answers
        engine.end_step()
        engine.end_requests()
        for _ in range(2):
            engine.end_step()
    assert sum(stalls[20:]) == 0


def test_decoding_neither_evicts_nor_backs_up_on_every_step():
    engine = Engine(1, 8192)
    for _ in range(30):
        engine.prefill()
    engine.started.clear()
    evictions = 0
    for _ in range(128):
        evictions += engine.make_room(64)
        for c in (0, 1):
            engine.pages.allocate(c, 64)
        engine.owner.back_up()
    assert 0 < evictions < 128 / 4
    assert 0 < len(engine.started) < 128 / 16


@pytest.mark.parametrize(
    ("answer", "early", "slack"), [(0, 0, 0), (0, 12, 12), (0, 27, 27), (36, 0, 0), (36, 56, 20)]
)
def test_chats_resume_at_their_ends_with_the_slack_that_they_need(answer, early, slack):
    """Each turn rewrites the last `early` tokens of the one before."""
    cache = small_cache(full=2048, swa=512, host=4000 * PAGE_BYTES)
    random = np.random.default_rng(0)
    chats, resumed = [prompt(user, 300) for user in range(12)], []
    for turn in range(4):
        for user, history in enumerate(chats):
            kept = history[: len(history) - early] if turn else history
            tokens = kept + random.integers(1000, size=150).tolist()
            reply = random.integers(1000, size=answer).tolist()
            hit = run(cache, tokens, reply, chunk=256)
            chats[user] = tokens + reply
            if turn >= 2:
                resumed.append(hit == len(kept) // 4 * 4)
    assert resumed == [True] * 24
    assert cache.stats().host_evicted_pages > 0
    assert slack - 4 < cache._context.runtime.planner.retention.slack * 4 < slack + 4
    assert_idle(cache)


def test_priority_outlasts_newer_traffic_but_not_for_ever():
    def survivors(priority):
        cache = small_cache(host=24 * PAGE_BYTES)
        run(cache, prompt(1, 16), priority=priority)
        for count in range(100):
            if not cache.match(prompt(1, 17)).hit:
                return count
            run(cache, prompt(2 + count, 16))
            cache.check()
        raise AssertionError("it was kept for ever")

    assert survivors(0) < survivors(1) < survivors(2)


def test_what_is_not_to_be_kept_goes_first_and_never_to_the_host():
    cache = small_cache(full=48, swa=64)
    serve(cache, prompt(1, 16))
    cache.synchronize()
    before = cache.stats().backup_bytes
    assert run(cache, prompt(1, 32), keep=False) == 16
    cache.backup()
    cache.evict_device(16)
    cache.synchronize()
    assert cache.stats().backup_bytes == before
    assert cache.match(prompt(1, 33)).device_hit == cache.match(prompt(1, 33)).hit == 16


def test_another_request_can_keep_what_one_did_not_want():
    cache = small_cache()
    run(cache, prompt(1, 16), keep=False)
    assert run(cache, prompt(1, 17)) == 16
    cache.evict_device()
    assert cache.match(prompt(1, 17)).host_hit == 16


def test_the_ghost_of_what_was_not_kept_counts_as_no_host_memory():
    cache = small_cache()
    run(cache, prompt(1, 16), keep=False)
    cache.evict_device()
    assert cache.match(prompt(1, 17)).hit == 0
    assert_idle(cache)


@pytest.mark.parametrize("hints", [{"priority": -1}, {"priority": 0.5}, {"keep": "no"}])
def test_bad_hints_are_refused(hints):
    with pytest.raises(InvalidArgumentError, match=next(iter(hints))):
        small_cache().acquire([1], **hints)
