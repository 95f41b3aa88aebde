"""A transformers `Cache` that keeps nothing itself: it writes and reads a lease's pages."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from hiradix._cache import PrefixCache
from hiradix._errors import LayoutError, UnsupportedError
from hiradix._keys import TokensLike
from hiradix._lease import Lease
from hiradix._step.step import Step


class Forwards:
    """One request's forward passes. Each is `announce`d, writes every layer, and is committed."""

    def __init__(self, cache: PrefixCache, lease: Lease) -> None:
        self._cache, self.lease = cache, lease
        self._tokens: TokensLike = ()
        self._step: Step | None = None
        self._written: set[int] = set()

    def announce(self, tokens: TokensLike) -> None:
        """The next forward's tokens. Pages are reserved only if that forward comes."""
        self._tokens = tokens

    def exchange(self, layer: int, first: int, *new: torch.Tensor) -> list[torch.Tensor]:
        """Store a layer's new KV, and return all from position `first` on.

        Tensors are (1, heads, tokens, size). The stream waits for this layer's restore only.
        """
        if layer in self._written:
            raise UnsupportedError(f"the model runs layer {layer} twice in one forward pass")
        if any(t.ndim != 4 or (len(t), t.shape[2]) != (1, len(self._tokens)) for t in new):
            raise UnsupportedError(
                f"layer {layer} made KV of shape {tuple(new[0].shape)} for {len(self._tokens)} "
                "tokens, which is not one row a token"
            )
        if self._step is None:
            self._step = self._cache.prepare([(self.lease, self._tokens)])
        try:
            self._step.write(layer, *(tensor[0].transpose(0, 1) for tensor in new))
        except LayoutError as error:
            raise UnsupportedError(f"the model's KV is not as its config says: {error}") from None
        self._written.add(layer)

        pages, size = self._step.pages(layer), self._cache.layout.page_size
        table, skip = pages.table[0, first // size :], first % size
        rows = slice(skip, skip + self.lease.length + len(self._tokens) - first)
        return [
            pool.index_select(0, table).flatten(0, 1)[None, rows].transpose(1, 2)
            for pool in pages.kv
        ]

    def commit(self) -> None:
        missing = [layer for layer in self._cache.layout.layers if layer not in self._written]
        if missing or self._step is None:
            raise UnsupportedError(f"the model's layers {missing} do not use the cache it is given")
        self._step.commit()
        self._step, self._tokens = None, ()
        self._written.clear()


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

    def get_max_cache_shape(self) -> int:
        return self.get_max_length()

    def _first(self) -> int:
        return max(0, self.get_seq_length() - self._window + 1) if self._window else 0


class PagedCache(Cache):
    """With `one_mask`, SWA layers return keys from position 0: zeros behind the window."""

    def __init__(self, cache: PrefixCache, forwards: Forwards, *, one_mask: bool) -> None:
        windows = {b.layer: c.window for c in cache.layout.components for b in c.buffers}
        super().__init__(
            layers=[
                PagedLayer(forwards, layer, None if one_mask else windows[layer])
                for layer in cache.layout.layers
            ]
        )
