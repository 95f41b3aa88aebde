"""Every copy engine on an arena that several ranks share, all in this process."""

import numpy as np
import pytest
import torch
from engines import ENGINES

from hiradix import Buffer, Component, Layout
from hiradix._base.plans.codes import longest_packed
from hiradix._base.plans.copies import PACKED, PLANES, ArenaShape, CopyPlan, Extent, Transfer
from hiradix._base.plans.host_pages import Sharers, shared
from hiradix._runtime.shared_arena import memory_file
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.executor import Executor
from hiradix._transfer.host.memory import HostMemory

PAGES, SHAPE = 12, ArenaShape.for_budget(32 << 20)
LAYOUT = Layout(
    [
        Component(
            "mixed",
            [
                Buffer(0, "latent", (3000,), "bfloat16"),
                Buffer(1, "draft", (500,), "bfloat16", sharded=True),
                Buffer(2, "index", (133,), "uint8"),
                Buffer(3, "scale", (3,), "uint8", sharded=True),
            ],
        ),
        Component("identical", [Buffer(0, "row", (584,), "uint8")], 8),
        # Next to nothing in the other ranks' planes is this rank's.
        Component(
            "mostly sharded",
            [Buffer(1, "k", (2048,), "bfloat16", sharded=True), Buffer(2, "k", (9,), "uint8")],
            16,
        ),
        Component("state", [Buffer(4, "ssm", (8192,), "bfloat16")], state=True),
    ],
    page_size=4,
)


def contents(rank, component, buffer):
    own = buffer.sharded or component.state
    generator = torch.Generator().manual_seed(hash((buffer.layer, buffer.row_bytes, rank * own)))
    size = LAYOUT.buffer_bytes(buffer)
    if buffer.dtype == "bfloat16":
        return torch.randn((PAGES, size // 2), generator=generator).bfloat16().view(torch.uint8)
    return torch.randint(256, (PAGES, size), generator=generator).byte()


def plan(id_, direction, pools, handles):
    """A long packed run, a long raw one, and single pages of both."""
    transfers, offset = [], 0
    for c, page in enumerate(pools.formats):
        extents = []
        for pages, packed in ((5, True), (4, False), (1, True), (1, False), (1, True)):
            extent = Extent(offset, pages, page.slice_bytes)
            if packed and page.kinds:  # The random bytes of some planes overflow.
                stride, longest = page.usual_bytes, longest_packed(page.slice_bytes)
                extent = Extent(
                    offset, pages, stride, PACKED, offset + pages * stride, longest - stride
                )
            extents.append(extent)
            offset = extent.ranges[-1].end + 48
        transfers.append(Transfer(c, handles.astype(np.int32), tuple(extents)))
    return CopyPlan(id_, direction, tuple(transfers))


def run(executor, copy):
    executor.submit(copy)
    (result,) = executor.finished(copy.direction, wait=True)
    assert result.error is None


@ENGINES
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_each_rank_writes_its_planes_and_restores_its_own_bytes(where, engine, ranks):
    sources, targets = np.arange(PAGES) * 2 + 1, np.arange(PAGES)[::-1] * 2 + 2
    with memory_file(SHAPE.total_bytes) as file:
        hosts = [HostMemory(SHAPE, file.path) for _ in range(ranks)]
    executors = []
    for rank, host in enumerate(hosts):
        layout = shared(LAYOUT, Sharers(ranks, rank))
        pools = Pools(layout, torch.empty(0, device=where).device, [2 * PAGES] * 4, {})
        executors.append(Executor(pools, host, copy_engine=engine))
    planes = hosts[0].bytes.view(PLANES, -1).fill_(0xAB)
    for rank, executor in enumerate(executors):
        pools, before = executor.memory.pools, planes.clone()
        for component, raws in zip(LAYOUT.components, pools.raw, strict=True):
            for buffer, raw in zip(component.buffers, raws, strict=True):
                raw[sources] = contents(rank, component, buffer).to(where)
        run(executor, plan(1, "backup", pools, sources))
        changed = (planes != before).any(1).nonzero().flatten().tolist()
        assert changed == list(range(rank, PLANES, ranks))
    for rank, executor in enumerate(executors):
        pools = executor.memory.pools
        run(executor, plan(2, "restore", pools, targets))
        for component, raws in zip(LAYOUT.components, pools.raw, strict=True):
            for buffer, raw in zip(component.buffers, raws, strict=True):
                expected = torch.zeros_like(raw, device="cpu")
                expected[sources] = expected[targets] = contents(rank, component, buffer)
                assert torch.equal(raw.cpu(), expected), (rank, buffer)
        executor.close()
