"""What the machine does wrong on purpose: bad calls, and damage for the canary to find."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from hiradix._errors import (
    ClosedError,
    CorruptionError,
    HiradixError,
    InvalidArgumentError,
    LayoutError,
    StaleStepError,
)
from hiradix.testing._driver import Driver
from hiradix.testing._model import Forward
from hiradix.testing._oracle import BrokenPromise, first_read, require, require_equal

BadCall = tuple[str, type[HiradixError], Callable[[], object]]


def require_refused(what: str, error: type[HiradixError], call: Callable[[], object]) -> None:
    try:
        call()
    except error:
        return
    raise BrokenPromise("misuse", f"{what} did not raise {error.__name__}")


def bad_arguments(driver: Driver) -> Iterator[BadCall]:
    cache: Any = driver.cache
    invalid = InvalidArgumentError
    yield "an empty prompt", invalid, partial(cache.acquire, [])
    yield "a negative token", invalid, partial(cache.acquire, [1, -1])
    yield "a float token", invalid, partial(cache.match, [1.5])
    yield "a text as namespace", invalid, partial(cache.acquire, [1], "salt")
    yield "a chunk of 0", invalid, partial(cache.acquire, [1], chunk=0)
    yield "a batch without leases", invalid, partial(cache.prepare, [([1], [1])])
    yield "an unknown component", LayoutError, partial(cache.evict_device, 1, "no such name")
    yield "a negative eviction", invalid, partial(cache.evict_device, -1)
    yield "a size without a number", invalid, partial(cache.evict_host, "much")
    yield (
        "buffers for no tokens",
        invalid,
        partial(cache.step_buffers, tokens=0, requests=1, length=1),
    )


def bad_steps(driver: Driver) -> Iterator[BadCall]:
    """Bad calls with a live lease or an open step. Both must be as usable afterwards."""
    prepare, layers, invalid = (
        driver.cache.prepare,
        driver.setup.layout.layers,
        InvalidArgumentError,
    )
    for client in driver.clients:
        if client.lease.error is not None:
            continue
        lease, due = client.lease, client.prompt[len(client.tokens) :][:1]
        yield "a lease without tokens", invalid, partial(prepare, [(lease, [])])
        yield "a lease twice in a batch", invalid, partial(prepare, [(lease, due or [0])] * 2)
        long = [(lease, [0] * (driver.buffer_tokens + 1))]
        yield "a step beyond its buffers", invalid, partial(prepare, long, buffers=driver.buffers)
        if due:
            yield "a token not in the prompt", invalid, partial(prepare, [(lease, [due[0] + 1])])
    for forward in driver.open:
        step = forward.step
        yield "an unknown layer", invalid, partial(step.pages, layers[-1] + 1)
        yield "a write without tensors", LayoutError, partial(step.write, layers[0])
        if all(client.lease.error is None for client in forward.clients):
            too_many = [len(new) + 1 for new in forward.news]
            yield "accepting too many tokens", invalid, partial(step.commit, too_many)
            yield "accepting for no lease", invalid, partial(step.commit, [])


def late_calls(driver: Driver) -> Iterator[BadCall]:
    if driver.last_released is not None:
        batch = [(driver.last_released.lease, [0])]
        yield "a released lease", ClosedError, partial(driver.cache.prepare, batch)
    if driver.last_stale is not None:
        yield from stale_calls(driver.last_stale)


def stale_calls(forward: Forward) -> Iterator[BadCall]:
    step, buffer = forward.step, forward.layout.buffers[0]
    name = next(c.name for c in forward.layout.components if c.buffers)
    for call in (step.pages, step.slots, step.ragged_pages):
        yield f"a stale {call.__name__}", StaleStepError, partial(call, buffer.layer, name)
    yield "a stale write", StaleStepError, partial(step.write, buffer.layer)
    yield "a stale commit", StaleStepError, step.commit
    yield "a stale view", StaleStepError, step.unpadded
    yield "stale positions", StaleStepError, lambda: step.positions


def damage(driver: Driver, forward: Forward, where: int, *, remap: bool) -> None:
    """Spoil a cached page that the lone lease of `forward` reads, and demand the report."""
    (client,), layout, size = forward.clients, driver.setup.layout, driver.size
    hit = client.lease.hit
    targets = [
        (component, buffer, column)
        for component in layout.components
        for buffer in component.buffers
        for column in range(first_read(component.window, hit) // size, hit // size)
    ]
    if not targets or driver.rig.failure_unseen:
        return
    component, buffer, column = targets[where % len(targets)]
    forward.step.wait()
    pages = forward.step.pages(buffer.layer, component.name)
    page = 0 if remap else int(pages.table[0, column])
    if remap:
        pages.table[0, column : column + 1].zero_()
    else:
        siblings = [b for b in component.buffers if b.layer == buffer.layer]
        data = driver.rig.as_bytes(pages.kv[siblings.index(buffer)])[page].view(-1)
        data[where % len(data) :][:1].bitwise_xor_(torch.ones_like(data[:1]) << where % 8)
    client.tainted = True
    reports = [*driver.commit(forward), *driver.findings(driver.cache.verdict)]
    found = [
        (v.kind, v.component, v.slot, v.expected_position, None if remap else (v.layer, v.buffer))
        for v in reports
    ]
    culprit = None if remap else (buffer.layer, buffer.name)
    expected = ("tag" if remap else "bytes", component.name, page * size, column * size, culprit)
    require_equal(found, [expected], "canary", "the report of the damage")
    require(isinstance(client.lease.error, CorruptionError), "canary", "the lease was not told")
    again = driver.cache.match(client.prompt, client.namespace).hit
    require(again <= column * size, "canary", "a damaged page is still served")
