"""`generate` fetches by itself, and only what these very weights have computed."""

import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers_support import PAGE, checked_ask, text, tiny_cache, tiny_model

from hiradix import InvalidArgumentError, Namespace, PrefixCache, Storage
from hiradix.integrations.transformers import _model_identity, layout_from_config

PROMPT = text(0, 41)


def storage_hit(model, folder):
    """`checked_ask` compares its log-probabilities with plain transformers'."""
    with tiny_cache(model, storage=Storage(folder, model="one name")) as cache:
        checked_ask(model, cache, PROMPT)
    return cache.stats().hit_storage


@pytest.mark.parametrize("kind", ["gemma3_text", "llama"])
def test_a_new_cache_hits_what_a_closed_one_computed(kind, device, tmp_path):
    assert [storage_hit(tiny_model(kind, device), tmp_path) for _ in range(2)] == [0, 40]


def test_other_weights_and_settings_under_the_same_name_miss(tmp_path):
    others = [tiny_model(), tiny_model(seed=1), tiny_model(rms_norm_eps=0.1)]
    assert [storage_hit(model, tmp_path) for model in others] == [0, 0, 0]


def test_a_flush_keeps_the_digest_in_the_name(tmp_path):
    for seed in (0, 1):
        model = tiny_model(seed=seed)
        with tiny_cache(model, storage=Storage(tmp_path, model="old")) as cache:
            cache.flush(model="one name")
            assert checked_ask(model, cache, PROMPT)[0].hit == 0
    assert storage_hit(tiny_model(seed=1), tmp_path) == 40


def test_weights_that_are_loaded_after_cache_for_get_their_own_objects(tmp_path):
    model = tiny_model()
    with tiny_cache(model, storage=Storage(tmp_path, model="one name")) as cache:
        model.load_state_dict(tiny_model(seed=1).state_dict())
        checked_ask(model, cache, PROMPT)
    assert [storage_hit(tiny_model(seed=seed), tmp_path) for seed in (0, 1)] == [0, 40]


def test_weights_in_buffers_count(tmp_path):
    for scale in (1, 2):
        layer = (model := tiny_model()).model.layers[0].self_attn.v_proj
        weight = layer.weight.detach() * scale
        del layer.weight
        layer.weight = torch.nn.Buffer(weight)
        assert storage_hit(model, tmp_path) == 0


@pytest.mark.parametrize("adapter", ["candidate", None])
def test_a_second_model_is_stored_under_its_own_identity(adapter, tmp_path):
    hits, first = [], tiny_model()
    for seed in (1, 2, 1):
        with tiny_cache(first, storage=Storage(tmp_path, model="one name")) as cache:
            checked_ask(tiny_model(seed=seed), cache, PROMPT, namespace=Namespace(adapter=adapter))
        hits.append(cache.stats().hit_storage)
    assert hits == [0, 0, 40] and storage_hit(first, tmp_path) == 0


def test_a_cache_that_is_not_from_cache_for_stores_by_identity_too(tmp_path):
    hits, sizes = [], {"device": "cpu", "device_tokens": 64, "host_memory": "4MiB"}
    for seed in (0, 1, 0):
        layout = layout_from_config((model := tiny_model(seed=seed)).config, page_size=PAGE)
        with PrefixCache(layout, storage=Storage(tmp_path, model="one name"), **sizes) as cache:
            hits.append(checked_ask(model, cache, PROMPT)[0].hit)
    assert hits == [0, 0, 40]


def test_what_a_checkpoint_does_not_hold_counts(tmp_path):
    models = [tiny_model() for _ in range(5)]
    models[1].config._attn_implementation = "eager"
    models[2].model.embed_tokens.embed_scale.mul_(2)  # A buffer that is not persistent.
    models[3].model.layers[0].self_attn.scaling = 2.0
    assert [storage_hit(model, tmp_path) for model in models] == [0, 0, 0, 0, 40]


def test_hooks_that_look_alike_share_nothing(tmp_path):
    for steering in (1.0, 2.0):
        model = tiny_model()
        model.model.embed_tokens.register_forward_hook(lambda *call, by=steering: call[2] + by)
        assert storage_hit(model, tmp_path) == 0


def test_a_moved_checkpoint_and_a_post_release_hit_but_another_release_misses(
    tmp_path, monkeypatch
):
    tiny_model().save_pretrained(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    hits = []
    for folder, release in (("a", "5.1.0"), ("b", "5.1.0.post1"), ("a", "5.2.0")):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        monkeypatch.setattr(_model_identity.transformers, "__version__", release)
        hits.append(storage_hit(model, tmp_path))
    assert hits == [0, 40, 0]


def test_each_new_identity_is_logged_by_its_parts(tmp_path, caplog):
    model = tiny_model()
    caplog.set_level("INFO", "hiradix")
    with tiny_cache(model, storage=Storage(tmp_path, model="one name")) as cache:
        checked_ask(model, cache, PROMPT)
        model.load_state_dict(tiny_model(seed=1).state_dict())
        for _ in range(2):
            checked_ask(model, cache, PROMPT)
    old, new = (re.findall(r"(\w+) ([0-9a-f]{8})\b", line) for line in caplog.messages)
    assert {part for part, _ in set(old) - set(new)} == {"fingerprint", "weights"}


def test_the_log_shows_a_named_shard_in_the_layout(tmp_path, caplog):
    caplog.set_level("INFO", "hiradix")
    for shard in (None, "whole", "0 of 2", "1 of 2"):
        tiny_cache(tiny_model(), storage=Storage(tmp_path, model="one name", shard=shard)).close()
    unnamed, whole, *halves = (
        set(re.findall(r"(\w+) ([0-9a-f]{8})\b", m)) for m in caplog.messages
    )
    assert unnamed == whole
    for ours, theirs in ((whole, halves[0]), halves):
        assert {part for part, _ in ours - theirs} == {"fingerprint", "layout"}


def test_storage_that_a_flush_turned_off_stays_off_through_a_change(tmp_path):
    model = tiny_model()
    with tiny_cache(model, storage=Storage(tmp_path, model="one name")) as cache:
        cache.flush()
        model.load_state_dict(tiny_model(seed=1).state_dict())
        checked_ask(model, cache, PROMPT)
        assert not cache.capacity().storage_on
        cache.flush(model="one name")
        checked_ask(model, cache, PROMPT)
    assert [storage_hit(tiny_model(seed=seed), tmp_path) for seed in (0, 1)] == [0, 40]


def test_only_a_model_with_all_its_weights_needs_no_shard(tmp_path, monkeypatch):
    model = tiny_model()
    storage_hit(model, tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert storage_hit(model, tmp_path) == 40
    model.lm_head.weight.ds_id = 0  # As DeepSpeed marks a parameter that it has partitioned.
    with pytest.raises(InvalidArgumentError, match="which shard"):
        storage_hit(model, tmp_path)
