"""Which engines share stored KV."""

import dataclasses
import typing
from fnmatch import filter as matching
from pathlib import Path

import pytest
import scheduled
import torch
import vllm
from fake_model import FakeWorker
from releases import NEWEST
from scheduled import Engine, StoringEngine
from support import prompt
from vllm.config import LoRAConfig, MultiModalConfig, VllmConfig

from hiradix import UnsupportedError
from hiradix.integrations._releases.release import Release
from hiradix.integrations.vllm import _harmless
from hiradix.integrations.vllm._releases import SERVER

A, HIT = prompt(1, 300), 288
LONG_ROPE = {"full_attention": {"rope_type": "longrope"}}


def options_of(section):
    """All that the identity looks at one by one, as `Section.name`."""

    def sections(annotation):
        if getattr(annotation, "__name__", "") in _harmless.OPTIONS:
            yield annotation
        for inner in typing.get_args(annotation):
            yield from sections(inner)

    harmless = _harmless.OPTIONS[section.__name__].split()
    for field in dataclasses.fields(section):
        yield f"{section.__name__}.{field.name}"
        for inner in () if field.name in harmless else sections(field.type):
            yield from options_of(inner)


def test_every_option_has_been_reviewed():
    """A new one is part of the identity by itself. List it here, or in `_harmless.py`."""
    matter = set(Path(__file__).with_name("options_that_matter.txt").read_text().split())
    harmless = {f"{s}.{name}" for s, names in _harmless.OPTIONS.items() for name in names.split()}
    options = {*options_of(VllmConfig), *options_of(LoRAConfig)}
    assert options - matter - harmless == set(), "in neither class"
    recorded = {one for r in SERVER.releases for one in Release(SERVER, r).known.options}
    assert (matter | harmless) - options - recorded == set(), "unknown to vLLM"
    assert matter & harmless == set()
    patterns = _harmless.VARIABLES.split()
    assert [p for p in patterns if not matching(recorded, p)] == []


def change(patch, path, value):
    """`path` starts at vLLM's configuration, or is a variable, or is its `version`."""
    if path == "version":
        patch.setattr(vllm, "__version__", value)
    elif path.isupper():
        patch.setenv(path, value)
    else:
        *parents, name = path.split(".")
        section = scheduled._engine_config(128)
        for parent in parents:
            section = getattr(section, parent)
        patch.setattr(section, name, value)


HARMLESS = {
    "model_config.served_model_name": "another name",
    "model_config.model": "/another/path",
    "model_config.hf_config._name_or_path": "/another/path",
    "model_config.max_model_len": 1024,
    "parallel_config.master_port": 1234,
    "scheduler_config.max_num_seqs": 4,
    "version": f"{vllm.__version__}.post1+cu130",
    "VLLM_PORT": "1234",
}
HARMFUL = {
    "model_config.hf_config.rms_norm_eps": 0.1,
    "model_config.multimodal_config": MultiModalConfig(mm_processor_kwargs={"resample": 0}),
    "model_config.hf_image_processor_config": {"resample": 0},
    "cache_config.mamba_ssm_cache_dtype": "float16",
    "additional_config": {"anything": 1},
    "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
    **({"cache_config.sliding_window_cache_dtype": "fp8"} if NEWEST else {}),
}


@pytest.mark.parametrize("path", HARMLESS | HARMFUL)
def test_only_a_harmless_change_keeps_the_store(tmp_path, monkeypatch, path):
    StoringEngine(tmp_path).serve(A)
    change(monkeypatch, path, (HARMLESS | HARMFUL)[path])
    engine = StoringEngine(tmp_path, blocks=100, host_memory="16MiB")
    assert engine.serve(A) == (0, HIT if path in HARMLESS else 0)


def test_the_context_length_counts_where_rope_depends_on_it(tmp_path, monkeypatch):
    change(monkeypatch, "model_config.hf_config.rope_parameters", LONG_ROPE)
    assert [StoringEngine(tmp_path).serve(A) for _ in range(2)] == [(0, 0), (0, HIT)]
    change(monkeypatch, "model_config.max_model_len", 1024)
    assert StoringEngine(tmp_path).serve(A) == (0, 0)


def test_a_drafts_weights_count(tmp_path, monkeypatch):
    hits = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        draft = torch.nn.Linear(2, 2)
        monkeypatch.setattr(FakeWorker, "get_draft_model", lambda _, draft=draft: draft)
        hits.append(StoringEngine(tmp_path).serve(A)[1])
    assert hits == [0, 0, HIT]


def test_without_a_model_storage_does_not_start_and_a_reset_empties_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(FakeWorker, "get_model", lambda _: torch.nn.Module())
    with pytest.raises(UnsupportedError, match="shows no model with weights"):
        StoringEngine(tmp_path)
    engine = Engine()
    engine.serve(A)
    assert engine.host_hit(A) == 0
