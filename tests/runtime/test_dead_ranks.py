"""Real gloo processes, of which the first is killed. The others live on, as a server's do."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import prompt, serve, small_cache

from hiradix import Pipeline, RankError, Storage
from hiradix._runtime import exchange
from hiradix._runtime.ranks import barrier, gather

TIMEOUT = 30
PATIENCE = 0.1


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def live(rank, ranks, folder, scenario, failed, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    exchange._PATIENCE = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(0, TIMEOUT), ranks, rank)
    barrier(dist.group.WORLD)
    started = time.monotonic()
    try:
        result = scenario(rank, folder, failed)
    except Exception as error:
        result = type(error)
    results.put((result, time.monotonic() - started))
    failed[rank].set()
    time.sleep(2 * TIMEOUT)  # One that ended would wake any that hang.


@pytest.fixture
def run(tmp_path):
    """Gives what the scenario returned or raised on the survivors, none of which may wait long."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["hiradix._library.cache", "pytest"])

    def run(scenario, ranks=4, killed=1):
        results, failed = context.Queue(), [context.Event() for _ in range(ranks)]
        for rank in range(ranks):
            arguments = rank, ranks, tmp_path, scenario, failed, results
            processes.append(context.Process(target=live, args=arguments, daemon=True))
            processes[-1].start()
        found = [results.get(timeout=2 * TIMEOUT) for _ in range(ranks - killed)]
        assert max(seconds for _, seconds in found) < TIMEOUT / 2
        return [result for result, _ in found]

    yield run
    for process in processes:
        process.kill()
        process.join()


def stored_cache(folder, **options):
    storage = Storage(folder, model="m", size="4MiB")
    return small_cache(storage=storage, group=dist.group.WORLD, **options)


def die_in_the_next_gather():
    real = dist.all_to_all_single

    def send(theirs, ours, **options):
        return (die if ours.dtype == torch.uint8 else real)(theirs, ours, **options)

    dist.all_to_all_single = send


def while_the_arena_is_made(rank, folder, failed):
    if rank == 0:
        os.fchmod = die
    stored_cache(folder, identical_ranks=4)


def while_storage_answers(rank, folder, failed):
    cache = stored_cache(folder, identical_ranks=4)
    if rank == 0:
        die_in_the_next_gather()
    cache.prefetch(prompt(1, 400)).wait()


def before_a_late_rank_comes(rank, folder, failed):
    """Rank 2 stays away until those that rank 0 has served know of its death."""
    if rank == 2:
        failed[1].wait(TIMEOUT)
        failed[3].wait(TIMEOUT)
    if rank == 0:
        threading.Timer(3 * PATIENCE, die).start()
    barrier(dist.group.WORLD)


def in_another_stage(rank, folder, failed):
    """Rank 2 hears of it in a vote, and so never meets rank 3 at the barrier of their stage."""
    stages = [dist.new_group(ranks, timedelta(0, TIMEOUT)) for ranks in ([0, 1], [2, 3])]
    pipeline = Pipeline(partial(gather, dist.group.WORLD), lag=1000, stage_group=stages[rank // 2])
    cache = stored_cache(folder, identical_ranks=2, pipeline=pipeline)
    if rank == 0:
        die()
    if rank == 3:
        failed[2].wait(TIMEOUT)
        serve(cache, prompt(1, 16))
        cache.synchronize()
    for _ in range(500):  # Fewer polls than the lag.
        cache.poll()
        time.sleep(0.02)


@pytest.mark.parametrize(
    "scenario",
    [while_the_arena_is_made, while_storage_answers, before_a_late_rank_comes, in_another_stage],
)
def test_all_survivors_get_a_rank_error_at_once(run, scenario):
    assert run(scenario) == [RankError] * 3


def in_the_middle_of_a_message(rank, folder, failed):
    """Rank 0 asks for a row that is larger than a socket's buffer, and never reads it."""
    rows = torch.zeros((2, 32 << 20), dtype=torch.uint8)
    pid = gather(dist.group.WORLD, os.getpid())[0]
    if rank == 0:
        threading.Timer(2 * PATIENCE, os.kill, (pid, signal.SIGSTOP)).start()
        dist.all_to_all_single(torch.empty_like(rows), rows)
    while "stopped" not in Path(f"/proc/{pid}/status").read_text():
        time.sleep(0.01)
    threading.Timer(2 * PATIENCE, os.kill, (pid, signal.SIGKILL)).start()
    with pytest.raises(RankError):
        exchange.exchange(dist.group.WORLD, rows)
    dist.destroy_process_group()
    gc.collect()
    return "ended"


def test_a_message_that_is_cut_off_delays_neither_the_error_nor_the_end_of_the_group(run):
    assert run(in_the_middle_of_a_message, ranks=2) == ["ended"]


def slowly(rank, folder, failed):
    time.sleep(4 * PATIENCE * (rank == 1))
    return gather(dist.group.WORLD, "." * 1000 * rank or None)


def test_a_slow_rank_is_waited_for_and_values_may_differ_in_size(run):
    assert run(slowly, ranks=3, killed=0) == [[None, "." * 1000, "." * 2000]] * 3
