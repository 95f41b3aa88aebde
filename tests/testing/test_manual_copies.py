"""The manual copy engine moves bytes no earlier than it must."""

import pytest
import torch
from support import Request, assert_idle, kv_bytes, prompt, serve, small_cache, small_layout

from hiradix import CopyError, InvalidArgumentError, PrefixCache
from hiradix.testing import ManualCopies
from hiradix.testing._manual_copies import GARBAGE, ManualCopyEngine

TOKENS = prompt(1, 17)
LAYOUT = small_layout((None,) * 4)


@pytest.fixture
def restoring():
    """A step behind a held restore of 4 pages into zeroed pools, and a look at each layer's K."""
    copies = ManualCopies()
    pools = {(b.layer, b.name): torch.zeros(9, 4, *b.shape) for b in LAYOUT.buffers}
    with PrefixCache(LAYOUT, pools=pools, host_memory="64KiB", engine=copies) as cache:
        serve(cache, TOKENS)
        cache.evict_device()
        copies.complete()
        for pool in pools.values():
            pool.zero_()
        lease = cache.acquire(TOKENS)
        step = cache.prepare([(lease, TOKENS[16:])])
        pages = step.ragged_pages(0).indices[:4]  # The one table that comes without a wait.

        def look(layer):
            return pools[layer, "k"][pages].view(torch.uint8).view(16, -1)

        yield cache, copies, lease, step, look


def right(layer):
    return kv_bytes(LAYOUT.buffers[2 * layer], TOKENS[:16])


def test_a_wait_lands_its_layer_and_no_later_one(restoring):
    cache, copies, _, step, look = restoring
    assert not look(0).any()
    step.wait(1)
    assert torch.equal(look(0), right(0)) and torch.equal(look(1), right(1))
    assert not look(2).any()
    step.wait()
    cache.poll()
    assert torch.equal(look(3), right(3))
    assert [plan.direction for plan in copies.pending] == ["restore"]
    assert cache.stats().restores == 0
    copies.complete()
    cache.poll()
    assert cache.stats().restores == 1


def test_a_failed_copy_stops_part_way(restoring):
    cache, copies, lease, _, look = restoring
    copies.fail("restore", pages=3)
    assert torch.equal(look(2)[:12], right(2)[:12])
    assert (look(2)[12:] == GARBAGE).all()
    cache.poll()
    assert isinstance(lease.error, CopyError)


def test_a_restore_ends_after_its_backup_and_overtakes_later_ones():
    copies = ManualCopies()
    cache = small_cache(engine=copies)
    serve(cache, TOKENS)
    cache.evict_device()
    request = Request(cache, TOKENS)
    restore = copies.pending[-1]
    serve(cache, prompt(2, 8))
    later = [plan.id for plan in copies.pending if plan.id > restore.id]
    copies.complete("restore")
    assert restore.after and later
    assert [plan.id for plan in copies.pending] == later
    request.prefill().lease.release()
    assert_idle(cache)


def test_a_rejected_launch_is_a_failed_copy():
    copies = ManualCopies()
    cache = small_cache(engine=copies)
    copies.reject_next()
    serve(cache, TOKENS)
    assert_idle(cache)
    assert cache.stats().failed_copies == 1


def test_the_class_itself_is_a_factory():
    cache = small_cache(engine=ManualCopyEngine)
    serve(cache, TOKENS)
    cache.evict_device()
    assert serve(cache, TOKENS).host_hit == 16


def test_misuse_is_named():
    copies = ManualCopies()
    small_cache(engine=copies)
    with pytest.raises(InvalidArgumentError, match="no restore is pending"):
        copies.fail("restore")
    with pytest.raises(InvalidArgumentError, match="'backup' or 'restore'"):
        copies.complete("up")
    with pytest.raises(InvalidArgumentError, match="one cache"):
        small_cache(engine=copies)
