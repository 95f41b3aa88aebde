"""Times how long a scheduler waits to start a restore while many are in flight."""

from __future__ import annotations

import statistics
import time

import torch

from hiradix._base.errors import InvariantError
from hiradix._base.layout import Layout
from hiradix._cli.bench.link import settle
from hiradix._cli.bench.runs import evict_device, prefill, warmed_up
from hiradix._library.cache import PrefixCache

_LAYOUT = Layout.for_attention([None] * 32, kv_heads=1, head_dim=512, dtype="bfloat16")
_PAGES = 16  # The link takes longer over these than a scheduler does, so the copies pile up.
_SIZES = 4


def measure_burst(size: int, device: torch.device, repeats: int) -> dict[str, float]:
    """Time the acquires of requests in a row, which together restore four times `size`."""
    restore_bytes, tokens = _PAGES * _LAYOUT.page_bytes[0], _PAGES * _LAYOUT.page_size
    prompts = [[tag] * tokens for tag in range(max(1, _SIZES * size // restore_bytes))]
    with PrefixCache(
        _LAYOUT,
        device=device,
        device_tokens=2 * tokens * len(prompts),
        host_memory=restore_bytes * (len(prompts) + 1),
        pack=False,
    ) as cache:
        for prompt in prompts:
            prefill(cache, prompt)
        longest, in_flight = zip(*warmed_up(lambda: _burst(cache, prompts), repeats), strict=True)
    return {
        "requests": len(prompts),
        "copies_in_flight": statistics.median_low(in_flight),
        "longest_start_ms": statistics.median(longest) * 1e3,
    }


def _burst(cache: PrefixCache, prompts: list[list[int]]) -> tuple[float, int]:
    evict_device(cache)
    settle(cache.device)
    leases, waits = [], []
    for prompt in prompts:
        started = time.perf_counter()
        leases.append(cache.acquire([*prompt, 0]))
        waits.append(time.perf_counter() - started)
    in_flight = cache.capacity().copies_in_flight
    cache.synchronize()
    for lease, prompt in zip(leases, prompts, strict=True):
        if lease.host_hit != len(prompt):
            raise InvariantError("a request of the burst was not restored")
        lease.release()
    return max(waits), in_flight
