"""DeepSeek-V4, drafts and recurrent state in live GPU servers, with graphs, overlap and canary."""

import random
import time

import pytest
import sglang_v4
import torch
from cpu_server import CHAIN, VOCABULARY, Model, prompt
from sglang_server import HIRADIX, Chat, Server, ServerStopped
from state_models import StateModel
from switches import Switches

pytestmark = pytest.mark.gpu

# Long enough that V4's indexer chooses, and so little more that the last window is the hit's.
HIT, PROMPT, ANSWER = 2560, 2574, 8
ANSWERS = 2  # With so few, a random draft is often right.
SOAK_SECONDS, STATES = 120, 48
_SMALL = "--attention-backend triton --page-size 64 --dtype bfloat16"
_QWEN = f"{_SMALL} --max-mamba-cache-size {STATES} --mamba-track-interval 64"
OPTIONS = {
    "v4": sglang_v4.FLAGS,
    "v4-dspark": f"{sglang_v4.FLAGS} {sglang_v4.DSPARK}",
    "v4-mtp": f"{sglang_v4.FLAGS} --speculative-algorithm EAGLE {CHAIN}",
    "llama-eagle3": f"{_SMALL} {CHAIN}",
    "qwen": _QWEN,
    "qwen-mtp": f"{_QWEN} --speculative-algorithm NEXTN {CHAIN}",
}
COMMON = (
    "--context-length 4096 --max-running-requests 8 --max-total-tokens 16384 "
    "--swa-full-tokens-ratio 0.75 --chunked-prefill-size 1024 --mem-fraction-static 0.97 "
    "--cuda-graph-bs-decode 1 4 8 --disable-prefill-cuda-graph --enable-metrics "
    f"--enable-hierarchical-cache --hicache-ratio 2 --kv-canary raise {HIRADIX}"
)
RETRACT_OFTEN = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "37"}


class Deployment:
    def __init__(self, name, server, folder):
        self.server, self.switches = server, Switches(folder)
        self.has_state = name.startswith("qwen")
        self.has_draft = name not in ("v4", "qwen")
        self.rarest_buffer = {"v4": "state", "qwen": "temporal"}.get(name, "draft")

    def ask(self, tokens):
        return self.switches.with_draft_output(self.server, tokens, ANSWER)

    def device_hit_then_eviction(self, tokens):
        self.server.flush()
        self.ask(tokens)
        reply, draft = self.ask(tokens)
        assert (reply.device, len(reply.logprobs)) == (HIT, ANSWER)
        assert (draft is not None) == self.has_draft
        for _ in range(7):
            self.server.generate(prompt(random.random(), PROMPT))
        for _ in range(STATES if self.has_state else 0):
            self.server.generate(prompt(random.random(), 70))
        return reply, draft


def save_model(name, folder):
    """Returns its server's flags."""
    flags = f"{COMMON} {OPTIONS[name]}"
    if name == "llama-eagle3":
        shape = {"num_hidden_layers": 4, "max_position_embeddings": 4096}
        model = Model(folder / "model", "llama", answers=ANSWERS, **shape)
        model.save_draft(folder / "draft", "EAGLE3")
        flags += f" --speculative-algorithm EAGLE3 --speculative-draft-model-path {folder}/draft"
    elif name.startswith("qwen"):
        shape = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        model = StateModel(folder / "model", answers=ANSWERS, max_position_embeddings=4096, **shape)
        model.add_mtp()
    else:
        sglang_v4.save_v4(folder / "model", "MTP" if name == "v4-mtp" else "DSPARK", ANSWERS)
    return flags


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in OPTIONS],
)
def deployment(request, tmp_path_factory):
    name = request.param
    flags = save_model(name, folder := tmp_path_factory.mktemp(name))
    env = sglang_v4.environment("gpu switches") | RETRACT_OFTEN | {"RIG_SWITCHES": str(folder)}
    with Server(folder / "model", flags, folder / "server.log", env, 1200) as server:
        yield Deployment(name, server.wait_until_ready(), folder)


@pytest.mark.parametrize("name", ["v4-dspark", "qwen-mtp"])
def test_a_second_servers_storage_hit_equals_the_firsts_device_hit(name, tmp_path):
    flags = f"{save_model(name, tmp_path)} --hicache-storage-prefetch-policy wait_complete"
    env = sglang_v4.environment("gpu switches") | {"RIG_SWITCHES": str(tmp_path)}
    env["HIRADIX_STORAGE"], tokens = str(tmp_path), prompt(1, PROMPT)
    with (
        Server(tmp_path / "model", flags, tmp_path / "first.log", env, 900) as one,
        Server(tmp_path / "model", flags, tmp_path / "second.log", env, 900) as other,
    ):
        first, second = (Deployment(name, s.wait_until_ready(), tmp_path) for s in (one, other))
        first.ask(tokens)
        device, device_draft = first.ask(tokens)
        one.flush()
        stored, stored_draft = second.ask(tokens)
    assert device.device == stored.storage == HIT
    assert (stored.output, stored.logprobs) == (device.output, device.logprobs)
    assert torch.equal(stored_draft, device_draft)


@pytest.mark.parametrize("switch", ["none", "race"])
def test_a_host_hit_equals_a_device_hit(deployment, switch):
    device, device_draft = deployment.device_hit_then_eviction(tokens := prompt(1, PROMPT))
    with deployment.switches.on(switch):
        host, host_draft = deployment.ask(tokens)
    assert host.host > 0 and host.cached == HIT
    assert (host.output, host.logprobs) == (device.output, device.logprobs)
    assert not deployment.has_draft or torch.equal(host_draft, device_draft)


def test_a_restore_that_leaves_a_buffer_out_fails_the_comparison(deployment):
    switches = deployment.switches
    device, device_draft = deployment.device_hit_then_eviction(tokens := prompt(2, PROMPT))
    with switches.on("race"), switches.on("leave_out", deployment.rarest_buffer):
        host, host_draft = deployment.ask(tokens)
    if deployment.has_draft:
        assert not torch.equal(host_draft, device_draft)
    else:
        assert host.logprobs != device.logprobs


def test_conversations_with_aborts_and_retraction(deployment):
    server = deployment.server
    server.flush()
    before = server.metrics()
    chat = Chat(VOCABULARY, 300, (1000, 2500), (20, 200), (8, 48), turns=4, abort_within=1.0)
    replies = chat.run(server, 16, 8, seconds=SOAK_SECONDS, logprobs=False)
    time.sleep(1.5)  # When idle, SGLang stops unless its free pages and the tree's add up.
    server.flush()
    metric, evicted = server.metrics(), "hiradix_evicted_pages_total"
    counts = {
        "requests": len(replies),
        "aborted": sum(reply.aborted for reply in replies),
        "retracted": sum(reply.retractions > 0 for reply in replies),
        "host hits": sum(reply.host > 0 for reply in replies),
        "pages evicted from the host": metric(evicted, tier="host") - before(evicted, tier="host"),
    }
    if deployment.has_draft:
        counts["with accepted drafts"] = sum(
            0 < reply.verifications < len(reply.output) - 1 for reply in replies
        )
    print(counts)
    assert all(counts.values())
    assert metric("hiradix_failed_copies_total") == 0
    assert metric("hiradix_canary_violations_total") == 0
    states = ["hiradix_device_states"] * deployment.has_state
    for name in ("hiradix_device_tokens", "hiradix_host_bytes", *states):
        assert metric(name) == metric(name, state="free")
    log = server.read_log()
    assert "with the cuda copy engine" in log and "cuda graph: True" in log


def test_the_canary_stops_the_server_when_a_buffer_is_left_out(deployment):
    deployment.device_hit_then_eviction(tokens := prompt(3, PROMPT))
    name = deployment.rarest_buffer
    stopped = pytest.raises(ServerStopped, match=f"buffer '[^']*{name}")
    with deployment.switches.on("leave_out", name), stopped:
        deployment.server.generate(tokens)
