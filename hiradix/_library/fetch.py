"""A prefetch from storage, as its caller sees it."""

from __future__ import annotations

from functools import partial

from hiradix._base.units import require_seconds
from hiradix._library.context import Context
from hiradix._planner.storage_tier.fetches import StorageFetch


class Fetch:
    """What `PrefixCache.prefetch` returns. A fetch goes on by itself, and holds no pages."""

    def __init__(self, record: StorageFetch | None, context: Context) -> None:
        self._record, self._context = record, context

    @property
    def ready(self) -> bool:
        """Whether the fetch has ended. With a `group` this changes only in collective calls."""
        return self._record is None or self._record.ready or self._context.closed

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the fetch is `ready`, or for `timeout` seconds, and return `ready`.

        Other threads can use the cache meanwhile. With a `group` this is collective.
        """
        if timeout is not None:
            require_seconds(timeout, "timeout")
        if not self.ready:
            context, runtime = self._context, self._context.runtime
            runtime.poll_until(lambda: self.ready, timeout, partial(context.call, context.poll))
        return self.ready

    def __repr__(self) -> str:
        return f"Fetch(ready={self.ready})"
