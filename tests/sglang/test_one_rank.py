"""One live server with a hybrid model, pages of 4, overlap scheduling and the canary raising."""

import json
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import cpu_server
import msgspec
import pytest
import zmq
from cpu_server import CHAT, TOLERANCE, Model, overwrite_device, prompt
from monitored import lacking
from prometheus_client.parser import text_string_to_metric_families

PAGE = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("one")


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder / "model")


@pytest.fixture(scope="module")
def running(model, folder):
    events = {"publisher": "zmq", "endpoint": f"ipc://{folder}/events"}
    flags = (
        f"--page-size {PAGE} --enable-hierarchical-cache --hicache-ratio 3 "
        f"--kv-events-config {json.dumps(events, separators=(',', ':'))}"
    )
    # Room for short answers only, so that long ones outgrow the pool.
    room = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "16"}
    with cpu_server.start(model, folder / "log", flags, **room) as server:
        yield server.wait_until_ready()


@pytest.fixture
def server(running):
    running.flush()
    return running


def test_conversations(server, model):
    cpu_server.require_conversations_work(server, model)


def test_cached_tokens_and_metrics_say_which_tier_served(server, model):
    before = server.metrics()
    cold, warm = server.generate(prompt(1), 4), server.generate(prompt(1), 4)
    overwrite_device(server)
    restored = server.generate(prompt(1), 4)
    assert [(r.device, r.host) for r in (cold, warm, restored)] == [(0, 0), (148, 0), (0, 148)]
    assert model.worst([cold, warm]) < TOLERANCE
    assert restored.logprobs == warm.logprobs

    server.flush()
    after = server.metrics()

    def added(name, **labels):
        return after(f"hiradix_{name}", **labels) - before(f"hiradix_{name}", **labels)

    assert added("hit_tokens_total", tier="device") == added("hit_tokens_total", tier="host") == 148
    assert added("miss_tokens_total", reason="unseen") == added("prompt_tokens_total") - 2 * 148
    # All FULL pages and one window, each with two layers' K and V and a tag.
    page_bytes = 4 * PAGE * 2 * 64 * 4 + 6 * 8
    pages = (148 + cpu_server.WINDOW) // PAGE
    assert added("copy_bytes_total", direction="restore") == pages * page_bytes
    assert added("copy_seconds_total", direction="restore") > 0
    device_bytes = after("hiradix_device_tokens") / PAGE * (page_bytes - 6 * 8)
    assert after("hiradix_host_bytes") == pytest.approx(3 * device_bytes, rel=1e-3)
    families = text_string_to_metric_families(server.call("GET", "/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert lacking(samples) == {"hiradix_device_states", "pp_rank"}  # Of the dashboard's series.


def test_the_next_turn_hits_generated_text(server, model):
    first = server.generate(prompt(2, 50), 200)  # Long enough to free its own old SWA pages.
    overwrite_device(server)
    second = server.generate(first.prompt + first.output + prompt(3, 9), 4)
    assert second.host == 248
    assert model.worst([first, second]) < TOLERANCE


def test_overflowing_the_host_is_counted_as_eviction(server, model):
    before = server.metrics()("hiradix_miss_tokens_total", reason="evicted")
    prompts = [prompt(seed, 300) for seed in range(14)]
    replies = [server.generate(tokens) for tokens in prompts + prompts[:3]]
    assert model.worst(replies) < TOLERANCE
    assert replies[-1].cached == 0
    server.flush()
    assert server.metrics()("hiradix_miss_tokens_total", reason="evicted") > before


def test_a_queued_request_keeps_its_prefix_on_the_device(server):
    """It is the oldest there, and the request ahead of it needs room."""
    for seed in range(3):
        server.generate(prompt(seed, 220))
    prompts = [prompt(3, 400), [*prompt(0, 220), 11]]
    body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    _, queued = server.call("POST", "/generate", body).json()
    assert queued["meta_info"]["cached_tokens_details"]["device"] == 220


def test_salts_and_extra_keys_never_share(server):
    keys = [{}, {"cache_salt": "x"}, {"extra_key": "x"}, {"cache_salt": "y"}]
    assert [server.generate(prompt(4), **key).cached for key in keys] == [0] * 4
    overwrite_device(server)
    assert [server.generate(prompt(4), **key).host for key in keys] == [148] * 4


def test_prompt_logprobs_limit_the_hit(server, model):
    server.generate(prompt(5))
    reply = server.generate(prompt(5), 2, logprob_start_len=70)
    assert reply.cached == 68
    assert model.error(reply) < TOLERANCE


def test_retracted_requests_resume_correctly(server, model):
    # Not with `ignore_eos`: SGLang admits such an answer only if all of it will fit.
    sampling = {"max_new_tokens": 300, "temperature": 0}

    def ask(seed):
        delay = 1 if seed % 4 == 3 else None
        return server.generate(prompt(10 + seed, 40), abort_after=delay, sampling_params=sampling)

    # Any three of these outgrow the pool, and the scheduler admits four.
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(8)))
    assert any(reply.retractions and not reply.aborted for reply in replies)
    assert model.worst(replies) < TOLERANCE


def test_kv_events_track_both_tiers(server, folder):
    from sglang.srt.disaggregation import kv_events
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.utils import get_storage_hash_str, hash_str_to_int64

    tiers = {"GPU": set(), "CPU_PINNED": set()}
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(f"ipc://{folder}/events")
        time.sleep(0.5)

        def where(hashes):
            """Follows the events as a router does, until they pause."""
            while socket.poll(1500):
                batch = socket.recv_multipart()[-1]
                for event in msgspec.msgpack.decode(batch, type=kv_events.KVEventBatch).events:
                    if isinstance(event, kv_events.AllBlocksCleared):
                        for blocks in tiers.values():
                            blocks.clear()
                    elif isinstance(event, kv_events.BlockStored):
                        assert event.parent_block_hash in {None}.union(*tiers.values())
                        assert tiers[event.medium].isdisjoint(event.block_hashes)
                        tiers[event.medium].update(event.block_hashes)
                    else:
                        assert tiers[event.medium].issuperset(event.block_hashes)
                        tiers[event.medium].difference_update(event.block_hashes)
            return [len(blocks & hashes) for blocks in tiers.values()]

        # The hashes that SGLang's own cache publishes for these tokens.
        stock = get_storage_hash_str(RadixKey(array("q", prompt(6)[:148])), None, PAGE)
        hashes = set(map(hash_str_to_int64, stock))
        server.generate(prompt(6))
        assert where(hashes) == [37, 37]
        overwrite_device(server)
        assert where(hashes) == [0, 37]
        CHAT.run(server, 10, 10)
        where(hashes)
        metric = server.metrics()
        assert len(tiers["GPU"]) * PAGE == metric(
            "hiradix_device_tokens", component="full", state="evictable"
        )
        server.flush()
        where(hashes)
        assert not any(tiers.values())


def test_admin_endpoints_do_not_stop_the_server(server):
    assert server.call("GET", "/server_info").ok
    assert server.call("POST", "/hicache/storage-backend/clear").status_code == 400  # It has none.
    assert server.call("GET", "/get_hicache_l3_cache_layout").ok
    assert server.generate(prompt(7)).output


def test_a_weight_update_empties_both_tiers(server, model, folder):
    def load(weights):
        body = {"model_path": str(weights.folder)}
        response = server.call("POST", "/update_weights_from_disk", body)
        assert response.ok, response.text

    other = Model(folder / "other", seed=1)
    server.generate(prompt(8))
    overwrite_device(server)
    server.generate(prompt(9))
    load(other)
    try:
        replies = [server.generate(prompt(seed), 4) for seed in (8, 9)]
    finally:
        load(model)
    assert [reply.cached for reply in replies] == [0, 0]
    assert other.worst(replies) < TOLERANCE
