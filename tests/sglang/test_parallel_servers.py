"""Live servers that share their work. Of two ranks, one has copies that end late."""

import itertools
import re

import cpu_server
import pytest
from cpu_server import TOLERANCE, Model, overwrite_device, prompt


def start(model, folder, flags, late=1, ranks=2, **env):
    env |= {"RIG_LATE_RANK": str(late), **cpu_server.one_core_each(ranks)}
    return cpu_server.start_with("ranks", model, folder / "log", f"--page-size 4 {flags}", **env)


@pytest.mark.parametrize("late", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_pipeline_with_unequal_stages_and_a_host_that_overflows(late, tmp_path):
    model = Model(tmp_path / "model", "llama", num_hidden_layers=4)
    flags = "--pp-size 2 --hicache-size 0 --hicache-ratio 1.5"
    with start(model, tmp_path, flags, late, SGLANG_PP_LAYER_PARTITION="1,3") as server:
        cpu_server.require_conversations_work(server.wait_until_ready(), model)
        metric = server.metrics()
    for name in ("hiradix_hit_tokens_total", "hiradix_evicted_pages_total"):
        first, second = (metric(name, tier="host", pp_rank=rank) for rank in "01")
        assert first == second > 0


IDENTICAL = {
    "one KV head": ("llama", {"num_key_value_heads": 1}, 1),
    "a pipeline": pytest.param(
        "llama", {"num_key_value_heads": 1, "num_hidden_layers": 4}, 2, marks=pytest.mark.slow
    ),
}


@pytest.mark.parametrize(("kind", "shape", "stages"), IDENTICAL.values(), ids=IDENTICAL)
def test_identical_ranks_share_a_host_tier(kind, shape, stages, tmp_path):
    model = Model(tmp_path / "model", kind, **shape)
    flags = f"--tp-size 2 --pp-size {stages} --hicache-size 0 --hicache-ratio 0.6"
    with start(model, tmp_path, flags, ranks=2 * stages) as server:
        cpu_server.require_conversations_work(server.wait_until_ready(), model)
        assert server.metrics()("hiradix_evicted_pages_total", tier="host") > 0
    (tokens,) = set(
        re.findall(r"2 identical ranks share, holds up to (\S+)", server.log.read_text())
    )
    # The canary's tags take the rest.
    assert 1.8 < int(tokens.replace(",", "")) / (0.6 * cpu_server.DEVICE_TOKENS) <= 2


def test_dp_attention_gives_each_rank_its_own_tree(tmp_path):
    model = Model(tmp_path / "model", "qwen3")
    flags = "--tp-size 2 --attn-dp-size 2 --chunked-prefill-size 128 --max-running-requests 8"
    with start(model, tmp_path, flags) as server:
        server.wait_until_ready()
        replies = [server.generate(prompt(1), 4, routed_dp_rank=rank) for rank in (0, 1, 1)]
        overwrite_device(server, routed_dp_rank=1)
        replies += [server.generate(prompt(1), 4, routed_dp_rank=rank) for rank in (0, 1)]
        chats = cpu_server.CHAT.run(server, 10, 10)
        cpu_server.require_tenant_is_deleted(server, model, ranks=(0, 1))
        server.flush()
        metric = server.metrics()
    hits = [(reply.device, reply.host) for reply in replies]
    assert hits == [(0, 0), (0, 0), (148, 0), (148, 0), (0, 148)]
    assert model.worst(replies + chats) < TOLERANCE
    assert metric("hiradix_hit_tokens_total", tier="host", dp_rank="1") >= 148
    assert metric("hiradix_device_tokens") == metric("hiradix_device_tokens", state="free")


def test_decode_context_parallelism(tmp_path):
    model = Model(tmp_path / "model", "llama", num_key_value_heads=1)
    flags = f"--tp-size 2 --dcp-size 2 --max-total-tokens {cpu_server.DEVICE_TOKENS // 2}"
    with start(model, tmp_path, flags) as server:
        replies = cpu_server.require_conversations_work(server.wait_until_ready(), model)
    assert {reply.cached % 8 for reply in replies} == {0}  # A page has 4 tokens on each rank.


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_prefill_context_parallelism(replicas, tmp_path):
    """Under DP attention, the group that SGLang gives a cache leaves the other half out."""
    model = Model(tmp_path / "model", "qwen3", num_attention_heads=4, num_key_value_heads=4)
    flags = (
        f"--tp-size {2 * replicas} --attn-dp-size {replicas} --attn-cp-size 2 --enable-prefill-cp "
        f"--cp-strategy zigzag --chunked-prefill-size {64 * replicas} "
        f"--max-running-requests {4 * replicas} --mem-fraction-static 0.9"
    )
    with start(model, tmp_path, flags, ranks=2 * replicas) as server:
        cpu_server.require_conversations_work(server.wait_until_ready(), model)
    assert "the rig has split a prefill" in server.log.read_text()


@pytest.mark.slow
def test_the_prefill_side_of_disaggregation(tmp_path):
    """The rig's transfer engine moves no KV, so the first token's log-probability must do."""
    model = Model(tmp_path / "model")
    flags = (
        "--page-size 4 --enable-hierarchical-cache --hicache-size 1 "
        "--disaggregation-mode prefill --disaggregation-transfer-backend nixl"
    )
    rooms = itertools.count()
    with cpu_server.start(model, tmp_path / "log", flags, RIG_FEATURES="disaggregation") as server:
        server.wait_until_ready()
        replies = [
            server.generate(prompt(seed), bootstrap_host="127.0.0.1", bootstrap_room=next(rooms))
            for seed in (1, 1, 2, 3, 4, 5, 6, 7, 1)
        ]
        server.flush()
        metric = server.metrics()
    assert (replies[1].device, replies[-1].host) == (148, 148)
    assert model.worst(replies) < TOLERANCE
    assert metric("hiradix_device_tokens") == metric("hiradix_device_tokens", state="free")
