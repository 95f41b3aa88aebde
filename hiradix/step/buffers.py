"""One block of device memory that holds all of a step's tensors, and filling it."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix.errors import InvalidArgumentError
from hiradix.layout import FULL, Layout
from hiradix.native import upload_into
from hiradix.planner.requests import Batch
from hiradix.store.pages import OwnPages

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


class StepBuffers:
    """Step tensors at fixed addresses, for a CUDA graph. From `PrefixCache.step_buffers`."""

    def __init__(
        self, layout: Layout, device: torch.device, tokens: int, requests: int, length: int
    ) -> None:
        self._layout, self._device = layout, device
        self._limits = {"tokens": tokens, "requests": requests, "length": length}
        components, pages = len(layout.components), layout.pages_for(length)
        shapes = Fields(
            tokens=(8, (tokens,)),
            positions=(8, (tokens,)),
            slots=(8, (components, tokens)),
            real_tokens=(4, (1,)),
            lengths=(4, (requests,)),
            query_starts=(4, (requests + 1,)),
            tables=(4, (components, requests, pages)),
        )
        self._places, self._size = [], 0
        for item, shape in shapes:
            self._places.append((self._size, item, shape))
            # Attention kernels may load tables as vectors.
            self._size += -(-item * math.prod(shape) // 16) * 16
        with torch.inference_mode(False):  # Or they could not be refilled outside that mode.
            self._block = torch.empty(self._size, dtype=torch.uint8, device=device)
            typed = {8: self._block.view(torch.int64), 4: self._block.view(torch.int32)}
            self._fields = Fields(
                *(
                    typed[item].as_strided(shape, _strides(shape), start // item)
                    for start, item, shape in self._places
                )
            )
        self._batch: Batch | None = None

    def _require_room(self, layout: Layout, device: torch.device, **sizes: int) -> None:
        if layout != self._layout or device != self._device:
            raise InvalidArgumentError("the step buffers were made for another layout or device")
        for name, size in sizes.items():
            if size > self._limits[name]:
                raise InvalidArgumentError(
                    f"the step needs {name}={size}, but its buffers have {self._limits[name]}"
                )

    def _fill(self, batch: Batch, pages: OwnPages) -> Fields[NDArray[Any]]:
        """Write every byte, padding included: a model may have changed any of them in place.

        Returns the same values on the host.
        """
        if self._batch is not None and self._batch.stale is None:
            self._batch.stale = "its buffers hold a newer step"
        self._batch = batch
        block = np.zeros(self._size, np.uint8)
        host: Fields[NDArray[Any]] = Fields(
            *(np.ndarray(shape, f"i{item}", block.data, at) for at, item, shape in self._places)
        )
        _describe(self._layout, batch, pages, host)
        upload_into(self._block, block)
        return host


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[i + 1 :]) for i in range(len(shape))]


def _describe(layout: Layout, batch: Batch, pages: OwnPages, out: Fields[NDArray[Any]]) -> None:
    size, tokens, requests = layout.page_size, len(batch.tokens), len(batch.requests)
    out.real_tokens[0] = tokens
    out.query_starts[requests:] = tokens
    out.slots[:, tokens:] = NO_SLOT
    if not requests:
        return
    starts, counts = np.array([batch.starts, batch.counts], np.int64)
    lengths, ends = starts + counts, counts.cumsum()
    positions = np.add(np.arange(tokens), (lengths - ends).repeat(counts), out.positions[:tokens])
    out.tokens[:tokens] = batch.tokens
    out.query_starts[1 : requests + 1] = ends
    ranks, rank = layout.context_parallel
    out.lengths[:requests] = (lengths + (ranks - 1 - rank)) // ranks

    # Flat indices are several times as fast as pairs.
    tables = out.tables.reshape(len(out.tables), -1)
    rows, widths = np.arange(requests) * out.tables.shape[2], -(-lengths // size)
    full = tables[FULL]
    for row, width, request in zip(rows.tolist(), widths.tolist(), batch.requests, strict=True):
        full[row : row + width] = request.pages[:width]
    for c in range(1, len(tables)):
        # The pages behind the window stay 0: they are not locked, so they may change.
        firsts = layout.first_page_of_each(c, starts)
        cells = (rows + firsts)[:, None] + np.arange((widths - firsts).max())
        cells = np.minimum(cells, (rows + widths - 1)[:, None])
        tables[c][cells] = pages.translate(c, full.take(cells))
    page = positions // size
    out.slots[:, :tokens] = (tables.take(page + rows.repeat(counts), 1) - page) * size + positions
    if ranks > 1:
        out.slots[:, :tokens][:, positions % ranks != rank] = NO_SLOT
