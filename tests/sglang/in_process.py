"""SGLang's real pools, allocators and requests, with a scheduler of a few lines and no model."""

import contextlib
import uuid
from array import array
from types import SimpleNamespace

import torch
import torch.distributed as dist
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache import allocator as allocators
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocation import alloc_req_slots
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InitLoadBackParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.registry import get_radix_cache_factory
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams

from hiradix.integrations.sglang import register

PAGES, WINDOW = 24, 128

if get_radix_cache_factory("hiradix") is None:
    register()


@contextlib.contextmanager
def configured(**options):
    """A server's options, and a process group of one."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with get_context().override_server_args(**{"hicache_ratio": 2.0, **options}):
            yield
    finally:
        dist.destroy_process_group()


def mha(
    device, page=16, dtype=torch.bfloat16, kind=memory_pool.MHATokenToKVPool, pages=PAGES, **more
):
    return kind(pages * page, page, dtype, 2, 64, 3, device, False, **more)


def mla(device, page=16):
    return memory_pool.MLATokenToKVPool(
        PAGES * page, page, torch.bfloat16, 512, 64, 3, device, False
    )


def hybrid(device, page=16, dtype=torch.bfloat16):
    size = max(PAGES * page, 4 * WINDOW)
    return SWAKVPool(size, size, page, dtype, 2, 64, [0, 1, 3], [2], device)


def deepseek_v4(device, ratios=(0, 4, 128, 4)):
    tokens = PAGES * 256
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=4,
        swa_size=tokens,
        c4_size=tokens // 4,
        c128_size=tokens // 128,
        c4_state_pool_size=PAGES * 8,
        c128_state_pool_size=4 * 128,
        page_size=256,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(ratios),
        device=device,
        enable_memory_saver=False,
        compression_ratios=list(ratios),
    )


def dsa(device, **more):
    """Its second layer reuses the first one's top-k."""
    shape = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "kv_cache_dim": 656,
    }
    with get_parallel().override(attn_dcp_size=1):
        return memory_pool.DSATokenToKVPool(
            PAGES * 64,
            64,
            dtype=torch.float8_e4m3fn,
            layer_num=3,
            device=device,
            enable_memory_saver=False,
            skip_topk_layers=[False, True, False],
            **shape,
            **more,
        )


def context_for(pool, rows=4, **params):
    page, device = pool.page_size, pool.device
    common = {"dtype": pool.dtype, "device": device, "kvcache": pool, "need_sort": False}
    if has_window := hasattr(pool, "swa_kv_pool"):
        allocator = SWATokenToKVPoolAllocator(pool.size, pool.swa_kv_pool.size, page, **common)
    elif page == 1:
        allocator = allocators.TokenToKVPoolAllocator(pool.size, **common)
    else:
        allocator = allocators.PagedTokenToKVPoolAllocator(pool.size, page, **common)
    table, window = memory_pool.ReqToTokenPool(rows, pool.size, device, False), None
    if hasattr(pool, "mamba_pool"):
        table, allocator.state = pool.requests, pool.requests.state
    if has_window:
        kv_storage_of(table, allocator).bind_window_retention(window := WINDOW - 1, None)
    runner = SimpleNamespace(
        forward_stream=torch.get_device_module(device).Stream(),
        prefill_aware_swa=False,
        lora_manager=None,
    )
    return SimpleNamespace(
        params=CacheInitParams(
            disable=False,
            req_to_token_pool=table,
            token_to_kv_pool_allocator=allocator,
            page_size=page,
            sliding_window_size=window,
            tp_cache_group=dist.group.WORLD,
            **params,
        ),
        tp_worker=SimpleNamespace(
            model_runner=runner, register_hicache_layer_transfer_counter=lambda _: None
        ),
        server_args=get_context().server_args,
        tp_group=SimpleNamespace(cpu_group=dist.group.WORLD),
        tp_rank=0,
        model_config=SimpleNamespace(is_generation=True, context_len=4096),
        enable_hierarchical_cache=True,
        disable_radix_cache=False,
        is_hybrid_ssm=allocator.state is not None,
    )


def create(context):
    return get_radix_cache_factory("hiradix")(context)


class Scheduler:
    """Calls the cache in the order in which SGLang's does."""

    def __init__(self, pool, host=True, **params):
        context = context_for(pool, **params)
        context.enable_hierarchical_cache = host
        self.pool, self.cache = pool, create(context)
        self.allocator = context.params.token_to_kv_pool_allocator
        self.table = context.params.req_to_token_pool
        self.storage = kv_storage_of(self.table, self.allocator)
        self._stream = context.tp_worker.model_runner.forward_stream
        self._consumer = -1

    def match(self, tokens, media=None, **fields):
        req = Req(uuid.uuid4().hex, "", array("q", tokens), SamplingParams(), **fields)
        if media is not None:
            req.media_prefix_identity = media
        req.init_next_round_input(self.cache)
        return req

    def admit(self, req, chunk=None):
        """Returns the request's row, as far as its first chunk."""
        cache = self.cache
        pin = cache.lock(req.last_node)
        if req.needs_host_load_back():
            load = InitLoadBackParams(req.best_match_node, req.host_hit_length, req=req)
            loaded, req.last_node = cache.init_load_back(load)
            req.prefix_len += loaded
            req.kv.protect_prefix(req.prefix_len)
        req.lock = cache.lock(req.last_node)
        cache.unlock(pin)
        self._consumer = cache.ready_to_load_host_cache()
        (index,) = alloc_req_slots(self.storage, self.allocator.state, [req], cache)
        if req.prefix_len:
            self.table.req_to_token[index, : req.prefix_len] = cache.prefix_device_indices(req)
        return self.extend(req, chunk)

    def extend(self, req, chunk=None):
        """Allocates the next chunk, and returns the row up to its end."""
        row, page = self.table.req_to_token[req.kv.req_pool_idx], self.pool.page_size
        start, length = req.prefix_len, len(req.origin_input_ids)
        req.extend_end = end = min(length, start + (chunk or length))
        row[start:end] = self.allocate(-((start - end) // page) * page)[: end - start]
        req.kv.set_row_len(end)
        self.cache.maybe_hand_to_session(req)
        return row[:end]

    def checkpoint(self, req):
        """After a chunk that does not end the request."""
        checkpoint_kv_cache(req, self.cache)
        self.cache.flush_pending_backups()
        self.cache.check_hicache_events()

    def allocate(self, tokens):
        self.allocator.evict_to_free_tokens(self.cache, tokens)
        if not self.allocator.has_window_pool:
            return self.allocator.alloc(tokens)
        slots = self.allocator.full_attn_allocator.alloc(tokens)
        swa = self.allocator.swa_attn_allocator.alloc(tokens)
        self.allocator.set_full_to_swa_mapping(slots, swa)
        return slots

    @contextlib.contextmanager
    def forward(self, delay=0):
        """On a GPU, a stream of its own that runs `delay` cycles late."""
        with contextlib.ExitStack() as stack:
            if self.pool.device == "cuda":
                self._stream.wait_stream(torch.cuda.current_stream())
                stack.enter_context(torch.cuda.stream(self._stream))
                torch.cuda._sleep(delay)
            self.pool.layer_transfer_counter.set_consumer(self._consumer)
            yield

    def finish(self, req):
        req.finished_reason = FINISH_LENGTH(0)
        release_kv_cache(req, self.cache, checkpoint=True)
        self.cache.flush_pending_backups()

    def run(self, tokens, chunk=None, **fields):
        """Returns the hit."""
        req = self.match(tokens, **fields)
        self.admit(req, chunk)
        hit = req.prefix_len
        while req.extend_end < len(tokens):
            self.checkpoint(req)
            self.extend(req, chunk)
        self.finish(req)
        return hit

    def evict_all(self):
        return self.cache.evict(EvictParams(self.cache.full_evictable_size()))
