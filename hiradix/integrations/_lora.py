"""Names a LoRA adapter by its content."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable

import torch

from hiradix.integrations._identity import plain

_DIGITS = 24


def adapter_text(facts: Iterable[object]) -> str:
    """A short text for these tensors and plain values, to be a `Namespace`'s adapter.

    Users may bring adapters. The digest of a model's weights is faster, but can be made to collide.
    """
    digest = hashlib.sha256()
    for fact in facts:
        if isinstance(fact, torch.Tensor):
            digest.update(f"<{fact.dtype} {tuple(fact.shape)}>".encode())
            digest.update(fact.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            digest.update(json.dumps([plain(fact)], sort_keys=True).encode())
    return f"lora-{digest.hexdigest()[:_DIGITS]}"
