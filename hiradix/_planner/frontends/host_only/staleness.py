"""Finds the requests whose KV may come from former weights, though every digest is as it was.

A server knows a LoRA adapter by a name, under which it can load new weights. And it caches its
encoder's output for each image, which outlives both new weights and a reset of its prefix cache.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from hiradix._planner.frontends.host_only.server import ServerRequest


class Staleness:
    def __init__(self) -> None:
        self._used_adapters: set[str | bytes] = set()
        self._stale_adapters: set[str | bytes] = set()
        self._encoded_media: set[Hashable] = set()
        self._stale_media: set[Hashable] = set()

    def is_stale(self, request: ServerRequest) -> bool:
        """Whether the server may give the request KV or encodings that must not be saved."""
        if request.adapter in self._stale_adapters:
            return True
        return bool(self._stale_media) and not self._stale_media.isdisjoint(request.media)

    def use_adapter(self, name: str | bytes) -> None:
        self._used_adapters.add(name)

    def load_adapter(self, name: str | bytes) -> bool:
        """Note new weights for the adapter, and return whether KV of its former ones may exist."""
        if name in self._used_adapters:
            self._stale_adapters.add(name)
        return name in self._used_adapters

    def note_encoded(self, media: Iterable[Hashable]) -> None:
        """Note the media that the encoder's cache has just before the weights may change."""
        self._encoded_media = set(media)

    def weights_changed(self) -> None:
        self._stale_media |= self._encoded_media

    def reset(self) -> set[str | bytes]:
        """Note that the server's cache is empty. Return the adapters whose KV the host may have."""
        self._stale_media &= self._encoded_media
        used, self._used_adapters, self._stale_adapters = self._used_adapters, set(), set()
        return used
