"""A step's values: positions, write slots and page tables, worked out on the host."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hiradix._base.geometry import Geometry
from hiradix._base.layout import FULL
from hiradix._planner.device_pages import OwnPages
from hiradix._planner.frontends.own.batch import Batch, LeasedRequest

NO_SLOT = -1
"""The slot of a padded token, and of one that another context-parallel rank owns."""

T = TypeVar("T")


class Fields(NamedTuple, Generic[T]):
    tokens: T
    positions: T
    slots: T  # (components, tokens)
    real_tokens: T
    lengths: T
    query_starts: T
    tables: T  # (components, requests, pages)


def describe(geometry: Geometry, batch: Batch, pages: OwnPages, out: Fields[NDArray[Any]]) -> None:
    """Write the batch's values, and the padding after them, to every array of `out`.

    In the tables, the pages behind a window are 0: they are not locked, so they may change.
    """
    tokens, requests = len(batch.tokens), len(batch.requests)
    out.real_tokens[0] = tokens
    out.query_starts[0], out.query_starts[requests:] = 0, tokens
    out.lengths.fill(0)
    out.tables.fill(0)
    if tokens < len(out.tokens):
        out.tokens[tokens:] = out.positions[tokens:] = 0
        out.slots[:, tokens:] = NO_SLOT
    if not requests:
        return
    out.tokens[:tokens] = batch.tokens
    (_describe_one if requests == 1 else _describe_many)(geometry, batch, pages, out)
    ranks, rank = geometry.context_parallel
    if ranks > 1:
        out.lengths[:requests] = (out.lengths[:requests] + (ranks - 1 - rank)) // ranks
        out.slots[:, :tokens][:, out.positions[:tokens] % ranks != rank] = NO_SLOT


def state_slots(
    geometry: Geometry, requests: Sequence[LeasedRequest], room: int
) -> NDArray[np.int64]:
    """For each component of state, three rows of `room` slots: sources, targets, targets.

    The model never sees the last row, so nothing that it does to its padding misleads a write.
    """
    slots = np.zeros((len(geometry.states), 3, room), np.int64)
    slots[:, 1:] = NO_SLOT
    for index, rows in enumerate(slots[:, :, : len(requests)]):
        rows[0] = [request.states[index].source for request in requests]
        rows[1:] = [request.states[index].target for request in requests]
    return slots


def _describe_one(
    geometry: Geometry, batch: Batch, pages: OwnPages, out: Fields[NDArray[Any]]
) -> None:
    """Describe a step of one request, such as a prefill chunk, by slices instead of gathers."""
    size = geometry.page_size
    (request,), (start,), (count,) = batch.requests, batch.starts, batch.counts
    out.lengths[0] = start + count
    positions = out.positions[:count]
    positions[:] = np.arange(start, start + count)
    width, (page, skipped) = geometry.pages_for(start + count), divmod(start, size)
    out.tables[FULL, 0, :width] = request.pages[:width]
    for c in range(1, len(out.tables)):
        window = out.tables[:, :1, geometry.first_page(c, start) : width]
        window[c] = pages.translate(c, window[FULL])
    slots = out.tables[:, 0, page:width]
    if size > 1:
        # Within a page, a token's slot and its position differ by the same amount.
        shifts = ((slots - np.arange(page, width)) * size).repeat(size, 1)
        np.add(shifts[:, skipped : skipped + count], positions, out.slots[:, :count])
    else:
        out.slots[:, :count] = slots


def _describe_many(
    geometry: Geometry, batch: Batch, pages: OwnPages, out: Fields[NDArray[Any]]
) -> None:
    size, tokens, requests = geometry.page_size, len(batch.tokens), len(batch.requests)
    starts = np.frombuffer(array("Q", batch.starts), np.int64)
    rows = np.arange(requests) * out.tables.shape[2]
    if tokens == requests:
        lengths, token_rows, positions = starts + 1, rows, starts
        out.query_starts[:requests] = np.arange(requests)
    else:
        counts = np.array(batch.counts, np.int64)
        lengths, ends, token_rows = starts + counts, counts.cumsum(), rows.repeat(counts)
        positions = np.arange(tokens) + (lengths - ends).repeat(counts)
        out.query_starts[1 : requests + 1] = ends
    out.positions[:tokens] = positions
    out.lengths[:requests] = lengths

    widths = (lengths + (size - 1)) // size
    joined = b"".join([request.row for request in batch.requests])
    if len(joined) > 4 * widths.sum():  # Some have pages reserved beyond this step.
        pairs = zip(batch.requests, widths.tolist(), strict=True)
        joined = b"".join([request.row[:width] for request, width in pairs])
    columns = np.arange(out.tables.shape[2], dtype=np.int32)
    used = columns < widths.astype(np.int32)[:, None]
    out.tables[FULL, :requests][used] = np.frombuffer(joined, np.int32)

    # Flat indices are several times as fast as pairs.
    tables = out.tables.reshape(len(out.tables), -1)
    for c in range(1, len(tables)):
        firsts = geometry.rules[c].first_page_of_each(starts)
        cells = np.arange((widths - firsts).max())[:, None] + (rows + firsts)
        np.minimum(cells, rows + widths - 1, out=cells)
        tables[c][cells] = pages.translate(c, tables[FULL].take(cells))
    page = positions // size
    out.slots[:, :tokens] = (tables.take(page + token_rows, 1) - page) * size + positions
