"""What the machine does wrong on purpose: bad calls, and damage for the canary to find."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from hiradix._base.errors import (
    ClosedError,
    CorruptionError,
    HiradixError,
    InvalidArgumentError,
    LayoutError,
    StaleStepError,
    Violation,
)
from hiradix._base.keys import PLACEHOLDER
from hiradix._base.layout import Buffer, Component
from hiradix._library.cache import PrefixCache
from hiradix.testing._driver import Driver
from hiradix.testing._host_only_driver import BlockClient, HostOnlyDriver
from hiradix.testing._model import Client, Forward
from hiradix.testing._oracle import BrokenPromise, first_read, require, require_equal
from hiradix.testing._own_driver import OwnDriver
from hiradix.testing._step_model import StepForward

BadCall = tuple[str, type[HiradixError], Callable[[], object]]


def require_refused(what: str, error: type[HiradixError], call: Callable[[], object]) -> None:
    try:
        call()
    except error:
        return
    except HiradixError as other:
        raise BrokenPromise("misuse", f"{what} raised {other!r}, not {error.__name__}") from other
    raise BrokenPromise("misuse", f"{what} did not raise {error.__name__}")


def bad_arguments(driver: OwnDriver) -> Iterator[BadCall]:
    cache: Any = driver.cache
    invalid = InvalidArgumentError
    yield "an empty prompt", invalid, partial(cache.acquire, [])
    yield "a negative token", invalid, partial(cache.acquire, [1, -1])
    yield "a float token", invalid, partial(cache.match, [1.5])
    yield "a text as namespace", invalid, partial(cache.acquire, [1], "salt")
    yield "a chunk of 0", invalid, partial(cache.acquire, [1], chunk=0)
    yield "a negative max_hit", invalid, partial(cache.acquire, [1], max_hit=-1)
    yield "resuming no lease", invalid, partial(cache.acquire, [1], resume=1)
    yield "flushing a text", invalid, partial(cache.flush, namespace="salt")
    yield "a batch without leases", invalid, partial(cache.prepare, [([1], [1])])
    yield "an unknown component", LayoutError, partial(cache.evict_device, 1, "no such name")
    yield "a negative eviction", invalid, partial(cache.evict_device, -1)
    yield "a size without a number", invalid, partial(cache.evict_host, "much")
    yield "empty buffers", invalid, partial(cache.step_buffers, tokens=0, requests=1, length=1)


def bad_caches(driver: OwnDriver) -> Iterator[BadCall]:
    layout, pools = driver.layout, driver.bed.interleaved_tensors()
    make: Any = partial(PrefixCache, layout, device=driver.setup.device)
    key, tensor = next(iter(pools.items()))
    sizes: list[dict[str, object]] = [
        {"device_memory": 1},
        {"device_tokens": 1 << 62},
        {"device_tokens": 1, "device": "tpu"},
    ]
    if any(c.buffers and not c.state for c in layout.components):  # State needs no count.
        sizes.append({"device_tokens": {}})
    for options in sizes:
        yield f"a cache with {options}", InvalidArgumentError, partial(make, **options)
    for what, bad in (
        ("in a list", [tensor]),
        ("without a tensor", {}),
        ("with a stray tensor", {**pools, (-1, "stray"): tensor}),
        ("of one page", {**pools, key: tensor[:1]}),
        ("on another device", {**pools, key: tensor.to("meta")}),
        ("of another type", {**pools, key: torch.empty_like(tensor, dtype=torch.int16)}),
        ("of another shape", {**pools, key: tensor[..., None, None]}),
        ("whose pages overlap", {**pools, key: tensor[:1].expand_as(tensor)}),
    ):
        yield f"pools {what}", LayoutError, partial(make, pools=bad)


def bad_steps(driver: OwnDriver) -> Iterator[BadCall]:
    """Yield bad calls with a live lease or an open step, which must be as usable afterwards."""
    prepare, layers, invalid = driver.cache.prepare, driver.layout.layers, InvalidArgumentError
    for client in filter(lambda client: client.error is None, driver.clients):
        lease, due = client.lease, client.prompt[len(client.tokens) :][:1]
        yield "a lease without tokens", invalid, partial(prepare, [(lease, [])])
        yield "a lease twice in a batch", invalid, partial(prepare, [(lease, due or [0])] * 2)
        long = [(lease, [0] * (driver.buffer_tokens + 1))]
        yield "a step beyond its buffers", invalid, partial(prepare, long, buffers=driver.buffers)
        if due:
            wrong = [(lease, [due[0] ^ 1 << 32])]
            yield "a token not in the prompt", invalid, partial(prepare, wrong)
    for forward in driver.open:
        step = forward.step
        yield "an unknown layer", invalid, partial(step.pages, layers[-1] + 1)
        for component in filter(lambda c: c.buffers, driver.components):
            write = step.write_states if component.state else step.write
            yield "a write without tensors", LayoutError, partial(write, component.buffers[0].layer)
        if all(client.lease.error is None for client in forward.clients):
            pairs = zip(forward.clients, forward.given, strict=True)
            live = [ids for client, ids in pairs if client in driver.clients]
            if any(PLACEHOLDER in ids for ids in live):
                yield "keeping a placeholder", invalid, step.commit
            yield "ids for no lease", invalid, partial(step.commit, tokens=[])
            for client in set(forward.clients).intersection(driver.clients[:1]):
                yield "a fork in a step", invalid, client.lease.fork
            too_many = [len(new) + 1 for new in forward.news]
            yield "accepting too many tokens", invalid, partial(step.commit, too_many)
            yield "accepting for no lease", invalid, partial(step.commit, [])
            if driver.geometry.states and any(len(ids) > 1 for ids in live):
                ones = [1] * len(forward.clients)
                yield "a rollback that is not rewound", invalid, partial(step.commit, ones)


def late_calls(driver: OwnDriver) -> Iterator[BadCall]:
    if driver.last_released is not None:
        batch = [(driver.last_released.lease, [0])]
        yield "a released lease", ClosedError, partial(driver.cache.prepare, batch)
    if driver.last_stale is not None:
        yield from stale_calls(driver.last_stale)


def calls_after_close(driver: OwnDriver) -> Iterator[BadCall]:
    cache = driver.cache
    for call in (cache.poll, cache.flush, cache.capacity, lambda: cache.acquire([0])):
        yield "a call after close", ClosedError, call
    for forward in driver.open:
        yield from stale_calls(forward)


def stale_calls(forward: StepForward) -> Iterator[BadCall]:
    step, buffer = forward.step, forward.layout.buffers[0]
    name = next(c.name for c in forward.layout.components if c.buffers)
    for call in (step.pages, step.slots, step.ragged_pages):
        yield f"a stale {call.__name__}", StaleStepError, partial(call, buffer.layer, name)
    yield "a stale write", StaleStepError, partial(step.write, buffer.layer)
    if (last := forward.layout.components[-1]).state:
        layer = last.buffers[0].layer
        yield "stale states", StaleStepError, partial(step.states, layer, last.name)
        yield "a stale write of states", StaleStepError, partial(step.write_states, layer)
    yield "a stale commit", StaleStepError, step.commit
    yield "a stale view", StaleStepError, step.unpadded
    yield "stale positions", StaleStepError, lambda: step.positions


@dataclass
class _Victim:
    """A buffer's page at a `column` of a client's table. `where` picks the rank and the bit."""

    driver: Driver[Any, Any]
    client: Client
    where: int
    component: Component
    buffer: Buffer
    column: int

    def flip(self, page: int) -> None:
        for bed in self.driver.beds_of(1 + self.where):
            data = bed.as_bytes(bed.pool(self.buffer))[page].view(-1)
            data[self.where % len(data)].bitwise_xor_(1 << self.where % 8)

    def require_reported(self, reports: Sequence[Violation], page: int, *, remap: bool) -> None:
        """Check the canary's report. One of a `remap` names no buffer, and page 0 has no tag."""
        driver, client, position = self.driver, self.client, self.column * self.driver.size
        found = [
            (v.kind, v.rank, v.component, v.slot, v.expected_position, remap or (v.layer, v.buffer))
            for v in reports
        ]
        place = (self.where % driver.setup.ranks, self.component.name, page * driver.size, position)
        buffer = self.buffer.layer, self.buffer.name
        expected = ("tag" if remap else "bytes", *place, remap or buffer)
        require_equal(found, [expected], "canary", "the report of the damage")
        tagged = position if page else None
        require_equal(reports[0].found_position, tagged, "canary", "the position in the page's tag")
        require(isinstance(client.error, CorruptionError), "canary", "the request was not told")
        driver.match(client.prompt, client.namespace)
        again = driver.expect(client.prompt, client.namespace)[0].hit
        require(again <= position, "canary", "a damaged page is still served")


def damage(driver: Driver[Any, Any], forward: Forward[Any], where: int, *, remap: bool) -> None:
    """On one rank, spoil a cached page that only the last client of `forward` reads."""
    client, row = forward.clients[-1], len(forward.clients) - 1
    victim = _choose(driver, client, 0, where)
    if victim is None or driver.on_any_rank(driver.failure_unseen()):
        return
    table = forward.table(victim.component)
    if remap:  # The entry names the page with the same tokens in another namespace, or page 0.
        other = forward.clients[0]
        is_foreign = other.namespace != client.namespace and other.hit == client.hit
        page = int(table[0, victim.column]) if is_foreign else 0
        if driver.beds_of(1 + where):
            table[row, victim.column : victim.column + 1] *= 0
            table[row, victim.column : victim.column + 1] += page
    else:
        victim.flip(page := int(table[row, victim.column]))
    client.tainted = True
    reports = [*driver.commit(forward), *driver.findings(driver.cache.verdict)]
    victim.require_reported(reports, page, remap=remap)


def damage_load(driver: HostOnlyDriver, client: BlockClient, where: int) -> None:
    """On one rank, spoil a page that is being loaded. Only there does vLLM's canary look."""
    victim = _choose(driver, client, client.local, where)
    if victim is None or driver.failure_unseen():
        return
    driver.cache.wait_for_loads()
    page = client.request.blocks[driver.layout.index(victim.component.name)][victim.column]
    victim.flip(page)
    victim.require_reported(driver.findings(driver.cache.synchronize), page, remap=False)


def _choose(driver: Driver[Any, Any], client: Client, start: int, where: int) -> _Victim | None:
    """Pick one of the pages that the client's hit reads from page `start` on, if there is any."""
    hit, size = client.hit, driver.size
    victims = [
        _Victim(driver, client, where, component, buffer, column)
        for component in driver.layout.components
        for buffer in component.buffers
        for column in range(max(start, first_read(component, hit) // size), hit // size)
    ]
    return victims[where // 2 % len(victims)] if victims else None
