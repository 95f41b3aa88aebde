"""Finds the buffers of a pool that a restore would leave behind."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hiradix._base.errors import UnsupportedError

_HOLDS_NO_KV = (
    "data_ptrs",
    "data_strides",
    "k_data_ptrs",
    "v_data_ptrs",
    "full_to_swa_index_mapping",
    "hicache_write_back_staging",
    "layer_transfer_counter",
    "_conv_slot_desc",
)
_SKIPPED_PREFIXES = ("__", "intermediate_", "_intermediate_")  # A draft's states last one forward.


def require_covered(pool: Any, copied: Iterable[torch.Tensor], pages: int) -> None:
    """Refuse a pool that has, at any depth, an uncopied tensor of at least `pages` elements."""
    known = {tensor.untyped_storage().data_ptr() for tensor in copied}
    for path, tensor in _tensors(pool, "", set()):
        if tensor.numel() >= pages and tensor.untyped_storage().data_ptr() not in known:
            raise UnsupportedError(
                f"SGLang's {type(pool).__name__} has the buffer {path[1:]!r}, which hiradix would "
                "not copy"
            )


def _tensors(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if id(value) in seen or _is_per_request(value):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{path}[{key}]", seen)
    elif not callable(value) and type(value).__name__ != "module":
        slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
        for name in (*getattr(value, "__dict__", ()), *slots):
            if name not in _HOLDS_NO_KV and not name.startswith(_SKIPPED_PREFIXES):
                yield from _tensors(getattr(value, name, None), f"{path}.{name}", seen)


def _is_per_request(value: Any) -> bool:
    """DeepSeek-V4 pools 128 tokens in a request's own buffer. None is pending at a page's end."""
    return type(value).__name__ == "CompressStatePool" and value.ratio == 128
