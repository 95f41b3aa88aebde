"""Keeps the KV of a LoRA adapter from outliving its weights.

vLLM knows an adapter by its id, name and path, and new weights can be loaded under all three.
"""

from __future__ import annotations

from typing import Any


def adapter_name(lora_request: Any) -> str:
    return repr((lora_request.lora_int_id, lora_request.lora_name, lora_request.lora_path))


class Adapters:
    def __init__(self) -> None:
        self._used: set[str] = set()
        self._reloaded: set[str] = set()

    def use(self, lora_request: Any) -> None:
        """A request has arrived with this adapter."""
        self._used.add(adapter_name(lora_request))

    def load(self, lora_request: Any) -> bool:
        """vLLM is about to load the adapter. Returns whether KV of its former weights may exist."""
        if (name := adapter_name(lora_request)) in self._used:
            self._reloaded.add(name)
        return name in self._used

    def is_stale(self, lora_request: Any) -> bool:
        """Whether vLLM's own cache may have KV of its former weights, which must not be saved."""
        return bool(self._reloaded) and adapter_name(lora_request) in self._reloaded

    def reset(self) -> set[str]:
        """vLLM's cache is empty. Returns the adapters whose KV the host may have."""
        used, self._used, self._reloaded = self._used, set(), set()
        return used
