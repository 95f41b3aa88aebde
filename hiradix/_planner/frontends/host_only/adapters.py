"""Names each request's LoRA adapter after the weights that the workers have loaded for it.

    a request waits ── its adapter has a place ──▶ asked ── every worker's digest ──▶ named

A worker has room for `capacity` adapters, and reads an evicted one from its files again, which may
have changed. So the requests of only so many adapters go on at a time, and the workers keep those
loaded. If one is replaced all the same, its name is withdrawn from all that has used it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, islice

from hiradix._base.plans.orders import AdapterOrder, AdapterReport
from hiradix._planner.frontends.host_only.doubt import combined
from hiradix._planner.frontends.host_only.server import Lora, ServerRequest

_DIGITS = 24


def content_name(digests: Mapping[int, str]) -> str:
    """Return an adapter's name in keys and in storage, from each worker's digest by its rank."""
    return f"lora-{combined(digests)[:_DIGITS]}"


@dataclass(eq=False)
class _Adapter:
    """What the workers have under one id, and the requests for it."""

    lora: Lora
    waiting: dict[ServerRequest, Lora] = field(default_factory=dict)
    requests: int = 0
    reloading: int = 0
    """The requests that make the workers read the files again with each forward."""
    question: int = 0
    """The number under which the workers are to keep the adapter, or 0 if they are not."""
    digests: dict[int, str] = field(default_factory=dict)


class Adapters:
    """`on_named` gets each request once it may go on, with the name of its adapter's content, or
    None if that is unknown. `on_change` gets a label whose KV in the server's cache is no longer
    right, and the label's former content."""

    def __init__(
        self,
        capacity: int,
        workers: int,
        on_named: Callable[[ServerRequest, str | None], None],
        on_change: Callable[[str, str | None], None],
    ) -> None:
        self._capacity, self._workers, self._questions = capacity, workers, count(1)
        self._on_named, self._on_change = on_named, on_change
        self._wanted: dict[Hashable, _Adapter] = {}
        """The adapters that have requests, by id. The first `capacity` of them have a place."""
        self._contents: dict[str, str | None] = {}
        """For each label, the content from which all of its KV in the server's cache comes."""
        self._labels: dict[Hashable, set[str]] = {}
        """For each id, its labels. They outlast the requests, as a worker's report may."""
        self._sent: tuple[AdapterOrder, ...] = ()

    def arrive(self, request: ServerRequest, lora: Lora) -> None:
        adapter = self._wanted.setdefault(lora.id, _Adapter(lora))
        adapter.lora, adapter.waiting[request] = lora, lora
        adapter.requests += 1
        adapter.reloading += lora.reloads
        if lora.reloads:
            adapter.question = 0
            self._withdraw(lora.id)
        if self._content(adapter):
            self._name_waiting(adapter)

    def leave(self, request: ServerRequest, lora: Lora) -> None:
        adapter = self._wanted[lora.id]
        adapter.waiting.pop(request, None)
        adapter.requests -= 1
        adapter.reloading -= lora.reloads
        if not adapter.requests:
            del self._wanted[lora.id]

    def must_wait(self, request: ServerRequest, lora: Lora) -> bool:
        adapter = self._wanted[lora.id]
        return request in adapter.waiting or bool(adapter.question and not self._content(adapter))

    def doubt(self) -> None:
        """Ask again, as the server is about to load or remove adapters outside any step."""
        for adapter in self._wanted.values():
            if adapter.question:
                self._ask(adapter)

    def take_orders(self) -> tuple[AdapterOrder, ...] | None:
        """Return all adapters that the workers are to keep, or None if they are the same ones."""
        placed = list(islice(self._wanted.values(), self._capacity))
        for adapter in placed:
            if adapter.reloading:
                self._name_waiting(adapter)
            elif adapter.waiting and not adapter.question:
                self._ask(adapter)
        orders = tuple(
            AdapterOrder(a.question, a.lora.id, a.lora.source) for a in placed if a.question
        )
        before, self._sent = self._sent, orders
        return None if [o.question for o in orders] == [o.question for o in before] else orders

    def take(self, reports: Iterable[AdapterReport]) -> None:
        for question, id_, rank, digest in reports:
            if digest is None:
                self._withdraw(id_)
            if (adapter := self._wanted.get(id_)) and adapter.question == question:
                if digest is None:
                    adapter.question = 0
                else:
                    adapter.digests[rank] = digest
                if digest is None or self._content(adapter):
                    self._name_waiting(adapter)

    def _ask(self, adapter: _Adapter) -> None:
        adapter.question, adapter.digests = next(self._questions), {}

    def _content(self, adapter: _Adapter) -> str | None:
        is_known = adapter.question and len(adapter.digests) == self._workers
        return content_name(adapter.digests) if is_known else None

    def _name_waiting(self, adapter: _Adapter) -> None:
        content = self._content(adapter) if adapter.waiting else None
        for request, lora in list(adapter.waiting.items()):
            if content is not None:
                self._labels.setdefault(lora.id, set()).add(lora.label)
                self._relabel(lora.label, content)
            del adapter.waiting[request]
            self._on_named(request, content)

    def _withdraw(self, id_: Hashable) -> None:
        for label in self._labels.pop(id_, ()):
            self._relabel(label, None)

    def _relabel(self, label: str, content: str | None) -> None:
        if (former := self._contents.setdefault(label, content)) != content:
            self._contents[label] = content
            self._on_change(label, former)
