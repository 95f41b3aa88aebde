"""A trace's prompts through two live servers, with a fixed number of requests in flight."""

import time
from concurrent.futures import ThreadPoolExecutor

from sglang_setting import VOCABULARY
from token_ids import as_ids

from hiradix.replay import Trace

_TURN = 500


def read_prompts(path, setting):
    """Every `divisor`-th token, which divides the lengths and the shared prefixes alike."""
    with Trace(path, limit=setting.trace_requests) as trace:
        return [as_ids(tokens[:: setting.divisor], VOCABULARY) for tokens in trace]


def bytes_copied(server, hiradix):
    metric = server.metrics()
    if hiradix:
        return [metric("hiradix_copy_bytes_total", direction=way) for way in ("backup", "restore")]
    # These two have no sample until the first copy.
    return [metric(f"sglang:{way}_bytes_total", 0) for way in ("hicache_backup", "load_back")]


class _Run:
    def __init__(self, setting, server, launch):
        self.setting, self.server, self.launch = setting, server, launch
        self.requests = self.tokens = self.device = self.host = self.seconds = 0
        server.flush()
        self._before = bytes_copied(server, launch.hiradix)

    def serve(self, prompts):
        def ask(prompt):
            reply = self.server.generate(prompt.tolist(), self.setting.trace_answer, logprobs=False)
            if len(reply.output) != self.setting.trace_answer:
                raise RuntimeError(f"a request ended after {len(reply.output)} tokens")
            return reply.device, reply.host

        started = time.perf_counter()
        with ThreadPoolExecutor(self.launch.running) as pool:
            device, host = zip(*pool.map(ask, prompts), strict=True)
        self.seconds += time.perf_counter() - started
        self.requests += len(prompts)
        self.tokens += sum(map(len, prompts))
        self.device += sum(device)
        self.host += sum(host)

    def report(self):
        after = bytes_copied(self.server, self.launch.hiradix)
        to_host, to_device = ((a - b) / 1e9 for a, b in zip(after, self._before, strict=True))
        return {
            "prefilled_tokens": self.tokens - self.device - self.host,
            "hit_rate": round((self.device + self.host) / self.tokens, 4),
            "hits": {"device": self.device, "host": self.host},
            "seconds": round(self.seconds, 2),
            "requests_per_second": round(self.requests / self.seconds, 2),
            "copied_gb": {"to_host": round(to_host, 3), "to_device": round(to_device, 3)},
        }


def replay(setting, servers, prompts):
    """The servers take turns, so that a run which is cut short still compares like with like."""
    runs = {name: _Run(setting, server, setting.launches[name]) for name, server in servers.items()}
    for turn, start in enumerate(range(0, len(prompts), _TURN)):
        for run in list(runs.values())[:: -1 if turn % 2 else 1]:
            run.serve(prompts[start : start + _TURN])
        time.sleep(1.2)  # An idle server counts its last copies within a second.
        reports = {name: run.report() for name, run in runs.items()}
        stock, ours = reports.values()
        yield {
            "requests": run.requests,
            "prompt_tokens": run.tokens,
            **reports,
            "prefilled_ratio": round(ours["prefilled_tokens"] / stock["prefilled_tokens"], 3),
            "throughput_ratio": round(stock["seconds"] / ours["seconds"], 3),
        }
