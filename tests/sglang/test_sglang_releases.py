"""Releases of SGLang that hiradix has not seen, and the changes that would go wrong silently."""

import dataclasses
from pathlib import Path

import cpu_server
import msgspec
import pytest
import sglang
from in_process import Scheduler, configured, context_for, create, hybrid, mha
from planted import Planted, doctor, require_fresh_record, undeclared_capabilities
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.mem_cache import base_prefix_cache as base
from sglang_server import ServerStopped

from hiradix import UnsupportedError
from hiradix._cli.doctor.tiny_models import save_tiny_model
from hiradix.integrations._releases.release import Release
from hiradix.integrations._releases.source import Source
from hiradix.integrations._releases.surface import Surface
from hiradix.integrations.sglang import _hooks
from hiradix.integrations.sglang._cache import HiradixCache
from hiradix.integrations.sglang._releases import SERVER

NEWER, BASE = "1.99.0", "srt/mem_cache/base_prefix_cache.py"
NEW_FIELD = 'rotate_keys: A[bool, Arg(help="Rotate.", aliases=["--spin"])] = False'
NEW_OPTION = "\n    radix_eviction_policy:", f"\n    {NEW_FIELD}\\g<0>"
KERNELS = "--attention-backend triton --sampling-backend pytorch --grammar-backend none"
ON_THE_CPU = f"-- {KERNELS} --device cpu --dtype float32 --mem-fraction-static 0.5".split()
RIG = {
    "paths": str(Path(__file__).with_name("rig")),
    "SGLANG_PLATFORM": "hiradix_rig",
    "RIG_FEATURES": "states",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    **dict.fromkeys(("OMP_NUM_THREADS", "TRITON_INTERPRET", "TORCHDYNAMO_DISABLE"), "1"),
}


@pytest.fixture
def planted(tmp_path):
    return Planted(SERVER, tmp_path, NEWER)


def test_the_recorded_surface_is_that_of_this_release_and_of_this_code():
    undeclared = undeclared_capabilities(require_fresh_record(SERVER), HiradixCache)
    assert undeclared == {"supports_media_prefix"}  # The constructor sets it.


def test_an_older_release_is_refused(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "0.5.23")
    with pytest.raises(UnsupportedError, match=r"supports SGLang 1.0.1, but this is SGLang 0.5.23"):
        create(None)


def test_an_unknown_option_is_refused_by_name_if_it_is_set(monkeypatch, tmp_path):
    monkeypatch.setattr(sglang, "__version__", NEWER)
    monkeypatch.setenv("HIRADIX_CHECKS", str(tmp_path))
    (release := Release.running(SERVER)).pass_file.touch()
    known, variable = release.known, "SGLANG_MAMBA_CONV_DTYPE"
    known.options = [
        one for one in known.options if not one.endswith((".stream_interval", variable))
    ]
    monkeypatch.setattr(Surface, "load", lambda _: known)
    with configured():
        assert create(context_for(mha("cpu"))).runtime.canary is not None
    monkeypatch.setenv(variable, "float32")
    cause = f"(?s)- {variable}, which SGLang {NEWER} has.*- --stream-interval, which"
    with configured(), pytest.raises(UnsupportedError, match=cause):
        context = context_for(mha("cpu"))
        context.server_args = msgspec.structs.replace(context.server_args, stream_interval=7)
        create(context)


def test_a_renamed_hook_is_an_error_at_start_up(planted, monkeypatch):
    planted.edit("srt/mem_cache/**/*.py", "_abandon_attempt", "release_aborted_request")
    monkeypatch.setattr(Source, "installed", lambda _: Source(planted.root))
    monkeypatch.setattr(sglang, "__version__", f"{sglang.__version__}+modified")
    with pytest.raises(UnsupportedError, match="overrides or patches _abandon_attempt, which"):
        create(None)


def test_a_step_of_the_options_that_can_no_longer_be_hooked_is_an_error(monkeypatch):
    monkeypatch.setattr(resolution_hooks, "_OVERRIDABLE_HOOKS", frozenset())
    monkeypatch.setattr(_hooks, "_hook_resolution", _hooks._hook_resolution.__wrapped__)
    with pytest.raises(ValueError, match="'handle_hicache' is not an overridable"):
        create(None)


def test_the_order_of_a_records_fields_does_not_matter(monkeypatch):
    names = [field.name for field in dataclasses.fields(base.EvictResult)]
    monkeypatch.setattr(base, "EvictResult", dataclasses.make_dataclass("Swapped", names[::-1]))
    with configured():
        scheduler = Scheduler(hybrid("cpu"))
        scheduler.run(list(range(4 * scheduler.pool.page_size)))
        evicted = scheduler.evict_all()
    assert evicted.num_tokens_evicted == 4 * scheduler.pool.page_size
    assert evicted.mamba_num_evicted == 0 and all(evicted.window_num_tokens_evicted.values())


def test_the_doctor_names_each_change_of_the_surface(planted):
    planted.edit("srt/**/*.py", "_abandon_attempt", "release_aborted_request")
    planted.edit("srt/**/*.py", "window_evictable_size", "swa_evictable_size")
    planted.edit("srt/managers/req.py", r"(get_evicted_seqlen\(self, sub_pool): str", r"\1: Kind")
    planted.edit(BASE, "window_num_tokens_evicted", "swa_num_tokens_evicted")
    planted.edit(BASE, r"(def claim_kv_row(?s:.*?)return) False", r"\1 True")
    updater = "srt/managers/scheduler_components/weight_updater.py"
    planted.edit(updater, "\n    def check_weights", "\n    def add_delta(self): ...\\g<0>")
    report = planted.doctor()
    found = report["found"]
    assert not report["passed"] and "Hybrid model" not in found
    for hook in ("_abandon_attempt", "window_evictable_size"):
        assert f"{hook} is no longer called" in found["Hooks"]
    assert "get_evicted_seqlen was (self, sub_pool: str) -> int, and is now" in found["Names"]
    assert "EvictResult.window_num_tokens_evicted is gone" in found["Names"]
    assert "claim_kv_row defaulted to False, and now to True; hiradix inherits" in found["Defaults"]
    assert "add_delta is new" in found["Keys"]


def test_real_requests_find_a_change_that_keeps_its_signature(planted):
    """SGLang keeps a window's cursor under other keys, and answers 0 for the one hiradix gives."""
    planted.edit("srt/**/*.py", r"\.get_evicted_seqlen\(", ".cursor_of(")
    getter = r"\n    def get_evicted_seqlen(\(self, sub_pool: str\) -> int:)"
    planted.edit("srt/managers/req.py", getter, r"\g<0>\n        return 0\n\n    def cursor_of\1")
    planted.edit(BASE, "def get_evicted_seqlen", "def cursor_of")
    report = planted.doctor(*ON_THE_CPU, **RIG)
    assert not report["passed"] and not planted.checks.exists()
    assert not any(change["breaks"] for change in report["changes"])
    assert "the server has stopped" in report["found"]["Hybrid model"]
    assert "ReqKvInfo.get_evicted_seqlen" in report["found"]["Hybrid model"]


def test_a_newer_release_starts_once_the_doctor_has_passed_it(planted, tmp_path):
    planted.edit("srt/arg_groups/fields/memory.py", *NEW_OPTION)
    model, env = cpu_server.Model(tmp_path / "model"), planted.env(RIG["paths"])

    def start():
        flags = "--page-size 4 --enable-hierarchical-cache --hicache-size 1"
        return cpu_server.start(model, tmp_path / "log", flags, HIRADIX_VERIFY="", **env)

    with start() as server, pytest.raises(ServerStopped, match="`hiradix doctor --server sglang`"):
        server.wait_until_ready()
    report = planted.doctor(*ON_THE_CPU, **RIG)
    assert report["passed"], report
    assert all(
        "15 answers" in report["found"][name] for name in ("Hybrid model", "Recurrent model")
    )
    with start() as server:
        assert model.error(server.wait_until_ready().generate(cpu_server.prompt(1))) < 1e-4
    assert f"SGLang {NEWER} is untested" in server.read_log()
    assert "the canary set to 'log'" in server.read_log()


@pytest.mark.slow
def test_the_users_own_line_keeps_its_store_and_may_not_set_an_unknown_option(planted, tmp_path):
    planted.edit("srt/arg_groups/fields/memory.py", *NEW_OPTION)
    (store := tmp_path / "store").mkdir()
    line = ["--model", save_tiny_model("Hybrid model", tmp_path / "model"), *ON_THE_CPU]
    line += ["--skip-tokenizer-init", "--max-total-tokens", "4096", "--port", "1"]
    line += ["--hicache-storage-backend", "file", "--file-storage-path", store]
    for flag in ("--rotate-keys", "--spin"):
        assert f"has not seen {flag}," in planted.doctor(*line, flag, **RIG)["found"]["Model"]
        assert not planted.checks.exists()
    assert planted.doctor(*line, **RIG, HIRADIX_RECORD=str(store / "trace"))["passed"]
    assert list(store.iterdir()) == []


@pytest.mark.gpu
@pytest.mark.slow
def test_it_passes_on_a_gpu():
    report = doctor(SERVER, "--", *KERNELS.split(), "--disable-flashinfer-autotune")
    assert report["passed"], report
