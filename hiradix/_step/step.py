"""One forward pass, as the model sees it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._errors import InvalidArgumentError
from hiradix._gpu import current_stream, is_capturing, on_device, refuse_capture
from hiradix._native import upload
from hiradix._step.context import Context
from hiradix._step.fields import Fields
from hiradix._step.requests import Batch
from hiradix._verify.canary import Canary, Span


class Pages(NamedTuple):
    """What paged attention reads for one layer.

    `kv` has the layer's pools, each (pages, rows per page, *row shape). Row i of `table` lists
    request i's pages from position 0, with page 0 for those behind the window. `lengths` count
    the step's own tokens too. Request i's queries are `query_starts[i:i + 2]`.
    """

    kv: tuple[torch.Tensor, ...]
    table: torch.Tensor
    lengths: torch.Tensor
    query_starts: torch.Tensor
    window: int | None


class RaggedPages(NamedTuple):
    """A page table in the form that FlashInfer's `plan` takes."""

    indptr: torch.Tensor
    indices: torch.Tensor
    last_page_len: torch.Tensor


@dataclass
class _Progress:
    waited: set[tuple[int | None, object]] = field(default_factory=set)
    streams: set[int] = field(default_factory=set)
    writes: bool = False
    written: set[int] = field(default_factory=set)


class Step:
    """From `PrefixCache.prepare`. Its tokens are those of its leases, laid end to end.

    In padding, tokens, positions, lengths and tables are 0, and slots are -1.
    """

    def __init__(
        self,
        context: Context,
        batch: Batch,
        fields: Fields[torch.Tensor],
        host: Fields[NDArray[Any]],
        leases: Sequence[object],
        *,
        fixed: bool,
    ) -> None:
        self._context, self._batch, self._fixed = context, batch, fixed
        self._fields, self._host = fields, host
        self._leases = leases  # A lease that nobody refers to is released.
        self._executor = context.runtime.executor
        ledger = context.requests.planner.ledger
        self._fence, self._restore = ledger.fence, 0
        if ledger.in_flight:
            self._restore = max([request.hold.restore for request in batch.requests], default=0)
        self._progress = _Progress()

    @property
    def num_tokens(self) -> int:
        """Without padding."""
        return len(self._batch.tokens)

    @property
    def num_requests(self) -> int:
        """Without padding."""
        return len(self._batch.requests)

    @property
    def tokens(self) -> torch.Tensor:
        return self._fresh().tokens

    @property
    def positions(self) -> torch.Tensor:
        return self._fresh().positions

    @property
    def query_starts(self) -> torch.Tensor:
        return self._fresh().query_starts

    def slots(self, layer: int, component: str | None = None) -> torch.Tensor:
        """Each token's slot, for an engine that writes KV itself. Waits like `wait(layer)`."""
        index = self._component(layer, component)
        self.wait(layer)
        return self._fields.slots[index]

    def pages(self, layer: int, component: str | None = None) -> Pages:
        """Waits like `wait(layer)`. Name the component if the layer has buffers in several."""
        index = self._component(layer, component)
        self.wait(layer)
        targets, fields = self._context.writer.targets(layer), self._fields
        return Pages(
            tuple(target.tensor for target in targets if target.component == index),
            fields.tables[index],
            fields.lengths,
            fields.query_starts,
            self._context.layout.components[index].window,
        )

    def ragged_pages(self, layer: int, component: str | None = None) -> RaggedPages:
        """The real requests' page table, in new tensors."""
        layout = self._context.layout
        table = self._host.tables[self._component(layer, component), : self.num_requests]
        lengths = self._host.lengths[: self.num_requests]
        rows = layout.page_size // layout.context_parallel[0]
        widths = -(-lengths // rows)
        arrays = (
            np.concatenate([[0], np.cumsum(widths)]),
            table[np.arange(table.shape[1]) < widths[:, None]],
            lengths - np.maximum(widths - 1, 0) * rows,
        )
        return RaggedPages(*(upload(a.astype(np.int32), self._executor.device) for a in arrays))

    def wait(self, layer: int | None = None) -> None:
        """Order the current stream after the copies that concern `layer`, or any layer.

        The CPU does not wait. Under graph capture this does nothing: see `prepare`.
        """
        self._context.call(self._wait, layer)

    def write(self, layer: int, *tensors: torch.Tensor) -> None:
        """Store the layer's new KV: for each buffer in layout order, (tokens, *row shape).

        A compressed buffer keeps the row of each token that completes a group.
        """
        self._context.call(self._write, layer, tensors)

    def unpadded(self) -> Step:
        """The same step with every tensor narrowed to what is real. This one stays as it is."""
        fields, tokens, requests = self._fresh(), self.num_tokens, self.num_requests
        view = copy.copy(self)
        view._fields = Fields(
            tokens=fields.tokens[:tokens],
            positions=fields.positions[:tokens],
            slots=fields.slots[:, :tokens],
            real_tokens=fields.real_tokens,
            lengths=fields.lengths[:requests],
            query_starts=fields.query_starts[: requests + 1],
            tables=fields.tables[:, :requests],
        )
        return view

    def commit(self, accepted: Sequence[int] | None = None) -> None:
        """End the step, once its forward is queued. Other requests can then hit its tokens.

        With `accepted`, lease i keeps only its first `accepted[i]` tokens of this step.
        """
        self._context.call(self._commit, accepted)

    def cancel(self) -> None:
        """End the step and keep none of it. Does nothing if the step has ended."""
        self._context.call_soon(self._cancel)

    def _wait(self, layer: int | None = None, *, noted: bool = True) -> None:
        """Only a `noted` wait counts as a sign that the forward has run."""
        self._fresh()
        if layer is not None:
            self._context.writer.targets(layer)
        stream, device = None, self._executor.device
        if device.type == "cuda":
            if is_capturing(device):
                if not self._fixed:
                    raise InvalidArgumentError("only a step with buffers can be captured")
                return
            stream = current_stream(device)
        waited = self._progress.waited
        if (layer, stream) not in waited and (None, stream) not in waited:
            if stream is not None and stream not in self._progress.streams:
                self._executor.join_users()
                self._progress.streams.add(stream)
            self._executor.wait(self._restore, self._fence, layer)
            if noted:
                waited.add((layer, stream))

    def _write(self, layer: int, tensors: tuple[torch.Tensor, ...]) -> None:
        fields, writer = self._fresh(), self._context.writer
        writer.require_fit(layer, tensors, len(fields.tokens))
        self._progress.writes = True
        self._wait(layer)
        writer.write(layer, tensors, fields.slots, fields.real_tokens)
        self._progress.written.add(layer)

    def _commit(self, accepted: Sequence[int] | None) -> None:
        context, progress = self._context, self._progress
        refuse_capture(self._executor.device, "committing a step")
        taken = context.requests.check_commit(self._batch, accepted)
        # A replayed graph writes without passing through here.
        if progress.writes and not self._fixed:
            if missing := [n for n in context.layout.layers if n not in progress.written]:
                raise InvalidArgumentError(f"the step has not written the layers {missing}")
        elif not progress.waited and not self._fixed and any(taken):
            # Its pages still hold the KV of whoever had them last.
            raise InvalidArgumentError(
                "the step has written no KV: run its forward first, or `cancel` it. A forward "
                "that writes the pools by other means must call `wait` before it does"
            )
        self._wait(noted=False)
        if (canary := context.runtime.canary) is not None:
            on_device(self._executor.device, lambda: self._check(canary))
        self._executor.mark()
        context.requests.commit(self._batch, taken)

    def _cancel(self) -> None:
        if self._batch.stale is None and not self._context.closed:
            self._executor.mark()
            self._context.requests.commit(self._batch, [0] * self.num_requests)

    def _fresh(self) -> Fields[torch.Tensor]:
        self._batch.require_fresh()
        return self._fields

    def _component(self, layer: int, name: str | None) -> int:
        self._fresh()
        layout = self._context.layout
        found = {layout.components[t.component].name for t in self._context.writer.targets(layer)}
        if name is None and len(found) == 1:
            (name,) = found
        if not isinstance(name, str) or name not in found:
            raise InvalidArgumentError(f"layer {layer} needs a component of {sorted(found)}")
        return layout.index(name)

    def _check(self, canary: Canary) -> None:
        """Check the cached pages in the tables that attention has read.

        Tags are checked on every step, and bytes on the first step that reads them.
        """
        batch, layout = self._batch, self._context.layout
        for c in range(len(layout.components)):
            table = self._fields.tables[c]
            for read_bytes in (False, True):
                spans, cells = [], []
                for row, (request, position) in enumerate(
                    zip(batch.requests, batch.starts, strict=True)
                ):
                    hold, first = request.hold, layout.first_page(c, position)
                    middle = max(first, request.checked)
                    start, end = (middle, hold.tip.end) if read_bytes else (first, middle)
                    if start < end and hold.tip.error is None:
                        spans.append(Span(request.key, hold.tip, start, end))
                        cells.append(np.arange(start, end) + row * table.shape[1])
                if spans:
                    pages = table.take(upload(np.concatenate(cells), table.device))
                    canary.check(c, spans, pages, read_bytes=read_bytes)
        for request in batch.requests:
            request.checked = request.end
