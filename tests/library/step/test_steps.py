"""Step tensors: their values, padding, narrowing, context parallelism and CUDA graphs."""

from dataclasses import replace

import pytest
import torch
from support import (
    Request,
    assert_idle,
    copy_streams,
    forward,
    kv_bytes,
    new_rows,
    odd_layout,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    small_layout,
    stall,
    write_all,
)

from hiradix import InvalidArgumentError, LayoutError, StaleStepError
from hiradix._base.keys import Key, as_tokens


def test_a_step_describes_a_mixed_batch(device):
    with small_cache(device=device) as cache:
        old, new = Request(cache, prompt(1, 13)).prefill(), Request(cache, prompt(2, 3))
        step = cache.prepare([(old.lease, [7]), (new.lease, new.prompt)])
        full, swa = step.pages(0), step.pages(1)
        assert step.tokens.tolist() == [7, *new.prompt]
        assert step.positions.tolist() == [13, 0, 1, 2]
        assert step.query_starts.tolist() == [0, 1, 4]
        assert (full.lengths.tolist(), full.window, swa.window) == ([14, 3], None, 8)
        assert (full.table.dtype, full.kv[0].shape) == (torch.int32, (17, 4, 1, 8))
        assert (full.table > 0).int().tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]
        assert (swa.table > 0).int().tolist() == [[0, 1, 1, 1], [1, 0, 0, 0]]
        a, b = swa.table[0, 3].item() * 4, swa.table[1, 0].item() * 4
        assert step.slots(1).tolist() == [a + 1, b, b + 1, b + 2]
        ragged = step.ragged_pages(0)
        assert ragged.indptr.tolist() == [0, 4, 5]
        assert ragged.indices.tolist() == full.table[full.table > 0].tolist()
        assert ragged.last_page_len.tolist() == [2, 3]


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("count", [1, 7])
def test_a_request_is_described_alike_alone_and_in_a_batch(page_size, count):
    cache = small_cache(small_layout(page_size=page_size), full=128, swa=128)
    ours, other = (Request(cache, prompt(n, 13 + 9 * n)).prefill().lease for n in (1, 2))

    def described(*leases):
        step = cache.prepare([(lease, [5] * count) for lease in leases])
        width = -(-(ours.length + count) // page_size)
        tensors = [step.positions[-count:]]
        for layer in (0, 1):
            pages = step.pages(layer)
            assert not pages.table[-1, width:].any()
            tensors += [step.slots(layer)[-count:], pages.table[-1, :width], pages.lengths[-1:]]
        return [tensor.tolist() for tensor in tensors]

    assert described(ours) == described(other, ours)


@pytest.mark.parametrize("host", [0, "1MiB"])
def test_other_requests_windows_do_not_shred_a_shared_prefix(host):
    cache = small_cache(small_layout((None, 48), page_size=1), full=4096, swa=4096, host=host)
    shared = prompt(1, 40)
    for length in range(10, 46):  # Each window starts one token further into the prefix.
        serve(cache, shared + prompt(length, length))
        cache.synchronize()
    serve(cache, [*shared, 0])
    cache.check()
    found = cache._context.runtime.planner.match(Key(as_tokens([*shared, 0])))
    assert len(found.path) <= 2
    cache.evict_device()
    assert serve(cache, [*shared, 1]).hit == (40 if host else 0)
    assert_idle(cache)


def test_buffers_keep_their_addresses_and_reset_all_padding(device):
    with small_cache(device=device) as cache:
        buffers = cache.step_buffers(tokens=8, requests=3, length=16)

        def tensors(step):
            pages = step.pages(1)
            return [step.tokens, step.positions, step.slots(1), *pages[1:4]]

        first = tensors(cache.prepare([], buffers=buffers))
        for tensor in first:
            tensor.fill_(5)
        second = tensors(cache.prepare([(cache.acquire([9, 9]), [9, 9])], buffers=buffers))
        assert [t.data_ptr() for t in first] == [t.data_ptr() for t in second]
        assert [t.tolist() for t in second] == [
            [9, 9, 0, 0, 0, 0, 0, 0],
            [0, 1, 0, 0, 0, 0, 0, 0],
            [4, 5, -1, -1, -1, -1, -1, -1],
            [[1, 0, 0, 0], [0] * 4, [0] * 4],
            [2, 0, 0],
            [0, 2, 2, 2],
        ]


@pytest.mark.parametrize("length", [1 << 14, 1 << 19])
@pytest.mark.parametrize("native", [True, False], ids=["usual", "without-the-extension"])
def test_large_buffers_hold_the_step_and_only_padding_beside_it(
    device, length, native, monkeypatch
):
    def tensors(step):
        pages = [tensor for layer in (0, 1) for tensor in step.pages(layer)[1:4]]
        return [step.tokens, step.positions, step.slots(0), step.slots(1), *pages]

    if not native:
        monkeypatch.setattr("hiradix._library.step.buffers.extension", lambda _: None)
    with small_cache(full=128, swa=128, device=device) as cache:
        buffers = cache.step_buffers(tokens=9, requests=3, length=length)
        a, b = (Request(cache, prompt(n, 13 * n)).prefill().lease for n in (1, 2))
        for batch in ([(a, [1, 2]), (b, [3])], [(a, [4])], [], [(b, [5]), (a, [6])]):
            real = [tensor.clone() for tensor in tensors(cache.prepare(batch))]
            count = len(real[0])
            padded = tensors(cache.prepare(batch, buffers=buffers))
            for tensor, values, padding in zip(
                padded, real, [0, 0, -1, -1, *[0, 0, count] * 2], strict=True
            ):
                expected = torch.full_like(tensor, padding)
                expected[tuple(map(slice, values.shape))] = values
                assert torch.equal(tensor, expected)
            for tensor in padded:
                tensor.data.fill_(5)  # Unseen by torch's version counter, as a kernel's write is.


def test_padding_is_not_written_even_if_the_model_gives_it_real_slots(device):
    with small_cache(device=device) as cache:
        serve(cache, prompt(1, 8))
        request = Request(cache, prompt(2, 3))
        buffers = cache.step_buffers(tokens=8, requests=1, length=8)
        step = cache.prepare([(request.lease, request.prompt)], buffers=buffers)
        for layer in (0, 1):
            step.slots(layer)[3:] = 9
        write_all(cache, step, [(request, request.prompt)])
        step.commit()
        assert serve(cache, prompt(1, 9)).hit == 8


def test_the_unpadded_view_narrows_everything_and_leaves_the_step_intact(device):
    with small_cache(device=device) as cache:
        request = Request(cache, prompt(1, 3))
        buffers = cache.step_buffers(tokens=8, requests=4, length=8)
        step = cache.prepare([(request.lease, request.prompt)], buffers=buffers, layerwise=True)

        def sizes(view):
            tensors = (view.tokens, view.positions, view.slots(1), *view.pages(1)[1:4])
            return list(map(len, tensors))

        real = step.unpadded()
        assert sizes(real) == [3, 3, 3, 1, 1, 2]
        with pytest.raises(LayoutError, match=r"\(3, 1, 8\)"):
            real.write(0, *new_rows(cache, [(request, request.prompt)], 0, padded_to=8))
        assert sizes(step) == [8, 8, 8, 4, 4, 5]
        write_all(cache, real, [(request, request.prompt)])
        step.commit()
        request.tokens += request.prompt
        request.decode([1])
        with pytest.raises(StaleStepError):
            real.pages(0)


@pytest.mark.parametrize(
    ("limits", "named"),
    [((2, 2, 8), "tokens=6"), ((8, 1, 8), "requests=2"), ((8, 2, 2), "length=3")],
)
def test_a_step_too_large_for_its_buffers_changes_nothing(limits, named):
    cache = small_cache()
    batch = [(cache.acquire(prompt(tag, 3)), prompt(tag, 3)) for tag in (1, 2)]
    earlier = cache.prepare(batch)
    buffers = cache.step_buffers(**dict(zip(("tokens", "requests", "length"), limits, strict=True)))
    with pytest.raises(InvalidArgumentError, match=named):
        cache.prepare(batch, buffers=buffers)
    earlier.wait()
    earlier.commit()


def test_a_step_is_stale_once_its_buffers_or_its_lease_move_on():
    cache = small_cache()
    a, b = cache.acquire([1]), cache.acquire([2])
    buffers = cache.step_buffers(tokens=1, requests=1, length=4)
    first = cache.prepare([(a, [1])], buffers=buffers)
    second = cache.prepare([(b, [2])], buffers=buffers)
    third = cache.prepare([(b, [2])])
    third.wait()
    third.commit()
    for step, cause in ((first, "buffers hold"), (second, "newer step"), (third, "has ended")):
        for use in (step.commit, step.wait, lambda step=step: step.positions):
            with pytest.raises(StaleStepError, match=cause):
                use()
    assert (a.length, b.length) == (0, 1)


def test_a_step_that_missed_a_layer_is_not_committed():
    cache = small_cache()
    request = Request(cache, prompt(1, 5))
    step = cache.prepare([(request.lease, request.prompt)])
    step.write(0, *new_rows(cache, [(request, request.prompt)], 0))
    with pytest.raises(InvalidArgumentError, match=r"layers \[1\]"):
        step.commit()
    assert cache.match(request.prompt).hit == 0


def test_write_takes_rows_that_are_strided(device):
    with small_cache(device=device) as cache:
        step = cache.prepare([(cache.acquire([1, 2, 3]), [1, 2, 3])])
        k = torch.randn(3, 3, 8, device=device)[:, 1:2]
        v = torch.randn(8, 1, 3, device=device).permute(2, 1, 0)
        step.write(0, k, v)
        for pool, rows in zip(step.pages(0).kv, (k, v), strict=True):
            assert torch.equal(pool.flatten(0, 1)[step.slots(0)], rows)


def test_a_layer_in_two_components_needs_one_named():
    step = small_cache(odd_layout(4)).prepare([])
    with pytest.raises(InvalidArgumentError, match=r"\['full', 'packed'\]"):
        step.pages(3)
    with pytest.raises(InvalidArgumentError, match="layer 9 has no buffers"):
        step.pages(9)
    assert step.pages(3, "packed").window == 8


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_context_parallel_rank_stores_only_its_own_tokens(device, rank):
    layout = replace(small_layout(page_size=8), context_parallel=(4, rank))
    with small_cache(layout, device=device, verify="raise") as cache:
        buffers = cache.step_buffers(tokens=24, requests=2, length=32)
        request = Request(cache, prompt(1, 18))
        step = cache.prepare([(request.lease, request.prompt)], buffers=buffers)
        owned = [p < 18 and p % 4 == rank for p in range(24)]
        assert (step.slots(0) >= 0).tolist() == owned
        assert step.pages(0).lengths.tolist() == [sum(owned), 0]
        assert step.pages(0).kv[0].shape[1] == 2
        forward(cache, [(request, request.prompt)], buffers=buffers)
        request.lease.release()
        overwrite_pools(cache)
        assert serve(cache, prompt(1, 20), generate=[1, 2, 3]).host_hit == 16
        assert_idle(cache)


class Graph:
    """A captured forward that writes its rows and copies out all that attention would read."""

    def __init__(self, cache):
        self.cache = cache
        self.buffers = cache.step_buffers(tokens=8, requests=2, length=32)
        self.rows = torch.zeros((2, 2, 8, 1, 8), device="cuda")
        step = cache.prepare([], buffers=self.buffers)
        self.model(step)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.seen = self.model(step)

    def model(self, step):
        step.positions.add_(2)
        seen = []
        for layer in (0, 1):
            step.write(layer, *self.rows[layer])
            pages = step.pages(layer)
            seen.append(pages.kv[0][pages.table[0]].flatten(0, 1))
        return seen

    def reads_right(self, request, **options):
        new = request.next_chunk()
        for layer in (0, 1):
            self.rows[layer] = torch.stack(new_rows(self.cache, [(request, new)], layer, 8))
        step = self.cache.prepare([(request.lease, new)], buffers=self.buffers, **options)
        self.graph.replay()
        assert step.positions[len(new) :].tolist() == [2] * (8 - len(new))
        seen = [rows.view(torch.uint8).flatten(1).cpu() for rows in self.seen]
        step.commit()
        start, tokens = len(request.tokens), request.tokens + new
        request.tokens = tokens
        keys = [c.buffers[0] for c in self.cache.layout.components]
        return all(
            torch.equal(rows[first : len(tokens)], kv_bytes(key, tokens)[first:])
            for rows, key, first in zip(seen, keys, (0, max(0, start - 7)), strict=True)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [True, False], ids=["waits", "control-without-the-wait"])
def test_a_restore_between_two_replays_is_seen_by_the_second(waits):
    with small_cache(device="cuda") as cache:
        graph = Graph(cache)
        first = Request(cache, prompt(1, 19), chunk=8)
        with first.lease:
            assert [graph.reads_right(first) for _ in range(3)] == [True] * 3
        overwrite_pools(cache)
        serve(cache, prompt(2, 11))  # The restore lands in other slots.

        for _ in range(3):
            stall(*copy_streams(cache, "restore"))
        second = Request(cache, prompt(1, 21))
        assert second.lease.host_hit == 16
        assert graph.reads_right(second, layerwise=not waits) == waits


@pytest.mark.gpu
def test_a_step_without_buffers_refuses_capture():
    with small_cache(device="cuda") as cache:
        step = cache.prepare([(cache.acquire([1]), [1])])
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step.positions.add_(0)
            with pytest.raises(InvalidArgumentError, match="with buffers"):
                step.pages(0)
