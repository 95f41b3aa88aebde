"""The stress machine's checks can fail: each planted bug is caught by the check meant for it."""

import itertools
from random import Random

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from planted import PLANTS

from hiradix._library import cache as _cache
from hiradix.testing import LAYOUTS, BrokenPromise, _internals, state_machine, stress
from hiradix.testing import _draws as draws

BUDGET = 10_000


@pytest.fixture
def oracle_only(monkeypatch):
    """Neither the cache's invariant check nor its canary may take the credit."""
    monkeypatch.setattr(_cache, "check_own_pages", lambda planner: None)
    monkeypatch.setattr(_internals, "check_planner", lambda planner: [])
    monkeypatch.setattr(draws, "_MODES", ("off",))


def assert_caught(name, monkeypatch, **options):
    install, kinds = PLANTS[name]
    install(monkeypatch)
    failure = stress(BUDGET, shrink_seconds=0, **options).failure
    assert failure is not None
    assert failure.kind in kinds, failure.error


@pytest.mark.parametrize("name", [name for name in PLANTS if "canary" not in name])
def test_the_oracle_alone_catches(name, monkeypatch, oracle_only):
    layouts = [LAYOUTS["packed"]] if name.startswith("packed") else None
    assert_caught(name, monkeypatch, layouts=layouts, owners=["own"])


@pytest.mark.parametrize("name", [name for name in PLANTS if "canary" in name])
def test_a_faulty_canary_is_caught(name, monkeypatch):
    monkeypatch.setattr(draws, "_MODES", ("log", "raise"))
    assert_caught(name, monkeypatch, owners=["own"])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("engine", "translation_not_rebuilt"),
        ("engine", "source_freed_during_its_copy"),
        ("engine", "missing_stream_wait"),
        ("engine", "layer_waits_one_plane_early"),
        ("engine", "refusal_evicts"),
        *itertools.product(
            ["engine", "host_only"],
            ["media_ignored", "packed_overflow_ignored", "restore_leaks_a_lock"],
        ),
        ("host_only", "flush_misses_salted_requests"),
        ("host_only", "failed_copy_counts_as_done"),
    ],
)
def test_the_oracle_alone_catches_under_a_server(owner, name, monkeypatch, oracle_only):
    layouts = [LAYOUTS["packed"]] if name.startswith("packed") else None
    assert_caught(name, monkeypatch, layouts=layouts, owners=[owner])


def test_the_oracle_alone_has_no_canary(oracle_only):
    drawn = [draws.draw_setup(LAYOUTS["hybrid"], Random(seed), "cpu") for seed in range(100)]
    assert {setup.verify for setup in drawn} == {"off"}


def test_without_a_bug_the_oracle_alone_finds_nothing(oracle_only):
    assert stress(3000).failure is None


@pytest.mark.gpu
def test_a_missing_stream_wait_is_caught_on_real_streams(monkeypatch, oracle_only):
    assert_caught("missing_stream_wait", monkeypatch, device="cuda", owners=["own", "engine"])


@pytest.mark.parametrize("name", ["missing_stream_wait", "translation_not_rebuilt"])
def test_the_hypothesis_machine_catches(name, monkeypatch, oracle_only):
    install, kinds = PLANTS[name]
    install(monkeypatch)
    machine = state_machine(LAYOUTS["hybrid"])
    options = {"derandomize": True, "phases": [Phase.generate], "report_multiple_bugs": False}
    with pytest.raises(BrokenPromise, check=lambda error: error.kind in kinds):
        run_state_machine_as_test(machine, settings=settings(machine.TestCase.settings, **options))
