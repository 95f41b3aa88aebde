"""An interrupt, or a call from a finalizer, at every line of every public call."""

import gc
import logging
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from host_only import HostOnly
from support import (
    Request,
    assert_idle,
    assert_reads,
    forward,
    new_rows,
    prompt,
    serve,
    small_cache,
    write_all,
)

import hiradix
from hiradix import ClosedError, Namespace, ReentryError, RestartError, StaleStepError
from hiradix._base.keys import Key, as_tokens
from hiradix._base.plans.copies import ArenaShape
from hiradix._planner.request import Request as PlannerRequest

PACKAGE = str(Path(hiradix.__file__).parent)
ALICE, BOB = Namespace(salt="alice"), Namespace(salt="bob")
A, B, C = prompt(1, 17), prompt(2, 25), prompt(3, 14)


class Scene:
    """Alice's prompt is on the host, Bob's fills the device, and a request is in mid-step."""

    def __init__(self, verify):
        self.cache = cache = small_cache(full=56, swa=36, host="8KiB", verify=verify)
        serve(cache, A, ALICE)
        cache.evict_device()
        serve(cache, B, BOB)
        self.running = Request(cache, C, chunk=8)
        self.batch = [(self.running, C[:8])]
        self.step = cache.prepare([(self.running.lease, C[:8])])
        write_all(cache, self.step, self.batch)
        self.leases = [self.running.lease]

    def acquire(self):
        self.leases.append(self.cache.acquire(A, ALICE))

    def prepare(self):
        self.cache.prepare([(self.running.lease, C)])

    def write(self):
        self.step.write(1, *new_rows(self.cache, self.batch, 1))

    def release(self):
        self.running.lease.release()

    def call(self, name):
        for owner in (self, self.step, self.cache):
            if hasattr(owner, name):
                method = getattr(owner, name)
                return method(A, ALICE) if name == "match" else method()
        raise AssertionError(name)

    def assert_sound(self):
        """Right bytes or a miss, and then nothing held."""
        cache = self.cache
        if not cache._context.closed:
            cache.check()
            running = "released" not in repr(self.running.lease)
            if running and cache.stats().restarts:
                assert isinstance(self.running.lease.error, RestartError)
            elif running:
                self.running.tokens = C[: self.running.lease.length]
                self.running.prefill()
            for lease in self.leases:
                lease.release()
            serve(cache, A, ALICE)
            serve(cache, B, BOB, chunk=8)
            serve(cache, C)
            assert_idle(cache)
        cache.close()
        assert cache._context._memory is None


CALLS = [
    *("match", "acquire", "prepare", "write", "commit", "cancel", "release"),
    *("poll", "synchronize", "backup", "evict_device", "evict_host", "flush", "close"),
]


def at_line(number, action, call, every):
    """Run `action` before that line of the package in `call`. False if it has no such line.

    Unless `every`, a line counts only the first time that it runs.
    """
    seen, count = set(), 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and (every or (frame.f_code, frame.f_lineno) not in seen):
            seen.add((frame.f_code, frame.f_lineno))
            count += 1
            if count == number:
                sys.settrace(None)
                action()
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return count >= number


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True, scope="module")
def no_garbage_left():
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "hiradix")
    gc.disable()  # Or the finalizers of earlier scenes would run under the trace.
    yield
    gc.enable()


# Each line that is tried needs a new scene, so the quick run tries one line in a `stride`.
DEPTHS = [
    ("off", False, 7),
    pytest.param("off", False, 1, marks=pytest.mark.slow),
    pytest.param("raise", True, 1, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("verify", "every", "stride"), DEPTHS)
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_any_line_leaves_right_bytes_and_nothing_held(name, verify, every, stride):
    interrupted = restarts = 0
    while True:
        scene = Scene(verify)
        if name in ("poll", "synchronize"):
            scene.acquire()  # Its restore is in flight.
        try:
            at_line(interrupted + 1, interrupt, lambda scene=scene: scene.call(name), every)
            break
        except KeyboardInterrupt:
            interrupted += stride
        scene.assert_sound()
        stats = scene.cache.stats()
        parts = [count for key, count in vars(stats).items() if key.startswith(("hit_", "miss_"))]
        assert sum(parts) == stats.prompt_tokens
        restarts += stats.restarts
    assert interrupted > 20
    assert bool(restarts) == (name not in ("match", "write", "close"))


@pytest.mark.parametrize(("verify", "every", "stride"), DEPTHS)
@pytest.mark.parametrize("name", ["acquire", "commit", "evict_device"])
def test_a_release_and_a_flush_from_a_finalizer_wait_for_the_call(name, verify, every, stride):
    number = 0
    while True:
        scene, number = Scene(verify), number + stride * (1 if every else 3)

        def finalizer(scene=scene):
            scene.release()
            scene.cache.flush()
            assert scene.cache.stats().requests >= 3

        try:
            if not at_line(number, finalizer, lambda scene=scene: scene.call(name), every):
                break
        except StaleStepError:  # It came before the call had begun.
            assert name == "commit"
        assert "released" in repr(scene.running.lease)
        assert scene.cache.match(B, BOB).hit == scene.cache.stats().restarts == 0
        scene.assert_sound()
    assert number > 100


def during_an_eviction(cache, action):
    evict = cache._context.requests.planner.residency.evict_device
    cache._context.requests.planner.residency.evict_device = lambda *a: (evict(*a), action())
    cache.evict_device()


def test_a_call_that_needs_an_answer_is_refused_in_the_middle_of_another():
    cache, refused = small_cache(), []
    serve(cache, A)

    def finalizer():
        for call in (lambda: cache.acquire(A), lambda: cache.match(A), cache.poll, cache.check):
            with pytest.raises(ReentryError, match="in the middle of another call"):
                call()
            refused.append(call)

    during_an_eviction(cache, finalizer)
    assert (len(refused), cache.stats().restarts, serve(cache, A).host_hit) == (4, 0, 16)


def test_a_restart_says_so_and_fails_the_running_requests(caplog):
    caplog.set_level(logging.ERROR, "hiradix")
    scene = Scene("off")
    with pytest.raises(KeyboardInterrupt):
        during_an_eviction(scene.cache, interrupt)
    assert "started empty" in caplog.text
    with pytest.raises(RestartError):
        scene.prepare()
    with pytest.raises(StaleStepError, match="started empty"):
        scene.step.commit()
    assert (scene.cache.stats().restarts, scene.cache.match(A, ALICE).hit) == (1, 0)


@pytest.mark.parametrize("restarts", [1, 2])
def test_a_step_from_before_a_restart_cannot_write_into_the_pages_of_another(restarts):
    scene = Scene("off")
    cache = scene.cache
    late_writes = [(scene.step.pages(n).kv, scene.step.slots(n)) for n in cache.layout.layers]
    for _ in range(restarts):
        with pytest.raises(KeyboardInterrupt):
            during_an_eviction(cache, interrupt)
    others = [Request(cache, prompt(4, 28)).prefill(), Request(cache, prompt(5, 16)).prefill()]
    for pools, slots in late_writes:
        for pool in pools:
            pool.flatten(0, 1)[slots] = torch.nan
    forward(cache, [(others[1], [1])])
    others[1].lease.release()
    forward(cache, [(others[0], [1])])
    others[0].lease.release()
    scene.assert_sound()


def test_a_step_that_was_cut_short_as_it_opened_withholds_nothing_from_released_leases():
    number = restarts = 0
    while True:
        cache, number = small_cache(), number + 1
        batch = [(cache.acquire(tokens), tokens) for tokens in (A[:8], B[:8])]
        try:
            at_line(number, interrupt, partial(cache.prepare, batch), every=True)
            break
        except KeyboardInterrupt:
            restarts += cache.stats().restarts
        for lease, _ in batch:
            lease.release()
        assert_idle(cache)
    assert restarts


def test_a_server_whose_operation_was_cut_short_is_refused_from_then_on():
    def submit(plan):
        raise KeyboardInterrupt

    planner = HostOnly(small_cache().layout, ArenaShape.for_budget(1 << 16), submit)
    request = planner.begin(key := Key(as_tokens(A)))
    with pytest.raises(KeyboardInterrupt):
        planner.save(request, 4, lambda start, end: torch.arange(1, 9).view(2, 4).int().numpy())
    with pytest.raises(RestartError, match="cut short"):
        planner.restore(PlannerRequest(key, planner.match(key), end=4))


def test_a_dropped_lease_gives_its_pages_back_and_warns():
    cache = small_cache()
    request = Request(cache, A).prefill()
    with pytest.warns(ResourceWarning, match="dropped without release"):
        del request
    assert_idle(cache)
    assert serve(cache, A).hit == 16


def test_a_step_keeps_its_leases():
    cache = small_cache()
    request = Request(cache, A)
    step = cache.prepare([(request.lease, A)])
    request.lease = None
    write_all(cache, step, [(request, A)])
    step.commit()
    assert serve(cache, A).hit == 16


def test_an_abort_leaves_the_step_to_the_others_and_keeps_its_pages_until_the_end():
    cache = small_cache(full=48, swa=48)
    gone, stays = Request(cache, A[:16]), Request(cache, B[:16])
    batch = [(gone, A[:16]), (stays, B[:16])]
    step = cache.prepare([(request.lease, new) for request, new in batch])
    gone.lease.release()
    newcomer = Request(cache, C).prefill()
    write_all(cache, step, batch)
    assert_reads(cache, step, batch)
    step.commit()
    assert (gone.lease.length, stays.lease.length) == (0, 16)
    assert (cache.match(A).hit, cache.match(B).hit) == (0, 16)
    newcomer.decode([1, 2, 3]).lease.release()
    stays.lease.release()
    assert_idle(cache)


def test_an_aborted_request_frees_its_pages_when_the_buffers_of_its_step_are_reused():
    cache = small_cache()
    buffers = cache.step_buffers(tokens=16, requests=2, length=16)
    gone, stays = cache.acquire(A[:8]), cache.acquire(B[:8])
    cache.prepare([(gone, A[:8]), (stays, B[:8])], buffers=buffers)
    gone.release()
    assert cache.capacity().device["full"].held == 16
    cache.prepare([], buffers=buffers)
    assert cache.capacity().device["full"].held == 8
    stays.release()


def test_closing_frees_the_memory_that_leases_and_steps_still_refer_to():
    scene = Scene("log")
    runtime = scene.cache._context.runtime
    memory = [weakref.ref(runtime.pools), weakref.ref(runtime.executor.memory.host)]
    del runtime
    scene.cache.close()
    assert [ref() for ref in memory] == [None, None]
    with pytest.raises(ClosedError):
        scene.prepare()


def test_an_interrupted_call_leaves_the_lock_to_other_threads():
    scene, hits = Scene("off"), []
    with pytest.raises(KeyboardInterrupt):
        during_an_eviction(scene.cache, interrupt)
    thread = threading.Thread(target=lambda: hits.append(serve(scene.cache, B).hit), daemon=True)
    thread.start()
    thread.join(60)
    assert hits == [0]
