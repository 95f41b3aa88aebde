"""A request's hold on the cache."""

from __future__ import annotations

import threading
from typing import Self

from hiradix._errors import HiradixError
from hiradix._step.requests import LeasedRequest, Requests


class Lease:
    """From `PrefixCache.acquire`. It keeps the request's pages on the device until released."""

    __slots__ = ("_lock", "_request", "_requests")

    def __init__(self, request: LeasedRequest, requests: Requests, lock: threading.RLock) -> None:
        self._request, self._requests, self._lock = request, requests, lock

    @property
    def hit(self) -> int:
        """The prompt tokens that need no computing. Always fewer than the prompt has."""
        return self._request.found.hit * self._requests.layout.page_size

    @property
    def device_hit(self) -> int:
        """The part of `hit` that needs no restore."""
        return self._request.found.device_hit * self._requests.layout.page_size

    @property
    def host_hit(self) -> int:
        """The part of `hit` that the device alone could not have served."""
        return self.hit - self.device_hit

    @property
    def length(self) -> int:
        """The tokens that have KV: the hit, and what was committed since."""
        return self._request.length

    @property
    def error(self) -> HiradixError | None:
        """A `CopyError` or `CorruptionError` once the request's KV is known to be wrong."""
        return self._request.hold.tip.error

    def release(self) -> None:
        """End or abort the request, at any point. What it committed stays cached.

        A second release does nothing.
        """
        with self._lock:
            self._requests.release(self._request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        state = ", released" if self._request.released else ""
        return f"Lease(hit={self.hit}, host_hit={self.host_hit}, length={self.length}{state})"
