"""Bad input gets a typed error that names the cause, and changes nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import Request, overwrite_pools, prompt, serve, small_cache, small_layout

from hiradix import (
    Buffer,
    ClosedError,
    Component,
    InvalidArgumentError,
    Layout,
    LayoutError,
    Media,
    Namespace,
    PrefixCache,
)
from hiradix._base.units import parse_size

A = prompt(1, 16)
K = Buffer(0, "k", (8,), "float32")
ROWS = torch.zeros(1, 1, 8)

BAD_CALLS = {
    "at index 1 is negative": lambda c, _: c.acquire([1, -1]),
    "-7 at index 0": lambda c, _: c.match(np.array([-7])),
    "is negative": lambda c, r: c.prepare([(r.lease, [-1])]),
    "64-bit integers": lambda c, _: c.acquire([1.5]),
    "flat list": lambda c, _: c.acquire([[1, 2]]),
    "must be a flat": lambda c, _: c.acquire([1 << 63]),
    r"shape \(1, 2\)": lambda c, _: c.acquire(torch.tensor([[1, 2]])),
    "type float32": lambda c, _: c.acquire(torch.ones(2)),
    "got str": lambda c, _: c.acquire("hello"),
    "got bytes": lambda c, _: c.acquire(b"hello"),
    "got NoneType": lambda c, _: c.acquire(None),
    "empty": lambda c, _: c.acquire([]),
    "chunk must be": lambda c, _: c.acquire(A, chunk=0),
    "must be a Namespace": lambda c, _: c.acquire(A, "salt"),
    "salt must be": lambda c, _: c.acquire(A, Namespace(salt=3)),
    "media position": lambda c, _: c.acquire(A, Namespace(media=[Media(-1, "x")])),
    "media identity": lambda c, _: c.acquire(A, Namespace(media=[Media(1, 5)])),
    "Media objects": lambda c, _: c.acquire(A, Namespace(media=[(1, "x")])),
    "twice": lambda c, r: c.prepare([(r.lease, [1]), (r.lease, [1])]),
    "at least one token": lambda c, r: c.prepare([(r.lease, [])]),
    r"prompt\[16:\]": lambda c, r: c.prepare([(r.lease, r.prompt)]),
    r"list of \(lease": lambda c, r: c.prepare([r.lease]),
    "sequence of tokens": lambda c, r: c.prepare([(r.lease, 1)]),
    "another cache": lambda c, _: c.prepare([(small_cache().acquire([1]), [1])]),
    "step_buffers": lambda c, r: c.prepare([(r.lease, [1])], buffers=8),
    "another layout": lambda c, r: c.prepare(
        [], buffers=small_cache(small_layout([4])).step_buffers(tokens=1, requests=1, length=1)
    ),
    "no component is named": lambda c, _: c.evict_device(component="window"),
    "tokens must be": lambda c, _: c.evict_device(-1),
    "size such as": lambda c, _: c.evict_host("lots"),
    "got 1$": lambda _, r: r.step.write(0, ROWS),
    "float16": lambda _, r: r.step.write(0, ROWS, ROWS.half()),
    r"\(2, 1, 8\)": lambda _, r: r.step.write(0, ROWS, torch.zeros(2, 1, 8)),
    "meta": lambda _, r: r.step.write(0, ROWS, ROWS.to("meta")),
    "NoneType'>": lambda _, r: r.step.write(0, ROWS, None),
    "no buffers": lambda _, r: r.step.write(2, ROWS, ROWS),
    "2 tokens were accepted": lambda _, r: r.step.commit([2]),
    "one count for each": lambda _, r: r.step.commit(1),
    "one count for each of 1": lambda _, r: r.step.commit(torch.tensor(1)),
    r"layer \[0\] has no": lambda _, r: r.step.pages([0]),
    "needs a component": lambda _, r: r.step.slots(0, ["full"]),
    "too large": lambda c, _: c.acquire(range(10**30)),
    "length=1073741824 take 512 TiB": lambda c, _: c.step_buffers(
        tokens=1, requests=1 << 18, length=1 << 30
    ),
    "does not fit on cpu": lambda c, _: c.step_buffers(tokens=10**400, requests=1, length=1),
    "an accepted count": lambda _, r: r.step.commit([-1]),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_a_bad_call_changes_nothing(cause):
    cache = small_cache()
    serve(cache, A)
    request = Request(cache, [*A, 1])
    request.step = cache.prepare([(request.lease, [1])])
    cache.synchronize()
    pool = request.step.pages(0).kv[0].view(torch.int32)
    before = cache.capacity(), cache.stats(), pool.tolist()
    with pytest.raises(InvalidArgumentError, match=cause):
        BAD_CALLS[cause](cache, request)
    assert (cache.capacity(), cache.stats(), pool.tolist()) == before
    cache.check()
    request.step.commit()


def test_a_step_that_ran_no_forward_cannot_cache_the_last_owners_kv():
    cache = small_cache(full=20, host=0)
    serve(cache, A)
    with cache.acquire(tokens := prompt(2, 17), Namespace(salt="other")) as lease:
        step = cache.prepare([(lease, tokens)])
        with pytest.raises(InvalidArgumentError, match="has written no KV"):
            step.commit()
        step.commit([0])
    assert cache.match(tokens, Namespace(salt="other")).hit == 0


def test_a_released_lease_is_refused():
    cache = small_cache()
    with pytest.raises(ClosedError, match="released"):
        cache.prepare([(serve(cache, A), [1])])


BAD_LAYOUTS = {
    "dtype 'half'": lambda: Buffer(0, "k", (8,), "half"),
    "shape must be": lambda: Buffer(0, "k", 8, "float32"),
    "a size must be": lambda: Buffer(0, "k", (0,), "float32"),
    "window of component": lambda: Component("swa", [K], 0),
    "has no buffers": lambda: Component("swa", [], 8),
    "Buffer objects": lambda: Component("swa", ["k"], 8),
    "list of Buffer": lambda: Component("swa", iter([K]), 8),
    "list of Component": lambda: Layout(Component("a", [K])),
    "for each layer, got 32": lambda: Layout.for_attention(
        32, kv_heads=1, head_dim=8, dtype="int8"
    ),
    r"\(size, rank\), got 2": lambda: Layout([Component("a", [K])], context_parallel=2),
    r"below 2\*\*63": lambda: Component("swa", [K], 10**30),
    "the window of layer 0": lambda: small_layout([[8], None]),
    "layer 0: the name must be": lambda: Buffer(0, ["k"], (8,), "float32"),
    r"\['a'\]: the name must be": lambda: Component(["a"], [K]),
    "at least one buffer": lambda: Layout([]),
    "page_size must be an integer": lambda: Layout([Component("a", [K])], 0),
    "appears twice": lambda: Layout([Component("a", [K]), Component("b", [K], 8)]),
    "only one component": lambda: Layout([Component("a", [K]), Component("b", [])]),
    "multiple of 128": lambda: Layout([Component("a", [replace(K, tokens_per_row=128)])], 64),
    "multiple of 3": lambda: Layout([Component("a", [K])], context_parallel=(3, 0)),
    "not below the size": lambda: Layout([Component("a", [K])], context_parallel=(2, 2)),
    "cannot shard": lambda: Layout(
        [Component("a", [replace(K, tokens_per_row=4)])], context_parallel=(2, 0)
    ),
}


@pytest.mark.parametrize("cause", BAD_LAYOUTS)
def test_a_bad_layout_is_refused(cause):
    with pytest.raises(LayoutError, match=cause):
        BAD_LAYOUTS[cause]()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "exactly one of"),
        ({"device_tokens": 8, "device_memory": 8}, "exactly one of"),
        ({"device_memory": 100}, "one page takes 1 KiB"),
        ({"device_tokens": {"full": 8}}, r"\['swa'\]"),
        ({"device_tokens": 8.0}, "device_tokens must be an integer"),
        ({"device_tokens": 8, "device": "tpu"}, "device must be"),
        ({"device_tokens": 8, "device": "cuda:99"}, "torch sees"),
        ({"device_tokens": 8, "host_memory": "-1GiB"}, "host_memory must be"),
        ({"device_tokens": 8, "host_memory": 64}, "host_memory is 64 B, but one page"),
        ({"device_tokens": 8, "engine": "torch"}, "engine must be"),
        ({"device_tokens": 8, "verify": True}, "verify must be"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        PrefixCache(small_layout(), **options)


def test_sizes_are_binary_or_decimal_as_written():
    sizes = [parse_size(text, "size") for text in ("12", "1.5 KiB", "2gb", "64GiB", "1M", 7)]
    assert sizes == [12, 1536, 2 * 10**9, 64 << 30, 10**6, 7]


def engine_tensors(device="cpu"):
    """Layer 0 has a row for each slot. Layer 1 has K and V interleaved page by page."""
    both = torch.ones(9, 2, 4, 1, 8, device=device)
    k, v = torch.ones(2, 42, 1, 8, device=device)
    return {(0, "k"): k, (0, "v"): v, (1, "k"): both[:, 0], (1, "v"): both[:, 1]}


@pytest.mark.parametrize("inference", [False, True])
def test_an_engines_tensors_are_used_in_place(device, inference):
    with torch.inference_mode(inference):
        tensors = engine_tensors(device)
    with PrefixCache(small_layout(), pools=tensors, host_memory="1MiB", verify="raise") as cache:
        assert [usage.total for usage in cache.capacity().device.values()] == [36, 32]
        serve(cache, A)
        serve(cache, prompt(2, 36), chunk=8)
        assert serve(cache, [*A, 0]).host_hit == 16
        for layer in (0, 1):
            pool = cache.prepare([]).pages(layer).kv[1]
            assert pool.data_ptr() == tensors[layer, "v"].data_ptr()
            assert not pool[0].any()


def test_a_cache_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        cache = small_cache(verify="raise")
        serve(cache, A)
    overwrite_pools(cache)
    assert serve(cache, [*A, 0]).host_hit == 16


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop((1, "v")), r"no tensor for .*\(1, 'v'\)"),
        (lambda t: t.update({(2, "k"): t[0, "k"]}), r"\(2, 'k'\)"),
        (lambda t: t.update({(0, "v"): torch.ones(40, 8)}), r"'v' of layer 0 has shape \(40, 8\)"),
        (lambda t: t.update({(0, "v"): t[0, "v"].half()}), "is torch.float16"),
        (lambda t: t.update({(0, "v"): t[0, "v"].to("meta")}), "is on meta"),
        (lambda t: t.update({(0, "v"): t[0, "v"][:20]}), "same number of pages"),
        (lambda t: t.update({(0, "v"): torch.ones(40, 1, 16)[..., ::2]}), "contiguous"),
        (lambda t: t.update({(0, "v"): t[0, "k"]}), "overlap"),
        (lambda t: t.update({(0, "v"): t[0, "k"][2:]}), "overlap"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_untouched(change, cause):
    tensors = engine_tensors()
    change(tensors)
    with pytest.raises(LayoutError, match=cause):
        PrefixCache(small_layout(), pools=tensors)
    assert tensors[0, "k"].all()
