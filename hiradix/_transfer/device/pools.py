"""The device tensors that hold the pages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch

from hiradix._base.errors import InvalidArgumentError, LayoutError
from hiradix._base.layout import Buffer, Layout
from hiradix._base.plans.host_pages import PageFormat
from hiradix._transfer.device.gpu import on_device, refuse_capture
from hiradix._transfer.device.users import PoolUsers

Tensors = Mapping[tuple[int, str], torch.Tensor]
"""A tensor for each (layer, buffer name)."""


def resolve_device(device: str | torch.device | None) -> torch.device:
    """A CPU or an indexed CUDA device. None means the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError, ValueError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise InvalidArgumentError(f"device {device!r} was asked for, but torch sees {count} GPUs")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


class Pools:
    """The device pools. Each buffer has `pages[component]` pages after the reserved page 0.

    `tensors` are shaped (pages + 1, rows per page, *row shape); those not given are allocated.
    `raw[component][buffer]` is the same memory as (pages + 1, bytes).
    """

    # Tensors made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def __init__(
        self, layout: Layout, device: torch.device, pages: Sequence[int], tensors: Tensors
    ) -> None:
        refuse_capture(device, "making a cache")
        self.layout, self.device, self.pages = layout, device, tuple(pages)
        self.users = PoolUsers(device)
        self.formats = PageFormat.of(layout)
        self.tensors = dict(tensors)
        self.raw: list[list[torch.Tensor]] = []
        for component, count in zip(layout.components, pages, strict=True):
            self.raw.append([])
            for buffer in component.buffers:
                key = buffer.layer, buffer.name
                if key not in self.tensors:
                    shape = (count + 1, layout.rows_per_page(buffer), *buffer.shape)
                    dtype = getattr(torch, buffer.dtype)
                    zeros = partial(torch.zeros, shape, dtype=dtype, device=device)
                    self.tensors[key] = on_device(device, zeros)
                self.raw[-1].append(as_bytes(self.tensors[key]))

    @classmethod
    def adopt(
        cls, layout: Layout, tensors: Tensors, device: torch.device | None, virtual_pages: int = 0
    ) -> Pools:
        """Use an engine's tensors. A FULL component without buffers gets `virtual_pages`."""
        if not isinstance(tensors, Mapping):
            raise LayoutError("pools must map (layer, buffer name) to a tensor")
        wanted = [(buffer.layer, buffer.name) for buffer in layout.buffers]
        if unknown := tensors.keys() - set(wanted):
            raise LayoutError(f"pools has {sorted(unknown, key=repr)}, which the layout has not")
        for key in wanted:
            if not isinstance(tensors.get(key), torch.Tensor):
                raise LayoutError(f"pools has no tensor for (layer, buffer name) {key}")
        device = device or resolve_device(tensors[wanted[0]].device)
        paged = {
            key: _paged(layout, buffer, tensors[key], device)
            for key, buffer in zip(wanted, layout.buffers, strict=True)
        }
        _require_disjoint(paged)
        pages = []
        for component in layout.components:
            counts = sorted({len(paged[b.layer, b.name]) for b in component.buffers})
            if len(counts) > 1 or (counts and counts[0] < 2):
                raise LayoutError(
                    f"the buffers of component {component.name!r} must have the same number of "
                    f"pages, at least 2 as page 0 is reserved; they have {counts}"
                )
            pages.append(counts[0] - 1 if counts else virtual_pages)
        return cls(layout, device, pages, paged)

    def copy_pages(self, copies: Sequence[tuple[int, int, int]]) -> None:
        """Copy pages on the current stream. Each copy is a component, a source and a target."""
        with torch.inference_mode():  # An engine's tensors may have been made in that mode.
            for component, source, target in copies:
                for raw in self.raw[component]:
                    raw[target].copy_(raw[source])

    @cached_property
    def tables(self) -> list[torch.Tensor]:
        """For each component, its buffers as the kernels' `BufferRef` records."""
        return [self._table([(raw, 0) for raw in buffers]) for buffers in self.raw]

    @cached_property
    def pieces(self) -> list[list[tuple[torch.Tensor, int]]]:
        """For each component, the pieces of its buffers, each with its start in a host page."""
        return [
            [(raw[p.buffer][:, p.offset : p.offset + p.size], p.start) for p in page.pieces]
            for raw, page in zip(self.raw, self.formats, strict=True)
        ]

    @cached_property
    def piece_tables(self) -> list[torch.Tensor]:
        """`pieces` as `BufferRef` records."""
        return list(map(self._table, self.pieces))

    def _table(self, views: Sequence[tuple[torch.Tensor, int]]) -> torch.Tensor:
        rows = [(raw.data_ptr(), raw.stride(0), start, raw.shape[1]) for raw, start in views]
        return torch.tensor(rows, dtype=torch.int64, device=self.device)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view as (len, bytes) of a tensor whose items along the first dimension are contiguous."""
    width = tensor.numel() // len(tensor)
    stride = tensor.stride(0) if len(tensor) > 1 else width
    return tensor.detach().as_strided((len(tensor), width), (stride, 1)).view(torch.uint8)


def _paged(
    layout: Layout, buffer: Buffer, tensor: torch.Tensor, device: torch.device
) -> torch.Tensor:
    what = f"buffer {buffer.name!r} of layer {buffer.layer}"
    if tensor.device != device:
        raise LayoutError(f"{what} is on {tensor.device}, but the cache is on {device}")
    if tensor.dtype != getattr(torch, buffer.dtype):
        raise LayoutError(f"{what} is {tensor.dtype}, but the layout says {buffer.dtype}")
    rows, tensor = layout.rows_per_page(buffer), tensor.detach()
    if tensor.ndim and tensor.shape[1:] == buffer.shape:
        pages = len(tensor) // rows
        tensor = tensor[: pages * rows].unflatten(0, (pages, rows))
    elif tensor.shape[1:] != (rows, *buffer.shape):
        row = "".join(f", {n}" for n in buffer.shape)
        raise LayoutError(
            f"{what} has shape {tuple(tensor.shape)}, not (rows{row}) or (pages, {rows}{row})"
        )
    if len(tensor) > 1 and not (
        tensor[0].is_contiguous() and tensor.stride(0) >= tensor[0].numel()
    ):
        raise LayoutError(f"{what} has strides {tensor.stride()}: each page must be contiguous")
    return tensor


def _require_disjoint(paged: Tensors) -> None:
    """Refuse buffers that share a byte. They may interleave page by page, as K and V often do."""
    buffers = sorted(
        (raw.data_ptr(), raw.stride(0), raw.shape[1], len(raw), key)
        for key, tensor in paged.items()
        if len(tensor)
        for raw in [as_bytes(tensor)]
    )
    for i, (start, stride, size, pages, key) in enumerate(buffers):
        for other_start, other_stride, other_size, _, other in buffers[i + 1 :]:
            if other_start >= start + (pages - 1) * stride + size:
                break
            shift = (other_start - start) % stride
            if other_stride != stride or shift < size or shift + other_size > stride:
                raise LayoutError(f"the tensors for {key} and {other} overlap in memory")
