"""Reads the identity of a worker's KV from vLLM's configuration."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
import vllm
from vllm import envs

from hiradix._storage.executor import StorageExecutor
from hiradix.integrations._identity import announce, identify, plain, variables_that_matter
from hiradix.integrations.vllm import _harmless

logger = logging.getLogger("vllm.hiradix")


def kv_namer(
    config: Any, caches: Mapping[str, torch.Tensor], tag: str
) -> Callable[[StorageExecutor, str], str]:
    """Return a function that logs and names the identity for a digest of all workers' weights."""
    model, drafts = config.model_config, config.speculative_config
    models = [model, *filter(None, [drafts and drafts.draft_model_config])]
    layers = config.compilation_config.static_forward_context
    options = {
        "config": options_that_matter(config),
        "variables": variables_that_matter(envs.environment_variables, _harmless.VARIABLES),
        # vLLM names an image by its bytes before it is processed.
        "image processor": model.hf_image_processor_config,
        "backends": {
            name: layer.get_attn_backend()
            for name, layer in layers.items()
            if hasattr(layer, "get_attn_backend")
        },
        # A backend may cut a block into shorter ones, which reorders its bytes.
        "blocks": {name: tuple(cache.shape[1:]) for name, cache in caches.items()},
    }
    logger.debug("hiradix: the options in the identity of KV are %s", plain(options))
    configs, length = [ours.hf_config for ours in models], model.max_model_len

    def name_of(storage: StorageExecutor, weights: str) -> str:
        identity = identify(
            "vLLM",
            vllm.__version__,
            weights=[weights],
            configs=configs,
            context_length=length,
            options=options,
            tag=tag,
        )
        announce(identity, storage, logger)
        return identity.name

    return name_of


def options_that_matter(section: Any) -> object:
    if (harmless := _harmless.OPTIONS.get(type(section).__name__)) is None:
        return plain(section)
    names = {field.name for field in fields(section)} - set(harmless.split())
    return {name: options_that_matter(getattr(section, name)) for name in names}
