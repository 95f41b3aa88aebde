"""A transformers `Cache` that keeps no KV itself: it writes and reads a lease's pages."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from hiradix._library.cache import PrefixCache
from hiradix.integrations.transformers._forwards import Forwards
from hiradix.integrations.transformers._states import StateLayer


class PagedLayer(CacheLayerMixin):
    supports_early_init = False

    def __init__(self, forwards: Forwards, layer: int, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._forwards, self._layer, self._window = forwards, layer, window
        self.is_sliding = window is not None
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The pools exist already."""

    # The gather's bounds change on every call, and the step takes locks: not for a graph.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._forwards.exchange(self._layer, self._first(), key_states, value_states)
        return keys, values

    def get_seq_length(self) -> int:
        return self._forwards.lease.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first()
        return self.get_seq_length() + query_length - first, first

    def get_max_length(self) -> int:
        return self._window or -1

    def _first(self) -> int:
        return max(0, self.get_seq_length() - self._window + 1) if self._window else 0


class PagedCache(Cache):
    """The cache that a model is given. With `one_mask`, SWA layers return keys from position 0,
    with zeros behind the window."""

    def __init__(self, cache: PrefixCache, forwards: Forwards, *, one_mask: bool) -> None:
        layout, self._forwards = cache.layout, forwards
        windows = {b.layer: c.window for c in layout.components if not c.state for b in c.buffers}
        states = [buffer for c in layout.components if c.state for buffer in c.buffers]
        super().__init__(
            layers=[
                PagedLayer(forwards, layer, None if one_mask else windows[layer])
                if layer in windows
                else StateLayer(forwards, [buffer for buffer in states if buffer.layer == layer])
                for layer in range(layout.layers[-1] + 1)
            ]
        )

    def follow_new_lease(self) -> None:
        """Drop the copies of the states, which are from further on than the new lease is."""
        self.layers = [
            StateLayer(self._forwards, layer.buffers) if isinstance(layer, StateLayer) else layer
            for layer in self.layers
        ]

    def commit(self) -> None:
        """End the forward pass that has just run."""
        for layer in self.layers:
            if isinstance(layer, StateLayer):
                layer.save()
        self._forwards.commit()
