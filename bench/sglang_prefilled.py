"""The tokens that a model prefills on a trace, under each of HiCache's policies and under hiradix.

    python bench/sglang_prefilled.py {gemma,v4,qwen} FOLDER TRACE

The servers share one GPU and have equal host bytes. They run at the same time, so nothing is
timed. FOLDER gets results.json, as the results come, the servers' logs, and the traces that the
two with hiradix have recorded.
"""

import argparse
import contextlib
import json
import math
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import sglang_qwen
import sglang_v4
from sglang_server import HIRADIX, Server, save_gemma
from token_ids import as_ids

from hiradix.replay import Trace

IN_FLIGHT, ANSWER, DIVISOR, TURN = 8, 8, 8, 250
FULL_TOKENS = 1_048_576 // DIVISOR
CACHES = {
    "write_through": "--hicache-write-policy write_through",
    "write_back": "--hicache-write-policy write_back",
    "lru": HIRADIX,
    "learned": HIRADIX,
}
# Gemma has the reference setting. The others' pages and V4's window cannot be divided, and their
# pools have SGLang's default shares: a tenth of the tokens for SWA, and 0.9 of the KV's bytes for
# states.
MODELS = {
    "gemma": (
        partial(save_gemma, layers=6, vocabulary=sglang_v4.VOCABULARY, window=1024 // DIVISOR),
        f"--attention-backend triton --page-size {64 // DIVISOR} --swa-full-tokens-ratio 0.25",
    ),
    "v4": (sglang_v4.save_v4, f"{sglang_v4.FLAGS} {sglang_v4.DSPARK}"),
    "qwen": (
        sglang_qwen.save_qwen,
        "--attention-backend triton --page-size 64 --max-mamba-cache-size 300 "
        "--mamba-track-interval 64",
    ),
}
FLAGS = (
    f"--max-total-tokens {FULL_TOKENS} "
    f"--chunked-prefill-size {8192 // DIVISOR} --max-running-requests {IN_FLIGHT} "
    "--mem-fraction-static 0.97 --cuda-graph-bs-decode 1 4 8 --disable-prefill-cuda-graph "
    "--enable-hierarchical-cache"
)
_HOST_GB = (
    r"host tier of ([\d.]+) GB",
    r"KV host pool: \d+ tokens, ([\d.]+) GB",
    r"([\d.]+) GB host memory for hierarchical Mamba",
)


def describe(server):
    server.wait_until_ready().require_full_tokens(FULL_TOKENS)
    text = server.read_log()
    pools = re.findall(r"host memory for V4 .*layers=(\d+), pages=(\d+), \w+_bytes=(\d+)", text)
    sizes = [math.prod(map(int, pool)) / 1e9 for pool in pools]
    for pattern in _HOST_GB:
        sizes += map(float, re.findall(pattern, text))
    return {"host_gb": round(sum(sizes), 2), "prefilled_tokens": 0}


def prefilled(server, prompts):
    def ask(prompt):
        return len(prompt) - server.generate(prompt.tolist(), ANSWER, logprobs=False).cached

    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        return sum(pool.map(ask, prompts))


def compare(servers, prompts):
    """They meet after each turn, so that a run which is cut short still compares like with like."""
    caches = {name: describe(server) for name, server in servers.items()}
    with ThreadPoolExecutor(len(servers)) as pool:
        for start in range(0, len(prompts), TURN):
            turn, done = prompts[start : start + TURN], prompts[: start + TURN]
            jobs = {name: pool.submit(prefilled, server, turn) for name, server in servers.items()}
            for name, job in jobs.items():
                caches[name]["prefilled_tokens"] += job.result()
            tokens = sum(map(len, done))
            for cache in caches.values():
                cache["hit_rate"] = round(1 - cache["prefilled_tokens"] / tokens, 4)
            yield {"requests": len(done), "prompt_tokens": tokens, **caches}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=list(CACHES))
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--host-ratio", type=float, default=4)
    parser.add_argument("--deadline", type=float, default=1200, help="seconds until servers stop")
    options = parser.parse_args()
    with Trace(options.trace, limit=options.requests) as trace:
        prompts = [as_ids(tokens[::DIVISOR], sglang_v4.VOCABULARY) for tokens in trace]
    longest = max(map(len, prompts)) + 256
    save, flags = MODELS[options.model]
    flags += f" {FLAGS} --context-length {longest} --hicache-ratio {options.host_ratio}"
    env = sglang_v4.environment() | {"HIRADIX_PACK": "off"}
    options.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        save(model)
        servers = {}
        for name in options.caches:
            log = options.folder / f"{name}.log"
            ours = {"HIRADIX_EVICTION": name, "HIRADIX_RECORD": str(log.with_suffix(".jsonl"))}
            server = Server(model, f"{flags} {CACHES[name]}", log, env | ours, options.deadline)
            servers[name] = stack.enter_context(server)
        for result in compare(servers, prompts):
            (options.folder / "results.json").write_text(json.dumps(result, indent=1))
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
