"""in_process.py for recurrent state. Its "model" fills a state with bytes that its tokens give."""

import contextlib

import torch
from in_process import PAGES, Scheduler, configured
from sglang.srt.configs import mamba_utils
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.kv.advance import TrackingAdvance
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, HybridReqToTokenPool
from sglang.srt.runtime_context import get_context

PAGE, GRID = 16, 64
STATE_LAYERS, KV_LAYERS = [0, 2, 4], [1, 3]


@contextlib.contextmanager
def configured_for_states(**options):
    defaults = {"mamba_radix_cache_strategy": "extra_buffer", "mamba_track_interval": GRID}
    with configured(**defaults | options):
        get_context().server_args._mamba_cache_chunk_size = GRID  # Or it would read a model.
        yield


def with_states(device, slots=12, kda=False, dtype=torch.bfloat16, layers=KV_LAYERS, **more):
    """Gated DeltaNet and Mamba-2 have one shape. KDA has another, and comes with MLA."""
    heads = {"tp_world_size": 1, "num_heads": 2, "head_dim": 16}
    if kda:
        shape = mamba_utils.KimiLinearStateShape.create(**heads)
        params = mamba_utils.KimiLinearCacheParams(shape=shape, layers=STATE_LAYERS)
    else:
        sizes = {"intermediate_size": 32, "n_groups": 1, "state_size": 16, "conv_kernel": 4}
        shape = mamba_utils.Mamba2StateShape.create(**heads, **sizes)
        params = mamba_utils.Mamba2CacheParams(shape=shape, layers=STATE_LAYERS)
    requests = HybridReqToTokenPool(
        size=4,
        mamba_size=slots,
        mamba_spec_state_size=16,
        row_width=PAGES * PAGE,
        device=device,
        enable_memory_saver=False,
        cache_params=params,
        mamba_layer_ids=STATE_LAYERS,
        enable_mamba_extra_buffer=True,
        **more,
    )
    latent = {"use_mla": True, "kv_lora_rank": 512, "qk_rope_head_dim": 64} if kda else {}
    return beside(requests, dtype, layers, **latent)


def beside(requests, dtype=torch.bfloat16, layers=(0,), **more):
    """A KV pool that shares the states of `requests`, as an MTP draft's does."""
    shape = PAGES * PAGE, dtype, PAGE, 2, 64, list(layers)
    pool = HybridLinearKVPool(*shape, requests.device, requests.mamba_pool, **more)
    requests.state.bind_routes(pool.layer_router)
    pool.requests = requests
    return pool


class StateScheduler(Scheduler):
    """SGLang's own code chooses a prefill's snapshot, and copies the hit's state."""

    def __init__(self, pool, **params):
        super().__init__(pool, **params)
        cache, state = pool.mamba_pool.mamba_cache, self.allocator.state
        sides = state.short_conv_pool.conv_state, state.ngram_pool.context
        self.tensors = [*cache.temporal, *cache.conv[0]]
        if sides[0] is not None:
            self.tensors += [*sides[0], sides[1]]
        self.slots = state.slots
        self._batch = ScheduleBatch(
            reqs=[],
            req_to_token_pool=self.table,
            token_to_kv_pool_allocator=self.allocator,
            tree_cache=self.cache,
            model_config=type("Config", (), {"hf_text_config": None}),
        )

    def state_after(self, tokens):
        generator = torch.Generator().manual_seed(hash(tuple(tokens)) % 2**63)
        rows = (9 * torch.randn(t.shape[1:], generator=generator) for t in self.tensors)
        return [row.to(tensor) for row, tensor in zip(rows, self.tensors, strict=True)]

    def write(self, slot, tokens):
        for tensor, row in zip(self.tensors, self.state_after(tokens), strict=True):
            tensor[slot] = row

    def prefill(self, req, delay=0):
        """Runs the allocated chunk. Says whether it began with the state that its prefix leaves."""
        batch, tokens = self._batch, req.origin_input_ids
        entry = batch._mamba_radix_cache_v2_req_prepare_for_extend(req)
        batch._collect_deferred_mamba_cow_and_clear([req])
        working, tracking = req.kv.mamba_pool_idx, req.kv.mamba_ping_pong_track_buffer.clone()
        with self.forward(delay):
            if batch.mamba_cow_src_indices is not None:
                self.allocator.state.copy(batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices)
            found = [tensor[working].clone() for tensor in self.tensors]
            if entry.track_mask:
                self.write(tracking[entry.track_position], tokens[: req.kv.mamba_last_track_seqlen])
            self.write(working, tokens[: req.extend_end])
            expected = self.state_after(tokens[: req.prefix_len])
            return not req.prefix_len or all(map(torch.equal, found, expected))

    def verify(self, req, accepted):
        """One step with a draft, after which the request has these tokens more."""
        start, kv = req.kv.kv_committed_len, req.kv
        req.output_ids.extend(accepted)
        tokens, pages = req.origin_input_ids + req.output_ids, -(-start // PAGE)
        end = len(tokens) - 1
        if missing := (-(-end // PAGE) - pages) * PAGE:
            self.table.req_to_token[kv.req_pool_idx, pages * PAGE :][:missing] = self.allocate(
                missing
            )
        kv.set_row_len(end)
        if (boundary := end // GRID * GRID) > start:
            position = kv.mamba_next_track_idx
            self.write(kv.mamba_ping_pong_track_buffer[position], tokens[:boundary])
            tracking = TrackingAdvance(
                boundary=boundary,
                last_position=position,
                next_position=self.table.get_mamba_ping_pong_other_idx(position),
                preserve_previous=True,
            )
            self.storage.advance(req, tracking=tracking)

    def start(self, tokens, chunk=None):
        """Prefills a request. Returns it, its hit, and whether it had the right states."""
        req = self.match(tokens)
        self.admit(req, chunk)
        hit, right = req.prefix_len, self.prefill(req)
        while req.extend_end < len(tokens):
            self.checkpoint(req)
            self.extend(req, chunk)
            right &= self.prefill(req)
        return req, hit, right

    def run(self, tokens, chunk=None):
        req, hit, right = self.start(tokens, chunk)
        self.finish(req)
        assert right
        return hit

    def require_no_leak(self):
        self.cache.requests.poll(wait=True)
        assert self.cache.mamba_protected_size() == 0
        slots = torch.cat([self.slots.free_slots, self.cache.all_mamba_values_flatten()])
        assert sorted(slots.tolist()) == list(range(1, self.slots.size + 1))
        self.cache.sanity_check()
