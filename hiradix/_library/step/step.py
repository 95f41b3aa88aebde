"""One forward pass, as the model sees it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.options import as_bool
from hiradix._library.context import Context
from hiradix._library.step.buffers import StepBuffers
from hiradix._library.step.fields import Fields
from hiradix._library.step.write import Writer
from hiradix._planner.frontends.own.batch import Batch, RealIds
from hiradix._runtime.canary import Canary, Stretch
from hiradix._transfer.device.gpu import current_stream, is_capturing, on_device, refuse_capture
from hiradix._transfer.device.native import upload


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


class States(NamedTuple):
    """What a recurrent layer reads and writes. Each of its `pools` is (slots, *state shape).

    Request i goes on from `pool[sources[i]]`, which it must not write, and leaves its new state
    in `pool[targets[i]]`. A request without tokens yet has the source 0, which is all zeros.
    """

    pools: tuple[torch.Tensor, ...]
    sources: torch.Tensor
    targets: torch.Tensor


@dataclass
class _Progress:
    """What the forward pass has done with a step so far. Its `unpadded` views share this."""

    waited: set[tuple[int | None, object]] = field(default_factory=set)  # (layer, stream)
    streams: set[int] = field(default_factory=set)  # These wait for the pools' earlier users.
    writes: bool = False  # Whether `write` was called, even if it was then interrupted.
    written: set[int] = field(default_factory=set)  # The layers whose KV has been written.
    written_states: set[int] = field(default_factory=set)
    knows_targets: bool = False  # Whether `states` was called, so the model may write them itself.


class Step:
    """One forward pass, made by `PrefixCache.prepare`. Its leases' tokens lie end to end.

    In padding, tokens, positions, lengths, tables and sources are 0, and slots and targets are -1.
    """

    def __init__(
        self,
        context: Context,
        batch: Batch,
        buffers: StepBuffers,
        host: Fields[NDArray[Any]],
        leases: Sequence[object],
        *,
        layerwise: bool,
    ) -> None:
        self._context, self._batch, self._fixed = context, batch, not buffers.single_use
        self._fields, self._host, self._state_slots = buffers.fields, host, buffers.state_slots
        self._leases = leases  # A lease that nobody refers to is released.
        self._executor = context.runtime.executor
        self._restore, self._fence = context.requests.copies_before(batch.requests)
        self._progress = _Progress()
        if self._fixed and not layerwise:  # A captured graph cannot wait for the copies itself.
            self._wait()

    @property
    def num_tokens(self) -> int:
        """The step's tokens, without padding."""
        return len(self._batch.tokens)

    @property
    def num_requests(self) -> int:
        """The step's requests, without padding."""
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
        """What attention reads in this layer. It waits like `wait(layer)`. Name the component if
        the layer has buffers in several."""
        index = self._component(layer, component)
        self.wait(layer)
        pools, fields = self._context.writer.destinations(layer), self._fields
        return Pages(
            tuple(pool.tensor for pool in pools if pool.component == index),
            fields.tables[index],
            fields.lengths,
            fields.query_starts,
            self._context.layout.components[index].window,
        )

    def states(self, layer: int, component: str | None = None) -> States:
        """What this recurrent layer reads and writes. It waits like `wait(layer)`. Name the
        component if the layer has state in several."""
        self._fresh()
        writer = self._context.state_writer
        index = self._component(layer, component, writer)
        self.wait(layer)
        self._progress.knows_targets = True
        pools = (d.tensor[:, 0] for d in writer.destinations(layer) if d.component == index)
        assert self._state_slots is not None
        sources, targets, _ = self._state_slots[index - self._context.geometry.states.start]
        return States(tuple(pools), sources, targets)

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

    def write_states(self, layer: int, *tensors: torch.Tensor) -> None:
        """Store the layer's new states: for each buffer in layout order, (requests, *shape)."""
        self._context.call(self._write_states, layer, tensors)

    def unpadded(self) -> Step:
        """The same step with every tensor narrowed to what is real. This one stays as it is."""
        fields, tokens, requests = self._fresh(), self.num_tokens, self.num_requests
        view: Step = copy.copy(self)
        view._fields = Fields(
            tokens=fields.tokens[:tokens],
            positions=fields.positions[:tokens],
            slots=fields.slots[:, :tokens],
            real_tokens=fields.real_tokens,
            lengths=fields.lengths[:requests],
            query_starts=fields.query_starts[: requests + 1],
            tables=fields.tables[:, :requests],
        )
        if self._state_slots is not None:
            view._state_slots = self._state_slots[..., :requests]
        return view

    def commit(
        self,
        accepted: Sequence[int] | None = None,
        *,
        tokens: RealIds | None = None,
        rewound: bool = False,
    ) -> None:
        """End the step, once its forward is queued. Other requests can then hit its tokens.

        With `accepted`, lease i keeps only its first `accepted[i]` tokens of this step. If that is
        some but not all, `rewound` must confirm that its target holds the state after them.

        `tokens[i]` are the ids of the tokens that lease i keeps, if the step was prepared with
        placeholders or their KV has been moved. None leaves that lease's ids as they were.
        """
        as_bool(rewound, "rewound")
        self._context.call(self._commit, accepted, tokens, rewound)

    def cancel(self) -> None:
        """End the step and keep none of it. Does nothing if the step has ended."""
        self._context.call_soon(self._cancel)

    def _wait(self, layer: int | None = None, *, noted: bool = True) -> None:
        """Do the work of `wait`. A commit takes a `noted` wait as a sign that the forward ran."""
        self._fresh()
        if layer is not None and layer not in self._context.state_writer.layers:
            self._context.writer.destinations(layer)  # This refuses an unknown layer.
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
                self._executor.users.join()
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

    def _write_states(self, layer: int, tensors: tuple[torch.Tensor, ...]) -> None:
        fields, writer = self._fresh(), self._context.state_writer
        writer.require_fit(layer, tensors, len(fields.lengths))
        self._wait(layer)
        assert self._state_slots is not None
        writer.write(layer, tensors, self._state_slots[:, 2], fields.real_tokens)
        self._progress.written_states.add(layer)

    def _commit(self, accepted: Sequence[int] | None, ids: RealIds | None, rewound: bool) -> None:
        context = self._context
        refuse_capture(self._executor.device, "committing a step")
        taken = context.requests.check_commit(self._batch, accepted, rewound)
        tokens = self._batch.check_ids(taken, ids)
        if not self._fixed:  # A replayed graph writes without passing through here.
            self._require_written(any(taken))
        self._wait(noted=False)
        if (canary := context.runtime.canary) is not None:
            on_device(self._executor.device, lambda: self._check(canary))
        self._executor.users.record_use()
        context.requests.commit(self._batch, taken, tokens)

    def _require_written(self, keeps_tokens: bool) -> None:
        """Refuse a step that has skipped a layer, whose pages hold their last owner's bytes."""
        context, progress = self._context, self._progress
        if progress.writes:
            if missing := [n for n in context.writer.layers if n not in progress.written]:
                raise InvalidArgumentError(f"the step has not written the layers {missing}")
        elif not progress.waited and keeps_tokens:
            raise InvalidArgumentError(
                "the step has written no KV: run its forward first, or `cancel` it. A forward "
                "that writes the pools by other means must call `wait` before it does"
            )
        if keeps_tokens and (progress.written_states or not progress.knows_targets):
            layers = context.state_writer.layers
            if missing := [n for n in layers if n not in progress.written_states]:
                raise InvalidArgumentError(
                    f"the step has not written the state of layers {missing}"
                )

    def _cancel(self) -> None:
        if self._batch.stale is None and not self._context.closed:
            self._executor.users.record_use()
            self._context.requests.commit(self._batch, [0] * self.num_requests)

    def _fresh(self) -> Fields[torch.Tensor]:
        self._batch.require_fresh()
        return self._fields

    def _component(self, layer: int, name: str | None, writer: Writer | None = None) -> int:
        self._fresh()
        layout, pools = self._context.layout, (writer or self._context.writer).destinations(layer)
        found = {layout.components[pool.component].name for pool in pools}
        if name is None and len(found) == 1:
            (name,) = found
        if not isinstance(name, str) or name not in found:
            raise InvalidArgumentError(f"layer {layer} needs a component of {sorted(found)}")
        return layout.index(name)

    def _check(self, canary: Canary) -> None:
        """Check the cached pages in the tables that attention has read.

        Tags are checked on every step, and bytes on the first step that reads them.
        """
        batch, geometry = self._batch, self._context.geometry
        for c in geometry.paged:
            table = self._fields.tables[c]
            for read_bytes in (False, True):
                stretches, cells = [], []
                for row, (request, position) in enumerate(
                    zip(batch.requests, batch.starts, strict=True)
                ):
                    hold, first = request.hold, geometry.first_page(c, position)
                    middle = max(first, request.checked)
                    start, end = (middle, hold.tip.end) if read_bytes else (first, middle)
                    if start < end and hold.tip.error is None:
                        stretches.append(Stretch(request.key, hold.tip, start, end))
                        cells.append(np.arange(start, end) + row * table.shape[1])
                if stretches:
                    pages = table.take(upload(np.concatenate(cells), table.device))
                    canary.check(c, stretches, pages, read_bytes=read_bytes)
        for index, c in enumerate(geometry.states):
            assert self._state_slots is not None
            stretches, rows = [], []
            for row, request in enumerate(batch.requests):
                slots, tip = request.states[index], request.hold.tip
                if request.length and slots.source not in slots.own and tip.error is None:
                    stretches.append(Stretch(request.key, tip, tip.end - 1, tip.end))
                    rows.append(row)
            if stretches:
                sources = self._state_slots[index, 0]
                read = sources.take(upload(np.array(rows), sources.device))
                canary.check(c, stretches, read, read_bytes=True)
        for request in batch.requests:
            request.checked = request.end


contents_of: Callable[[Step], tuple[Batch, Fields[NDArray[Any]]]] = attrgetter("_batch", "_host")
"""Gives the stress machine a step's batch, and its values on the host. It is not public."""
