"""`hiradix demo`, and that it fails when a guarantee does."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import typer
from support import assert_public_keys
from transformers_support import tiny_config, tiny_model, tiny_tokenizer
from typer.testing import CliRunner

from hiradix import HiradixError
from hiradix._cli.demo import models as demo_models
from hiradix._cli.demo import run as demo_run
from hiradix._cli.demo.command import demo
from hiradix._cli.demo.models import read_config
from hiradix._planner.device_pages import OwnPages
from hiradix.integrations.transformers import layout_from_config
from hiradix.integrations.transformers._kv import PagedCache
from hiradix.integrations.transformers._request import CACHE_ARGUMENT

app = typer.Typer()
app.command()(demo)
TINY = ("--model", "random:tiny", "--tokens", "160")


def invoke(*arguments, device="cpu"):
    return CliRunner().invoke(app, ["--device", device, *map(str, arguments)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_json(device, dtype):
    result = invoke(*TINY, "--dtype", dtype, "--new-tokens", 2, "--json", device=device)
    assert result.exit_code == 0, result.exception
    report = json.loads(result.stdout)
    assert_public_keys("demo", report)
    assert [(r["tier"], r["prompt_tokens"], r["cached_tokens"]) for r in report["runs"]] == [
        ("cold", 168, 0),
        ("device", 168, 160),
        ("host", 168, 160),
    ]
    for run in report["runs"]:
        assert run["ttft_ms"] > 0
        assert run["max_logprob_error"] <= (1e-4 if dtype == "float32" else 0.1)
    assert report["rounding_error"] < report["allowed_error"] < (1e-4 if dtype == "float32" else 1)
    assert report["host_equals_device"] and report["compared_tokens"] == 2
    assert report["restored_kv_equal"]
    # Ten FULL pages of one layer and four SWA pages of five, with rows of 2 x 2 x 16 numbers.
    assert report["overwritten_pages"] == report["document_pages"] == 14
    assert report["restored_bytes"] == (10 + 4 * 5) * 16 * 64 * (4 if dtype == "float32" else 2)
    assert report["moved_pages"] > 7
    assert report["storage_run"]["cached_tokens"] == 160 and report["storage_equals_device"]
    assert 0.6 < report["stored_bytes"] / report["restored_bytes"] < 1.01


@pytest.mark.parametrize("tokens", [16, 104, 2300])
def test_lengths_at_a_page_edge_and_beyond_one_chunk(tokens):
    result = invoke("--model", "random:tiny", "--tokens", tokens, "--json")
    assert result.exit_code == 0, result.exception
    assert json.loads(result.stdout)["runs"][2]["cached_tokens"] == (tokens + 7) // 16 * 16


@pytest.mark.parametrize("kind", ["gpt_neo", "mistral", "llama"])
def test_the_table_for_a_folder_whose_name_looks_like_markup(tmp_path, kind):
    folder = tmp_path / "[bold]model"
    tiny_model(kind).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    result = invoke("--model", folder, "--new-tokens", 2)
    assert result.exit_code == 0, result.exception
    for expected in (str(folder), "cold", "device", "host", "storage", "tokens: yes", "Answer:"):
        assert expected in result.stdout


def test_a_wrong_translation_after_the_restore_fails_the_demo(monkeypatch):
    link = OwnPages.link
    monkeypatch.setattr(
        OwnPages, "link", lambda self, c, full, swa: link(self, c, full, np.roll(swa, 1))
    )
    result = invoke(*TINY, "--json")
    assert result.exit_code != 0
    assert "host run's error" in str(result.exception)
    report = json.loads(result.stdout)
    assert not report["host_equals_device"] and not report["restored_kv_equal"]
    cold, device, host = (run["max_logprob_error"] for run in report["runs"])
    assert max(cold, device) <= report["allowed_error"] < 1e-4 < host


def scale_logits(monkeypatch, factor):
    """Multiplies the demo model's logits by `factor(tokens in the pass, the pass's KV cache)`."""
    load = demo_models.load

    def hook(_, args, kwargs, output):
        output.logits *= factor(kwargs["input_ids"].shape[1], kwargs[CACHE_ARGUMENT])

    def load_with_hook(*arguments):
        subject = load(*arguments)
        subject.model.register_forward_hook(hook, with_kwargs=True)
        return subject

    monkeypatch.setattr(demo_models, "load", load_with_hook)


def test_a_machine_that_rounds_a_short_pass_otherwise_passes(monkeypatch):
    scale_logits(monkeypatch, lambda tokens, _: 1.01 if tokens == 8 else 1)
    result = invoke(*TINY, "--json")
    assert result.exit_code == 0, result.exception
    report = json.loads(result.stdout)
    assert report["rounding_error"] > 1e-3
    assert max(run["max_logprob_error"] for run in report["runs"]) < 1e-5


def test_a_small_error_that_the_machines_rounding_does_not_explain_fails(monkeypatch):
    scale_logits(monkeypatch, lambda _, kv: 1 + 5e-5 * isinstance(kv, PagedCache))
    report = json.loads(invoke(*TINY, "--json").stdout)
    assert max(run["max_logprob_error"] for run in report["runs"]) < 1e-4
    assert [failure.partition("'s error")[0] for failure in report["failures"]] == [
        f"the {tier} run" for tier in ("cold", "device", "host", "storage")
    ]


def test_logits_that_are_not_finite_fail_in_valid_json(monkeypatch):
    scale_logits(monkeypatch, lambda tokens, _: float("nan") if tokens == 168 else 1)
    result = invoke(*TINY, "--new-tokens", 1, "--json")
    assert "plain transformers' log-probabilities are not finite" in str(result.exception)
    report = json.loads(result.stdout)
    assert report["allowed_error"] is report["runs"][0]["max_logprob_error"] is None


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2, 3, 4])
def test_the_default_model_passes_with_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        result = invoke("--json")
    finally:
        torch.set_num_threads(before)
    if "cannot load the model" in str(result.exception):
        pytest.skip(str(result.exception))
    assert result.exit_code == 0, result.exception


def test_eviction_without_overwriting_fails_the_demo(monkeypatch):
    monkeypatch.setattr(demo_run, "_traffic", lambda _, cache, __: cache.evict_device())
    assert "overwrote only 0 of 14" in str(invoke(*TINY).exception)


def test_cudnn_attention_is_off_during_the_demo_only(monkeypatch):
    attend, seen = torch.nn.functional.scaled_dot_product_attention, set()

    def spy(*args, **kwargs):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    assert invoke(*TINY).exit_code == 0
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.gpu
def test_a_long_document_in_bf16_repeats_bit_for_bit():
    result = invoke("--model", "random:gemma3-4b", "--json", device="cuda")
    assert result.exit_code == 0, result.exception
    report = json.loads(result.stdout)
    assert report["host_equals_device"] and report["runs"][2]["cached_tokens"] == 32768


def test_bad_input(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path / "bare")
    tiny_config("t5").save_pretrained(tmp_path / "t5")
    for arguments, cause in [
        (("--model", "random:huge"), "not one of random:tiny"),
        (("--model", tmp_path / "missing"), "not a folder"),
        (("--model", "not a/model/name"), "cannot load"),
        (("--model", tmp_path / "bare"), "cannot load"),
        (("--model", tmp_path / "t5"), "encoder-decoder"),
        (("--model", "random:tiny", "--tokens", 10**6), "131072 positions"),
        (("--device", "abacus"), "device must be"),
    ]:
        result = invoke(*arguments, "--json")
        assert isinstance(result.exception, HiradixError) and cause in str(result.exception)
        assert not result.stdout


def test_the_shape_of_gemma3_4b():
    full, swa = layout_from_config(read_config("random:gemma3-4b")).components
    assert (len(full.buffers), len(swa.buffers), swa.window) == (2 * 5, 2 * 29, 1024)
    assert {buffer.shape for buffer in (*full.buffers, *swa.buffers)} == {(4, 256)}


@pytest.mark.parametrize(
    ("missing", "argument", "expected"),
    [("torch", "--help", "--model"), ("transformers", "--json", "hiradix[transformers]")],
)
def test_without_a_heavy_package(missing, argument, expected):
    code = f"import sys; sys.modules[{missing!r}] = None; from hiradix._cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "demo", argument], capture_output=True, text=True
    )
    assert done.returncode == (argument != "--help")
    assert expected in done.stdout + done.stderr and "Traceback" not in done.stderr
