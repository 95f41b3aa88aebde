"""Times restores of recurrent states through the public API."""

from __future__ import annotations

import statistics
import time

import torch

from hiradix._base.errors import InvariantError
from hiradix._base.layout import Buffer, Component, Layout
from hiradix._base.sizing import MIN_STATES
from hiradix._cli.bench.link import settle
from hiradix._cli.bench.runs import evict_device, warmed_up
from hiradix._library.cache import PrefixCache
from hiradix._library.step.step import Step

_LAYERS, _HEADS, _HEAD = 30, 32, 128  # These are the shapes of Qwen3.5-35B-A3B's state.
_PAGE, _REQUESTS = 64, 16


def measure_states(size: int, device: torch.device, repeats: int) -> dict[str, float]:
    """Times requests that come together and restore about `size` bytes, and then one alone.

    Below 1 GiB the states have fewer heads than the model's.
    """
    layout = _layout(min(_HEADS, max(1, size // _REQUESTS // sum(_layout(1).page_bytes))))
    state_bytes = sum(layout.page_bytes)
    requests = min(_REQUESTS, max(1, size // state_bytes))
    prompts = [[tag] * _PAGE + [0] for tag in range(requests)]
    with PrefixCache(
        layout,
        device=device,
        device_tokens=_PAGE,
        device_states=MIN_STATES * requests,
        host_memory=2 * (requests + 1) * state_bytes,
        pack=False,
    ) as cache:
        written = [_prefill(cache, prompt) for prompt in prompts]

        def seconds(count: int) -> float:
            runs = warmed_up(lambda: _restore(cache, prompts[:count], written), repeats)
            return statistics.median(runs)

        return {
            "states": requests,
            "state_bytes": state_bytes,
            "restore_gbps": requests * state_bytes / seconds(requests) / 1e9,
            "lone_restore_gbps": state_bytes / seconds(1) / 1e9,
        }


def _layout(heads: int) -> Layout:
    shapes = {
        "conv": ((2 * heads * _HEAD, 3), "bfloat16"),
        "recurrent": ((heads, _HEAD, _HEAD), "float32"),
    }
    buffers = [Buffer(layer, name, *shapes[name]) for layer in range(_LAYERS) for name in shapes]
    return Layout([Component("state", buffers, state=True)], _PAGE)


def _words(step: Step) -> list[torch.Tensor]:
    """Returns every pool as integers, so that random bits compare equal."""
    pools = (pool for layer in range(_LAYERS) for pool in step.states(layer).pools)
    return [pool.flatten(1).view(torch.int32) for pool in pools]


def _prefill(cache: PrefixCache, prompt: list[int]) -> list[torch.Tensor]:
    """Leaves random bits as the state after the first page, and returns them."""
    with cache.acquire(prompt) as lease:
        step = cache.prepare([(lease, prompt[:_PAGE])])
        target = int(step.states(0).targets[0])
        written = [pool[target].random_(-(2**31), 2**31).clone() for pool in _words(step)]
        step.commit()
    return written


def _restore(
    cache: PrefixCache, prompts: list[list[int]], written: list[list[torch.Tensor]]
) -> float:
    evict_device(cache)
    for pool in _words(step := cache.prepare([])):
        pool.zero_()
    step.cancel()
    settle(cache.device)
    started = time.perf_counter()
    leases = [cache.acquire(prompt) for prompt in prompts]
    step = cache.prepare([(lease, [0]) for lease in leases])
    step.wait()
    settle(cache.device)
    seconds = time.perf_counter() - started
    pools = _words(step)
    for lease, source, expected in zip(leases, step.states(0).sources, written, strict=False):
        found = (pool[source] for pool in pools)
        if lease.host_hit != _PAGE or not all(map(torch.equal, found, expected)):
            raise InvariantError("the restore of a state gave wrong bytes")
    step.cancel()
    for lease in leases:
        lease.release()
    return seconds
