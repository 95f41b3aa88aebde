"""A small engine: continuous batching, overlap scheduling, CUDA graphs and preemption.

Run it with `python examples/engine.py [MODEL]`. The attention is plain torch, to be read: a real
engine hands the same `step.pages(layer)` to FlashAttention or FlashInfer.

The CPU stays one forward ahead of the GPU, so it prepares a step before it knows its tokens:

    CPU   prepare 2, launch 2, wait for 1, commit 2 | prepare 3, launch 3, wait for 2, commit 3
    GPU   ------- forward 1 -----------|------- forward 2 ------------------------|-- forward 3
"""

import sys
from collections import deque
from dataclasses import dataclass, field

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from hiradix import PLACEHOLDER, InvalidArgumentError, Lease, NeverFitsError, UnsupportedError
from hiradix.integrations.transformers import cache_for


def attend(query, positions, pages, table, first_page, options):
    """`query` is (requests, queries, heads, size), and `table` lists pages from `first_page`."""
    group, page_size = query.shape[2] // pages.kv[0].shape[2], pages.kv[0].shape[1]
    k, v = (pool[table].flatten(1, 2).repeat_interleave(group, dim=2) for pool in pages.kv)
    behind = positions[..., None] - torch.arange(k.shape[1], device=k.device)
    behind -= first_page * page_size
    hidden = (behind < 0) | (behind >= (pages.window or k.shape[1]))
    scores = torch.einsum("rqhd,rkhd->rhqk", query, k).float()
    scores *= options.get("scaling") or query.shape[-1] ** -0.5
    if softcap := options.get("softcap"):
        scores = torch.tanh(scores / softcap) * softcap
    scores.masked_fill_(hidden[:, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if (sinks := options.get("s_aux")) is not None:  # A sink takes weight, and has no value.
        total = torch.logaddexp(total, sinks[:, None, None].float())
    v.masked_fill_(hidden.all(1)[..., None, None], 0)  # The rest of a page has anybody's bytes.
    return torch.einsum("rhqk,rkhd->rqhd", (scores - total).exp().to(v.dtype), v).flatten(0, 1)


def paged_attention(module, query, key, value, mask, *, step, spans, **options):
    """Tensors are (1, heads, tokens, size), with all requests' tokens end to end."""
    step.write(module.layer_idx, key[0].transpose(0, 1), value[0].transpose(0, 1))
    pages = step.pages(module.layer_idx)  # The stream waits for this layer's restore only.
    query, positions, size = query[0].transpose(0, 1), step.positions, pages.kv[0].shape[1]
    if spans is None:  # One token for each request, in shapes that never change.
        output = attend(query[:, None], positions[:, None], pages, pages.table, 0, options)
        return output[None], None
    outputs, counts = [], [end - start for start, end in spans]
    rows = zip(query.split(counts), positions.split(counts), pages.table, spans, strict=True)
    for ours, at, table, (start, end) in rows:
        first = max(0, start - (pages.window or end) + 1) // size
        read = table[None, first : (end - 1) // size + 1]
        outputs.append(attend(ours[None], at[None], pages, read, first, options))
    return torch.cat(outputs)[None], None


AttentionInterface.register("hiradix", paged_attention)


@dataclass(eq=False)
class Request:
    """`tokens` is the prompt, and grows by greedy decoding until it has `limit`, or `stop`.

    Its last token is a placeholder for as long as only the device knows it, as `sampled`.
    """

    tokens: list[int]
    limit: int
    stop: int | None
    logprobs: list[float] = field(default_factory=list)
    sampled: torch.Tensor | None = None
    lease: Lease | None = None
    preemptions: int = 0


class Engine:
    """`budget` is the most tokens in one forward pass. The engine takes the model over.

    Decode steps of up to `width` requests and `length` tokens are padded, and on a GPU they are
    one CUDA graph. A model that cannot be captured needs a `width` of 0.
    """

    @torch.inference_mode()
    def __init__(self, model, cache, budget=256, width=8, length=1024):
        model.set_attn_implementation("hiradix")
        if model.config._attn_implementation != "hiradix":
            raise UnsupportedError(f"{type(model).__name__} does not use the AttentionInterface")
        if len(cache.layout.layers) < model.config.get_text_config().num_hidden_layers:
            raise UnsupportedError("this example does not serve layers that share KV")
        self.model, self.cache, self.budget = model, cache, budget
        self.width, self.length, self.graph = width, length, None
        self.waiting, self.running, self.in_flight = deque(), [], None
        self.buffers = width and cache.step_buffers(tokens=width, requests=width, length=length)
        if width and cache.device.type == "cuda":
            step, self.graph = cache.prepare([], buffers=self.buffers), torch.cuda.CUDAGraph()
            self.forward(step, None)  # Warm up on nothing but padding.
            with torch.cuda.graph(self.graph):
                self.graph_logits = self.forward(step, None)

    def submit(self, prompt, new_tokens, stop=None):
        if new_tokens < 1:
            raise InvalidArgumentError("a request needs at least one new token")
        # Refused now, it cannot fail later in a batch with others.
        if not (fit := self.cache.can_acquire(prompt, chunk=self.budget, answer=new_tokens)).ever:
            raise NeverFitsError(fit.reason)
        self.cache.prefetch(prompt)
        self.waiting.append(request := Request(list(prompt), len(prompt) + new_tokens, stop))
        return request

    def run(self):
        while self.waiting or self.running or self.in_flight:
            self.step()

    @torch.inference_mode()
    def step(self):
        self.admit()
        batch, previous = self.schedule(), self.in_flight
        step, self.in_flight = self.launch(batch) if batch else (None, None)
        if previous:
            self.collect(*previous)  # Now this step's tokens are known.
        if step:
            step.commit(tokens=[r.tokens[r.lease.length :][: len(new)] for r, new in batch])
        for request in [r for r in self.running if len(r.tokens) == r.limit]:
            self.end(request)

    def admit(self):
        """Acquire late, so that a request hits what those before it have computed."""
        while self.waiting and self.backlog() < self.budget:
            request = self.waiting[0]
            fits = self.cache.can_acquire(request.tokens, chunk=self.budget)
            if not fits and (self.running or self.cache.capacity().copies_in_flight):
                return  # One of them will end.
            request.lease = self.cache.acquire(
                request.tokens, chunk=self.budget, resume=request.lease
            )
            self.running.append(self.waiting.popleft())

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
            if self.cache.can_prepare([(r.lease, new) for r, new in batch]):
                return batch
            if len(self.running) == 1:  # A restore holds its pages until it ends.
                return [] if self.cache.capacity().copies_in_flight else batch
            youngest = self.running.pop()
            youngest.lease.preempt()  # What it has computed stays cached, so it resumes with a hit.
            youngest.preemptions += 1
            self.waiting.appendleft(youngest)

    def launch(self, batch):
        """Queue the forward, and the copy of its results to the CPU. Nothing here waits."""
        spans = [(r.lease.length, r.lease.length + len(new)) for r, new in batch]
        decodes = all(end - start == 1 and end <= self.length for start, end in spans)
        buffers = self.buffers if decodes and len(batch) <= self.width else None
        step = self.cache.prepare([(r.lease, new) for r, new in batch], buffers=buffers)
        if late := [r.sampled for r, new in batch if new[-1] == PLACEHOLDER]:
            step.tokens.masked_scatter_(step.tokens == PLACEHOLDER, torch.stack(late))
        if buffers and self.graph:
            self.graph.replay()
            logits = self.graph_logits
        else:
            logits = self.forward(step, None if buffers else spans)
        logprobs, sampled = logits.float().log_softmax(-1).max(-1)
        places = []
        for row, ((request, _), (_, end)) in enumerate(zip(batch, spans, strict=True)):
            if end == len(request.tokens):  # Or else more chunks follow.
                request.tokens.append(PLACEHOLDER)
                request.sampled = sampled[row]
                places.append((request, end, row))
        results = [tensor.to("cpu", non_blocking=True) for tensor in (sampled, logprobs)]
        ready = sampled.is_cuda and torch.cuda.current_stream().record_event()
        return step, (places, ready, *results)

    def forward(self, step, spans):
        return self.model(
            input_ids=step.tokens[None],
            position_ids=step.positions[None],
            logits_to_keep=step.query_starts[1:] - 1,
            use_cache=False,
            step=step,
            spans=spans,
        ).logits[0]

    def collect(self, places, ready, sampled, logprobs):
        if ready:
            ready.synchronize()
        for request, position, row in places:
            if position < request.limit:  # Or it has stopped, one forward too late to know.
                request.tokens[position] = token = int(sampled[row])
                request.logprobs.append(float(logprobs[row]))
                if token == request.stop:
                    request.limit = position + 1
                    del request.tokens[request.limit :]
                    self.end(request)

    def end(self, request):
        request.lease.release()
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    facts = "Ada grows pears. Ben repairs clocks. Cleo paints boats. Dev keeps bees. " * 8
    with cache_for(model, device_tokens=2048, host_memory="256MiB") as cache:
        engine = Engine(model, cache, budget=64, length=256)
        prompts = [tokenizer(f"{facts}So, {who}").input_ids for who in ("Ben", "Cleo", "Dev")]
        requests = [engine.submit(prompt, 3, tokenizer.eos_token_id) for prompt in prompts]
        engine.run()
    for request in requests:
        print(f"{request.lease.hit:4} tokens cached: ...{tokenizer.decode(request.tokens[-6:])!r}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
