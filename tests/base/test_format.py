"""The host format of pages that several ranks share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hiradix import Buffer, Component, Layout
from hiradix._base.plans.copies import ALIGN, PLANES
from hiradix._base.plans.host_pages import PageFormat, Sharers, shared

BUFFERS = st.lists(
    st.tuples(st.integers(1, 9000), st.sampled_from(["bfloat16"] * 3 + ["uint8"]), st.booleans()),
    min_size=1,
    max_size=6,
)


def formats(layout, ranks):
    return [PageFormat.of(shared(layout, Sharers(ranks, rank)))[-1] for rank in range(ranks)]


@settings(deadline=None)
@given(BUFFERS, st.integers(1, PLANES))
def test_every_byte_has_one_place_one_writer_and_is_read_by_its_rank(shapes, ranks):
    buffers = [Buffer(i, "b", (n,), dtype, sharded=own) for i, (n, dtype, own) in enumerate(shapes)]
    pages = formats(Layout([Component("full", buffers)], 1), ranks)
    assert len({(page.slice_bytes, page.usual_bytes, page.kinds) for page in pages}) == 1
    assert sorted(plane for page in pages for plane in page.written) == list(range(PLANES))
    plane_of = np.arange(PLANES).repeat(pages[0].slice_bytes)

    def contents(rank, piece):
        tag = piece.buffer + 8 * rank * buffers[piece.buffer].sharded
        return 1 + (tag << 20) + piece.offset + np.arange(piece.size)

    host = np.zeros(len(plane_of), np.int64)
    for rank, page in enumerate(pages):
        image = np.zeros_like(host)
        for piece in page.pieces:
            assert piece.start % ALIGN == piece.offset % ALIGN == 0
            image[piece.start : piece.start + piece.size] = contents(rank, piece)
        host = np.where(np.isin(plane_of, page.written), image, host)
    for rank, page in enumerate(pages):
        seen = host * np.isin(plane_of, page.read)
        sizes = [0] * len(buffers)
        for piece in page.pieces:
            assert (seen[piece.start : piece.start + piece.size] == contents(rank, piece)).all()
            assert piece.offset == sizes[piece.buffer]
            sizes[piece.buffer] += piece.size
        assert sizes == [buffer.row_bytes for buffer in buffers]


@pytest.mark.parametrize("ranks", [2, 3, 8, 16])
def test_an_identical_page_takes_what_it_takes_on_one_rank(ranks):
    layout = Layout(
        [Component("full", [Buffer(i, "kv", (576,), "bfloat16") for i in range(61)])], 1
    )
    (alone,), page = formats(layout, 1), formats(layout, ranks)[-1]
    assert page.slice_bytes == alone.slice_bytes > page.usual_bytes == alone.usual_bytes


@pytest.mark.parametrize("ranks", [2, 4, 8, 16])
def test_a_rank_neither_pays_for_nor_reads_the_states_of_others(ranks):
    layout = Layout([Component("state", [Buffer(0, "ssm", (4096,), "float32")], state=True)])
    (alone,), page = formats(layout, 1), formats(layout, ranks)[1]
    assert page.slice_bytes == ranks * alone.slice_bytes
    assert page.read == page.written == range(1, PLANES, ranks)
