"""A model that writes the oracle's KV, and compares every byte that its attention reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._keys import Namespace
from hiradix._layout import Buffer, Component
from hiradix._lease import Lease
from hiradix._step.step import Pages, Step
from hiradix.testing import _oracle as oracle
from hiradix.testing._oracle import BrokenPromise, require, require_equal
from hiradix.testing._rig import POISON, Rig

Array: TypeAlias = NDArray[Any]
Graph: TypeAlias = dict[tuple[int, str], tuple[Pages, torch.Tensor]]
"""The tensors that a captured graph would keep, by layer and component."""


@dataclass(eq=False)
class Client:
    """A request as its engine knows it. `tokens` are those that have KV."""

    lease: Lease
    prompt: list[int]
    namespace: Namespace
    chunk: int
    tokens: list[int]
    flushed: bool = False
    tainted: bool = False
    """It has read wrong KV, so what it computes is wrong too, and the cache must say so."""


class Style(IntEnum):
    WRITE = 0
    """`step.write`, then attention."""
    OWN_WRITE = 1
    """The engine writes through `step.slots`."""
    READ_FIRST = 2
    """Attention reads the cached tokens before the write."""
    UNPADDED = 3
    """An eager call between graph segments."""
    REPLAY = 4
    """A whole graph: the tensors of an earlier step, and no call that could wait."""


class _Reads(NamedTuple):
    rows: Array
    positions: Array
    states: oracle.Prefixes


@dataclass(eq=False)
class Forward:
    """A step on its way through the layers. `news[i]` are the tokens of `clients[i]`."""

    rig: Rig
    step: Step
    clients: Sequence[Client]
    news: Sequence[list[int]]
    style: Style = Style.WRITE
    graph: Graph | None = None
    """Set if the step has buffers."""
    inspect: bool = False
    scribble: bool = False
    layers_run: int = 0
    _reads: dict[tuple[str, int], _Reads] = field(default_factory=dict)
    _inspected: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.layout = self.rig.setup.layout
        self.starts = [len(client.tokens) for client in self.clients]
        self.states = [
            oracle.prefixes(client.tokens + new, client.namespace)
            for client, new in zip(self.clients, self.news, strict=True)
        ]
        self._count = sum(map(len, self.news))
        sizes = (self.step.num_requests, self.step.num_tokens)
        require_equal(sizes, (len(self.clients), self._count), "step", "requests and tokens")

    def run(self, layers: int | None = None) -> None:
        """Run some more layers, or all the rest."""
        for layer in self.layout.layers[self.layers_run :][:layers]:
            self._run_layer(layer)
            self.layers_run += 1

    def _run_layer(self, layer: int) -> None:
        step = self.step.unpadded() if self.style == Style.UNPADDED else self.step
        owners = [
            (component, buffers)
            for component in self.layout.components
            if (buffers := [b for b in component.buffers if b.layer == layer])
        ]
        if self.style not in (Style.WRITE, Style.READ_FIRST, Style.UNPADDED):
            for component, buffers in owners:
                self._write_and_attend(layer, component, buffers)
            return
        if self.style == Style.READ_FIRST:
            for component, buffers in owners:
                self._attend(step.pages(layer, component.name), component, buffers)
        if self.scribble:  # Before the write, which must not be led astray.
            self._look(layer, owners)
        total = len(step.tokens)
        step.write(layer, *[self._tensor(b, total) for _, buffers in owners for b in buffers])
        if self.style != Style.READ_FIRST:
            for component, buffers in owners:
                self._attend(step.pages(layer, component.name), component, buffers)
        if self.inspect:
            self._look(layer, owners)

    def _write_and_attend(self, layer: int, component: Component, buffers: list[Buffer]) -> None:
        key, size = (layer, component.name), self.layout.page_size
        graph = self.graph if self.style == Style.REPLAY and self.graph is not None else {}
        slots = graph[key][1] if key in graph else self.step.slots(*key)
        pools = graph[key][0].kv if key in graph else self.rig.pools(*key)
        targets = slots.numpy()
        for buffer, pool in zip(buffers, pools, strict=True):
            period, phase = self._stored(buffer)
            # Like a real kernel, it trusts the slots of the padding and of other ranks.
            stored = targets >= 0
            if buffer.tokens_per_row > 1:
                stored &= targets % period == phase
            at, rows = targets[stored], self._rows(buffer, len(targets))[stored]
            self.rig.as_bytes(pool).numpy()[at // size, at % size // period] = rows
        if key not in graph:
            graph[key] = self.step.pages(*key), slots
        self._attend(graph[key][0], component, buffers)
        if self.inspect or self.scribble:
            self._look(layer, [(component, buffers)])

    def _stored(self, buffer: Buffer) -> tuple[int, int]:
        """The buffer has a row for each token whose `position % period == phase`."""
        ranks, rank = self.layout.context_parallel
        return (ranks, rank) if ranks > 1 else (buffer.tokens_per_row, buffer.tokens_per_row - 1)

    def _kv(self, states: oracle.Prefixes, buffer: Buffer) -> Array:
        tame = self.rig.setup.pack and buffer.dtype == "bfloat16"
        return oracle.kv(states, buffer.layer, buffer.name, buffer.row_bytes, tame=tame)

    def _rows(self, buffer: Buffer, total: int) -> Array:
        states = [
            ~states[start:] if client.tainted else states[start:]
            for client, start, states in zip(self.clients, self.starts, self.states, strict=True)
        ]
        joined = np.concatenate(states) if len(states) > 1 else states[0]
        rows = self._kv(joined, buffer)
        if total == len(rows):
            return rows
        padded = np.full((total, buffer.row_bytes), POISON, np.uint8)
        padded[: len(rows)] = rows
        return padded

    def _tensor(self, buffer: Buffer, total: int) -> torch.Tensor:
        typed = self.rig.upload(self._rows(buffer, total)).view(getattr(torch, buffer.dtype))
        return typed if len(buffer.shape) == 1 else typed.view(total, *buffer.shape)

    def _attend(self, pages: Pages, component: Component, buffers: list[Buffer]) -> None:
        require_equal(pages.window, component.window, "step", "the window")
        unseen = self.rig.failure_unseen
        excused = [unseen or c.tainted or c.lease.error is not None for c in self.clients]
        judge = partial(self._judge_bytes, component, buffers, excused)
        self.rig.observe(judge, pages.table, *map(self.rig.as_bytes, pages.kv))

    def _reads_of(self, component: Component, buffer: Buffer) -> _Reads:
        period, phase = self._stored(buffer)
        if (component.name, period) not in self._reads:
            pieces = []
            for row, (start, states) in enumerate(zip(self.starts, self.states, strict=True)):
                first = oracle.first_read(component.window, start)
                end = start if self.style == Style.READ_FIRST else len(states)
                at = np.arange(first + (phase - first) % period, end, period)
                pieces.append(_Reads(at * 0 + row, at, states[at]))
            joined = pieces[0]
            if len(pieces) > 1:
                joined = _Reads(*map(np.concatenate, zip(*pieces, strict=True)))
            self._reads[component.name, period] = joined
        return self._reads[component.name, period]

    def _judge_bytes(
        self,
        component: Component,
        buffers: list[Buffer],
        excused: list[bool],
        table: Array,
        *pools: Array,
    ) -> None:
        size = self.layout.page_size
        for buffer, pool in zip(buffers, pools, strict=True):
            rows, positions, states = self._reads_of(component, buffer)
            columns, offsets = np.divmod(positions, size)
            pages = table[rows, columns]
            found = pool[pages, offsets // (size // pool.shape[1])]
            expected = self._kv(states, buffer)
            if found.tobytes() != expected.tobytes():
                for i in np.flatnonzero((found != expected).any(1)):
                    if not excused[rows[i]]:
                        raise BrokenPromise(
                            "bytes",
                            f"layer {buffer.layer} read {found[i, :8].tobytes().hex()} for "
                            f"{expected[i, :8].tobytes().hex()} at position {positions[i]}, from "
                            f"page {pages[i]} of {component.name!r}, buffer {buffer.name!r}",
                        )
                    self.clients[rows[i]].tainted = True
            require(not any(pool[0].tobytes()), "padding", "the reserved page was written")

    def _look(self, layer: int, owners: Sequence[tuple[Component, list[Buffer]]]) -> None:
        """Once for each component: check the step's tensors, then spoil them as models do."""
        step, count, requests = self.step, self._count, len(self.clients)
        for component, _ in owners:
            if component.name in self._inspected:
                continue
            pages, slots = step.pages(layer, component.name), step.slots(layer, component.name)
            if not self._inspected:
                shared = (step.tokens, step.positions, pages.lengths, step.query_starts)
                self.rig.observe(self._judge_rows, *shared)
                if self.scribble:
                    step.positions.add_(2)
                    step.tokens.fill_(7)
                    pages.lengths[requests:].add_(3)
            self._inspected.add(component.name)
            self.rig.observe(partial(self._judge_table, component), pages.table, slots)
            if self.scribble:
                pages.table[requests:].fill_(1)
                if self.style in (Style.WRITE, Style.READ_FIRST):
                    slots[count:].fill_(self.layout.page_size)
            elif self.graph is None:
                ragged = step.ragged_pages(layer, component.name)
                self.rig.observe(self._judge_ragged, pages.table, *ragged)

    def _positions(self) -> list[range]:
        return [range(s, len(states)) for s, states in zip(self.starts, self.states, strict=True)]

    def _lengths(self) -> list[int]:
        ranks, rank = self.layout.context_parallel
        return [len(range(rank, len(states), ranks)) for states in self.states]

    def _judge_rows(self, tokens: Array, positions: Array, lengths: Array, starts: Array) -> None:
        _require_padded(tokens, [token for new in self.news for token in new], 0, "tokens")
        _require_padded(positions, [p for span in self._positions() for p in span], 0, "positions")
        _require_padded(lengths, self._lengths(), 0, "lengths")
        _require_padded(starts, [0, *accumulate(map(len, self.news))], self._count, "query_starts")

    def _judge_table(self, component: Component, table: Array, slots: Array) -> None:
        (ranks, rank), size = self.layout.context_parallel, self.layout.page_size
        expected = []
        for pages, span in zip(table.tolist(), self._positions(), strict=False):
            first = oracle.first_read(component.window, span.start) // size
            outside = pages[:first] + pages[span[-1] // size + 1 :]
            require(not any(outside), "padding", "a table has pages that attention does not read")
            expected += [
                pages[p // size] * size + p % size if p % ranks == rank else -1 for p in span
            ]
        require(not table[len(self.clients) :].any(), "padding", "a padded request has pages")
        _require_padded(slots, expected, -1, "slots")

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
