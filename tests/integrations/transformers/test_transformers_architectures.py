"""Each architecture gives plain `generate`'s log-probabilities, or is refused by name."""

from contextlib import nullcontext

import pytest
import torch
from architectures import CLASSES, small_model
from refusals import REFUSED_BY_CONFIG, REFUSED_ONCE_BUILT, REFUSED_WITH_A_WINDOW
from transformers import AutoConfig
from transformers_support import (
    TOLERANCE,
    ask,
    checked_ask,
    plain_logprobs,
    text,
    tiny_cache,
    tiny_model,
)

from hiradix import UnsupportedError
from hiradix.integrations.transformers import cache_for, layout_from_config

# Clear of the ids that mean padding or an image.
PROMPT = [token % 90 + 5 for token in text(0, 27)]


def assert_plain_answers(model, expected):
    """Cold in chunks, from a hit, and cold in one pass, after an image left its offset."""
    with cache_for(model, page_size=4, device_tokens=64, host_memory=0) as cache:
        for hit, chunk in ((0, 10), (24, None), (0, None)):
            for module in model.modules():
                if hasattr(module, "rope_deltas"):
                    module.rope_deltas = torch.tensor([[-3]])
            if not hit:
                cache.flush()
            options = {"attention_mask": torch.ones(1, len(PROMPT), dtype=torch.long)}
            match, _, logprobs = ask(model, cache, PROMPT, 4, prefill_chunk_size=chunk, **options)
            assert match.hit == hit
            assert (logprobs - expected).abs().max() <= TOLERANCE, (hit, chunk)


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl", "glm4v", "hunyuan_vl", "kosmos-2.5"])
def test_models_that_number_their_positions_themselves(kind):
    model = small_model(kind)
    assert_plain_answers(model, plain_logprobs(model, PROMPT, 4))


def test_text_between_two_images_neither_reads_nor_changes_their_offset():
    model = small_model("qwen2_5_vl")
    model.config.image_token_id, vision = 120, model.config.vision_config
    expected = plain_logprobs(model, PROMPT, 3)
    ids = torch.tensor([[5, 6, *[120] * 16, 7]])
    with cache_for(model, page_size=4, device_tokens=64) as cache:
        ask(model, cache, PROMPT[:12])
        model.generate(
            input_ids=ids,
            mm_token_type_ids=(ids == 120).int(),
            pixel_values=torch.randn(64, 3 * vision.temporal_patch_size * vision.patch_size**2),
            image_grid_thw=torch.tensor([[1, 8, 8]]),
            max_new_tokens=1,
        )
        for hit in (12, 24):  # The second reads what the first wrote.
            match, _, logprobs = ask(model, cache, PROMPT)
            assert match.hit == hit and (logprobs - expected).abs().max() <= TOLERANCE
            assert model.model.rope_deltas.tolist() == [[-12]]


def test_paligemma_counts_from_one_and_its_bidirectional_prompt_is_refused():
    model = small_model("paligemma", use_bidirectional_attention=False)
    assert_plain_answers(model, plain_logprobs(model, PROMPT, 4))
    with tiny_cache(model) as cache, pytest.raises(UnsupportedError, match="bidirectional"):
        ask(model, cache, PROMPT, token_type_ids=torch.zeros(1, 27, dtype=torch.long))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("moshi", "sliding_window that its attention mask does not apply"),
        ("qwen3_omni_moe_thinker", "sliding_window that its attention mask does not apply"),
        ("openai-gpt", "takes no KV cache"),
        ("kosmos-2", "generate of its own"),
        ("blip-2", "takes no KV cache"),
        ("idefics", "cross-attention"),
    ],
)
def test_refused_before_a_cache_is_made(kind, cause):
    with pytest.raises(UnsupportedError, match=cause):
        cache_for(small_model(kind, window=True), device_tokens=64)


@pytest.mark.parametrize("kind", ["phimoe", "qwen2_moe"])
def test_a_window_that_flash_attention_is_not_told_of_is_refused(kind):
    model = small_model(kind, window=True)
    with cache_for(model, device_tokens=64) as cache:
        checked_ask(model, cache, PROMPT)
        model.config._attn_implementation_internal = "flash_attention_2"
        with pytest.raises(UnsupportedError, match="flash_attention_2 does not apply"):
            ask(model, cache, PROMPT)


def test_a_subclass_that_hands_its_arguments_on_is_served():
    model = tiny_model("mistral")

    class Mine(type(model)):
        def forward(self, input_ids, attention_mask=None, **options):
            return super().forward(input_ids, attention_mask, **options)

    model.__class__ = Mine
    assert_plain_answers(model, plain_logprobs(model, PROMPT, 4))


def refusal(cause):
    """Expects a refusal with this cause, or else none."""
    return pytest.raises(UnsupportedError, match=cause) if cause else nullcontext()


def test_every_listed_refusal_is_of_an_architecture_that_exists():
    assert {*REFUSED_BY_CONFIG, *REFUSED_ONCE_BUILT, *REFUSED_WITH_A_WINDOW} <= CLASSES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("kind", CLASSES)
def test_every_architecture(kind):
    try:
        config = AutoConfig.for_model(kind)
    except Exception as error:
        pytest.skip(f"it has no default config: {error!r:.80}")
    with refusal(REFUSED_BY_CONFIG.get(kind)):
        layout_from_config(config)
    if kind in REFUSED_BY_CONFIG:
        return
    for window in {False, hasattr(config.get_text_config(), "sliding_window")}:
        try:
            model = small_model(kind, window=window)
            expected = plain_logprobs(model, PROMPT, 4)
        except Exception as error:
            pytest.skip(f"transformers alone cannot run a small one: {error!r:.80}")
        with refusal(REFUSED_ONCE_BUILT.get(kind) or (window and REFUSED_WITH_A_WINDOW.get(kind))):
            assert_plain_answers(model, expected)
