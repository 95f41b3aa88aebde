"""A model whose KV is a function of the namespace, the token prefix and the buffer."""

import struct
import zlib
from pathlib import Path

import numpy as np
import torch

from hiradix import Buffer, Component, Layout, PrefixCache

WILD = 1 << 50


def small_layout(windows=(None, 8), page_size=4):
    return Layout.for_attention(
        windows, kv_heads=1, head_dim=8, dtype="float32", page_size=page_size
    )


def small_cache(layout=None, *, full=64, swa=32, host="1MiB", device="cpu", **options):
    """`full` and `swa` are in tokens."""
    layout = layout or small_layout()
    tokens = {c.name: swa if c.window else full for c in layout.components}
    return PrefixCache(layout, device=device, device_tokens=tokens, host_memory=host, **options)


def prompt(tag, length):
    """Tokens that share nothing with those of another tag."""
    return list(range(tag * 1_000_000, tag * 1_000_000 + length))


def packable_layout(windows=(None, 8), page_size=4, head_dim=768):
    """Its pages pack, but for those with a token from `WILD` on."""
    return Layout.for_attention(
        windows, kv_heads=1, head_dim=head_dim, dtype="bfloat16", page_size=page_size
    )


def kv_bytes(buffer, tokens, namespace=None, at=slice(None)):
    """The right row for each of `tokens`, or for those `at` some positions, as bytes."""
    ids = np.frombuffer(struct.Struct(f"{len(tokens)}Q").pack(*tokens), np.uint64) + np.uint64(1)
    for media in namespace.media if namespace else ():
        ids[media.position : media.position + 1] += np.uint64(zlib.crc32(repr(media).encode()))
    space = (namespace.salt, namespace.adapter) if namespace else (None, None)
    seed = np.uint64(zlib.crc32(repr((space, buffer.layer, buffer.name)).encode()))
    places = np.arange(1, 2 * len(ids), 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = np.cumsum(ids * places)[at] + seed
    columns = np.arange(1, buffer.row_bytes // 2 + 2, 2, dtype=np.uint64)
    words = state[:, None] * (columns * np.uint64(0xD1342543DE82EF95)) >> np.uint64(32)
    rows = words.astype(np.uint32).view(np.uint8)[:, : buffer.row_bytes].copy()
    if buffer.dtype == "bfloat16":  # Four exponents.
        tame = np.array(tokens, np.uint64)[at] < WILD
        rows[tame, 1::2] = rows[tame, 1::2] & 0x81 | 0x3C
    return torch.from_numpy(rows)


def kv_rows(buffer, tokens, namespace=None):
    rows = kv_bytes(buffer, tokens, namespace).view(getattr(torch, buffer.dtype))
    return rows.reshape(len(tokens), *buffer.shape)


class Request:
    """A lease, and the tokens that it has been fed."""

    def __init__(self, cache, tokens, namespace=None, chunk=None, **options):
        self.cache, self.namespace = cache, namespace
        self.prompt, self.chunk = list(tokens), chunk or len(tokens)
        self.lease = cache.acquire(tokens, namespace, chunk=chunk, **options)
        self.tokens = self.prompt[: self.lease.hit]

    def next_chunk(self):
        return self.prompt[len(self.tokens) :][: self.chunk]

    def prefill(self):
        while self.next_chunk():
            forward(self.cache, [(self, self.next_chunk())])
        return self

    def decode(self, tokens):
        for token in tokens:
            forward(self.cache, [(self, [token])])
        return self


def serve(cache, tokens, namespace=None, chunk=None, generate=()):
    """Run a whole request, checking every byte that it reads. Returns its released lease."""
    request = Request(cache, tokens, namespace, chunk)
    with request.lease:
        request.prefill().decode(generate)
    return request.lease


def forward(cache, batch, accepted=None, **options):
    """One step for (request, new tokens) pairs: write, compare all that attention reads, commit."""
    step = cache.prepare([(request.lease, new) for request, new in batch], **options)
    write_all(cache, step, batch)
    assert_reads(cache, step, batch)
    step.commit(accepted)
    for i, (request, new) in enumerate(batch):
        request.tokens += new if accepted is None else new[: accepted[i]]
    return step


def new_rows(cache, batch, layer, padded_to=None):
    """The tensors for `step.write`. Padding has all bits set, which is NaN."""
    tensors = []
    for buffer in (b for b in cache.layout.buffers if b.layer == layer):
        rows = [
            kv_bytes(buffer, r.tokens + new, r.namespace, np.s_[len(r.tokens) :])
            for r, new in batch
        ]
        real = sum(map(len, rows))
        rows.append(
            torch.full(((padded_to or real) - real, buffer.row_bytes), 255, dtype=torch.uint8)
        )
        typed = torch.cat(rows).view(getattr(torch, buffer.dtype))
        tensors.append(typed.reshape(-1, *buffer.shape).to(cache.device))
    return tensors


def write_all(cache, step, batch):
    for layer in cache.layout.layers:
        step.write(layer, *new_rows(cache, batch, layer, len(step.tokens)))


def assert_reads(cache, step, batch, components=None):
    ranks, rank = cache.layout.context_parallel
    size = cache.layout.page_size
    for component in components or cache.layout.components:
        for buffer in component.buffers:
            pages = step.pages(buffer.layer, component.name)
            pool = pages.kv[[b for b in component.buffers if b.layer == buffer.layer].index(buffer)]
            period = buffer.tokens_per_row * ranks
            for row, (request, new) in enumerate(batch):
                tokens, start = request.tokens + new, len(request.tokens)
                first = max(0, start - component.window + 1) if component.window else 0
                at = torch.arange(first, len(tokens))
                at = at[at % period == (rank if ranks > 1 else period - 1)]
                raw = pool.view(torch.uint8)[
                    pages.table[row].cpu()[at // size], at % size // period
                ]
                expected = kv_bytes(buffer, tokens, request.namespace, at.numpy())
                assert torch.equal(raw.cpu().reshape(expected.shape), expected), (buffer, row)


def assert_idle(cache):
    """Nothing is held or leaked."""
    cache.synchronize()
    cache.check()
    capacity = cache.capacity()
    pools = (*capacity.device.values(), *capacity.states.values(), capacity.host)
    assert [usage.held for usage in pools] == [0] * len(pools)


def odd_layout(page_size):
    """Every awkward kind of buffer, with two windows and layers in several components."""
    compressed = [
        Buffer(3, f"c{n}", (584,), "uint8", tokens_per_row=n)
        for n in (4, 128)
        if page_size % n == 0
    ]
    full = [
        Buffer(0, "latent", (1, 72), "bfloat16"),
        Buffer(1, "k", (2, 16), "float8_e4m3fn"),
        Buffer(1, "k_scale", (1,), "float32"),
        Buffer(1, "v_scale", (1,), "uint8"),
        *compressed,
    ]
    wide = [Buffer(2, "k", (3, 5), "float16"), Buffer(2, "v", (1, 64), "float32")]
    packed = [Buffer(3, "row", (584,), "uint8"), Buffer(4, "row", (7,), "int8")]
    return Layout(
        [Component("full", full), Component("wide", wide, 21), Component("packed", packed, 8)],
        page_size,
    )


def overwrite_pools(cache):
    """Evict everything and ruin the pools, so that only a restore can bring KV back."""
    cache.evict_device()
    cache.synchronize()
    for buffers in cache._context.runtime.pools.raw:
        for raw in buffers:
            raw[1:] = 0xFF


def stall(*streams):
    """Keep GPU streams busy for about 0.1 s."""
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)


def copy_streams(cache, direction):
    return cache._context.runtime.executor.copy_engine.streams[direction]


def commit_unwritten(cache, lease, tokens):
    """For tests that read no KV."""
    step = cache.prepare([(lease, tokens)])
    step.wait()
    step.commit()


def assert_public_keys(command, report):
    """The JSON report of a command has exactly the keys that `public_keys.txt` promises."""
    lines = Path(__file__).with_name("public_keys.txt").read_text().splitlines()
    pinned = [line for line in lines if line.startswith(f"{command}: ")]
    assert sorted(_keys(report, f"{command}: ")) == pinned


def _keys(value, path):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in _keys(item, f"{path}.{name}")}
    return {path}
