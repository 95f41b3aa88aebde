"""SGLang's KV pools as hiradix's: every buffer as pages of opaque bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hiradix._errors import UnsupportedError
from hiradix._layout import FULL, Buffer, Component, Layout
from hiradix._store.pools import Pools, as_bytes
from hiradix.integrations.sglang._coverage import require_covered

SWA = 1

# By exact class: a subclass may keep state that its parent has not.
_BUFFERS = {
    "MHATokenToKVPool": ("k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"),
    "MLATokenToKVPool": ("kv_buffer", "kv_scale_buffer"),
    "DSATokenToKVPool": ("kv_buffer", "kv_scale_buffer"),
}


class _Found(NamedTuple):
    component: int
    layer: int
    name: str
    tensor: torch.Tensor
    rows_per_page: int


def draft_pools(params: Any) -> tuple[Any, ...]:
    """SGLang names them only if there is a host tier."""
    return (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools)


def adopt(params: Any, pages: Sequence[int]) -> Pools:
    """The model's pool and its drafts'. `pages` are the allocators' capacities."""
    pool, page_size = params.token_to_kv_pool_allocator.get_kvcache(), params.page_size
    # Under decode context parallelism a page has some of its tokens on each rank.
    found = _find(pool, pool.page_size, pages)
    for number, draft in enumerate(draft_pools(params)):
        sharded = not getattr(draft, "dcp_replicated", True)
        # A draft uses the model's slots, and runs after its last layer.
        found += [
            item._replace(layer=pool.layer_num - 1, name=f"draft {number}.{item.layer} {item.name}")
            for item in _find(draft, pool.page_size if sharded else page_size, pages)
        ]
    buffers: list[list[Buffer]] = [[] for _ in pages]
    tensors = {}
    for component, layer, name, tensor, rows in found:
        if component >= len(pages):
            raise UnsupportedError(f"{name} is in an SWA pool, but SGLang has no SWA allocator")
        count = pages[component] + 1
        if len(tensor) < count * rows or not tensor.is_contiguous():
            raise UnsupportedError(
                f"{name} of layer {layer} in SGLang's {type(pool).__name__} has shape "
                f"{tuple(tensor.shape)}, which is not {count} contiguous pages of {rows} rows"
            )
        dtype = torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.uint8  # For packing.
        raw = tensors[layer, name] = as_bytes(tensor[: count * rows].view(count, -1)).view(dtype)
        buffers[component].append(Buffer(layer, name, (raw.shape[1],), dtype, page_size))
    components = [Component("full", buffers[FULL])]
    if len(pages) > 1:  # SGLang's window does not count the query.
        components.append(Component("swa", buffers[SWA], params.swa_retain_window + 1))
    return Pools.adopt(Layout(components, page_size), tensors, None, pages[FULL])


def _find(pool: Any, rows: int, pages: Sequence[int]) -> list[_Found]:
    """`rows` of the pool's make a page."""
    kind = type(pool).__name__
    if kind == "DeepSeekV4TokenToKVPool":
        found = list(_deepseek_v4(pool))
    elif kind == "SWAKVPool":
        found = list(_hybrid(pool, rows))
    else:
        component = SWA if pool.follows_target_swa_ids else FULL
        found = list(_plain(pool, component, range(pool.layer_num), rows))
    # A layer that shares another's KV or top-k has an empty tensor in its place.
    found = [item for item in found if item.tensor.numel()]
    require_covered(pool, [item.tensor for item in found], min(pages))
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
            f"{', '.join(_BUFFERS)}, alone or in a SWAKVPool, and DeepSeekV4TokenToKVPool"
        )
    layout = getattr(pool, "kv_cache_layout", "nhd")
    if layout not in ("nhd", "hnd") or (layout == "hnd" and rows != pool.page_size):
        raise UnsupportedError(f"hiradix does not support the KV cache layout {layout!r} here")
    for name in _BUFFERS[kind]:
        if (tensors := getattr(pool, name)) is not None:
            for layer, tensor in zip(layers, tensors, strict=True):
                yield _Found(component, layer, name, tensor, rows if layout == "nhd" else 1)
    if kind == "DSATokenToKVPool":
        if pool.index_page_size != rows:
            raise UnsupportedError("hiradix does not support a DSA index with pooled keys")
        for layer, tensor in zip(layers, pool.index_key_cache.buffer, strict=True):
            yield _Found(component, layer, "index", tensor, 1)


def _deepseek_v4(pool: Any) -> Iterator[_Found]:
    """Its buffers are paged already. Compressor state lives and leaves with the SWA pages."""
    if set(pool.sources_by_ratio) - {4, 128}:
        raise UnsupportedError("hiradix supports DeepSeek-V4's compression ratios 4 and 128 only")
    for region in pool.get_device_pool_infos():
        info = region.buffer_info
        tensors = [s.pages for s in info.states] if hasattr(info, "states") else info.buffers
        component = SWA if region.indices_from_pool.name == "SWA" else FULL
        name = region.pool_name.name.lower()
        for layer, tensor in zip(region.layer_ids, tensors, strict=True):
            yield _Found(component, layer - pool.start_layer, name, tensor, 1)
