"""Whether the library's cost follows the work, in CPU time. See docs/performance.md."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
from prefill import prefill

from hiradix import Layout, PrefixCache

TURN = 80
LAYOUT = Layout.for_attention([1024, None], kv_heads=1, head_dim=1, dtype="uint8")
TEXT = np.arange(610 * TURN + 1)


def microseconds(call: Callable[[], object]) -> float:
    start = time.thread_time_ns()
    call()
    return (time.thread_time_ns() - start) / 1000


def conversation(turns: int, host: str | int, step: int = TURN) -> PrefixCache:
    cache = PrefixCache(LAYOUT, device="cpu", device_tokens=1 << 16, host_memory=host)
    for end in range(step, turns * TURN + 1, step):
        prefill(cache, TEXT[: end + 1])
    return cache


def hits(host: str | int) -> tuple[float, float]:
    """`acquire` and `release` on 300 turns, and on the same tokens cached at once."""
    caches, prompt = (
        [conversation(300, host, s) for s in (TURN, 300 * TURN)],
        TEXT[: 300 * TURN + 1],
    )
    rounds = [
        [microseconds(lambda cache=cache: cache.acquire(prompt).release()) for cache in caches]
        for _ in range(50)
    ]
    many, one = map(statistics.median, zip(*rounds, strict=True))
    return many, one


def turns(host: str | int, repeats: int) -> tuple[float, float]:
    """The ten turns around the 600th and around the 10th, in turn, so that noise hits both."""
    samples: dict[int, list[float]] = {600: [], 10: []}
    for _ in range(repeats):
        caches = {middle: conversation(middle - 5, host) for middle in samples}
        for offset in range(-4, 6):
            for middle, cache in caches.items():
                prompt = TEXT[: (middle + offset) * TURN + 1]
                samples[middle].append(microseconds(lambda c=cache, p=prompt: prefill(c, p)))
    return statistics.median(samples[600]), statistics.median(samples[10])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    for name, host in (("no host tier", 0), ("a host tier", "1MiB")):
        for what, (ours, base) in (
            ("A hit on 300 turns, over one on the same tokens cached at once", hits(host)),
            ("The 600th turn, over the 10th", turns(host, repeats)),
        ):
            print(f"{what}, with {name}: {ours:.0f} / {base:.0f} us = {ours / base:.2f}")


if __name__ == "__main__":
    main()
