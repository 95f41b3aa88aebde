"""Two real gloo processes share a folder."""

import os
from dataclasses import asdict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gloo_ranks import join_group
from stored import A, fetch_and_serve, files, names, opened, stored_cache
from support import assert_idle, packable_layout, serve

from hiradix import InvalidArgumentError, StorageError
from hiradix._runtime.shared_arena import MemoryFile

SWA = 1


def windows_at_different_ends(rank, folder, group):
    """Each rank has the first end and one other. The least of their longest is not valid."""
    with stored_cache(folder, group=group) as cache, opened(folder) as store:
        for end in (200, 400, 600):
            serve(cache, A[: end + 1])
        cache.synchronize()
        store.delete(names(cache, A, SWA, (400, 600)[rank]))
    with stored_cache(folder, group=group) as cache:
        return fetch_and_serve(cache, A)


def one_rank_hangs(rank, folder, group):
    with stored_cache(folder, group=group) as cache:
        serve(cache, A)
    with stored_cache(folder, group=group, storage={"timeout": 1}) as cache:
        if rank:
            os.unlink(path := f"{folder}/hiradix/objects/{names(cache, A, SWA)[0]}")
            os.mkfifo(path)
        fetch = cache.prefetch(A)
        waits = [fetch.wait(0.05), fetch.wait()]
        assert_idle(cache)
        return waits, cache.match(A).hit, asdict(cache.stats())


def identical(rank, folder, group):
    options = {"group": group, "identical_ranks": 2, "pack": True, "host": "8MiB"}
    with stored_cache(folder, packable_layout(), **options) as cache:
        serve(cache, A[:301])
    with stored_cache(folder, packable_layout(), **options) as cache:
        hit = fetch_and_serve(cache, A[:301])
    return hit, sum(file.stat().st_size for file in files(folder))


def identical_on_two_machines(rank, folder, group):
    with mock.patch.object(MemoryFile, "is_reachable", lambda _: False):
        with stored_cache(folder, group=group, identical_ranks=np.int64(2)) as cache:
            serve(cache, A)
        with stored_cache(folder, group=group, identical_ranks=2) as cache:
            return fetch_and_serve(cache, A)


def refusals(rank, folder, group):
    with pytest.raises(StorageError) as unusable:
        stored_cache(__file__ if rank else folder, group=group)
    with pytest.raises(InvalidArgumentError) as different:
        stored_cache(folder, group=group, storage={"close_timeout": 1 + rank})
    return str(unusable.value), str(different.value)


def run_rank(rank, folder):
    scenarios = windows_at_different_ends, one_rank_hangs, identical, identical_on_two_machines
    results = {
        scenario.__name__: scenario(rank, folder / scenario.__name__, dist.group.WORLD)
        for scenario in (*scenarios, refusals)
    }
    torch.save(results, f"{folder}/{rank}")


def test_ranks_agree_on_what_storage_has(tmp_path):
    torch.multiprocessing.spawn(join_group, (2, tmp_path, run_rank), nprocs=2)
    first, second = (torch.load(tmp_path / str(rank)) for rank in (0, 1))
    stats = [results["one_rank_hangs"][2] for results in (first, second)]
    assert first == second
    assert first["windows_at_different_ends"] == 200
    assert first["one_rank_hangs"][:2] == ([False, True], 0) and stats[0]["storage_errors"]
    hit, stored = first["identical"]
    assert hit == 300 and stored < 0.74 * (300 + 8) * 3072
    assert first["identical_on_two_machines"] == 600
    assert "rank 1 cannot open its storage" in first["refusals"][0]
    assert "close_timeout" in first["refusals"][1]
