"""Stored prompts arrive at once at vLLM's real scheduler. The workers compare every byte."""

import pytest
from scheduled import BLOCK, BLOCK_BYTES, HYBRID, StoringEngine, recurrent

MODELS = {"full": (None, None), "windows": HYBRID, "state": (recurrent(), None) * 2}
PAGES = 24


def prompts(count, shared=0):
    own = (range(n * 1000, n * 1000 + (PAGES - shared) * BLOCK + 3) for n in range(1, count + 1))
    return [[*range(shared * BLOCK), *tokens] for tokens in own]


def stored(folder, layers, some):
    """Returns the bytes that were written."""
    engine = StoringEngine(folder, layers)
    for prompt in some:
        engine.serve(prompt)
    assert not engine.stats.storage_drops
    return engine.stats.storage_write_bytes


def hits_in_a_burst(engine, some):
    turns = [engine.add(prompt, [7] * 5) for prompt in some]
    engine.run()
    engine.assert_idle()
    assert engine.planner.capacity().host.held == 0
    return [t.prefill.num_local_cached_tokens + t.prefill.num_external_cached_tokens for t in turns]


@pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)
def test_a_burst_of_ten_times_the_host_hits_and_is_read_once(tmp_path, layers):
    written = stored(tmp_path, layers, some := prompts(40))
    engine = StoringEngine(tmp_path, layers, host_memory=written // 10)
    assert hits_in_a_burst(engine, some) == [PAGES * BLOCK] * len(some)
    assert 0.95 < engine.stats.storage_read_bytes / written <= 1


def test_a_burst_with_a_shared_prefix_and_repeats_hits(tmp_path):
    written = stored(tmp_path, HYBRID, some := prompts(30, shared=4))
    engine = StoringEngine(tmp_path, HYBRID, host_memory=written // 8)
    assert hits_in_a_burst(engine, some * 2) == [PAGES * BLOCK] * 60


@pytest.mark.parametrize("blocks", [40, 70, 100])
@pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)
def test_a_write_that_a_small_host_loses_is_counted(tmp_path, layers, blocks):
    first = StoringEngine(tmp_path, layers, host_memory=blocks * BLOCK_BYTES)
    for prompt in (some := [[n] * (20 * BLOCK + 3) for n in range(10, 26)]):
        first.serve(prompt)
    second = StoringEngine(tmp_path, layers)
    lost = sum(second.serve(prompt)[1] < 20 * BLOCK for prompt in some)
    assert lost <= first.stats.storage_drops <= 2 * lost
