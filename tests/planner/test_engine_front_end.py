"""Sequences of calls that only a scheduler like SGLang's makes."""

from hiradix.testing import LAYOUTS, Machine, Setup


def test_a_match_may_lose_its_unheld_end_before_the_request_is_admitted():
    """The request matches pages beyond its hit, and an update then empties the tree."""
    with Machine(Setup(LAYOUTS["state-and-window"], (12, 9, 9), owner="engine")) as machine:
        machine.serve(grow=21)
        machine.acquire(cut=32, grow=4, token=1)
        machine.update_weights(changed=1)
        machine.forward()
    assert machine.totals["requests"] == 2
