"""What it costs `generate` to notice a changed model: python bench/generate_check.py

Each call has a new question after a cached document, and a short answer. The time in the checks is
taken inside those calls, with the processor's caches as the model leaves them. It is CPU time on
the CPU, and the clock's on a GPU. The models have random weights, so nothing is downloaded.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from hiradix import Storage
from hiradix.integrations.transformers import cache_for, generate
from hiradix.integrations.transformers._model_identity import Scan, modules_in
from hiradix.integrations.transformers._watch import Witness

FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (4, 64, 128, 4, 2, 512),
    "14m": (12, 256, 1024, 4, 2, 4096),
    "135m": (30, 576, 1536, 9, 3, 49152),
    "1b": (16, 2048, 8192, 32, 8, 128256),
    "8b": (32, 4096, 14336, 32, 8, 128256),
}
# The question and the answer each complete a page, which takes the most checks.
DOCUMENT, QUESTION = 128, 31


class Timer:
    """Adds up the time in the methods of `Witness` that look at the model."""

    def __init__(self, device):
        self.seconds, self._gpu = 0.0, device.type == "cuda"
        for name in ("begin", "confirm", "end"):
            setattr(Witness, name, self._timed(getattr(Witness, name)))

    def now(self):
        if not self._gpu:
            return time.thread_time()
        torch.cuda.synchronize()  # The forward before a check is no part of its cost.
        return time.perf_counter()

    def _timed(self, method):
        def timed(witness):
            start = self.now()
            method(witness)
            self.seconds += self.now() - start

        return timed


def random_model(name, device):
    shape = dict(zip(FIELDS, SHAPES[name], strict=True))
    config = AutoConfig.for_model("llama", **shape, tie_word_embeddings=name != "8b")
    with device:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.generation_config = GenerationConfig()
    return model.eval()


def measure(model, storage, timer, options):
    """The medians of a call's seconds, and of those in its checks."""
    tokens, calls = random.Random(0), []
    document = tokens.choices(range(512), k=DOCUMENT)
    with cache_for(model, device_tokens=2048, host_memory="256MiB", storage=storage) as cache:
        for _ in range(2 + options.calls):
            prompt = document + tokens.choices(range(512), k=QUESTION)
            ids = torch.tensor([prompt], device=model.device)
            timer.seconds, start = 0.0, timer.now()
            generate(model, cache, ids, max_new_tokens=options.new_tokens)
            calls.append((timer.now() - start, timer.seconds))
        assert cache.stats().hit_device == (len(calls) - 1) * DOCUMENT
    return map(statistics.median, zip(*calls[2:], strict=True))


def gpu_work(model):
    """The kernels and copies of one check."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        Scan(model.config, modules_in(model))
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["tiny", "14m", "135m"])
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--calls", type=int, default=15)
    options = parser.parse_args()
    timer, launches = Timer(options.device), {}
    for name in options.models:
        model = random_model(name, options.device)
        with tempfile.TemporaryDirectory() as folder:
            for storage in (None, Storage(folder, model=name)):
                call, checks = measure(model, storage, timer, options)
                print(
                    f"{name:>4}, {'with' if storage else 'without':>7} storage: {checks * 1e3:5.2f}"
                    f" ms of {call * 1e3:6.1f} ms, {checks / call:.2%}"
                )
        if options.device.type == "cuda":
            launches[name] = model
    for name, model in launches.items():  # Last, as the profiler slows what follows it.
        print(f"{name:>4}: {gpu_work(model)} kernels and copies in one check")


if __name__ == "__main__":
    main()
