"""One decoded token through large graph buffers, over small ones. See docs/performance.md."""

from __future__ import annotations

import argparse
import statistics
import time

import torch

from hiradix import Layout, PrefixCache

SMALL = {"tokens": 256, "requests": 256, "length": 1024}
LARGE = {"tokens": 256, "requests": 256, "length": 131072}
_ROUNDS, _STEPS = 20, 25


def step_cost(device: str) -> dict[str, float]:
    """The median microseconds of `prepare`, until the device has the step, and their ratio."""
    layout = Layout.for_attention([1024, None], kv_heads=1, head_dim=8, dtype="float32")
    times: dict[str, list[float]] = {"small": [], "large": []}
    with PrefixCache(layout, device=device, device_tokens=8192) as cache:
        buffers = {"small": cache.step_buffers(**SMALL), "large": cache.step_buffers(**LARGE)}
        for name in [*buffers] * _ROUNDS:  # They alternate, so that other load falls on both alike.
            with cache.acquire([1]) as lease:
                for _ in range(_STEPS):
                    started = time.perf_counter()
                    step = cache.prepare([(lease, [1])], buffers=buffers[name])
                    if cache.device.type == "cuda":
                        torch.cuda.current_stream(cache.device).synchronize()
                    times[name].append((time.perf_counter() - started) * 1e6)
                    step.commit()
    small, large = map(statistics.median, times.values())
    return {"small_us": small, "large_us": large, "ratio": large / small}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    cost = step_cost(parser.parse_args().device)
    print(
        f"One decoded token: {cost['small_us']:.0f} us with room for {SMALL['length']:,} tokens, "
        f"{cost['large_us']:.0f} us with room for {LARGE['length']:,}: {cost['ratio']:.2f} times"
    )


if __name__ == "__main__":
    main()
