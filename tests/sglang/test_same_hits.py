"""The same traffic gives the same hits in the library, under SGLang and in a replay."""

import random

import pytest
import torch
from in_process import WINDOW, Scheduler, configured
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from hiradix import PrefixCache
from hiradix.replay import Replayer, Setting

CHUNK = 256


def text(rng, low, high):
    return rng.choices(range(1000), k=rng.randint(low, high))


def alternating(rng):
    """Two conversations that together exceed a tight FULL pool."""
    chats = [text(rng, 2200, 2200) for _ in range(2)]
    for chat in chats * 8:
        chat += text(rng, 30, 30)
        yield list(chat)


def conversations(rng):
    system = text(rng, 300, 300)
    chats = [system + text(rng, 200, 900) for _ in range(8)]
    for _ in range(60):
        chat = rng.choice(chats)
        chat += text(rng, 10, 150)
        yield list(chat)


def edits(rng):
    """Long prompts, each of which comes back with another token somewhere in its middle."""
    prompts = [text(rng, 1200, 2000) for _ in range(3)]
    for _ in range(40):
        prompt = rng.choice(prompts)
        yield list(prompt)
        prompt[rng.randrange(200, len(prompt))] += 1


def hits(traffic, page, full, swa, host_ratio, seed=0):
    """Each request's hit in the library, under SGLang and in a replay."""
    prompts = list(traffic(random.Random(seed)))
    with configured(hicache_ratio=host_ratio or 1):
        pool = SWAKVPool(full, swa, page, torch.bfloat16, 1, 64, [0, 1, 3], [2], "cpu")
        scheduler = Scheduler(pool, bool(host_ratio), chunked_prefill_size=CHUNK)
        served = []
        for prompt in prompts:
            scheduler.cache.check_hicache_events()
            served.append(scheduler.run(prompt, CHUNK))
        scheduler.cache.sanity_check()
    layout = scheduler.cache.runtime.planner.layout
    assert layout.components[1].window == WINDOW
    tokens = dict(zip((c.name for c in layout.components), (full, swa), strict=True))
    host = int(host_ratio * Setting(layout, device_tokens=tokens).device_bytes)
    replayer = Replayer(Setting(layout, device_tokens=tokens, host_memory=host, chunk=CHUNK))
    with PrefixCache(layout, device="cpu", device_tokens=tokens, host_memory=host) as cache:
        library = [prefill(cache, prompt) for prompt in prompts]
    return library, served, [replayer.serve(prompt) for prompt in prompts]


def prefill(cache, prompt):
    with cache.acquire(prompt, chunk=CHUNK) as lease:
        hit = lease.length
        for start in range(hit, len(prompt), CHUNK):
            step = cache.prepare([(lease, prompt[start : start + CHUNK])])
            step.wait()
            step.commit()
    return hit


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("traffic", [alternating, conversations, edits])
def test_each_hit_is_the_same_while_the_host_has_room(traffic, page):
    library, served, replayed = hits(traffic, page, 4096, 4096, host_ratio=8)
    assert library == served == replayed
    assert sum(served) > sum(hits(traffic, page, 4096, 4096, host_ratio=0)[1])


def test_two_conversations_that_exceed_the_device_each_keep_a_remainder():
    library, served, replayed = hits(alternating, 16, 4096, 2048, host_ratio=0)
    assert library == served == replayed
    assert min(served[2:]) > 1000


@pytest.mark.parametrize("host_ratio", [0, 1])
@pytest.mark.parametrize("traffic", [conversations, edits])
def test_the_sums_are_close_when_both_tiers_overflow(traffic, host_ratio):
    """SGLang asks for pages a chunk at a time, and copies end at other times in a replay."""
    runs = [hits(traffic, 16, 4096, 2048, host_ratio, seed) for seed in range(4)]
    library, served, replayed = (sum(map(sum, way)) for way in zip(*runs, strict=True))
    assert served == pytest.approx(replayed, rel=0.05)
    assert library == pytest.approx(replayed, rel=0.05)


def test_a_prefix_that_several_requests_want_is_loaded_once():
    rng = random.Random(0)
    shared = text(rng, 512, 512)
    with configured():
        scheduler = Scheduler(SWAKVPool(2048, 2048, 16, torch.bfloat16, 1, 64, [0], [1], "cpu"))
        cache = scheduler.cache
        scheduler.run(shared)
        scheduler.evict_all()
        cache.check_hicache_events()
        rows = [scheduler.admit(scheduler.match(shared + text(rng, 20, 20))) for _ in range(3)]
        cache.check_hicache_events()
    assert all(torch.equal(row[:512], rows[0][:512]) for row in rows)
    stats, (full_page, swa_page) = (
        cache.runtime.planner.stats,
        cache.runtime.planner.layout.page_bytes,
    )
    assert (stats.hit_host, stats.hit_device) == (512, 2 * 512)
    assert stats.restore_bytes == (512 * full_page + WINDOW * swa_page) // 16
