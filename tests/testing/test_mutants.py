"""The stress machine finds one-line bugs in every part of the cache."""

import pytest
from mutants import MUTANTS

from hiradix.testing import LAYOUTS, stress

# Most are caught within 2,500 steps, but each new rule or layout draws all steps anew.
BUDGET = 50_000
ALL = {f"{area}-{name}": mutant for area in MUTANTS for name, mutant in MUTANTS[area].items()}
SLOW = {
    "engines-fork_overtakes_a_backup",
    "engines-fork_starts_from_a_stale_state",
    "owners-pages_of_a_stale_step_reused",
    "translation-unlink_undoes_a_new_link",
    "storage-salt_left_out",
    "storage-read_outlives_a_flush",
    "storage-overflow_of_a_read_ignored",
}


def run(mutant, steps):
    layouts = [LAYOUTS[mutant.layout]] if mutant.layout else None
    return stress(steps, shrink_seconds=0, owners=[mutant.owner], layouts=layouts)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in ALL]
)
def test_it_is_caught_by_steps_that_pass_without_it(name):
    mutant = ALL[name]
    with pytest.MonkeyPatch.context() as monkeypatch:
        mutant.install(monkeypatch)
        report = run(mutant, BUDGET)
    assert report.failure is not None
    assert run(mutant, report.steps).failure is None
