"""Turns a model's forward passes into a lease's steps."""

from __future__ import annotations

import torch

from hiradix._base.errors import LayoutError, UnsupportedError
from hiradix._base.keys import TokensLike
from hiradix._library.cache import PrefixCache
from hiradix._library.lease import Lease
from hiradix._library.step.step import Step


class Forwards:
    """One request's forward passes. Each is `announce`d, writes every layer, and is committed."""

    def __init__(self, cache: PrefixCache, lease: Lease) -> None:
        self._cache, self.lease = cache, lease
        self._tokens: TokensLike = ()
        self._step: Step | None = None
        self._written: set[int] = set()

    def announce(self, tokens: TokensLike) -> None:
        """Set the next forward's tokens. `begin` reserves their pages, or else the first layer."""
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
        step = self.begin()
        try:
            step.write(layer, *(tensor[0].transpose(0, 1) for tensor in new))
        except LayoutError as error:
            raise UnsupportedError(f"the model's KV is not as its config says: {error}") from None
        self._written.add(layer)

        pages, size = step.pages(layer), self._cache.layout.page_size
        table, skip = pages.table[0, first // size :], first % size
        rows = slice(skip, skip + self.lease.length + len(self._tokens) - first)
        return [
            pool.index_select(0, table).flatten(0, 1)[None, rows].transpose(1, 2)
            for pool in pages.kv
        ]

    def read_state(self, layer: int, index: int) -> torch.Tensor:
        """A copy of one of the layer's buffers from before this forward, as (1, *shape)."""
        states = self.begin().states(layer)
        return states.pools[index].index_select(0, states.sources)

    def write_state(self, layer: int, *new: torch.Tensor) -> None:
        try:
            self.begin().write_states(layer, *new)
        except LayoutError as error:
            raise UnsupportedError(
                f"the model's state is not as its config says: {error}"
            ) from None
        self._written.add(layer)

    def commit(self) -> None:
        missing = [layer for layer in self._cache.layout.layers if layer not in self._written]
        if missing or self._step is None:
            raise UnsupportedError(f"the model's layers {missing} do not use the cache it is given")
        self._step.commit()
        self._step, self._tokens = None, ()
        self._written.clear()

    def begin(self) -> Step:
        if self._step is None:
            self._step = self._cache.prepare([(self.lease, self._tokens)])
        return self._step
