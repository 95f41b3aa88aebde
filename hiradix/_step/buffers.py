"""One block of device memory that holds all of a step's tensors."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._errors import InvalidArgumentError
from hiradix._layout import Layout
from hiradix._native import upload_into
from hiradix._step.fields import Fields, describe
from hiradix._step.requests import Batch
from hiradix._store.pages import OwnPages

_TYPES: dict[int, np.dtype[Any]] = {4: np.dtype(np.int32), 8: np.dtype(np.int64)}


class StepBuffers:
    """Step tensors at fixed addresses, for a CUDA graph. From `PrefixCache.step_buffers`."""

    def __init__(
        self, layout: Layout, device: torch.device, tokens: int, requests: int, length: int
    ) -> None:
        self._layout, self._device = layout, device
        self._limits = {"tokens": tokens, "requests": requests, "length": length}
        components, pages = len(layout.components), layout.pages_for(length)
        shapes = Fields(
            tokens=(8, (tokens,), (1,)),
            positions=(8, (tokens,), (1,)),
            slots=(8, (components, tokens), (tokens, 1)),
            real_tokens=(4, (1,), (1,)),
            lengths=(4, (requests,), (1,)),
            query_starts=(4, (requests + 1,), (1,)),
            tables=(4, (components, requests, pages), (requests * pages, pages, 1)),
        )
        self._places, self._size = [], 0
        for item, shape, strides in shapes:
            self._places.append((self._size, item, shape, strides))
            # Attention kernels may load tables as vectors.
            self._size += -(-item * shape[0] * strides[0] // 16) * 16
        # Tensors made in inference mode could not be refilled outside it.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            self._block = torch.empty(self._size, dtype=torch.uint8, device=device)
            typed = {8: self._block.view(torch.int64), 4: self._block.view(torch.int32)}
            self._fields: Fields[torch.Tensor] = Fields._make(
                [
                    typed[item].as_strided(shape, strides, start // item)
                    for start, item, shape, strides in self._places
                ]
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
        host: Fields[NDArray[Any]] = Fields._make(
            [np.ndarray(shape, _TYPES[item], block, at) for at, item, shape, _ in self._places]
        )
        describe(self._layout, batch, pages, host)
        upload_into(self._block, block)
        return host
