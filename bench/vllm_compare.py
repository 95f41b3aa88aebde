"""A trace through vLLM with hiradix, and with vLLM's own OffloadingConnector, at equal host bytes.

    python bench/vllm_compare.py TRACE

Both engines start at once, each in a process of its own. They then take turns, in alternating
order, and each is timed while the other is idle. Each line of output has the results so far.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

from sglang_server import random_tokens, save_gemma
from token_ids import as_ids

from hiradix.replay import Trace

IN_FLIGHT, ANSWER, VOCABULARY, TURN = 8, 8, 32000, 200


def connector(name, host_bytes):
    if name == "offloading":
        extra = {"cpu_bytes_to_use": host_bytes}
        return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    return {
        "kv_connector": "HiradixConnector",
        "kv_connector_module_path": "hiradix.integrations.vllm",
        "kv_connector_extra_config": {"host_memory": host_bytes},
    }


def greedy(tokens, **more):
    from vllm import SamplingParams

    return SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **more
    )


class Engine:
    """A process has one, and `call` reaches it."""

    instance = None

    def __init__(self, name, options, longest):
        from vllm import LLM
        from vllm.config import KVTransferConfig

        transfer = connector(name, int(options.host_ratio * options.device_bytes))
        settings = {
            "skip_tokenizer_init": True,
            "max_model_len": max(longest, options.prefix + 8) + ANSWER,
            "max_num_batched_tokens": 1024,
            "max_num_seqs": IN_FLIGHT,
            "kv_cache_memory_bytes": options.device_bytes,
            "gpu_memory_utilization": 0.1,  # With a size for the KV, this only must be free.
            "kv_transfer_config": KVTransferConfig(kv_role="kv_both", **transfer),
        }
        self.llm, self.options = LLM(options.model, **settings | options.engine), options
        Engine.instance = self

    def warm_up(self):
        """Kernels compile on first use."""
        self.serve([[5] * min(2048, self.options.prefix)] * IN_FLIGHT)

    def serve(self, prompts):
        """Keeps `IN_FLIGHT` requests running. Returns the tokens that were hits, and seconds."""
        engine, waiting, hits = self.llm.llm_engine, enumerate(prompts), []
        started = time.perf_counter()
        while len(hits) < len(prompts):
            for number, tokens in islice(waiting, IN_FLIGHT - engine.get_num_unfinished_requests()):
                engine.add_request(str(number), {"prompt_token_ids": tokens}, greedy(ANSWER))
            hits += [reply.num_cached_tokens for reply in engine.step() if reply.finished]
        return sum(hits), time.perf_counter() - started

    def first_token(self):
        prompt = random_tokens(random.Random(1), self.options.prefix + 8, self.options.vocabulary)
        self._ask(prompt, ANSWER)
        device = self._ask(prompt, ANSWER)
        self._reset()
        host, times = self._ask(prompt, ANSWER), {"device_ms": [], "host_ms": []}
        for _ in range(7):
            times["device_ms"].append(self._time(prompt))
            self._reset()
            times["host_ms"].append(self._time(prompt))
        self._reset(reset_connector=True)
        medians = {tier: round(statistics.median(ms), 1) for tier, ms in times.items()}
        return {"host_hit": host[0], "host_equals_device": host == device, **medians}

    def stop(self):
        self.llm.llm_engine.engine_core.shutdown()

    def _time(self, prompt):
        started = time.perf_counter()
        self._ask(prompt, 1)
        return 1e3 * (time.perf_counter() - started)

    def _ask(self, prompt, tokens):
        request, sampling = {"prompt_token_ids": prompt}, greedy(tokens, logprobs=0)
        (reply,) = self.llm.generate(request, sampling, use_tqdm=False)
        steps = zip(reply.outputs[0].token_ids, reply.outputs[0].logprobs, strict=True)
        return reply.num_cached_tokens, [step[token].logprob for token, step in steps]

    def _reset(self, **options):
        """vLLM refuses while a copy holds blocks, and learns of its end only in a step. After a
        reset, hiradix checks the weights in the next step, which is no part of a host hit."""
        for _ in range(20):
            was_reset = self.llm.reset_prefix_cache(**options)
            self._ask([5] * 8, 1)
            if was_reset:
                return
        raise RuntimeError("vLLM keeps refusing to reset its prefix cache")


def call(method, *arguments):
    return method(Engine.instance, *arguments)


def process(*start):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), *start)


def compare(engines, prompts):
    for job in [engine.submit(call, Engine.warm_up) for engine in engines.values()]:
        job.result()
    yield {
        name: engine.submit(call, Engine.first_token).result() for name, engine in engines.items()
    }
    hits, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0)
    for turn, start in enumerate(range(0, len(prompts), TURN)):
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            job = engines[name].submit(call, Engine.serve, prompts[start : start + TURN])
            hits[name] += job.result()[0]
            seconds[name] += job.result()[1]
        done = prompts[: start + TURN]
        result = {"requests": len(done)}
        for name in engines:
            result[name] = {
                "hit_rate": round(hits[name] / sum(map(len, done)), 4),
                "requests_per_second": round(len(done) / seconds[name], 2),
            }
        if len(engines) > 1:
            result["throughput_ratio"] = round(seconds["offloading"] / seconds["hiradix"], 3)
        yield result


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("trace")
    add("--model", help="default: 12 random layers with Gemma-3-4B's widths")
    add("--vocabulary", type=int, default=VOCABULARY)
    add("--requests", type=int, default=1200)
    add("--divisor", type=int, default=8, help="divides the prompts' lengths")
    add("--prefix", type=int, default=32768, help="the hit before a timed first token")
    add("--device-bytes", type=int, default=2_400_000_000)
    add("--host-ratio", type=float, default=4)
    add("--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    add("--only", choices=("offloading", "hiradix"))
    return parser.parse_args()


def main():
    options = parse()
    with Trace(options.trace, limit=options.requests) as trace:
        prompts = [
            as_ids(tokens[:: options.divisor], options.vocabulary).tolist() for tokens in trace
        ]
    with contextlib.ExitStack() as stack:
        if options.model is None:
            options.model = stack.enter_context(tempfile.TemporaryDirectory())
            with process() as saver:
                shape = 12, options.vocabulary, 1024 // options.divisor
                saver.submit(save_gemma, options.model, *shape).result()
        engines, longest = {}, max(map(len, prompts))
        for name in [options.only] if options.only else ["offloading", "hiradix"]:
            engines[name] = stack.enter_context(process(Engine, (name, options, longest)))
            stack.callback(engines[name].submit, call, Engine.stop)
        for result in compare(engines, prompts):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
