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
    """A request as it arrives, with `acquire`'s `hints`. After a preemption it comes `again`."""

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
    """Whether the client's prefill steps end where the cache wants a state."""
    flushed: bool = field(default=False, init=False)
    cut_short: bool = field(default=False, init=False)
    """Whether a preemption, a failure or a restart may have kept its last tokens from the cache."""
    tainted: bool = field(default=False, init=False)
    """Whether it has read wrong KV. What it computes is then wrong, and the cache must say so."""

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
        """The error that the cache has reported for this client, if any."""


C = TypeVar("C", bound=Client)


class Style(IntEnum):
    WRITE = 0
    """The engine calls `step.write`, and then attends."""
    OWN_WRITE = 1
    """The engine writes through `step.slots`."""
    READ_FIRST = 2
    """Attention reads the cached tokens before the write."""
    UNPADDED = 3
    """The engine runs eagerly between graph segments, on `step.unpadded()`."""
    REPLAY = 4
    """The engine replays a graph, with an earlier step's tensors and no call that could wait."""

    @property
    def writes_itself(self) -> bool:
        """Whether the engine stores to the pools, and not the step."""
        return self in (Style.OWN_WRITE, Style.REPLAY)


class Habits(NamedTuple):
    """How the model treats a step. A server's forward heeds only the `style`."""

    style: Style = Style.WRITE
    padded: bool = False
    inspect: bool = False
    scribble: bool = False
    late: int = 0
    """Unless 0, the commit names the generated tokens, which were placeholders (1) or wrong (2)."""


class _Reads(NamedTuple):
    rows: Array
    positions: Array
    prefixes: oracle.Prefixes


@dataclass(eq=False)
class Forward(ABC, Generic[C]):
    """A step on its way through the layers, on the rank of each of `beds`.

    `news[i]` are the tokens of `clients[i]`. Wrong bytes are excused while `failure_unseen`.
    """

    beds: Sequence[Testbed]
    failure_unseen: Callable[[], bool]
    clients: Sequence[C]
    news: Sequence[list[int]]
    habits: Habits

    def __post_init__(self) -> None:
        self._setup, self.layout = self.beds[0].setup, self.beds[0].setup.layout
        pairs = list(zip(self.clients, self.news, strict=True))
        self.starts = [len(client.tokens) for client in self.clients]
        self.spans = [range(len(c.tokens), len(c.tokens) + len(new)) for c, new in pairs]
        self.prefixes = [oracle.prefixes(c.tokens + new, c.namespace) for c, new in pairs]
        self._layers_run = 0
        self._reads: dict[tuple[str, int], _Reads] = {}

    def run(self, layers: int | None = None) -> None:
        """Run some more layers, or all the rest."""
        for layer in self.layout.layers[self._layers_run :][:layers]:
            self._run_layer(layer, self._buffers_of(layer))
            self._layers_run += 1

    @abstractmethod
    def table(self, component: Component) -> Any:
        """Return the page table that attention will read, once all its pages have arrived.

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
        """Return the period and the phase: a token has a row if `position % period == phase`."""
        ranks, rank = self.layout.context_parallel
        return (ranks, rank) if ranks > 1 else (buffer.tokens_per_row, buffer.tokens_per_row - 1)

    def _slots(self, table: Array) -> list[int]:
        """Return the slot of each new token, which is -1 if another rank stores the token."""
        (ranks, rank), size = self.layout.context_parallel, self.layout.page_size
        return [
            pages[p // size] * size + p % size if p % ranks == rank else -1
            for pages, span in zip(table.tolist(), self.spans, strict=False)
            for p in span
        ]

    def _on(self, bed: Testbed, buffer: Buffer, rows: Array) -> Array:
        """Return the rows as this rank has them. A second rank's differ unless it is identical."""
        alike = self._setup.identical and not (
            buffer.sharded or any(c.state and buffer in c.buffers for c in self.layout.components)
        )
        return rows if alike or not bed.rank else rows ^ np.uint8(_OTHER_RANK)

    def _kv(self, prefixes: oracle.Prefixes, buffer: Buffer) -> Array:
        tame = buffer.dtype if self._setup.pack else None
        return oracle.kv(prefixes, buffer.layer, buffer.name, buffer.row_bytes, tame=tame)

    def _compute(self, buffer: Buffer, spans: Sequence[range], total: int) -> Array:
        """Return each client's rows for its span of positions, and then padding up to `total`."""
        prefixes = [
            ~ours[span.start : span.stop] if client.tainted else ours[span.start : span.stop]
            for client, ours, span in zip(self.clients, self.prefixes, spans, strict=True)
        ]
        rows = self._kv(np.concatenate(prefixes), buffer)
        if self._setup.jitter:
            roundings = np.array([client.rounding & _ROUNDING for client in self.clients], np.uint8)
            rows[:, 0] ^= roundings.repeat(list(map(len, spans)))
        padded = np.full((total, buffer.row_bytes), POISON, np.uint8)
        padded[: len(rows)] = rows
        return padded

    def _states(self, buffer: Buffer, lengths: Sequence[int], total: int) -> Array:
        """Return each client's state after so many tokens, and then padding up to `total`."""
        return self._compute(buffer, [range(length - 1, length) for length in lengths], total)

    def _store_kv(self, buffer: Buffer, slots: Array) -> None:
        """Write the step's rows as a kernel does, which skips only the slots that are negative."""
        (period, phase), size = self._stored(buffer), self.layout.page_size
        stored = slots >= 0
        if buffer.tokens_per_row > 1:
            stored &= slots % period == phase
        at, rows = slots[stored], self._compute(buffer, self.spans, len(slots))[stored]
        for bed in self.beds:
            bed.store(buffer, (at // size, at % size // period), self._on(bed, buffer, rows))

    def _store_states(self, buffer: Buffer, lengths: Sequence[int], slots: Array) -> None:
        """Write each client's state after so many tokens to its slot, unless that is negative."""
        at, rows = slots[slots >= 0], self._states(buffer, lengths, len(slots))[slots >= 0]
        for bed in self.beds:
            bed.store(buffer, (at, at * 0), self._on(bed, buffer, rows))

    def _judge(
        self, bed: Testbed, component: Component, buffers: list[Buffer]
    ) -> Callable[..., None]:
        """Return a check of what is read now, which takes the page table and the pools as bytes."""
        unseen = self.failure_unseen()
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
                pieces.append((at * 0 + row, at, prefixes[at]))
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


@dataclass(eq=False)
class TableForward(Forward[C]):
    """A server's forward, which has a table of pages by component for each client.

    It reads the states of all layers at its start, as a server that copies them does.
    """

    client_tables: Sequence[Array]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.wait: Callable[[int], None] = lambda layer: None
        """The forward calls this before each layer."""
        self.wait_for_states: Callable[[], None] = lambda: None
        width = max(table.shape[1] for table in self.client_tables)
        self.tables = np.zeros((len(self.layout.components), len(self.clients), width), np.int64)
        for i, table in enumerate(self.client_tables):
            self.tables[:, i, : table.shape[1]] = table

    def table(self, component: Component) -> Array:
        self.wait(self.layout.layers[-1])
        table: Array = self.tables[self.layout.index(component.name)]
        return table

    def leave_state(self, client: C, length: int, slots: Sequence[int]) -> None:
        """Write a client's state after `length` tokens to a slot of each state component."""
        lengths = [length if other is client else 1 for other in self.clients]
        for c, slot in zip(self._setup.geometry.states, slots, strict=True):
            targets = np.array([slot if other is client else -1 for other in self.clients])
            for buffer in self.layout.components[c].buffers:
                self._store_states(buffer, lengths, targets)

    def _run_layer(self, layer: int, groups: LayerBuffers) -> None:
        if not self._layers_run:
            self.wait_for_states()
            for component in filter(lambda c: c.state, self.layout.components):
                self._read(component, list(component.buffers))
        self.wait(layer)
        for component, buffers in groups:
            if not component.state:
                slots = np.array(self._slots(self.tables[self.layout.index(component.name)]))
                for buffer in buffers:
                    self._store_kv(buffer, slots)
                self._read(component, buffers)

    def _read(self, component: Component, buffers: list[Buffer]) -> None:
        table = self.tables[self.layout.index(component.name)]
        for bed in self.beds:
            judge = partial(self._judge(bed, component, buffers), table)
            bed.observe(judge, *(bed.as_bytes(bed.pool(buffer)) for buffer in buffers))
