"""Beside `support`: a model whose recurrent state is a function of all the tokens before it."""

import torch
from support import assert_reads, kv_bytes, new_rows

from hiradix import Buffer, Component, Layout, PrefixCache

STATE = [Buffer(1, "conv", (3, 8), "bfloat16"), Buffer(1, "ssm", (2, 4, 4), "float32")]


def state_layout(*, full=True, window=None, page_size=4, **options):
    components = [Component("state", STATE, state=True)]
    if full:
        components.append(Component("full", [Buffer(0, "kv", (8,), "float32")]))
    if window:
        components.append(Component("swa", [Buffer(2, "kv", (8,), "float32")], window))
    return Layout(components, page_size, **options)


def state_cache(layout=None, *, tokens=512, states=16, host="1MiB", device="cpu", **options):
    sizes = {"device_tokens": tokens, "device_states": states, "host_memory": host}
    return PrefixCache(layout or state_layout(), device=device, **sizes, **options)


def state_after(buffer, tokens):
    """As bytes. Before the first token it is all zeros."""
    if not tokens:
        return torch.zeros(buffer.row_bytes, dtype=torch.uint8)
    return kv_bytes(buffer, tokens, at=slice(-1, None))[0]


class Request:
    namespace = None

    def __init__(self, cache, tokens, chunk=None, **options):
        self.cache, self.prompt, self.chunk = cache, list(tokens), chunk or len(tokens)
        self.lease = cache.acquire(tokens, chunk=chunk, **options)
        self.tokens = self.prompt[: self.lease.hit]

    def next_chunk(self):
        end = min(self.lease.length + self.chunk, self.lease.next_snapshot)
        return self.prompt[self.lease.length : end]

    def prefill(self):
        while self.next_chunk():
            forward(self.cache, [(self, self.next_chunk())])
        return self

    def decode(self, tokens):
        for token in tokens:
            forward(self.cache, [(self, [token])])
        return self


def serve(cache, tokens, generate=(), **options):
    request = Request(cache, tokens, **options)
    with request.lease:
        request.prefill().decode(generate)
    return request.lease


def run(cache, step, batch, accepted=None):
    """Compare all that the model reads, and write the states after the `accepted` tokens."""
    for layer in cache._context.writer.layers:
        step.write(layer, *new_rows(cache, batch, layer, len(step.tokens)))
    paged = [c for c in cache.layout.components if not c.state]
    if cache._context.writer.layers:
        assert_reads(cache, step, batch, paged)
    states, tensors = step.states(1), []
    for buffer, pool in zip(STATE, states.pools, strict=True):
        new = torch.full((len(states.targets), buffer.row_bytes), 255, dtype=torch.uint8)
        for row, (request, tokens) in enumerate(batch):
            found = pool[states.sources[row]].cpu().flatten().view(torch.uint8)
            assert torch.equal(found, state_after(buffer, request.tokens)), "a wrong state"
            new[row] = state_after(buffer, request.tokens + tokens[: accepted and accepted[row]])
        tensors.append(new.view(pool.dtype).reshape(-1, *buffer.shape).to(cache.device))
    step.write_states(1, *tensors)


def forward(cache, batch, accepted=None, **options):
    step = cache.prepare([(request.lease, new) for request, new in batch], **options)
    run(cache, step, batch, accepted)
    step.commit(accepted, rewound=accepted is not None)
    for row, (request, new) in enumerate(batch):
        request.tokens += new[: accepted and accepted[row]]
