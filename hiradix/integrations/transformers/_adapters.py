"""Gives a model's active PEFT adapters, with their settings and weights, a namespace."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hiradix._base.errors import UnsupportedError
from hiradix._base.keys import Namespace, narrowed
from hiradix.integrations._weights import digest


def with_adapters(model: Any, namespace: Namespace) -> Namespace:
    """`namespace`, narrowed to the adapters that are active or merged now.

    A name is not enough: "default" can be deleted and loaded again, or changed in place. A
    namespace that names no adapter gets theirs, so that a flush of that name finds the KV.
    """
    if "peft" not in sys.modules:
        return namespace
    # Adapters may sit on a part of the model only, such as its language model.
    configs = {
        id(config): (name, config)
        for module in model.modules()
        for name, config in (getattr(module, "peft_config", None) or {}).items()
    }.values()
    if not configs:
        return namespace
    for name, config in configs:
        for problem in _problems(config):
            raise UnsupportedError(f"adapter {name!r} {problem}")

    facts: list[object] = []
    parts: set[str] = set()
    for path, module in model.named_modules():
        if active := _active(module):
            parts.update(active)
            facts += [path, type(module), active, bool(getattr(module, "merged_adapters", ()))]
            facts += [module.training, *_settings(module, active)]
    names = "+".join(sorted(parts))
    if any(name in parts and getattr(c, "arrow_config", None) for name, c in configs):
        parts.update(name for name, _ in configs)  # Arrow routes tokens to the other adapters.
    if any(getattr(config, "bias", "none") != "none" for _, config in configs):
        parts.add("bias")  # Such an adapter overwrites the model's own biases, even if disabled.
    for path, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if not parts.isdisjoint(path.split(".")):
            facts += [path, tensor]
    if not facts:
        return namespace
    if namespace.adapter is None and names:
        namespace = replace(namespace, adapter=names)
    return narrowed(namespace, digest(facts))


def adapted_layers(modules: list[Any]) -> list[Any]:
    """The modules that PEFT has put in the place of the model's own."""
    kinds = set(filter(_is_adapted, set(map(type, modules))))
    return [module for module in modules if type(module) in kinds] if kinds else []


def switches(layers: list[Any]) -> Iterator[object]:
    """Which adapters these layers apply, and with what settings."""
    for layer in layers:
        yield (active := _active(layer))
        yield [id(value) if torch.is_tensor(value) else value for value in _settings(layer, active)]


def without_adapters(module: Any) -> Any:
    """The model's own module inside the wrappers that PEFT has put around it."""
    if not _is_adapted(type(module)):
        return module
    inner = getattr(module, "base_layer", getattr(module, "original_module", None))
    return module if inner is None else without_adapters(inner)


def _is_adapted(kind: type) -> bool:
    return isinstance(getattr(kind, "disable_adapters", None), property)


def _problems(config: Any) -> Iterator[str]:
    if config.is_prompt_learning or getattr(config, "is_adaption_prompt", False):
        yield "learns a prompt, which has no token ids"
    if getattr(config, "alora_invocation_tokens", None):
        yield "is an aLoRA: its KV depends on later tokens"
    if config.peft_type in ("XLORA", "POLY", "LILY"):
        yield "mixes its experts anew for each request"
    if config.peft_type == "SHADOW":
        yield "has a shadow model, which keeps a cache of its own"
    if getattr(config, "sample_at_inference", False):
        yield "samples at inference, so its KV is random"


def _active(module: Any) -> list[str]:
    # On a model, as opposed to an adapted layer, this attribute is a method.
    if getattr(module, "disable_adapters", None) is not False:
        return []
    return list(getattr(module, "merged_adapters", ()) or module.active_adapters)


def _settings(layer: Any, names: list[str]) -> Iterator[object]:
    """The named adapters' scales, indices and so on, which a layer keeps in plain dicts."""
    for attribute, values in vars(layer).items():
        for name in names if isinstance(values, dict) else ():
            if name in values:
                value = values[name]
                plain = isinstance(value, torch.Tensor | int | float | str | list | tuple)
                yield from (attribute, value if plain else type(value))
