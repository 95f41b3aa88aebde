"""The model on a `Step`, whose every tensor it checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch

from hiradix._base.errors import HiradixError, StaleStepError
from hiradix._base.keys import PLACEHOLDER
from hiradix._base.layout import Buffer, Component
from hiradix._library.lease import Lease
from hiradix._library.step.step import Pages, States, Step
from hiradix.testing import _oracle as oracle
from hiradix.testing._model import Array, Client, Forward, LayerBuffers, Style
from hiradix.testing._oracle import require, require_equal

Graph: TypeAlias = dict[tuple[int, str], Any]
"""The tensors that a captured graph would keep, by layer and component."""


@dataclass(eq=False)
class LeaseClient(Client):
    lease: Lease
    boundary: int = 0
    """The last page boundary at which one of the client's steps has ended."""

    @property
    def next_snapshot(self) -> int | None:
        return self.lease.next_snapshot

    @property
    def error(self) -> HiradixError | None:
        return self.lease.error


def as_given(clients: Sequence[Client], news: Sequence[list[int]], late: int) -> list[list[int]]:
    """Return the tokens with which a step is prepared, whose generated ones may be `late`."""
    known = [max(0, len(client.prompt) - len(client.tokens)) for client in clients]
    return [
        new[:count] + [(token, PLACEHOLDER, token ^ 1)[late] for token in new[count:]]
        for new, count in zip(news, known, strict=True)
    ]


@dataclass(eq=False)
class StepForward(Forward[LeaseClient]):
    """The forward of a `Step`, which has a `graph` if the step has buffers."""

    step: Step
    graph: Graph | None

    def __post_init__(self) -> None:
        super().__post_init__()
        (self.bed,) = self.beds
        self.style, _, self.inspect, self.scribble, late = self.habits
        self.given = as_given(self.clients, self.news, late)
        self._inspected: set[str] = set()
        self._states_inspected: set[str] = set()
        self._count = sum(map(len, self.news))
        sizes = (self.step.num_requests, self.step.num_tokens)
        require_equal(sizes, (len(self.clients), self._count), "step", "requests and tokens")

    def table(self, component: Component) -> torch.Tensor:
        self.step.wait()
        key = component.buffers[0].layer, component.name
        if component.state:
            return self._as_table(self.step.states(*key).sources)
        return self.step.pages(*key).table

    def rewind(self, accepted: Sequence[int]) -> None:
        """Write the states after the accepted tokens over those of the step's end."""
        # For a request that accepts nothing, the target must not matter.
        triples = zip(self.starts, accepted, self.news, strict=True)
        lengths = [start + (count or len(new)) for start, count, new in triples]
        for layer in self.layout.layers:
            if groups := [group for group in self._buffers_of(layer) if group[0].state]:
                self._write_states(layer, groups, lengths)

    def names(self, accepted: Sequence[int] | None = None) -> list[list[int] | None] | None:
        """Return the `tokens` argument of the step's commit."""
        triples = zip(self.news, self.given, accepted or map(len, self.news), strict=True)
        names = [None if new == given else new[:count] for new, given, count in triples]
        return names if self.habits.late else None

    def why_stale(self) -> str:
        """Return why the step is stale, or an empty text while it can be used."""
        try:
            self.step.unpadded()
        except StaleStepError as error:
            return str(error)
        return ""

    def _run_layer(self, layer: int, groups: LayerBuffers) -> None:
        if recurrent := [group for group in groups if group[0].state]:
            for component, buffers in recurrent:
                self._read_states(self._states_of(layer, component), component, buffers)
            self._write_states(layer, recurrent, list(map(len, self.prefixes)))
        if attending := [group for group in groups if not group[0].state]:
            self._run_attention(layer, attending)

    def _view(self) -> Step:
        return self.step.unpadded() if self.style == Style.UNPADDED else self.step

    def _captured(self) -> Graph:
        """Return the tensors of an earlier step for a replay, and none for any other style."""
        return self.graph if self.style == Style.REPLAY and self.graph is not None else {}

    def _states_of(self, layer: int, component: Component) -> States:
        step, graph = self._view(), self._captured()
        if (key := (layer, component.name)) not in graph:
            graph[key] = step.states(*key)
        states: States = graph[key]
        return states

    def _as_table(self, sources: torch.Tensor) -> torch.Tensor:
        return sources[:, None].expand(-1, self.layout.pages_for(max(self.starts)))

    def _read_states(self, states: States, component: Component, buffers: list[Buffer]) -> None:
        pools = list(map(self.bed.pool, buffers))
        for given, pool in zip(states.pools, pools, strict=True):
            require(given.is_set_to(pool[:, 0]), "step", "a pool of states is not the layer's")
        judge, table = self._judge(self.bed, component, buffers), self._as_table(states.sources)
        self.bed.observe(judge, table, *map(self.bed.as_bytes, pools))
        if component.name not in self._states_inspected:
            self._states_inspected.add(component.name)
            self.bed.observe(self._judge_slots, states.sources, states.targets)
            if self.scribble:
                states.sources[len(self.clients) :].fill_(1)
                if not self.style.writes_itself:
                    states.targets[len(self.clients) :].fill_(1)

    def _write_states(self, layer: int, groups: LayerBuffers, lengths: Sequence[int]) -> None:
        tensors = []
        for component, buffers in groups:
            targets = self._states_of(layer, component).targets
            for buffer in buffers:
                if self.style.writes_itself:
                    self._store_states(buffer, lengths, targets.numpy())
                else:
                    tensors.append(self._typed(buffer, self._states(buffer, lengths, len(targets))))
        if tensors:
            self._view().write_states(layer, *tensors)

    def _judge_slots(self, sources: Array, targets: Array) -> None:
        count = len(self.clients)
        new = sources[:count][np.array(self.starts) == 0]
        require(not new.any(), "bytes", "a request without tokens starts from a state")
        _require_padded(sources[count:], [], 0, "sources")
        _require_padded(targets[count:], [], -1, "targets")
        written = set(targets[:count].tolist()) - {-1, 0, *sources.tolist()}
        require_equal(len(written), count, "step", "the targets that nobody else uses")

    def _run_attention(self, layer: int, groups: LayerBuffers) -> None:
        step = self._view()
        if self.style.writes_itself:
            for component, buffers in groups:
                self._write_and_attend(layer, component, buffers)
            return
        if self.style == Style.READ_FIRST:
            for component, buffers in groups:
                self._attend(step.pages(layer, component.name), component, buffers)
        if self.scribble:  # The scribbles come first, and must not lead the write astray.
            self._look(layer, groups)
        written = [buffer for _, buffers in groups for buffer in buffers]
        rows = [self._compute(buffer, self.spans, len(step.tokens)) for buffer in written]
        step.write(layer, *map(self._typed, written, rows))
        if self.style != Style.READ_FIRST:
            for component, buffers in groups:
                self._attend(step.pages(layer, component.name), component, buffers)
        if self.inspect:
            self._look(layer, groups)

    def _write_and_attend(self, layer: int, component: Component, buffers: list[Buffer]) -> None:
        key, graph = (layer, component.name), self._captured()
        slots = graph[key][1] if key in graph else self.step.slots(*key)
        for buffer in buffers:
            self._store_kv(buffer, slots.numpy())
        if key not in graph:
            graph[key] = self.step.pages(*key), slots
        self._attend(graph[key][0], component, buffers)
        if self.inspect or self.scribble:
            self._look(layer, [(component, buffers)])

    def _typed(self, buffer: Buffer, rows: Array) -> torch.Tensor:
        typed = self.bed.upload(self._on(self.bed, buffer, rows)).view(getattr(torch, buffer.dtype))
        return typed if len(buffer.shape) == 1 else typed.view(len(rows), *buffer.shape)

    def _attend(self, pages: Pages, component: Component, buffers: list[Buffer]) -> None:
        require_equal(pages.window, component.window, "step", "the window")
        judge = self._judge(self.bed, component, buffers)
        self.bed.observe(judge, pages.table, *map(self.bed.as_bytes, pages.kv))

    def _look(self, layer: int, groups: LayerBuffers) -> None:
        """Check the step's tensors once for each component, and then spoil them as models do."""
        step, count, requests = self.step, self._count, len(self.clients)
        for component, _ in groups:
            if component.name in self._inspected:
                continue
            pages, slots = step.pages(layer, component.name), step.slots(layer, component.name)
            if not self._inspected:
                shared = (step.tokens, step.positions, pages.lengths, step.query_starts)
                self.bed.observe(self._judge_rows, *shared)
                if self.scribble:
                    step.positions.add_(2)
                    step.tokens.fill_(7)
                    pages.lengths[requests:].add_(3)
            self._inspected.add(component.name)
            self.bed.observe(partial(self._judge_table, component), pages.table, slots)
            if self.scribble:
                pages.table[requests:].fill_(1)
                if self.style in (Style.WRITE, Style.READ_FIRST):
                    slots[count:].fill_(self.layout.page_size)
            elif self.graph is None:
                ragged = step.ragged_pages(layer, component.name)
                self.bed.observe(self._judge_ragged, pages.table, *ragged)

    def _lengths(self) -> list[int]:
        ranks, rank = self.layout.context_parallel
        return [len(range(rank, len(prefixes), ranks)) for prefixes in self.prefixes]

    def _judge_rows(self, tokens: Array, positions: Array, lengths: Array, starts: Array) -> None:
        _require_padded(tokens, [token for ids in self.given for token in ids], 0, "tokens")
        _require_padded(positions, [p for span in self.spans for p in span], 0, "positions")
        _require_padded(lengths, self._lengths(), 0, "lengths")
        _require_padded(starts, [0, *accumulate(map(len, self.news))], self._count, "query_starts")

    def _judge_table(self, component: Component, table: Array, slots: Array) -> None:
        size = self.layout.page_size
        for pages, span in zip(table.tolist(), self.spans, strict=False):
            first = oracle.first_read(component, span.start) // size
            outside = pages[:first] + pages[span[-1] // size + 1 :]
            require(not any(outside), "padding", "a table has pages that attention does not read")
        require(not table[len(self.clients) :].any(), "padding", "a padded request has pages")
        _require_padded(slots, self._slots(table), -1, "slots")

    def _judge_ragged(self, table: Array, indptr: Array, indices: Array, last: Array) -> None:
        rows = self.layout.page_size // self.layout.context_parallel[0]
        lengths = self._lengths()
        lists = [table[i, : len(range(0, n, rows))].tolist() for i, n in enumerate(lengths)]
        expected = (
            [0, *accumulate(map(len, lists))],
            [page for pages in lists for page in pages],
            [n and (n - 1) % rows + 1 for n in lengths],
        )
        found = (indptr.tolist(), indices.tolist(), last.tolist())
        require_equal(found, expected, "step", "the ragged table")


def _require_padded(array: Array, real: list[int], padding: int, name: str) -> None:
    values = array.tolist()
    require_equal(values[: len(real)], real, "step", name)
    rest = values[len(real) :]
    require_equal(rest, [padding] * len(rest), "padding", f"the padding of {name}")
