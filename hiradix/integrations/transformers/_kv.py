"""A transformers `Cache` that keeps nothing itself: each forward pass is a step of a lease."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from hiradix._base.errors import LayoutError, UnsupportedError
from hiradix._base.layout import Buffer
from hiradix._library.cache import PrefixCache
from hiradix._library.lease import Lease
from hiradix._library.step.step import Step


class Forwards:
    """One lease's forward passes. Each is given its `tokens`, writes every layer, and commits."""

    def __init__(self, cache: PrefixCache, lease: Lease) -> None:
        self.cache, self.lease = cache, lease
        self.tokens: list[int] = []
        self.written: set[int] = set()
        self._step: Step | None = None

    def step(self) -> Step:
        """The step of this forward pass. The first call reserves its pages."""
        if self._step is None:
            self._step = self.cache.prepare([(self.lease, self.tokens)])
        return self._step

    def write(self, what: str, store: Callable[..., None], layer: int, *new: torch.Tensor) -> None:
        """Write a layer with `store`, a method of the step. An error calls the tensors `what`."""
        try:
            store(layer, *new)
        except LayoutError as error:
            message = f"the model's {what} is not as its config says: {error}"
            raise UnsupportedError(message) from None
        self.written.add(layer)

    def commit(self) -> None:
        if missing := [layer for layer in self.cache.layout.layers if layer not in self.written]:
            raise UnsupportedError(f"the model's layers {missing} do not use the cache it is given")
        self.step().commit()
        self._step, self.tokens, self.written = None, [], set()


class PagedLayer(CacheLayerMixin):
    """An attention layer's part of the `PagedCache`."""

    supports_early_init = False

    def __init__(self, forwards: Forwards, layer: int, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._forwards, self._layer, self._window = forwards, layer, window
        self.is_sliding = window is not None
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """There is nothing to allocate, because the pools exist already."""

    # This cannot be compiled: the gather's bounds change on every call, and the step takes locks.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        """Store the new KV, and return all that attention reads, as (1, heads, tokens, size)."""
        forwards, layer, new = self._forwards, self._layer, (key_states, value_states)
        count = len(forwards.tokens)
        if layer in forwards.written:
            raise UnsupportedError(f"the model runs layer {layer} twice in one forward pass")
        if any(t.ndim != 4 or (len(t), t.shape[2]) != (1, count) for t in new):
            raise UnsupportedError(
                f"layer {layer} made KV of shape {tuple(key_states.shape)} for {count} tokens, "
                "which is not one row a token"
            )
        step = forwards.step()
        forwards.write("KV", step.write, layer, *(tensor[0].transpose(0, 1) for tensor in new))

        length, first = self.get_mask_sizes(count)
        page, skip = divmod(first, forwards.cache.layout.page_size)
        pages = step.pages(layer)
        table, rows = pages.table[0, page:], slice(skip, skip + length)
        return tuple(
            pool.index_select(0, table).flatten(0, 1)[None, rows].transpose(1, 2)
            for pool in pages.kv
        )

    def get_seq_length(self) -> int:
        return self._forwards.lease.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys `update` will return, and the position of the first."""
        length = self.get_seq_length()
        first = max(0, length - self._window + 1) if self._window else 0
        return length + query_length - first, first

    def get_max_length(self) -> int:
        return self._window or -1


class StateLayer(LinearAttentionLayer):
    """A recurrent layer's part of the `PagedCache`, or without `buffers` one that keeps nothing.

    Models change their state in place, so this has a copy of the hit's, which `save` hands back.
    """

    def __init__(self, forwards: Forwards, layer: int, buffers: list[Buffer]) -> None:
        super().__init__()
        self._forwards, self._layer, self._has_state = forwards, layer, bool(buffers)
        if buffers and forwards.lease.hit:
            # Copied on first use, so that the stream waits for this layer's restore no earlier.
            self.conv_states = defaultdict(partial(self._read, 0))
            self.recurrent_states = defaultdict(partial(self._read, 1))
            self.conv_kernel_size[0] = buffers[0].shape[-1]
            self.is_conv_states_initialized[0] = self.is_recurrent_states_initialized[0] = True
            self.has_previous_state[0] = True

    def get_seq_length(self) -> int:
        return self._forwards.lease.length

    def save(self) -> None:
        """Write the state back after a forward pass. If the model left none, the commit raises."""
        forwards, conv, recurrent = self._forwards, self.conv_states[0], self.recurrent_states[0]
        if self._has_state and conv is not None and recurrent is not None:
            forwards.write("state", forwards.step().write_states, self._layer, conv, recurrent)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read(self, buffer: int) -> torch.Tensor:
        states = self._forwards.step().states(self._layer)
        return states.pools[buffer].index_select(0, states.sources)


class PagedCache(Cache):
    """The cache that a model is given. With `one_mask`, SWA layers return keys from position 0,
    with zeros behind the window."""

    def __init__(self, cache: PrefixCache, lease: Lease, *, one_mask: bool) -> None:
        super().__init__(layers=[])
        self.forwards, self._one_mask = Forwards(cache, lease), one_mask
        self.start_from(lease)

    def start_from(self, lease: Lease) -> None:
        """Go on from the hit of a new lease. The copies of any later states are dropped."""
        layout, self.forwards.lease = self.forwards.cache.layout, lease
        windows = {b.layer: c.window for c in layout.components if not c.state for b in c.buffers}
        states = [buffer for c in layout.components if c.state for buffer in c.buffers]
        self.layers = [
            PagedLayer(self.forwards, layer, None if self._one_mask else windows[layer])
            if layer in windows
            else StateLayer(self.forwards, layer, [b for b in states if b.layer == layer])
            for layer in range(layout.layers[-1] + 1)
        ]

    def commit(self) -> None:
        """End the forward pass that has just run."""
        for layer in self.layers:
            if isinstance(layer, StateLayer):
                layer.save()
        self.forwards.commit()
