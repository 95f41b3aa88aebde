"""Recurrent state on SGLang's own pool classes, byte for byte."""

import re

import pytest
import torch
from in_process import context_for, create
from in_process_states import GRID, PAGE, StateScheduler, beside, configured_for_states, with_states
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.common import release_kv_cache
from test_pools import LATE, read, rows_of, scribble

from hiradix import CorruptionError, UnsupportedError
from hiradix._planner.frontends.engine.states import EngineStates

SIDES = {"short_conv_layer_ids": [0, 2], "short_conv_state_shape": (8, 3), "ngram_context_len": 4}
POOLS = {
    "delta net or mamba-2": {},
    "fp8 kv": {"dtype": torch.float8_e4m3fn},
    "kda with mla": {"kda": True},
    "side states": SIDES,
    "no overlap": {"enable_overlap_schedule": False},
    "mtp": {"speculative_num_draft_tokens": 4},
}
DRAFT = {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 4}


@pytest.fixture
def scheduler():
    with configured_for_states():
        yield (made := StateScheduler(with_states("cpu")))
        made.require_no_leak()


def kv_buffers(pool, filed_under=None):
    for layer in pool.full_attention_layer_id_mapping:
        for get in (pool.get_key_buffer, pool.get_value_buffer)[: 2 - pool.use_mla]:
            yield filed_under or layer, False, get(layer), PAGE


@pytest.mark.parametrize(("pack", "verify"), [("off", "off"), ("on", "raise")])
@pytest.mark.parametrize("kind", POOLS)
def test_round_trip_into_other_slots(kind, pack, verify, device, monkeypatch):
    monkeypatch.setenv("HIRADIX_PACK", pack)
    monkeypatch.setenv("HIRADIX_VERIFY", verify)
    with configured_for_states():
        pool = with_states(device, **POOLS[kind])
        drafts = (beside(pool.requests),) * (kind == "mtp")
        kv = [*kv_buffers(pool), *(item for draft in drafts for item in kv_buffers(draft, 3))]
        scheduler = StateScheduler(pool, mtp_draft_device_pools=drafts, is_eagle=bool(drafts))
        everything = kv + [(0, False, tensor, 1) for tensor in scheduler.tensors]
        first = scheduler.match(tokens := range(2 * GRID + 9))
        old_rows = rows_of(pool, kv, scheduler.admit(first)[: 2 * GRID])
        with scheduler.forward():
            scribble(kv)
            written = read(pool, kv, old_rows)
        scheduler.prefill(first, LATE)
        scheduler.finish(first)
        assert scheduler.evict_all().mamba_num_evicted == 1
        with scheduler.forward():
            scribble(everything)

        second = scheduler.match(tokens)
        assert (second.prefix_len, second.host_hit_length) == (0, 2 * GRID)
        new_rows = rows_of(pool, kv, scheduler.admit(second)[: 2 * GRID])
        assert scheduler.prefill(second)
        with scheduler.forward():
            assert all(map(torch.equal, written, read(pool, kv, new_rows)))
        scheduler.finish(second)
        scheduler.cache.reset()  # Raises what the canary has found.
        scheduler.require_no_leak()


def test_a_state_alone_comes_back_from_the_host(scheduler):
    scheduler.run(range(140))
    assert scheduler.cache.evict(EvictParams(mamba_num=1)).num_tokens_evicted == 0
    assert scheduler.match(range(140)).host_hit_length == 128
    assert scheduler.run(range(140)) == 128


def test_each_chunk_leaves_a_state_also_with_a_draft():
    for is_eagle in (False, True):
        with configured_for_states():
            scheduler = StateScheduler(with_states("cpu"), is_eagle=is_eagle)
            scheduler.run(range(200), chunk=GRID)
            forks = [[*range(shared), 999, 999] for shared in (129, 128, 65)]
            hits = [scheduler.match(fork).prefix_len for fork in forks]
        assert hits == [128, 64 if is_eagle else 128, 64]  # A draft has seen one token more.


def test_a_prefill_is_steered_to_a_branch_point(scheduler):
    def fork(first):
        return [*range(100), *range(first, first + 200)]

    assert [scheduler.run(fork(first), chunk=192) for first in (1000, 2000, 3000)] == [0, 0, 64]


def test_a_chunk_that_ends_inside_a_page_leaves_no_later_state(scheduler):
    req = scheduler.match(range(200))
    scheduler.admit(req)
    req.prefix_len = 7  # As when memory was short: SGLang then counts its grid from there.
    scheduler.prefill(req)
    assert req.kv.mamba_last_track_seqlen == 199
    scheduler.finish(req)
    assert scheduler.run(range(200)) == 0


def test_two_requests_that_leave_one_state_keep_one_slot(scheduler):
    reqs = [scheduler.start(range(70))[0] for _ in range(2)]
    for req in reqs:
        scheduler.checkpoint(req)
    assert scheduler.slots.available_size() == 12 - 2 * 3 - 1
    release_kv_cache(reqs[0], scheduler.cache, checkpoint=False)
    scheduler.finish(reqs[1])


def test_a_snapshot_waits_for_the_end_if_no_slot_can_take_its_place():
    with configured_for_states():
        scheduler = StateScheduler(with_states("cpu", slots=3))
        scheduler.checkpoint(req := scheduler.start(range(70))[0])
        assert scheduler.match(range(70)).prefix_len == 0
        scheduler.finish(req)
        assert scheduler.match(range(70)).prefix_len == 64
        scheduler.require_no_leak()


def test_only_the_missing_slots_are_evicted():
    with configured_for_states():
        scheduler = StateScheduler(with_states("cpu", slots=5))
        for first in range(4):
            scheduler.run(range(first, first + 70))
        assert scheduler.cache.mamba_evictable_size() == 3


def test_a_restore_gets_a_slot_that_sglang_has_set_aside(scheduler):
    scheduler.run(range(70))
    scheduler.evict_all()
    scheduler.slots.alloc_group_begin(scheduler.slots.size)
    assert scheduler.run(range(70)) == 64


def resumed_after_a_cut_answer(answer, overlap=True):
    """The draft is accepted up to token 131, but the answer has ended by then."""
    with configured_for_states(**DRAFT):
        pool = with_states("cpu", enable_overlap_schedule=overlap)
        scheduler = StateScheduler(pool, is_eagle=True)
        scheduler.checkpoint(req := scheduler.start(range(50))[0])
        for start, end in ((50, 70), (70, 126), (126, 131)):
            scheduler.verify(req, range(start, end))
        req.finished_len = answer
        scheduler.finish(req)
        req, hit, right = scheduler.start(range(140))
        scheduler.finish(req)
        scheduler.require_no_leak()
        return hit, right


def test_a_snapshot_past_the_answers_end_gives_way_to_the_one_before(monkeypatch):
    assert resumed_after_a_cut_answer(79) == (128, True)
    assert resumed_after_a_cut_answer(77) == (64, True)
    assert resumed_after_a_cut_answer(77, overlap=False) == (0, True)  # It had only one slot.

    def too_far(_, request, req, limit, finished):
        return min(req.kv.mamba_last_track_seqlen or 0, limit) // PAGE

    monkeypatch.setattr(EngineStates, "last_snapshot", too_far)
    assert resumed_after_a_cut_answer(77) == (112, False)


def test_the_canary_finds_a_damaged_state(monkeypatch):
    monkeypatch.setenv("HIRADIX_VERIFY", "raise")
    with configured_for_states():
        scheduler = StateScheduler(pool := with_states("cpu"))
        scheduler.run(range(140), chunk=GRID)
        pool.mamba_pool.mamba_cache.conv[0][1, :, 3, 1] += 1
        req, _, right = scheduler.start(range(140))
        with pytest.raises(CorruptionError) as caught:
            scheduler.cache.lease_checkpoint_state_slots([req])
        (found,) = caught.value.violations
        assert (right, found.component, found.layer, found.buffer) == (False, "state", 2, "conv 0")
        assert scheduler.match(range(140)).prefix_len == 64


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"mamba_radix_cache_strategy": "no_buffer"}, "strategy no_buffer: use extra_buffer"),
        ({"mamba_radix_cache_strategy": "extra_buffer_lazy"}, "strategy extra_buffer_lazy"),
        ({"enable_int8_mamba_checkpoint": True}, "--enable-int8-mamba-checkpoint"),
        ({"enable_linear_replayssm": True}, "--enable-linear-replayssm:"),
        ({"enable_linear_replayssm_spec": True}, "--enable-linear-replayssm-spec"),
        ({"enable_page_major_kv_layout": True}, "--enable-page-major-kv-layout"),
        ({"speculative_num_draft_tokens": 33}, "--mamba-track-interval below twice"),
    ],
)
def test_options_that_are_refused(options, name):
    with configured_for_states(**options), pytest.raises(UnsupportedError, match=re.escape(name)):
        create(context_for(with_states("cpu")))


def test_pools_that_are_refused(monkeypatch):
    def refused(cause, pool, **params):
        with pytest.raises(UnsupportedError, match=cause):
            create(context_for(pool, **params))

    with configured_for_states():
        pool, other = with_states("cpu"), with_states("cpu")
        refused("state of its own", pool, sidecar_draft_device_pools=(other,))
        refused("state of its own", pool, mtp_draft_mamba_pools=(other.mamba_pool,))
        refused("no attention layer", with_states("cpu", layers=[]))
        other.requests.state.own_state = object()
        refused("megakernel", other)
        pool.mamba_pool.cursors = torch.zeros(13)
        refused("'cursors'", pool)
        context = context_for(with_states("cpu"))
        monkeypatch.setattr(
            type(context.params.token_to_kv_pool_allocator), "has_window_pool", True
        )
        monkeypatch.setenv("SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT", "1")
        with pytest.raises(
            UnsupportedError, match=r"HOST_ONLY.*\n- recurrent state beside sliding"
        ):
            create(context)
