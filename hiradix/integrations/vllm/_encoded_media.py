"""Keeps KV that rests on a former encoder's output out of the host tier and storage.

vLLM caches what its encoder made of each image, and neither new weights nor a reset of the prefix
cache empty that. KV from such an output would be saved under the identity of the new weights.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class EncodedMedia:
    def __init__(self) -> None:
        self._cached: set[str] = set()
        self._stale: set[str] = set()

    def note(self, cached: Iterable[str]) -> None:
        """The weights may be about to change, and vLLM's encoder cache has these identifiers."""
        self._cached = set(cached)

    def outdate(self) -> None:
        """The weights have changed."""
        self._stale |= self._cached

    def reset(self) -> None:
        """vLLM's prefix cache is empty, so only what the encoder cache still has is stale."""
        self._stale &= self._cached

    def is_stale(self, request: Any) -> bool:
        return bool(self._stale) and any(m.identifier in self._stale for m in request.mm_features)
