"""Whether a fleet's replay costs in step with its replicas and its trace. See docs/replay.md."""

from __future__ import annotations

import argparse
import resource
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from hiradix._base.keys import Tokens
from hiradix.replay import Fleet, Setting, uniform_layout

SETTING = Setting(uniform_layout(1, 5), device_tokens=16_384, host_memory="512MiB")
SYSTEM = np.arange(1024)


def prompts(count: int) -> Iterator[Tokens]:
    """At any time, 50 conversations of up to 8 turns follow one system prompt."""
    random = np.random.default_rng(0)
    talks = [(n, n % 8) for n in range(50)]
    for index in range(count):
        name, turns = talks[slot := random.integers(len(talks))]
        yield np.concatenate([SYSTEM, (name + 1 << 20) + np.arange(500 * (turns + 1))])
        talks[slot] = (name, turns + 1) if turns < 7 else (len(talks) + index, 0)


def cost(replicas: int, requests: int) -> tuple[float, float]:
    """Returns a replay's CPU seconds, and the MiB that it adds to the peak of resident memory."""
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    fleet = Fleet(SETTING, replicas=replicas, route="prefix", storage="8GiB")
    for prompt in prompts(requests):
        fleet.serve(prompt)
    fleet.finish()
    seconds = time.process_time() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    count = options.requests
    runs: dict[tuple[int, int], list[tuple[float, float]]] = {
        case: [] for case in ((4, count), (40, count), (400, count), (4, 10 * count))
    }
    for _ in range(options.repeats):  # The cases take turns, so that noise hits all.
        for case, costs in runs.items():
            with ProcessPoolExecutor(1) as fresh:
                costs.append(fresh.submit(cost, *case).result())
    medians = {case: [*map(statistics.median, zip(*c, strict=True))] for case, c in runs.items()}
    base = medians[4, count]
    for (replicas, requests), (seconds, memory) in medians.items():
        ratios = f"{seconds / base[0]:.1f} and {memory / base[1]:.1f} times the first"
        costs = f"{seconds:.2f} s and {memory:.1f} MiB"
        print(f"{replicas} replicas, {requests} requests: {costs}, {ratios}")


if __name__ == "__main__":
    main()
