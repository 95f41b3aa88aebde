"""Releases of vLLM that hiradix has not seen, and the changes that would go wrong silently."""

import dataclasses
import logging

import pytest
import vllm
from planted import Planted, require_fresh_record, undeclared_capabilities
from releases import NEWEST
from scheduled import Engine, configure, layer, recurrent
from support import assert_public_keys, prompt
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.executor.abstract import Executor

import hiradix
from hiradix import LayoutError, UnsupportedError
from hiradix._base.errors import InvariantError
from hiradix.integrations import vllm as integration
from hiradix.integrations._releases import trial
from hiradix.integrations._releases.release import Release
from hiradix.integrations._releases.source import Source
from hiradix.integrations._releases.surface import Surface
from hiradix.integrations.vllm import _connector, _groups, _hooks, _scheduler
from hiradix.integrations.vllm._releases import SERVER

A, NEWER = prompt(1, 300), "0.99.0"
BASE = "distributed/kv_transfer/kv_connector/v1/base.py"
ON_THE_NEWEST = pytest.mark.skipif(not NEWEST, reason="a newer release is like the newest one")


def test_the_recorded_surface_is_that_of_this_release_and_of_this_code():
    surface = require_fresh_record(SERVER)
    assert undeclared_capabilities(surface, integration.HiradixConnector) == set()


@pytest.mark.parametrize("version", ["0.34.0", "0.35.0rc1"])
def test_an_older_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(UnsupportedError, match=f"0.35.0 and 0.36.0, but this is vLLM {version}"):
        Engine()


def test_a_post_release_and_a_local_build_are_supported(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", f"{vllm.__version__}.post1+cu130")
    assert Engine().connector.options.verify == "off"


@pytest.fixture
def newer(monkeypatch, tmp_path):
    """The installed release, under the next number."""
    major, minor, _ = vllm.__version__.split(".")
    configure()
    monkeypatch.setattr(vllm, "__version__", f"{major}.{minor}.1")
    monkeypatch.setenv("HIRADIX_CHECKS", str(tmp_path))
    return Release.running(SERVER)


def test_a_newer_release_starts_once_it_has_passed_and_then_has_the_canary_on(newer, caplog):
    with pytest.raises(UnsupportedError, match="Check it with `hiradix doctor --server vllm`"):
        Engine()
    newer.pass_file.touch()
    logging.getLogger("vllm.hiradix").addHandler(caplog.handler)
    engine = Engine()
    logging.getLogger("vllm.hiradix").removeHandler(caplog.handler)
    assert f"{newer} is untested" in caplog.text
    engine.serve(A)
    engine.workers[0].damage_host()
    engine.host_hit(A)  # The fake model would find any wrong KV.
    assert engine.stats.violations


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "SchedulerConfig.long_prefill_token_threshold",
            {"scheduling": {"long_prefill_token_threshold": 64}},
        ),
        (
            "MambaManager.Params.num_prefill_checkpoint_blocks",
            {"layers": [recurrent(checkpoints=True), None]},
        ),
        ("VLLM_USE_DEEP_GEMM", {}),
    ],
)
def test_an_unknown_option_is_refused_by_name_if_it_is_set(newer, monkeypatch, name, options):
    known = newer.known
    known.options.remove(name)
    monkeypatch.setattr(Surface, "load", lambda _: known)
    newer.pass_file.touch()
    Engine([recurrent(), None])
    if name in envs.environment_variables:
        monkeypatch.setenv(name, "0")
    with pytest.raises(UnsupportedError, match=f"- {name}, which vLLM .* has and hiradix has not"):
        Engine(**options)
    with monkeypatch.context() as patch:  # As if the server had chosen it during the check.
        patch.setenv(trial.VARIABLE, str(folder := newer.pass_file.parent))
        Engine(**options)
    newer.pass_file.write_text("\n".join(*trial.reports(folder, "settings")))
    assert Engine(**options).serve(A) == (0, 0)


def test_a_server_on_trial_leaves_the_users_store_and_recording_alone(tmp_path, monkeypatch):
    monkeypatch.setenv(trial.VARIABLE, str(tmp_path))
    (theirs := tmp_path / "theirs").mkdir()
    engine = Engine(storage=str(theirs), record=str(theirs / "trace.jsonl"))
    engine.serve(A)
    assert engine.connector.options.verify == "raise"
    assert list(theirs.iterdir()) == []
    assert trial.reports(tmp_path, "lengths") == [[16, 64, 2048]]


def test_a_scheduler_that_sees_no_tensors_does_not_start(monkeypatch):
    def from_an_empty_list(config, cache, _places, *others):
        places = _groups.places_of(dataclasses.replace(cache, kv_cache_tensors=[]))
        return _groups.block_map_of(config, cache, places, *others)

    monkeypatch.setattr(_scheduler, "block_map_of", from_an_empty_list)
    with pytest.raises(
        LayoutError, match=r"host page: \[256, 256, 256\] in the scheduler, \[32768"
    ):
        Engine()


@pytest.mark.parametrize("size", ["device_blocks", "tokens_in_a_block", "bytes_in_the_arena"])
def test_a_later_stage_that_differs_is_named(monkeypatch, size):
    made, sizes_of = [], _connector.sizes_of

    def last_differs(*arguments):
        made.append(sizes := sizes_of(*arguments))
        return sizes._replace(**{size: 7}) if len(made) == 4 else sizes

    monkeypatch.setattr(_connector, "sizes_of", last_differs)
    with pytest.raises(
        LayoutError, match=f"worker 3 .*\n- {size.replace('_', ' ')}: .*, 7 in the w"
    ):
        Engine(stages=[3, 3], ranks=2)


@ON_THE_NEWEST
@pytest.mark.parametrize(("length", "hit"), [(257, 192), (258, 256)])
def test_a_batch_invariant_model_is_left_two_tokens_to_prefill(length, hit):
    state = recurrent(block_size=64, checkpoints=True, padded=4 * 16384, prefill_chunk_alignment=64)
    engine = Engine(
        [state, layer(None, block_size=64)],
        caching={"prefix_cache_retention_interval": None},
        chunk=72,
    )
    engine.serve(A)
    assert engine.serve(A[:length]) == (hit, 0)
    assert engine.host_hit(A[:length]) == hit


def test_a_load_into_a_block_that_vllm_zeroes_is_an_error(monkeypatch):
    engine = Engine([recurrent(), None])
    engine.serve(A)
    assert engine.host_hit(A) == 288
    monkeypatch.setattr(type(engine.connector), "get_loaded_kv_cache_group_ids", lambda *_: ())
    with pytest.raises(InvariantError, match=r"zeroes or copies block .* while a load writes"):
        engine.host_hit(A)


def test_hashes_that_do_not_look_ahead_for_a_draft_are_refused(monkeypatch):
    monkeypatch.setattr(VllmConfig, "_resolve_num_hash_lookahead_tokens", lambda _: 0)
    with pytest.raises(UnsupportedError, match="num_hash_lookahead_tokens"):
        Engine([None, None], drafts=3, lookahead=1)


def test_a_patch_whose_target_is_gone_is_an_error(monkeypatch):
    monkeypatch.delattr(KVCacheManager, "get_computed_blocks_for_connector")
    with pytest.raises(
        UnsupportedError, match=r"KVCacheManager\.get_computed_blocks_for_connector"
    ):
        Engine()
    monkeypatch.delattr(Executor, "compile_or_warm_up_model")
    with pytest.raises(UnsupportedError, match=r"hook Executor\.compile_or_warm_up_model"):
        _hooks.hook_workers()


@pytest.fixture
def planted(tmp_path):
    return Planted(SERVER, tmp_path, NEWER)


@ON_THE_NEWEST
def test_a_hook_that_nothing_calls_is_an_error_at_start_up(planted, monkeypatch):
    scheduler = "v1/core/sched/scheduler.py"
    planted.edit(scheduler, r"self.connector.on_new_request\(", r"# \g<0>\n other.on_new_request(")
    planted.edit(scheduler, "get_computed_blocks_for_connector", "get_hit_for_connector")
    planted.edit(BASE, "def shutdown", "def close")
    monkeypatch.setattr(Source, "installed", lambda _: Source(planted.root))
    monkeypatch.setattr(vllm, "__version__", f"{vllm.__version__}+modified")
    with pytest.raises(UnsupportedError, match="_for_connector, on_new_request, shutdown, which"):
        integration.HiradixConnector  # noqa: B018


@ON_THE_NEWEST
def test_the_doctor_names_each_change_of_the_surface(planted):
    planted.checks.mkdir()
    passed = planted.checks / f"vllm-{NEWER}-hiradix-{hiradix.__version__}"
    passed.touch()
    planted.edit(BASE, r'(acceptance may drop\.\s*"""\s*return) True', r"\1 False")
    planted.edit(BASE, r"(def get_finished_count(?s:.*?)return) None", r"\1 1")
    planted.edit(BASE, r"(def on_new_request\(self, request: .Request.)", r"\1, wave: int = 0")
    planted.edit("v1/request.py", "skip_reading_external_kv", "reads_no_external_kv")
    planted.edit("v1/core/kv_cache_utils.py", r"lora_extra_keys \+ ", "[request.tenant] + ")
    planted.edit("config/cache.py", "\n    block_size:", "\n    rotate_keys: bool = False\\g<0>")
    planted.edit("v1/kv_cache_interface.py", r"\Z", "\nclass SparseSpec(AttentionSpec): ...\n")
    report = planted.doctor()
    found = report.pop("found")
    assert_public_keys("doctor --server", report)
    assert not (report["passed"] or passed.exists()) and "Hybrid model" not in found
    assert (
        "get_finished_count defaulted to None, and now to 1; hiradix inherits" in found["Defaults"]
    )
    assert "Request.skip_reading_external_kv is gone" in found["Names"]
    assert "on_new_request was (self, request: 'Request') -> None, and is now" in found["Names"]
    assert "generate_block_hash_extra_keys has changed" in found["Keys"]
    assert "CacheConfig.rotate_keys is new" in found["Options"]
    assert "SparseSpec is new" in found["Kinds of cache"]
    (declared,) = (
        c for c in report["changes"] if c["subject"] == "supports_lookahead_block_hashes"
    )
    assert declared["text"] == "defaulted to True, and now to False; hiradix has its own"
    assert not declared["breaks"]
