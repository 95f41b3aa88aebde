"""Tenants and LoRA adapters under a real `vllm serve` with a tiny model, on the CPU or on a GPU."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save
from served import KEY, serve
from test_engine import SHAPES, text, tiny

pytestmark = pytest.mark.slow

A, B, HIT = text(0, 300), text(1, 300), 288
SIZES = "--block-size 32 --max-model-len 640 --max-num-seqs 4 --kv-cache-memory-bytes 67108864"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def start(request, tmp_path):
    cpu = request.param == "cpu"
    torch.manual_seed(0)
    model = tiny("gemma3_text", num_hidden_layers=6, **SHAPES["gemma3_text"])
    model.save_pretrained(tmp_path / "model")

    def start(flags=""):
        storage = {"url": str(tmp_path), "prefetch_timeout_base": 60}
        flags = f"{SIZES} --enforce-eager --dtype bfloat16 --api-key {KEY} {flags}"
        return serve(
            tmp_path,
            tmp_path / "log",
            {"host_memory": "64MiB", "storage": storage},
            flags.split(),
            cpu=cpu,
            VLLM_PLUGINS="hiradix,hiradix_rig" if cpu else "hiradix",
            VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
            VLLM_CPU_OMP_THREADS_BIND="nobind",
        )

    return start


def objects(folder):
    return {path.name for path in (folder / "hiradix" / "objects").rglob("*") if path.is_file()}


def test_a_tenant_is_deleted_from_a_busy_server(start, tmp_path):
    def delete(salt, **key):
        return server.send("POST", "/v1/hiradix/delete", {"cache_salt": salt}, **key)

    with start() as server, ThreadPoolExecutor() as pool:
        server.ask(A, cache_salt="kept")
        kept, first = objects(tmp_path), server.ask(A, cache_salt="gone")
        assert [delete("gone", key="other").status_code, delete("").status_code] == [401, 400]
        assert objects(tmp_path) > kept and server.ask(A, cache_salt="gone").device == HIT
        running = pool.submit(server.generate, B, 330, cache_salt="gone")
        while not (running.done() or server.metric("vllm:num_requests_running")):
            pass
        assert delete("gone").json() == {"deleted": True}
        assert running.result()["usage"]["completion_tokens"] == 330
        assert server.ask(A, cache_salt="kept").device == HIT and objects(tmp_path) == kept
        assert server.ask(A, cache_salt="gone") == first
        assert server.ask(B, cache_salt="gone")[:3] == (0, 0, 0)
        assert delete("gone").ok and objects(tmp_path) == kept


def write_adapter(folder, seed, alpha=8):
    draw, tensors = torch.Generator().manual_seed(seed), {}
    for layer in range(6):
        for name, shape in (("lora_A", (8, 128)), ("lora_B", (128, 8))):
            key = f"base_model.model.model.layers.{layer}.self_attn.v_proj.{name}.weight"
            tensors[key] = (0.3 * torch.randn(shape, generator=draw)).bfloat16()
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(save(tensors))
    config = {"r": 8, "lora_alpha": alpha, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def test_an_adapter_hits_by_its_content(start, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    write_adapter(a, 1)
    shutil.copytree(a, b)
    with start(f"--enable-lora --lora-modules a={a}") as server:
        cold, warm = (server.ask(A, model="a") for _ in range(2))
    assert (cold[:3], warm[:3]) == ((0, 0, 0), (HIT, 0, 0))
    write_adapter(a, 2)
    # There is room for one adapter, so `b` is read from its files again.
    with start(f"--enable-lora --lora-modules b={b} a={a}") as server:
        assert server.ask(A, model="b") == (0, 0, HIT, warm.logprobs)
        other = server.ask(A, model="a")
        assert other[:3] == (0, 0, 0) and other.logprobs != cold.logprobs
        write_adapter(b, 1, alpha=16)
        scaled = server.ask(A, model="b")
        assert scaled[:3] == (0, 0, 0) and scaled.logprobs != cold.logprobs
        write_adapter(b, 1)
        body = {"lora_name": "b", "lora_path": str(b), "load_inplace": True}
        server.call("POST", "/v1/load_lora_adapter", body)
        assert server.ask(A, model="b") == (0, 0, HIT, warm.logprobs)
