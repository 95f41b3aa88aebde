"""The CPU time of hiradix, SGLang and vLLM in one process, device only. See docs/hit-rates.md.

Times are the process's CPU time. The caches alternate in short rounds, so that other load on
the machine falls on all alike.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import numpy as np
from caches import NAMES, NEXT_TOKEN, Cache, Case, open_cache
from token_ids import as_ids

from hiradix._base.errors import HiradixError
from hiradix.replay import Trace

VOCABULARY = 150_000
PARTS = ("request", "match", "decode", "scale")
_ROUND = 50


def as_list(tokens: np.ndarray) -> list[int]:
    """Maps tokens to ids of a real vocabulary, as a Python int's cost depends on its value."""
    ids: list[int] = as_ids(tokens, VOCABULARY).tolist()
    return ids


@contextmanager
def opened(names: Sequence[str], case: Case) -> Iterator[dict[str, Cache]]:
    with ExitStack() as stack:
        caches = {name: stack.enter_context(open_cache(name, case)) for name in names}
        gc.collect()
        gc.freeze()  # The servers do the same after start-up.
        stack.callback(gc.unfreeze)
        yield caches


def serve(cache: Cache, prompts: Sequence[list[int]]) -> float:
    """Returns the milliseconds that the prompts take together."""
    start = time.process_time_ns() - cache.untimed_ns
    for prompt in prompts:
        cache.serve(prompt)
    return (time.process_time_ns() - cache.untimed_ns - start) / 1e6


def samples(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Makes each call 16 times a round, and returns the milliseconds of every one."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(16):
                start = time.process_time_ns()
                call()
                times[name].append((time.process_time_ns() - start) / 1e6)
    return times


def per_request(names: Sequence[str], trace: Trace, page_size: int) -> dict[str, float]:
    totals, prompts = dict.fromkeys(names, 0.0), map(as_list, trace)
    with opened(names, Case(page_size=page_size)) as caches:
        order = deque(names)
        while some := list(islice(prompts, _ROUND)):
            for name in order:
                totals[name] += serve(caches[name], some)
            order.rotate()  # The first pays for the garbage collector's visits to the new prompts.
    return {name: total / len(trace) for name, total in totals.items()}


def long_match(names: Sequence[str], length: int = 131_072) -> dict[str, float]:
    prefix, calls = as_list(np.zeros(length, np.int64)), {}
    with opened(names, Case()) as caches:
        for name, cache in caches.items():
            cache.serve(prefix)
            calls[name] = cache.matcher([*prefix, NEXT_TOKEN])
            if (hit := calls[name]()) != length:
                raise RuntimeError(f"{name} matched {hit} of {length} tokens")
        return {name: statistics.median(times) for name, times in samples(calls, 8).items()}


def decode_step(names: Sequence[str], requests: int = 256) -> dict[str, float]:
    """Returns a step's mean time. Lengths are staggered, so steps that start a page count too."""
    prompts = [as_list(np.full(2048 + i, i)) for i in range(requests)]
    base = Case(running=requests, longest=4096)
    case = replace(base, full_tokens=2 * base.full_tokens, swa_tokens=2 * base.swa_tokens)
    with opened(names, case) as caches:
        calls = {name: cache.decoder(prompts) for name, cache in caches.items()}
        return {name: statistics.mean(times) for name, times in samples(calls, 16).items()}


def scaling(trace: Trace, factor: int = 10, warm: int = 400, timed: int = 400) -> None:
    """The large cache serves `factor` unrelated copies of the trace, so both hit equally often."""
    if len(trace) < warm + timed:
        print(f"Scaling needs {warm + timed} requests", flush=True)
        return
    head = list(islice(trace, warm + timed))
    caches, memory, totals = {}, {}, {1: 0.0, factor: 0.0}
    with ExitStack() as stack:
        stack.enter_context(open_cache("hiradix", Case()))  # Imports must not count as memory.
        for scale in totals:
            case = Case(full_tokens=scale * Case.full_tokens, swa_tokens=scale * Case.swa_tokens)
            tracemalloc.start()
            caches[scale] = stack.enter_context(open_cache("hiradix", case))
            for prompt in head[:warm]:
                for stream in range(scale):
                    caches[scale].serve(prompt + (stream << 48))
            gc.collect()
            memory[scale] = tracemalloc.get_traced_memory()[0] / 2**20
            tracemalloc.stop()
        # With one request a round, only the small cache would always find the CPU's caches cold.
        for start in range(warm, len(head), _ROUND):
            for scale, cache in caches.items():
                for prompt, stream in product(head[start : start + _ROUND], range(scale)):
                    totals[scale] += serve(cache, [(prompt + (stream << 48)).tolist()]) / scale
    for what, small, large, unit, target in (
        ("time per request", totals[1] / timed, totals[factor] / timed, "ms", 1.5),
        ("memory beside KV", memory[1], memory[factor], "MiB", factor),
    ):
        figures = f"{small:.3f} to {large:.3f} {unit}"
        print(f"{factor} times the cache, {what}: {figures}; {verdict(large / small, target)}")


def verdict(ratio: float, target: float) -> str:
    return f"ratio {ratio:.2f}, target {target:.3g}: {'met' if ratio <= target else 'MISSED'}"


def report(what: str, times: Mapping[str, float], target: float, rivals: Sequence[str]) -> None:
    line = f"{what}: " + ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items())
    if {"hiradix", *rivals} <= times.keys():
        line += f"; {verdict(times['hiradix'] / min(times[name] for name in rivals), target)}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a Mooncake-format trace")
    parser.add_argument("--caches", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--block-size", type=int, help="if the trace does not settle it")
    parser.add_argument("--limit", type=int, default=2000, help="requests (default: 2000)")
    options = parser.parse_args()
    names = options.caches
    with Trace(options.trace, block_size=options.block_size, limit=options.limit) as trace:
        if "request" in options.parts:
            report("A request, page 64", per_request(names, trace, 64), 0.6, NAMES[1:])
            # vLLM keeps a Python object and a hash for each page, so it is no rival at this size.
            others = [name for name in names if name != "vllm"]
            report("A request, page 1", per_request(others, trace, 1), 1 / 2, ["sglang"])
        if "match" in options.parts:
            report("Matching 131,072 tokens", long_match(names), 1 / 3, ["sglang"])
        if "decode" in options.parts:
            report("A decode step of 256", decode_step(names), 1 / 2, ["sglang"])
        if "scale" in options.parts and "hiradix" in names:
            scaling(trace)


if __name__ == "__main__":
    try:
        main()
    except HiradixError as error:
        sys.exit(str(error))
