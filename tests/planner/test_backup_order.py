"""`backup` starts with a short copy, which tiny caches show only with a tiny batch."""

import pytest
from support import prompt, serve, small_cache, small_layout

from hiradix import testing


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    for module in ("copies", "owners.device"):
        monkeypatch.setattr(f"hiradix._planner.{module}.BATCH_BYTES", 1)


def test_a_short_head_goes_first_and_the_rest_follows():
    layout, copies = small_layout((None,)), testing.ManualCopies()
    # With no room to spare on the host, nothing is backed up early.
    cache = small_cache(layout, full=256, host=8 * layout.page_bytes[0], engine=copies)
    serve(cache, prompt(1, 33))
    assert not copies.pending
    cache.backup()
    assert [len(plan.transfers[0].handles) for plan in copies.pending] == [1, 7]
    cache.evict_device()
    assert serve(cache, prompt(1, 33)).host_hit == 32


def test_the_stress_machine_finds_nothing():
    assert testing.stress(3000, owners=["own"]).failure is None
