"""Faults that strike in the middle of a call: interrupts, and calls from inside calls."""

from __future__ import annotations

import dis
import gc
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from hiradix._base.errors import ClosedError, ReentryError, RestartError
from hiradix.testing import _manual_copies
from hiradix.testing._driver import Driver
from hiradix.testing._faults import require_refused
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._own_driver import OwnDriver
from hiradix.testing._prompts import pick
from hiradix.testing._step_model import StepForward

TARGETS = (
    *("acquire", "prepare", "commit", "release") * 3,
    *("cancel", "write", "evict_device", "evict_host", "backup", "flush", "synchronize"),
    *("prefetch", "fork"),
)
_TESTING = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_TESTING)
# These files remember results for the process, so their lines would depend on what ran before.
_MEMOISED = ("/gpu.py", "/layout.py", "/native.py", "/checksum.py")


class Target(NamedTuple):
    """The machine's `move` calls the public `function`, and judges what that does."""

    function: Any
    move: Callable[[], object]
    forward: StepForward | None = None


class _Interrupt(KeyboardInterrupt):
    """The machine's own Ctrl-C, which is told apart so that a real one still stops the machine."""


def at_line(
    line: int,
    fault: Callable[[], object],
    target: Target,
    counts: Callable[[], bool] = lambda: True,
) -> bool:
    """Make the move, with `fault` before a `line` of its call. Returns whether it came to that.

    Only the lines of the cache and of the manual copy engine count, and only while `counts`.
    """
    code = target.function and target.function.__code__
    call: FrameType | None = None
    left = line + 1

    def on_call(frame: FrameType, *_: object) -> Any:
        nonlocal call
        if call is None and frame.f_code is code:
            call = frame
        file = frame.f_code.co_filename
        ours = file.startswith(_PACKAGE) and not file.startswith(_TESTING)
        ours = (ours and not file.endswith(_MEMOISED)) or file == _manual_copies.__file__
        if ours and frame.f_code.co_name != "__del__":  # A finalizer would swallow an interrupt.
            return on_line if left and (call or not code) else None
        return None

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        nonlocal call, left
        if event == "return" and frame is call:
            call = None
        elif event == "line" and left and counts() and not _enters_a_handler(frame):
            left -= 1
            if not left:
                fault()
        return on_line

    previous, collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # Or the finalizers of earlier caches would run, and a seed would not repeat.
    sys.settrace(on_call)
    try:
        target.move()
    except _Interrupt:
        pass
    finally:
        sys.settrace(previous)
        call = None
        if collecting:
            gc.enable()
    return not left


def _enters_a_handler(frame: FrameType) -> bool:
    """A tracer is called as an exception reaches a `with`, before its exit. A signal never is."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["PUSH_EXC_INFO"]


def interrupt(driver: OwnDriver, target: Target, line: int, rank: int) -> None:
    """Interrupt a call. It must take effect whole or not at all, or else restart the cache."""
    if driver.setup.ranks > 1:
        _interrupt_a_rank(driver, target, line, rank)
        return
    cache, name, forward = driver.cache, target.function.__name__, target.forward
    restarts = cache.stats().restarts
    if not at_line(line, _raise, target):
        return
    driver.intrusions["interrupts"] += 1
    if cache.stats().restarts > restarts:
        driver.note_restart()
    elif name == "acquire":
        driver.note_lost_acquire()
    elif name == "commit" and forward and forward.why_stale():
        driver.note_commit(forward)
    else:
        if name == "prepare":  # The step that nobody got may have superseded them.
            for other in list(driver.open):
                driver.cancel(other)
        target.move()
    running = [client for client in driver.clients if not isinstance(client.error, RestartError)]
    require_equal(len(driver.internals.leases), len(running), "atomic", "the leases that run")
    cache.check()


def interrupt_server(driver: Driver[Any, Any], move: Callable[[], None], line: int) -> None:
    """Interrupt an operation. A server cannot start empty, so all later ones must be refused."""
    if at_line(line, _raise, Target(None, move), driver.internals.in_operation):
        driver.intrusions["interrupts"] += 1
        for call in (driver.cache.flush, partial(driver.cache.evict_host, 0)):
            require_refused("an operation after one was cut short", RestartError, call)
        driver.spent = True


def reenter(driver: OwnDriver, target: Target, line: int, inner: int) -> None:
    """Make calls inside a call. Those that return nothing must be put off, counts must be served,
    and the others must be refused."""
    cache = driver.cache
    put_off: list[tuple[str, Any, Callable[[], None]]] = [
        *(("release", client, client.lease.release) for client in driver.clients),
        *(("cancel", forward, forward.step.cancel) for forward in driver.open),
        *((name, None, getattr(cache, name)) for name in ("flush", "evict_device", "evict_host")),
        ("backup", None, cache.backup),
    ]
    ((name, subject, call),) = pick(put_off, inner)
    refused: list[Callable[[], object]] = [cache.poll, cache.synchronize, cache.check]
    refused += [partial(cache.match, [0]), partial(cache.acquire, [0]), partial(cache.prepare, [])]
    refused += [method for f in driver.open for method in (f.step.commit, f.step.wait)]

    def handler() -> None:
        before = cache.capacity(), cache.stats()
        for other in refused:
            require_refused("a call inside a call", ReentryError, other)
        call()
        driver.require_unchanged(before, f"{name} inside a call")
        driver.disturbed = True

    writes = target.function.__name__.startswith("write")
    if name in ("release", "cancel") and writes:
        return  # The model would go on with a stale step.
    # A call that comes at the very first line runs ahead of the other, as if it had come earlier.
    if at_line(1 + line, handler, target, driver.internals.in_call):
        driver.intrusions["reentries"] += 1
        capacity, done = cache.capacity(), True
        if name == "release":
            done = driver.internals.is_released(subject.lease)
            if subject in driver.clients:
                driver.note_release(subject)
        elif name == "cancel":
            done = bool(subject.why_stale())
            if subject in driver.open:
                driver.cancel(subject)
        elif name != "backup" and not writes:
            usage = capacity.host if name == "evict_host" else next(iter(capacity.device.values()))
            done = not usage.evictable or bool(driver.bed.failed)  # A verdict may have followed.
        if name == "flush":
            driver.note_flush()
        require(done, "atomic", f"{name} inside a call was lost")
    driver.disturbed = False


def close_inside_a_call(driver: OwnDriver, line: int) -> None:
    cache = driver.cache
    if at_line(line, cache.close, Target(cache.poll, cache.poll), driver.internals.in_call):
        require_refused("a call after a close that was put off", ClosedError, cache.capacity)


def drop_lease(driver: OwnDriver, client: Any) -> None:
    """Drop a lease without its release. The next call must release it, with a warning."""
    if client not in driver.clients:
        return
    driver.note_release(client)
    driver.last_stale = None  # A step keeps its leases.
    running = len(driver.internals.leases)
    with warnings.catch_warnings(record=True, action="always") as caught:
        del client.lease
        if not caught:  # The traceback of a failed copy has it in a cycle.
            gc.collect()
    warned = any(warning.category is ResourceWarning for warning in caught)
    require(warned, "leak", "a dropped lease gave no warning")
    driver.cache.stats()
    require_equal(len(driver.internals.leases), running - 1, "leak", "the leases after a drop")


def _interrupt_a_rank(driver: OwnDriver, target: Target, line: int, rank: int) -> None:
    """Interrupt an operation on one rank. Outside operations the caller would repeat the call."""
    name, cache, setup = target.function.__name__, driver.cache, driver.setup
    # The other rank would wait in a collective, of the cache's or of the machine's.
    confers = {"synchronize": True, "acquire": setup.identical, "commit": setup.verify != "off"}
    if confers.get(name):
        return
    counts = driver.internals.in_operation if driver.beds_of(1 + rank) else lambda: False
    driver.disturbed = True  # Or a refused step would be followed by a poll.
    struck = at_line(line, _raise, target, counts)
    driver.disturbed = False
    if driver.on_any_rank(struck):
        driver.intrusions["interrupts"] += 1
        if struck and setup.identical:
            require_equal(cache.capacity().host.total, 0, "ranks", "the host of a lone restart")
        require_refused("the poll after a rank's restart", RestartError, cache.poll)
        driver.note_restart()
        driver.drain()
        driver.spent = True  # The ranks' counts and page numbers now differ.


def _raise() -> None:
    raise _Interrupt
