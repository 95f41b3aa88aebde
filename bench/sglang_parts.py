"""What sglang_compare.py measures, but for the trace. A part yields its result so far."""

import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from sglang_server import Chat, random_tokens
from sglang_setting import VOCABULARY


def host_setup(server):
    """From the first line about the host pool to the line that says that the cache is ready."""
    text = server.read_log()
    pools = r"(?:KV host pool: \d+ tokens,|host tier of) ([\d.]+) GB"

    if not re.search(pools, text):
        return None

    def when(pattern):
        stamp = re.search(rf"^\[(\S+ [\d:.]+).*{pattern}", text, re.MULTILINE)[1]
        return datetime.fromisoformat(stamp)

    seconds = (when("Tree cache initialized") - when(pools)).total_seconds()
    return {"gb": sum(map(float, re.findall(pools, text))), "seconds": seconds}


def first_token(setting, servers):
    """Three long prompts in rotation, so that each has left the device when its turn comes."""
    rng = random.Random(1)
    prompts = [random_tokens(rng, setting.prefix + 32, VOCABULARY) for _ in range(3)]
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
    for _ in range(2):
        prompt = random_tokens(rng, setting.prefix + 32, VOCABULARY)
        for name, server in servers.items():
            times[name]["cold"].append(server.generate(prompt).seconds)
    pairs = [(a, b) for a, b in zip(*replies.values(), strict=True) if a.cached == b.cached]
    yield {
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


def load(setting, server, seed, waves, answer):
    """Output tokens per second, for prompts that share nothing."""
    rng, concurrent = random.Random(seed), setting.main.running
    prompts = [random_tokens(rng, setting.prompt, VOCABULARY) for _ in range(waves * concurrent)]
    started = time.perf_counter()
    with ThreadPoolExecutor(concurrent) as pool:
        replies = list(pool.map(lambda p: server.generate(p, answer, logprobs=False), prompts))
    return sum(len(reply.output) for reply in replies) / (time.perf_counter() - started)


def throughput(setting, servers, settle=False):
    """The servers take turns to go first. To `settle`, none writes to storage in another's turn."""
    rates = {name: [] for name in servers}
    for server in servers.values():
        load(setting, server, "untimed", 1, setting.answer)
    for repeat in range(setting.repeats):
        for name in list(servers)[:: -1 if repeat % 2 else 1]:
            for server in servers.values() if settle else ():
                server.flush()
            rates[name].append(round(load(setting, servers[name], repeat, 2, setting.answer)))
        stock, ours = map(statistics.median, rates.values())
        yield {"tokens_per_second": rates, "ratio_of_medians": round(ours / stock, 4)}


def shared_prompt(setting, servers):
    """Requests a second, for one long prompt followed by questions and answers of any length."""
    shared = random_tokens(random.Random("shared"), setting.shared_prompt, VOCABULARY)

    def turn(server, seed, count, concurrent):
        rng = random.Random(seed)
        questions = [
            random_tokens(rng, rng.randint(*setting.shared_question), VOCABULARY)
            for _ in range(count)
        ]
        answers = [rng.randint(*setting.shared_answer) for _ in range(count)]

        def ask(question, answer):
            return server.generate(shared + question, answer, logprobs=False).cached

        started = time.perf_counter()
        with ThreadPoolExecutor(concurrent) as pool:
            hits = list(pool.map(ask, questions, answers))
        return round(count / (time.perf_counter() - started), 1), min(hits)

    sizes = setting.shared_requests, setting.shared.running
    rates, least_hit = {name: [] for name in servers}, {}
    for server in servers.values():
        turn(server, "alone", 3, 1)  # Both caches keep a window once they have seen the branch.
        turn(server, "untimed", *sizes)
    for repeat in range(setting.repeats):
        for name in list(servers)[:: -1 if repeat % 2 else 1]:
            rate, hit = turn(servers[name], repeat, *sizes)
            rates[name].append(rate)
            least_hit[name] = min(hit, least_hit.get(name, hit))
        stock, ours = map(statistics.median, rates.values())
        yield {
            "requests_per_second": rates,
            "least_hit": least_hit,
            "ratio_of_medians": round(ours / stock, 4),
        }


def warm_up(setting, server, launch):
    """Overflows the device and comes back, so that every kernel has been compiled."""
    rng, length = random.Random("warm"), launch.full_tokens // 8
    prompts = [random_tokens(rng, length + i, VOCABULARY) for i in range(10)]
    server.generate(prompts[0], 4)
    with ThreadPoolExecutor(launch.running) as pool:
        list(pool.map(lambda p: server.generate(p, 8, logprobs=False), prompts * 2))
    load(setting, server, "warm", 1, 8)
    server.flush()


def soak(setting, servers, seconds):
    """A failed request raises. A leak shows as pages or bytes that a flush does not free."""
    (server,) = servers.values()
    chat = Chat(VOCABULARY, 128, setting.soak_opening, (20, 200), (8, 48), 4, abort_within=1.0)
    workers = setting.soak.running
    before, started = server.metrics(), time.monotonic()
    replies = chat.run(server, 2 * workers, workers, seconds=seconds, logprobs=False)
    seconds = time.monotonic() - started
    time.sleep(1.5)  # When idle, SGLang stops unless its free pages and the tree's add up.
    server.flush()
    after = server.metrics()

    def metric(name, **labels):
        return after(name, **labels) - (before(name, **labels) if "_total" in name else 0)

    yield {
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
