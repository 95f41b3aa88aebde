"""hiradix's public PrefixCache on the CPU, with tiny buffers. Like the peers, it writes no KV."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from caches import NEXT_TOKEN, Case, Prompt
from hiradix import Lease, PrefixCache


@contextmanager
def opened(case: Case) -> Iterator[Hiradix]:
    if case.host_ratio:
        raise ValueError("with a host tier, use hiradix.replay, which moves no bytes")
    layout = case.layout(layer_bytes=1)
    with PrefixCache(layout, device="cpu", device_tokens=case.device_tokens) as cache:
        yield Hiradix(cache, case.chunk)
        cache.check()


class Hiradix:
    def __init__(self, cache: PrefixCache, chunk: int) -> None:
        self.cache, self.chunk, self.untimed_ns = cache, chunk, 0
        self.copied = {"to_host": 0, "to_device": 0}

    def serve(self, prompt: Prompt) -> int:
        with self._prefill(prompt) as lease:
            return lease.hit

    def matcher(self, prompt: list[int]) -> Callable[[], int]:
        tokens = np.array(prompt, np.int64)
        return lambda: self.cache.match(tokens).hit

    def decoder(self, prompts: Sequence[list[int]]) -> Callable[[], None]:
        leases = list(map(self._prefill, prompts))
        return lambda: self._step([(lease, [NEXT_TOKEN]) for lease in leases])

    def _prefill(self, prompt: Prompt) -> Lease:
        lease = self.cache.acquire(prompt, chunk=self.chunk)
        for start in range(lease.hit, len(prompt), self.chunk):
            self._step([(lease, prompt[start : start + self.chunk])])
        return lease

    def _step(self, batch: Sequence[tuple[Lease, Prompt]]) -> None:
        step = self.cache.prepare(batch)
        step.wait()  # A step that writes no KV is refused without it.
        step.commit()
