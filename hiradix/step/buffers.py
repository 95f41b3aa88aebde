"""One block of device memory that holds all of a step's tensors, and filling it."""

from __future__ import annotations

import math
from collections.abc import Callable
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
            tokens=("int64", (tokens,)),
            positions=("int64", (tokens,)),
            slots=("int64", (components, tokens)),
            real_tokens=("int32", (1,)),
            lengths=("int32", (requests,)),
            query_starts=("int32", (requests + 1,)),
            tables=("int32", (components, requests, pages)),
        )
        self._places, size = [], 0
        for dtype, shape in shapes:
            end = size + math.prod(shape) * np.dtype(dtype).itemsize
            self._places.append((slice(size, end), dtype, shape))
            size = -(-end // 16) * 16  # Attention kernels may load tables as vectors.
        with torch.inference_mode(False):  # Or they could not be refilled outside that mode.
            self._block = torch.empty(size, dtype=torch.uint8, device=device)
            self._fields = self._carve(
                lambda at, dtype: self._block[at].view(getattr(torch, dtype))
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
        block = np.zeros(len(self._block), np.uint8)
        host = self._carve(lambda at, dtype: block[at].view(dtype))
        _describe(self._layout, batch, pages, host)
        upload_into(self._block, block)
        return host

    def _carve(self, view: Callable[[slice, str], Any]) -> Fields[Any]:
        return Fields(*(view(at, dtype).reshape(shape) for at, dtype, shape in self._places))


def _describe(layout: Layout, batch: Batch, pages: OwnPages, out: Fields[NDArray[Any]]) -> None:
    size, tokens, requests = layout.page_size, len(batch.tokens), len(batch.requests)
    starts, counts = np.array(batch.starts, np.int64), np.array(batch.counts, np.int64)
    lengths, ends = starts + counts, np.cumsum(counts)
    rows = np.repeat(np.arange(requests), counts)
    positions = np.arange(tokens) + (lengths - ends)[rows]
    out.tokens[:tokens], out.positions[:tokens], out.real_tokens[0] = (
        batch.tokens,
        positions,
        tokens,
    )
    out.query_starts[1:] = tokens
    out.query_starts[1 : requests + 1] = ends
    out.slots[:] = NO_SLOT
    ranks, rank = layout.context_parallel
    out.lengths[:requests] = (lengths + ranks - 1 - rank) // ranks
    if not requests:
        return

    widths, full = -(-lengths // size), out.tables[FULL]
    for row, request, width in zip(full, batch.requests, widths.tolist(), strict=False):
        row[:width] = request.pages[:width]
    everyone = np.arange(requests)[:, None]
    for c in range(1, len(layout.components)):
        # The pages behind the window stay 0: they are not locked, so they may change.
        firsts = layout.first_page_of_each(c, starts)
        columns = firsts[:, None] + np.arange((widths - firsts).max())
        columns = np.minimum(columns, widths[:, None] - 1)
        out.tables[c, everyone, columns] = pages.translate(c, full[everyone, columns])
    page, offset = np.divmod(positions, size)
    out.slots[:, :tokens] = out.tables[:, rows, page].astype(np.int64) * size + offset
    if ranks > 1:
        out.slots[:, :tokens][:, positions % ranks != rank] = NO_SLOT
