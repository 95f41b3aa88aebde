"""vLLM's KVCacheManager with its default hashing and retention. It has no host tier."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request, RequestStatus

from caches import NEXT_TOKEN, Case, Prompt


@contextmanager
def opened(case: Case) -> Iterator[VLLM]:
    if case.host_ratio:
        raise ValueError("vLLM's KVCacheManager has no host tier")
    yield VLLM(case)


class VLLM:
    """Each layer is a group, and all groups share one pool of the device's bytes."""

    def __init__(self, case: Case) -> None:
        self.case, self.untimed_ns = case, 0
        self.copied = {"to_host": 0, "to_device": 0}
        self._ids, self._sampling = count(), SamplingParams(max_tokens=4096)
        size, sha256 = case.page_size, get_hash_fn_by_name("sha256")
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(size, sha256)
        spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float16)
        sliding = SlidingWindowManager.layer_config(spec, sliding_window=case.window)
        layers = [FullAttentionManager.layer_config(spec), *[sliding] * case.swa_layers]
        config = KVCacheConfig(
            # vLLM reserves one block.
            num_blocks=(case.full_tokens + case.swa_layers * case.swa_tokens) // size + 1,
            kv_cache_groups=[KVCacheGroup.from_layers({str(i): c}) for i, c in enumerate(layers)],
            kv_cache_tensors=[],
            prefix_cache_retention_interval=0,
        )
        self.manager = KVCacheManager(
            config,
            max_model_len=case.longest,
            max_in_flight_tokens=case.chunk,
            scheduler_block_size=size,
            hash_block_size=size,
        )

    def serve(self, prompt: Prompt) -> int:
        request = self._request(prompt)
        hit = self._prefill(request)
        request.status = RequestStatus.FINISHED_LENGTH_CAPPED
        self.manager.free(request)
        return hit

    def matcher(self, prompt: list[int]) -> Callable[[], int]:
        request = self._request(prompt)
        return lambda: int(self.manager.get_computed_blocks(request)[1])

    def decoder(self, prompts: Sequence[list[int]]) -> Callable[[], None]:
        requests = list(map(self._request, prompts))
        for request in requests:
            self._prefill(request)

        def step() -> None:
            self.manager.new_step_starts()
            for request in requests:
                request.append_output_token_ids(NEXT_TOKEN)
                if self.manager.allocate_slots(request, 1) is None:
                    raise MemoryError("vLLM's pool is full")
                request.num_computed_tokens += 1

        return step

    def _request(self, prompt: Prompt) -> Any:
        tokens = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        return Request(
            str(next(self._ids)), tokens, self._sampling, None, block_hasher=self._hasher
        )

    def _prefill(self, request: Any) -> int:
        manager, length = self.manager, request.num_tokens
        manager.new_step_starts()
        blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
        for start in range(hit, length, self.case.chunk):
            tokens = min(self.case.chunk, length - start)
            if start == hit:
                slots = manager.allocate_slots(
                    request,
                    tokens,
                    hit,
                    blocks,
                    full_sequence_must_fit=True,
                    has_scheduled_reqs=False,
                )
                request.status = RequestStatus.RUNNING
            else:
                manager.new_step_starts()
                slots = manager.allocate_slots(request, tokens)
            if slots is None:
                raise MemoryError("vLLM's pool is full")
            request.num_computed_tokens = start + tokens
        return int(hit)
