"""One block of device memory that holds all of a step's tensors."""

from __future__ import annotations

import contextlib
import mmap
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.plans.copies import round_up
from hiradix._base.units import format_size
from hiradix._library.step.fields import NO_SLOT, Fields, describe, state_slots
from hiradix._planner.device_pages import OwnPages
from hiradix._planner.frontends.own.batch import Batch
from hiradix._transfer.device.gpu import current_stream, on_device, refuse_capture
from hiradix._transfer.device.native import extension, upload, upload_into

_TYPES: dict[int, np.dtype[Any]] = {4: np.dtype(np.int32), 8: np.dtype(np.int64)}
_WHOLE_BYTES = 32 << 10  # Up to here, making the padding on the host is the faster way.
_MAPPED_BYTES = 512 << 10  # From here, page faults cost less than writing every zero.


class _Places:
    """Where each field lies in a block: its start, item size, shape and strides."""

    def __init__(self, components: int, tokens: int, requests: int, pages: int) -> None:
        shapes = Fields(
            tokens=(8, (tokens,), (1,)),
            positions=(8, (tokens,), (1,)),
            slots=(8, (components, tokens), (tokens, 1)),
            real_tokens=(4, (1,), (1,)),
            lengths=(4, (requests,), (1,)),
            query_starts=(4, (requests + 1,), (1,)),
            tables=(4, (components, requests, pages), (requests * pages, pages, 1)),
        )
        self.each, self.size = [], 0
        for item, shape, strides in shapes:
            self.each.append((self.size, item, shape, strides))
            # Attention kernels may load tables as vectors.
            self.size += round_up(item * shape[0] * strides[0], 16)

    def arrays(self, block: NDArray[np.uint8]) -> Fields[NDArray[Any]]:
        return Fields._make(
            [np.ndarray(shape, _TYPES[item], block, at) for at, item, shape, _ in self.each]
        )

    def tensors(self, block: torch.Tensor) -> Fields[torch.Tensor]:
        typed = {8: block.view(torch.int64), 4: block.view(torch.int32)}
        return Fields._make(
            [
                typed[item].as_strided(shape, strides, start // item)
                for start, item, shape, strides in self.each
            ]
        )


class StepBuffers:
    """Step tensors at fixed addresses for a CUDA graph, made by `PrefixCache.step_buffers`.

    Pass them to `PrefixCache.prepare`, which fills them. They have no public members.
    """

    def __init__(
        self,
        layout: Layout,
        geometry: Geometry,
        device: torch.device,
        tokens: int,
        requests: int,
        length: int,
        *,
        single_use: bool = False,
    ) -> None:
        """Buffers for `single_use` serve one step that has exactly these sizes."""
        refuse_capture(device, "making a step's buffers")
        self._layout, self._geometry, self._device = layout, geometry, device
        self._limits = {"tokens": tokens, "requests": requests, "length": length}
        self._places = _Places(len(geometry.paged), tokens, requests, geometry.pages_for(length))
        self.single_use = single_use
        # Whether the host makes the whole block. Otherwise the device pads the real values.
        self._whole = single_use or self._places.size <= _WHOLE_BYTES
        self._mapping: mmap.mmap | None = None
        # Tensors made in inference mode could not be refilled outside it.
        inference = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if inference else contextlib.nullcontext():
            self._block = self._allocate(self._places.size)
            self.fields = self._places.tensors(self._block)
            self.state_slots: torch.Tensor | None = None
            if geometry.states:
                self.state_slots = upload(state_slots(geometry, (), requests), device)
        self._targets: Fields[Any] = self.fields
        if not self._whole and device.type == "cpu":  # numpy assigns in a tenth of torch's time.
            self._targets = self._places.arrays(self._block.numpy())
        self._batch: Batch | None = None

    def _allocate(self, size: int) -> torch.Tensor:
        device = self._device
        if size > sys.maxsize:
            raise self._too_large()
        try:
            if self._whole or device.type == "cuda" or size < _MAPPED_BYTES:
                return on_device(
                    device, lambda: torch.empty(size, dtype=torch.uint8, device=device)
                )
            self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, torch.OutOfMemoryError) as error:
            raise self._too_large() from error
        with contextlib.suppress(OSError):  # Otherwise each step would fault in whole huge pages.
            self._mapping.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(self._mapping, dtype=torch.uint8)

    def _too_large(self) -> InvalidArgumentError:
        sizes = ", ".join(f"{name}={limit}" for name, limit in self._limits.items())
        return InvalidArgumentError(
            f"step buffers for {sizes} take {format_size(self._places.size)}, which does not "
            f"fit on {self._device}"
        )

    def require_room(self, layout: Layout, device: torch.device, **sizes: int) -> None:
        """Refuse a step of these `sizes` that the buffers cannot take now."""
        if layout != self._layout or device != self._device:
            raise InvalidArgumentError("the step buffers were made for another layout or device")
        refuse_capture(device, "preparing a step")
        for name, size in sizes.items():
            if size > self._limits[name]:
                raise InvalidArgumentError(
                    f"the step needs {name}={size}, but its buffers have {self._limits[name]}"
                )

    def fill(self, batch: Batch, pages: OwnPages) -> Fields[NDArray[Any]]:
        """Set every byte, padding included: a model may have changed any of them in place.

        Returns the same values on the host, where they may lack the padding.
        """
        if self._batch is not None and self._batch.stale is None:
            self._batch.stale = "its buffers hold a newer step"
        self._batch, geometry, places = batch, self._geometry, self._places
        if self.state_slots is not None:
            slots = state_slots(geometry, batch.requests, self._limits["requests"])
            upload_into(self.state_slots, slots)
        if not self._whole:
            width = geometry.pages_for(batch.longest())
            places = _Places(len(geometry.paged), len(batch.tokens), len(batch.requests), width)
        block = np.empty(places.size, np.uint8)
        host = places.arrays(block)
        describe(geometry, batch, pages, host)
        if self._whole:
            upload_into(self._block, block)
            return host
        padding = Fields(0, 0, NO_SLOT, 0, 0, query_starts=len(batch.tokens), tables=0)
        if self._device.type == "cpu":
            self._pad(host, padding)
        elif (native := extension(self._device)) is None:
            self._pad(places.tensors(upload(block, self._device)), padding)
        else:
            real = upload(block, self._device)
            native.pad_fields(
                self._device.index,
                current_stream(self._device),
                self._block.data_ptr(),
                real.data_ptr(),
                [
                    (at, real_at, item, shape, real_shape, value)
                    for (at, item, shape, _), (real_at, _, real_shape, _), value in zip(
                        self._places.each, places.each, padding, strict=True
                    )
                ],
            )
        return host

    def _pad(self, real: Fields[Any], padding: Fields[int]) -> None:
        self._clear()
        for target, values, value in zip(self._targets, real, padding, strict=True):
            if value:
                target[...] = value
            target[tuple(map(slice, values.shape))] = values

    def _clear(self) -> None:
        if self._mapping is not None:
            # The kernel drops the pages that were touched, by whatever means, and skips the rest.
            with contextlib.suppress(OSError):  # This fails in a process that locks its memory.
                self._mapping.madvise(mmap.MADV_DONTNEED)
                return
        self._block.zero_()
