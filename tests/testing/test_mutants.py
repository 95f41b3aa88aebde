"""The stress machine finds one-line bugs in every part of the cache."""

import pytest
from mutants import MUTANTS

from hiradix.testing import LAYOUTS, stress

BUDGET = 10_000
ALL = {f"{area}-{name}": mutant for area in MUTANTS for name, mutant in MUTANTS[area].items()}


def run(owner, layout):
    layouts = [LAYOUTS[layout]] if layout else list(LAYOUTS.values())
    return stress(BUDGET, shrink_seconds=0, owners=[owner], layouts=layouts)


@pytest.mark.parametrize("name", ALL)
def test_it_is_caught(name, monkeypatch):
    mutant = ALL[name]
    mutant.install(monkeypatch)
    assert run(mutant.owner, mutant.layout).failure is not None


@pytest.mark.parametrize(
    ("owner", "layout"), sorted({(m.owner, m.layout or "") for m in ALL.values()})
)
def test_the_same_steps_pass_without_a_mutant(owner, layout):
    assert run(owner, layout).failure is None
