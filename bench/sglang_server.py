"""Starts an SGLang server on loopback and talks to it. The benchmark and the tests share it."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

HIRADIX = "--radix-cache-backend hiradix"
_PORTS = iter(random.sample(range(10_000, 16_000), 1000))


class ServerStopped(RuntimeError):
    pass


@dataclass
class Reply:
    prompt: list[int]
    output: list[int]
    logprobs: list[float]
    device: int
    host: int
    aborted: bool
    retractions: int
    seconds: float
    verifications: int
    """The forwards that checked a draft's tokens."""
    storage: int = 0

    @property
    def cached(self):
        return self.device + self.host + self.storage


def _free_port():
    """Below the ephemeral ranges, where any socket could take it while the server starts."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port is left for a server")


class Server:
    """Starts at once, and stops after `lifetime` seconds at the latest."""

    def __init__(self, model, flags, log, env=None, lifetime=600):
        port = _free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        self._folder = tempfile.TemporaryDirectory()
        self._key = uuid.uuid4().hex  # SGLang updates weights only on a server that has one.
        env = {
            **os.environ,
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            # torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._folder.name}/store",
            "SGLANG_LOG_MS": "1",
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            # Each server would start a compile worker for each core, to compile one small kernel.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            **(env or {}),
        }
        command = (
            f"-m sglang.launch_server --host 127.0.0.1 --port {port} --skip-tokenizer-init "
            "--skip-server-warmup --sampling-backend pytorch --grammar-backend none "
            "--enable-cache-report --sleep-on-idle --log-level-http warning "
            f"--admin-api-key {self._key} {flags}"
        )
        # This ends the whole group even if the timer below has died with its process.
        limit = f"timeout -s KILL {max(lifetime, 0) + 10:.0f}"
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*limit.split(), sys.executable, *command.split(), "--model-path", str(model)],
                env=env,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._stopped = False
        self._timer = threading.Timer(lifetime, self.stop)
        self._timer.daemon = True
        self._timer.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._timer.cancel()
        if not self._stopped:  # Its id may be another process's by now.
            self._stopped = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._folder.cleanup()

    def shut_down(self):
        """As a deploy does: SIGTERM to the server's first process."""
        (server,) = psutil.Process(self.process.pid).children()
        server.terminate()
        self.process.wait()

    def read_log(self):
        return self.log.read_text(errors="replace")

    def require_full_tokens(self, wanted):
        """SGLang shrinks its pools when memory is short."""
        tokens = int(re.findall(r"max_total_num_tokens=(\d+)", self.read_log())[-1])
        if tokens != wanted:
            raise RuntimeError(f"the FULL pool has {tokens} tokens, not {wanted}")

    def require_alive(self):
        text = self.read_log()
        # After a scheduler's exception the server lingers for a while.
        if self.process.poll() is not None or "Scheduler hit an exception" in text:
            raise ServerStopped(f"the server of {self.log.name} has stopped:\n{text[-6000:]}")

    def wait_until_ready(self):
        while True:
            self.require_alive()
            with contextlib.suppress(requests.RequestException):
                if self.call("GET", "/model_info", timeout=5).ok:
                    return self
            time.sleep(0.25)

    def listeners(self):
        """The addresses on which its processes accept TCP connections."""
        top = psutil.Process(self.process.pid)
        return {
            connection.laddr.ip
            for process in (top, *top.children(recursive=True))
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        }

    def call(self, method, path, body=None, timeout=180):
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            session.headers["Authorization"] = f"Bearer {self._key}"
            return session.request(method, self.url + path, json=body, timeout=timeout)

    def generate(self, prompt, tokens=1, *, logprobs=True, abort_after=None, **fields):
        rid = uuid.uuid4().hex
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": logprobs}
        if abort_after is not None:
            threading.Timer(abort_after, self._abort, [rid]).start()
        started = time.perf_counter()
        try:
            response = self.call("POST", "/generate", {**body, "rid": rid, **fields})
        except requests.RequestException:
            self.require_alive()
            raise
        seconds = time.perf_counter() - started
        if not response.ok:
            self.require_alive()
            raise RuntimeError(f"/generate gave {response.status_code}: {response.text[:500]}")
        answer = response.json()
        meta = answer["meta_info"]
        tiers = meta.get("cached_tokens_details") or {}
        return Reply(
            prompt,
            answer.get("output_ids") or [],
            [entry[0] for entry in meta.get("output_token_logprobs") or ()],
            tiers.get("device", 0),
            tiers.get("host", 0),
            meta["finish_reason"]["type"] == "abort",
            meta.get("num_retractions", 0),
            seconds,
            meta.get("spec_verify_ct", 0),
            tiers.get("storage", 0),
        )

    def _abort(self, rid):
        # The request may have ended long ago, and the server with it.
        with contextlib.suppress(requests.ConnectionError):
            self.call("POST", "/abort_request", {"rid": rid})

    def flush(self):
        response = self.call("POST", "/flush_cache?timeout=30")
        if not response.ok:
            raise RuntimeError(f"/flush_cache gave {response.status_code}: {response.text}")

    def metrics(self):
        """A function from a name and some labels to the sum of the samples that have them."""
        families = text_string_to_metric_families(self.call("GET", "/metrics").text)
        samples = [sample for family in families for sample in family.samples]

        def total(name, default=None, /, **labels):
            found = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
            if not found and default is None:
                raise KeyError(f"/metrics has no {name} with {labels}")
            return sum(sample.value for sample in found) if found else default

        return total


def save_gemma(folder, layers, vocabulary, window=1024, device="cuda"):
    """Random bf16 weights with Gemma-3-4B's widths, which has 34 layers."""
    import torch
    import transformers

    config = transformers.Gemma3TextConfig(
        vocab_size=vocabulary,
        hidden_size=2560,
        intermediate_size=10240,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=window,
        max_position_embeddings=131072,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


def random_tokens(rng, count, vocabulary):
    return rng.choices(range(10, vocabulary), k=count)


@dataclass
class Chat:
    """Multi-turn traffic. Lengths are in tokens, and pairs are ranges."""

    vocabulary: int
    system: int
    opening: tuple[int, int]
    question: tuple[int, int]
    answer: tuple[int, int]
    turns: int
    abort_within: float
    """One turn in six is first sent with a long answer, and aborted within these seconds."""

    def run(self, server, conversations, workers, *, seed=0, seconds=0, logprobs=True):
        """Each worker takes its conversations in turn, and starts over until `seconds` pass."""
        deadline = time.monotonic() + seconds
        system = random_tokens(random.Random(0), self.system, self.vocabulary)

        def work(worker):
            rng, replies = random.Random(f"{seed} {worker}"), []
            while not replies or time.monotonic() < deadline:
                histories = [
                    system + random_tokens(rng, rng.randint(*self.opening), self.vocabulary)
                    for _ in range(conversations // workers)
                ]
                for history in histories * self.turns:
                    replies += self._turn(server, rng, history, logprobs)
                    if seconds and time.monotonic() > deadline:
                        break
            return replies

        with ThreadPoolExecutor(workers) as pool:
            return [reply for replies in pool.map(work, range(workers)) for reply in replies]

    def _turn(self, server, rng, history, logprobs):
        prompt = history + random_tokens(rng, rng.randint(*self.question), self.vocabulary)
        replies = []
        if rng.randrange(6) == 0:
            tokens, delay = 4 * self.answer[1], self.abort_within * rng.uniform(0.1, 1)
            replies.append(server.generate(prompt, tokens, logprobs=logprobs, abort_after=delay))
        replies.append(server.generate(prompt, rng.randint(*self.answer), logprobs=logprobs))
        history[:] = prompt + replies[-1].output
        return replies
