"""Stream order on a real GPU. Each test stalls one side, so that a missing wait shows."""

import functools

import pytest
import torch
from support import (
    Request,
    assert_idle,
    assert_reads,
    commit_unwritten,
    copy_streams,
    new_rows,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    small_layout,
    stall,
    write_all,
)

from hiradix import HostMemoryError, Layout
from hiradix._base.plans import copies as plans
from hiradix._base.plans.copies import ArenaShape
from hiradix._transfer.cuda_copy_engine import CudaCopyEngine, Tuning
from hiradix._transfer.host.memory import HostMemory, load_cupy

pytestmark = pytest.mark.gpu

A, B = prompt(1, 32), prompt(2, 32)


@pytest.fixture(params=[Tuning(), Tuning(1024, 3, 0, 1)], ids=["kernel", "dma"])
def cache(request):
    engine = functools.partial(CudaCopyEngine, tuning=request.param)
    layout = small_layout([None, 8] * 4)
    with small_cache(layout, full=36, swa=36, device="cuda", engine=engine) as cache:
        # A kernel's first launch can wait for the whole GPU, which would hide a race.
        serve(cache, prompt(9, 32))
        overwrite_pools(cache)
        serve(cache, prompt(9, 33))
        cache.flush()
        cache.synchronize()
        yield cache
        assert_idle(cache)


def stalled_forward(cache, tokens):
    """Commit a prompt whose writes are still queued behind a stall."""
    request = Request(cache, tokens)
    batch = [(request, tokens)]
    rows = [new_rows(cache, batch, layer) for layer in cache.layout.layers]
    step = cache.prepare([(request.lease, tokens)])
    stall(torch.cuda.current_stream())
    for layer, tensors in enumerate(rows):
        step.write(layer, *tensors)
    return request.lease, step


def test_a_backup_follows_the_forward_that_wrote_its_source(cache):
    lease, step = stalled_forward(cache, A)
    step.commit()
    lease.release()
    assert not torch.cuda.current_stream().query(), "the CPU waited"
    overwrite_pools(cache)
    assert serve(cache, [*A, 0]).host_hit == 32


def test_a_backup_follows_a_forward_on_another_stream(cache):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        lease, step = stalled_forward(cache, A)
    step.commit()
    lease.release()
    cache.synchronize()
    side.synchronize()
    overwrite_pools(cache)
    assert serve(cache, [*A, 0]).host_hit == 32


def test_a_forward_follows_the_backup_of_the_pages_that_it_takes(cache):
    stall(*copy_streams(cache, "backup"))
    serve(cache, A)
    serve(cache, B)
    assert cache.match([*A, 0]).host_hit > 0
    assert serve(cache, [*A, 0]).hit == 32


def test_a_restore_follows_the_backups_of_its_source_and_of_its_target(cache):
    serve(cache, A)
    overwrite_pools(cache)
    stall(*copy_streams(cache, "backup"))
    serve(cache, B)
    cache.acquire([*A, 0]).release()  # Into B's pages, which are still to be read.
    cache.synchronize()
    assert serve(cache, [*B, 0]).host_hit == 32

    cache.flush()
    stall(*copy_streams(cache, "backup"))
    serve(cache, A)
    cache.evict_device()
    assert serve(cache, [*A, 0]).host_hit == 32


def test_a_restore_follows_the_last_forward_that_used_its_target(cache):
    serve(cache, A)
    overwrite_pools(cache)
    lease, _ = stalled_forward(cache, B)
    lease.release()
    assert serve(cache, [*A, 0]).host_hit == 32


def test_a_step_waits_for_the_restore_of_another_lease(cache):
    serve(cache, A)
    overwrite_pools(cache)
    stall(*copy_streams(cache, "restore"))
    cache.acquire([*A[:32], 0]).release()
    assert cache.capacity().copies_in_flight == 1
    assert serve(cache, [*A, 1]).hit == 32


def test_copies_queued_behind_a_stall_keep_their_own_pages(cache):
    stall(*copy_streams(cache, "backup"))
    for tag in range(4):
        serve(cache, prompt(tag, 8))
    overwrite_pools(cache)
    stall(*copy_streams(cache, "restore"))
    first, second = (Request(cache, prompt(tag, 9)) for tag in (0, 3))
    for request in (first, second):
        with request.lease:
            assert request.prefill().lease.host_hit == 8


def test_a_whole_request_never_waits_for_the_gpu():
    with small_cache(device="cuda", verify="raise") as cache:
        serve(cache, A[:24])
        overwrite_pools(cache)
        rows = torch.ones((1, 1, 8), device="cuda")

        def run():
            with cache.acquire([*A[:24], 0]) as lease:
                for token in range(9):
                    step = cache.prepare([(lease, [token])])
                    for layer in cache.layout.layers:
                        step.write(layer, rows, rows)
                    step.commit()
            cache.evict_device()

        for _ in range(3):  # Loads the kernels, and fills torch's pool of pinned blocks.
            stall(torch.cuda.current_stream())
            run()
            cache.synchronize()
        for _ in range(5):
            stall(torch.cuda.current_stream())
        stalled = torch.cuda.current_stream().record_event()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not stalled.query()
        assert_idle(cache)


def test_a_read_from_the_gpu_does_not_wait_for_all_queued_backups():
    """SGLang reads a length back as it starts a prefill, just when the backups start."""
    layout = Layout.for_attention([None] * 32, kv_heads=8, head_dim=256, dtype="bfloat16")
    number = torch.ones(1, device="cuda")
    with small_cache(layout, full=8192, host="4GiB", device="cuda", pack=False) as cache:
        for _ in range(2):  # The first lap loads the kernels.
            cache.flush()
            cache.synchronize()
            stall(torch.cuda.current_stream())
            for tag in range(16):
                with cache.acquire(tokens := prompt(tag, 512)) as lease:
                    commit_unwritten(cache, lease, tokens)
            torch.cuda._sleep(1_000_000)  # The first of the backups gets the DMA unit.
            assert number.item() == 1
            cache.poll()
        assert cache.capacity().copies_in_flight > 4


def test_many_components_go_in_one_copy():
    engine = functools.partial(CudaCopyEngine, tuning=Tuning(dma_bytes=40, wave_bytes=1))
    with small_cache(small_layout([None, *range(2, 14)]), device="cuda", engine=engine) as cache:
        serve(cache, A[:24])
        overwrite_pools(cache)
        assert serve(cache, A[:25]).host_hit == 24


def test_copies_cross_the_chunks_of_an_arena(monkeypatch):
    monkeypatch.setattr(plans, "_MAX_CHUNK", 1 << 16)
    engine = functools.partial(CudaCopyEngine, tuning=Tuning(dma_bytes=0))
    tokens = prompt(1, 2000)
    with small_cache(full=2048, swa=2048, host="1MiB", device="cuda", engine=engine) as cache:
        serve(cache, tokens)
        overwrite_pools(cache)
        request = Request(cache, [*tokens, 0])
        step = cache.prepare([(request.lease, [0])])
        write_all(cache, step, [(request, [0])])
        assert_reads(cache, step, [(request, [0])])
        assert request.lease.host_hit == 2000


def test_cuda_works_after_a_registration_fails():
    cupy, device = load_cupy()[0], torch.device("cuda", 0)
    memory = HostMemory(ArenaShape(chunks=3, plane_bytes=1 << 16))
    third = memory.bytes.data_ptr() + (2 << 20)
    cupy.cuda.runtime.hostRegister(third, 4096, 0)  # CUDA refuses to register it again.
    with pytest.raises(HostMemoryError, match="failed after 2 MiB"):
        memory.pin(cupy, device)
    assert torch.ones(3, device=device).sum().item() == 3
    cupy.cuda.runtime.hostUnregister(third)
    memory.pin(cupy, device)  # Would fail if the first two were still registered.
    memory.unpin()


def test_a_step_follows_the_step_on_another_stream_that_wrote_its_hit(cache):
    with torch.cuda.stream(torch.cuda.Stream()):
        lease, step = stalled_forward(cache, A)
        step.commit()
        lease.release()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert serve(cache, [*A, 0]).device_hit == 32
