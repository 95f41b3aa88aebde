"""SGLang's UnifiedRadixCache on its Rust core, called in the order in which its scheduler does.

The allocators, the host pools and the cache controller are SGLang's own. Two things that need a
GPU are replaced: a copy is counted and ends at once, and `_slots` stands for one Triton kernel.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.allocator import paged
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.l2_transfer import L2TransferEngine, TransferCompletion
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context, get_server_args
from sglang.srt.sampling.sampling_params import SamplingParams

from caches import NEXT_TOKEN, Case, Prompt
from hiradix.replay._layouts import LAYER_BYTES


@contextmanager
def opened(case: Case) -> Iterator[SGLang]:
    options = {
        "device": "cpu",
        "attention_backend": "torch_native",
        "page_size": case.page_size,
        "chunked_prefill_size": case.chunk,
    }
    if case.host_ratio:
        options |= {
            "enable_hierarchical_cache": True,
            "hicache_ratio": float(case.host_ratio),
            "hicache_write_policy": case.write_policy,
            "hicache_io_backend": "direct",
            "hicache_mem_layout": "layer_first",
        }
    with get_context().override_server_args(**options), ExitStack() as patches:
        cache = SGLang(case, patches)
        yield cache
        cache.poll()
        cache.tree.sanity_check()


class SGLang:
    def __init__(self, case: Case, patches: ExitStack) -> None:
        self.case, self.untimed_ns = case, 0
        self.copied = {"to_host": 0, "to_device": 0}
        self._ids, self._sampling = count(), SamplingParams(max_new_tokens=4096)
        sizes = (case.full_tokens, case.swa_tokens, case.page_size, torch.float16)
        self.pool = SWAKVPool(*sizes, 1, 8, list(range(1, case.swa_layers + 1)), [0], "cpu")
        self.allocator = SWATokenToKVPoolAllocator(*sizes, "cpu", self.pool, False)
        self.table = ReqToTokenPool(case.running, case.longest, "cpu", False)
        shape = StaticPoolShape(
            has_window=True,
            has_state=False,
            window=case.window,
            token_capacity=case.full_tokens,
            full_tokens_per_layer=case.full_tokens,
            swa_tokens_per_layer=case.swa_tokens,
        )
        storage = kv_storage_of(self.table, self.allocator, shape=shape)
        storage.bind_window_retention(case.window, None)
        params = CacheInitParams(
            disable=False,
            req_to_token_pool=self.table,
            token_to_kv_pool_allocator=self.allocator,
            page_size=case.page_size,
            sliding_window_size=case.window,
            chunked_prefill_size=case.chunk,
            tree_slots=storage.tree_slots(),
            tree_core_backend="rust",
        )
        self.tree = UnifiedRadixCache(params)
        if "Rust" not in type(self.tree.tree_core).__name__:
            raise RuntimeError("SGLang fell back from its Rust core")
        for replacement in (
            patch.object(paged, "alloc_extend_naive", self._slots),
            patch.object(L2TransferEngine, "submit_device_to_host", self._counter("to_host")),
            patch.object(L2TransferEngine, "submit_host_to_device", self._counter("to_device")),
            patch.dict(ALLOC_MEMORY_FUNCS, cpu=_unpinned),
        ):
            patches.enter_context(replacement)
        if case.host_ratio:
            self.tree.init_hicache(get_server_args(), params)

    def serve(self, prompt: Prompt) -> int:
        request = self._request(prompt)
        hit = self._prefill(request)
        request.finished_reason = FINISH_LENGTH(1)
        release_kv_cache(request, self.tree, checkpoint=True)
        return hit

    def matcher(self, prompt: list[int]) -> Callable[[], int]:
        request = self._request(prompt)

        def match() -> int:
            request.init_next_round_input(self.tree)
            return int(request.prefix_len)

        return match

    def decoder(self, prompts: Sequence[list[int]]) -> Callable[[], None]:
        requests = list(map(self._request, prompts))
        for request in requests:
            self._prefill(request)
        batch = self._batch(requests, ForwardMode.DECODE, list(map(len, prompts)))
        rows = torch.tensor([request.kv.req_pool_idx for request in requests])
        batch.req_pool_indices = batch.req_pool_indices_cpu = rows
        batch.model_config = SimpleNamespace(is_encoder_decoder=False)

        def step() -> None:
            allocation.alloc_for_decode_default(batch, 1)
            batch.seq_lens = batch.seq_lens_cpu = batch.seq_lens + 1
            for request in requests:
                request.output_ids.append(NEXT_TOKEN)
                request.decode_batch_idx += 1

        return step

    def poll(self) -> None:
        if self.case.host_ratio:
            self.tree.check_hicache_events()

    def _request(self, prompt: Prompt) -> Any:
        tokens = array("q", prompt.tobytes() if isinstance(prompt, np.ndarray) else prompt)
        return Req(str(next(self._ids)), "", tokens, self._sampling)

    def _prefill(self, request: Any) -> int:
        self.poll()
        request.init_next_round_input(self.tree)
        request.lock = self.tree.lock(request.last_node)
        if self.case.host_ratio and request.needs_host_load_back():
            self._load_back(request)
        hit, length = int(request.prefix_len), len(request.origin_input_ids)
        for done in range(hit, length, self.case.chunk):
            if done > hit:
                request.init_next_round_input()
            start = request.prefix_len
            request.extend_end = end = min(length, done + self.case.chunk)
            batch = self._batch([request], ForwardMode.EXTEND, [end])
            batch.prefix_lens, batch.extend_lens = [start], [end - start]
            batch.extend_num_tokens = end - start
            allocation.alloc_for_extend(batch)
            if end == length:
                request.output_ids.append(NEXT_TOKEN)
            checkpoint_kv_cache(request, self.tree)
            self.poll()
        return hit

    def _load_back(self, request: Any) -> None:
        tree, device_lock = self.tree, request.lock
        wanted = InitLoadBackParams(request.best_match_node, request.host_hit_length, req=request)
        loaded, request.last_node = tree.init_load_back(wanted)
        request.prefix_len += loaded
        request.kv.protect_prefix(request.prefix_len)
        request.lock = tree.lock(request.last_node)
        tree.unlock(device_lock)
        tree.ready_to_load_host_cache()

    def _batch(self, requests: list[Any], mode: Any, lengths: list[int]) -> Any:
        batch = ScheduleBatch(
            reqs=requests,
            forward_mode=mode,
            device="cpu",
            tree_cache=self.tree,
            req_to_token_pool=self.table,
            token_to_kv_pool_allocator=self.allocator,
        )
        batch.seq_lens = batch.seq_lens_cpu = torch.tensor(lengths)
        return batch

    def _slots(
        self, prefix: Any, _end: Any, _last: Any, free: Any, out: Any, size: int, _device: Any
    ) -> None:
        """The slots of one request's chunk. SGLang's general CPU version is slow."""
        start = time.process_time_ns()
        assert prefix.item() % size == 0
        pages = free[: -(-len(out) // size)].numpy()
        out.numpy()[:] = np.add.outer(pages * size, np.arange(size)).ravel()[: len(out)]
        self.untimed_ns += time.process_time_ns() - start

    def _counter(self, direction: str) -> Callable[..., Any]:
        def submit(_engine: Any, transfers: Any, *_: Any, **__: Any) -> Any:
            for transfer in transfers:
                is_swa = transfer.device_pool is self.pool.swa_kv_pool
                layers = self.case.swa_layers if is_swa else 1
                self.copied[direction] += len(transfer.host_indices) * layers * LAYER_BYTES
            return TransferCompletion(torch.cpu.Event(), torch.cpu.Event(), False)

        return submit


def _unpinned(shape: Sequence[int], dtype: torch.dtype, *_: Any, **__: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)
