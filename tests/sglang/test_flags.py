"""An operator's flags mean what they mean with SGLang's own cache."""

from array import array

import pytest
from in_process import Scheduler, configured, hybrid, mha
from prometheus_client import REGISTRY
from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored
from sglang.srt.managers import mm_schedule
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_event_hash_str, hash_str_to_int64
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity
from sglang.srt.runtime_context import get_parallel

from hiradix._planner.policy.learned import Learned

PAGE = 16


def images(*positions):
    return MediaPrefixIdentity(tuple((at, bytes([at]) * 32) for at in positions))


def blocks(events, kind):
    """The hashes that came to the device or left it, each with its tokens if it came."""
    return {
        block: getattr(event, "token_ids", [])[i * PAGE : (i + 1) * PAGE]
        for event in events
        if isinstance(event, kind) and event.medium == "GPU"
        for i, block in enumerate(event.block_hashes)
    }


@pytest.mark.parametrize("algorithm", [None, "EAGLE", "STANDALONE"])
@pytest.mark.parametrize("media", [images(), images(0, 16, 17), images(1, 31, 32, 70)])
def test_events_have_the_hashes_and_tokens_of_sglangs_own_cache(algorithm, media):
    first, bigrams, expected = list(range(100)), algorithm == "EAGLE", {}
    with configured(speculative_algorithm=algorithm):
        scheduler = Scheduler(mha("cpu"), enable_kv_cache_events=True, is_eagle=bigrams)
        events = []
        for tokens in (first, first[:40] + list(range(500, 560))):
            scheduler.run(tokens, chunk=2 * PAGE, media=media)
            events += scheduler.cache.take_events()
            key = RadixKey(array("q", tokens), is_bigram=bigrams, media_identity=media)
            key = key.page_aligned(PAGE)
            for i, digest in enumerate(get_event_hash_str(key, None, PAGE)):
                expected[hash_str_to_int64(digest)] = list(key[i * PAGE : (i + 1) * PAGE])
        scheduler.evict_all()
        assert blocks(events, BlockStored) == expected
        assert blocks(scheduler.cache.take_events(), BlockRemoved).keys() == expected.keys()


def test_bigram_keys_tell_apart_all_that_a_drafts_kv_depends_on():
    tokens = list(range(70))
    with configured():
        scheduler = Scheduler(mha("cpu", pages=64), is_eagle=True)
        assert [scheduler.run(tokens[:length]) for length in (64, 70, 70)] == [0, 48, 64]
        for index, hit in ((0, 0), (32, 16), (33, 32)):
            assert scheduler.run([*tokens[:index], 999, *tokens[index + 1 :]]) == hit
        for position, hit in ((0, 0), (32, 16), (33, 32)):
            assert scheduler.run(tokens, media=images(position)) == hit
        assert scheduler.cache.stats().prompt_tokens == 64 + 8 * 70
        assert scheduler.run([5]) == 0


def test_a_request_whose_match_sglang_skips_keeps_its_first_token():
    with configured():
        scheduler = Scheduler(mha("cpu"), is_eagle=True)
        req = scheduler.match(range(70))
        req.load_back_refusals = 99  # SGLang then matches an empty key.
        req.init_next_round_input(scheduler.cache)
        scheduler.admit(req)
        scheduler.finish(req)
        assert scheduler.cache.stats().prompt_tokens == 70
        assert [scheduler.run([first, *range(1, 70)]) for first in (0, 1)] == [64, 0]


@pytest.mark.parametrize(
    ("policy", "kept"), [("lru", [False, False, True]), ("priority", [True, False, False])]
)
def test_the_eviction_policy(policy, kept):
    prompts = [range(start, start + 65) for start in (0, 100, 200)]
    with configured(radix_eviction_policy=policy):
        scheduler = Scheduler(mha("cpu"), host=False, eviction_policy=policy)
        for tokens, priority in zip(prompts, (1, None, -1), strict=True):
            scheduler.run(tokens, priority=priority)
        scheduler.cache.evict(EvictParams(64))
        assert bool(scheduler.match(prompts[2]).prefix_len) == (policy == "lru")
        scheduler.cache.evict(EvictParams(64))
        assert [bool(scheduler.match(tokens).prefix_len) for tokens in prompts] == kept


@pytest.mark.parametrize(("given", "learns"), [("", True), ("learned", True), ("lru", False)])
def test_the_environment_chooses_the_order(given, learns, monkeypatch):
    monkeypatch.setenv("HIRADIX_EVICTION", given)
    with configured():
        assert isinstance(Scheduler(mha("cpu")).cache.runtime.planner.policy, Learned) == learns


def test_an_update_drops_what_the_former_encoder_made_of_images(monkeypatch):
    """SGLang does so only if the update flushes."""
    monkeypatch.setattr(mm_schedule, "embedding_cache", outputs := {"an image": 1})
    with configured():
        cache = Scheduler(mha("cpu")).cache
        cache.start_storage(list)
        cache.begin_weight_update()
    assert not outputs


def test_sglangs_own_cache_series():
    def value(name, **labels):
        samples = [sample for family in REGISTRY.collect() for sample in family.samples]
        (found,) = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return found.value

    with configured(), get_parallel().override(tp_rank=0, pp_rank=0, dp_rank=0):
        scheduler = Scheduler(hybrid("cpu"), enable_metrics=True)
        scheduler.run(range(200))
        scheduler.evict_all()
        scheduler.run(range(200))
        scheduler.cache.check_hicache_events()
    stats = scheduler.cache.stats()
    assert value("sglang:evicted_tokens_total") == 192
    assert value("sglang:eviction_duration_seconds_count") == 1
    assert value("sglang:hicache_backup_tokens_total", pool="kv") == 192
    assert [value("sglang:load_back_tokens_total", pool=p) for p in ("kv", "swa")] == [192, 128]
    assert value("sglang:hicache_backup_bytes_total") == stats.backup_bytes
    assert value("sglang:load_back_bytes_total") == stats.restore_bytes
    assert value("sglang:hicache_backup_duration_seconds_count") == stats.backups
    assert value("sglang:load_back_duration_seconds_sum") == stats.restore_seconds
