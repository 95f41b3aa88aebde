"""What a cache shares with its leases and steps, and the lock through which every call enters."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from hiradix._base.errors import (
    ClosedError,
    CorruptionError,
    HiradixError,
    ReentryError,
    RestartError,
)
from hiradix._base.geometry import Geometry
from hiradix._base.keys import Namespace
from hiradix._base.layout import Layout
from hiradix._base.plans.objects import tags_covered
from hiradix._library.step.write import Writer
from hiradix._planner.frontends.own.batch import LeasedRequest
from hiradix._planner.frontends.own.requests import Requests
from hiradix._planner.owners.own import OwnOwner
from hiradix._runtime.runtime import Runtime
from hiradix._storage.executor import StorageExecutor

logger = logging.getLogger("hiradix")

T = TypeVar("T")

_POLL_SECONDS = 0.01


class Context:
    """Runs a cache's calls one at a time and whole, whatever threads, finalizers and signals do."""

    def __init__(self, layout: Layout, runtime: Runtime[OwnOwner]) -> None:
        self.layout, self.stats, self.alone = layout, runtime.planner.stats, runtime.alone
        # With the canary on, the planner's geometry does not show context parallelism.
        self.geometry = Geometry(layout)
        self.closed = False
        self.flushes = 0
        """How often the user has said that the weights may have changed."""
        self._memory: tuple[Runtime[OwnOwner], Writer, Writer] | None = (
            runtime,
            Writer(layout, runtime.pools),
            Writer(layout, runtime.pools, states=True),
        )
        self.requests = _requests_of(runtime)
        self.later: deque[Callable[[], object]] = deque()
        """Calls to make as soon as none is running. Each may be repeated after an interrupt."""
        self._lock = threading.RLock()
        self.in_call: Callable[[], bool] = cast(Any, self._lock)._is_owned  # noqa: SLF001
        """Whether the current thread is in the middle of a call of the cache."""
        if self.alone and runtime.storage and runtime.storage.workers.in_background:
            threading.Thread(
                None, _keep_polling, "hiradix", (weakref.ref(self),), daemon=True
            ).start()

    @property
    def runtime(self) -> Runtime[OwnOwner]:
        return self._open()[0]

    @property
    def writer(self) -> Writer:
        return self._open()[1]

    @property
    def state_writer(self) -> Writer:
        return self._open()[2]

    @property
    def storage(self) -> StorageExecutor | None:
        return self.runtime.storage

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` under the lock. An operation that is cut short restarts the cache."""
        if self.in_call():
            raise ReentryError(
                "a finalizer or a signal handler called the cache in the middle of another call, "
                "where it can only release, cancel, evict, back up, flush, close or read counts"
            )
        # On one line, so that no tracer's exception comes between a return and the lock's release.
        with self._lock: return self._run(function, arguments)  # fmt: skip  # noqa: E701

    def call_soon(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call `function` now, or right after the call that this thread is in the middle of."""
        if self.in_call():
            self.later.append(partial(function, *arguments))
        else:
            self.call(function, *arguments)

    def read(self, function: Callable[[], T]) -> T:
        """Call a `function` that only reads counts, which is safe inside another call too."""
        return function() if self.in_call() else self.call(function)

    def polled(self) -> Requests:
        """Return the requests, once a lone rank has taken in the copies that have ended.

        A call that was put off does not poll, as it has no caller to hear the canary's verdict.
        """
        runtime = self.runtime
        if self.alone and not self.later:
            runtime.poll()
        return self.requests

    def poll(self) -> None:
        """Poll so that storage moves on. The canary's findings are kept for a later caller."""
        if not self.closed:
            self.runtime.poll(report=False)

    def poll_for_storage(self) -> None:
        """Poll if storage has work in flight. This is for a thread outside any call."""
        if (memory := self._memory) is not None and memory[0].storage_busy:
            self.call(self.poll)

    def drop_cached_kv(self) -> None:
        """Empty the device and the host tier, and leave storage as it is."""
        self.runtime.planner.flush()

    def flush(self, model: str | None) -> None:
        """Drop the KV of the old weights. Storage stays on only if `model` names the new ones."""
        storage = self.storage
        self.flushes += 1
        if storage:  # Storage goes off first, so that an interrupt leaves it off.
            storage.turn_off(None if model else "flush() was not told the model's weights")
        self.drop_cached_kv()
        if storage and model is not None:
            storage.rename(model)

    def flush_namespace(self, namespace: Namespace) -> None:
        """Drop the KV that `namespace` covers from all three tiers."""
        drop = partial(self.runtime.planner.flush, namespace)
        if self.storage is None:
            drop()
        else:
            self.storage.delete(tags_covered(namespace), drop)

    def release(self, request: LeasedRequest, preempted: bool = False) -> None:
        if not request.released and not self.closed:
            if request.batch is not None:  # The forward pass of its step may be queued.
                self.runtime.executor.users.record_use()
            self.requests.release(request, preempted)
        elif request.preempted and not preempted:  # The request was aborted while it waited.
            self.requests.planner.forget(request.name)

    def close(self) -> None:
        if self._memory is None:
            return
        runtime, first = self._memory[0], not self.closed
        self.closed = True
        try:
            runtime.stop_recording()
            if first:
                if runtime.storage:
                    runtime.planner.end_fetches()
                    runtime.finish_storage()
                runtime.planner.flush()
                runtime.poll(copies=True, checks=True)
        finally:
            self.requests.abandon("the cache is closed")
            runtime.close()
            self._memory = self.requests.seal = None  # Leases and steps may outlive the cache.

    def _open(self) -> tuple[Runtime[OwnOwner], Writer, Writer]:
        if self.closed or self._memory is None:
            raise ClosedError("the cache is closed")
        return self._memory

    def _run(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        # Catch up before the call too, as the catching up after the last one may have been cut
        # short.
        if self.later or self.requests.scope.open:
            self._catch_up()
        try:
            if self.alone and self._memory and self._memory[0].time_needs_poll:
                self.poll()
            return function(*arguments)
        finally:
            if self.later or self.requests.scope.open:
                self._catch_up()

    def _catch_up(self) -> None:
        """Restart if an operation was cut short, and make the calls that were put off."""
        while True:
            if self.requests.scope.open and not self.closed:
                self._restart()
            if not self.later:
                return
            try:
                self.later[0]()
            except HiradixError as error:  # Whoever made that call is gone.
                logger.error("hiradix: a call that was put off has failed: %s", error)
            self.later.popleft()

    def _restart(self) -> None:
        """Start the cache empty, after an operation was cut short. If this is interrupted before
        its last line, the next call starts it again."""
        runtime, old = self.runtime, self.requests
        if not runtime.can_restart:
            error = RestartError("this stage's cache has closed, because a call was cut short")
            logger.error("hiradix: %s. Make the caches of all stages anew.", error)
            old.abandon(str(error), error)
            self.closed = True
            return
        error = RestartError(
            "the cache has started empty, because a call was cut short on this rank or another"
        )
        logger.error("hiradix: %s. Its %d running requests fail.", error, len(old.live))
        runtime.restart(OwnOwner(runtime.pools.pages))
        new = _requests_of(runtime)
        new.take_over(old, error)
        self.requests = new


def _keep_polling(reference: weakref.ref[Context]) -> None:
    """Keep a lone rank's fetches and writes going while its user makes no call."""
    while (context := reference()) is not None and not context.closed:
        try:
            context.poll_for_storage()
        except Exception:
            logger.exception("hiradix: a poll for storage has failed")
        del context  # A sleeping thread must not keep the cache alive.
        time.sleep(_POLL_SECONDS)


def _requests_of(runtime: Runtime[OwnOwner]) -> Requests:
    requests = Requests(runtime.planner)
    if runtime.canary is not None:
        requests.seal = runtime.canary.seal
    if runtime.verify == "raise":
        requests.fatal += (CorruptionError,)
    return requests
