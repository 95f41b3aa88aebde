"""Tenants and adapters in storage, their events and their expiry, on SGLang's real pools."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from in_process import Scheduler, configured, context_for, create, mha
from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored

from hiradix import Storage, UnsupportedError
from hiradix._planner.frontends.waiting import Patience
from hiradix.integrations.sglang._adapters import Adapters

TOKENS, ID = range(70), "a" * 32


@contextmanager
def serving(folder, **params):
    with configured():
        scheduler = Scheduler(mha("cpu"), enable_kv_cache_events=True, **params)
        scheduler.cache.runtime.attach_storage(Storage(str(folder), model="m"))
        scheduler.cache.requests.storage.attached(Patience(prefetch_threshold=0))
        scheduler.cache.requests.storage.turn_on(lambda: "m")
        try:
            yield scheduler
        finally:
            scheduler.cache.release_host_resources()


def fetch(scheduler, req):
    scheduler.cache.requests.storage.arrive(req.rid, req.last_node.key, len(TOKENS) - 1)
    scheduler.cache.runtime.finish_storage()


def delete(scheduler, salt):
    steps = scheduler.cache.deletion_steps
    assert steps.take([], "begin", salt, "name") is None
    while (message := steps.take([], "ask", salt, "name")) == "pending":
        time.sleep(0.001)
    assert message is None and steps.take([], "end", salt, "name") is None


def objects(folder):
    return list((folder / "hiradix" / "objects").iterdir())


def blocks(events, kind, medium):
    ours = [event for event in events if isinstance(event, kind) and event.medium == medium]
    return {block for event in ours for block in event.block_hashes}


def manager(name="mine", weight=1.0, modules=("qkv_proj",), **config):
    """SGLang's LoRA manager with one adapter, which has weights for two modules."""
    weights = {f"layers.0.{m}.lora_A": torch.full((2, 2), weight) for m in ("qkv_proj", "o_proj")}
    lora = SimpleNamespace(
        layers=[SimpleNamespace(weights=weights)],
        embedding_layers={},
        added_tokens_embeddings={},
        config=SimpleNamespace(hf_config={"target_modules": "all-linear", **config}),
    )
    return SimpleNamespace(
        loras={ID: lora},
        lora_refs={ID: SimpleNamespace(lora_name=name)},
        target_modules=set(modules),
        lora_backend=None,
        lora_use_virtual_experts=False,
        experts_shared_outer_loras=False,
    )


def identify(*managers, ranks=None):
    """The adapter as the first of the ranks that have these managers knows it."""
    copies, adapters = [], Adapters()
    for one in managers:
        Adapters().follow(one, lambda copy: copies.append(copy) or [copy], 1)
    adapters.follow(managers[0], lambda _: copies, ranks or len(managers))
    return adapters.of(SimpleNamespace(lora_id=ID))


def test_an_adapter_is_known_by_the_copies_of_all_ranks():
    same, other = manager(), manager(weight=2.0)
    assert identify(same, same) == identify(same) == identify(manager("yours"))
    ranks = [(same, same), (same, other), (other, same), (other, other)]
    assert len({identify(*managers).text for managers in ranks}) == len(ranks)
    assert identify(same, ranks=2).text == ID


def test_the_servers_modules_count_only_if_the_adapter_has_weights_for_them():
    plain, fuller = identify(manager()), identify(manager(modules=("qkv_proj", "o_proj")))
    assert identify(manager(modules=("qkv_proj", "down_proj"))) == plain
    assert fuller.text == plain.text and fuller.use != plain.use


def test_an_adapter_that_the_ranks_have_not_compared_is_not_stored(tmp_path):
    with serving(tmp_path) as scheduler:
        assert [scheduler.run(TOKENS, lora_id=ID) for _ in range(2)] == [0, 64]
        scheduler.cache.runtime.finish_storage()
        assert not objects(tmp_path) and scheduler.cache.take_events()
        assert scheduler.run(TOKENS, extra_key=ID) == 0


@pytest.mark.parametrize("is_eagle", [False, True])
@pytest.mark.parametrize("fields", [{}, {"cache_salt": "s"}, {"lora_id": ID, "extra_key": "k"}])
def test_events_show_a_hit_from_storage_with_the_hashes_of_its_first_run(
    fields, is_eagle, tmp_path
):
    with serving(tmp_path, is_eagle=is_eagle) as first:
        first.cache.adapters.follow(manager("mine"), lambda copy: [copy], 1)
        first.run(TOKENS, **fields)
        computed = blocks(first.cache.take_events(), BlockStored, "GPU")
    with serving(tmp_path, is_eagle=is_eagle) as second:
        second.cache.adapters.follow(manager("yours"), lambda copy: [copy], 1)
        fetch(second, second.match(TOKENS, **fields))
        assert blocks(second.cache.take_events(), BlockStored, "CPU_PINNED") == computed
        assert second.run(TOKENS, **fields) == 64 == 16 * len(computed)
        events = second.cache.take_events()
        assert blocks(events, BlockStored, "GPU") == computed
        assert {event.lora_name for event in events} == {"yours" if "lora_id" in fields else None}
        second.cache.requests.poll(wait=True)
        second.evict_all()
        assert blocks(second.cache.take_events(), BlockRemoved, "GPU") == computed


@pytest.mark.parametrize("is_eagle", [False, True])
def test_a_deletion_finds_requests_whose_salt_sglang_has_rewritten(is_eagle, tmp_path):
    def with_image(identity):
        req = scheduler.match(TOKENS, cache_salt="tenant")
        item = SimpleNamespace(cache_key=identity)
        req.multimodal_inputs = SimpleNamespace(mm_items=[item], has_causal_image_positions=False)
        req.bind_multimodal_cache_namespace()
        req.multimodal_inputs = None
        req.init_next_round_input(scheduler.cache)
        assert req.cache_salt != "tenant"
        return req

    with serving(tmp_path, is_eagle=is_eagle) as scheduler:
        scheduler.admit(req := with_image("cat"))
        scheduler.finish(req)
        scheduler.cache.runtime.finish_storage()
        assert [with_image(name).prefix_len for name in ("cat", "dog")] == [64, 0]
        events = scheduler.cache.take_events()
        assert {e.cache_salt for e in events if isinstance(e, BlockStored)} == {req.cache_salt}
        assert objects(tmp_path)
        delete(scheduler, "tenant")
        assert with_image("cat").prefix_len == 0 and not objects(tmp_path)
        removed = blocks(scheduler.cache.take_events(), BlockRemoved, "GPU")
        assert removed == blocks(events, BlockStored, "GPU")


def test_other_tenants_use_storage_while_the_store_deletes(tmp_path, monkeypatch):
    with serving(tmp_path) as scheduler:
        cache, release = scheduler.cache, threading.Event()
        scheduler.run(TOKENS, cache_salt="kept")
        cache.runtime.finish_storage()
        cache.reset()
        monkeypatch.setattr(cache.runtime.storage.store, "clear", lambda _: release.wait(60))
        cache.deletion_steps.take([], "begin", "gone", "first")
        assert cache.deletion_steps.take([], "ask", "gone", "first") == "pending"
        fetch(scheduler, scheduler.match(TOKENS, cache_salt="kept"))
        assert scheduler.run(TOKENS, cache_salt="kept") == 64
        assert cache.deletion_steps.take([], "ask", "gone", "first") == "pending"
        release.set()
        delete(scheduler, "gone")
        assert "later deletion" in cache.deletion_steps.take([], "ask", "gone", "first")


def test_kv_expires_after_its_ttl(monkeypatch):
    monkeypatch.setenv("HIRADIX_TTL", "1h")
    with configured(enable_hierarchical_cache=True):
        scheduler, hits = Scheduler(mha("cpu")), []
        for seconds in (0, 3000, 3000, 4000):
            scheduler.cache.runtime.born -= seconds
            scheduler.cache.check_hicache_events()
            hits.append(scheduler.run(TOKENS))
        assert hits == [0, 64, 64, 0]
    with configured(), pytest.raises(UnsupportedError, match="HIRADIX_TTL without a host tier"):
        create(context_for(mha("cpu")))
