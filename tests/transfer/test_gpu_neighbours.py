"""The cache shares its process with graph captures, forks, other threads and other GPUs."""

import contextlib
import ctypes
import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from engines import tuned
from support import (
    Request,
    assert_idle,
    commit_unwritten,
    copy_streams,
    new_rows,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    stall,
)

from hiradix import InvalidArgumentError, Layout, Storage
from hiradix._transfer.torch_copy_engine import TorchCopyEngine

pytestmark = pytest.mark.gpu

A, B = prompt(1, 24), prompt(2, 24)
IN_WAVES = tuned(dma_bytes=0, staging_bytes=1024, wave_bytes=1)


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


ANY_THREAD = pytest.mark.parametrize(
    "run", [in_thread, lambda call: call()], ids=["other-thread", "capturing-thread"]
)


@contextlib.contextmanager
def capturing(stream):
    """In torch's default mode, but without first waiting for the GPU. The graph must then hold
    its own two kernels and nothing else."""
    number, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            number += 1
            yield
            number += 1
        finally:
            graph.capture_end()
    nodes, handle = ctypes.c_size_t(), ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
    assert nodes.value == 2
    graph.replay()
    assert number.item() == 2


def warmed_up(engine):
    """A kernel's first launch can wait for the whole GPU, which would hide a race."""
    cache = small_cache(swa=64, device="cuda", verify="raise", engine=engine)
    serve(cache, A, generate=range(5))
    overwrite_pools(cache)
    serve(cache, [*A, 0])
    cache.flush()
    cache.synchronize()
    torch.zeros(1, device="cuda").add_(1)
    return cache


@pytest.fixture(params=[IN_WAVES, TorchCopyEngine], ids=["cuda", "torch"])
def cache(request):
    with warmed_up(request.param) as cache:
        yield cache
        assert_idle(cache)
        assert cache.stats().failed_copies == 0


@ANY_THREAD
def test_polling_and_waiting_leave_a_capture_alone(cache, run):
    stall(torch.cuda.current_stream())
    with cache.acquire(A) as lease:
        commit_unwritten(cache, lease, A)
    assert cache.capacity().copies_in_flight
    with capturing(torch.cuda.Stream()):
        run(cache.poll)
        run(cache.synchronize)
    assert not cache.capacity().copies_in_flight


@ANY_THREAD
def test_a_restore_starts_while_a_stream_that_it_follows_is_captured(cache, run):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        serve(cache, A)
        overwrite_pools(cache)
    side.synchronize()  # Those writes belong to no step.
    with capturing(side):
        request = run(lambda: Request(cache, [*A, 0]))
    with request.lease:
        assert request.prefill().lease.host_hit == 24


@ANY_THREAD
def test_a_release_in_mid_capture_follows_the_forward_before_the_capture(cache, run):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        request = Request(cache, A)
        rows = [new_rows(cache, [(request, A)], layer) for layer in cache.layout.layers]
        step = cache.prepare([(request.lease, A)])
        stall(side)
        for layer, tensors in enumerate(rows):
            step.write(layer, *tensors)
        step.commit()
    with capturing(side):
        run(request.lease.release)
        run(cache.evict_device)
    overwrite_pools(cache)
    assert serve(cache, [*A, 0]).host_hit == 24


@ANY_THREAD
def test_pages_are_sealed_outside_a_capture(run):
    layout = Layout.for_attention([None], kv_heads=1, head_dim=8, dtype="float32", page_size=4)
    with small_cache(layout, device="cuda", verify="raise") as cache:
        request = Request(cache, A).prefill().decode(range(8))
        with capturing(torch.cuda.Stream()):
            run(request.lease.release)
        assert serve(cache, [*request.tokens, 0]).hit == 32
        assert cache.verdict() == []


def test_another_thread_makes_a_cache_and_steps_beside_a_capture():
    def work():
        with small_cache(device="cuda", verify="raise") as cache, cache.acquire(A) as lease:
            cache.step_buffers(tokens=64, requests=64, length=1 << 20)
            commit_unwritten(cache, lease, A)
            cache.synchronize()

    torch.cuda.empty_cache()
    with capturing(torch.cuda.Stream()):
        in_thread(work)


@pytest.mark.parametrize("verify", ["off", "raise"])
def test_storage_starts_a_backup_and_writes_beside_a_capture(tmp_path, verify):
    options = {"device": "cuda", "verify": verify, "storage": Storage(tmp_path, model="m")}
    with small_cache(**options) as cache:
        context = cache._context
        context.requests.owner.backups.offer = lambda request: None
        context.requests.owner.backups.top_up_reserve = lambda: None
        context.runtime.poll = lambda **_: []
        serve(cache, A)
        assert cache.stats().backups + cache.capacity().copies_in_flight == 0
        with capturing(torch.cuda.Stream()):
            del context.runtime.poll
            deadline = time.monotonic() + 30
            while not context.stats.storage_writes and time.monotonic() < deadline:
                time.sleep(0.01)
            assert context.stats.storage_writes
    with small_cache(**options) as cache:
        assert cache.prefetch([*A, 0]).wait(30)
        assert serve(cache, [*A, 0]).storage_hit == len(A)


@pytest.mark.parametrize("engine", [IN_WAVES, TorchCopyEngine], ids=["cuda", "torch"])
def test_a_cache_is_collected_in_mid_capture(engine):
    cache = warmed_up(engine)
    stall(torch.cuda.current_stream())
    commit_unwritten(cache, cache.acquire(A), A)
    cycle = [cache]
    cycle.append(cycle)
    with capturing(torch.cuda.Stream()):
        del cache, cycle
        gc.collect()


def test_what_a_graph_cannot_hold_is_refused(cache):
    buffers = cache.step_buffers(tokens=4, requests=1, length=4)
    step = cache.prepare([], buffers=buffers)
    with capturing(torch.cuda.Stream()):
        for call in (
            step.commit,
            lambda: cache.prepare([], buffers=buffers),
            lambda: cache.prepare([]),
            lambda: small_cache(device="cuda"),
        ):
            with pytest.raises(InvalidArgumentError, match="cannot be part of a CUDA graph"):
                call()


def test_nobody_else_is_dealt_the_copy_streams():
    with small_cache(device="cuda") as cache:
        ours = {s.cuda_stream for way in ("backup", "restore") for s in copy_streams(cache, way)}
        dealt = {torch.cuda.Stream(priority=p).cuda_stream for p in (0, -1) for _ in range(64)}
        assert len(ours) == 4 and not ours & dealt


def test_nothing_waits_for_an_unrelated_stream(cache):
    other = torch.cuda.Stream()
    stall(*[other] * 20)
    serve(cache, B)
    cache.backup()
    cache.evict_device()
    assert serve(cache, [*B, 0]).host_hit == 24
    cache.synchronize()
    cache._context.runtime.executor.drain()
    assert not other.query()


def test_synchronising_the_device_ends_the_copies_that_backup_has_started():
    layout = Layout.for_attention([None] * 8, kv_heads=8, head_dim=128, dtype="bfloat16")
    engine = tuned(dma_bytes=0, staging_bytes=1 << 20, wave_bytes=1)
    with small_cache(layout, full=4096, host="256MiB", device="cuda", engine=engine) as cache:
        for tag in range(5):
            cache.flush()
            with cache.acquire(tokens := prompt(tag, 4096)) as lease:
                commit_unwritten(cache, lease, tokens)
            cache.backup()
            torch.cuda.synchronize()
            cache.poll()
            assert (cache.capacity().copies_in_flight, cache.stats().backups) == (0, tag + 1)


def test_the_extension_leaves_a_new_thread_without_a_context():
    """Whatever gave it one would give it GPU 0's."""

    def context_after_calls():
        job.native.synchronize()
        assert job.native.done() and job.native.seconds() > 0
        executor._jobs["backup"].clear()
        job.native = None  # Destroys its events.
        context = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    cache = small_cache(device="cuda")
    with cache.acquire(A) as lease:
        commit_unwritten(cache, lease, A)
    executor = cache._context.runtime.executor
    job = [*executor._jobs["backup"].values()][-1]
    assert in_thread(context_after_calls) is None
    executor.close()


def run_script(script):
    path = f"import sys; sys.path[:0] = {[str(Path(__file__).parents[n]) for n in (1, 2)]}\n"
    done = subprocess.run(
        [sys.executable, "-c", path + script], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "Error" not in done.stderr, done.stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_cache_on_another_gpu_opens_no_context_on_the_first():
    run_script("""
import threading, torch
from support import *
def work():
    with small_cache(packable_layout(), device="cuda:1", verify="raise") as cache:
        serve(cache, prompt(1, 24))
        overwrite_pools(cache)
        assert serve(cache, prompt(1, 25)).host_hit == 24
work()
(thread := threading.Thread(target=work)).start()
thread.join()
assert not torch._C._cuda_hasPrimaryContext(0)
""")


@pytest.mark.parametrize("ending", ["cache.close()", "del cache, lease; gc.collect()", "pass"])
def test_a_child_forked_in_mid_copy_ends_cleanly_and_the_parent_goes_on(ending):
    run_script(f"""
import gc, os, signal, torch
from support import *
cache = small_cache(device="cuda", swa=64, verify="raise")
serve(cache, prompt(1, 24))
stall(*[torch.cuda.current_stream()] * 5)
with cache.acquire(prompt(1, 32)) as lease:
    commit_unwritten(cache, lease, prompt(1, 32)[24:])
assert cache.capacity().copies_in_flight
if (child := os.fork()) == 0:
    signal.alarm(30)
    {ending}
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
overwrite_pools(cache)
assert serve(cache, prompt(1, 25)).host_hit == 24
""")
