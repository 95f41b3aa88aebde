"""Identical ranks with one arena, beside the same ranks with an arena each.

    python bench/identical_ranks.py --ranks 4

The ranks are processes on one device. They restore at the same time, so they share its link.
"""

import argparse
import json
import os
import statistics
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from prefill import prefill

from hiradix import Buffer, Component, Layout, PrefixCache
from hiradix._base.units import parse_size
from hiradix._cli.bench.restore import Case, RestoreBench
from hiradix._transfer.device.pools import resolve_device

DEEPSEEK_V3 = Layout(
    [Component("full", [Buffer(layer, "latent", (576,), "bfloat16") for layer in range(61)])], 64
)
PROMPT, TURNOVERS, TURNS = 128, 2, 3


def tokens_held(device, host, ranks, identical):
    """What is still a hit after twice the prompts that all the ranks' memory could take."""
    count = TURNOVERS * ranks * host // (DEEPSEEK_V3.page_bytes[0] * DEEPSEEK_V3.pages_for(PROMPT))
    prompts = [[tag] * PROMPT for tag in range(count)]
    sizes = {"device_tokens": 4 * PROMPT, "host_memory": host, "identical_ranks": identical}
    with PrefixCache(
        DEEPSEEK_V3, device=device, pack=False, group=dist.group.WORLD, **sizes
    ) as cache:
        for prompt in prompts:
            prefill(cache, prompt)
            cache.synchronize()
        cache.evict_device()
        cache.synchronize()
        return sum(cache.match([*prompt, 0]).hit for prompt in prompts)


def speeds(device, case, ranks):
    """Medians over the ranks, of the shared arena's speeds over the private ones'."""
    group, ratios = dist.group.WORLD, {"restore_gbps": [], "backup_gbps": []}
    private, one = (RestoreBench(case, device, group=group, identical_ranks=n) for n in (1, ranks))
    with private.cache, one.cache:
        for _ in range(TURNS):
            before, after = (rig.measure(3, gemms=False) for rig in (private, one))
            for key, found in ratios.items():
                found.append(after[key] / before[key])
    everyone = [None] * ranks
    dist.all_gather_object(everyone, ratios)
    return {
        key.replace("gbps", "ratio"): round(
            statistics.median(ratio for theirs in everyone for ratio in theirs[key]), 3
        )
        for key in ratios
    }


def run_rank(rank, options, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks, device = options.ranks, resolve_device(options.device)
    place = {"rank": rank, "world_size": ranks, "timeout": timedelta(minutes=2)}
    dist.init_process_group("gloo", f"file://{folder}/store", **place)
    torch.set_num_threads(1)
    torch.manual_seed(0)  # The pools' random bits must be the same on every rank.
    size = parse_size(options.size, "--size")
    private, one = (tokens_held(device, 4 * size, ranks, n) for n in (1, ranks))
    result = {"ranks": ranks, "private_tokens": private, "shared_tokens": one}
    for page in (16, 64):
        result[f"page {page}"] = speeds(device, Case(size, 1024, page, 4 * size), ranks)
    if rank == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", default="1GiB", help="of a restore; a rank's host has four times")
    parser.add_argument("--device")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, folder), options.ranks)


if __name__ == "__main__":
    main()
