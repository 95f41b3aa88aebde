"""Packing is exact or says that it overflowed. `make sanitize` runs this file."""

import numpy as np
import pytest
import torch
from engines import ENGINES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hiradix import Buffer, Component, Layout
from hiradix._format import PageFormat, packed_size
from hiradix._plans import PACKED, PLANES, RAW, ArenaShape, CopyPlan, Extent, Transfer
from hiradix._store.pools import Pools
from hiradix._transfer.codec import pack, to_slices, unpack
from hiradix._transfer.executor import Executor

SPECIALS = [0x8000, 0x0001, 0x807F, 0x7F80, 0xFF80, 0x7FC0, 0x7F81, 0xFFFF, 0x7F7F, 0x0080]


def normal(rng, size, scale=1.0):
    return ((rng.standard_normal(size) * scale).astype(np.float32).view(np.uint32) >> 16).astype(
        np.uint16
    )


def sprinkled(rng, size, patterns, every):
    bits = normal(rng, size)
    bits[::every] = rng.choice(patterns, len(bits[::every]))
    return bits


FITTING = {
    "zeros": lambda rng, size: np.zeros(size, np.uint16),
    "normal": lambda rng, size: normal(rng, size, 10.0 ** rng.integers(-36, 37)),
    "denormals": lambda rng, size: rng.integers(1 << 16, size=size, dtype=np.uint16) & 0x807F,
    "nans": lambda rng, size: rng.integers(1 << 16, size=size, dtype=np.uint16) | 0x7F80,
    "specials": lambda rng, size: sprinkled(rng, size, SPECIALS, 131),
    "outlier channels": lambda rng, size: sprinkled(rng, size, normal(rng, 99, 1e5), 64),
    "sparse": lambda rng, size: normal(rng, size) * (rng.random(size) < 0.5),
}
KINDS = FITTING | {
    "random": lambda rng, size: rng.integers(1 << 16, size=size, dtype=np.uint16),
    "borderline": lambda rng, size: normal(rng, size, np.where(rng.random(size) < 0.025, 1e-6, 1)),
}


def as_bytes(bits):
    return torch.from_numpy(bits.view(np.uint8))


def layout_of(*widths, rest=0):
    buffers = [Buffer(i, "kv", (width,), "bfloat16") for i, width in enumerate(widths)]
    buffers += [Buffer(len(widths), "rest", (rest,), "uint8")] if rest else []
    return Layout([Component("full", buffers)], 1)


def round_trip(where, engine, layout, contents, runs):
    """Back up pages of bits as (count, packed) `runs`, and restore them elsewhere.

    Checks every byte at both ends, and returns whether each page overflowed.
    """
    count, rng = len(contents), np.random.default_rng(0)
    pools = Pools(layout, torch.empty(0, device=where).device, [2 * count + 1], {})
    (page,), (raws,) = pools.formats, pools.raw
    assert page.packed_bytes < page.slice_bytes
    order = rng.permutation(2 * count + 1).astype(np.int32) + 1
    sources, targets = order[:count], order[count:-1]
    whole = torch.zeros((count, PLANES * page.slice_bytes), dtype=torch.uint8)
    for raw, (start, size, *_) in zip(raws, page.pieces, strict=True):
        whole[:, start : start + size] = as_bytes(contents)[:, start : start + size]
        raw.random_()
        raw[sources.tolist()] = whole[:, start : start + size].to(where)
    before = [raw.cpu().clone() for raw in raws]
    extents, offset = [], 0
    for i, (pages, packed) in enumerate(runs):
        format_ = PACKED if packed else RAW
        extents.append(Extent(offset, pages, page.stride(format_), format_))
        offset += pages * extents[-1].stride + 48 * (i % 2)

    copier = Executor(pools, ArenaShape.for_budget(PLANES * offset), engine=engine)
    copier.memory.host.bytes.fill_(0xAB)
    for id_, direction, handles in ((1, "backup", sources), (2, "restore", targets)):
        copier.submit(CopyPlan(id_, direction, (Transfer(0, handles, tuple(extents)),), id_ - 1))
    (restore,), (backup,) = (copier.finished(way, wait=True) for way in ("restore", "backup"))
    assert (backup.error, restore.error, restore.overflowed) == (None, None, ())

    (plain, _), (reference, flags) = (to_slices(whole, page, packed=p) for p in (False, True))
    singles = [extent.piece(i, 1) for extent in extents for i in range(extent.pages)]
    for i, extent in enumerate(singles):
        if extent.format == PACKED:
            assert torch.equal(copier.memory.host.view(extent)[:, 0], reference[i]), i
        else:
            assert torch.equal(copier.memory.host.view(extent)[:, 0], plain[i]), i
            flags[i] = False
    assert backup.overflowed == tuple(
        e.offset for e, bad in zip(singles, flags, strict=True) if bad
    )
    for raw, expected in zip(raws, before, strict=True):
        found, lost = raw.cpu(), targets[flags.numpy()].tolist()
        expected[targets.tolist()] = expected[sources.tolist()]
        expected[lost] = found[lost]
        assert torch.equal(found, expected)
    copier.close()
    return flags.tolist()


def pages_of(layout, kinds, seed):
    rng, size = np.random.default_rng(seed), PLANES * PageFormat.of(layout)[0].slice_bytes // 2
    return np.stack([KINDS[kind](rng, size) for kind in kinds])


@ENGINES
def test_every_pattern_comes_back_by_code_and_by_escape(where, engine):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    among_ones = np.full((1 << 16, 64), 0x3F80, np.uint16)
    among_ones[:, 5] = patterns
    contents = np.concatenate([patterns, among_ones.ravel()]).reshape(-1, 1 << 16)
    runs = [(len(contents), True)]
    assert not any(round_trip(where, engine, layout_of(1 << 16), contents, runs))


@ENGINES
@pytest.mark.parametrize(
    "layout",
    [layout_of(6144), layout_of(*[292] * 32, rest=272), layout_of(30001, 9, 28416, rest=9001)],
    ids=["short-block", "584-and-tags", "odd-and-long"],
)
def test_what_models_produce_fits_and_random_bits_overflow(where, engine, layout):
    kinds = [*FITTING, "random", "random", "normal", "random", *FITTING]
    runs = [(8, True), (2, False), (1, True), (7, True)]
    flags = round_trip(where, engine, layout, pages_of(layout, kinds, 0), runs)
    assert [i for i, flag in enumerate(flags) if flag] == [7, 10]


@ENGINES
@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    units=st.sampled_from([48, 49, 80, 127, 128, 176, 256, 300]),
    rest=st.sampled_from([0, 24, 1000]),
    runs=st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=5),
    data=st.data(),
)
def test_any_pages_give_the_references_bytes(where, engine, units, rest, runs, data):
    layout, count = layout_of(100, units * 128 - 107, rest=rest), sum(n for n, _ in runs)
    kinds = data.draw(st.lists(st.sampled_from(list(KINDS)), min_size=count, max_size=count))
    contents = pages_of(layout, kinds, data.draw(st.integers(0, 1 << 32)))
    assert len(round_trip(where, engine, layout, contents, runs)) == count


@given(st.lists(st.integers(0, 0xFFFF), min_size=1, max_size=48), st.integers(1, 300))
@settings(deadline=None)
def test_the_reference_is_exact_unless_it_says_otherwise(values, units):
    row = as_bytes(np.resize(np.array(values, np.uint16), (1, 8 * units)))
    packed, overflowed = pack(row)
    assert packed.shape == (1, packed_size(16 * units))
    assert overflowed.item() or torch.equal(unpack(packed, 16 * units), row)


@ENGINES
def test_a_block_holds_exactly_forty_escapes(where, engine):
    contents = np.full((2, 16384), 0x3F80, np.uint16)
    contents[0, 1024:2024:25] = contents[1, 1024:2048:25] = 0x0101
    assert round_trip(where, engine, layout_of(16384), contents, [(2, True)]) == [False, True]


def test_the_format_is_the_documented_one():
    values = np.array([0x3F80, 0xBF01, 0, 0x8001, 0x3F80, 0x3F80, 0x3F80, 0x1A05], np.uint16)
    packed, _ = pack(as_bytes(values)[None])
    rests, codes = [0, 0x81, 0, 0x81, 0, 0, 0, 5], [0xFF, 0x00, 0xFF, 0xFF]
    # The small value drags the mean down to 114, so the codes reach only up to 121.
    assert packed[0].tolist() == [*rests, *codes, 107, 127, 126, 127, 127, 127, 0x34, *[0] * 13]


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("width", [128, 292, 512, 1024])
def test_a_packed_page_takes_at_most_78_percent(page_size, width):
    layout = Layout.for_attention(
        [None] * 32, kv_heads=1, head_dim=width, dtype="bfloat16", page_size=page_size
    )
    (page,) = PageFormat.of(layout)
    assert page.packed_bytes <= 0.78 * page.slice_bytes
