"""The stress machine finds one-line bugs in every part of the cache."""

import pytest
from mutants import MUTANTS

from hiradix.testing import LAYOUTS, stress

pytestmark = pytest.mark.mutants

BUDGET = 10_000
ALL = {f"{area}-{name}": mutant for area in MUTANTS for name, mutant in MUTANTS[area].items()}


@pytest.mark.parametrize("name", ALL)
def test_it_is_caught_by_steps_that_pass_without_it(name):
    mutant = ALL[name]
    layouts = [LAYOUTS[mutant.layout]] if mutant.layout else None
    with pytest.MonkeyPatch.context() as monkeypatch:
        mutant.install(monkeypatch)
        failure = stress(BUDGET, shrink_seconds=0, owners=[mutant.owner], layouts=layouts).failure
    assert failure is not None
    exec(failure.script, names := {})
    names["test_shrunk_failure"]()
