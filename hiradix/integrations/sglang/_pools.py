"""SGLang's KV pools as hiradix's: every buffer as pages of opaque bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hiradix._errors import UnsupportedError
from hiradix._layout import FULL, Buffer, Component, Layout
from hiradix._store.pools import Pools, as_bytes

SWA = 1

# By exact class: a subclass may keep state that its parent has not.
_BUFFERS = {
    "MHATokenToKVPool": ("k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"),
    "MLATokenToKVPool": ("kv_buffer", "kv_scale_buffer"),
}
_HOLDS_NO_KV = (
    "data_ptrs",
    "data_strides",
    "k_data_ptrs",
    "v_data_ptrs",
    "full_to_swa_index_mapping",
    "hicache_write_back_staging",
)


class _Found(NamedTuple):
    component: int
    layer: int
    name: str
    tensor: torch.Tensor
    rows_per_page: int


def adopt(pool: Any, page_size: int, pages: Sequence[int], window: int | None) -> Pools:
    """`pages` are the allocators' capacities. `window` counts the query."""
    buffers: list[list[Buffer]] = [[] for _ in pages]
    tensors = {}
    for component, layer, name, tensor, rows in _find(pool, page_size):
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
    if window is not None:
        components.append(Component("swa", buffers[SWA], window))
    return Pools.adopt(Layout(components, page_size), tensors, None, pages[FULL])


def _find(pool: Any, page_size: int) -> list[_Found]:
    kind = type(pool).__name__
    if kind == "DeepSeekV4TokenToKVPool":
        return list(_deepseek_v4(pool))
    if kind != "SWAKVPool":
        return _plain(pool, FULL, range(pool.layer_num), page_size)
    _require_covered(pool, [], pool.size_swa // page_size)
    found = []
    for component, side in ((FULL, pool.full_kv_pool), (SWA, pool.swa_kv_pool)):
        layers = sorted(
            (index, layer - pool.start_layer)
            for layer, (index, is_swa) in pool.layers_mapping.items()
            if is_swa == (component == SWA)
        )
        found += _plain(side, component, [layer for _, layer in layers], page_size)
    return found


def _plain(pool: Any, component: int, layers: Sequence[int], page_size: int) -> list[_Found]:
    kind = type(pool).__name__
    if kind not in _BUFFERS:
        raise UnsupportedError(
            f"hiradix does not know all the buffers of SGLang's {kind}. It supports "
            f"{' and '.join(_BUFFERS)}, alone or in a SWAKVPool"
        )
    layout = getattr(pool, "kv_cache_layout", "nhd")
    if layout not in ("nhd", "hnd"):
        raise UnsupportedError(f"hiradix does not support the KV cache layout {layout!r}")
    found = [
        _Found(component, layer, name, tensor, page_size if layout == "nhd" else 1)
        for name in _BUFFERS[kind]
        if getattr(pool, name) is not None
        for layer, tensor in zip(layers, getattr(pool, name), strict=True)
    ]
    _require_covered(pool, found, pool.size // page_size)
    return found


def _deepseek_v4(pool: Any) -> Iterator[_Found]:
    """Its buffers are paged already. Compressor state lives and leaves with the SWA pages."""
    for region in pool.get_device_pool_infos():
        info = region.buffer_info
        tensors = [s.pages for s in info.states] if hasattr(info, "states") else info.buffers
        component = SWA if region.indices_from_pool.name == "SWA" else FULL
        for layer, tensor in zip(region.layer_ids, tensors, strict=True):
            yield _Found(component, layer, region.pool_name.name.lower(), tensor, 1)


def _require_covered(pool: Any, found: Sequence[_Found], pages: int) -> None:
    """A tensor with an element for each page may be state that a restore would leave behind."""
    copied = {item.tensor.untyped_storage().data_ptr() for item in found}
    for name, value in vars(pool).items():
        if isinstance(value, dict):
            value = list(value.values())
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if (
                isinstance(tensor, torch.Tensor)
                and name not in _HOLDS_NO_KV
                and tensor.numel() >= pages
                and tensor.untyped_storage().data_ptr() not in copied
            ):
                raise UnsupportedError(
                    f"SGLang's {type(pool).__name__} has the buffer {name!r}, which hiradix "
                    "would not copy"
                )
