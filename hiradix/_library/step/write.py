"""Stores a layer's new KV or state in the pools, and skips padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hiradix._base.errors import InvalidArgumentError, LayoutError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Buffer, Layout
from hiradix._transfer.device.gpu import current_stream
from hiradix._transfer.device.native import extension
from hiradix._transfer.device.pools import Pools, as_bytes


class Destination(NamedTuple):
    """A buffer's pool, which stores the tokens whose `position % period == phase`."""

    component: int
    buffer: Buffer
    tensor: torch.Tensor
    raw: torch.Tensor
    period: int
    phase: int


class Writer:
    """Writes the layout's KV, or with `states` its states, whose slots are pages of one row."""

    def __init__(self, layout: Layout, pools: Pools, *, states: bool = False) -> None:
        self._page_size, self._device = 1 if states else layout.page_size, pools.device
        # The kernel is made for many short rows, and a state is one long one.
        self._native = None if states else extension(pools.device)
        geometry = Geometry(layout)
        self._first = geometry.states.start if states else 0
        self._kind = "state" if states else "KV" if geometry.states else "buffers"
        self._layers: dict[int, list[Destination]] = {}
        ranks, rank = (1, 0) if states else layout.context_parallel
        for c in geometry.states if states else geometry.paged:
            # The canary's tags come last in `raw`, and are not written here.
            for buffer, raw in zip(layout.components[c].buffers, pools.raw[c], strict=False):
                period = buffer.tokens_per_row * ranks
                tensor = pools.tensors[buffer.layer, buffer.name]
                phase = rank if ranks > 1 else period - 1
                pool = Destination(c, buffer, tensor, raw, period, phase)
                self._layers.setdefault(buffer.layer, []).append(pool)
        self.layers = sorted(self._layers)

    def destinations(self, layer: int) -> list[Destination]:
        try:
            return self._layers[layer]
        except (KeyError, TypeError):
            raise InvalidArgumentError(
                f"layer {layer!r} has no {self._kind}; {self.layers} have"
            ) from None

    def require_fit(self, layer: int, sources: Sequence[torch.Tensor], tokens: int) -> None:
        pools = self.destinations(layer)
        if len(sources) != len(pools):
            names = [pool.buffer.name for pool in pools]
            raise LayoutError(
                f"layer {layer} takes a tensor for each of {names}, got {len(sources)}"
            )
        for pool, source in zip(pools, sources, strict=True):
            wanted = ((tokens, *pool.buffer.shape), pool.tensor.dtype, self._device)
            got: object = type(source)
            if isinstance(source, torch.Tensor):
                got = (tuple(source.shape), source.dtype, source.device)
            if got != wanted:
                raise LayoutError(
                    f"buffer {pool.buffer.name!r} of layer {layer} takes a tensor with the "
                    f"shape, dtype and device {wanted}, got {got}"
                )

    def write(
        self,
        layer: int,
        sources: Sequence[torch.Tensor],
        slots: torch.Tensor,
        real_tokens: torch.Tensor,
    ) -> None:
        """Write a layer's rows. A graph can capture this, as the device decides which are real."""
        for pool, source in zip(self._layers[layer], sources, strict=True):
            if not len(source):
                return
            rows = source if source[0].is_contiguous() else source.contiguous()
            ours = slots[pool.component - self._first]
            if self._native is None:
                self._write_by_torch(pool, as_bytes(rows), ours, real_tokens)
                continue
            self._native.write_rows(
                self._device.index,
                current_stream(self._device),
                pool.raw.data_ptr(),
                len(pool.raw),
                pool.raw.stride(0),
                pool.buffer.row_bytes,
                self._page_size,
                pool.period,
                pool.phase,
                rows.data_ptr(),
                rows.stride(0) * rows.element_size(),
                len(rows),
                ours.data_ptr(),
                real_tokens.data_ptr(),
            )

    @torch.inference_mode()
    def _write_by_torch(
        self,
        pool: Destination,
        rows: torch.Tensor,
        slots: torch.Tensor,
        real_tokens: torch.Tensor,
    ) -> None:
        page, offset = slots // self._page_size, slots % self._page_size
        stored = torch.arange(len(slots), device=self._device) < real_tokens
        stored &= (page > 0) & (page < len(pool.raw)) & (offset % pool.period == pool.phase)
        # Indexing cannot skip rows without a wait, so skipped rows put zeros in the zero page.
        pages = pool.raw.unflatten(1, (-1, rows.shape[1]))
        pages[page * stored, offset // pool.period] = rows * stored[:, None]
