"""The worker's half of the vLLM connector, on tensors in vLLM's layouts. It needs no vLLM."""

import os
import pickle
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import prompt, stall
from vllm_layouts import BY_HEAD, LAYOUTS, allocate

from hiradix import LayoutError
from hiradix._base.keys import Key, as_tokens
from hiradix._planner.frontends.host_only.bundles import Bundles
from hiradix._planner.frontends.host_only.frontend import HostOnlyFrontend
from hiradix._planner.frontends.host_only.server import ServerRequest
from hiradix._runtime.canary import page_heads
from hiradix._transfer.cuda_copy_engine import gpu_bytes
from hiradix.integrations.vllm._block_map import BlockMap, Group, Layer
from hiradix.integrations.vllm._options import Options
from hiradix.integrations.vllm._worker import TUNING, start_worker

BLOCKS, HEADS, TOKENS, WIDTH, PAGES = 64, 4, 16, 256, 8
NAMES = [[f"model.layers.{i}.attn" for i in pair] for pair in ((0, 3), (1, 4), (2, 5))]
WINDOWS = [33, 33, None]
KEY = Key(as_tokens(prompt(1, PAGES * TOKENS + 1)))

# By component: vLLM's last group is the FULL one. Blocks behind the window are null.
_SHUFFLED = np.random.default_rng(0).permutation(np.arange(1, BLOCKS, dtype=np.int32))
OLD, NEW = _SHUFFLED[: 6 * PAGES].reshape(2, 3, PAGES)
OLD[1:, :4] = NEW[1:, :6] = 0


class Request(ServerRequest):
    def __init__(self, blocks):
        super().__init__("request", KEY)
        self._blocks = blocks

    def tables(self, start, end):
        return self._blocks[:, start:end]

    def cached(self, component, start, end):
        return [0] * (end - start)

    def holds_state(self, page, blocks):
        return False


class Halves:
    """A worker, and the scheduler's front end for a server that caches nothing itself."""

    def __init__(self, device, layout="LBNHC", dtype=torch.bfloat16, **options):
        self.options = options = Options(8 << 20, **options)
        self.memory, self.caches = allocate(
            layout,
            NAMES,
            blocks=BLOCKS,
            heads=HEADS,
            tokens=TOKENS,
            width=WIDTH,
            dtype=dtype,
            device=device,
        )
        size, runs = HEADS * TOKENS * WIDTH * dtype.itemsize, HEADS if layout in BY_HEAD else 1
        groups = [
            Group([Layer(name, dtype, size, runs) for name in names], TOKENS, window)
            for names, window in zip(NAMES, WINDOWS, strict=True)
        ]
        self.block_map = BlockMap(groups, 4096, options.verify)
        self.worker = start_worker(self.block_map, options, self.caches, BLOCKS, rank=3)
        self.frontend = HostOnlyFrontend(
            SimpleNamespace(pages=0, retain=lambda backup: lambda: None),
            Bundles(self.block_map.layout, self.block_map.alike),
            self.block_map.arena(options.host_memory),
            {3: "weights"},
            pack=options.pack,
            eviction=options.eviction,
            heads=None if options.verify == "off" else page_heads,
        )
        values = torch.randn(self.memory.shape, generator=torch.Generator().manual_seed(1))
        self.computed = (values if dtype.is_floating_point else values * 20 + 128).to(dtype)
        self.computed = self.computed.to(device)
        self._layout = layout

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.worker.executor.close()

    def forward(self):
        self.memory.copy_(self.computed)

    def backup(self):
        request = self._admit(OLD)
        self.frontend.advance(request, PAGES * TOKENS, {})
        self.frontend.finish(request, PAGES * TOKENS)
        return self._batch()

    def restore(self):
        self._admit(NEW)
        return self._batch()

    def step(self, batch, forward=lambda: None):
        self.worker.before_forward(batch)
        forward()
        self.worker.after_forward(batch)

    def report(self):
        """Polls as vLLM does, and retires the one copy in flight."""
        deadline, self.loads = time.monotonic() + 20, {}
        while time.monotonic() < deadline:
            self.loads.update(self.worker.finished_loads())
            if reports := self.worker.take_reports():
                (report,) = pickle.loads(pickle.dumps(reports))
                self.frontend.retire([report])
                return report
        raise TimeoutError

    def assert_restored(self):
        """The new blocks have the old ones' bytes, and nothing else was written."""
        axis, expected = self._layout.index("B"), torch.zeros_like(self.memory)
        for old, new in zip(OLD[NEW > 0].tolist(), NEW[NEW > 0].tolist(), strict=True):
            expected.select(axis, new).copy_(self.computed.select(axis, old))
        assert torch.equal(self.memory.view(torch.uint8), expected.view(torch.uint8))

    def finish(self):
        self.memory.zero_()
        self.step(self.restore())
        assert not self.report().failed
        assert self.loads == {"request": True}
        self.assert_restored()

    def _admit(self, blocks):
        self.frontend.arrive(request := Request(blocks))
        self.frontend.admit(request, self.frontend.match(request, 0))
        return request

    def _batch(self):
        return pickle.loads(pickle.dumps(self.frontend.end_step(True)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "verify", "pack"),
    [(torch.bfloat16, "off", False), (torch.bfloat16, "log", True), (torch.uint8, "log", True)],
)
def test_blocks_come_back_in_other_places(device, layout, dtype, verify, pack):
    with torch.inference_mode(), Halves(device, layout, dtype, verify=verify, pack=pack) as rig:
        assert rig.worker.executor.copy_engine.name == device
        rig.step(rig.backup(), rig.forward)
        assert not rig.report().failed
        stats = rig.frontend.planner.stats
        assert stats.packed_pages + stats.spilled_pages == 16 * pack
        rig.finish()


def test_a_page_that_does_not_pack_comes_back(device):
    with Halves(device, pack=True) as rig:
        wild = rig.computed.select(1, int(OLD[0, 6])).view(torch.int16)
        wild.copy_(torch.randint(1 << 15, wild.shape, dtype=torch.int16))
        rig.step(rig.backup(), rig.forward)
        assert not rig.report().failed and rig.frontend.planner.stats.spilled_pages == 1
        rig.finish()


def test_the_canary_fails_a_load_of_damaged_bytes(device):
    with Halves(device, verify="log", pack=True) as rig:
        rig.step(rig.backup(), rig.forward)
        rig.report()
        batch = rig.restore()
        (extent, *_) = batch.orders[0].plan.transfers[0].extents
        rig.worker.executor.memory.host.view(extent)[0, 1, 0] ^= 1
        rig.step(batch)
        (violation,) = rig.report().violations
        assert rig.loads == {"request": False}
        assert (violation.kind, violation.buffer, violation.rank) == ("bytes", NAMES[2][0], 3)
        assert (violation.expected_position, violation.slot) == (TOKENS, NEW[0, 1] * TOKENS)


def test_a_copy_that_cannot_start_fails_its_load(device, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("out of memory")

    with Halves(device, verify="log") as rig:
        rig.step(rig.backup(), rig.forward)
        rig.report()
        monkeypatch.setattr(rig.worker.executor.copy_engine, "submit", refuse)
        rig.step(rig.restore())
        assert rig.report().result.error == "out of memory"
        assert rig.loads == {"request": False}


def test_a_forward_that_may_overwrite_a_backups_source_follows_it(device):
    with Halves(device, pack=True) as rig:
        rig.forward()
        batch = rig.backup()
        if device == "cuda":
            stall(*rig.worker.executor.copy_engine.streams["backup"])
        rig.step(batch._replace(fence=batch.orders[0].plan.id), rig.memory.zero_)
        rig.report()
        rig.finish()


@pytest.mark.gpu
@pytest.mark.parametrize("verify", ["off", "log"])
def test_copies_follow_the_forwards_before_them_and_nobody_waits(verify):
    with Halves(
        "cuda", verify=verify, pack=True
    ) as warm:  # A kernel's first launch may wait for the GPU.
        warm.step(warm.backup(), warm.forward)
        warm.report()
        warm.finish()
    with Halves("cuda", verify=verify, pack=True) as rig:
        batch = rig.backup()
        stall(torch.cuda.current_stream())
        rig.step(batch, rig.forward)
        assert rig.worker.take_reports() == []
        rig.report()

        batch = rig.restore()
        stall(torch.cuda.current_stream())
        rig.memory.zero_()  # The last forward of the blocks' previous owner.
        rig.step(batch)
        assert rig.worker.finished_loads() == {}
        assert not rig.report().failed
        rig.assert_restored()


def test_tensors_that_are_not_as_described_are_refused():
    with Halves("cpu") as rig:
        name, by_head = NAMES[0][0], Halves("cpu", "LHBNC").caches
        for caches, message in (
            ({k: v for k, v in rig.caches.items() if k != name}, "registered no KV cache"),
            ({**rig.caches, name: rig.caches[name].float()}, "is not 64 blocks of torch.bfloat16"),
            ({**rig.caches, name: rig.caches[name][1:]}, "is not 64 blocks"),
            (by_head, "does not have 1 contiguous runs"),
        ):
            with pytest.raises(LayoutError, match=message):
                start_worker(rig.block_map, rig.options, caches, BLOCKS)


def test_the_workers_half_loads_no_vllm():
    code = "import sys, hiradix.integrations.vllm._worker; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hiradix._transfer.executor" in loaded
    assert "vllm" not in loaded


@pytest.mark.gpu
def test_a_worker_takes_no_more_gpu_memory_than_is_set_aside_for_it():
    """Other tests on the same GPU would move its free memory, so only this process counts."""
    pynvml = pytest.importorskip("pynvml")

    def used():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        return next(p.usedGpuMemory for p in processes if p.pid == os.getpid())

    pynvml.nvmlInit()
    with Halves("cuda") as halves:
        halves.forward()
        before, options = used(), Options(8 << 30, pack=True)
        worker = start_worker(halves.block_map, options, halves.caches, BLOCKS)
        taken = used() - before
        worker.close()
    assert 240 << 20 <= taken <= gpu_bytes(TUNING, options.host_memory)
