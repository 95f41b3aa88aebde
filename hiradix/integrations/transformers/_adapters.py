"""Gives each state of a model's PEFT adapters a namespace of its own."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

import torch

from hiradix._errors import UnsupportedError
from hiradix._keys import Namespace


def with_adapters(model: Any, namespace: Namespace) -> Namespace:
    """`namespace`, narrowed to the adapters that are active or merged now."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return namespace
    for name, config in configs.items():
        if config.is_prompt_learning or getattr(config, "is_adaption_prompt", False):
            raise UnsupportedError(f"adapter {name!r} learns a prompt, which has no token ids")
        if getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedError(f"adapter {name!r} is an aLoRA: its KV depends on later tokens")
        if config.peft_type in ("XLORA", "POLY"):
            raise UnsupportedError(f"adapter {name!r} mixes its experts anew for each request")

    states, names = [], set()
    for path, module in model.named_modules():
        # On a model, as opposed to an adapted layer, this attribute is a method.
        if not isinstance(disabled := getattr(module, "disable_adapters", None), bool):
            continue
        merged = list(getattr(module, "merged_adapters", ()))
        if not disabled and (active := merged or list(module.active_adapters)):
            scaling = getattr(module, "scaling", None)
            scales = [scaling.get(name) for name in active] if isinstance(scaling, dict) else None
            states.append((path, active, bool(merged), scales))
            names.update(active)
    if not states:
        return namespace
    # A name is not enough: "default" can be deleted and loaded again, or swapped in place.
    sums = [
        weight.detach().sum(dtype=torch.float32)
        for path, weight in model.named_parameters()
        if not names.isdisjoint(path.split("."))
    ]
    identity = (namespace.adapter, states, torch.stack(sums).tolist() if sums else None)
    return replace(namespace, adapter=hashlib.sha256(repr(identity).encode()).digest())
