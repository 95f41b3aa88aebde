"""Storage under a live SGLang on a GPU: what it costs without reuse.

    python bench/sglang_storage.py FOLDER [--deadline SECONDS]

The servers are those of sglang_compare.py, with Gemma-3-4B's widths and random weights. The store
is a temporary folder in FOLDER, which also gets results.json and the servers' logs.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sglang_compare import describe, gpu, model_of
from sglang_parts import load, throughput
from sglang_server import Server
from sglang_setting import Setting

TURNS = 12
"""One turn differs from the next by more than storage costs."""


def run(setting, folder, scratch, deadline):
    """Yields a name and a result."""
    launch = setting.launches["hiradix_64"]
    model = model_of(launch, scratch)
    storage = {"HIRADIX_STORAGE": str(scratch), "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": "20Gi"}

    def start(name, env):
        line, left = f"{launch.line} --enable-metrics", deadline - time.monotonic()
        return Server(model, line, folder / f"{name}.log", env, left)

    def prepare(server):
        describe(server.wait_until_ready(), launch, "cuda")
        load(setting, server, "warm", 1, 8)
        server.flush()

    with start("off", {}) as off, start("on", storage) as on, ThreadPoolExecutor(2) as pool:
        list(pool.map(prepare, (off, on)))
        for result in throughput(setting, {"off": off, "on": on}, settle=True):
            yield "throughput", result
        metric = on.metrics()
        names = ("bytes", "seconds", "operations", "drops", "errors")
        yield "writes", {name: metric(f"hiradix_storage_{name}_total") for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--deadline", type=float, default=1200, help="seconds until servers stop")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    results, deadline = {"gpu": gpu()[0]}, time.monotonic() + args.deadline
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        for name, result in run(Setting(repeats=TURNS), args.folder, Path(scratch), deadline):
            results[name] = result
            (args.folder / "results.json").write_text(json.dumps(results, indent=1))
            print(f"{name}: {json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main()
