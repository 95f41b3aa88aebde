"""Four real processes with identical KV, on gloo. On a GPU they all use the same one."""

import contextlib
import gc
import os
import signal
import stat
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import recurrent
import torch
import torch.distributed as dist
from gloo_ranks import join_group
from support import (
    WILD,
    assert_idle,
    overwrite_pools,
    packable_layout,
    prompt,
    serve,
    small_cache,
    small_layout,
)

from hiradix import (
    Buffer,
    HiradixError,
    InvalidArgumentError,
    Layout,
    LayoutError,
    RankError,
    RestartError,
)
from hiradix._runtime import shared_arena
from hiradix._transfer.host import memory as host
from hiradix.testing import ManualCopies

RANKS, BUDGET, TIMEOUT = 4, 256 << 10, 120
A, B = prompt(1, 16), prompt(2, 16)


def arena_files():
    links = (path for path in Path("/proc/self/fd").iterdir() if path.exists())
    return [path for path in links if "memfd:hiradix" in os.readlink(path)]


class Rank:
    """Its public methods are the scenarios, which every rank runs."""

    def __init__(self, rank, device):
        self._rank, self._device = rank, device

    def _cache(self, layout=None, make=small_cache, **options):
        common = {"host": BUDGET, "group": dist.group.WORLD, "identical_ranks": RANKS}
        return make(layout, **{"device": self._device, **common, **options})

    def _refusal(self, *layout, **options):
        with pytest.raises(HiradixError) as refusal:
            self._cache(*layout, **options)
        return f"{refusal.type.__name__}: {refusal.value}"

    def tokens_held(self):
        held = {}
        for identical in (1, 2, RANKS):
            with self._cache(small_layout((None,) * 4), identical_ranks=identical) as cache:
                prompts = [prompt(tag, 32) for tag in range(160)]
                for tokens in prompts:
                    serve(cache, tokens)
                    cache.synchronize()
                overwrite_pools(cache)
                held[identical] = sum(cache.match([*tokens, 0]).hit for tokens in prompts)
                assert serve(cache, [*prompts[-2], 0]).host_hit == 32
                assert_idle(cache)
        return held

    def packed_and_overflowing(self):
        tokens = [*A[:9], WILD, *A[10:]]
        with self._cache(packable_layout(), pack=True, verify="raise") as cache:
            serve(cache, tokens)
            cache.synchronize()
            overwrite_pools(cache)
            hit, stats = serve(cache, [*tokens, 0]).host_hit, cache.stats()
            assert_idle(cache)
        return hit, stats.packed_pages > 0, stats.spilled_pages > 0

    def different_states(self):
        def state(buffer, tokens, *_, **options):
            rows = real(buffer, tokens, **options)
            return rows ^ self._rank if buffer in recurrent.STATE else rows

        real = recurrent.kv_bytes
        with (
            mock.patch.object(recurrent, "kv_bytes", state),
            self._cache(make=recurrent.state_cache, verify="raise") as cache,
        ):
            recurrent.serve(cache, [*A, 0])
            overwrite_pools(cache)
            hit = recurrent.serve(cache, [*A, 1]).host_hit
            assert_idle(cache)
        return hit

    def one_differs(self):
        found = {}
        for sharded in (False, True):
            (full,) = small_layout((None,)).components
            buffers = [full.buffers[0], replace(full.buffers[1], sharded=sharded)]
            layout = Layout([replace(full, buffers=buffers)], 4)
            with self._cache(layout, verify="log") as cache:
                with cache.acquire(A) as lease:
                    step = cache.prepare([(lease, A)])
                    keys = torch.ones((16, 1, 8), device=self._device)
                    step.write(0, keys, keys + (self._rank == 2))
                    step.commit()
                overwrite_pools(cache)
                with cache.acquire([*A, 0]) as lease:
                    step = cache.prepare([(lease, [0])])
                    step.wait()
                    step.commit()
                    found[sharded] = {v.buffer for v in cache.verdict()}, cache.match([*A, 0]).hit
        return found

    def late_writer(self):
        copies, in_flight = ManualCopies(), []
        with self._cache(device="cpu", engine=copies) as cache:
            serve(cache, A)
            cache.evict_device()
            if self._rank != 3:
                copies.complete()
            cache.poll()
            in_flight.append(cache.capacity().copies_in_flight)
            with cache.acquire([*A, 0]):  # It must wait for rank 3's planes.
                pass
            if self._rank != 1:
                copies.complete()
            cache.poll()
            cache.evict_host()  # Rank 1 still reads them.
            held = cache.capacity().host.held
            return in_flight, held > 0, serve(cache, [*A, 0]).hit

    def lone_restart(self):
        """Rank 1 goes on after it has started empty, before the others hear of it."""
        with self._cache() as cache:
            serve(cache, A)
            overwrite_pools(cache)
            if self._rank == 1:
                cache._context.runtime.planner.residency.evict_host = lambda size: 1 / 0
                with contextlib.suppress(ZeroDivisionError):
                    cache.evict_host()
                serve(cache, B)
                cache.backup()
                cache._context.runtime.executor.synchronize()
            dist.barrier()
            assert self._rank == 1 or serve(cache, [*A, 0]).host_hit == 16
            with pytest.raises(RestartError):
                cache.poll()
            serve(cache, B)
            overwrite_pools(cache)
            return serve(cache, [*B, 0]).host_hit

    def machines(self):
        totals = {}
        for machine_of in ("0011", "0001"):
            pids = shared_arena.gather(dist.group.WORLD, os.getpid())
            near = [p for p, m in zip(pids, machine_of, strict=True) if m == machine_of[self._rank]]

            def is_reachable(file, near=near):
                return int(file.path.split("/")[2]) in near

            with (
                mock.patch.object(shared_arena.MemoryFile, "is_reachable", is_reachable),
                self._cache() as cache,
            ):
                serve(cache, A)
                overwrite_pools(cache)
                totals[machine_of] = cache.capacity().host.total, serve(cache, [*A, 0]).host_hit
        return totals

    def files(self):
        gc.collect()
        before = len(arena_files())
        with self._cache():
            found = {(stat.S_IMODE(f.stat().st_mode), f.stat().st_nlink) for f in arena_files()}
        return found, len(arena_files()) - before

    def refusals(self):
        second = self._rank == 2
        shard = replace(small_layout(), context_parallel=(2, self._rank % 2))
        halves = Layout.for_attention(
            (None, 8), kv_heads=2, head_dim=8, dtype="float16", page_size=4
        )
        found = {
            "differ in identical_ranks": self._refusal(identical_ranks=2 if second else 4),
            "the group has 4 ranks": self._refusal(identical_ranks=3),
            "context-parallel": self._refusal(shard),
            "ranks 0 and 2": self._refusal(halves if second else None),
        }
        failure = mock.patch.object(host.mmap, "mmap", side_effect=OSError("no room"))
        with failure if second else contextlib.nullcontext():
            found["HostMemoryError: rank 2"] = self._refusal()
        return found

    def killed(self):
        """The last: it ends the group."""
        cache = self._cache()
        serve(cache, A)
        overwrite_pools(cache)
        if self._rank == 0:  # It has made the arena.
            os.kill(os.getpid(), signal.SIGKILL)
        hit, started = serve(cache, [*A, 0]).host_hit, time.monotonic()
        with pytest.raises(RankError, match="another rank has ended"):
            cache.poll()
        waited = time.monotonic() - started
        with pytest.raises(RankError):
            cache.close()
        return hit, waited < TIMEOUT / 2


def run_rank(rank, folder, device, survivors):
    results = {}
    for name, scenario in vars(Rank).items():
        if not name.startswith("_"):
            results[name] = scenario(Rank(rank, device))
            torch.save(results, f"{folder}/{rank}")
    survivors.wait(TIMEOUT)  # One that ended would wake any that hang.


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def agreed(request, tmp_path_factory):
    folder, context = tmp_path_factory.mktemp("shared"), torch.multiprocessing.get_context("spawn")
    rest = (RANKS, folder, run_rank, request.param, context.Barrier(RANKS - 1))
    join = partial(join_group, seconds=TIMEOUT)
    ranks = [context.Process(target=join, args=(r, *rest), daemon=True) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(3 * TIMEOUT)
    assert [rank.exitcode for rank in ranks] == [-signal.SIGKILL, 0, 0, 0]
    first, *others = (torch.load(folder / str(rank)) for rank in range(RANKS))
    assert all(theirs == first | {"killed": others[0]["killed"]} for theirs in others)
    return others[0]


@pytest.mark.parametrize("ranks", [2, RANKS])
def test_identical_ranks_hold_as_many_times_the_tokens(agreed, ranks):
    held = agreed["tokens_held"]
    assert held[ranks] >= 0.95 * ranks * held[1] > 0


def test_packed_pages_and_those_that_overflow_come_back_on_every_rank(agreed):
    assert agreed["packed_and_overflowing"] == (16, True, True)


def test_each_rank_gets_its_own_state_back(agreed):
    assert agreed["different_states"] == 16


def test_the_canary_catches_a_rank_that_is_not_identical_unless_the_buffer_is_sharded(agreed):
    assert agreed["one_differs"] == {False: ({"v"}, 0), True: (set(), 16)}


def test_a_page_waits_for_its_last_writer_and_its_last_reader(agreed):
    (in_flight,), still_held, hit = agreed["late_writer"]
    assert in_flight > 0 and still_held and hit == 16


def test_a_rank_that_has_started_empty_leaves_the_arena_alone_until_all_have(agreed):
    assert agreed["lone_restart"] == 16


def test_each_machine_gets_an_arena_and_all_have_one_size(agreed):
    assert agreed["machines"] == {"0011": (2 * BUDGET, 16), "0001": (BUDGET, 16)}


def test_the_arena_has_no_name_is_private_and_ends_with_the_cache(agreed):
    assert agreed["files"] == ({(0o600, 0)}, 0)


def test_every_rank_hears_why_the_arena_is_refused(agreed):
    assert [cause for cause, message in agreed["refusals"].items() if cause not in message] == []


def test_the_survivors_of_a_killed_rank_keep_right_bytes_and_get_an_error(agreed):
    assert agreed["killed"] == (16, True)


def test_another_machines_file_is_not_taken_for_ours():
    with shared_arena.memory_file() as ours, shared_arena.memory_file() as other:
        assert ours.is_reachable()
        assert not other._replace(path=ours.path).is_reachable()
    assert not ours.is_reachable()


@pytest.mark.parametrize("ranks", [2, 0, 1.5, "2", None])
def test_identical_ranks_need_a_group_and_a_count(ranks):
    with pytest.raises(InvalidArgumentError, match="identical_ranks"):
        small_cache(identical_ranks=ranks)


def test_sharded_is_true_or_false():
    with pytest.raises(LayoutError, match="sharded"):
        Buffer(0, "k", (8,), "bfloat16", sharded="yes")
