"""`generate` fetches by itself, and only what these very weights have computed."""

import pytest
from transformers_support import checked_ask, text, tiny_cache, tiny_model

from hiradix import Storage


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
