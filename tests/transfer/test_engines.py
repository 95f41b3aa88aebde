"""Every copy engine and kernel moves exactly the right bytes. `make sanitize` runs this file."""

import warnings

import numpy as np
import pytest
import torch
from engines import ENGINES
from support import assert_idle, odd_layout, overwrite_pools, prompt, serve, small_cache, stall

from hiradix._base.errors import InvariantError
from hiradix._base.plans.copies import PACKED, ArenaShape, CopyPlan, Extent, Transfer
from hiradix._transfer import executor
from hiradix._transfer.device import native
from hiradix._transfer.device.checksum import checksums, reference_checksums
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.executor import Executor


def random_pools(layout, device, pages=40):
    pools = Pools(layout, torch.empty(0, device=device).device, [pages] * 3, {})
    for buffers in pools.raw:
        for raw in buffers:
            raw.random_()
    return pools


@ENGINES
@pytest.mark.parametrize("page_size", [1, 4, 128])
def test_a_round_trip_fills_its_targets_and_nothing_else(where, engine, page_size):
    pools = random_pools(odd_layout(page_size), where)
    before = [[raw.clone() for raw in buffers] for buffers in pools.raw]
    copier = Executor(pools, ArenaShape.for_budget(16 << 20), copy_engine=engine)
    order = np.random.default_rng(page_size).permutation(40).astype(np.int32) + 1
    sources, targets = order[:17], order[17:34]
    offset, extents = 0, []
    for page in pools.formats:
        extents.append([])
        for count in (1, 11, 2, 3):
            extents[-1].insert(0, Extent(offset, count, page.slice_bytes))
            offset += count * page.slice_bytes + 48

    for id_, direction, handles in ((1, "backup", sources), (2, "restore", targets)):
        transfers = tuple(Transfer(c, handles, tuple(runs)) for c, runs in enumerate(extents))
        copier.submit(CopyPlan(id_, direction, transfers, after=id_ - 1))
    results = [*copier.finished("restore", wait=True), *copier.finished("backup", wait=True)]

    assert [(r.id, r.error) for r in results] == [(2, None), (1, None)]
    for buffers, originals in zip(pools.raw, before, strict=True):
        for raw, expected in zip(buffers, originals, strict=True):
            expected[targets.tolist()] = expected[sources.tolist()]
            assert torch.equal(raw, expected)
    copier.close()


@ENGINES
@pytest.mark.parametrize("page_size", [1, 3, 16, 256])
def test_a_host_hit_gives_the_written_bytes(where, engine, page_size):
    layout, tokens = odd_layout(page_size), prompt(1, 2 * page_size + 45)
    options = {"device": where, "engine": engine, "verify": "raise"}
    with small_cache(layout, full=1024, swa=1024, host="16MiB", **options) as cache:
        serve(cache, tokens, chunk=200, generate=[5, 6])
        overwrite_pools(cache)
        lease = serve(cache, [*tokens, 5, 6, 7])
        assert lease.hit == lease.host_hit == (len(tokens) + 2) // page_size * page_size
        assert_idle(cache)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["backup", "restore"])
def test_the_cuda_engine_refuses_a_plan_that_does_not_fit(direction):
    pools, shape = random_pools(odd_layout(1), "cuda"), ArenaShape(2, 1 << 16)
    copier, size = Executor(pools, shape), pools.formats[0].slice_bytes
    assert not pools.formats[0].kinds
    copier.memory.host.bytes.fill_(7)
    before = [raw.clone() for raw in pools.raw[0]]

    def submit(handles, extent, component=0):
        transfer = Transfer(component, np.array(handles, np.int32), (extent,))
        copier.submit(CopyPlan(1, direction, (transfer,)))

    last = Extent(shape.chunk_bytes + shape.plane_bytes - 2 * size, 2, size)
    for *arguments, cause in [
        ([1, 2], Extent(0, 2, 32), f"have 32 bytes in a plane, but the pools' have {size}"),
        ([1, 2], Extent(0, 2, size, PACKED), "packed bytes"),
        ([1, 2], last._replace(offset=last.offset + 16), "not inside a plane"),
        ([1, 2], Extent(shape.total_bytes, 2, size), "not inside a plane"),
        ([1, 2], Extent(-16, 2, size), "not inside a plane"),
        ([1, 2], last._replace(spill_offset=shape.plane_bytes, spill_stride=16), "not inside"),
        ([1], last, "pairs 1 device pages with 2 host pages"),
        ([1, 41], last, "only the pages 1 to 40"),
        ([1, -1], last, "only the pages 1 to 40"),
        ([1, 2], last, 3, "no component 3"),
    ]:
        with pytest.raises(InvariantError, match=cause):
            submit(*arguments)
    copier.synchronize()
    assert all(map(torch.equal, before, pools.raw[0])) and (copier.memory.host.bytes == 7).all()
    submit([1, 40], last)
    assert [result.error for result in copier.finished(direction, wait=True)] == [None]
    copier.close()


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 3, 128])
def test_the_checksum_kernel_equals_its_reference(page_size):
    pools = random_pools(odd_layout(page_size), "cuda")
    pages = torch.tensor([7, 0, 40, 7, 13], dtype=torch.int32, device="cuda")
    for c, buffers in enumerate(pools.raw):
        expected = reference_checksums([raw.cpu() for raw in buffers], pages.cpu())
        assert torch.equal(checksums(pools, c, len(buffers), pages).cpu(), expected)


def test_uploads_of_any_size_keep_their_bytes_behind_a_stall(device):
    where = torch.empty(0, device=device).device
    random, uploads = np.random.default_rng(0), []
    if device == "cuda":
        stall(torch.cuda.current_stream())
    for size in (0, 1, 17, 3999, 4000, 4001, 5000, 5000, 3_000_001):
        array = random.integers(256, size=size, dtype=np.uint8)
        uploads.append((native.upload(array, where), array.copy()))
        array[:] = 0
    assert all(np.array_equal(tensor.cpu(), expected) for tensor, expected in uploads)


@pytest.mark.gpu
@pytest.mark.parametrize("missing", ["extension", "CuPy"])
def test_without_a_part_the_torch_path_serves_after_one_warning(missing, monkeypatch):
    executor._warn_once.cache_clear()
    if missing == "CuPy":
        monkeypatch.setattr(executor, "load_cupy", lambda: (None, "CuPy is missing"))
    else:
        for module in (native, executor):
            monkeypatch.setattr(module, "extension_problem", lambda _: "extension is missing")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with small_cache(odd_layout(4), device="cuda", verify="raise") as cache:
                serve(cache, prompt(1, 21))
                overwrite_pools(cache)
                assert serve(cache, prompt(1, 22)).host_hit == 20
                assert_idle(cache)
    assert [f"{missing} is missing" in str(w.message) for w in caught] == [True]
