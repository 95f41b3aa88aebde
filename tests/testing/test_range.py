"""The machine reaches the corners that it is meant to draw from."""

import threading

import numpy as np
import pytest
import torch

from hiradix._base.plans.host_pages import PageFormat
from hiradix._planner.frontends.own.admission import Admission
from hiradix._runtime.ranks import Agreement
from hiradix._transfer.codec import pack
from hiradix.testing import LAYOUTS, BrokenPromise, Machine, Setup, stress
from hiradix.testing import _oracle as oracle
from hiradix.testing._setups import OWNERS
from hiradix.testing._testbed import Testbed as Bed

every_owner = pytest.mark.parametrize("owner", OWNERS)


def setup(owner, device="cpu", pages=(40, 40), **options):
    return Setup(LAYOUTS["hybrid"], pages, 1 << 15, owner=owner, device=device, **options)


@pytest.fixture
def plans(monkeypatch):
    seen, submit = [], Bed.submit

    def record(bed, plan, *rest):
        seen.append(plan)
        return submit(bed, plan, *rest)

    monkeypatch.setattr(Bed, "submit", record)
    return seen


@every_owner
def test_a_copy_ends_only_once_it_has_on_both_ranks(owner):
    threads = set(threading.enumerate())
    with Machine(setup(owner, ranks=2)) as machine:
        machine.serve(grow=33)
        for rank, ended in ((2, False), (1, True)):
            machine.let_run(copies=8, rank=rank)
            machine.poll()
            assert bool(machine._driver.cache.stats().backups) == ended
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("owner", ["own", "engine"])
def test_ranks_that_do_not_agree_are_caught(owner, monkeypatch):
    monkeypatch.setattr(Agreement, "agree", lambda self, ended, *_: ended)
    with pytest.raises(BrokenPromise, match="second rank"), Machine(setup(owner, ranks=2)) as m:
        m.serve(grow=33)
        m.let_run(copies=8, rank=2)
        m.poll()


def test_a_rank_that_skips_a_collective_is_caught_at_once(monkeypatch):
    agree = Agreement.agree
    monkeypatch.setattr(Agreement, "agree", lambda a, *args: agree(a, *args) if a.rank else args[0])
    with pytest.raises(BrokenPromise, match="no collective"), Machine(setup("own", ranks=2)) as m:
        m.poll()


@every_owner
@pytest.mark.parametrize("where", [2, 3])
def test_damage_on_one_rank_is_reported(owner, where, device):
    with Machine(setup(owner, device, ranks=2, verify="raise", faults=True)) as machine:
        machine.serve(grow=33)
        machine.poll(wait=2)
        machine.damage(where=where)
    assert machine.totals["violations"] == 1


@every_owner
@pytest.mark.parametrize("together", [0, 1])
def test_twins_that_round_differently_raise_no_alarm(owner, together, device):
    with Machine(setup(owner, device, verify="raise", jitter=True)) as machine:
        machine.twins(grow=33, together=together)
        machine.forward(more=1)
        machine.come_back(chunk=1)
        machine.forward()
    assert (machine.totals["violations"], machine.totals["restores"]) == (0, 1)


def test_jitter_changes_the_bytes():
    with Machine(setup("host_only", jitter=True)) as machine:
        machine.twins(grow=33, together=1)
        pool = machine._driver.bed.pool(LAYOUTS["hybrid"].components[0].buffers[0]).view(
            torch.uint8
        )
        first, second = (pool[client.request.blocks[0][0]] for client in machine._driver.clients)
        assert 0 < (first ^ second).max() < 4


@every_owner
def test_an_answer_outgrows_the_swa_pool(owner, device):
    with Machine(setup(owner, device, pages=(40, 6))) as machine:
        machine.answer(windows=10)
        machine.come_back(chunk=1)
        assert machine._driver.clients[0].hit == 80


@every_owner
def test_copies_reach_every_chunk(owner, plans):
    with Machine(setup(owner, chunks=4)) as machine:
        for token in range(6):
            machine.serve(cut=64, grow=161, token=token)
    offsets = [e.offset for plan in plans for transfer in plan.transfers for e in transfer.extents]
    assert {offset >> 13 for offset in offsets} == {0, 1, 2, 3}


@pytest.mark.parametrize("owner", ["own", "host_only"])
def test_a_flush_meets_copies_in_both_directions(owner):
    with Machine(setup(owner)) as machine:
        machine.serve(grow=33)
        machine.poll(wait=2)
        machine.acquire(cut=64, grow=33, token=1)
        machine.forward()
        machine.flush_beside_copies(base=1)
        assert {p.direction for p in machine._driver.bed.manual.pending} == {"backup", "restore"}


@pytest.mark.parametrize("layout", ["packed", "packed-fp8"])
def test_some_slices_just_fit_and_some_just_overflow(layout):
    buffer, page = LAYOUTS[layout].buffers[0], PageFormat.of(LAYOUTS[layout])[0]
    prefixes = np.random.default_rng(0).integers(1 << 63, size=2000).astype(np.uint64)
    rows = oracle.kv(prefixes, 0, "kv", buffer.row_bytes, tame=buffer.dtype)
    _, sizes = pack(
        torch.from_numpy(rows).unfold(1, page.slice_bytes, 512).flatten(0, 1), page.kinds
    )
    over = set((sizes - page.usual_bytes).tolist())
    assert over & {-4, 0} and 4 in over
    assert (sizes <= page.usual_bytes).float().mean() > 0.8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_survives_a_pipelines_padding(layout):
    pages = (40,) * len(LAYOUTS[layout].components)
    with Machine(Setup(LAYOUTS[layout], pages, 1 << 22, owner="engine", pipeline=True)) as machine:
        machine.serve(grow=33)
        machine.come_back()
        machine.forward()
    assert machine.totals["restores"]


@pytest.mark.parametrize("pipeline", [False, True])
def test_storage_is_detached_and_still_has_its_objects(pipeline):
    with Machine(setup("engine", span=1, pipeline=pipeline)) as machine:
        machine.serve(grow=33)
        first = machine._driver.cache.runtime.storage
        for which in (2, 0):
            machine.come_back_from_storage(fault=6, which=which)
        assert machine._driver.cache.runtime.storage not in (None, first)
        assert machine._driver.cache.stats().hit_storage


@pytest.mark.parametrize("error", [-8, 8])
def test_a_wrong_limit_on_answers_is_caught(error, monkeypatch):
    right = Admission.require_room_to_end
    monkeypatch.setattr(
        Admission, "require_room_to_end", lambda self, end, chunk: right(self, end + error, chunk)
    )
    failure = stress(3000, layouts=[LAYOUTS["page-1"]], owners=["own"], shrink_seconds=0).failure
    assert "an answer that can" in str(failure.error)
