"""What the host tier gives vLLM's scheduler. Every forward checks every byte that it reads."""

import random

import pytest
import torch
from scheduled import BLOCK, BLOCK_BYTES, HEAD_SIZE, HEADS, HYBRID, WINDOW, Engine, layer
from support import prompt
from vllm.lora.request import LoRARequest
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm_layouts import LAYOUTS, allocate

from hiradix import InvalidArgumentError
from hiradix._planner.owners import loans
from hiradix._planner.policy.learned import Learned

A = prompt(1, 300)


def test_a_restore_moves_all_of_full_and_only_the_last_windows():
    engine = Engine()
    assert [group.sliding_window_reach for group in engine.workers[0].groups][:2] == [63, 63]
    assert engine.serve(A) == (0, 0)
    assert engine.host_hit(A) == 288
    assert engine.workers[0].copied()["restore"] == 18 + 4 + 4
    assert engine.stats.restore_bytes == 26 * BLOCK_BYTES


def test_the_checks_of_the_fake_model_can_fail():
    engine = Engine()
    engine.serve(A)
    engine.workers[0].damage_host()
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.host_hit(A)


@pytest.mark.parametrize("local", [160, 272])
def test_the_host_adds_to_vllms_own_hit(local):
    engine = Engine()
    engine.serve(A)
    engine.host_hit([*A[:local], 0])
    before = engine.workers[0].copied()["restore"]
    assert engine.serve(A) == (local, 288 - local)
    missing = (288 - local) // BLOCK
    assert engine.workers[0].copied()["restore"] - before == missing + 2 * min(missing, 4)


def test_pages_that_only_vllm_has_are_saved_when_they_are_hit():
    engine = Engine()
    engine.serve(A)
    assert engine.scheduler.reset_connector_cache()
    assert engine.serve(A) == (288, 0)
    assert engine.host_hit(A) == 288


def fill(engine):
    """Leaves the host no room for spare SWA pages."""
    for tag in range(100, 106):
        engine.serve(prompt(tag, 600))
    assert engine.stats.host_evicted_pages


@pytest.mark.parametrize("overlap", [False, True])
def test_generated_tokens_are_kept(overlap):
    engine, answer = Engine(overlap=overlap, host_memory=160 * BLOCK_BYTES), prompt(2, 213)
    fill(engine)
    backups = engine.stats.backups
    engine.serve(A, answer)
    assert engine.stats.backups - backups <= 3 + 4  # Not one for each of the 14 new pages.
    assert engine.host_hit(A + answer + prompt(3, 20)) == 512
    assert engine.host_hit(A) == 288


@pytest.mark.parametrize("overlap", [False, True])
def test_every_generated_block_is_saved_before_vllm_frees_it(overlap):
    engine, tokens = Engine(overlap=overlap), prompt(1, 400)
    engine.serve(tokens[:20], tokens[20:])
    hits = [engine.host_hit(tokens[: end + 1]) for end in range(384, 0, -64)]
    assert hits == list(range(384, 0, -64))


def test_the_slack_before_a_window_is_learned_and_kept_though_vllm_frees_it():
    engine, hits = Engine(host_memory=160 * BLOCK_BYTES), []
    fill(engine)
    for tag in range(10, 14):
        first, answer = prompt(tag, 100), prompt(2, 157)
        engine.serve(first, answer)
        hits.append(engine.host_hit(first + answer[:-45] + prompt(3, 60)))
    assert engine.planner.retention.slack == 3
    assert hits[-1] == 208


def test_a_branch_leaves_a_window_for_the_next():
    engine = Engine(host_memory=160 * BLOCK_BYTES, chunk=512)
    fill(engine)
    for tag in (5, 6):  # What is not kept goes first.
        engine.serve(prompt(tag, 900))
    engine.serve(A)
    assert [engine.host_hit(A[:160] + prompt(tag, 40)) for tag in (2, 3)] == [0, 160]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_restored_and_equals_that_of_the_gpu_tests(layout):
    for extensible in (None, False):
        engine = Engine(layout=layout, extensible=extensible, verify="raise")
        engine.serve(A)
        assert engine.host_hit(A) == 288

    (worker,) = engine.workers
    _, ours = allocate(
        layout,
        [group.layer_names for group in worker.groups],
        blocks=worker.blocks,
        heads=HEADS,
        tokens=BLOCK,
        width=2 * HEAD_SIZE,
        dtype=torch.bfloat16,
    )

    def placed(caches):
        return {k: (v.shape, v.stride(), v.storage_offset(), v.dtype) for k, v in caches.items()}

    assert placed(ours) == placed(worker.caches)
    assert len({cache.untyped_storage().data_ptr() for cache in worker.caches.values()}) == 1


MODELS = {
    "only FULL": ([None, None], {}),
    "only SWA": ([WINDOW, WINDOW], {}),
    "two windows": ([40, 100, None], {}),
    "a window within a block": ([7, None], {}),
    "three FULL groups": ([None, None, None, WINDOW], {"blocks": 256}),
    "MLA": ([layer(None, MLAAttentionSpec, num_kv_heads=1, head_size=576)] * 2, {}),
    "FP8": ([layer(window, dtype=torch.uint8) for window in HYBRID], {}),
    "padded blocks": ([layer(window, page_size_padded=20480) for window in HYBRID], {}),
    "kernel blocks": (HYBRID, {"kernel_block": 4}),
    "longer FULL blocks": ([layer(WINDOW), layer(40), layer(None, num_kv_heads=2)], {}),
    "longer SWA blocks": ([layer(WINDOW, num_kv_heads=2), layer(None)], {}),
}


@pytest.mark.parametrize("model", MODELS)
def test_kinds_of_model(model):
    layers, options = MODELS[model]
    engine, answer = Engine(layers, verify="raise", **options), prompt(2, 85)
    sizes = {group.block_size for group in engine.workers[0].groups}
    assert sizes == ({16, 32} if model.startswith("longer") else {16})
    engine.serve(A, answer)
    assert engine.host_hit(A) == 288
    assert engine.host_hit(A + answer) == 384


def test_salts_adapters_and_media_never_share():
    engine = Engine()
    spaces = [
        {},
        {"cache_salt": "x"},
        {"cache_salt": "y"},
        {"lora_request": LoRARequest("x", 1, "one")},
        {"lora_request": LoRARequest("x", 1, "two")},
        {"lora_request": LoRARequest("y", 1, "one")},
        {"media": {3: "x"}},
        {"media": {3: "y"}},
        {"media": {4: "x"}},
    ]
    for hit in (0, 96):
        assert {engine.host_hit(A[:100], reset=False, **space) for space in spaces} == {hit}
    assert engine.host_hit(A[:100], media={3: "x", 70: "y"}) == 64


def test_requests_that_may_not_use_a_cache_get_no_hit():
    engine = Engine()
    engine.serve(A)
    assert engine.host_hit(A, sampling={"prompt_logprobs": 1}) == 0
    assert engine.host_hit(A, prompt_embeds=torch.zeros(300, 2)) == 0
    engine.serve(prompt(2, 300), prompt_embeds=torch.zeros(300, 2))
    assert engine.host_hit(prompt(2, 300)) == 0
    assert engine.stats.restores == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_rejected_drafts_never_reach_the_host(overlap):
    engine, answer = Engine(drafts=3, overlap=overlap, verify="raise"), prompt(2, 229)
    engine.serve(A, answer)
    assert len(answer) / 4 < engine.scheduler.current_step - 10 < len(answer) * 3 / 4
    assert engine.host_hit(A + answer) == 528


def hit_share(engine, prompts, rounds=40):
    draw = random.Random(0)
    for tokens in prompts:
        engine.serve(tokens)
    hits = sum(sum(engine.serve(draw.choice(prompts))) for _ in range(rounds))
    return hits / rounds / (len(prompts[0]) - 1)


@pytest.mark.parametrize("options", [{}, {"overlap": True, "ranks": 2, "verify": "raise"}])
def test_a_host_no_larger_than_vllms_cache_holds_what_that_does_not(options):
    """There are 200 blocks of prompts, and room for 120 in each."""
    engine = Engine((None, None), blocks=121, host_memory=120 * BLOCK_BYTES, **options)
    least = 0.8 if "verify" in options else 0.95  # The canary's tags take room too.
    assert hit_share(engine, [prompt(tag, 321) for tag in range(10)]) > least


def test_so_does_that_of_a_model_with_windows(monkeypatch):
    def share():
        engine = Engine(blocks=200, host_memory=200 * BLOCK_BYTES, eviction="lru")
        return hit_share(engine, [prompt(tag, 321) for tag in range(10)])

    lending = share()
    monkeypatch.setattr(loans, "_LARGEST_HOST", 0)
    assert lending > share() + 0.1


def test_a_forward_waits_before_it_overwrites_what_is_being_saved_again():
    engine = Engine((None, None), blocks=41, host_memory=30 * BLOCK_BYTES)
    fences, step = [], engine.connector.build_connector_meta

    def noting(output):
        fences.append((orders := step(output)).batch.fence)
        return orders

    engine.connector.build_connector_meta = noting
    for round_ in range(4):
        for tag in random.Random(round_).sample(range(8), 8):
            engine.add(prompt(tag, 129 + round_))
        engine.run()  # The model checks every byte that it reads.
    assert any(fences) and engine.stats.hit_host


def test_a_waiting_request_keeps_its_prefix_on_the_host():
    engine = Engine((None, None), blocks=18, host_memory=40 * BLOCK_BYTES)
    for tag in range(4):
        engine.serve(prompt(tag, 161))
    engine.add(prompt(9, 257))  # It leaves no room for the next to run beside it.
    queued = engine.add(prompt(0, 161))
    engine.run()
    assert queued.prefill.num_external_cached_tokens == 160


def test_the_order_of_eviction_is_an_option():
    assert isinstance(Engine().planner.policy, Learned)
    assert not isinstance(Engine(eviction="lru").planner.policy, Learned)
    with pytest.raises(InvalidArgumentError, match="eviction must be 'learned' or 'lru'"):
        Engine(eviction="fifo")
