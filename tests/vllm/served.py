"""The manual's `vllm serve`, on a free port of loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import requests
from default_sizes import Answer, fill
from prometheus_client.parser import text_string_to_metric_families
from stores import free_port

MANUAL = {
    "kv_connector": "HiradixConnector",
    "kv_connector_module_path": "hiradix.integrations.vllm",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"host_memory": "64GiB"},
}
FLAGS = "--skip-tokenizer-init --served-model-name model --enable-prompt-tokens-details"
LOAD_TOKENS = 600_000
KEY = "a-key"


class Served:
    def __init__(self, url):
        self._url = url

    def send(self, method, path, body=None, key=KEY):
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            session.headers["Authorization"] = f"Bearer {key}"
            return session.request(method, self._url + path, json=body, timeout=300)

    def call(self, method, path, body=None):
        response = self.send(method, path, body)
        assert response.ok, response.text
        return response

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def generate(self, prompt, tokens=8, **fields):
        sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body = {"model": "model", "prompt": prompt, "return_tokens_as_token_ids": True}
        return self.call("POST", "/v1/completions", body | sampling | fields).json()

    def ask(self, prompt, **fields):
        def hits():
            return [self.metric("hiradix_hit_tokens_total", tier=t) for t in ("host", "storage")]

        before, reply = hits(), self.generate(prompt, **fields)
        deadline = time.monotonic() + 30
        while self.metric("hiradix_storage_pending") and time.monotonic() < deadline:
            time.sleep(0.1)
        host, storage = (int(after - n) for after, n in zip(hits(), before, strict=True))
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert self.metric("hiradix_storage_on") == 1
        return Answer(cached - host - storage, host, storage, logprobs)

    def evict(self):
        fill(lambda prompt: self.generate(prompt, 32, temperature=1, top_p=0.9), LOAD_TOKENS)
        assert self.call("POST", "/reset_prefix_cache").json()["success"]


@contextlib.contextmanager
def serve(folder, log, options, flags=(), *, cpu=False, **variables):
    """Serve the model in `folder`. `options` are the connector's."""
    port, options = free_port(), MANUAL["kv_connector_extra_config"] | options
    transfer = json.dumps({**MANUAL, "kv_connector_extra_config": options})
    command = f"timeout -s KILL 600 {sys.executable} -m vllm.entrypoints.cli.main serve".split()
    command += [folder / "model", "--host", "127.0.0.1", "--port", str(port), *FLAGS.split()]
    # The rig on the path would make it a server for the CPU.
    paths = [p for p in os.environ["PYTHONPATH"].split(os.pathsep) if cpu or Path(p).name != "rig"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    env["VLLM_CACHE_ROOT"] = str(folder.parent / "vllm-cache")
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *flags, "--kv-transfer-config", transfer],
            env=env,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()[-6000:]
            time.sleep(0.25)
        yield Served(f"http://127.0.0.1:{port}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
