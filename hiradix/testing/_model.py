"""A model that writes the oracle's KV and states, and compares every byte that it reads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from hiradix._base.errors import HiradixError
from hiradix._base.keys import Namespace
from hiradix._base.layout import Buffer, Component
from hiradix.testing import _oracle as oracle
from hiradix.testing._oracle import BrokenPromise, require
from hiradix.testing._testbed import POISON, Testbed

Array: TypeAlias = NDArray[Any]
LayerBuffers: TypeAlias = Sequence[tuple[Component, list[Buffer]]]
"""A layer's buffers, by component."""

_ROUNDING = 3
"""The bits of a row's first byte in which two computations of it may differ."""
_OTHER_RANK = 0x80


class Arrival(NamedTuple):
    """A request. `hints` are `acquire`'s. It comes `again`, by its `name`, if preempted."""

    prompt: list[int]
    namespace: Namespace
    chunk: int | None
    hints: Mapping[str, Any]
    again: bool = False
    name: object = None
    max_hit: int | None = None


@dataclass(eq=False)
class Client(ABC):
    """A request as its engine knows it. `tokens` are those that have KV."""

    arrival: Arrival
    tokens: list[int] = field(init=False)
    told: list[int] = field(default_factory=list, init=False)
    """The tokens that a host-only cache was given before a step, which may never be committed."""
    hit: int = field(init=False)
    rounding: int = field(init=False)
    leaves_snapshots: bool = field(init=False)
    """Whether its prefill steps end where the cache wants a state."""
    flushed: bool = field(default=False, init=False)
    cut_short: bool = field(default=False, init=False)
    """A preemption, a failure or a restart may have kept its last tokens from the cache."""
    tainted: bool = field(default=False, init=False)
    """It has read wrong KV, so what it computes is wrong too, and the cache must say so."""

    def __post_init__(self) -> None:
        self.prompt, self.namespace = self.arrival.prompt, self.arrival.namespace
        self.chunk = self.arrival.chunk or len(self.prompt)

    @property
    def prefilling(self) -> bool:
        return len(self.tokens) < len(self.prompt)

    @property
    def next_chunk(self) -> int:
        """The most tokens of its prompt that its next step may have."""
        if self.leaves_snapshots and self.prefilling and (stop := self.next_snapshot):
            return min(self.chunk, stop - len(self.tokens))
        return self.chunk

    @property
    def next_snapshot(self) -> int | None:
        """The length at which a step must end to leave the next state that the cache wants."""
        return None

    @property
    @abstractmethod
    def error(self) -> HiradixError | None:
        """What the cache has told it."""


C = TypeVar("C", bound=Client)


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

    @property
    def writes_itself(self) -> bool:
        """Whether the engine stores to the pools, and not the step."""
        return self in (Style.OWN_WRITE, Style.REPLAY)


class Habits(NamedTuple):
    """How the model treats a step. All but the style concern only a `Step`."""

    style: Style = Style.WRITE
    padded: bool = False
    inspect: bool = False
    scribble: bool = False
    late: int = 0
    """Generated tokens are named at the commit. They were placeholders if 1, and others if 2."""


class _Reads(NamedTuple):
    rows: Array
    positions: Array
    prefixes: oracle.Prefixes


class Forward(ABC, Generic[C]):
    """A step on its way through the layers. `news[i]` are the tokens of `clients[i]`.

    Wrong bytes are excused while `failure_unseen`.
    """

    def __init__(
        self,
        beds: Sequence[Testbed],
        failure_unseen: Callable[[], bool],
        clients: Sequence[C],
        news: Sequence[list[int]],
        habits: Habits,
    ) -> None:
        self.clients, self.news, self.habits = clients, news, habits
        self._beds, self._failure_unseen = beds, failure_unseen
        self._setup, self.layout = beds[0].setup, beds[0].setup.layout
        self.starts = [len(client.tokens) for client in clients]
        self.prefixes = [
            oracle.prefixes(client.tokens + new, client.namespace)
            for client, new in zip(clients, news, strict=True)
        ]
        self._layers_run = 0
        self._reads: dict[tuple[str, int], _Reads] = {}

    def run(self, layers: int | None = None) -> None:
        """Run some more layers, or all the rest."""
        for layer in self.layout.layers[self._layers_run :][:layers]:
            self._run_layer(layer, self._buffers_of(layer))
            self._layers_run += 1

    @abstractmethod
    def table(self, component: Component) -> Any:
        """The page table that attention will read, once all its pages have arrived.

        A state's table has the slot that a request starts from at the page of its last token.
        """

    @abstractmethod
    def _run_layer(self, layer: int, groups: LayerBuffers) -> None: ...

    def _buffers_of(self, layer: int) -> LayerBuffers:
        return [
            (component, buffers)
            for component in self.layout.components
            if (buffers := [b for b in component.buffers if b.layer == layer])
        ]

    def _stored(self, buffer: Buffer) -> tuple[int, int]:
        """The buffer has a row for each token whose `position % period == phase`."""
        ranks, rank = self.layout.context_parallel
        return (ranks, rank) if ranks > 1 else (buffer.tokens_per_row, buffer.tokens_per_row - 1)

    def _on(self, bed: Testbed, buffer: Buffer, rows: Array) -> Array:
        """The rows as this rank has them. Unless it is identical, the second has other bits."""
        alike = self._setup.identical and not (
            buffer.sharded or any(c.state and buffer in c.buffers for c in self.layout.components)
        )
        return rows if alike or not bed.rank else rows ^ np.uint8(_OTHER_RANK)

    def _kv(self, prefixes: oracle.Prefixes, buffer: Buffer) -> Array:
        tame = buffer.dtype if self._setup.pack else None
        return oracle.kv(prefixes, buffer.layer, buffer.name, buffer.row_bytes, tame=tame)

    def _rows(self, buffer: Buffer, total: int) -> Array:
        prefixes = [
            ~prefixes[start:] if client.tainted else prefixes[start:]
            for client, start, prefixes in zip(
                self.clients, self.starts, self.prefixes, strict=True
            )
        ]
        joined = np.concatenate(prefixes) if len(prefixes) > 1 else prefixes[0]
        return self._computed(buffer, joined, [len(new) for new in self.news], total)

    def _states(self, buffer: Buffer, lengths: Sequence[int], total: int) -> Array:
        """Each client's state after so many tokens. That of none is of no use."""
        triples = zip(self.clients, self.prefixes, lengths, strict=True)
        last = [~ours[n - 1] if client.tainted else ours[n - 1] for client, ours, n in triples]
        return self._computed(buffer, np.array(last), [1] * len(last), total)

    def _computed(
        self, buffer: Buffer, prefixes: oracle.Prefixes, counts: Sequence[int], total: int
    ) -> Array:
        """`counts[i]` rows as `clients[i]` computes them, and padding up to `total`."""
        rows = self._kv(prefixes, buffer)
        if self._setup.jitter:
            roundings = np.array([client.rounding & _ROUNDING for client in self.clients], np.uint8)
            rows[:, 0] ^= roundings.repeat(counts)
        if total == len(rows):
            return rows
        padded = np.full((total, buffer.row_bytes), POISON, np.uint8)
        padded[: len(rows)] = rows
        return padded

    def _judge(
        self, bed: Testbed, component: Component, buffers: list[Buffer]
    ) -> Callable[..., None]:
        """Takes the page table, and the pools of the buffers as bytes."""
        unseen = self._failure_unseen()
        excused = [unseen or c.tainted or c.error is not None for c in self.clients]
        return partial(self._judge_bytes, bed, component, buffers, excused)

    def _reads_of(self, component: Component, buffer: Buffer) -> _Reads:
        period, phase = (1, 0) if component.state else self._stored(buffer)
        if (component.name, period) not in self._reads:
            pieces = []
            for row, (start, prefixes) in enumerate(zip(self.starts, self.prefixes, strict=True)):
                first = oracle.first_read(component, start)
                earlier = component.state or self.habits.style == Style.READ_FIRST
                end = start if earlier else len(prefixes)
                at = np.arange(first + (phase - first) % period, end, period)
                pieces.append(_Reads(at * 0 + row, at, prefixes[at]))
            joined = pieces[0]
            if len(pieces) > 1:
                joined = _Reads(*map(np.concatenate, zip(*pieces, strict=True)))
            self._reads[component.name, period] = joined
        return self._reads[component.name, period]

    def _judge_bytes(
        self,
        bed: Testbed,
        component: Component,
        buffers: list[Buffer],
        excused: list[bool],
        table: Array,
        *pools: Array,
    ) -> None:
        size = self.layout.page_size
        for buffer, pool in zip(buffers, pools, strict=True):
            rows, positions, prefixes = self._reads_of(component, buffer)
            columns, offsets = np.divmod(positions, size)
            pages = table[rows, columns]
            found = pool[pages, offsets // (size // pool.shape[1])]
            expected = self._on(bed, buffer, self._kv(prefixes, buffer))
            if self._setup.jitter:
                found[:, 0] |= _ROUNDING
                expected[:, 0] |= _ROUNDING
            if found.tobytes() != expected.tobytes():
                for i in np.flatnonzero((found != expected).any(1)):
                    if not excused[rows[i]]:
                        at = slice(first := int((found[i] != expected[i]).argmax()), first + 8)
                        raise BrokenPromise(
                            "bytes",
                            f"layer {buffer.layer} read {found[i, at].tobytes().hex()} for "
                            f"{expected[i, at].tobytes().hex()} at position {positions[i]}, from "
                            f"page {pages[i]} of {component.name!r}, buffer {buffer.name!r}",
                        )
                    self.clients[rows[i]].tainted = True
            require(not any(pool[0].tobytes()), "padding", "the reserved page was written")


class TableForward(Forward[C]):
    """A server's forward, on every rank of `beds`. It has a (component, page) table a client.

    It reads the states of all layers at its start, as a server that copies them does.
    """

    def __init__(
        self,
        beds: Sequence[Testbed],
        failure_unseen: Callable[[], bool],
        clients: Sequence[C],
        news: Sequence[list[int]],
        habits: Habits,
        tables: Sequence[Array],
    ) -> None:
        super().__init__(beds, failure_unseen, clients, news, habits)
        self.wait: Callable[[int], None] = lambda layer: None
        """Called before each layer."""
        self.wait_for_states: Callable[[], None] = lambda: None
        width = max(table.shape[1] for table in tables)
        self.tables = np.zeros((len(self.layout.components), len(clients), width), np.int64)
        for i, table in enumerate(tables):
            self.tables[:, i, : table.shape[1]] = table
        spans = [np.arange(a, len(b)) for a, b in zip(self.starts, self.prefixes, strict=True)]
        self._positions = np.concatenate(spans)
        self._clients = np.arange(len(clients)).repeat([len(new) for new in news])

    def table(self, component: Component) -> Array:
        self.wait(self.layout.layers[-1])
        table: Array = self.tables[self.layout.index(component.name)]
        return table

    def leave_state(self, client: C, length: int, slots: Sequence[int]) -> None:
        """Write its state after `length` tokens to a slot of each state component."""
        row = self.clients.index(client)
        lengths = [length if other is client else 1 for other in self.clients]
        for c, slot in zip(self._setup.geometry.states, slots, strict=True):
            for buffer in self.layout.components[c].buffers:
                state = self._states(buffer, lengths, len(lengths))[row : row + 1]
                for bed in self._beds:
                    bed.store(
                        bed.pool(buffer),
                        (np.array([slot]), np.array([0])),
                        self._on(bed, buffer, state),
                    )

    def _read_states(self) -> None:
        self.wait_for_states()
        for c in self._setup.geometry.states:
            buffers = list((component := self.layout.components[c]).buffers)
            for bed in self._beds:
                judge = partial(self._judge(bed, component, buffers), self.tables[c])
                bed.observe(judge, *(bed.as_bytes(bed.pool(buffer)) for buffer in buffers))

    def _run_layer(self, layer: int, groups: LayerBuffers) -> None:
        if not self._layers_run:
            self._read_states()
        self.wait(layer)
        size = self.layout.page_size
        for component, buffers in groups:
            if component.state:
                continue
            table = self.tables[self.layout.index(component.name)]
            pools = [bed.pools(layer, component.name) for bed in self._beds]
            for i, buffer in enumerate(buffers):
                period, phase = self._stored(buffer)
                stored = self._positions % period == phase
                columns, offsets = np.divmod(self._positions[stored], size)
                at = table[self._clients[stored], columns], offsets // period
                rows = self._rows(buffer, len(stored))[stored]
                for bed, ours in zip(self._beds, pools, strict=True):
                    bed.store(ours[i], at, self._on(bed, buffer, rows))
            for bed, ours in zip(self._beds, pools, strict=True):
                judge = partial(self._judge(bed, component, buffers), table)
                bed.observe(judge, *map(bed.as_bytes, ours))
