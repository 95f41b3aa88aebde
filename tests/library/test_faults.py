"""Faults that users have reported against prefix caches, one scenario for each kind.

Pages have 4 tokens and the window is 8, so resuming at n needs the two SWA pages before n.
Every forward here compares all the bytes that attention would read. Scenario 7 is in
test_ranks.py and scenario 12 in test_host_memory.py.
"""

from dataclasses import replace

import pytest
import torch
from support import (
    Request,
    assert_idle,
    assert_reads,
    forward,
    odd_layout,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    small_layout,
    write_all,
)

from hiradix import CacheFullError, CopyError, Media, Namespace, StaleStepError
from hiradix.testing._manual_copies import ManualCopies

A, B, C = (prompt(tag, 16) for tag in (1, 2, 3))


def held(**options):
    copies = ManualCopies()
    return small_cache(engine=copies, **options), copies


def table(cache, request, layer):
    step = cache.prepare([(request.lease, request.next_chunk() or [0])])
    return step.pages(layer).table[0].tolist()


def swa_tokens_held(cache):
    return cache.capacity().device["swa"].held


def test_01_stale_translation(device):
    with small_cache(full=48, swa=32, device=device, verify="raise") as cache:
        serve(cache, A)
        early = Request(cache, [*A, 0])
        earlier_step = cache.prepare([(early.lease, [0])])
        old_pages = earlier_step.pages(0).table[0, :4].tolist()
        early.lease.release()
        cache.evict_device()
        b = Request(cache, B).prefill()
        assert set(table(cache, b, 0)) & set(old_pages)

        a = Request(cache, [*A, 0]).prefill()
        assert a.lease.host_hit == 16
        assert table(cache, a, 0)[:4] != old_pages
        with pytest.raises(StaleStepError, match="released"):
            earlier_step.pages(1)

        b.lease.release()
        cache.evict_device(component="swa")
        c = Request(cache, C[:12]).prefill()
        cache.evict_device()  # Frees B's FULL pages, whose old SWA pages are C's now.
        for request in (a, c):
            request.decode([1, 2]).lease.release()
        assert_idle(cache)


def test_02_page_reused_under_a_backup():
    cache, copies = held(full=20, swa=20)
    serve(cache, A)
    serve(cache, prompt(2, 20))
    assert copies.pending[0].direction == "backup"
    copies.complete()
    assert serve(cache, [*A, 0]).host_hit == 16


def test_02_host_page_reused_under_a_restore():
    cache, copies = held(host=12 * 256)
    serve(cache, A)
    overwrite_pools(cache)
    a = Request(cache, [*A, 0])
    for tag in range(2, 8):
        serve(cache, prompt(tag, 8))
        cache.evict_device()
        copies.complete("backup")
    assert [plan.direction for plan in copies.pending] == ["restore"]
    assert cache.stats().host_evicted_pages > 0
    assert a.prefill().lease.host_hit == 16


def test_02_restore_into_the_page_of_an_aborted_forward():
    """With the forward still queued on a GPU: test_streams.py."""
    cache, _ = held(full=20, swa=20)
    serve(cache, A)
    overwrite_pools(cache)
    b = Request(cache, prompt(2, 20))
    step = cache.prepare([(b.lease, b.prompt)])
    b.lease.release()
    a = Request(cache, [*A, 0])
    with pytest.raises(StaleStepError):
        write_all(cache, step, [(b, b.prompt)])
    assert a.prefill().lease.host_hit == 16


def test_03_order_inside_the_copy_path():
    """With stalled streams on a GPU: test_streams.py."""
    cache, copies = held()
    for tokens in (A, B):
        serve(cache, tokens[:8])
    moved = [plan.transfers[0].handles.tolist() for plan in copies.pending]
    assert moved == [[1, 2], [3, 4]]
    overwrite_pools(cache)
    assert [serve(cache, tokens[:9]).host_hit for tokens in (A, B)] == [8, 8]


@pytest.mark.parametrize("direction", ["backup", "restore"])
def test_04_split_during_a_copy(direction):
    cache, copies = held(layout=small_layout([None, 64]))
    serve(cache, A)
    if direction == "restore":
        overwrite_pools(cache)
        cache.acquire([*A, 0]).release()
    assert [plan.direction for plan in copies.pending] == [direction]
    with cache.acquire([*A[:8], 0]) as half:
        assert half.hit == 8
    cache.evict_device()
    cache.evict_host()
    assert cache.capacity().host.held == 8 * 256
    copies.complete()
    assert [serve(cache, [*A[:n], 0]).hit for n in (8, 16)] == [8, 16]
    assert_idle(cache)


def test_05_lock_leak():
    cache = small_cache()
    long = prompt(1, 32)
    serve(cache, long[:16])
    a = Request(cache, long).prefill()
    cache.evict_device(component="swa")  # A's path has no SWA on the device before token 24.
    b = Request(cache, [*long[:16], 0]).prefill()
    assert b.lease.host_hit == 16
    a.lease.release()
    cache.synchronize()
    after_one = cache.capacity()
    a.lease.release()
    for _ in range(100):
        assert cache.match([*long, 0]).hit == 32
    assert cache.capacity() == after_one
    cache.evict_device()
    assert swa_tokens_held(cache) == 12
    b.decode([1]).lease.release()
    assert_idle(cache)


def test_06_exhaustion():
    cache, wanted = small_cache(full=128, swa=16), prompt(1, 44)
    serve(cache, wanted[:40], chunk=4)
    overwrite_pools(cache)
    with cache.acquire(wanted) as lease:
        cache.synchronize()
        assert (lease.host_hit, swa_tokens_held(cache)) == (40, 12)
        assert cache.stats().restore_bytes == (10 + 2) * 256

    overwrite_pools(cache)
    other = Request(cache, B[:8]).prefill()
    cache.synchronize()
    before = cache.capacity(), cache.stats(), cache.match(wanted)
    with pytest.raises(CacheFullError, match="3 'swa' pages"):
        cache.acquire(wanted)
    assert (cache.capacity(), cache.stats(), cache.match(wanted)) == before

    other.decode(B[8:]).lease.release()  # Its SWA now lies on inner nodes too.
    assert cache.capacity().device["swa"].free < 12
    assert serve(cache, wanted).host_hit == 40
    assert_idle(cache)


def repeat_padded_steps(device, times, rows, check):
    """Pad `rows` real tokens to 8, after a full batch, with a model that shifts positions."""
    with small_cache(device=device) as cache:
        buffers = cache.step_buffers(tokens=8, requests=2, length=8)
        full = Request(cache, A[:8])
        forward(cache, [(full, full.prompt)], buffers=buffers)
        request = Request(cache, B[:rows])
        values = torch.full((8, 1, 8), torch.nan, device=device)
        values[:rows] = 1
        pools = [pool for layer in (0, 1) for pool in cache.prepare([]).pages(layer).kv]
        before = [pool.view(torch.int32).clone() for pool in pools]
        for _ in range(times):
            step = cache.prepare([(request.lease, request.prompt)], buffers=buffers)
            step.positions.add_(2)
            for layer in (0, 1):
                step.write(layer, values, values)
        for i, (pool, old) in enumerate(zip(pools, before, strict=True)):
            changed = (pool.view(torch.int32) != old).flatten(0, 1).flatten(1).any(1)
            assert changed.nonzero().flatten().tolist() == step.slots(i // 2)[:rows].tolist()
            assert not pool[0].any() and not pool[-1].any()
        check(step)


def test_08_padding(device):
    def check(step):
        assert step.slots(1)[3:].tolist() == [-1] * 5

    repeat_padded_steps(device, 5000, 3, check)


def test_09_key_collision():
    cache = small_cache(full=128, swa=128)
    spaces = [Namespace(adapter="x"), Namespace(salt="x"), Namespace(salt=b"x"), Namespace()]
    cat, dog = (Namespace(salt="s", media=[Media(4, name)]) for name in ("cat", "dog"))
    assert [serve(cache, A[:9], space).hit for space in (*spaces, cat, dog)] == [0] * 5 + [4]
    assert cache.match(A[:9], Namespace(salt="s")).hit == 4
    overwrite_pools(cache)
    assert [serve(cache, A[:9], space).hit for space in (*spaces, cat, dog)] == [8] * 6


@pytest.mark.parametrize("fails", [False, True], ids=["abort", "failure"])
def test_10_abort_or_failure_mid_copy(fails):
    cache, copies = held()
    serve(cache, A)
    overwrite_pools(cache)
    a, b = Request(cache, [*A, 0]), Request(cache, [*A, 1])
    a.lease.release()
    if fails:
        copies.fail(pages=2)
        with pytest.raises(CopyError, match="restore failed"):
            b.prefill()
    else:
        b.prefill()
    b.lease.release()
    assert serve(cache, [*A, 2]).hit == (0 if fails else 16)
    assert_idle(cache)


def test_10_what_was_computed_from_a_failed_restore_is_dropped():
    cache, copies = held()
    serve(cache, A)
    overwrite_pools(cache)
    request = Request(cache, [*A, *B]).prefill()
    request.lease.release()
    copies.fail("restore")
    cache.poll()
    assert isinstance(request.lease.error, CopyError)
    assert cache.match([*A, *B, 0]).hit == 0
    assert_idle(cache)


def test_10_a_restore_from_a_failed_backup_is_no_hit():
    cache, copies = held()
    serve(cache, A)
    cache.evict_device()
    request = Request(cache, [*A, 0])
    copies.fail("backup")
    copies.complete()
    with pytest.raises(CopyError, match="backup failed"):
        request.prefill()
    request.lease.release()
    assert cache.match([*A, 0]).hit == 0
    assert_idle(cache)


def test_11_flush():
    cache, copies = held(full=20, swa=20, host=16 * 256)
    serve(cache, A)
    cache.flush()
    serve(cache, B)
    cache.evict_device()
    assert copies.pending[0].id == 1
    copies.complete()
    assert (cache.match([*A, 0]).hit, serve(cache, [*B, 0]).host_hit) == (0, 16)
    assert_idle(cache)


@pytest.mark.parametrize("fault", ["copy", "damage"])
def test_11_a_flushed_request_does_not_take_over_the_bad_pages_of_another(fault):
    cache, copies = held(swa=64, verify="log")
    sound = Request(cache, [*A, 0])
    serve(cache, A)
    overwrite_pools(cache)
    victim = Request(cache, [*A, 1])
    cache.flush()
    if fault == "copy":
        copies.fail("restore")
    else:
        step = cache.prepare([(victim.lease, [1])])
        pages = step.pages(0)
        pages.kv[0][pages.table[0, 0]] = 0
        step.commit()
    cache.synchronize()
    assert victim.lease.error is not None
    sound.prefill().decode([2, 3])
    assert sound.lease.error is None
    for request in (sound, victim):
        request.lease.release()
    assert_idle(cache)


def test_13_speculative_decoding(device):
    with small_cache(device=device, verify="raise") as cache:
        request, draft = Request(cache, A).prefill(), [1, 2, 3, 4, 5, 6]
        forward(cache, [(request, draft)], accepted=[1])
        assert request.lease.length == 17
        assert [usage.held for usage in cache.capacity().device.values()] == [20, 12]
        request.decode([7, 8, 9]).lease.release()
        assert cache.match([*A, *draft, 0]).hit == 16
        assert serve(cache, [*A, 1, 7, 8, 9, 0]).hit == 20
        assert_idle(cache)


def test_14_swa_hit_rate_collapses():
    cache = small_cache(full=1024, swa=32, host=0)
    a, b = prompt(1, 32), prompt(2, 32)
    for tokens in (a, b):
        serve(cache, tokens, chunk=4)
    with Request(cache, prompt(3, 200), chunk=4).prefill().lease:
        assert [cache.match([*tokens, 0]).hit for tokens in (a, b)] == [32, 32]
    hits = [serve(cache, prompt(4, 16) + prompt(tag, 60), chunk=4).hit for tag in (5, 6, 7)]
    assert hits[2] == 16


def test_15_hit_without_all_its_state():
    cache, tokens = small_cache(host=0), prompt(1, 24)
    serve(cache, tokens[:8])
    running = Request(cache, tokens).prefill().decode([1, 2, 3, 4])
    serve(cache, [*tokens[:8], 0])
    cache.evict_device(12, "swa")
    swa = cache.capacity().device["swa"]
    assert (swa.evictable, swa.held) == (8, 8)  # [0, 8), and [20, 28)
    assert serve(cache, [*tokens, 0], chunk=4).hit == 8
    running.lease.release()

    cache = small_cache(odd_layout(4), swa=64)
    serve(cache, tokens)
    overwrite_pools(cache)
    assert serve(cache, [*tokens, 0]).host_hit == 24


def test_16_restore_convoy():
    cache, copies = held(swa=28)
    serve(cache, A)
    overwrite_pools(cache)
    batch = [(Request(cache, [*A, i]), [i]) for i in range(5)]
    assert [request.lease.hit for request, _ in batch] == [16] * 5
    assert len(copies.pending) == 1
    forward(cache, batch[::-1])


def test_report_wrong_position_after_a_restore_of_184832_tokens(device):
    layout, length = small_layout([None, 128], page_size=256), 184_832
    options = {"full": length + 16384, "swa": 8192, "host": "64MiB", "verify": "raise"}
    with small_cache(layout, device=device, **options) as cache:
        tokens = prompt(1, length)
        serve(cache, tokens, chunk=4096)
        serve(cache, prompt(2, length + 8192), chunk=4096)
        request = Request(cache, tokens + prompt(3, 4096 + 250), chunk=4096).prefill()
        assert request.lease.host_hit == length
        for accepted in (1, 6, 0, 3):
            forward(cache, [(request, prompt(4 + accepted, 6))], accepted=[accepted])
        request.lease.release()
        assert_idle(cache)


@pytest.mark.parametrize("rank", [0, 1])
def test_report_padded_positions_compete_for_real_slots(device, rank):
    layout = replace(small_layout(), context_parallel=(2, rank))
    with small_cache(layout, device=device) as cache:
        buffers = cache.step_buffers(tokens=8, requests=8, length=16)
        requests = [Request(cache, prompt(tag, 4 + tag)).prefill() for tag in range(3)]
        for token in range(4):
            batch = [(request, [token]) for request in requests]
            step = cache.prepare([(r.lease, new) for r, new in batch], buffers=buffers)
            step.positions[3:] = rank  # Padding that looks as if this rank owned it.
            write_all(cache, step, batch)
            real = step.unpadded()
            assert len(real.positions) == len(real.slots(0)) == 3
            assert_reads(cache, real, batch)
            step.commit()
            for request in requests:
                request.tokens.append(token)


def test_report_padding_accumulates(device):
    def check(step):
        assert step.positions.tolist() == [2, 3, 4, 5, 6, 7, 2, 2]

    repeat_padded_steps(device, 4200, 6, check)
