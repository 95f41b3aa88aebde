import json
import shlex
import sys
from importlib.metadata import version

import pytest
import torch
from support import assert_public_keys
from typer.testing import CliRunner

from hiradix import InvariantError, Step
from hiradix._base.plans.codes import BF16
from hiradix._cli.app import app, main
from hiradix._cli.bench import suite
from hiradix._cli.bench.kv import load_sample
from hiradix._cli.bench.restore import Case, RestoreBench
from hiradix._cli.bench.states import measure_states
from hiradix._planner.device_pages import OwnPages
from hiradix._transfer.codec import pack, unpack

SMALL_BENCH = shlex.split(
    "bench --size 4MiB --row-bytes 584 --page-size 16 --repeats 1 --kv normal"
)


def run(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def small_bench(device):
    """The report of a run with a small host tier, as nearly all the time goes into filling that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suite, "_MIN_HOST_BYTES", 0)
        patch.setattr("hiradix._cli.bench.restore._TOP_UPS", 0)
        return json.loads(run(*SMALL_BENCH, "--device", device, "--json"))


@pytest.fixture(scope="module")
def report():
    return small_bench("cpu")


def test_bench_reports_each_case_beside_its_link_and_peers(report):
    assert_public_keys("bench", report)
    large, small = report["cases"]
    assert (large["row_bytes"], large["page_size"], small["bytes"]) == (584, 16, 1 << 20)
    assert large["bytes"] >= 4 << 20
    for case in report["cases"]:
        speeds = [case[f"{name}_gbps"] for name in ("link", "restore", "backup")]
        assert min(*speeds, case["peers"]["torch"], case["median_run_bytes"]) > 0
        assert case["peers"]["sglang"] is None
        assert min(case["packed_restore_gbps"], case["packed_backup_gbps"]) > 0
        assert case["pack_ratio"] >= 1.41 > case["fp8_pack_ratio"] >= 1.12
        assert case["fp8_restore_gbps"] > 0 == case["overflowed_pages"]
    assert report["burst"]["longest_start_ms"] > 0
    assert report["data"]["packed"] == "normally distributed values"
    states = report["states"]
    assert (states["states"], states["state_bytes"]) == (2, 30 * (4 * 128 * 128 + 2 * 256 * 3))
    assert min(states[f"{name}_gbps"] for name in ("link", "restore", "lone_restore")) > 0


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:hiradix uses its slow torch path")
def test_bench_runs_on_the_torch_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)  # tests/sglang would pass for the package.
    monkeypatch.setattr("hiradix._transfer.executor.extension_problem", lambda _: "it is absent")
    report = small_bench("cuda")
    assert report["engine"] == "torch"
    assert report["cases"][0]["restore_gbps"] > 0
    assert "restore_beside_gemms_gbps" not in report["cases"][0]


@pytest.mark.slow
def test_a_real_models_kv_packs(tmp_path):
    run("bench", "--kv", "EleutherAI/gpt-neo-125m", "--save-kv", str(tmp_path / "kv.pt"))
    source, values = load_sample(str(tmp_path / "kv.pt"))
    slices = values[:, : 1 << 17].reshape(-1, 4096).view(torch.uint8)
    packed, sizes = pack(slices, [BF16])
    assert (source, len(values)) == ("KV of EleutherAI/gpt-neo-125m", 24)
    assert sizes.max() < 8192 / 1.4 and torch.equal(unpack(packed, 8192, [BF16]), slices)


def test_the_version():
    assert run("--version") == f"{version('hiradix')}\n"


def test_bench_prints_a_table(report, monkeypatch):
    monkeypatch.setattr(suite, "run_suite", lambda *_: report)
    assert "The small restore took" in run(*SMALL_BENCH, "--device", "cpu")


def test_bench_starts_every_page_with_a_head_as_a_server_does():
    kv = (torch.arange(10_000) % 64).bfloat16()[None]
    bench = RestoreBench(Case(1 << 20, 256, 16, 4 << 20), torch.device("cpu"), kv=kv)
    with bench.cache:
        assert all((pool.view(-1, 64) == kv[0, :64]).all() for pool in bench._pools.values())


def test_bench_fails_on_wrong_bytes(monkeypatch):
    bench = RestoreBench(Case(4 << 20, 256, 16, 16 << 20), torch.device("cpu"))
    restore = type(bench)._restore

    def with_a_reversed_translation(*arguments, **options):
        link = OwnPages.link
        monkeypatch.setattr(OwnPages, "link", lambda s, c, full, swa: link(s, c, full, swa[::-1]))
        return restore(*arguments, **options)

    monkeypatch.setattr(RestoreBench, "_restore", with_a_reversed_translation)
    with pytest.raises(InvariantError, match="wrong bytes"):
        bench.measure(1, gemms=False)


def test_bench_fails_on_a_state_from_another_slot(monkeypatch):
    states = Step.states

    def in_reverse(step, layer):
        found = states(step, layer)
        return found._replace(sources=found.sources.flip(0))

    monkeypatch.setattr(Step, "states", in_reverse)
    with pytest.raises(InvariantError, match="wrong bytes"):
        measure_states(4 << 20, torch.device("cpu"), 1)


def test_doctor_names_the_path_and_each_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    report = json.loads(run("doctor", "--json"))
    findings = {finding["name"]: finding for finding in report["findings"]}
    assert report["path"] == ("torch" if torch.cuda.is_available() else "cpu")
    assert {"GPU", "Extension", "CuPy", "Lockable memory", "Link"} <= findings.keys()
    assert "extra [cuda1" in findings["CuPy"]["fix"]
    assert "[cuda1" in run("doctor")


@pytest.mark.parametrize(
    ("installed", "supported"),
    [("1.0.1", True), ("1.0.1.post2", True), ("1.0.1+cu130", True), ("1.0.1rc1", False)],
)
def test_doctor_says_whether_the_servers_are_supported(installed, supported, monkeypatch):
    monkeypatch.setattr("hiradix._cli.doctor.machine.version", lambda name: installed)
    findings = {found["name"]: found for found in json.loads(run("doctor", "--json"))["findings"]}
    assert findings["SGLang"]["found"].startswith(installed)
    assert (findings["SGLang"]["fix"] is None) == supported
    assert supported or "install sglang==1.0.1" in findings["SGLang"]["fix"]
    assert "run `hiradix doctor --server vllm`" in findings["vLLM"]["fix"]


@pytest.mark.gpu
def test_doctor_finds_the_fast_path():
    report = json.loads(run("doctor", "--json"))
    assert report["path"] == "cuda"
    assert [finding for finding in report["findings"] if finding["fix"]] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--size", "big"], "--size must be a size"),
        (["--size", "1"], "at least"),
        (["--row-bytes", "9"], "multiples of 8"),
        (["--kv", __file__], "not a file from --save-kv"),
        (["--kv", "nope.pt"], "no such file"),
        (["--kv", "normal", "--save-kv", __file__], "File exists"),
    ],
)
def test_an_error_is_one_line_and_a_failing_exit(monkeypatch, arguments, cause):
    monkeypatch.setattr(sys, "argv", ["hiradix", "bench", *arguments])
    with pytest.raises(SystemExit, match=f"^hiradix: .*{cause}"):
        main()
