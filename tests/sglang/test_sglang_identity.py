"""Which of SGLang's options keep servers from sharing stored KV."""

from fnmatch import filter as matching
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from in_process import configured
from sglang.srt import environ
from sglang.srt.server_args import ServerArgs

from hiradix import UnsupportedError
from hiradix.integrations.sglang import _harmless
from hiradix.integrations.sglang._identity import Weights


def test_every_option_has_been_reviewed():
    """A new one is part of the identity by itself. List it here, or in `_harmless.py`."""
    matter = set(Path(__file__).with_name("options_that_matter.txt").read_text().split())
    harmless, options = set(_harmless.OPTIONS.split()), set(ServerArgs.__struct_fields__)
    assert options - matter - harmless == set(), "in neither class"
    assert (matter | harmless) - options == set(), "unknown to SGLang"
    assert matter & harmless == set()
    variables = [field.name for field in environ._registered_fields()]
    assert [p for p in _harmless.VARIABLES.split() if not matching(variables, p)] == []


def runner(seed=0, scalar=1.0):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 2)
    model.register_buffer("layer_scalar", torch.tensor(scalar))
    model.register_buffer("scratch", torch.empty(8).uniform_(), persistent=False)
    config = SimpleNamespace(hf_config=transformers.LlamaConfig(), context_len=512)
    return SimpleNamespace(model=model, model_config=config)


def identity(*runners, **options):
    with configured():
        weights = Weights(ServerArgs(model_path="dummy", **options), lambda: runners or [runner()])
        weights.require_visible()
        weights.post()
        return weights.identity("tag")


@pytest.mark.parametrize(
    "options",
    [
        {"training_free_loop": {"start": 0}},
        {"forward_hooks": [{"name": "steer"}]},
        {"model_impl": "transformers"},
        {"rl_on_policy_target": "fsdp"},
    ],
)
def test_an_option_that_changes_kv_shows_in_its_part(options):
    ours = identity(**options)
    assert ours != identity() == ours._replace(options=identity().options)


def test_a_variable_counts_unless_it_is_harmless(monkeypatch):
    plain = identity()
    monkeypatch.setenv("SGLANG_LOG_MS", "1")
    assert identity(port=1234, api_key="secret") == plain
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    assert identity() != plain


def test_buffers_and_drafts_count():
    models = [[runner()], [runner(scalar=0.25)], [runner(), runner(1)], [runner(), runner(2)]]
    assert len({identity(*runners).weights for runners in models}) == len(models)


def test_storage_is_refused_where_a_digest_would_miss_weights():
    with pytest.raises(UnsupportedError, match="--kt-weight-path keeps some weights outside"):
        identity(kt_weight_path="/experts")
    with pytest.raises(UnsupportedError, match="shows no model with weights"):
        identity(SimpleNamespace(model=torch.nn.Module()))
