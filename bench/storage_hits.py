"""Hits from a folder under a live server on a GPU: a long prompt's first token, and a burst.

    python bench/storage_hits.py sglang|vllm first_token|burst FOLDER

The models have Gemma-3-4B's widths and random weights. The store is a temporary folder in FOLDER.
Each server has its default timeouts, and both of its tiers are emptied before each measurement.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sglang_compare import gpu, model_of
from sglang_server import Server, random_tokens
from sglang_setting import VOCABULARY, Setting
from storage import direct_reader, uncache
from vllm_compare import connector, greedy

SETTING = Setting()
LAUNCHES = {
    "first_token": SETTING.launches["hiradix_64"],
    "burst": replace(SETTING.soak, host_ratio=1.1, env={}),
}
BURST_PROMPT, BURST_ANSWER, REPEATS = 4096 + 8, 32, 5


class Sglang:
    def __init__(self, launch, model, store):
        line, env = f"{launch.line} --enable-metrics", {"HIRADIX_STORAGE": str(store)}
        self._server = Server(model, line, store.with_suffix(".log"), env).wait_until_ready()
        self.empty, self.close = self._server.flush, self._server.stop
        self._others = [[n] * (SETTING.prefix + 8) for n in (5, 6)]

    def ask(self, prompts, answer=1):
        """The tokens that hit and the log-probabilities of each prompt."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = pool.map(lambda prompt: self._server.generate(prompt, answer), prompts)
        return [(reply.cached, reply.logprobs) for reply in replies]

    def empty_device(self):
        for other in self._others:
            self.ask([other])

    def count(self, name, **labels):
        return self._server.metrics()(name, **labels)


class Vllm:
    def __init__(self, launch, model, store):
        from vllm import LLM
        from vllm.config import KVTransferConfig

        transfer = connector("hiradix", int(launch.host_ratio * launch.pool_bytes))
        transfer["kv_connector_extra_config"]["storage"] = str(store)
        self._llm = LLM(
            str(model),
            skip_tokenizer_init=True,
            disable_log_stats=False,
            max_model_len=(SETTING.prefix if launch.full_tokens > SETTING.prefix else BURST_PROMPT)
            + 64,
            max_num_batched_tokens=launch.chunk,
            max_num_seqs=16,
            kv_cache_memory_bytes=int(launch.pool_bytes),
            gpu_memory_utilization=0.1,  # With a size for the KV, this only must be free.
            kv_transfer_config=KVTransferConfig(kv_role="kv_both", **transfer),
        )
        self.close = self._llm.llm_engine.engine_core.shutdown

    def ask(self, prompts, answer=1):
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        replies = self._llm.generate(requests, greedy(answer, logprobs=0), use_tqdm=False)
        return [(r.num_cached_tokens, r.outputs[0].cumulative_logprob) for r in replies]

    def empty_device(self, **options):
        """vLLM refuses while a copy holds blocks. The step after a reset checks the weights."""
        while not self._llm.reset_prefix_cache(**options):
            self.ask([[5] * 8])
        self.ask([[5] * 8])

    def empty(self):
        settle(self)
        self.empty_device(reset_connector=True)

    def count(self, name, **labels):
        from prometheus_client import REGISTRY

        samples = [s for family in REGISTRY.collect() for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


def settle(server):
    """Wait for the writes. A server's metrics move on only with its steps."""
    while server.ask([[5] * 8]) and server.count("hiradix_storage_pending"):
        time.sleep(0.02)


def timed(server, prompt):
    time.sleep(0.3)
    started = time.perf_counter()
    (reply,) = server.ask([prompt])
    return 1e3 * (time.perf_counter() - started), reply


def first_token(server, launch, store):
    rng, objects = random.Random(1), store / "hiradix" / "objects"
    times, equal = {"cold": [], "storage": [], "host": [], "disk": []}, []
    for _ in range(1 + REPEATS):  # The first warms each path up.
        prompt = random_tokens(rng, SETTING.prefix + 8, VOCABULARY)
        server.empty()
        before = set(objects.iterdir())
        times["cold"].append(timed(server, prompt)[0])
        (device,) = server.ask([prompt])
        server.empty()
        uncache(files := [file for file in set(objects.iterdir()) - before if file.stat().st_size])
        readers = [direct_reader(files, threads) for threads in (1, 4, 16)]
        times["disk"].append(1e3 * min(read() for read in readers))
        for tier in ("storage", "host"):
            milliseconds, reply = timed(server, prompt)
            times[tier].append(milliseconds)
            equal.append(reply == device and reply[0] == SETTING.prefix)
            if tier == "storage":
                server.empty_device()
    ms = {name: statistics.median(values[1:]) for name, values in times.items()}
    return {
        "median_ms": ms,
        "storage_ms": times["storage"],
        "stored_bytes": sum(file.stat().st_size for file in files),
        "storage_less_host_over_disk": (ms["storage"] - ms["host"]) / ms["disk"],
        "whole_hits_with_equal_logprobs": all(equal),
    }


def burst(server, launch, store):
    rng, prompts, host = random.Random(1), [], launch.host_ratio * launch.pool_bytes
    while server.count("hiradix_storage_bytes_total", direction="write") < 10 * host:
        prompts += [random_tokens(rng, BURST_PROMPT, VOCABULARY) for _ in range(4)]
        server.ask(prompts[-4:])
        settle(server)
    result = {"prompts": len(prompts)}
    ways = {"one_at_a_time": ([[p] for p in prompts], 1), "burst": ([prompts], BURST_ANSWER)}
    for name, (batches, answer) in ways.items():
        server.empty()
        read, started = server.count("hiradix_storage_bytes_total", direction="read"), time.time()
        hits = sum(hit for batch in batches for hit, _ in server.ask(batch, answer))
        result[name] = {"hit_tokens": hits, "seconds": time.time() - started}
        settle(server)
        result[name]["read_bytes"] = (
            server.count("hiradix_storage_bytes_total", direction="read") - read
        )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("server", choices=["sglang", "vllm"])
    parser.add_argument("part", choices=LAUNCHES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    launch, start = LAUNCHES[args.part], {"sglang": Sglang, "vllm": Vllm}[args.server]
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        store = Path(scratch, "store")
        with closing(start(launch, model_of(launch, args.folder), store)) as server:
            result = {"first_token": first_token, "burst": burst}[args.part](server, launch, store)
    print(json.dumps({"gpu": gpu()[0], "server": args.server, args.part: result}))


if __name__ == "__main__":
    main()
