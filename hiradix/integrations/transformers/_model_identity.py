"""The identity of a transformers model's KV. Its PEFT adapters are left to the namespace."""

from __future__ import annotations

import secrets
from typing import Any

import torch
import transformers

from hiradix.integrations._identity import Identity, identify
from hiradix.integrations._weights import digest, unwrapped, weights_of
from hiradix.integrations.transformers._adapters import without_adapters
from hiradix.integrations.transformers._glance import (
    Glance,
    Scan,
    added_code,
    code_ids,
    configs_in,
    modules_in,
    settings_of,
    tensors_of,
)


@torch.no_grad()
def identity_of(base: Any, tag: str) -> Identity:
    """The identity of this model's KV. Taking it is slow, because every weight is hashed."""
    everything, own = modules_in(base), modules_in(base, without_adapters)
    # Some quantised models have their scales only in a checkpoint's view of them.
    found = tensors_of(everything)
    known = set(map(id, found))
    others = [tensor for tensor in unwrapped(weights_of(base)) if id(tensor) not in known]
    tensors = {id(t): t for t in (*tensors_of(own), *others) if not t.is_meta}
    options = {
        "modules": settings_of(own),
        "attention": [config._attn_implementation for config in configs_in(base.config)],  # noqa: SLF001
        # Nothing tells what a hook computes, so its KV is shared with no other cache.
        "code": secrets.token_hex() if added_code(everything) else None,
    }
    return identify(
        "transformers",
        transformers.__version__,
        weights=[digest(tensors.values()).hex()],
        configs=[base.config],
        options=options,
        tag=tag,
    )


@torch.no_grad()
def glance_at_identity(base: Any) -> Glance:
    """A quick look that shows when `identity_of` must run again. Adding, removing or training a
    PEFT adapter does not change the result."""
    glance = Scan(base.config, modules_in(base, without_adapters)).glance
    return glance._replace(code=code_ids(modules_in(base)))
