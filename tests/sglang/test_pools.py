"""Byte-exact round trips through the host tier, on SGLang's own pool classes."""

import contextlib
from functools import partial

import pytest
import torch
from in_process import WINDOW, Scheduler, configured, deepseek_v4, dsa, hybrid, mha, mla
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity

from hiradix import CopyError, CorruptionError

LATE = 100_000_000  # GPU cycles: a copy or a write that does not wait gets there first.


POOLS = {
    "mha": mha,
    "mha, pages of 1": partial(mha, page=1),
    "mha, heads first": partial(mha, kv_cache_layout="hnd"),
    "mha, narrower V": partial(mha, v_head_dim=32),
    "mla": mla,
    "hybrid": hybrid,
    "hybrid, pages of 1": partial(hybrid, page=1),
    "hybrid, fp8": partial(hybrid, dtype=torch.float8_e4m3fn),
    "deepseek-v4": deepseek_v4,
    "dsa": dsa,
    "mla with a draft": mla,
    "dsa with a draft": dsa,
    "deepseek-v4 with a draft": deepseek_v4,
    "hybrid with three drafts": hybrid,
}


def drafts_for(kind, device):
    if kind == "hybrid with three drafts":
        (in_swa := mha(device, pages=32)).follows_target_swa_ids = True
        return mha(device, pages=32), in_swa, hybrid(device)
    if kind == "deepseek-v4 with a draft":
        return (deepseek_v4(device, ratios=[0]),)
    return (POOLS[kind](device),) if "draft" in kind else ()


def buffers(pool):
    """(layer, is SWA, tensor, rows in a page), found without the adapter."""
    if isinstance(pool, DeepSeekV4TokenToKVPool):
        assert pool.swa_kv_pool.get_bytes_per_token() == 584
        for layer, (ratio, index, compressed) in enumerate(pool.layer_mapping):
            yield layer, True, pool.swa_kv_pool.kv_buffer[layer], 1
            if ratio:
                yield layer, False, compressed.kv_buffer[index], 1
            if ratio == 4:
                yield layer, False, pool.index_pools[4].index_k_with_scale_buffer[index], 1
                for state in (pool.compress_state_pools, pool.indexer_compress_state_pools):
                    yield layer, True, state[layer].kv_score_buffer.kv_score, state[layer].ring_size
        return
    for layer in range(pool.layer_num):
        is_swa = hasattr(pool, "layers_mapping") and pool.layers_mapping[layer][1]
        is_swa |= pool.follows_target_swa_ids
        if hasattr(pool, "index_key_cache") and not pool.skip_topk_layers[layer]:
            yield layer, False, pool.get_index_k_with_scale_buffer(layer), 1
        rows = 1 if getattr(pool, "use_hnd", False) else pool.page_size
        yield layer, is_swa, pool.get_key_buffer(layer), rows
        if not hasattr(pool, "kv_lora_rank"):
            yield layer, is_swa, pool.get_value_buffer(layer), rows


def scribble(tensors):
    for _, _, tensor, _ in tensors:
        if tensor.dtype == torch.bfloat16:  # Random bits would not pack.
            tensor.normal_()
        else:
            tensor.view(torch.uint8).random_(256)


def rows_of(pool, tensors, slots):
    """In each tensor, the rows that attention needs to go on after `slots`."""
    page, found = pool.page_size, []
    for _, is_swa, _, rows in tensors:
        firsts = slots[::page].long()
        if is_swa:
            firsts = pool.translate_loc_from_full_to_swa(
                firsts[(len(slots) - WINDOW + 1) // page :]
            )
        found.append((firsts // page * rows)[:, None] + torch.arange(rows, device=slots.device))
    return found


def read(pool, tensors, rows):
    found = []
    for (layer, _, tensor, _), index in zip(tensors, rows, strict=True):
        pool.layer_transfer_counter.wait_until(layer)
        found.append(tensor.view(torch.uint8)[index])
    return found


@contextlib.contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("verify", ["off", "raise"])
@pytest.mark.parametrize("pack", ["off", "on"])
@pytest.mark.parametrize("kind", POOLS)
def test_round_trip_into_other_slots(kind, pack, verify, device, monkeypatch):
    monkeypatch.setenv("HIRADIX_PACK", pack)
    monkeypatch.setenv("HIRADIX_VERIFY", verify)
    with configured():
        pool, drafts = POOLS[kind](device), drafts_for(kind, device)
        tensors = list(buffers(pool))
        tensors += [(pool.layer_num - 1, *rest) for d in drafts for _, *rest in buffers(d)]
        scheduler = Scheduler(pool, mtp_draft_device_pools=drafts)
        hit = pool.size // 2
        tokens = range(hit + 1)
        with never_waiting(device):
            first = scheduler.match(tokens)
            old_rows = rows_of(pool, tensors, scheduler.admit(first)[:hit])
            with scheduler.forward(LATE):
                scribble(tensors)
                written = read(pool, tensors, old_rows)
            scheduler.finish(first)
            assert scheduler.evict_all().num_tokens_evicted >= hit
            scheduler.allocate(3 * pool.page_size)
            with scheduler.forward():
                scribble(tensors)
            with scheduler.forward(LATE):
                scribble(tensors)

            second = scheduler.match(tokens)
            assert (second.prefix_len, second.host_hit_length) == (0, hit)
            new_rows = rows_of(pool, tensors, scheduler.admit(second)[:hit])
            with scheduler.forward():
                restored = read(pool, tensors, new_rows)
        torch.get_device_module(device).synchronize()
        assert not any(map(torch.equal, old_rows, new_rows))
        assert all(map(torch.equal, written, restored))
        scheduler.finish(second)
        scheduler.cache.reset()  # Raises what the canary has found.
        assert scheduler.cache.total_size() == 0
        stats = scheduler.cache.stats()
        packs = pack == "on" and "of 1" not in kind
        assert bool(stats.packed_pages + stats.spilled_pages) == packs
        random_bits = any(word in kind for word in ("fp8", "dsa", "v4"))
        assert random_bits or stats.packed_pages >= stats.spilled_pages


def test_a_hit_that_overflows_under_a_request_is_loaded(monkeypatch):
    monkeypatch.setenv("HIRADIX_PACK", "on")
    with configured():
        scheduler = Scheduler(pool := mha("cpu"))
        first = scheduler.match(range(70))
        pool.get_key_buffer(1).view(torch.uint8)[scheduler.admit(first)[32:48]] = torch.randint(
            256, (16, 2, 128), dtype=torch.uint8
        )
        scheduler.finish(first)
        scheduler.evict_all()
        assert scheduler.run(range(70)) == 64
        scheduler.cache.reset()
        assert scheduler.cache.stats().spilled_pages == 1


@pytest.mark.parametrize("fault", ["byte", "one slot's translation"])
def test_the_canary_raises_before_tokens_are_sent(fault, monkeypatch):
    monkeypatch.setenv("HIRADIX_VERIFY", "raise")
    with configured():
        scheduler = Scheduler(pool := hybrid("cpu"))
        scheduler.run(range(200))
        req = scheduler.match(range(200))
        slot = scheduler.cache.prefix_device_indices(req)[165]
        if fault == "byte":
            pool.get_value_buffer(2)[slot, 1, 7] += 1
        else:
            pool.full_to_swa_index_mapping[slot] += 1
        scheduler.admit(req)
        with pytest.raises(CorruptionError) as caught:
            scheduler.cache.lease_checkpoint_state_slots([req])
        (violation,) = caught.value.violations
        assert violation.expected_position == 160
        assert violation.component == ("full" if fault == "byte" else "swa")
        assert scheduler.match(range(200)).prefix_len <= 160


def test_a_failed_restore_stops_the_server(monkeypatch):
    def fail(*_):
        raise RuntimeError("the link is down")

    with configured():
        scheduler = Scheduler(hybrid("cpu"))
        scheduler.run(range(200))
        scheduler.evict_all()
        monkeypatch.setattr(scheduler.cache.runtime.executor.copy_engine, "submit", fail)
        scheduler.admit(scheduler.match(range(200)))
        with pytest.raises(CopyError, match="the link is down"):
            scheduler.cache.check_hicache_events()


def test_adapters_and_media_have_their_own_entries():
    def image(content):
        return {"media": MediaPrefixIdentity(((40, bytes([content]) * 32),))}

    with configured():
        scheduler = Scheduler(mha("cpu"))
        keys = [image(1), image(2), {"lora_id": "a" * 32}, {"lora_id": "b" * 32}]
        assert [scheduler.run(range(70), **key) for key in keys] == [0, 32, 0, 0]
        scheduler.evict_all()
        assert [scheduler.run(range(70), **key) for key in keys] == [64] * 4
        assert scheduler.run(range(70), **image(3)) == 32


def test_two_requests_that_computed_one_prefix_share_it():
    with configured():
        scheduler = Scheduler(pool := hybrid("cpu"))
        reqs = [scheduler.match(range(200)) for _ in range(2)]
        rows = [scheduler.admit(req) for req in reqs]
        for req in reqs:
            scheduler.cache.checkpoint(req, up_to=200)
        assert torch.equal(rows[0][:192], rows[1][:192])
        assert scheduler.allocator.full_available_size() == pool.size - 192 - 2 * 16
        assert scheduler.allocator.swa_available_size() == pool.size - 192 - 2 * 16


def test_scheduling_policies_can_read_the_tree():
    with configured():
        scheduler = Scheduler(mha("cpu"))
        a, b, miss = range(40), range(100, 140), range(200, 240)
        scheduler.run(a)
        scheduler.run(b)
        nodes = [scheduler.match(tokens).last_node for tokens in (a, b, miss, b)]
        assert scheduler.cache.dfs_weight_order(nodes) == [1, 3, 0, 2]
        paths = scheduler.cache.path_token_lens(nodes)
        assert [sum(tokens for _, tokens in path) for path in paths] == [32, 32, 0, 32]
        assert paths[1] == paths[3] != paths[0]
