"""Makes the cache that a model owns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hiradix._library.cache import PrefixCache
from hiradix._storage.backend import StorageBackend
from hiradix._storage.config import WHOLE, Storage
from hiradix.integrations.transformers._models import base_model, served_layout
from hiradix.integrations.transformers._watch import Watch, set_owner


def cache_for(model: Any, *, page_size: int = 16, **options: Any) -> PrefixCache:
    """A cache with the model's layout, dtype and device. `options` are `PrefixCache`'s.

    The model's identity narrows the name of a `storage`'s model.
    """
    layout = served_layout(base := base_model(model), page_size)
    watch = Watch(base, owner=True)
    if isinstance(storage := options.get("storage"), Storage):
        shard = storage.shard or (WHOLE if _has_all_weights(base) else None)
        options["storage"] = _ForModel.of(storage, shard=shard, watch=watch)
    cache = PrefixCache(layout, **{"device": base.device, **options})
    set_owner(cache, watch)
    watch.announce(cache)
    return cache


@dataclass(frozen=True, repr=False, kw_only=True)
class _ForModel(StorageBackend):
    """Storage whose objects are named by the identity of the model, and not by its name alone."""

    watch: Watch = field(compare=False)

    def full_name(self, model: str) -> str:
        return self.watch.identify(model)


def _has_all_weights(base: Any) -> bool:
    """Whether no parameter is sharded. A DTensor has a `device_mesh`, and DeepSpeed's a `ds_id`."""
    return not any(hasattr(p, "device_mesh") or hasattr(p, "ds_id") for p in base.parameters())
