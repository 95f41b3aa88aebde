"""hiradix beside SGLang's own cache: one GPU, the same model, the same host bytes.

    python bench/sglang_compare.py FOLDER --trace TRACE [--only PARTS] [--deadline SECONDS]

The models have Gemma-3-4B's widths and random weights. A server takes minutes to start, so all
start at once. The soak, in which nothing is timed, runs meanwhile. Then each server is timed
while the others are idle. Parts whose servers would not fit in memory are left for another run.
FOLDER gets results.json, as the results come, and the servers' logs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import psutil
from sglang_parts import first_token, host_setup, shared_prompt, soak, throughput, warm_up
from sglang_server import Server, save_gemma
from sglang_setting import VOCABULARY, Setting
from sglang_trace import read_prompts, replay

from hiradix._base.errors import HiradixError

# The most important first, and within a part SGLang's server first.
PARTS = {
    "first_token": ("hicache_64", "hiradix_64"),
    "trace": ("hicache_trace", "hiradix_trace"),
    "throughput_64": ("stock_64", "hiradix_64"),
    "soak": ("canary",),
    "throughput_1": ("stock_1", "hiradix_1"),
    "shared_prompt": ("stock_shared", "hiradix_shared"),
    "shared_prompt_host": ("hicache_shared_host", "hiradix_shared_host"),
}
_STOCK_HOST_RESERVE = 10 * 2**30  # HiCache refuses a pool that would leave less.
_KEPT_FOR_TIMING = 0.15
"""This share of the time is not given to the soak, or to a server that is slow to start."""


def launches_of(setting, parts):
    names = {name for part in parts for name in PARTS[part]}
    return {name: launch for name, launch in setting.launches.items() if name in names}


def fitting(setting, parts, gpu_bytes, host_bytes):
    chosen = []
    for part in parts:
        launches = launches_of(setting, [*chosen, part]).values()
        gpu = sum(launch.gpu_bytes for launch in launches)
        host = sum(launch.host_bytes for launch in launches) + _STOCK_HOST_RESERVE
        if gpu <= gpu_bytes and host <= host_bytes:
            chosen.append(part)
    return chosen


def model_of(launch, models):
    folder = models / launch.model
    if not folder.exists():
        draft = models / f"{launch.model}.draft"
        save_gemma(draft, launch.layers, VOCABULARY, launch.window)
        draft.rename(folder)
    return folder


def describe(server, launch, engine):
    """Raises unless the server is the one that was asked for."""
    server.require_full_tokens(launch.full_tokens)
    text = server.read_log()
    if launch.hiradix and launch.host_ratio and f"with the {engine} copy engine" not in text:
        raise RuntimeError(f"hiradix lacks the {engine} copy engine: see `hiradix doctor`")
    return {"model": launch.model, "host_setup": host_setup(server)}


class Comparison:
    """A part that fails is reported, and the others go on. All servers stop at the deadline."""

    engine = "cuda"

    def __init__(self, setting, models, folder, deadline, prompts):
        self.setting, self.models, self.folder, self.prompts = setting, models, folder, prompts
        self.results, self.servers, self.failed = {}, {}, set()
        self._started, self._deadline = time.monotonic(), deadline
        self._lock, self._slow = threading.Lock(), set()

    def run(self, parts):
        launches = launches_of(self.setting, parts)
        timed = [part for part in parts if part != "soak"]
        kept = _KEPT_FOR_TIMING * self._deadline if timed else 0
        with ThreadPoolExecutor(len(launches) + 1) as pool:
            try:
                starting = {}
                for name, launch in launches.items():
                    model, log = model_of(launch, self.models), self.folder / f"{name}.log"
                    self.servers[name] = Server(model, launch.line, log, launch.env, self.left)
                    starting[pool.submit(self.prepare, name, launch, kept)] = name
                for future in wait(starting, self.left - kept).not_done:
                    self._slow.add(starting[future])
                    self.servers[starting[future]].stop()
                wait(starting)
                for part in timed:
                    self.measure(part, *self.function_of(part))
            finally:
                # Side by side, as unpinning takes seconds.
                with ThreadPoolExecutor(len(launches) + 1) as stopping:
                    stopping.map(Server.stop, self.servers.values())

    @property
    def left(self):
        return self._deadline - (time.monotonic() - self._started)

    def function_of(self, part):
        if part.startswith("shared_prompt"):
            return (shared_prompt,)
        return {"first_token": (first_token,), "trace": (replay, self.prompts)}.get(
            part, (throughput,)
        )

    def prepare(self, name, launch, kept):
        def steps(server):
            yield (found := describe(server.wait_until_ready(), launch, self.engine))
            warm_up(self.setting, server, launch)
            yield {**found, "warm": True}

        self.attempt(name, steps(self.servers[name]))
        if name in PARTS["soak"]:
            # Its last requests and its count of leaks take a few seconds more.
            self.measure("soak", soak, max(1, min(self.setting.soak_seconds, self.left - kept - 8)))

    def measure(self, part, function, *arguments):
        if missing := (self.failed | self._slow).intersection(PARTS[part]):
            self.fail(part, f"{', '.join(sorted(missing))} did not start")
        elif self.left <= 0:
            self.fail(part, "the deadline came first")
        else:
            servers = {name: self.servers[name] for name in PARTS[part]}
            self.attempt(part, function(self.setting, servers, *arguments))

    def attempt(self, name, results):
        try:
            for result in results:
                self.record(name, result)
        except Exception:
            late = self.left <= 0 or name in self._slow
            self.fail(name, "cut short by the deadline" if late else traceback.format_exc(-2))

    def fail(self, name, cause):
        self.failed.add(name)
        self.record(name, {**self.results.get(name, {}), "failed": cause[-2500:]})

    def record(self, name, result):
        with self._lock:
            self.results[name] = result
            (self.folder / "results.json").write_text(json.dumps(self.results, indent=1))
            print(f"[{self._deadline - self.left:4.0f} s] {name}: {json.dumps(result)}", flush=True)


def gpu():
    """The first GPU's name and free bytes."""
    query = "nvidia-smi --id=0 --query-gpu=name,memory.free --format=csv,noheader,nounits"
    try:
        answer = subprocess.check_output(query.split(), text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = "is not on the PATH" if isinstance(error, FileNotFoundError) else "finds none"
        sys.exit(f"this comparison needs an NVIDIA GPU, and nvidia-smi {cause}")
    name, free = answer.split(",")
    return name, int(free) * 2**20


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path)
    add("--only", default=",".join(PARTS), help="parts, in order, with commas between")
    add("--trace", type=Path, help="a Mooncake-format trace, for the part of that name")
    add("--trace-layers", type=int, default=Setting.trace.layers, help="a multiple of 6")
    add("--deadline", type=float, default=1800, help="seconds after which all servers stop")
    add("--models", type=Path, help="a folder that keeps the models between runs")
    args = parser.parse_args()
    args.only = list(dict.fromkeys(args.only.split(",")))
    if unknown := set(args.only) - set(PARTS):
        parser.error(f"--only has {sorted(unknown)}, but the parts are {list(PARTS)}")
    if "trace" in args.only and args.trace is None:
        parser.error("the part 'trace' needs --trace")
    if args.trace_layers < 6 or args.trace_layers % 6:
        parser.error("--trace-layers must be a positive multiple of 6")
    return args


def main():
    args, setting = parse(), Setting()
    setting = replace(setting, trace=replace(setting.trace, layers=args.trace_layers))
    name, free = gpu()
    parts = fitting(setting, args.only, free, psutil.virtual_memory().available)
    prompts = read_prompts(args.trace, setting) if "trace" in parts else None
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        models = args.models or Path(scratch)
        comparison = Comparison(setting, models, args.folder, args.deadline, prompts)
        comparison.record("gpu", name)
        for part in args.only:
            if part not in parts:
                comparison.fail(part, "its servers do not fit in memory beside the others")
        comparison.run(parts)
    if comparison.failed:
        sys.exit(f"{', '.join(sorted(comparison.failed))} failed: see {args.folder}")


if __name__ == "__main__":
    try:
        main()
    except (HiradixError, FileNotFoundError) as error:
        sys.exit(str(error))
