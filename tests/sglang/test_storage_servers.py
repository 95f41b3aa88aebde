"""Live servers with storage, each with the canary raising."""

import json
import os
import re
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import cpu_server
import pytest
import requests
import stores
from cpu_server import TOLERANCE, Model, delete, overwrite_device, prompt

from hiradix import InvalidArgumentError, UnsupportedError
from hiradix._base.plans.objects import tag
from hiradix.integrations.sglang._storage_options import read_options

HOST = "--page-size 4 --enable-hierarchical-cache --hicache-ratio 3"
# Without a warm-up, SGLang may call its own port before it listens, and logs the refusal.
REFUSED_OWN_CALL = re.compile(
    r"post-warmup freeze_gc failed\n.*?^requests\.exceptions\.ConnectionError", re.S | re.M
)


def extra(folder=None, **options):
    """A busy machine must not make a request give up its fetch."""
    patient = {"prefetch_threshold": 32, "prefetch_timeout_base": 60}
    place = {"file_storage_path": str(folder)} if folder else {}
    return json.dumps(place | patient | options, separators=(",", ":"))


def file_flags(folder):
    return f"--hicache-storage-backend file --hicache-storage-backend-extra-config {extra(folder)}"


def attach(server, folder, backend="file", policy=None, **options):
    body = {
        "hicache_storage_backend": backend,
        "hicache_storage_backend_extra_config_json": extra(folder, **options),
        "hicache_storage_prefetch_policy": policy,
    }
    return server.call("PUT", "/hicache/storage-backend", body)


def reattach(server, folder, **options):
    server.flush()  # It waits for the writes.
    assert server.call("DELETE", "/hicache/storage-backend").ok
    assert (response := attach(server, folder, **options)).ok, response.text


def is_on(server):
    return bool(server.metrics()("hiradix_storage_on"))


def load(server, weights, **fields):
    body = {"model_path": str(weights.folder), **fields}
    assert (response := server.call("POST", "/update_weights_from_disk", body)).ok, response.text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder / "model")


@pytest.fixture(scope="module")
def pair(model, folder):
    """One has the flags. The other has the variable, and differs in all that is harmless."""
    store, options = folder / "store", f"{HOST} --hicache-storage-backend-extra-config {extra()}"
    flags = f"{options} --hicache-storage-backend file --file-storage-path {store}"
    other = f"{options} --max-total-tokens 700 --served-model-name other --context-length 500"
    moved = Model(folder / "moved")
    with (
        cpu_server.start(model, folder / "first", flags) as first,
        cpu_server.start(moved, folder / "second", other, HIRADIX_STORAGE=str(store)) as second,
    ):
        yield first.wait_until_ready(), second.wait_until_ready()


@pytest.fixture
def server(pair, folder):
    yield pair[0]
    reattach(pair[0], folder / "store", policy="timeout")


def require_second_hits_what_first_computed(first, second, model):
    cold, warm = first.generate(prompt(1), 24), first.generate(prompt(1), 4)
    first.flush()
    shared = second.generate(prompt(1), 4)
    assert [(r.device, r.host, r.storage) for r in (cold, warm, shared)] == [
        (0, 0, 0),
        (148, 0, 0),
        (0, 0, 148),
    ]
    assert shared.logprobs == warm.logprobs
    turn = second.generate(cold.prompt + cold.output + prompt(2, 50), 4)
    assert (turn.device, turn.storage) == (152, 0)  # The rest is less than the threshold.
    assert model.worst([cold, shared, turn]) < TOLERANCE


def test_a_second_server_hits_what_the_first_computed(pair, model):
    require_second_hits_what_first_computed(*pair, model)
    overwrite_device(pair[1])
    assert pair[1].generate(prompt(1)).host == 148
    pair[1].flush()
    metric = pair[1].metrics()
    assert metric("hiradix_hit_tokens_total", tier="storage") == 148
    assert metric("hiradix_storage_bytes_total", direction="read") > 0
    assert metric("hiradix_storage_errors_total") == metric("hiradix_storage_pending") == 0
    first, second = (re.search("with the fingerprint .*", s.read_log())[0] for s in pair)
    assert first == second and "(SGLang 1.0.1, weights " in first


def test_a_burst_of_ten_times_the_host_hits_and_is_read_once(server, model, tmp_path):
    def moved(direction):
        server.flush()
        return server.metrics()("hiradix_storage_bytes_total", direction=direction)

    reattach(server, tmp_path)
    host = server.metrics()("hiradix_host_bytes")
    written, read, prompts = moved("write"), moved("read"), []
    while server.metrics()("hiradix_storage_bytes_total", direction="write") - written < 10 * host:
        prompts.append(prompt(1000 + len(prompts), 301))
        server.generate(prompts[-1])
    written = moved("write") - written
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda tokens: server.generate(tokens, 2), prompts))
    assert [reply.storage for reply in replies] == [300] * len(prompts)
    assert moved("read") - read <= written
    assert model.worst(replies[::10]) < TOLERANCE


def test_a_flush_keeps_storage_and_a_clear_empties_it(server):
    server.generate(prompt(3))
    server.flush()
    assert server.generate(prompt(3), cache_salt="other").cached == 0
    assert server.generate(prompt(3)).storage == 148
    server.flush()
    assert server.call("POST", "/hicache/storage-backend/clear").ok
    assert server.generate(prompt(3)).cached == 0


def test_a_clear_that_fails_is_an_error_and_turns_storage_off(server, tmp_path):
    reattach(server, tmp_path)
    server.generate(prompt(3))
    server.flush()
    stuck = next((tmp_path / "hiradix" / "objects").iterdir())
    stuck.unlink()
    (stuck / "inside").mkdir(parents=True)  # Not even root can unlink a folder.
    assert server.call("POST", "/hicache/storage-backend/clear").status_code == 400
    assert not is_on(server)
    shutil.rmtree(stuck)
    assert server.call("POST", "/hicache/storage-backend/clear").ok
    assert is_on(server) and not list(stuck.parent.iterdir())


def objects_of(store, salt):
    return list((store / "hiradix" / "objects").glob(f"*{tag(salt)}????????"))


def test_a_tenant_is_deleted_from_a_busy_server(server, model, folder):
    cpu_server.require_tenant_is_deleted(server, model)
    server.flush()
    assert objects_of(folder / "store", "gone") and delete(server, "gone").ok
    assert not objects_of(folder / "store", "gone")
    assert server.generate(prompt("tenants"), cache_salt="kept").storage == 148
    assert "gone" not in server.read_log()


def wait_for_admission(server, before):
    while server.metrics()("hiradix_requests_total") == before:
        time.sleep(0.02)


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_running_or_queued_request_does_not_bring_its_tenant_back(server, model, mode):
    tokens, before = prompt(mode), server.metrics()("hiradix_requests_total")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.generate, tokens, 200, cache_salt=mode)
        wait_for_admission(server, before)
        assert server.call("POST", "/pause_generation", {"mode": mode}).ok
        try:
            assert delete(server, mode).ok and not running.done()
        finally:
            assert server.call("POST", "/continue_generation", {}).ok
    later = server.generate(tokens, 4, cache_salt=mode)
    assert later.cached == 0 and model.worst([running.result(), later]) < TOLERANCE


def test_a_retracted_request_looks_in_storage_again(server, model):
    server.generate(tokens := prompt("retracted"))
    server.flush()
    before = server.metrics()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.generate, tokens, 200)
        wait_for_admission(server, before("hiradix_requests_total"))
        assert server.call("POST", "/pause_generation", {"mode": "retract"}).ok
        try:
            first = server.metrics()("hiradix_storage_bytes_total", direction="read")
            load(server, model, flush_cache=False)  # Its prefix leaves memory while it waits.
        finally:
            assert server.call("POST", "/continue_generation", {}).ok
    assert running.result().retractions == 1 and model.error(running.result()) < TOLERANCE
    server.flush()
    once = first - before("hiradix_storage_bytes_total", direction="read")
    assert server.metrics()("hiradix_storage_bytes_total", direction="read") - first >= once > 0


def test_a_deletion_that_fails_says_why_and_bars_only_its_tenant_from_storage(server, tmp_path):
    reattach(server, tmp_path)
    for salt in ("stuck", "kept"):
        server.generate(prompt(3), cache_salt=salt)
    server.flush()
    (stuck := objects_of(tmp_path, "stuck")[0]).unlink()
    (stuck / "inside").mkdir(parents=True)
    response = delete(server, "stuck")
    assert response.status_code == 500 and f"{tmp_path}' has failed" in response.json()["error"]
    left = objects_of(tmp_path, "stuck")
    hits = [server.generate(prompt(3), cache_salt=salt).storage for salt in ("stuck", "kept")]
    server.flush()
    assert hits == [0, 148] and objects_of(tmp_path, "stuck") == left
    shutil.rmtree(stuck)
    assert delete(server, "stuck").ok and not objects_of(tmp_path, "stuck")
    server.generate(prompt(3), cache_salt="stuck")
    server.flush()
    assert server.generate(prompt(3), cache_salt="stuck").storage == 148


def test_a_deletion_needs_the_admin_key_and_a_salt(server):
    server.generate(prompt(3), cache_salt="safe")
    with requests.Session() as session:
        session.trust_env = False
        anonymous = session.post(f"{server.url}/hiradix/delete", json={"cache_salt": "safe"})
    assert anonymous.status_code == 401
    salts = ("", None, ["safe"], "\ud800")
    for body in (
        None,
        {},
        {"cache_salt": "safe", "adapter": "a"},
        *({"cache_salt": s} for s in salts),
    ):
        response = server.call("POST", "/hiradix/delete", body)
        assert response.status_code == 400 and "cache_salt" in response.json()["error"]
    assert server.generate(prompt(3), cache_salt="safe").cached == 148


def test_detach_and_attach(server, folder):
    server.generate(prompt(4))
    server.flush()
    assert "detach it first" in attach(server, folder, "mooncake").text
    assert server.call("DELETE", "/hicache/storage-backend").ok
    assert server.generate(prompt(4)).cached == 0
    server.flush()
    assert "no storage backend 'nixl'" in attach(server, folder, "nixl").text
    assert "cannot be used" in attach(server, folder / "first").text
    assert attach(server, folder / "store", extra_backend_tag="other").ok
    assert server.generate(prompt(4)).cached == 0
    reattach(server, folder / "store")
    assert server.generate(prompt(4)).storage == 148


@contextmanager
def hanging_reads(store):
    """A reader that opens a pipe waits for its writer."""
    files = [file for file in (store / "hiradix" / "objects").iterdir() if file.stat().st_size > 80]
    for file in files:
        file.unlink()
        os.mkfifo(file)
    try:
        yield
    finally:
        for file in files:
            pipe = os.open(file, os.O_RDWR)
            file.unlink()
            os.close(pipe)


@pytest.mark.parametrize("policy", ["best_effort", "timeout", "wait_complete"])
def test_how_long_a_request_waits_for_a_read_that_hangs(server, model, tmp_path, policy):
    reattach(
        server, tmp_path, policy=policy, prefetch_timeout_base=2 if policy == "timeout" else 60
    )
    server.generate(prompt(5))
    server.flush()
    errors = server.metrics()("hiradix_storage_errors_total")
    with hanging_reads(tmp_path):
        reply = server.generate(prompt(5), 4)
        assert reply.cached == 0 and model.error(reply) < TOLERANCE
        # The read is given up after 10 s, and only one policy waits for that.
        gave_up = server.metrics()("hiradix_storage_errors_total") > errors
        assert gave_up == (policy == "wait_complete")
        assert policy == "best_effort" or reply.seconds > 2


def test_aborts_during_a_prefetch_free_everything(server, tmp_path):
    reattach(server, tmp_path, policy="wait_complete")
    server.generate(prompt(6))
    server.flush()
    with hanging_reads(tmp_path), ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda n: server.generate([*prompt(6), n], abort_after=1), (20, 21, 22))
        assert all(reply.aborted for reply in replies)
    server.flush()
    metric = server.metrics()
    assert metric("hiradix_host_bytes", state="held") == metric("hiradix_storage_pending") == 0


def test_max_size_is_the_folders_budget(server, tmp_path):
    reattach(server, tmp_path, max_size="3Mi")
    with closing(sqlite3.connect(tmp_path / "hiradix" / "ledger.sqlite")) as ledger:
        assert ledger.execute("SELECT budget FROM totals").fetchone() == (3 << 20,)


def require_each_weights_get_their_own_kv(
    server, model, other, tokens, flush=True, pipeline=False, **fields
):
    def ask():
        reply = server.generate(tokens, 4, **fields)
        server.flush()
        return reply

    ask()
    server.generate(tokens, **fields)  # So that memory has it too.
    if pipeline:  # SGLang drops a batch one step after its reply, and refuses to flush until then.
        assert server.call("GET", "/server_info").ok
    load(server, other, flush_cache=flush)
    try:
        replies = [ask(), ask()]
    finally:
        load(server, model)
    assert [reply.cached for reply in replies] == [0, 148] and other.worst(replies) < TOLERANCE
    again = ask()
    assert again.storage == 148 and model.error(again) < TOLERANCE and is_on(server)


@pytest.mark.parametrize("flush", [True, False])
def test_storage_follows_a_weight_update(server, model, folder, flush):
    other = Model(folder / "other", seed=1)
    require_each_weights_get_their_own_kv(server, model, other, prompt(f"weights {flush}"), flush)


def test_an_update_that_is_rejected_keeps_storage(server, tmp_path):
    server.generate(prompt(7))
    server.flush()
    assert not server.call("POST", "/update_weights_from_disk", {"model_path": str(tmp_path)}).ok
    assert is_on(server) and server.generate(prompt(7)).storage == 148


def test_nothing_is_served_or_stored_while_an_update_is_open(server):
    server.generate(prompt(8))
    server.flush()
    server.generate(prompt(8))
    assert server.call("POST", "/begin_weight_update", {}).ok
    try:
        assert not is_on(server)
        assert [server.generate(prompt(seed)).cached for seed in (8, 9, 9)] == [0, 0, 0]
    finally:
        assert server.call("POST", "/end_weight_update", {}).ok
    assert [server.generate(prompt(seed)).cached for seed in (8, 9)] == [148, 0]


def test_what_a_paused_request_computes_after_an_update_is_never_hit(server, model, folder):
    other, tokens = Model(folder / "other", seed=1), prompt("paused")
    with ThreadPoolExecutor(1) as pool:
        before = server.metrics()("hiradix_requests_total")
        running = pool.submit(server.generate, tokens, 200)
        wait_for_admission(server, before)
        assert server.call("POST", "/pause_generation", {"mode": "in_place"}).ok
        try:
            assert not running.done()
            load(server, other, flush_cache=False)
            assert server.call("POST", "/continue_generation", {}).ok
            later = server.generate(tokens + running.result().output, 4)
        finally:
            server.flush()
            load(server, model)
    assert later.cached == 0 and other.error(later) < TOLERANCE


def require_conversations_come_from_storage(first, second, model, count):
    """Under concurrent traffic an aborted request may take a conversation's storage hit, and its
    reply reports none. So hits are counted in full while the turns are asked one at a time."""
    replies = cpu_server.CHAT.run(first, count, count)
    first.flush()
    alone = [second.generate(reply.prompt, 1) for reply in replies if not reply.aborted]
    second.flush()
    together = cpu_server.CHAT.run(second, count, count)
    second.flush()
    assert model.worst(replies + alone + together) < TOLERANCE
    assert sum(reply.storage > 0 for reply in alone) >= count
    assert sum(reply.storage > 0 for reply in together) >= count / 2


def test_conversations_that_another_server_has_had(pair, model):
    """Last, because the servers then store their windows a little before a prompt's end."""
    require_conversations_come_from_storage(*pair, model, 6)
    assert pair[1].metrics()("hiradix_host_bytes", state="held") == 0


RANKS = {
    "identical ranks": pytest.param(
        "--tp-size 2", {"num_key_value_heads": 1}, marks=pytest.mark.slow
    ),
    "a pipeline": ("--pp-size 2", {"num_hidden_layers": 4}),
}


@pytest.mark.parametrize(("flags", "shape"), RANKS.values(), ids=RANKS)
def test_ranks_agree_on_storage_and_finish_their_writes_at_shutdown(flags, shape, tmp_path):
    model = Model(tmp_path / "model", "llama", **shape)
    flags += f" --page-size 4 --hicache-size 0 --hicache-ratio 2 {file_flags(tmp_path)}"
    env = {"RIG_LATE_RANK": "1", **cpu_server.one_core_each(2)}
    with cpu_server.start_with("ranks", model, tmp_path / "log", flags, **env) as server:
        require_conversations_come_from_storage(server.wait_until_ready(), server, model, 4)
        other = Model(tmp_path / "other", "llama", seed=1, **shape)
        pipeline = flags.startswith("--pp-size")
        require_each_weights_get_their_own_kv(server, model, other, prompt(2), pipeline=pipeline)
        cpu_server.require_tenant_is_deleted(server, model)
        assert delete(server, "gone").ok and not objects_of(tmp_path, "gone")
        assert server.metrics()("hiradix_storage_errors_total") == 0
        before = set((tmp_path / "hiradix" / "objects").iterdir())
        server.generate(prompt(1))
        server.shut_down()
    # One copy of its only object, or one for each stage.
    added = set((tmp_path / "hiradix" / "objects").iterdir()) - before
    assert len(added) == 1 + pipeline
    assert "Traceback" not in REFUSED_OWN_CALL.sub("", server.log.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("control", ["", "--enable-dp-attention-local-control-broadcast"])
def test_storage_follows_a_weight_update_under_dp_attention(control, tmp_path):
    model, other = (Model(tmp_path / str(seed), "qwen3", seed=seed) for seed in (0, 1))
    flags = f"{HOST} {file_flags(tmp_path)} --hicache-size 0 --tp-size 2 --attn-dp-size 2 {control}"
    flags += " --chunked-prefill-size 128 --max-running-requests 8"
    env = cpu_server.one_core_each(2)
    with cpu_server.start_with("ranks", model, tmp_path / "log", flags, **env) as server:
        server.wait_until_ready()
        for rank in (0, 1):
            require_each_weights_get_their_own_kv(
                server, model, other, prompt(rank), routed_dp_rank=rank
            )
        cpu_server.require_tenant_is_deleted(server, model, ranks=(0, 1))
        assert delete(server, "gone").ok and not objects_of(tmp_path, "gone")


@pytest.mark.stores
@pytest.mark.parametrize("kind", [pytest.param("valkey", marks=pytest.mark.slow), "mooncake"])
def test_two_servers_share_a_remote_store(kind, model, tmp_path):
    with getattr(stores, kind)() as daemon:
        flags = f"{HOST} --hicache-storage-backend-extra-config {extra()}"
        ours, env = flags, {"HIRADIX_STORAGE": daemon.url}
        if kind == "mooncake":  # As SGLang's own cache is told of it.
            master = {"master_server_address": f"127.0.0.1:{daemon.port}", "protocol": "tcp"}
            config = extra(**master, local_hostname="127.0.0.1", global_segment_size=64 << 20)
            ours = f"{HOST} --hicache-storage-backend mooncake "
            ours += f"--hicache-storage-backend-extra-config {config}"
        with (
            cpu_server.start(model, tmp_path / "a", ours, **env if ours == flags else {}) as first,
            cpu_server.start(model, tmp_path / "b", flags, **env) as second,
        ):
            servers = first.wait_until_ready(), second.wait_until_ready()
            require_second_hits_what_first_computed(*servers, model)
    assert "s3cr" not in first.log.read_text() + second.log.read_text()


@pytest.mark.parametrize(
    ("backend", "config", "error", "cause"),
    [
        ("hf3fs", None, UnsupportedError, "no storage backend 'hf3fs'"),
        ("file", "{", InvalidArgumentError, "configuration is wrong"),
        ("file", "[]", InvalidArgumentError, "configuration is wrong"),
        ("file", "@/no/such/file.json", InvalidArgumentError, "No such file"),
        ("file", '{"max_size": "lots"}', InvalidArgumentError, "max_size"),
        ("file", '{"prefetch_timeout_base": -1}', InvalidArgumentError, "prefetch_timeout_base"),
        ("mooncake", None, InvalidArgumentError, "MOONCAKE_MASTER"),
    ],
)
def test_a_bad_configuration_is_named(backend, config, error, cause):
    with pytest.raises(error, match=cause):
        read_options(backend, config)
