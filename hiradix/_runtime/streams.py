"""Orders the streams of a server like SGLang against the copies.

The scheduler's stream writes the tables. Each forward waits for that stream, and with overlap
scheduling runs on a stream of its own.
"""

from __future__ import annotations

from typing import Any

import torch

from hiradix._runtime.runtime import Runtime


class Streams:
    """Makes the streams wait for copies, and serves as SGLang's layer counter.

    `set_consumer` and `wait_until` are called on the forward's stream.
    """

    def __init__(self, runtime: Runtime[Any], forward_stream: Any, num_layers: int) -> None:
        self.num_layers = num_layers
        self.consumer_index = -1
        """The restore that the current forward waits for, layer by layer."""
        self._executor = runtime.executor
        self._layers = frozenset(runtime.pools.layout.layers) - {num_layers - 1}
        self._forward = forward_stream if runtime.pools.device.type == "cuda" else None
        self._waited = self._announced = self._needed_whole = 0
        self._last_layer = -1
        self._executor.users.add(self._forward)

    def after_forward(self) -> None:
        """Order the scheduler's stream after the forwards launched so far."""
        if self._forward is not None:
            torch.cuda.current_stream().wait_stream(self._forward)

    def after_restore(self, restore: int) -> None:
        self._executor.wait(restore, 0)

    def before_next_forward(self, restore: int) -> None:
        """Make the next forward wait for all of `restore`, as it first copies a whole state."""
        self._needed_whole = max(self._needed_whole, restore)

    def announce(self, restore: int, calls_counter: bool = True) -> int:
        """Note that the next forward needs `restore`, and return the index for `set_consumer`."""
        if not calls_counter:
            self.after_restore(restore)
        self._announced = restore
        return restore if restore > self._waited else -1

    def set_consumer(self, index: int) -> None:
        """Begin a forward. A batch that goes on to decode repeats its index from `announce`."""
        layerwise = index > self._waited
        if self._needed_whole:
            self.after_restore(self._needed_whole)
            self._needed_whole = 0
        # A graph's replay calls nothing between layers, so it needs all earlier restores whole.
        if self.consumer_index >= 0:
            self.after_restore(self.consumer_index)
        if not layerwise and self._announced > self._waited:
            self.after_restore(self._announced)
        self._waited = self._announced
        self.consumer_index, self._last_layer = self._announced if layerwise else -1, -1

    def wait_until(self, layer: int) -> None:
        """Order the forward after the restore of this layer's KV. The last layer stands for all."""
        if self.consumer_index >= 0 and layer != self._last_layer:
            self._last_layer = layer
            self._executor.wait(self.consumer_index, 0, layer if layer in self._layers else None)
