"""Names LoRA adapters by their content. SGLang's ids are random, or come from a name and a path."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hiradix.integrations._lora import adapter_text

logger = logging.getLogger("hiradix")

_ID_DIGITS = 32


class Adapter(NamedTuple):
    """`id` is SGLang's. `text` stands for the weights and the configuration, and `use` for what the
    server's LoRA options make of them. If these are unknown, the text is the id."""

    id: str
    text: str
    use: str | None = None


class Adapters:
    """The loaded adapters. Their content is known once all ranks have compared their copies."""

    def __init__(self) -> None:
        self._loaded: dict[str, Adapter] = {}
        self.names: dict[str, str] = {}
        """For each text, the name under which it was last loaded. KV outlives an unload."""

    def of(self, req: Any) -> Adapter | None:
        if req is None or req.lora_id is None:
            return None
        return self._loaded.get(req.lora_id) or Adapter(req.lora_id, req.lora_id)

    def guess(self, extra_key: str | None) -> Adapter | None:
        """The adapter whose id ends this key. A user can imitate that, so serve nothing by it."""
        return self._loaded.get((extra_key or "")[-_ID_DIGITS:])

    def follow(self, manager: Any, gather: Callable[[Any], Sequence[Any]], ranks: int) -> None:
        """Take in what SGLang's LoRA manager has loaded or unloaded. This is a collective call.

        Each rank's KV depends on the copies of all `ranks`, which `gather` may not reach.
        """
        new = sorted(manager.lora_refs.keys() - self._loaded.keys())
        self._loaded = {id_: self._loaded.get(id_, Adapter(id_, id_)) for id_ in manager.lora_refs}
        copies = gather({id_: _identify(manager, manager.loras[id_]) for id_ in new})
        for id_ in new:
            name, theirs = manager.lora_refs[id_].lora_name, [one.get(id_) for one in copies]
            if len(theirs) < ranks or None in theirs:
                logger.warning(
                    "hiradix: the LoRA adapter %r will not use storage, as the ranks cannot "
                    "compare it while they run. Give it in --lora-paths.",
                    name,
                )
                continue
            self._loaded[id_] = adapter = Adapter(id_, *map(_combined, zip(*theirs, strict=True)))
            self.names[adapter.text] = name
            logger.info("hiradix: the LoRA adapter %r is %s in storage", name, adapter.text)


def _identify(manager: Any, lora: Any) -> tuple[str, str]:
    """The `text` and the `use` of this rank's copy of an adapter."""
    tables = [layer.weights for layer in lora.layers]
    tables += [lora.embedding_layers, lora.added_tokens_embeddings]
    for table in tables:
        # SGLang reads these at their first use, and until then they map a file that may change.
        table.update({name: tensor.clone() for name, tensor in table.items()})
    weights = sorted(item for table in tables for item in table.items())
    config = {**lora.config.hf_config, "base_model_name_or_path": None}
    if isinstance(modules := config["target_modules"], list):  # PEFT writes them in any order.
        config["target_modules"] = sorted(modules)
    facts = [config, *(x for item in weights for x in item)]
    # The weights of other modules are left out without an error.
    applied = sorted(m for m in manager.target_modules if any(m in name for name, _ in weights))
    kernels = type(manager.lora_backend).__name__, manager.lora_use_virtual_experts
    use = applied, manager.experts_shared_outer_loras, kernels
    return adapter_text(facts), adapter_text(use)


def _combined(texts: Sequence[str]) -> str:
    """Equal copies keep their text, so that it does not depend on the number of ranks."""
    return texts[0] if len(set(texts)) == 1 else adapter_text(texts)
