"""Packing is exact, and all copy engines give the reference's bytes. `make sanitize` runs this."""

import numpy as np
import pytest
import torch
from engines import ENGINES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hiradix import Buffer, Component, Layout
from hiradix._base.plans.codes import BF16, KINDS, longest_packed
from hiradix._base.plans.copies import (
    PACKED,
    PLANES,
    ArenaShape,
    CopyPlan,
    Extent,
    Transfer,
    round_up,
)
from hiradix._base.plans.host_pages import PageFormat
from hiradix._transfer.codec import pack, unpack
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.executor import Executor

FLOATS = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
UNWRITTEN = 0xAB


def floats(values, dtype):
    return torch.from_numpy(values).to(getattr(torch, dtype)).view(torch.uint8).numpy()


def normal(rng, size, dtype, scale=1.0):
    """Plain bytes are DSA's rows: 512 of FP8, four scales, and 64 of bf16."""
    if dtype != "uint8":
        count = size // getattr(torch, dtype).itemsize
        return floats(rng.standard_normal(count) * np.resize(scale, count), dtype)
    rows = size // 656 + 1
    fields = [(512, "float8_e4m3fn"), (16, "float32"), (128, "bfloat16")]
    parts = [normal(rng, rows * n, kind, scale).reshape(rows, n) for n, kind in fields]
    return np.hstack(parts).ravel()[:size]


def sprinkled(rng, size, dtype):
    """With NaNs, infinities, denormals and whatever else random bits are."""
    data = normal(rng, size, dtype)
    data[::523] = rng.integers(256, size=len(data[::523]))
    return data


CONTENTS = {
    "normal": normal,
    "small": lambda rng, size, dtype: normal(rng, size, dtype, 2.0 ** rng.integers(-40, 0)),
    "outlier channels": lambda rng, size, dtype: normal(rng, size, dtype, [100] + [1] * 63),
    "sparse": lambda rng, size, dtype: normal(rng, size, dtype, rng.random(997) < 0.8),
    "specials": sprinkled,
    "zeros": lambda rng, size, dtype: np.zeros(size, np.uint8),
    "ones": lambda rng, size, dtype: np.full(size, 255, np.uint8),
    "random": lambda rng, size, dtype: rng.integers(256, size=size, dtype=np.uint8),
}


def layout_of(dtype, *sizes, tags=0):
    item = getattr(torch, dtype).itemsize
    buffers = [Buffer(i, "kv", (size // item,), dtype) for i, size in enumerate(sizes)]
    buffers += [Buffer(len(sizes), "tags", (tags,), "int8")] if tags else []
    return Layout([Component("full", buffers)], 1)


def pages_of(layout, names, seed=0):
    rng, size = np.random.default_rng(seed), PLANES * PageFormat.of(layout)[0].slice_bytes
    return np.stack([CONTENTS[name](rng, size, layout.buffers[0].dtype) for name in names])


class Trip:
    """Pages of `contents`, backed up as `runs` of a count and a stride. The stride 0 is raw."""

    def __init__(self, where, engine, layout, contents, runs, *, survey=True):
        count = len(contents)
        pools = Pools(layout, torch.empty(0, device=where).device, [2 * count + 1], {})
        (self.page,), (self.raws,) = pools.formats, pools.raw
        order = np.random.default_rng(0).permutation(2 * count + 1).astype(np.int32) + 1
        self.sources, self.targets = order[:count], order[count:-1]
        self.whole = torch.zeros(contents.shape, dtype=torch.uint8)
        for raw, (start, size, *_) in zip(self.raws, self.page.pieces, strict=True):
            self.whole[:, start : start + size] = torch.from_numpy(contents[:, start:][:, :size])
            raw.random_()
            raw[self.sources.tolist()] = self.whole[:, start : start + size].to(where)
        self.before = [raw.cpu().clone() for raw in self.raws]
        longest = longest_packed(self.page.slice_bytes)
        self.extents, offset, spill = [], 0, 2 * count * longest
        for i, (pages, stride) in enumerate(runs):
            extent = Extent(offset, pages, self.page.slice_bytes)
            if stride:
                spill -= pages * (longest - stride)
                extent = Extent(offset, pages, stride, PACKED, spill, longest - stride)
            self.extents.append(extent)
            offset = extent.end + 48 * (i % 2)
        shape = ArenaShape.for_budget(PLANES * 2 * count * longest)
        self.copier = Executor(pools, shape, copy_engine=engine)
        self.host = self.copier.memory.host
        self.host.bytes.fill_(UNWRITTEN)
        transfer = Transfer(0, self.sources, tuple(self.extents))
        self.copier.submit(CopyPlan(1, "backup", (transfer,), survey=survey))

    def restore(self):
        transfer = Transfer(0, self.targets, tuple(self.extents))
        self.copier.submit(CopyPlan(2, "restore", (transfer,), after=1))
        (result,) = self.copier.finished("restore", wait=True)
        assert (result.error, result.sizes) == (None, b"")

    def sizes(self):
        (result,) = self.copier.finished("backup", wait=True)
        assert result.error is None
        return np.frombuffer(result.sizes, np.int32).tolist()

    def check(self):
        """Restores, checks every byte at both ends, and returns the reported sizes."""
        self.restore()
        sizes, expected_sizes = self.sizes(), []
        singles = [extent.piece(i, 1) for extent in self.extents for i in range(extent.pages)]
        for extent, slices in zip(singles, self.whole.unflatten(1, (PLANES, -1)), strict=True):
            found = torch.cat([self.host.view(range_)[:, 0] for range_ in extent.ranges], 1)
            if extent.format == PACKED:
                slices, needed = pack(slices, self.page.kinds)
                found = found * (torch.arange(found.shape[1]) < needed[:, None])
            assert torch.equal(found, slices), extent
            expected_sizes.append(needed.max().item() if extent.format == PACKED else 0)
        assert sizes in ([], expected_sizes)
        for raw, expected in zip(self.raws, self.before, strict=True):
            expected[self.targets.tolist()] = expected[self.sources.tolist()]
            assert torch.equal(raw.cpu(), expected)
        self.copier.close()
        return sizes


@ENGINES
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_bit_pattern_comes_back_among_its_like_and_among_others(where, engine, dtype):
    item = getattr(torch, dtype).itemsize
    patterns = np.arange(256**item).astype(f"<u{item}")
    among_ones = np.resize(floats(np.ones(1), dtype).view(patterns.dtype), (len(patterns), 16))
    among_ones[:, 5] = patterns
    alike = patterns.repeat(1 if item == 2 else 64)
    data = np.concatenate([alike, among_ones.ravel()]).view(np.uint8)
    layout = layout_of(dtype, 1 << 17)
    contents = np.resize(data, (-(-len(data) >> 17), 1 << 17))
    runs = [(len(contents), PageFormat.of(layout)[0].usual_bytes)]
    trip = Trip(where, engine, layout, contents, runs)
    trip.check()
    assert pack(trip.whole, trip.page.kinds)[1].sum() < 0.95 * contents.size  # Many were coded.


@ENGINES
@pytest.mark.parametrize("dtype", [*FLOATS, "uint8"])
@pytest.mark.parametrize(
    ("sizes", "tags"),
    [([12288], 0), ([584] * 32, 272), ([300002, 18, 56832], 9001)],
    ids=["short-block", "584-and-tags", "odd-and-long"],
)
def test_pages_of_every_content_format_and_stride_share_a_copy(where, engine, dtype, sizes, tags):
    layout = layout_of(dtype, *sizes, tags=tags)
    (page,) = PageFormat.of(layout)
    usual, longest = page.usual_bytes, longest_packed(page.slice_bytes)
    names = [*CONTENTS, "random", "normal", "random", "normal", "random", "specials"]
    runs = [(8, usual), (2, 0), (1, longest), (2, usual - 64), (1, usual)]
    found = Trip(where, engine, layout, pages_of(layout, names), runs).check()
    assert found[5] < found[0] < page.slice_bytes < found[7] <= longest


@ENGINES
@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    dtype=st.sampled_from([*FLOATS, "uint8"]),
    units=st.sampled_from([48, 49, 80, 127, 128, 129, 256, 300]),
    runs=st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from([0, 0.1, 0.7, 0.9])), min_size=1, max_size=5
    ),
    data=st.data(),
)
def test_any_pages_give_the_references_bytes(where, engine, dtype, units, runs, data):
    layout, count = layout_of(dtype, 200, units * 256 - 214), sum(n for n, _ in runs)
    names = data.draw(st.lists(st.sampled_from(list(CONTENTS)), min_size=count, max_size=count))
    contents = pages_of(layout, names, data.draw(st.integers(0, 1 << 32)))
    runs = [(pages, 16 * int(units * share)) for pages, share in runs]
    sizes = Trip(where, engine, layout, contents, runs).check()
    assert len(sizes) == count * any(stride for _, stride in runs)


@ENGINES
@pytest.mark.parametrize("short", [0, 16])
def test_only_a_page_that_overflows_is_reported_and_needs_its_spill(where, engine, short):
    layout = layout_of("bfloat16", 1 << 16)
    contents = pages_of(layout, ["normal"])
    needed = pack(torch.from_numpy(contents).view(PLANES, -1), [BF16])[1].max().item()
    trip = Trip(where, engine, layout, contents, [(1, round_up(needed, 16) - short)], survey=False)
    assert trip.sizes() == [needed] * bool(short)
    trip.extents = [trip.extents[0].ranges[0]]
    trip.restore()
    (pool,) = trip.raws
    assert torch.equal(pool[trip.targets[0]], pool[trip.sources[0]]) == (not short)


@ENGINES
@pytest.mark.parametrize("most", [2, 256])
def test_damaged_pages_spoil_only_themselves(where, engine, most):
    layout = layout_of("uint8", 100_000)
    runs = [(4, PageFormat.of(layout)[0].usual_bytes)]
    trip = Trip(where, engine, layout, pages_of(layout, ["normal"] * 4), runs)
    trip.sizes()
    trip.host.view(trip.extents[0])[:, 1].random_(most)
    trip.host.view(trip.extents[0])[:, 2, 16:].random_(most)
    trip.restore()
    (found,), (expected,) = trip.raws, trip.before
    expected[trip.targets.tolist()] = expected[trip.sources.tolist()]
    wrong = (found.cpu() != expected).any(1).nonzero().flatten().tolist()
    assert wrong == sorted(trip.targets[1:3].tolist())


@given(
    st.binary(min_size=1, max_size=96),
    st.integers(1, 300),
    st.sets(st.sampled_from(KINDS), min_size=1),
)
@settings(deadline=None)
def test_the_reference_is_exact_and_needs_only_the_bytes_that_it_counts(pattern, units, kinds):
    row = torch.from_numpy(np.resize(np.frombuffer(pattern, np.uint8), (1, 16 * units)))
    packed, size = pack(row, list(kinds))
    assert size.item() <= packed.shape[1] == longest_packed(16 * units)
    assert torch.equal(unpack(packed[:, : size.item()], 16 * units, list(kinds)), row)


def test_the_format_is_the_documented_one():
    values = np.array([0x3F80, 0xBF01, 0x4005, 0x8001, 0x3E80, *[0x3F80] * 27], np.uint16)
    packed, size = pack(torch.from_numpy(values.view(np.uint8))[None], [BF16])
    # The base is 128. From there the steps are -1, -2, 0, 4 for the zero, -3, and then all -1.
    end, mask, headers = [14, 0, 0, 0], [1, 0, 0, 0], [81 + 128 - 40, 0, 0, 0]
    rests, sides = [0, 0x81, 5, 0x81, *[0] * 28], [0b11110011, 255, 255, 255]
    distances = [0b0000_1_10_1, 0b1111_100_1, 255, 255, 0b01111111, 0, 0, 0]
    assert packed[0, : size.item()].tolist() == [*end, *mask, *headers, *rests, *sides, *distances]


@pytest.mark.parametrize("dtype", [*FLOATS, "uint8"])
@pytest.mark.parametrize("size", [1 << 17, 1 << 20])
def test_normal_values_fit_the_first_stride(dtype, size):
    layout = layout_of(dtype, size)
    (page,) = PageFormat.of(layout)
    slices = torch.from_numpy(pages_of(layout, ["normal"] * 2)).view(2 * PLANES, -1)
    assert pack(slices, page.kinds)[1].max() <= page.usual_bytes < page.slice_bytes / 1.12
