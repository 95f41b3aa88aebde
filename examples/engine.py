"""Continuous batching over a transformers model, with attention that reads hiradix's pools.

Run it with `python examples/engine.py [MODEL]`. The attention is plain torch, to be read: a real
engine hands the same `step.pages(layer)` to FlashAttention or FlashInfer.
"""

import sys
from collections import deque
from dataclasses import dataclass, field

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from hiradix import CacheFullError, InvalidArgumentError, Lease, NeverFitsError, UnsupportedError
from hiradix.integrations.transformers import cache_for


def paged_attention(module, query, key, value, mask, *, step, spans, scaling=None, **options):
    """Tensors are (1, heads, tokens, size), with all requests' tokens end to end."""
    step.write(module.layer_idx, key[0].transpose(0, 1), value[0].transpose(0, 1))
    pages = step.pages(module.layer_idx)  # The stream waits for this layer's restore only.
    page_size, group = pages.kv[0].shape[1], query.shape[1] // key.shape[1]
    queries = query[0].split([end - start for start, end in spans], dim=1)
    outputs = []
    for row, (q, (start, end)) in enumerate(zip(queries, spans, strict=True)):
        window = pages.window or end
        at = torch.arange(max(0, start - window + 1), end, device=q.device)
        slots = pages.table[row, at // page_size], at % page_size
        k, v = (pool[slots].repeat_interleave(group, dim=1) for pool in pages.kv)
        scores = torch.einsum("hqd,khd->hqk", q, k).float() * (scaling or q.shape[-1] ** -0.5)
        if softcap := options.get("softcap"):
            scores = torch.tanh(scores / softcap) * softcap
        behind = at[start - end :, None] - at
        scores.masked_fill_((behind < 0) | (behind >= window), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if (sinks := options.get("s_aux")) is not None:  # A sink takes weight, and has no value.
            total = torch.logaddexp(total, sinks[:, None, None].float())
        outputs.append(torch.einsum("hqk,khd->qhd", (scores - total).exp().to(v.dtype), v))
    return torch.cat(outputs)[None], None


AttentionInterface.register("hiradix", paged_attention)


@dataclass(eq=False)
class Request:
    """`tokens` is the prompt, and grows by greedy decoding until it has `limit`."""

    tokens: list[int]
    limit: int
    logprobs: list[torch.Tensor] = field(default_factory=list)
    lease: Lease | None = None
    preemptions: int = 0


class Engine:
    """`budget` is the most tokens in one forward pass. The engine takes the model over."""

    def __init__(self, model, cache, budget=256):
        model.set_attn_implementation("hiradix")
        if model.config._attn_implementation != "hiradix":
            raise UnsupportedError(f"{type(model).__name__} does not use the AttentionInterface")
        if len(cache.layout.layers) < model.config.get_text_config().num_hidden_layers:
            raise UnsupportedError("this example does not serve layers that share KV")
        self.model, self.cache, self.budget = model, cache, budget
        self.waiting, self.running = deque(), []

    def submit(self, prompt, new_tokens):
        request = Request(list(prompt), len(prompt) + new_tokens)
        if not request.tokens or new_tokens < 1:
            raise InvalidArgumentError("a request needs a prompt and at least one new token")
        # Refused now, it cannot fail later in a batch with others.
        layout, pools = self.cache.layout, self.cache.capacity().device
        for component in layout.components:
            held = (component.window or request.limit) + self.budget + layout.page_size
            if (tokens := min(request.limit, held)) > pools[component.name].total:
                raise NeverFitsError(f"the request needs {tokens} {component.name!r} tokens")
        self.waiting.append(request)
        return request

    def run(self):
        while self.waiting or self.running:
            self.step()

    @torch.inference_mode()
    def step(self):
        self.admit()
        batch, step = self.schedule()
        logits = self.model(
            input_ids=step.tokens[None],
            position_ids=step.positions[None],
            logits_to_keep=step.query_starts[1:] - 1,
            use_cache=False,
            step=step,
            spans=[(r.lease.length, r.lease.length + len(new)) for r, new in batch],
        ).logits[0]
        step.commit()  # From here on, other requests can hit these tokens.
        for (request, _), logprobs in zip(batch, logits.float().log_softmax(-1).cpu(), strict=True):
            if request.lease.length == len(request.tokens):  # Or else more chunks follow.
                request.tokens.append(int(logprobs.argmax()))
                request.logprobs.append(logprobs)
            if len(request.tokens) == request.limit:
                request.lease.release()
                self.running.remove(request)

    def admit(self):
        """Acquire late, so that a request hits what those before it have computed."""
        while self.waiting and self.backlog() < self.budget:
            try:
                lease = self.cache.acquire(self.waiting[0].tokens, chunk=self.budget)
            except CacheFullError:
                if self.running:
                    return  # One of them will end.
                raise
            self.running.append(self.waiting.popleft())
            self.running[-1].lease = lease

    def backlog(self):
        return sum(len(r.tokens) - r.lease.length for r in self.running)

    def schedule(self):
        """Oldest first: decodes take one token each, and prefills share the rest."""
        while True:
            batch, room = [], self.budget
            for request in self.running:
                if new := request.tokens[request.lease.length : request.lease.length + room]:
                    batch.append((request, new))
                    room -= len(new)
            try:
                return batch, self.cache.prepare([(r.lease, new) for r, new in batch])
            except CacheFullError:
                if len(self.running) == 1:
                    raise
                # What the youngest has computed stays cached, so it resumes with a hit.
                youngest = self.running.pop()
                youngest.lease.release()
                youngest.preemptions += 1
                self.waiting.appendleft(youngest)
                self.cache.synchronize()  # Its restore holds its pages until that ends.


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    facts = "Ada grows pears. Ben repairs clocks. Cleo paints boats. Dev keeps bees. " * 8
    with cache_for(model, device_tokens=2048, host_memory="256MiB") as cache:
        engine = Engine(model, cache, budget=64)
        prompts = [tokenizer(f"{facts}So, {who}").input_ids for who in ("Ben", "Cleo", "Dev")]
        requests = [engine.submit(prompt, 3) for prompt in prompts]
        engine.run()
    for request in requests:
        print(f"{request.lease.hit:4} tokens cached: ...{tokenizer.decode(request.tokens[-6:])!r}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
