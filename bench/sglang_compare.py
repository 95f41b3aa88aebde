"""hiradix beside SGLang's own cache: one GPU, one model, the same host bytes.

    python bench/sglang_compare.py FOLDER [--only first_token,throughput_64,soak,throughput_1]

The model has Gemma-3-4B's shape and random weights. A server takes minutes to start, so several
start at once, and each is timed while the others are idle. That needs a GPU of 80 GB and 80 GB
of host memory. FOLDER gets results.json, as the results come, and the servers' logs.
"""

import argparse
import contextlib
import json
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sglang_server import HIRADIX, Chat, Server, random_tokens, save_gemma

VOCABULARY = 32000
HOST = "--enable-hierarchical-cache --hicache-ratio 2"
PARTS = {
    "first_token": ("hicache_64", "hiradix_64"),
    "throughput_64": ("stock_64", "hiradix_64"),
    "soak": ("canary",),
    "throughput_1": ("stock_1", "hiradix_1"),
}


@dataclass(frozen=True)
class Setting:
    flags: str = (
        "--attention-backend triton --context-length 40000 --max-running-requests 64 "
        "--chunked-prefill-size 8192 --mem-fraction-static 0.97 "
        "--cuda-graph-bs-decode 1 2 4 8 16 32 48 64 "
        "--cuda-graph-bs-prefill 64 768 1536 3072 4608 6144 8192"
    )
    pools: str = "--max-total-tokens 81920 --swa-full-tokens-ratio 0.9"
    small_pools: str = "--max-total-tokens 32768 --swa-full-tokens-ratio 0.75"
    prefix: int = 32768
    """Four of these overflow the device and fit the host."""
    concurrent: int = 64
    prompt: int = 768
    answer: int = 128
    repeats: int = 4
    soak_seconds: float = 120
    soak_opening: tuple[int, int] = (1000, 3000)

    def line(self, server):
        own = {
            "hicache_64": f"{self.pools} --page-size 64 {HOST}",
            "hiradix_64": f"{self.pools} --page-size 64 {HOST} {HIRADIX}",
            "stock_64": f"{self.pools} --page-size 64",
            "hiradix_1": f"{self.pools} --page-size 1 {HOST} {HIRADIX}",
            "stock_1": f"{self.pools} --page-size 1",
            "canary": f"{self.small_pools} --page-size 16 {HOST} {HIRADIX} --enable-metrics",
        }
        return f"{self.flags} {own[server]}"


def host_setup(server):
    """From the first line about the host pool to the line that says that the cache is ready."""
    text = server.log.read_text(errors="replace")
    pools = r"(?:KV host pool: \d+ tokens,|host tier of) ([\d.]+) GB"

    if not re.search(pools, text):
        return None

    def when(pattern):
        stamp = re.search(rf"^\[(\S+ [\d:.]+).*{pattern}", text, re.MULTILINE)[1]
        return datetime.fromisoformat(stamp)

    seconds = (when("Tree cache initialized") - when(pools)).total_seconds()
    return {"gb": sum(map(float, re.findall(pools, text))), "seconds": seconds}


def first_token(setting, servers):
    """Four long prompts in rotation, so that each has left the device when its turn comes."""
    rng = random.Random(1)
    prompts = [random_tokens(rng, setting.prefix + 32, VOCABULARY) for _ in range(4)]
    replies = {name: [] for name in servers}
    times = {name: {"cold": [], "device": [], "host": []} for name in servers}
    for server in servers.values():
        server.flush()
    for lap in range(8):
        # The first two laps give log-probabilities of several tokens, and warm every path up.
        tokens = 8 if lap < 2 else 1
        for prompt in prompts:
            for name, server in servers.items():
                for _ in range(2):
                    replies[name].append(reply := server.generate(prompt, tokens))
                    tier = {(setting.prefix, 0): "device", (0, setting.prefix): "host"}
                    if tokens == 1 and (reply.device, reply.host) in tier:
                        times[name][tier[reply.device, reply.host]].append(reply.seconds)
                    time.sleep(0.02)
    for _ in range(3):
        prompt = random_tokens(rng, setting.prefix + 32, VOCABULARY)
        for name, server in servers.items():
            times[name]["cold"].append(server.generate(prompt).seconds)
    pairs = [(a, b) for a, b in zip(*replies.values(), strict=True) if a.cached == b.cached]
    return {
        "median_ms": {
            name: {tier: round(1e3 * statistics.median(s), 1) for tier, s in tiers.items() if s}
            for name, tiers in times.items()
        },
        "host_ms": {name: [round(1e3 * s, 1) for s in t["host"]] for name, t in times.items()},
        "logprobs": {
            "pairs_at_equal_hit": len(pairs),
            "of_them_host_hits": sum(bool(a.host and b.host) for a, b in pairs),
            "identical": sum((a.output, a.logprobs) == (b.output, b.logprobs) for a, b in pairs),
            "distinct_values": len({value for a, _ in pairs for value in a.logprobs}),
        },
    }


def load(setting, server, seed, waves):
    """Output tokens per second, for prompts that share nothing."""
    rng, count = random.Random(seed), waves * setting.concurrent
    prompts = [random_tokens(rng, setting.prompt, VOCABULARY) for _ in range(count)]
    started = time.perf_counter()
    with ThreadPoolExecutor(setting.concurrent) as pool:
        replies = list(
            pool.map(lambda p: server.generate(p, setting.answer, logprobs=False), prompts)
        )
    return sum(len(reply.output) for reply in replies) / (time.perf_counter() - started)


def throughput(setting, servers):
    """The servers take turns to go first."""
    rates = {name: [] for name in servers}
    for repeat in range(setting.repeats):
        for name in list(servers)[:: -1 if repeat % 2 else 1]:
            rates[name].append(round(load(setting, servers[name], f"timed {repeat}", 3)))
    stock, ours = map(statistics.mean, rates.values())
    return {"tokens_per_second": rates, "ratio": round(ours / stock, 4)}


def soak(setting, servers):
    """A failed request raises. A leak shows as pages or bytes that a flush does not free."""
    (server,) = servers.values()
    chat = Chat(VOCABULARY, 128, setting.soak_opening, (20, 200), (8, 48), 4, abort_within=1.0)
    server.flush()
    before, started = server.metrics(), time.monotonic()
    replies = chat.run(server, 32, 16, seconds=setting.soak_seconds, logprobs=False)
    seconds = time.monotonic() - started
    time.sleep(1.5)  # When idle, SGLang stops unless its free pages and the tree's add up.
    server.flush()
    after = server.metrics()

    def metric(name, **labels):
        return after(name, **labels) - (before(name, **labels) if "_total" in name else 0)

    return {
        "seconds": round(seconds),
        "requests": len(replies),
        "aborted_on_purpose": sum(reply.aborted for reply in replies),
        "host_hits": sum(reply.host > 0 for reply in replies),
        "evicted_pages": {
            tier: metric("hiradix_evicted_pages_total", tier=tier) for tier in ("device", "host")
        },
        "copied_gb": {
            way: round(metric("hiradix_copy_bytes_total", direction=way) / 1e9, 1)
            for way in ("backup", "restore")
        },
        "failed_copies": metric("hiradix_failed_copies_total"),
        "violations": metric("hiradix_canary_violations_total"),
        "leaked": {
            name: metric(name) - metric(name, state="free")
            for name in ("hiradix_device_tokens", "hiradix_host_bytes")
        },
    }


class Comparison(contextlib.ExitStack):
    """A part that fails is reported, and the others go on."""

    def __init__(self, setting, model, folder, parts):
        super().__init__()
        self.setting, self.model, self.folder, self.parts = setting, model, folder, parts
        self.results, self.servers, self.failed = {}, {}, set()
        self._started = time.monotonic()

    def run(self):
        self.wait_for(self.start("first_token", "throughput_64", "soak"))
        self.measure("first_token", first_token)
        self.measure("throughput_64", throughput)
        for name in self.servers.keys() - PARTS["soak"]:
            self.servers[name].stop()
        starting = self.start("throughput_1")
        self.measure("soak", soak)  # Nothing in it is timed.
        self.wait_for(starting)
        self.measure("throughput_1", throughput)

    def start(self, *parts):
        names = dict.fromkeys(n for part in parts if part in self.parts for n in PARTS[part])
        pool = self.enter_context(ThreadPoolExecutor(len(names) + 1))
        for name in names:
            env = {"HIRADIX_VERIFY": "raise" if name == "canary" else "off"}
            server = Server(
                self.model, self.setting.line(name), self.folder / f"{name}.log", env, 1800
            )
            self.servers[name] = self.enter_context(server)
        return {pool.submit(self.warm_up, self.servers[name]): name for name in names}

    def warm_up(self, server):
        """Compiles the kernels and fills the pools."""
        server.wait_until_ready().generate(list(range(10, 10 + self.setting.prompt)), 4)
        load(self.setting, server, "warm", 2)
        return {"host_setup": host_setup(server)}

    def wait_for(self, starting):
        for future in as_completed(starting):
            self.attempt(starting[future], future.result)

    def measure(self, part, function):
        if part in self.parts and self.failed.isdisjoint(PARTS[part]):
            servers = {name: self.servers[name] for name in PARTS[part]}
            self.attempt(part, lambda: function(self.setting, servers))

    def attempt(self, name, function):
        try:
            self.results[name] = function()
        except (RuntimeError, OSError) as error:
            self.results[name] = {"failed": str(error)}
            self.failed.add(name)
        (self.folder / "results.json").write_text(json.dumps(self.results, indent=1))
        seconds = time.monotonic() - self._started
        print(f"[{seconds:4.0f} s] {name}: {json.dumps(self.results[name])}", flush=True)


def main():
    parts = list(PARTS)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(parts), help="parts, with commas between")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - set(parts):
        sys.exit(f"--only has {sorted(unknown)}, but the parts are {parts}")
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as model:
        save_gemma(model, layers=34, vocabulary=VOCABULARY)
        with Comparison(Setting(), model, args.folder, args.only.split(",")) as comparison:
            comparison.run()
    if comparison.failed:
        sys.exit(f"{', '.join(sorted(comparison.failed))} failed: see the logs in {args.folder}")


if __name__ == "__main__":
    main()
