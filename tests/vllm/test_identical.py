"""Workers with identical KV, in processes of their own and with vLLM's own groups."""

import contextlib

import pytest
import torch
from deployments import latent
from scheduled import BLOCK, Engine, configure, layer, recurrent, traffic
from support import prompt

from hiradix._base.plans.host_pages import PageFormat, Sharers
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._groups import groups_of, places_of

A, BUDGET = prompt(1, 300), 2 << 20
LATENT = latent(None, BLOCK, 512, torch.bfloat16, max_tp_shards=1)
WINDOW = latent(64, BLOCK, 512, torch.bfloat16, max_tp_shards=1)
MIXED = [recurrent(), WINDOW, WINDOW, LATENT, layer(None)]
SHARED = {
    "latent, windows, state and heads": (MIXED, {"layout": "BLHNC", "pack": True, "overlap": True}),
    "a pipeline": pytest.param(
        [recurrent(), LATENT] * 3, {"layout": "BLHNC", "stages": [2, 4]}, marks=pytest.mark.slow
    ),
}


@contextlib.contextmanager
def started(layers, **options):
    engine = Engine(layers, ranks=2, remote=True, blocks=100, chunk=64, **options)
    try:
        yield engine
    finally:
        for worker in engine.workers:
            worker.stop()


@pytest.mark.parametrize(("layers", "options"), SHARED.values(), ids=SHARED)
def test_traffic_through_one_arena(layers, options):
    with started(layers, host_memory=BUDGET, verify="log", **options) as engine:
        assert engine.planner.capacity().host.total == 2 * BUDGET
        traffic(engine, seed=2, steps=300)
        assert engine.stats.violations == 0


@pytest.mark.slow
def test_the_canary_catches_workers_that_are_not_identical():
    with started([LATENT] * 2, verify="log") as engine:
        for worker in engine.workers:
            worker.pretend_to_be_identical()
        engine.serve(A)
        engine.host_hit(A)  # It is computed anew, or the model would find wrong KV.
        assert engine.stats.violations > 0


@pytest.mark.slow
def test_sharing_can_be_turned_off():
    with started([LATENT] * 2, host_memory=BUDGET, share=False) as engine:
        assert engine.planner.capacity().host.total == BUDGET


@pytest.mark.parametrize("ranks", [2, 3, 6, 8, 12, 16])
@pytest.mark.parametrize("layers", [1, 7, 40])
def test_the_bound_on_a_stages_page_has_room_for_every_ranks_tag_and_state(ranks, layers):
    config, cache = configure([recurrent(), LATENT] * layers, layout="BLHNC")
    names = [name for group in cache.kv_cache_groups for name in group.kv_cache_specs]
    groups = [
        group._replace(largest=(sum(one.block_bytes for one in group.layers), len(group.layers)))
        for group in groups_of(config, cache, places_of(cache), names)
    ]
    layout = BlockMap(groups, 2048, "log", Sharers(ranks, 0)).layout
    assert [16 * page.slice_bytes for page in PageFormat.of(layout)] == list(layout.page_bytes)
