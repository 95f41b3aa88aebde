"""A trace through vLLM with hiradix, and with vLLM's own OffloadingConnector, at equal host bytes.

    python bench/vllm_compare.py TRACE

Each run is a fresh engine in a process of its own. The connectors take turns, in alternating order.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

from sglang_server import save_gemma
from token_ids import as_ids

from hiradix.replay import Trace

IN_FLIGHT, ANSWER, VOCABULARY = 8, 8, 32000


def connector(name, host_bytes):
    if name == "offloading":
        extra = {"cpu_bytes_to_use": host_bytes}
        return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    return {
        "kv_connector": "HiradixConnector",
        "kv_connector_module_path": "hiradix.integrations.vllm",
        "kv_connector_extra_config": {"host_memory": host_bytes},
    }


def serve(engine, prompts):
    """Keeps `IN_FLIGHT` requests running, and returns the prompt tokens that were hits."""
    from vllm import SamplingParams, TokensPrompt

    sampling = SamplingParams(max_tokens=ANSWER, temperature=0, ignore_eos=True, detokenize=False)
    waiting, hits = enumerate(prompts), []
    while len(hits) < len(prompts):
        for number, tokens in islice(waiting, IN_FLIGHT - engine.get_num_unfinished_requests()):
            engine.add_request(str(number), TokensPrompt(prompt_token_ids=tokens), sampling)
        hits += [reply.num_cached_tokens for reply in engine.step() if reply.finished]
    return sum(hits)


def run(name, options):
    from vllm import LLM
    from vllm.config import KVTransferConfig

    with Trace(options.trace, limit=options.requests) as trace:
        prompts = [
            as_ids(tokens[:: options.divisor], options.vocabulary).tolist() for tokens in trace
        ]
    host_bytes = int(options.host_ratio * options.device_bytes)
    settings = {
        "skip_tokenizer_init": True,
        "max_model_len": max(map(len, prompts)) + ANSWER,
        "max_num_batched_tokens": 1024,
        "max_num_seqs": IN_FLIGHT,
        "kv_cache_memory_bytes": options.device_bytes,
        "kv_transfer_config": KVTransferConfig(kv_role="kv_both", **connector(name, host_bytes)),
    }
    engine = LLM(options.model, **settings | options.engine).llm_engine
    try:
        serve(engine, [[5] * len(prompts[0])] * IN_FLIGHT)  # Kernels compile on first use.
        started = time.perf_counter()
        hits = serve(engine, prompts)
        seconds = time.perf_counter() - started
    finally:
        engine.engine_core.shutdown()
    return {
        "hit_rate": hits / sum(map(len, prompts)),
        "requests_per_second": len(prompts) / seconds,
    }


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace")
    parser.add_argument("--model", help="default: 12 random layers with Gemma-3-4B's widths")
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    parser.add_argument("--requests", type=int, default=1200)
    parser.add_argument("--divisor", type=int, default=8, help="divides the prompts' lengths")
    parser.add_argument("--device-bytes", type=int, default=2_400_000_000)
    parser.add_argument("--host-ratio", type=float, default=4)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON"
    )
    parser.add_argument("--only", choices=("offloading", "hiradix"))
    options = parser.parse_args()
    names = [options.only] if options.only else ["offloading", "hiradix"]
    rates = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            options.model = folder
            alone(save_gemma, folder, 12, options.vocabulary, 1024 // options.divisor)
        for turn in range(options.turns):
            for name in names[:: -1 if turn % 2 else 1]:
                result = alone(run, name, options)
                rates[name].append(result["requests_per_second"])
                print(json.dumps({"connector": name, **result}), flush=True)
    if not options.only:
        theirs, ours = map(statistics.median, rates.values())
        print(json.dumps({"throughput_ratio": ours / theirs}))


if __name__ == "__main__":
    main()
