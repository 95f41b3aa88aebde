"""KV events and metrics, as a router and a scrape get them."""

import time

import msgspec
import pytest
from deployments import DEPLOYMENTS
from fake_lora import adapter
from monitored import lacking
from prometheus_client import REGISTRY
from scheduled import BLOCK_BYTES, HYBRID, WINDOW, Engine, StoringEngine, layer, traffic
from support import prompt
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorLogging,
    KVConnectorProm,
)
from vllm.lora.request import LoRARequest

A = prompt(1, 300)


class Router:
    """For each medium, what the events say of each block of the FULL groups."""

    def __init__(self, engine):
        self.blocks, self.left_the_gpu = {"GPU": {}, "CPU": {}}, set()
        engine.scheduler.kv_event_publisher = self

    def publish(self, batch):
        for event in msgspec.msgpack.decode(
            msgspec.msgpack.encode(batch), type=KVEventBatch
        ).events:
            if isinstance(event, BlockRemoved) and event.medium == "CPU":
                for hash_ in event.block_hashes:
                    del self.blocks["CPU"][hash_]
            elif isinstance(event, BlockRemoved):
                self.left_the_gpu.update(event.block_hashes)
            elif isinstance(event, BlockStored) and event.kv_cache_spec_sliding_window is None:
                self._store(event)

    def _store(self, event):
        size, parents = event.block_size, [event.parent_block_hash, *event.block_hashes]
        for i, hash_ in enumerate(event.block_hashes):
            assert event.medium == "GPU" or hash_ not in self.blocks["CPU"]
            self.blocks[event.medium][hash_] = (
                (parents[i], event.token_ids[i * size : (i + 1) * size], event.extra_keys[i]),
                event.lookahead_token_ids and event.lookahead_token_ids[i],
                (event.lora_id, event.lora_name, event.group_idx, event.kv_cache_spec_kind),
            )


MODELS = {
    "hybrid": (HYBRID, {}),
    "two blocks to a page": ([layer(WINDOW, num_kv_heads=2), layer(None)], {}),
    "EAGLE with a window": DEPLOYMENTS["EAGLE with a window"],
    "context parallelism": DEPLOYMENTS["context parallelism"],
}


@pytest.mark.parametrize("model", MODELS)
def test_host_blocks_are_announced_as_vllm_announces_its_own(model):
    layers, options = MODELS[model]
    engine = Engine(layers, events=True, **options)
    router = Router(engine)
    engine.serve(A, cache_salt="x", media={3: "x", 160: "y"})
    engine.serve(A, lora_request=LoRARequest("x", 1, "one"))
    engine.serve(A[:100] + prompt(2, 200), lora_request=LoRARequest("x", 1, "one"))
    assert router.blocks["CPU"] == router.blocks["GPU"] != {}
    assert engine.scheduler.reset_connector_cache()
    engine.step()
    engine.pause()
    assert router.blocks["CPU"] == {}


def test_a_router_knows_the_host_tier_after_random_traffic():
    engine = Engine(events=True, blocks=100, chunk=64, pack=True, host_memory=180 * BLOCK_BYTES)
    router = Router(engine)
    traffic(engine, seed=3, steps=500)
    nodes, pages = list(engine.planner.radix.roots.values()), 0
    while nodes:
        node = nodes.pop()
        nodes += node.children.values()
        pages += node.pages * bool(node.parent and node.parts[0].host is not None)
    assert len(router.blocks["CPU"]) == pages > 0
    assert all(
        router.blocks["GPU"].get(h, said) == said for h, said in router.blocks["CPU"].items()
    )


def test_the_series_reach_prometheus_and_the_log():
    engine, lines = Engine(), []
    engine.serve(A)
    engine.serve(A)
    engine.host_hit(A)
    config, labels = engine.scheduler.vllm_config, {"model_name": 'a "model"\n', "engine": "0"}
    for _ in range(2):  # A second engine in one process must not collide with the first.
        series = KVConnectorProm(config, list(labels), {0: list(labels.values())})
    log = KVConnectorLogging(config.kv_transfer_config)
    for output in engine.outputs:
        if sent := output.scheduler_stats.kv_connector_stats:
            for reader in (series, log):
                reader.observe(msgspec.msgpack.decode(msgspec.msgpack.encode(sent)))

    def value(name, **more):
        return REGISTRY.get_sample_value(f"hiradix_{name}", labels | more)

    assert (value("requests_total"), value("prompt_tokens_total")) == (3, 900)
    assert [value("hit_tokens_total", tier=tier) for tier in ("device", "host")] == [288, 288]
    assert value("miss_tokens_total", reason="unseen") == 900 - 2 * 288
    assert value("copy_bytes_total", direction="restore") == 26 * BLOCK_BYTES
    assert value("host_bytes", state="evictable") == 3 * 18 * BLOCK_BYTES
    assert value("copies_in_flight") == 0
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    unfed = {"hiradix_device_tokens", "hiradix_device_states", "tp_rank", "pp_rank"}
    assert lacking(samples) == unfed  # Of the dashboard's series.
    log.log(lambda *words: lines.append(words[1]))
    assert "hit_host=288" in lines[0] and "requests=3" in lines[0]
    assert engine.scheduler.connector.get_kv_connector_stats() is None


@pytest.mark.parametrize("abort", [False, True])
def test_blocks_from_storage_are_announced_as_computed_ones_are(tmp_path, abort):
    """A read that is under way enters the host tier even if its request has left."""
    prompts, first = [A, prompt(2, 200)], StoringEngine(tmp_path, events=True)
    computed = Router(first)
    for tokens in prompts:
        first.serve(tokens, cache_salt="x")
    engine = StoringEngine(tmp_path, events=True)
    router, turns = Router(engine), [engine.add(tokens, cache_salt="x") for tokens in prompts]
    if abort:
        engine.run(lambda: engine.planner.storage.fetches.reading)
        engine.workers[0].connector._worker.storage_results = list  # They stay unreported.
        engine.step()
        time.sleep(0.5)
        del engine.workers[0].connector._worker.storage_results
        for turn in turns:
            engine.abort(turn)
    engine.run()
    assert engine.stats.storage_reads and engine.stats.hit_storage == (0 if abort else 288 + 192)
    assert router.blocks["CPU"] and router.blocks["CPU"].items() <= computed.blocks["GPU"].items()
    assert abort or router.blocks["CPU"] == computed.blocks["CPU"]


@pytest.mark.parametrize("model", MODELS)
def test_a_router_sees_a_hit_from_storage_in_both_tiers_until_its_tenant_is_deleted(
    tmp_path, model
):
    def serve():
        engine = StoringEngine(tmp_path, layers, events=True, **options)
        return engine, Router(engine), engine.serve(A, cache_salt="x", media={3: "x", 160: "y"})

    layers, options = MODELS[model]
    (_, computed, _), (engine, router, (_, hit)) = serve(), serve()
    assert hit == engine.stats.hit_storage == 288
    assert router.blocks["CPU"] == router.blocks["GPU"] == computed.blocks["GPU"]
    engine.delete_tenant("x")
    engine.run()
    assert router.blocks["CPU"] == {} and router.left_the_gpu >= router.blocks["GPU"].keys()


def test_an_adapters_blocks_are_announced_under_the_name_that_brought_them(tmp_path):
    StoringEngine(tmp_path, loras={}).serve(A, lora_request=adapter(tmp_path, "a", 1, 5))
    engine = StoringEngine(tmp_path, loras={}, events=True)
    router = Router(engine)
    assert engine.serve(A, lora_request=adapter(tmp_path, "b", 2, 5)) == (0, 288)
    assert router.blocks["CPU"] == router.blocks["GPU"] != {}
    assert engine.serve(A + prompt(2, 99), lora_request=adapter(tmp_path, "c", 3, 5)) == (0, 288)
    assert len(router.blocks["CPU"]) == 399 // 16
    assert router.blocks["CPU"].items() <= router.blocks["GPU"].items()
