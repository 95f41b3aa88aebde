"""The seeded loop and `hiradix stress`."""

import ast
import json
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import typer
from planted import PLANTS
from support import small_layout
from typer.testing import CliRunner

from hiradix import InvalidArgumentError
from hiradix._cli.stress import stress as stress_command
from hiradix.testing import LAYOUTS, BrokenPromise, Machine, Setup, stress
from hiradix.testing import _draws as draws
from hiradix.testing import _oracle as oracle
from hiradix.testing import _setups as setups
from hiradix.testing._rules import RULES


def invoke(*arguments):
    app = typer.Typer()
    app.command()(stress_command)
    return CliRunner().invoke(app, arguments)


def pasted(script):
    names = {}
    exec(script, names)
    return names["test_shrunk_failure"]


def test_a_seeded_run_of_the_command_finds_no_violation():
    without_pytest = (
        "import sys; sys.modules['pytest'] = None; from hiradix._cli import main; main()"
    )
    command = [
        sys.executable,
        "-c",
        without_pytest,
        "stress",
        "--steps=15000",
        "--seed=1",
        "--json",
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert (report["steps"], report["violations"], report["failure"]) == (15000, 0, None)
    assert report["restores"] > 100 and report["evictions"] > 1000
    assert report["failed_copies"] > 10 and report["canary_reports"] > 0
    assert list(report["owners"]) == ["own", "engine", "host_only"]
    assert sum(report["owners"].values()) == 15000 and min(report["owners"].values()) > 3000
    assert "15000/15000" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("owner", setups.OWNERS)
def test_a_long_run_finds_no_violation(owner):
    failure = stress(50_000, seed=2, owners=[owner]).failure
    assert failure is None, f"{failure.error}\n{failure.script}"


@pytest.mark.gpu
@pytest.mark.parametrize("owner", setups.OWNERS)
def test_a_seeded_run_on_real_streams_finds_no_violation(owner):
    report = stress(3500, device="cuda", owners=[owner], shrink_seconds=0)
    assert report.failure is None, report.failure.error
    assert report.totals["restores"] > 20


def test_a_seed_repeats_its_run():
    first, again, other = (stress(700, seed).totals for seed in (5, 5, 6))
    assert first == again != other


def test_a_failure_exits_with_a_short_test_that_can_be_pasted(monkeypatch):
    with monkeypatch.context() as planted:
        PLANTS["missing_stream_wait"][0](planted)
        planted.setattr(draws, "_MODES", ("off",))  # Or the canary may see it first.
        result = invoke("--json")
        report = json.loads(result.stdout)
        assert (result.exit_code, report["violations"]) == (1, 1)
        script = report["failure"]["test"]
        assert script in result.stderr
        assert script.count("machine.") <= min(15, report["steps"] // 2)
        with pytest.raises(BrokenPromise, match="bytes"):
            pasted(script)()
    pasted(script)()  # It passes once the bug is gone.


def test_a_failure_on_an_own_layout_can_be_pasted(monkeypatch):
    PLANTS["hit_too_short"][0](monkeypatch)
    layouts = [small_layout((5, None), 2)]
    failure = stress(5000, layouts=layouts, owners=["engine"], shrink_seconds=1).failure
    assert "Component(" in failure.script and "owner='engine'" in failure.script
    with pytest.raises(BrokenPromise, match="hit"):
        pasted(failure.script)()


def test_damage_is_reported_when_the_same_commit_fails_to_start_a_backup():
    setup = Setup(LAYOUTS["page-1"], pages=(19, 6), host_bytes=12800, verify="raise", faults=True)
    with Machine(setup) as machine:
        machine.come_back()
        machine.forward()
        machine.come_back()
        machine.fail_copy(at_launch=1)
        machine.damage()
    assert (machine.totals["violations"], machine.totals["failed_copies"]) == (1, 1)


def test_a_restore_is_whole_when_making_room_for_it_splits_its_node():
    with Machine(Setup(LAYOUTS["two-windows"], pages=(57, 6, 11), host_bytes=5683)) as machine:
        machine.acquire(chunk=1, grow=13717)
        machine.come_back(chunk=9)
        machine.forward()
        machine.come_back(component=2)
        machine.forward()


def test_the_table_has_the_counts():
    result = invoke("--steps", "200")
    rows = dict(line.rsplit(maxsplit=1) for line in result.stdout.splitlines())
    assert (result.exit_code, rows["steps"], rows["violations"]) == (0, "200", "0")
    assert sum(int(rows[f"under {owner}"]) for owner in ("own", "engine", "host only")) == 200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 0}, "steps"),
        ({"seed": -1}, "seed"),
        ({"device": "tpu"}, "device"),
        ({"layouts": []}, "at least one Layout"),
        ({"layouts": ["hybrid"]}, "at least one Layout"),
        ({"layouts": LAYOUTS}, "must be a list"),
        ({"owners": []}, "owners must be"),
        ({"owners": "engine"}, "owners must be"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        stress(**{"steps": 10} | options)


def test_a_bad_setup_or_rule_argument_is_named():
    with pytest.raises(InvalidArgumentError, match="each of 2 components"):
        Setup(LAYOUTS["hybrid"], (8,))
    for name, value in (("owner", "sglang"), ("ranks", 3), ("chunks", 0)):
        with pytest.raises(InvalidArgumentError, match=name):
            Setup(LAYOUTS["hybrid"], (8, 8), **{name: value})
    with (
        Machine(Setup(LAYOUTS["hybrid"], (8, 8))) as machine,
        pytest.raises(InvalidArgumentError, match="leese"),
    ):
        machine.release(leese=1)


@pytest.mark.parametrize("seed", range(20))
def test_the_first_episodes_have_storage_state_packing_and_identical_ranks(seed):
    setups = [draws.draw_episode(n, None, Random(f"{seed} {n}"), "cpu", "own") for n in range(4)]
    assert any(setup.span for setup in setups) and any(setup.geometry.states for setup in setups)
    assert any(setup.pack for setup in setups) and any(setup.identical for setup in setups)


def test_the_oracle_imports_nothing_from_the_cache():
    nodes = ast.walk(ast.parse(Path(oracle.__file__).read_text()))
    imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    assert imports and not any("hiradix" in line or "from ." in line for line in imports)


def test_the_oracle_finds_a_hit_below_a_gap_in_the_window():
    def hit(window, bad):
        components = small_layout((None, window), page_size=4).components
        return oracle.longest_hit(["DDDHHH", "DH---H"], components, 4, 6, bad)

    assert hit(8, oracle.ABSENT) == 2
    assert hit(8, oracle.ABSENT + oracle.ON_HOST) == 1
    assert hit(5, oracle.ABSENT) == 6


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_bad_cache_is_refused_on_every_layout(name):
    with Machine(draws.draw_setup(LAYOUTS[name], Random(0), owner="own")) as machine:
        for which in RULES["misuse"].arguments["which"]:
            machine.misuse(kind=3, which=which)


def test_a_chunks_edge_inside_a_node_needs_none_of_its_window():
    options = {"host_bytes": 11182080, "pack": True, "owner": "host_only", "chunked": True}
    with Machine(Setup(LAYOUTS["packed-blocks"], pages=(72, 20), **options)) as machine:
        machine.serve(chunk=8, grow=1969, token=1)
        machine.serve(cut=55)
        machine.serve(base=1, cut=23, grow=3)
