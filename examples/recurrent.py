"""A toy recurrent model that resumes from cached states: `python examples/recurrent.py`.

A state is valid at one length only. So the engine ends a step where the cache wants a snapshot, and
each step reads a request's state from one slot and writes it to another.
"""

import torch

from hiradix import Buffer, Component, Layout, PrefixCache

LAYERS, WIDTH, VOCABULARY, CHUNK = 2, 32, 100, 128
BUFFERS = [Buffer(layer, "memory", (WIDTH,), torch.float32) for layer in range(LAYERS)]
LAYOUT = Layout([Component("state", BUFFERS, state=True)], page_size=16)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.layers = torch.nn.ModuleList(torch.nn.GRU(WIDTH, WIDTH) for _ in range(LAYERS))
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    @torch.no_grad()
    def forward(self, step):
        """The log-probabilities of the next token, for a step of one request."""
        hidden = self.embedding(step.tokens)
        for index, layer in enumerate(self.layers):
            states = step.states(index)  # The stream waits for this layer's restore only.
            hidden, memory = layer(hidden, states.pools[0][states.sources])
            step.write_states(index, memory)
        return self.head(hidden[-1]).log_softmax(-1)


def prefill(model, cache, prompt):
    with cache.acquire(prompt, chunk=CHUNK) as lease:
        while lease.length < len(prompt):
            end = min(lease.length + CHUNK, lease.next_snapshot)
            step = cache.prepare([(lease, prompt[lease.length : end])])
            logprobs = model(step)
            step.commit()  # At the edge of a page, other requests can now hit this state.
    return lease, logprobs


def main():
    prompt = torch.randint(VOCABULARY, (1000,)).tolist()
    with PrefixCache(LAYOUT, device_memory="64KiB", host_memory="1MiB") as cache:
        model = Model().to(cache.device)
        for tier in ("cold", "device", "host"):
            if tier == "host":
                cache.evict_device()
            lease, logprobs = prefill(model, cache, prompt)
            print(f"{tier}: {lease.device_hit} + {lease.host_hit} cached, {logprobs.max():.7f}")


if __name__ == "__main__":
    main()
