"""vLLM's own cache of LoRA adapters, for a model without layers to apply them to."""

from pathlib import Path

import numpy as np
import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import AdapterLRUCache, LRUCacheLoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager


def adapter(folder, name, id_, value=None, **options):
    """A request for an adapter whose file has this one number, which is written in place."""
    path = Path(folder, name)
    if value is not None:
        with path.open("r+b" if path.exists() else "wb") as file:
            file.write(np.float32(value).tobytes())
    return LoRARequest(name, id_, str(path), **options)


class Cache(LRUCacheLoRAModelManager):
    def __init__(self, config):
        self.lora_config, self.modules, self.packed_modules = config, {}, {}
        self.lora_index_to_id = [None] * config.max_loras
        self._registered_adapters = AdapterLRUCache(self.capacity, self.deactivate_adapter)
        self._active_adapters = AdapterLRUCache(self.lora_slots, self._deactivate_adapter)

    def _validate_moe_lora_format(self, model):
        pass


class FakeLoras(LRUCacheWorkerLoRAManager):
    def __init__(self, config):
        self._adapter_manager, self.loads, self._first = Cache(config), 0, {}
        self.mixed = set()
        """The requests whose adapter has changed between two of their forwards."""

    def _load_adapter(self, request):
        self.loads += 1
        mapped = torch.from_file(request.lora_path, size=1, dtype=torch.float32)  # As safetensors.
        layer = LoRALayerWeights("layer", 1, 1, mapped, torch.ones(1))
        return LoRAModel(request.lora_int_id, 1, {"layer": layer})

    def apply(self, work):
        """Load the adapters of a forward, and make each request's KV depend on its own."""
        self.set_active_adapters({item.lora for item in work if item.lora}, None)
        return [self._adapted(item) if item.lora else item for item in work]

    def _adapted(self, item):
        value, content = self.value(item.lora.lora_int_id), item.content.copy()
        if self._first.setdefault(item.request, value) != value:
            self.mixed.add(item.request)
        content[0] += np.uint64(7919 * value)
        return item._replace(content=content)

    def value(self, id_):
        return int(self._adapter_manager.list_adapters()[id_].loras["layer"].lora_a)
