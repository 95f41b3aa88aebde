"""Live servers in the other shapes, the control, and a refusal."""

import cpu_server
import pytest
from cpu_server import TOLERANCE, Model, overwrite_device, prompt
from sglang_server import ServerStopped

HOST = "--enable-hierarchical-cache --hicache-size 1"


def test_conversations_on_two_ranks_with_pages_of_one(tmp_path):
    model = Model(tmp_path / "model")
    flags, binding = f"--tp-size 2 {HOST}", cpu_server.one_core_each(2)
    with cpu_server.start(model, tmp_path / "log", flags, **binding) as server:
        cpu_server.require_conversations_work(server.wait_until_ready(), model)
        metric = server.metrics()
    hits = [metric("hiradix_hit_tokens_total", tier="host", tp_rank=rank) for rank in "01"]
    assert hits[0] == hits[1] > 0
    assert metric("hiradix_host_bytes", tp_rank="1") == pytest.approx(1e9, rel=1e-6)


def test_a_wrong_translation_fails_both_checks(tmp_path):
    model = Model(tmp_path / "model")
    fault = {"RIG_FAULT": "translation", "HIRADIX_VERIFY": "log"}
    with cpu_server.start(model, tmp_path / "log", f"--page-size 4 {HOST}", **fault) as server:
        cold = server.wait_until_ready().generate(prompt(1), 8)
        overwrite_device(server)
        wrong, again = server.generate(prompt(1), 8), server.generate(prompt(1), 8)
        server.flush()
        assert server.metrics()("hiradix_canary_violations_total") > 0
    assert model.error(cold) < TOLERANCE
    assert wrong.host > 0
    assert model.error(wrong) > 10 * TOLERANCE
    assert "the wrong page is mapped: component 'swa'" in server.log.read_text()
    assert again.cached <= wrong.cached - cpu_server.WINDOW  # The bad pages are gone.


def test_plain_attention_with_lora_and_no_host_tier(tmp_path):
    model, adapted = (Model(tmp_path / name, "llama") for name in ("model", "adapted"))
    adapted.add_lora(tmp_path / "lora")
    flags = (
        "--page-size 16 --disable-overlap-schedule --schedule-policy lpm "
        f"--lora-paths mine={tmp_path}/lora --lora-backend torch_native"
    )
    with cpu_server.start(model, tmp_path / "log", flags, RIG_FEATURES="pinning") as server:
        server.wait_until_ready()
        plain, tuned, plain_hit, tuned_hit = (
            server.generate(prompt(1), 4, lora_path=name) for name in (None, "mine") * 2
        )
        replies = cpu_server.CHAT.run(server, 10, 10)
        cpu_server.require_tenant_is_deleted(server, model)
    assert [reply.device for reply in (plain, tuned, plain_hit, tuned_hit)] == [0, 0, 144, 144]
    assert adapted.worst([tuned, tuned_hit]) < TOLERANCE < model.error(tuned)
    assert model.worst([plain, plain_hit, *replies]) < TOLERANCE
    assert not any(reply.host for reply in replies)


def test_a_refusal_stops_the_server(tmp_path):
    flags = f"{HOST} --hicache-storage-backend nixl"
    with (
        cpu_server.start(Model(tmp_path / "model"), tmp_path / "log", flags) as server,
        pytest.raises(ServerStopped),
    ):
        server.wait_until_ready()
    assert "hiradix has no storage backend 'nixl'" in server.log.read_text()
    assert "Load weight begin" not in server.log.read_text()
