"""A request's hold on the cache."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Self

from hiradix._base.errors import CacheFullError, HiradixError, InvalidArgumentError
from hiradix._base.keys import Key
from hiradix._library.context import Context
from hiradix._planner.frontends.own.batch import LeasedRequest
from hiradix._planner.request import NotYet
from hiradix._transfer.device.gpu import on_device, refuse_capture


class Lease:
    """Keeps a request's pages on the device, from `PrefixCache.acquire` until its release."""

    __slots__ = ("_context", "_request")

    def __init__(self, request: LeasedRequest, context: Context) -> None:
        self._context, self._request = context, request

    @property
    def hit(self) -> int:
        """The prompt tokens that need no computing. They are fewer than the prompt has."""
        return self._request.found.hit * self._context.layout.page_size

    @property
    def device_hit(self) -> int:
        """The part of `hit` that needs no restore."""
        return self._request.found.device_hit * self._context.layout.page_size

    @property
    def host_hit(self) -> int:
        """The part of `hit` that the device alone could not have served."""
        return self.hit - self.device_hit

    @property
    def storage_hit(self) -> int:
        """The part of `host_hit` that a prefetch has brought, and that no lease has used before."""
        return self._request.fetched * self._context.layout.page_size

    @property
    def length(self) -> int:
        """The tokens that have KV: the hit, and what was committed since."""
        return self._request.length

    @property
    def next_snapshot(self) -> int | None:
        """The length at which a step should end to have its recurrent state cached, if any."""
        return self._request.next_snapshot(self._context.geometry) if self._request.states else None

    @property
    def error(self) -> HiradixError | None:
        """A `CopyError`, `CorruptionError` or `RestartError` if the KV cannot be trusted."""
        return self._request.hold.tip.error

    def fork(self) -> Lease:
        """A second lease that has all that this one has committed, and goes on by itself.

        They share every whole page. The rest, and any recurrent state, is copied on the current
        stream. Raises `CacheFullError` if there is no room for that.
        """
        return hand_over(self._context, self._fork)

    def preempt(self) -> None:
        """Release a request that will come again. The KV that it resumes from is evicted last.

        Give this lease to the `acquire` of all its tokens as `resume`, or else `release` it.
        """
        self._context.call_soon(self._context.release, self._request, True)

    def release(self) -> None:
        """End or abort the request, at any point. What it committed stays cached.

        If it is in a step, that goes on for the other leases. A second release does nothing.
        """
        self._context.call_soon(self._context.release, self._request)

    def _fork(self, made: list[Lease]) -> Lease:
        context, runtime = self._context, self._context.runtime
        pools, executor = runtime.pools, runtime.executor
        refuse_capture(pools.device, "forking a lease")
        fork = (requests := context.polled()).new_fork(self._request)
        made.append(lease := Lease(fork, context))
        if isinstance(copies := requests.fork(self._request, fork), NotYet):
            raise CacheFullError(copies.reason)
        if copies:  # Like a step, the copies follow earlier steps and any backup of their targets.
            executor.users.join()
            executor.wait(*requests.copies_before(()))
            on_device(pools.device, partial(pools.copy_pages, copies))
            executor.users.record_use()
        return lease

    def __del__(self) -> None:
        request = getattr(self, "_request", None)
        if request is None or request.released or not request.holders:
            return
        if self._context.alone:
            # The release is put off, as the collector runs on any thread, at any point.
            self._context.later.append(partial(self._context.release, request))
            warnings.warn(f"{self!r} was dropped without release", ResourceWarning, stacklevel=2)
        else:  # Ranks collect at different times, and must not release at different times.
            message = f"{self!r} was dropped without release, and holds its pages until close"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        released = ", released" if self._request.released else ""
        return f"Lease(hit={self.hit}, host_hit={self.host_hit}, length={self.length}{released})"


request_of: Callable[[Lease], LeasedRequest] = attrgetter("_request")
"""Gives the request behind a lease to the rest of the package. It is not public."""
_context_of: Callable[[Lease], Context] = attrgetter("_context")


def hand_over(context: Context, make: Callable[[list[Lease]], Lease]) -> Lease:
    """Return the lease that `make` makes, and release it if the call fails or is interrupted.
    `make` must append the lease to its argument before the lease holds anything."""
    made: list[Lease] = []
    try:
        return context.call(make, made)
    except BaseException:
        for lease in made:  # The caller will never get this lease.
            lease.release()
        raise


def preempted_request(lease: Lease, context: Context, key: Key) -> LeasedRequest:
    """The request behind `lease`, after checking that a request with this key may resume it."""
    ours = isinstance(lease, Lease) and _context_of(lease) is context
    if not (ours and (request := request_of(lease)).preempted):
        raise InvalidArgumentError("resume must be a lease of this cache that was preempted")
    if key.root != request.key.root or len(key.tokens) < request.prompt_tokens:
        raise InvalidArgumentError("a request resumes in its namespace, with all of its prompt")
    return request
