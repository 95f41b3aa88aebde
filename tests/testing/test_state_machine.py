"""The hypothesis state machine, as a user runs it."""

import sys

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from hiradix import InvalidArgumentError, Layout, UnsupportedError
from hiradix.testing import LAYOUTS, state_machine

# Large enough that decoded tokens enter the tree in batches, and evictions take several pages.
OWN_LAYOUT = Layout.for_attention(
    [128, None, 32], kv_heads=2, head_dim=4, dtype="bfloat16", page_size=1
)

TestOwnLayout = state_machine(OWN_LAYOUT).TestCase
TestOwnLayout.settings = settings(TestOwnLayout.settings, max_examples=6, derandomize=True)


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_violation(name):
    machine = state_machine(LAYOUTS[name])
    chosen = settings(machine.TestCase.settings, max_examples=8, derandomize=True)
    run_state_machine_as_test(machine, settings=chosen)


def test_a_bad_layout_is_refused_at_once():
    with pytest.raises(InvalidArgumentError, match="must be a Layout"):
        state_machine("hybrid")


def test_without_hypothesis_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(UnsupportedError, match=r"\[testing\]"):
        state_machine(LAYOUTS["hybrid"])
