"""Large models' caches as vLLM declares them, with few layers: the arguments of an `Engine`."""

import torch
from scheduled import HYBRID, WINDOW, layer, recurrent
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec, SparseCacheRole


def latent(window, block_size, width, dtype=torch.uint8, **changes):
    shape = {"num_kv_heads": 1, "head_size": width, "dtype": dtype}
    return layer(window, MLAAttentionSpec, block_size=block_size, **shape, **changes)


def chunked(tokens):
    return ChunkedLocalAttentionManager.layer_config(layer(None).spec, attention_chunk_size=tokens)


_WINDOW = latent(128, 64, 584, alignment=576)
_RATIO_4 = [
    _WINDOW,
    latent(None, 256, 584, tokens_per_state=4, alignment=576),
    latent(None, 256, 132, tokens_per_state=4, alignment=576),
    latent(8, 4, 2048, torch.float32, alignment=576),
    latent(8, 4, 512, torch.float32, alignment=576),
]
_RATIO_128 = [
    _WINDOW,
    latent(None, 256, 584, tokens_per_state=128, alignment=576),
    latent(128, 8, 1024, torch.float32, alignment=576),
]
V4 = [*_RATIO_4, *_RATIO_128]
DSA = [latent(None, 64, 656), latent(None, 64, 132, cache_role=SparseCacheRole.INDEXER)] * 2
MLA = [latent(None, 16, 576, torch.bfloat16)] * 2
LLAMA_4 = [chunked(96)] * 3 + [None]
EAGLE = {"drafts": 3, "lookahead": 1}
_V4 = {"layout": "BLHNC", "blocks": 400}

DEPLOYMENTS = {
    "DeepSeek-V4": (V4, _V4),
    "DeepSeek-V4 with MTP": ([*V4, _WINDOW], {**_V4, **EAGLE, "overlap": True}),
    "DeepSeek-V4 in a pipeline": (V4, {**_V4, "stages": [5, 3]}),
    "DSA": (DSA, {}),
    "EAGLE": ([*HYBRID, None], EAGLE),
    "EAGLE with a window": ([*HYBRID, WINDOW], {**EAGLE, "overlap": True}),
    "MTP of three modules": ([None] * 3, {"drafts": 3, "lookahead": 3}),
    "chunked attention": (LLAMA_4, {}),
    "chunked attention with EAGLE": ([*LLAMA_4, None], {**EAGLE, "overlap": True}),
    "context parallelism": (MLA, {"ranks": 2, "shards": 2}),
    "unequal stages": (HYBRID, {"stages": [1, 5], "ranks": 2}),
    "head-major stages": (HYBRID, {"stages": [4, 1, 1], "layout": "LHBNC", "overlap": True}),
}


def qwen(**options):
    """Three Mamba groups and a FULL one, of two layers each."""
    return ([recurrent(**options)] * 3 + [None]) * 2


_NGRAM, _PARTIAL = {"drafts": 3}, {"caching": {"prefix_match_unit": 4}}
_LATENT = latent(None, 16, 512, torch.bfloat16)
RECURRENT = {
    "plain": (qwen(), {}),
    "overlap, packed": (qwen(), {"overlap": True, "pack": True}),
    "n-gram drafts": (qwen(drafts=3), _NGRAM),
    "MTP": ([*qwen(drafts=3), None], EAGLE),
    "MTP, overlap, two ranks": ([*qwen(drafts=3), None], {**EAGLE, "overlap": True, "ranks": 2}),
    "MTP of three modules": ([*qwen(drafts=3), None], {"drafts": 3, "lookahead": 3}),
    "every state retained": (
        qwen(drafts=3),
        {**_NGRAM, "overlap": True, "caching": {"prefix_cache_retention_interval": None}},
    ),
    "checkpoints inside a prefill": (qwen(checkpoints=True), {"overlap": True}),
    "hits inside a block": (qwen(), _PARTIAL),
    "checkpoints and hits inside a block": (qwen(checkpoints=True), _PARTIAL),
    "unequal stages": (qwen(), {"stages": [3, 5], "ranks": 2}),
    "stages, overlap": (qwen(), {"stages": [4, 1, 3], "overlap": True}),
    "MLA": ([recurrent()] * 3 + [_LATENT], {"layout": "BLHNC"}),
    "context parallelism": ([recurrent()] * 3 + [_LATENT], {"ranks": 2, "shards": 2}),
    "beside a window": ([recurrent(), WINDOW, None], {}),
    "no attention": ([recurrent()] * 2, {}),
}
