"""SGLang's KV pools as hiradix's: every buffer as pages of opaque bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hiradix._base.errors import UnsupportedError
from hiradix._base.layout import FULL, Buffer, Component, Layout
from hiradix._transfer.device.pools import Pools, as_bytes
from hiradix.integrations._identical import best_run
from hiradix.integrations.sglang._coverage import require_covered

SWA = STATE = 1  # No supported model has both SWA layers and recurrent state.

# The class must match exactly, because a subclass may have buffers that its parent has not.
_BUFFERS = {
    "MHATokenToKVPool": ("k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"),
    "MLATokenToKVPool": ("kv_buffer", "kv_scale_buffer"),
    "DSATokenToKVPool": ("kv_buffer", "kv_scale_buffer"),
}
_WITH_STATE = "HybridLinearKVPool"


class _Found(NamedTuple):
    component: int
    layer: int
    name: str
    tensor: torch.Tensor
    rows_per_page: int
    latent: bool = False
    """A latent buffer has no heads to share out, so every tensor-parallel rank has all of it."""
    replicas: int = 1


class Replicas(NamedTuple):
    """How many ranks in a row have the same `latent` KV, and by layer the same KV `heads`."""

    latent: int = 1
    heads: Mapping[int, int] = {}


def draft_pools(params: Any) -> tuple[Any, ...]:
    """The drafts' pools, which SGLang names only if there is a host tier."""
    return (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools)


def layer_count(pool: Any) -> int:
    """The number of layers up to the last one that has KV."""
    if type(pool).__name__ == _WITH_STATE:
        return int(max(pool.full_attention_layer_id_mapping) + 1 - pool.start_layer)
    return int(pool.layer_num)


def adopt(params: Any, pages: Sequence[int], replicas: Replicas) -> tuple[Pools, int]:
    """Wrap the pools of the model and its drafts, and find how many ranks in a row are identical.

    `pages` are the allocators' capacities.
    """
    allocator, page_size = params.token_to_kv_pool_allocator, params.page_size
    pool, has_state = allocator.get_kvcache(), allocator.state is not None
    paged, last = pages[: len(pages) - has_state], layer_count(pool) - 1
    # Under decode context parallelism a page has some of its tokens on each rank.
    found = [
        item._replace(replicas=replicas.heads.get(item.layer + pool.start_layer, 1))
        for item in _find(pool, pool.page_size, paged)
    ]
    for number, draft in enumerate(draft_pools(params)):
        sharded = not getattr(draft, "dcp_replicated", True)
        # A draft uses the model's slots, and runs after its last layer.
        found += [
            item._replace(layer=last, name=f"draft {number}.{item.layer} {item.name}")
            for item in _find(draft, pool.page_size if sharded else page_size, paged)
        ]
    if strays := [item.name for item in found if item.component >= len(paged)]:
        raise UnsupportedError(f"{strays[0]} is in an SWA pool, but SGLang has no SWA allocator")
    if has_state:
        found += _states(allocator.state.pool, pool.start_layer)
    found = [item._replace(replicas=replicas.latent) if item.latent else item for item in found]
    run = best_run([(item.tensor.nbytes, item.replicas) for item in found])
    buffers: list[list[Buffer]] = [[] for _ in pages]
    tensors = {}
    for component, layer, name, tensor, rows, _, copies in found:
        count = pages[component] + 1
        if len(tensor) < count * rows or not tensor.is_contiguous():
            raise UnsupportedError(
                f"{name} of layer {layer} in SGLang's {type(pool).__name__} has shape "
                f"{tuple(tensor.shape)}, which is not {count} contiguous pages of {rows} rows"
            )
        # Packing looks for FP8, also in mixed rows, in whatever is declared as bytes.
        dtype = tensor.dtype if tensor.dtype.itemsize > 1 else torch.uint8
        raw = tensors[layer, name] = as_bytes(tensor[: count * rows].view(count, -1)).view(dtype)
        tokens = page_size if component < len(paged) else 1
        buffers[component].append(
            Buffer(layer, name, (raw.shape[1],), dtype, tokens, sharded=copies % run > 0)
        )
    components = [Component("full", buffers[FULL])]
    if has_state:
        components.append(Component("state", buffers[STATE], state=True))
    elif len(pages) > 1:  # SGLang's window does not count the query.
        components.append(Component("swa", buffers[SWA], params.swa_retain_window + 1))
    return Pools.adopt(Layout(components, page_size), tensors, None, pages[FULL]), run


def _find(pool: Any, rows: int, pages: Sequence[int]) -> list[_Found]:
    """Return all buffers of a pool, in which so many `rows` make a page."""
    kind = type(pool).__name__
    if kind == "DeepSeekV4TokenToKVPool":
        found = list(_deepseek_v4(pool))
    elif kind == "SWAKVPool":
        found = list(_hybrid(pool, rows))
    elif kind == _WITH_STATE:
        layers = [layer - pool.start_layer for layer in pool.full_attention_layer_id_mapping]
        found = list(_plain(pool := pool.full_kv_pool, FULL, layers, rows))
    else:
        component = SWA if pool.follows_target_swa_ids else FULL
        found = list(_plain(pool, component, range(pool.layer_num), rows))
    # A layer that shares another's KV or top-k has an empty tensor in its place.
    found = [item for item in found if item.tensor.numel()]
    require_covered(pool, [item.tensor for item in found], min(pages))
    return found


def _states(pool: Any, start_layer: int) -> list[_Found]:
    if (kind := type(pool).__name__) != "MambaPool":
        raise UnsupportedError(f"hiradix does not know all the buffers of SGLang's {kind}")
    (region,) = pool.get_device_pool_infos()
    info, layers = region.buffer_info, [layer - start_layer for layer in region.layer_ids]
    named = {"temporal": info.temporal, **{f"conv {n}": conv for n, conv in enumerate(info.conv)}}
    found = [
        _Found(STATE, layer, name, tensor, 1)
        for name, tensors in named.items()
        for layer, tensor in zip(layers, tensors, strict=True)
        if tensor.numel()
    ]
    for number, tensor in enumerate(info.extra_checkpoint_buffers):
        found.append(_Found(STATE, layers[0], f"side state {number}", tensor, 1))
    require_covered(pool, [item.tensor for item in found], pool.size)
    return found


def _hybrid(pool: Any, rows: int) -> Iterator[_Found]:
    for component, side in ((FULL, pool.full_kv_pool), (SWA, pool.swa_kv_pool)):
        layers = sorted(
            (index, layer - pool.start_layer)
            for layer, (index, is_swa) in pool.layers_mapping.items()
            if is_swa == (component == SWA)
        )
        yield from _plain(side, component, [layer for _, layer in layers], rows)


def _plain(pool: Any, component: int, layers: Sequence[int], rows: int) -> Iterator[_Found]:
    kind = type(pool).__name__
    if kind not in _BUFFERS:
        raise UnsupportedError(
            f"hiradix does not know all the buffers of SGLang's {kind}. It supports "
            f"{', '.join(_BUFFERS)}, alone or in a SWAKVPool or {_WITH_STATE}, and "
            "DeepSeekV4TokenToKVPool"
        )
    layout = getattr(pool, "kv_cache_layout", "nhd")
    if layout not in ("nhd", "hnd") or (layout == "hnd" and rows != pool.page_size):
        raise UnsupportedError(f"hiradix does not support the KV cache layout {layout!r} here")
    latent = kind != "MHATokenToKVPool"
    for name in _BUFFERS[kind]:
        if (tensors := getattr(pool, name)) is not None:
            for layer, tensor in zip(layers, tensors, strict=True):
                yield _Found(component, layer, name, tensor, rows if layout == "nhd" else 1, latent)
    if kind == "DSATokenToKVPool":
        if pool.index_page_size != rows:
            raise UnsupportedError("hiradix does not support a DSA index with pooled keys")
        for layer, tensor in zip(layers, pool.index_key_cache.buffer, strict=True):
            yield _Found(component, layer, "index", tensor, 1, latent)


def _deepseek_v4(pool: Any) -> Iterator[_Found]:
    """V4's buffers are paged already. Compressor state lives and leaves with the SWA pages."""
    if set(pool.sources_by_ratio) - {4, 128}:
        raise UnsupportedError("hiradix supports DeepSeek-V4's compression ratios 4 and 128 only")
    for region in pool.get_device_pool_infos():
        info = region.buffer_info
        tensors = [s.pages for s in info.states] if hasattr(info, "states") else info.buffers
        component = SWA if region.indices_from_pool.name == "SWA" else FULL
        name = region.pool_name.name.lower()
        for layer, tensor in zip(region.layer_ids, tensors, strict=True):
            yield _Found(component, layer - pool.start_layer, name, tensor, 1, latent=True)
