"""Deleting a tenant from an engine that runs. Its workers compare every byte that they read."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from scheduled import BLOCK_BYTES, HYBRID, Engine, StoringEngine, deployments, recurrent, traffic
from support import prompt
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from hiradix import Namespace
from hiradix._base.plans.objects import tags_covered
from hiradix.integrations.vllm._route import Plugin

A, B, HIT = prompt(1, 300), prompt(2, 300), 288


def store_of(engine, rank=0):
    return engine.workers[rank].connector.worker.storage.store


def stored(engine, salt):
    return {item.name for item in store_of(engine).scan(tags_covered(Namespace(salt)))}


def hashed_blocks(engine):
    return {block.block_id for block in engine.manager.block_pool.blocks if block.block_hash}


def delete(engine, salt):
    outcome = engine.delete_tenant(salt)
    engine.run(outcome.done)
    return outcome.result()


@deployments
def test_an_idle_engine_drops_the_tenant_from_every_tier_and_no_other(tmp_path, layers, options):
    engine = StoringEngine(tmp_path, *layers, **options)
    engine.serve(A, cache_salt="kept")
    engine.serve(A)
    others = hashed_blocks(engine), stored(engine, "kept"), engine.planner.capacity().host
    engine.serve(A, prompt(3, 40), cache_salt="gone")
    assert stored(engine, "gone")
    assert delete(engine, "gone") is None
    assert not stored(engine, "gone")
    assert (hashed_blocks(engine), stored(engine, "kept"), engine.planner.capacity().host) == others
    assert engine.serve(A, cache_salt="kept") == (HIT, 0)
    assert [engine.serve(A, cache_salt="gone") for _ in range(2)] == [(0, 0), (HIT, 0)]
    assert stored(engine, "gone")


def test_states_in_the_middle_of_a_block_are_dropped_too():
    layers = (recurrent(block_size=64, padded=2 * BLOCK_BYTES), None)
    engine = Engine(layers, caching={"prefix_match_unit": 16})
    for _ in range(2):
        engine.serve(A, prompt(3, 40), cache_salt="gone")
    engine.serve(B, cache_salt="gone")
    assert any(block.block_hash_num_tokens == HIT for block in engine.manager.block_pool.blocks)
    assert delete(engine, "gone") is None
    assert not hashed_blocks(engine)


@deployments
@pytest.mark.parametrize("steps", [0, 2, 5, 12])
def test_running_and_queued_requests_put_nothing_back(tmp_path, layers, options, steps):
    StoringEngine(tmp_path, *layers, **options).serve(B, cache_salt="gone")
    engine = StoringEngine(tmp_path, *layers, blocks=90, **options)
    prompts = [A, B, prompt(4, 300), prompt(5, 300)]
    turns = [engine.add(tokens, prompt(3, 40), cache_salt="gone") for tokens in prompts]
    for _ in range(steps):
        engine.step()
    outcome = engine.delete_tenant("gone")
    turns.append(engine.add(prompt(6, 300), cache_salt="gone"))
    engine.run()
    assert all(list(turn.request.all_token_ids) == turn.script for turn in turns)
    assert outcome.result(0) is None
    assert not stored(engine, "gone") and not engine.planner.capacity().host.evictable
    assert {engine.serve(turn.script, cache_salt="gone") for turn in turns} == {(0, 0)}


def test_a_load_whose_request_was_aborted_puts_nothing_back():
    engine = Engine(delay=8)
    engine.serve(A, cache_salt="gone")
    engine.empty_device()
    turn = engine.add(A, cache_salt="gone")
    engine.run(lambda: engine.frontend.loads)
    engine.abort(turn)
    assert delete(engine, "gone") is None
    engine.run()
    assert engine.serve(A, cache_salt="gone") == (0, 0)


def test_others_use_storage_while_a_slow_write_and_a_slow_deletion_are_awaited(tmp_path):
    StoringEngine(tmp_path, ranks=2).serve(B, cache_salt="kept")
    engine = StoringEngine(tmp_path, ranks=2)
    store, writing = store_of(engine, 1), threading.Event()
    written, cleared = threading.Event(), threading.Event()
    store.put = lambda *a, put=store.put: writing.set() or (written.wait(60) and put(*a))
    store.clear = lambda tags, clear=store.clear: cleared.wait(60) and clear(tags)
    engine.add(A, cache_salt="gone")
    engine.run(writing.is_set)
    outcome = engine.delete_tenant("gone")
    fetching = engine.add(B, cache_salt="kept")
    engine.run(fetching.request.is_finished)
    assert fetching.prefill.num_external_cached_tokens == HIT
    written.set()
    before, computing = stored(engine, "kept"), engine.add(A, cache_salt="kept")
    engine.run(lambda: computing.request.is_finished() and not engine.planner.storage_pending)
    assert stored(engine, "kept") > before and not outcome.done()
    cleared.set()
    engine.run()
    assert outcome.result(0) is None and not stored(engine, "gone")


def test_after_a_failure_the_tenant_is_not_cached_until_a_deletion_succeeds(tmp_path):
    def refuse(tags):
        raise OSError("the disk is read-only")

    engine = StoringEngine(tmp_path, ranks=2)
    engine.serve(A, cache_salt="gone")
    store_of(engine, 0).clear, store_of(engine, 1).clear = bool, refuse
    assert "the disk is read-only" in delete(engine, "gone")
    assert [engine.serve(A, cache_salt="gone") for _ in range(2)] == [(0, 0)] * 2
    assert engine.frontend.capacity().storage_on
    del store_of(engine, 1).clear
    assert delete(engine, "gone") is None and not stored(engine, "gone")
    assert [engine.serve(A, cache_salt="gone") for _ in range(2)] == [(0, 0), (HIT, 0)]


@deployments
def test_random_traffic_with_deletions(tmp_path, layers, options):
    host = len(layers[0] if layers else HYBRID) * 30 * BLOCK_BYTES
    sizes = {"blocks": 100, "chunk": 64, "host_memory": host, "events": True}
    engine, left = StoringEngine(tmp_path, *layers, **sizes, **options), []

    def before_step(step):
        if step % 70 == 69:
            outcome = engine.delete_tenant("a")
            outcome.add_done_callback(lambda it: left.append(it.result() or stored(engine, "a")))

    traffic(engine, seed=2, steps=280, before_step=before_step)
    assert left == [set()] * 4 and engine.stats.storage_writes


@pytest.fixture
def api():
    """The route behind vLLM's own check of the key, with engines that reply with the `outcomes`."""

    async def call_all(method, salt):
        api.salts.append(salt)
        if isinstance(api.outcomes, Exception):
            raise api.outcomes
        return api.outcomes

    def post(body, key="key"):
        headers = {"Authorization": f"Bearer {key}"}
        return TestClient(app).post("/v1/hiradix/delete", content=body, headers=headers)

    app, plugin = FastAPI(), Plugin()
    plugin.attach_router(app)
    app.add_middleware(AuthenticationMiddleware, tokens=["key"])
    client = SimpleNamespace(engine_core=SimpleNamespace(call_utility_all_async=call_all))
    asyncio.run(plugin.init_state(client, app.state, None))
    api = SimpleNamespace(post=post, salts=[], outcomes=[None, None])
    return api


def test_the_route_succeeds_only_if_every_engine_does(api):
    assert api.post('{"cache_salt": "x"}').json() == {"deleted": True}
    for api.outcomes in ([None, "no disk"], RuntimeError("no disk")):
        reply = api.post('{"cache_salt": "x"}')
        assert reply.status_code == 500 and reply.json()["error"].endswith("gone: no disk")
    assert api.salts == ["x"] * 3


def test_the_route_needs_the_key_and_a_salt(api):
    assert api.post('{"cache_salt": "x"}', key="other").status_code == 401
    salts = ('""', "null", "7", '["x"]', r'"\ud800"', '"x", "adapter": "y"')
    for body in ("", "{}", '"x"', b"\xff", *(f'{{"cache_salt": {salt}}}' for salt in salts)):
        reply = api.post(body)
        assert reply.status_code == 400 and "cache_salt" in reply.json()["error"]
    assert api.salts == []
