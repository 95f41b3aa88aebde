"""How many more tokens the host holds of real models' KV when it is packed.

    python bench/pack_ratios.py EleutherAI/pythia-410m

A model reads Python's manual and its library's source in turn. Its KV then goes through a cache for
each type, in pages of 16 tokens, and comes back from the host to be compared.
"""

import argparse
import inspect
import json
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

from hiradix import Buffer, Component, Layout, PrefixCache

TOKENS, PAGE = 1024, 16
LATENT, ROPE, TILE = 512, 64, 128


def cast(dtype):
    """As the servers do, FP8 has no scale."""
    return lambda rows: rows.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def dsa_rows(rows):
    """DeepSeek-V3.2's 656 bytes: FP8 with a scale for each tile, and then bf16."""
    tiles = rows[:, :LATENT].unflatten(1, (-1, TILE))
    scales = tiles.abs().amax(2, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    fields = (tiles / scales).to(torch.float8_e4m3fn), scales, rows[:, LATENT:][:, :ROPE].bfloat16()
    return torch.cat([field.flatten(1).view(torch.uint8) for field in fields], 1)


TYPES = {
    "bf16": cast(torch.bfloat16),
    "fp16": cast(torch.float16),
    "e4m3": cast(torch.float8_e4m3fn),
    "e5m2": cast(torch.float8_e5m2),
    "dsa": dsa_rows,
}


def prompts(tokenizer, count):
    texts = "".join(topics.values()), inspect.getsource(argparse) + inspect.getsource(inspect)
    prose, code = (tokenizer(text, verbose=False).input_ids for text in texts)
    for number in range(count):
        yield (code if number % 2 else prose)[number // 2 * TOKENS :][:TOKENS]


class Meter:
    def __init__(self, buffers):
        shapes = [Buffer(i, "kv", rows.shape[1:], rows.dtype) for i, rows in enumerate(buffers)]
        layout = Layout([Component("full", shapes)], PAGE)
        self._raw_bytes = layout.page_bytes[0] * TOKENS // PAGE
        sizes = {"device_tokens": 2 * TOKENS, "host_memory": 2 * self._raw_bytes}
        self._cache = PrefixCache(layout, device="cpu", pack=True, **sizes)
        self._ratios = []

    def add(self, prompt, buffers):
        cache = self._cache
        with cache.acquire(prompt) as lease:
            step = cache.prepare([(lease, prompt)])
            for layer, rows in enumerate(buffers):
                step.write(layer, rows)
            step.commit()
        cache.evict_device()
        cache.synchronize()
        host = cache.capacity().host
        self._ratios.append(self._raw_bytes / (host.total - host.free))
        with cache.acquire([*prompt, 0]) as lease:
            step = cache.prepare([(lease, [0])])
            for layer, rows in enumerate(buffers):
                pages = step.pages(layer)
                found = pages.kv[0].view(torch.uint8)[pages.table[0, : TOKENS // PAGE]]
                if not torch.equal(found.flatten(), rows.view(torch.uint8).flatten()):
                    raise RuntimeError(f"buffer {layer} came back changed")
                pages.kv[0].view(torch.uint8).zero_()
            step.cancel()
        cache.flush()

    def result(self):
        stats = self._cache.stats()
        return {
            "ratio": round(len(self._ratios) / sum(1 / ratio for ratio in self._ratios), 3),
            "pages": stats.packed_pages + stats.spilled_pages,
            "overflowed": stats.spilled_pages,
        }


@torch.inference_mode()
def measure(name, count):
    model, meters = AutoModel.from_pretrained(name, dtype=torch.float32), {}
    for prompt in prompts(AutoTokenizer.from_pretrained(name), count):
        cache = model(torch.tensor([prompt]), use_cache=True).past_key_values
        kv = [t[0].transpose(0, 1).flatten(1) for keys, values, *_ in cache for t in (keys, values)]
        for label, convert in TYPES.items():
            buffers = [convert(rows).contiguous() for rows in kv]
            meters[label] = meters.get(label) or Meter(buffers)
            meters[label].add(prompt, buffers)
        yield {"model": name} | {label: meter.result() for label, meter in meters.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", help="with rows of at least 576 values")
    parser.add_argument("--prompts", type=int, default=16, choices=range(1, 65), metavar="1..64")
    options = parser.parse_args()
    for name in options.models:
        for result in measure(name, options.prompts):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
