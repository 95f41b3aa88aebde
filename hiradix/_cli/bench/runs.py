"""The steps that the benchmarks have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from hiradix._base.keys import Tokens
from hiradix._library.cache import PrefixCache

T = TypeVar("T")

CHUNK = 8192


def warmed_up(run: Callable[[], T], repeats: int) -> list[T]:
    """Returns the results of `repeats` runs, after one run that is not counted."""
    return [run() for _ in range(repeats + 1)][1:]


def prefill(cache: PrefixCache, prompt: Tokens | list[int]) -> None:
    """Cache a prompt without a model. Whatever bytes the pools have stand in for its KV."""
    with cache.acquire(prompt, chunk=CHUNK) as lease:
        while lease.length < len(prompt):
            step = cache.prepare([(lease, prompt[lease.length :][:CHUNK])])
            step.wait()
            step.commit()


def evict_device(cache: PrefixCache) -> None:
    """Move all KV to the host, and wait until it is there."""
    cache.evict_device()
    cache.synchronize()
