"""Narrows the name of a storage's model by what the model is now."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from hiradix._cache import PrefixCache
from hiradix._errors import InvalidArgumentError
from hiradix._storage.config import Storage
from hiradix.integrations._weights import describe_model, digest


class _Weights:
    """They were last digested under the user's `name`."""

    def __init__(self, base: Any) -> None:
        self.base, self.name = weakref.ref(base), ""
        self._seen: list[tuple[weakref.ref[torch.Tensor], object]] = []

    def narrow(self, name: str) -> str:
        if (base := self.base()) is None:
            raise InvalidArgumentError("the model that this cache was made for is gone")
        # With buffers, in which some quantised models keep their weights.
        tensors = [t for t in base.state_dict(keep_vars=True).values() if torch.is_tensor(t)]
        self.name, self._seen = name, [(weakref.ref(t), _stamp(t)) for t in tensors]
        return describe_model(base.config, name, digest(tensors).hex())

    def have_changed(self) -> bool:
        """A change through `.data` does not show."""
        return any((t := seen()) is not None and _stamp(t) != stamp for seen, stamp in self._seen)


@dataclass(frozen=True, repr=False, kw_only=True)
class _ForModel(Storage):
    weights: _Weights = field(compare=False)

    def _full_name(self, model: str) -> str:
        return self.weights.narrow(model)


def for_model(storage: Storage, base: Any) -> Storage:
    given = {option.name: getattr(storage, option.name) for option in fields(Storage)}
    return _ForModel(**given, weights=_Weights(base))


def follow_weights(base: Any, cache: PrefixCache, adapter: object) -> None:
    """KV under the digest of other weights would be wrong in every process that shares it."""
    executor = cache._context.runtime.storage
    if executor is None or not isinstance(storage := executor.storage, _ForModel):
        return
    if storage.weights.base() is not base:
        if adapter is None:
            raise InvalidArgumentError("the cache's storage is for the model of its cache_for")
    elif executor.is_on and storage.weights.have_changed():
        cache.flush(model=storage.weights.name)


def _stamp(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.is_inference() or tensor._version
