"""Recurrent state through the library: every step compares the bytes that it goes on from."""

import itertools

import pytest
import torch
from recurrent import STATE, Request, forward, run, serve, state_cache, state_layout
from support import assert_idle, overwrite_pools, prompt, small_layout

from hiradix import (
    Buffer,
    CacheFullError,
    Component,
    CorruptionError,
    InvalidArgumentError,
    Layout,
    LayoutError,
    NeverFitsError,
    PrefixCache,
    StaleStepError,
    UnsupportedError,
)
from hiradix.metrics import Collector

PADDED = {"tokens": 16, "requests": 4, "length": 64}
LAYOUTS = {
    "beside FULL": state_layout(),
    "alone": state_layout(full=False),
    "beside a window": state_layout(window=8),
    "context parallel": state_layout(context_parallel=(2, 1)),
}


@pytest.mark.parametrize("verify", ["off", "raise"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_both_tiers_give_the_state_at_the_ends_of_prompt_and_answer(name, verify, device):
    with state_cache(LAYOUTS[name], verify=verify, device=device) as cache:
        first, answer = prompt(1, 30), prompt(2, 11)
        assert serve(cache, first, answer).hit == 0
        assert serve(cache, first).device_hit == 28
        overwrite_pools(cache)
        assert serve(cache, first).host_hit == 28
        assert serve(cache, first + answer + prompt(3, 5)).hit == 40
        assert cache.stats().violations == 0
        assert_idle(cache)


def test_a_hit_ends_at_a_state_and_a_seen_branch_gets_one():
    with state_cache() as cache:
        shared = prompt(1, 22)
        hits = [serve(cache, shared + prompt(tag, 20)).hit for tag in (2, 3, 4)]
        assert hits == [0, 0, 20]
        stats = cache.stats()
        assert (stats.miss_state, stats.miss_window, stats.miss_evicted) == (20, 0, 0)
        samples = {
            (sample.name, *sample.labels.values()): sample.value
            for metric in Collector(cache).collect()
            for sample in metric.samples
        }
        assert samples["hiradix_miss_tokens_total", "state"] == 20
        assert samples["hiradix_device_states", "state", "evictable"] == 4
        assert samples["hiradix_device_states", "state", "free"] == 12


def test_a_hit_ends_where_window_and_state_are_both_whole():
    with state_cache(state_layout(window=8), host=0) as cache:
        tokens = prompt(1, 41)
        serve(cache, tokens, chunk=16)
        assert cache.match(tokens[:39]).hit == 32
        cache.evict_device(20, "swa")  # The spare pages, up to and beyond the state at 16.
        assert cache.match(tokens[:31]).hit == 0
        assert serve(cache, tokens).hit == 40


def test_requests_that_hit_one_state_never_write_it():
    with state_cache() as cache:
        shared = prompt(1, 20)
        serve(cache, [*shared, 7])
        overwrite_pools(cache)
        requests = [Request(cache, shared + prompt(tag, 3)) for tag in (2, 3, 4)]
        assert cache.stats().restores + cache.capacity().copies_in_flight <= 2  # State, and KV.
        for request in requests:
            assert request.lease.hit == 20
            request.prefill().decode(prompt(5, 6))
            request.lease.release()
        assert_idle(cache)


def test_a_hit_keeps_its_state_until_a_step_has_read_it():
    with state_cache(host=0, states=8) as cache:
        serve(cache, prompt(1, 21))
        waiting = Request(cache, prompt(1, 21))
        cache.evict_device(component="state")
        for tag in range(2, 8):
            serve(cache, prompt(tag, 21), chunk=4)
        waiting.prefill().lease.release()
        assert waiting.lease.hit == 20


def test_a_cancelled_step_leaves_the_state_as_it_was():
    with state_cache() as cache:
        request = Request(cache, prompt(1, 6)).prefill()
        for _ in range(3):
            batch = [(request, prompt(2, 2))]
            step = cache.prepare([(request.lease, prompt(2, 2))])
            run(cache, step, batch)
            step.cancel()
        request.decode(prompt(3, 3)).lease.release()
        assert serve(cache, request.tokens).hit == 8


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_state_past_the_accepted_tokens_is_refused(rewinds):
    """The control says that it has rewound, and has not."""
    with state_cache() as cache:
        request, draft = Request(cache, prompt(1, 6)).prefill(), prompt(2, 4)
        step = cache.prepare([(request.lease, draft)])
        run(cache, step, [(request, draft)], [2] if rewinds else None)
        with pytest.raises(InvalidArgumentError, match="tokens that were not accepted"):
            step.commit([2])
        step.commit([2], rewound=True)
        request.lease.release()
        again = Request(cache, [*prompt(1, 6), *draft[:2], 5])
        with again.lease:
            assert again.lease.hit == 8
            if rewinds:
                again.prefill()
            else:
                with pytest.raises(AssertionError, match="a wrong state"):
                    again.prefill()


def test_padding_reads_zeros_and_writes_nothing(device):
    with state_cache(device=device, verify="raise") as cache:
        buffers = cache.step_buffers(**PADDED)
        requests = [Request(cache, prompt(tag, 5)).prefill() for tag in (1, 2)]
        for count in (2, 1, 2, 2, 1):
            forward(cache, [(request, [9]) for request in requests[:count]], buffers=buffers)
        step = cache.prepare([(requests[0].lease, [9])], buffers=buffers)
        states = step.states(1)
        assert (states.sources[1:].tolist(), states.targets[1:].tolist()) == ([0] * 3, [-1] * 3)
        assert len(step.unpadded().states(1).targets) == 1
        assert not any(pool[0].view(torch.uint8).any() for pool in states.pools)
        for request in requests:
            request.lease.release()
        assert_idle(cache)


def test_a_full_pool_refuses_a_request_and_skips_snapshots_but_stops_nobody():
    with state_cache(states=6) as cache:
        first, second = (Request(cache, prompt(tag, 22), chunk=4) for tag in (1, 2))
        with pytest.raises(CacheFullError, match="'state'"):
            cache.acquire(prompt(3, 5))
        for request in (first, second):
            request.prefill()
        first.lease.release()
        second.lease.release()
        assert [cache.match(prompt(tag, 22)).hit for tag in (1, 2)] == [20, 20]
        assert_idle(cache)


def test_the_smallest_pool_trades_the_hits_state_for_the_prompts():
    with state_cache(states=4, host=0) as cache:
        serve(cache, prompt(1, 9))
        assert serve(cache, prompt(1, 9) + prompt(2, 9), prompt(3, 8)).hit == 8
        request = Request(cache, prompt(1, 9) + prompt(2, 9) + prompt(3, 8) + prompt(4, 9))
        request.prefill()
        assert (request.lease.hit, cache.match(request.prompt).hit) == (24, 32)
        request.lease.release()


def test_an_admitted_prompt_fits_a_window_also_in_steps_that_end_at_snapshots():
    refused = 0
    for window, chunk, shared, rest in itertools.product((4, 6), (3, 7, 9), (4, 8), range(1, 9)):
        tokens = {"full": 64, "swa": 12}
        with state_cache(state_layout(window=window), tokens=tokens, host=0) as cache:
            serve(cache, prompt(1, shared) + prompt(2, 9), chunk=2)
            cache.evict_device()
            try:
                request = Request(cache, prompt(1, shared) + prompt(3, rest), chunk)
            except NeverFitsError:
                refused += 1
            else:
                request.prefill().lease.release()
    assert 0 < refused < 96


def test_a_write_of_states_skips_padding_whatever_its_targets_say():
    with state_cache() as cache:
        serve(cache, prompt(1, 21))
        request, buffers = Request(cache, prompt(2, 3)), cache.step_buffers(**PADDED)
        step = cache.prepare([(request.lease, prompt(2, 3))], buffers=buffers)
        pools, _, targets = step.states(1)
        others = [slot for slot in range(len(pools[0])) if slot != targets[0]]
        before = [pool[others].view(torch.uint8) for pool in pools]
        targets[1:] = torch.tensor(others[1:4])
        run(cache, step, [(request, prompt(2, 3))])
        assert all(map(torch.equal, before, [pool[others].view(torch.uint8) for pool in pools]))
    with pytest.raises(StaleStepError):
        step.states(1)


def test_a_step_that_left_a_state_unwritten_is_not_committed():
    with state_cache() as cache, cache.acquire(prompt(1, 4)) as lease:
        step = cache.prepare([(lease, prompt(1, 4))])
        step.write(0, torch.zeros(4, 8))
        with pytest.raises(InvalidArgumentError, match=r"state of layers \[1\]"):
            step.commit()
        with pytest.raises(InvalidArgumentError, match=r"layer 0 has no state; \[1\] have"):
            step.states(0)
        with pytest.raises(InvalidArgumentError, match=r"layer 1 has no KV; \[0\] have"):
            step.pages(1)
        with pytest.raises(LayoutError, match="'conv' of layer 1"):
            step.write_states(1, torch.zeros(4, 3, 8), torch.zeros(1, 2, 4, 4))
        assert lease.length == 0


@pytest.mark.parametrize("kind", ["bytes", "tag"])
def test_the_canary_finds_a_wrong_state_and_it_is_never_served_again(kind):
    with state_cache(verify="raise") as cache:
        serve(cache, prompt(1, 21))
        serve(cache, prompt(2, 21))
        slots = []
        for tag in (1, 2):
            with cache.acquire(prompt(tag, 21)) as lease:
                slots.append(int(cache.prepare([(lease, prompt(tag, 21)[20:])]).states(1).sources))
        raw = cache._context.runtime.pools.raw[-1]
        for buffer in raw[1:2] if kind == "bytes" else raw:
            buffer[slots[0]] = buffer[slots[1]]
        with cache.acquire(prompt(1, 21)) as lease:
            step = cache.prepare([(lease, prompt(1, 21)[20:])])
            step.states(1)
            step.commit()
            with pytest.raises(CorruptionError) as caught:
                cache.verdict()
        assert [(v.kind, v.component) for v in caught.value.violations] == [(kind, "state")]
        assert serve(cache, prompt(1, 21)).hit == 0


def test_an_engines_own_tensors_hold_the_states():
    pools = {(1, b.name): torch.ones(6, *b.shape, dtype=getattr(torch, b.dtype)) for b in STATE}
    with PrefixCache(LAYOUTS["alone"], pools=pools) as cache:
        assert [serve(cache, prompt(1, 9)).hit for _ in range(2)] == [0, 8]
        assert cache.capacity().states["state"].total == 5
    with pytest.raises(LayoutError, match="needs 4 slots"):
        PrefixCache(LAYOUTS["alone"], pools={key: pool[:4] for key, pool in pools.items()})


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_memory_budget_covers_the_states(name):
    with PrefixCache(LAYOUTS[name], device="cpu", device_memory="8MiB") as cache:
        used = sum(tensor.nbytes for tensor in cache._context.runtime.pools.tensors.values())
        assert 0.99 * (8 << 20) < used <= 8 << 20
        assert cache.capacity().states["state"].total >= 8


ROW = [Buffer(0, "row", (4,), "uint8")]


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Component("s", ROW, 8, state=True), LayoutError, "has no window"),
        (lambda: Component("s", [], state=True), LayoutError, "no buffers"),
        (lambda: Component("s", ROW, state="yes"), LayoutError, "True or False"),
        (lambda: Component("s", ROW, chunked=True), LayoutError, "needs a window"),
        (
            lambda: Component("s", [Buffer(0, "row", (4,), "uint8", 4)], state=True),
            LayoutError,
            "tokens_per_row",
        ),
        (
            lambda: state_cache(Layout([Component("s", ROW, 8, chunked=True)]), states=None),
            UnsupportedError,
            "chunked",
        ),
        (lambda: state_cache(states=3), InvalidArgumentError, "device_states"),
        (lambda: state_cache(small_layout()), InvalidArgumentError, "no recurrent state"),
        (
            lambda: state_cache(tokens={"full": 64, "state": 8}),
            InvalidArgumentError,
            "size it with device_states",
        ),
        (
            lambda: PrefixCache(state_layout(), device="cpu", device_memory=1000),
            InvalidArgumentError,
            "one page and 8 states take",
        ),
    ],
)
def test_bad_declarations_are_refused_by_name(make, error, text):
    with pytest.raises(error, match=text):
        make()
