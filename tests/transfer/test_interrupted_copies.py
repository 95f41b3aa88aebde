"""A KeyboardInterrupt at each line of the copy path, and what `drain` and `close` leave."""

import gc
import sys
import weakref
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from engines import ENGINES
from support import small_layout
from test_host_memory import FakeCupy

from hiradix import ClosedError, _transfer
from hiradix._base.plans.copies import ArenaShape, CopyPlan, Extent, Transfer
from hiradix._transfer.device import gpu as _gpu
from hiradix._transfer.device import users
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.executor import Executor
from hiradix._transfer.host import memory as host
from hiradix._transfer.torch_copy_engine import CpuCopyEngine

WATCHED = (str(Path(_transfer.__file__).parent), _gpu.__file__, users.__file__)
SOURCES, TARGETS = np.arange(1, 13, dtype=np.int32), np.arange(13, 25, dtype=np.int32)
BYSTANDER = 25
SHAPE = ArenaShape.for_budget(1 << 20)


def interrupted(work, nth):
    """Whether `work` reached its `nth` line. A line counts the first two times that it runs."""
    visits, lines = Counter(), count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        if event == "line":
            visits[place := (frame.f_code, frame.f_lineno)] += 1
            if visits[place] <= 2 and next(lines) == nth:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    gc.disable()  # Another executor's finalizer would swallow the interrupt.
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
        gc.enable()
    return False


def make_pools(where):
    layout = small_layout([None, 8] * 4, page_size=16)
    return Pools(layout, torch.empty(0, device=where).device, [BYSTANDER] * 2, {})


def start_round_trip(copier, ids):
    offset, extents = 0, []
    for page in copier.memory.pools.formats:
        extents.append((Extent(offset, len(SOURCES), page.slice_bytes),))
        offset += len(SOURCES) * page.slice_bytes
    after = 0
    for direction, handles in (("backup", SOURCES), ("restore", TARGETS)):
        transfers = tuple(Transfer(c, handles, runs) for c, runs in enumerate(extents))
        copier.submit(CopyPlan(id_ := next(ids), direction, transfers, after))
        after = id_
    return after


def streams_of(engine):
    lanes = getattr(engine, "streams", {}).values()
    return [s for lane in lanes for s in lane] + [*filter(None, [getattr(engine, "stream", None)])]


@ENGINES
def test_after_an_interrupt_at_any_line_and_a_drain_copies_work(where, engine):
    pools, ids = make_pools(where), count(1)
    copier, buffers = Executor(pools, SHAPE, copy_engine=engine), [*pools.raw[0], *pools.raw[1]]
    streams = streams_of(copier.copy_engine)

    def work():
        copier.wait(start_round_trip(copier, ids), 0)
        copier.finished("backup", wait=True)
        copier.drain()

    for nth in count():
        for raw in buffers:
            raw[1:BYSTANDER].random_(1, 256)
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(4_000_000)
        if not interrupted(work, nth):
            break
        # These take the memory of any page numbers that were freed under a copy.
        decoys = [torch.full((12,), BYSTANDER, dtype=torch.int32, device=where) for _ in range(12)]
        copier.drain()
        del decoys
        assert all(stream.query() for stream in streams), nth
        assert where == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream(), nth
        assert copier.finished("backup") == copier.finished("restore") == [], nth

        for raw in buffers:
            raw[1:BYSTANDER].random_(1, 256)
        start_round_trip(copier, ids)
        results = [*copier.finished("restore", wait=True), *copier.finished("backup", wait=True)]
        assert [result.error for result in results] == [None, None], nth
        pages = torch.stack(buffers).cpu()
        assert torch.equal(pages[:, TARGETS], pages[:, SOURCES]), nth
        assert not pages[:, [0, BYSTANDER]].any(), nth
    assert nth > 50
    copier.close()


@ENGINES
def test_close_can_be_repeated_and_frees_the_memory_of_an_executor_that_is_kept(where, engine):
    for nth in count():
        copier = Executor(make_pools(where), SHAPE, copy_engine=engine)
        start_round_trip(copier, count(1))
        memory, streams = copier.memory, streams_of(copier.copy_engine)
        held = [memory.host.bytes, memory.pools.raw[0][0], copier.copy_engine]
        held = [weakref.ref(each) for each in held]
        del memory
        was_interrupted = interrupted(copier.close, nth)
        copier.close()
        assert all(stream.query() for stream in streams), nth
        assert [each() for each in held] == [None] * 3, nth
        if not was_interrupted:
            break
    assert nth > 10
    copier.drain()
    with pytest.raises(ClosedError):
        start_round_trip(copier, count(1))


def test_nothing_stays_pinned_after_an_interrupt_at_any_line(monkeypatch):
    monkeypatch.setattr(host, "cpus_near", lambda _: set())
    for nth in count():
        memory, cupy = host.HostMemory(ArenaShape(chunks=2, plane_bytes=4096)), FakeCupy()

        def work(memory=memory, cupy=cupy):
            memory.pin(cupy, torch.device("cpu"))
            memory.unpin()

        if not interrupted(work, nth):
            break
        memory.unpin()
        assert cupy.locked == {}, nth
    assert nth > 15


def test_a_copy_whose_state_cannot_be_read_has_stopped_before_it_counts_as_failed():
    class Unreadable(CpuCopyEngine):
        running = False

        def submit(self, *_):
            self.running = True
            return self

        def done(self):
            raise RuntimeError("the query was refused")

        def drain(self):
            self.running = False

    copier = Executor(make_pools("cpu"), SHAPE, copy_engine=Unreadable)
    start_round_trip(copier, count(1))
    assert [result.error for result in copier.finished("backup")] == ["the query was refused"]
    assert not copier.copy_engine.running
