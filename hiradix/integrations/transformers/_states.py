"""A recurrent layer's part of a transformers `Cache`, which starts from a hit's state."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import torch
from transformers.cache_utils import LinearAttentionLayer

from hiradix._base.layout import Buffer
from hiradix.integrations.transformers._forwards import Forwards


class StateLayer(LinearAttentionLayer):
    """Models change their state in place, so this holds a copy, and `save` hands that back.

    Without `buffers`, it only takes the place of a layer that keeps nothing.
    """

    def __init__(self, forwards: Forwards, buffers: list[Buffer]) -> None:
        super().__init__()
        self._forwards, self.buffers = forwards, buffers
        if buffers and forwards.lease.hit:
            conv, recurrent = buffers
            # Copied on first use, so that the stream waits for this layer's restore no earlier.
            self.conv_states = defaultdict(partial(self._read, conv))
            self.recurrent_states = defaultdict(partial(self._read, recurrent))
            self.conv_kernel_size[0] = conv.shape[-1]
            self.is_conv_states_initialized[0] = self.is_recurrent_states_initialized[0] = True
            self.has_previous_state[0] = True

    def get_seq_length(self) -> int:
        return self._forwards.lease.length

    def save(self) -> None:
        """Write the state back after a forward pass. If there is none, the commit raises."""
        if self.buffers:
            conv, recurrent = self.conv_states[0], self.recurrent_states[0]
            if conv is not None and recurrent is not None:
                self._forwards.write_state(self.buffers[0].layer, conv, recurrent)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read(self, buffer: Buffer) -> torch.Tensor:
        return self._forwards.read_state(buffer.layer, self.buffers.index(buffer))
