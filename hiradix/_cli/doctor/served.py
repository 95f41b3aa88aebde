"""Starts a server on trial, on loopback, and talks to it through its public API."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from hiradix._base.errors import HiradixError
from hiradix.integrations._releases import trial

_TOP = 20
_LOOPBACK = {
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}
# An exception's line in a log, with the causes that hiradix lists below it.
_ERROR = re.compile(
    r"(?:^|[])] )((?:[\w.]+(?:Error|Exception)|[\w. ]+: error): .*(?:\n(?:.*[])] )?- .*)*)",
    re.MULTILINE,
)


class TrialError(HiradixError):
    """A server on trial has stopped, refused a request, or given a wrong answer."""


class Reply(NamedTuple):
    """For each token of the answer, `likely` has the log-probabilities of the likeliest ones."""

    cached: int
    tokens: list[int]
    likely: list[dict[int, float]]


class Served(ABC):
    """The server stops when the `with` block ends, and by itself after `lifetime` seconds."""

    tiny_flags: ClassVar[str]
    """Sizes for a tiny model, which leave most of the GPU to others."""

    def __init__(
        self, model: str, flags: list[str], folder: Path, lifetime: int, *, is_tiny: bool
    ) -> None:
        self.folder, self._key = folder, uuid.uuid4().hex
        self._deadline = time.monotonic() + lifetime
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        env = {**os.environ, **_LOOPBACK, trial.VARIABLE: str(folder), "DO_NOT_TRACK": "1"}
        for name in ("HIRADIX_STORAGE", "HIRADIX_RECORD"):
            env.pop(name, None)
        # The last of a repeated flag counts, so the user's replace the sizes but not the address.
        sizes = f"--skip-tokenizer-init {self.tiny_flags}".split() if is_tiny else []
        address = ["--host", "127.0.0.1", "--port", str(self._port), "--api-key", self._key]
        line = self._line(model, [*sizes, *flags, *address], env, is_tiny)
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                ["timeout", "-s", "KILL", str(lifetime), sys.executable, "-m", *line],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @abstractmethod
    def _line(self, model: str, flags: list[str], env: dict[str, str], is_tiny: bool) -> list[str]:
        """Return the server's module and its arguments, and add to `env` what it needs."""

    @abstractmethod
    def ask(self, prompt: list[int], tokens: int, salt: str) -> Reply:
        """Only requests with the same `salt` share KV. All go to the first replica."""

    @abstractmethod
    def _overwrite_if_idle(self) -> bool: ...

    def overwrite_device(self) -> None:
        """Evict all KV from the device, and overwrite its pages. The host tier keeps its own."""
        for _ in range(50):  # The last request's pages are in use for a step after its answer.
            if self._overwrite_if_idle():
                return
            time.sleep(0.2)
        raise TrialError("the idle server still has pages in use")

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._send("GET", "/health", None)[0] == 200:
                    return
            time.sleep(0.5)
        raise self._stopped("did not start")

    def _post(self, path: str, body: object = None) -> tuple[int, str]:
        try:
            status, answer = self._send("POST", path, json.dumps(body))
        except (OSError, http.client.HTTPException):
            raise self._stopped("has stopped") from None
        if status >= 500:
            raise self._stopped(f"answered {status} to {path}")
        return status, answer

    def _ask(self, path: str, body: object = None) -> Any:
        status, answer = self._post(path, body)
        if status != 200:
            raise TrialError(f"the server answered {status} to {path}: {answer[:500]}")
        return json.loads(answer or "null")

    def _send(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body, {**headers, "X-data-parallel-rank": "0"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def _stopped(self, what: str) -> TrialError:
        if time.monotonic() >= self._deadline:
            return TrialError("the check has not ended within --timeout, and may only need longer")
        errors = _ERROR.findall((self.folder / "log").read_text(errors="replace"))
        errors = [re.sub(r"\n.*[])] - ", "\n- ", error) for error in errors]
        # A server reports one failure in several processes, and hiradix's own error says most.
        ours = [error for error in errors if error.startswith("hiradix.")]
        causes = ours[:1] or list(dict.fromkeys(errors))[-3:]
        return TrialError("\n".join([f"the server {what}", *causes]))


class ServedVllm(Served):
    tiny_flags = "--gpu-memory-utilization 0.1 --max-num-seqs 8 --max-num-batched-tokens 256"

    def _line(self, model: str, flags: list[str], env: dict[str, str], is_tiny: bool) -> list[str]:
        env["VLLM_SERVER_DEV_MODE"] = "1"  # Only this mode has resets and calls of the workers.
        transfer = {
            "kv_connector": "HiradixConnector",
            "kv_connector_module_path": "hiradix.integrations.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"host_memory": "256MiB" if is_tiny else "8GiB"},
        }
        return [
            *("vllm.entrypoints.cli.main", "serve", model),
            *("--kv-transfer-config", json.dumps(transfer), *flags),
            *("--worker-extension-cls", "hiradix.integrations.vllm._trial.WorkerExtension"),
            "--enable-prompt-tokens-details",
        ]

    def ask(self, prompt: list[int], tokens: int, salt: str) -> Reply:
        sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": _TOP}
        body = {"prompt": prompt, "cache_salt": salt, "return_tokens_as_token_ids": True}
        answer = self._ask("/v1/completions", body | sampling)
        logprobs = answer["choices"][0]["logprobs"]

        def id_of(token: str) -> int:
            return int(token.removeprefix("token_id:"))

        return Reply(
            (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0),
            list(map(id_of, logprobs["tokens"])),
            [{id_of(token): p for token, p in top.items()} for top in logprobs["top_logprobs"]],
        )

    def _overwrite_if_idle(self) -> bool:
        if was_reset := self._ask("/reset_prefix_cache")["success"]:
            self._ask("/collective_rpc", {"method": "hiradix_overwrite"})
        return bool(was_reset)


class ServedSglang(Served):
    tiny_flags = """
        --hicache-size 1 --max-total-tokens 16384 --max-running-requests 4 --page-size 16
        --chunked-prefill-size 256 --max-mamba-cache-size 64
    """

    def _line(self, model: str, flags: list[str], env: dict[str, str], is_tiny: bool) -> list[str]:
        if is_tiny:  # torch's TCP store would listen on every interface.
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.folder}/store"
        return [
            *("sglang.launch_server", *flags, "--model-path", model, "--admin-api-key", self._key),
            *("--radix-cache-backend", "hiradix", "--enable-hierarchical-cache"),
        ]

    def ask(self, prompt: list[int], tokens: int, salt: str) -> Reply:
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "cache_salt": salt}
        logprobs = {"return_logprob": True, "top_logprobs_num": _TOP}
        answer = self._ask("/generate", {**body, **logprobs, "routed_dp_rank": 0})["meta_info"]
        return Reply(
            answer["cached_tokens"],
            [token for _, token, _ in answer["output_token_logprobs"]],
            [{token: p for p, token, _ in top} for top in answer["output_top_logprobs"]],
        )

    def _overwrite_if_idle(self) -> bool:
        """On trial, hiradix gives this endpoint that meaning."""
        return self._post("/hicache/storage-backend/clear")[0] == 200


SERVED: dict[str, type[Served]] = {"sglang": ServedSglang, "vllm": ServedVllm}
