"""Digests of weights. A name is not enough: the files behind it change."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from hiradix._base.errors import UnsupportedError

_BLOCK = 2**20
_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})


def weights_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors that a checkpoint fills: the model's parameters and persistent buffers."""
    found = model.state_dict(keep_vars=True).values()
    return list({id(t): t for t in found if torch.is_tensor(t) and not t.is_meta}.values())


def require_visible_weights(
    server: str, models: Sequence[torch.nn.Module], elsewhere: Sequence[str]
) -> None:
    """Refuse storage unless all weights can be hashed. `elsewhere` lists the server's options that
    are set and keep some weights outside the `models`."""
    if elsewhere:
        cause = f"{elsewhere[0]} keeps some weights outside the model"
    elif not models or not weights_of(models[0]):
        cause = f"{server}'s worker shows no model with weights"
    else:
        return
    raise UnsupportedError(
        f"storage cannot start, because {cause}. Nothing would tell its KV from that of another "
        "checkpoint, so serve it without storage."
    )


def weights_digest(models: Iterable[torch.nn.Module]) -> str:
    """A digest of a server's model and drafts on this rank, and of their KV's scales."""
    facts: list[object] = []
    for model in models:
        facts += unwrapped(weights_of(model))
        for module in model.modules():
            facts += sorted(
                item for item in vars(module).items() if item[0].endswith("_scale_float")
            )
    return digest(facts).hex()


def unwrapped(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """The ordinary tensors that hold the values of these, which may be quantised or sparse."""
    found = []
    for tensor in tensors:
        if type(tensor) in _ORDINARY and tensor.layout is torch.strided:
            found.append(tensor)
        elif hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            found += unwrapped(filter(torch.is_tensor, inner))
        elif hasattr(tensor, "partitions"):  # vLLM's, for a weight that layers share.
            found += unwrapped(tensor.partitions.values())
        elif tensor is not None:
            found += [tensor] if tensor.layout is torch.strided else _sparse_parts(tensor)
    return found


def digest(facts: Iterable[object]) -> bytes:
    """A digest of tensors and plain values. Tensors are hashed on their device, as copying them off
    a GPU would take far longer.

    Each block's 16-bit words are multiplied by random keys and summed modulo 2**64. Two different
    blocks then have the same sum with a chance of at most 2**-49.
    """
    described: list[object] = []
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for fact in facts:
        if not isinstance(fact, torch.Tensor):
            described.append(fact)
            continue
        dense = fact.detach().to_dense()
        # In the order of its memory, as a server has no room for a copy of a transposed weight.
        order = sorted(range(dense.dim()), key=dense.stride, reverse=True)
        described.append((str(fact.dtype), tuple(fact.shape), order))
        if dense.numel():
            flat = dense.permute(order).contiguous().flatten()
            words = flat.view(torch.int16 if flat.element_size() > 1 else torch.uint8)
            keys = _keys(words.device)
            sums.setdefault(words.device, []).extend(
                (block * keys[: len(block)]).sum() for block in words.split(_BLOCK)
            )
    described += [torch.stack(on_device).tolist() for on_device in sums.values()]
    return hashlib.sha256(ascii(described).encode()).digest()


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_sparse:
        return [tensor._values(), tensor._indices()]  # noqa: SLF001
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    """The digest's keys. Stored objects depend on them, so no library's generator makes them."""
    keys = np.frombuffer(hashlib.shake_128(b"hiradix").digest(8 * _BLOCK), np.int64)
    return torch.tensor(keys, device=device)
