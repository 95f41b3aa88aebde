"""Digests of weights. A name is not enough: the files behind it change."""

from __future__ import annotations

import functools
import gc
import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_BLOCK = 2**20
# They say where and by what the model was loaded, and not what it computes.
_INCIDENTAL = ("_name_or_path", "_commit_hash", "transformers_version")


def all_modules() -> list[torch.nn.Module]:
    """The servers show a cache their attention layers, but not all the models that they are in."""
    return [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]


def models_with(is_ours: Callable[[torch.nn.Module], bool]) -> list[torch.nn.Module]:
    """The outermost modules that have any of our layers: the model and its drafts."""
    modules = [module for module in all_modules() if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    return [m for m in modules if id(m) not in inner and any(map(is_ours, m.modules()))]


def weights_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters, and its persistent buffers, which checkpoints fill too."""
    found = model.state_dict(keep_vars=True).values()
    return list({id(t): t for t in found if torch.is_tensor(t) and not t.is_meta}.values())


def weights_digest(models: Iterable[torch.nn.Module]) -> str:
    """Of their parameters on this rank, and of the scales of quantised KV."""
    digests = set()
    for model in models:
        facts: list[object] = [*weights_of(model)]
        for module in model.modules():
            scales = (item for item in vars(module).items() if item[0].endswith("_scale_float"))
            facts += sorted(scales)
        digests.add(digest(facts).hex())
    return " ".join(sorted(digests))


def describe_model(config: Any, *facts: object) -> str:
    """For `Storage.model`, from a transformers configuration and whatever else KV depends on."""

    def relevant(settings: object) -> object:
        if not isinstance(settings, dict):
            return settings
        return {str(k): relevant(v) for k, v in settings.items() if k not in _INCIDENTAL}

    text = json.dumps([relevant(config.to_dict()), *facts], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def digest(facts: Iterable[object]) -> bytes:
    """Tensors are hashed where they are: copying them off a GPU would take far longer.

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


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    """Stored objects depend on them, so they come from no library's random generator."""
    keys = np.frombuffer(hashlib.shake_128(b"hiradix").digest(8 * _BLOCK), np.int64)
    return torch.tensor(keys, device=device)
