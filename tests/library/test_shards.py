"""No rank reads the stored KV of another shard of its model."""

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import join_group

from hiradix import InvalidArgumentError, Layout, Pipeline, PrefixCache, Storage

PROMPT = list(range(33))
LAYOUT = Layout.for_attention([None], kv_heads=1, head_dim=8, dtype=torch.float32)


def stored_hit(folder, shard=None, layout=LAYOUT, flush=False, **options):
    storage = Storage(folder, model="m", shard=shard)
    sizes = {"device": "cpu", "device_tokens": 64, "host_memory": "1MiB"}
    with PrefixCache(layout, storage=storage, **sizes, **options) as cache:
        if flush:
            cache.flush(model="m")
        cache.prefetch(PROMPT).wait(60)
        with cache.acquire(PROMPT) as lease:
            step = cache.prepare([(lease, PROMPT[lease.hit :])])
            step.write(0, *torch.ones(2, step.num_tokens, 1, 8))
            step.commit()
    return lease.storage_hit


def test_only_equal_shards_share_and_the_whole_keeps_the_models_name(tmp_path):
    shards = None, "whole", "0 of 2", "1 of 2", "0 of 2"
    assert [stored_hit(tmp_path, shard) for shard in shards] == [0, 32, 0, 0, 32]
    assert stored_hit(tmp_path, "0 of 4", flush=True) == 0


@pytest.mark.parametrize("shard", ["", 0, True])
def test_a_shard_is_a_name(shard, tmp_path):
    with pytest.raises(InvalidArgumentError, match="shard must be"):
        Storage(tmp_path, model="m", shard=shard)


def test_a_launchers_ranks_count_before_there_is_a_process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InvalidArgumentError, match="2 ranks, and it has no group"):
        stored_hit(tmp_path)
    halves = [Layout(LAYOUT.components, context_parallel=(2, rank)) for rank in (0, 1, 0)]
    assert [stored_hit(tmp_path, layout=half) for half in halves] == [0, 0, 32]
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InvalidArgumentError, match="4 ranks"):
        stored_hit(tmp_path, layout=halves[0])


def run_rank(rank, folder):
    def gather(value):
        dist.all_gather_object(values := [None, None], value)
        return values

    ours = [dist.new_group([member]) for member in range(2)][rank]
    for options in ({}, {"group": ours}, {"group": ours, "pipeline": Pipeline(gather)}):
        with pytest.raises(InvalidArgumentError, match="cannot tell which shard"):
            stored_hit(folder / "refused", **options)
    assert [stored_hit(folder / "all", group=dist.group.WORLD) for _ in range(2)] == [0, 32]
    for writer in range(2):
        if writer == rank:
            assert stored_hit(folder / "kv", f"{rank} of 2") == 0
            assert stored_hit(folder / "kv", "whole", group=ours) == 32 * rank
            # Each rank is a replica of a pipeline whose group has all of its one stage.
            replica = Pipeline(lambda value: [value])
            assert stored_hit(folder / "stages", group=ours, pipeline=replica) == 32 * rank
        dist.barrier()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(join_group, (2, tmp_path, run_rank), nprocs=2)
