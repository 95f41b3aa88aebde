"""What recording adds to a request's CPU time, and to the file: python bench/recording_cost.py

A cached prompt is acquired and released, with and without `record`. The time is that of all
threads, and includes the close, which writes the last lines.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from prefill import prefill

from hiradix import Layout, PrefixCache

TOKENS, REQUESTS, ROUNDS = 12_000, 500, 5


def microseconds(page_size, path):
    layout = Layout.for_attention(
        [None], kv_heads=1, head_dim=8, dtype="float32", page_size=page_size
    )
    prompt = np.random.default_rng(0).integers(100_000, size=TOKENS)
    with PrefixCache(layout, device="cpu", device_tokens=2 * TOKENS, record=path) as cache:
        prefill(cache, prompt)
        start = time.process_time()
        for _ in range(REQUESTS):
            cache.acquire(prompt).release()
    return (time.process_time() - start) / REQUESTS * 1e6


def main():
    print(f"For a request of {TOKENS:,} tokens, with the least time of {ROUNDS} rounds:")
    for page_size in (1, 16, 64, 256):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.jsonl")
            rounds = [[microseconds(page_size, p) for p in (None, path)] for _ in range(ROUNDS)]
            size = path.stat().st_size / ROUNDS / (REQUESTS + 1)
        plain, recorded = np.min(rounds, axis=0)
        print(f"pages of {page_size:3}: {recorded - plain:5.0f} µs more, {size / 1000:4.1f} kB")


if __name__ == "__main__":
    main()
