"""The core under engines that own the device pages themselves."""

import contextlib
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import torch
from host_only import HostOnly
from support import kv_rows, prompt, small_layout

from hiradix import InvalidArgumentError
from hiradix._base.keys import Key, as_tokens
from hiradix._base.plans.copies import ArenaShape, CopyResult
from hiradix._planner.invariants import check_planner
from hiradix._planner.owners.engine import EngineOwner
from hiradix._planner.request import PageTables, Request
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.slots import EnginePages
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.executor import Executor

LAYOUT = small_layout()
SHAPE = ArenaShape.for_budget(1 << 16)


def key(tokens):
    return Key(as_tokens(tokens))


def pages_of(buffer, tokens):
    return kv_rows(buffer, tokens).view(torch.int32).unflatten(0, (-1, 4))


def rows(tables):
    return lambda start, end: np.array(tables, np.int32)[:, start:end]


def save(planner, tokens, tables):
    run = planner.begin(key(tokens))
    planner.save(run, len(tokens) // 4, rows(tables))
    planner.end(run)


def load(planner, tokens, start, tables):
    return planner.load(key(tokens), start, rows(tables))


def worker(pipe):
    """Holds the bytes. Obeys plans, and stands in for the model."""
    pools = Pools(LAYOUT, torch.device("cpu"), [15, 15], {})
    executor = Executor(pools, SHAPE)
    for verb, *arguments in iter(pipe.recv, None):
        if verb == "copy":
            executor.submit(*arguments)
            pipe.send(executor.finished(arguments[0].direction))
            continue
        tokens, tables = arguments
        right = True
        for component, table in zip(LAYOUT.components, tables, strict=True):
            for buffer in component.buffers:
                pool = pools.tensors[buffer.layer, buffer.name].view(torch.int32)
                expected, pages = pages_of(buffer, tokens)[table > 0], table[table > 0].tolist()
                if verb == "compute":
                    pool.fill_(-1)
                    pool[pages] = expected
                right &= torch.equal(pool[pages], expected)
        pipe.send(right)


def test_a_host_only_planner_drives_an_executor_in_another_process():
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    process = context.Process(target=worker, args=(other_end,), daemon=True)
    process.start()

    def ask(*message):
        pipe.send(message)
        assert pipe.poll(120)
        return pipe.recv()

    plans = []
    planner = HostOnly(LAYOUT, SHAPE, plans.append)
    a, b = prompt(1, 20), prompt(2, 20)
    old = np.array([[1, 2, 3, 4, 5], [0, 0, 3, 4, 5]], np.int32)
    for tokens in (a, b):
        assert ask("compute", tokens, old)
        save(planner, tokens, old)
        planner.retire(ask("copy", plans.pop()))

    new = np.array([[9, 3, 14, 1, 6], [0, 0, 0, 11, 2]], np.int32)
    assert not ask("read", a, new)
    assert load(planner, [*a, 0], 0, new) == 5
    assert [len(t.handles) for t in plans[0].transfers] == [5, 2]
    planner.retire(ask("copy", plans.pop()))
    assert ask("read", a, new)

    assert load(planner, [*b, 0], 4, new) == 5
    assert [t.handles.tolist() for t in plans[0].transfers] == [[6], [2]]
    planner.retire(ask("copy", plans.pop()))
    check_planner(planner)
    assert planner.capacity().host.held == 0
    pipe.send(None)
    process.join(60)
    assert process.exitcode == 0


def test_the_host_only_planner_refuses_bad_tables_and_results():
    plans = []
    planner = HostOnly(LAYOUT, SHAPE, plans.append)
    run = planner.begin(key(prompt(1, 8)))
    with pytest.raises(InvalidArgumentError, match="'full' table"):
        planner.save(run, 2, rows([[1, 0], [1, 2]]))
    with pytest.raises(InvalidArgumentError, match="8 tokens do not fill 3 pages"):
        planner.save(run, 3, rows([[1, 2, 3], [1, 2, 3]]))
    assert not plans
    planner.save(run, 2, rows([[1, 2], [1, 2]]))
    planner.end(run)
    with pytest.raises(InvalidArgumentError, match="copy 7 is not in flight"):
        planner.retire([CopyResult(1), CopyResult(7)])
    planner.retire([CopyResult(1, "the worker died")])
    assert planner.hit(key(prompt(1, 9)), 0) == 0
    check_planner(planner)


def test_a_hit_waits_for_the_backups_that_it_needs():
    planner, table = HostOnly(LAYOUT, SHAPE, lambda plan: None), [[1, 2], [1, 2]]
    save(planner, prompt(1, 8), table)
    assert [planner.hit(key(prompt(1, 9)), start) for start in (0, 1, 2)] == [None, None, 2]
    assert load(planner, prompt(1, 9), 0, table).copies
    planner.retire([CopyResult(1)])
    assert planner.hit(key(prompt(1, 9)), 0) == 2


class Engine:
    """Has every page of every request, and its copies end at once."""

    def __init__(self, pages):
        self.plans, self.copied = [], 0
        shape = ArenaShape.for_budget(pages * LAYOUT.page_bytes[0])
        self.planner = HostOnly(LAYOUT, shape, self.plans.append)

    def serve(self, tokens, chunk=1 << 20):
        run, end = self.planner.begin(key(tokens)), len(tokens) // 4
        for page in (*range(run.offered + chunk, end, chunk), end):
            self.planner.save(run, page, rows([range(1, end + 1)] * 2))
            self.retire()
        self.planner.end(run)
        check_planner(self.planner)

    def retire(self):
        self.copied += sum(len(t.handles) for plan in self.plans for t in plan.transfers)
        self.planner.retire([CopyResult(plan.id) for plan in self.plans])
        self.plans.clear()

    def hit(self, tokens):
        return self.planner.hit(key([*tokens, 0]), 0) * 4


def test_a_full_host_takes_only_the_windows_that_are_likely_to_be_used():
    engine = Engine(pages=64)
    engine.serve(prompt(0, 80))
    assert (engine.copied, engine.hit(prompt(0, 40))) == (40, 40)
    for tag in range(1, 6):
        engine.copied = 0
        engine.serve(prompt(tag, 80))
    assert (engine.copied, engine.hit(prompt(5, 80)), engine.hit(prompt(5, 40))) == (23, 80, 0)
    engine.serve(prompt(5, 40) + prompt(6, 40))
    assert engine.hit(prompt(5, 40)) == 40


@pytest.mark.parametrize("chunk", [4, 1000])
def test_a_prompt_that_is_larger_than_the_host_keeps_its_head(chunk):
    engine = Engine(pages=32)
    engine.serve(prompt(1, 400), chunk)
    assert 96 <= engine.hit(prompt(1, 400)) <= 120


def test_a_run_that_found_no_room_catches_up_once_there_is():
    engine, table = Engine(pages=16), rows([range(1, 13)] * 2)
    planner = engine.planner
    first, second = (planner.begin(key(prompt(tag, 48))) for tag in (1, 2))
    planner.save(first, 12, table)
    planner.save(second, 8, table)
    engine.retire()
    check_planner(planner)
    assert (engine.hit(prompt(1, 48)), engine.hit(prompt(2, 48))) == (48, 0)
    planner.end(first)
    planner.save(second, 12, table)
    engine.retire()
    planner.end(second)
    check_planner(planner)
    assert engine.hit(prompt(2, 48)) == 48


def test_a_planner_loads_no_torch():
    code = "import sys, hiradix._planner.owners.host_only, hiradix.replay; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hiradix._planner.tree.radix" in loaded
    assert "torch" not in loaded


class TensorAllocator:
    """Free lists and a translation that live on the device alone."""

    def __init__(self, pages, device):
        self.pages = pages
        self.lists = [torch.randperm(pages).to(device) + 1 for _ in range(2)]
        self.to_swa = torch.zeros(pages + 1, dtype=torch.int64, device=device)

    def capacity(self, component):
        return self.pages

    def free_pages(self, component):
        return len(self.lists[component])

    def allocate(self, component, pages):
        taken, self.lists[component] = self.lists[component][:pages], self.lists[component][pages:]
        return taken

    def free(self, component, pages):
        self.lists[component] = torch.cat([self.lists[component], pages])

    def link(self, component, full, swa):
        self.to_swa.index_copy_(0, full, swa)

    def unlink(self, component, full):
        self.to_swa.index_fill_(0, full, 0)


@contextlib.contextmanager
def no_waiting(device):
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch.ones(1, device=device).item()
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_backend_whose_slots_exist_only_on_the_device(device):
    allocator = TensorAllocator(7, device)
    pools = Pools(LAYOUT, allocator.to_swa.device, [7, 7], {})
    backend = EnginePages(allocator, 2, pools.device)
    runtime = Runtime(pools, EngineOwner(backend), SHAPE.total_bytes, resolve=backend.resolve)
    planner, prompts = runtime.planner, [prompt(tag, 20) for tag in range(3)]
    tensors = [
        (
            c,
            pools.tensors[b.layer, b.name].view(torch.int32),
            [pages_of(b, p).to(device) for p in prompts],
        )
        for c, component in enumerate(LAYOUT.components)
        for b in component.buffers
    ]
    right = []
    with no_waiting(device):
        for i, tokens in enumerate(prompts):
            request = Request(key(tokens), planner.match(key(tokens)))
            assert planner.restore(request, [5, 5]) is None
            planner.admit(request)
            own = [allocator.allocate(c, 5) for c in (0, 1)]
            allocator.link(1, *own)
            runtime.executor.wait(0, planner.copies.fence)
            for c, pool, values in tensors:
                pool.index_copy_(0, own[c], values[i])
            planner.publish(request, PageTables(0, 5, [backend.adopt(c, own[c]) for c in (0, 1)]))
            planner.finish(request)
            planner.release(request)
        for i, tokens in enumerate(prompts):
            found = planner.match(key(tokens), 20)
            assert (found.hit, found.device_hit) == (5, 0)
            request = Request(key(tokens), found)
            assert planner.restore(request) is None
            runtime.executor.wait(request.hold.restore, planner.copies.fence)
            full = backend.resolve(0, request.hold.full_pages())
            for c, pool, values in tensors:
                pages = allocator.to_swa[full[3:]] if c else full
                right.append((pool[pages] == values[i][-len(pages) :]).all())
            planner.release(request)
            runtime.poll(copies=True)
    assert torch.stack(right).tolist() == [True] * 12
    check_planner(planner)
    planner.flush()
    assert [sorted(pages.tolist()) for pages in allocator.lists] == [list(range(1, 8))] * 2
    assert not allocator.to_swa.any()
