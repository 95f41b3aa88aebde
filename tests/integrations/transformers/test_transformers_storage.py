"""`generate` fetches by itself, and only what these very weights have computed."""

import pytest
import torch
from transformers_support import checked_ask, text, tiny_cache, tiny_model

from hiradix import InvalidArgumentError, Storage


def storage_hit(model, folder):
    """`checked_ask` compares its log-probabilities with plain transformers'."""
    with tiny_cache(model, storage=Storage(folder, model="one name")) as cache:
        checked_ask(model, cache, text(0, 41))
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
            assert checked_ask(model, cache, text(0, 41))[0].hit == 0
    assert storage_hit(tiny_model(seed=1), tmp_path) == 40


def test_weights_that_are_loaded_after_cache_for_get_their_own_objects(tmp_path):
    model = tiny_model()
    with tiny_cache(model, storage=Storage(tmp_path, model="one name")) as cache:
        model.load_state_dict(tiny_model(seed=1).state_dict())
        checked_ask(model, cache, text(0, 41))
    assert [storage_hit(tiny_model(seed=seed), tmp_path) for seed in (0, 1)] == [0, 40]


def test_weights_in_buffers_count(tmp_path):
    for scale in (1, 2):
        layer = (model := tiny_model()).model.layers[0].self_attn.v_proj
        weight = layer.weight.detach() * scale
        del layer.weight
        layer.weight = torch.nn.Buffer(weight)
        assert storage_hit(model, tmp_path) == 0


def test_another_model_than_that_of_cache_for_is_refused(tmp_path):
    cache = tiny_cache(tiny_model(), storage=Storage(tmp_path, model="one name"))
    with cache, pytest.raises(InvalidArgumentError, match="the model of its cache_for"):
        checked_ask(tiny_model(seed=1), cache, text(0, 41))
