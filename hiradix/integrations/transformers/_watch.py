"""Keeps each model's KV under the identity that the model had when it computed that KV.

A cache has one main model, whose KV has the caller's own namespace and whose identity names the
storage. Any other model's identity is a part of its keys. The cache's lock guards all records here.
"""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import Namespace, narrowed
from hiradix._library.cache import PrefixCache, context_of
from hiradix._storage.backend import StorageBackend
from hiradix._storage.config import WHOLE, Storage
from hiradix.integrations._identity import Identity, announce
from hiradix.integrations.transformers._model_identity import (
    Glance,
    Scan,
    glance_at_identity,
    identity_of,
    modules_in,
)
from hiradix.integrations.transformers._models import base_model, require_fit, served_layout

logger = logging.getLogger("hiradix")

_serials = itertools.count()
_watches: weakref.WeakKeyDictionary[PrefixCache, weakref.WeakKeyDictionary[Any, Watch]]
_watches = weakref.WeakKeyDictionary()


def cache_for(model: Any, *, page_size: int = 16, **options: Any) -> PrefixCache:
    """A cache with the model's layout, dtype and device. `options` are `PrefixCache`'s.

    The model's identity narrows the name of a `storage`'s model.
    """
    layout = served_layout(base := base_model(model), page_size)
    watch = Watch(base, main=True)
    if isinstance(storage := options.get("storage"), Storage):
        # A sharded parameter has a `device_mesh` as a DTensor, and a `ds_id` under DeepSpeed.
        sharded = any(hasattr(p, "device_mesh") or hasattr(p, "ds_id") for p in base.parameters())
        shard = storage.shard or (None if sharded else WHOLE)
        options["storage"] = _ForModel.of(storage, shard=shard, watch=watch)
    cache = PrefixCache(layout, **{"device": base.device, **options})
    _watches[cache] = weakref.WeakKeyDictionary({base: watch})
    watch.announce(cache)
    return cache


@dataclass(frozen=True, repr=False, kw_only=True)
class _ForModel(StorageBackend):
    """Storage whose objects are named by the identity of the model, and not by its name alone."""

    watch: Watch = field(compare=False)

    def full_name(self, model: str) -> str:
        return self.watch.identify(model)


class Watch:
    """Follows one model for one cache, and keeps neither alive."""

    def __init__(self, base: Any, *, main: bool) -> None:
        self.base, self._is_main = weakref.ref(base), main
        self.glance: Glance | None = None
        """The last glance at the whole model. It is replaced only by one that differs."""
        self.running: weakref.WeakSet[Witness] = weakref.WeakSet()
        """The calls of `generate` that are running with this model."""
        self.key_label: str | None = None
        """The text that sets this model's keys apart from those of the main model."""
        self._tag, self._flushes = "", 0
        self._identity: Identity | None = None
        self._announced: Identity | None = None
        self._identified: Glance | None = None
        """The `glance_at_identity` that the storage's name or the key label stands for."""

    def identify(self, tag: str) -> str:
        """Take the identity anew. Every `flush(model=tag)` does so for the main model."""
        if (base := self.base()) is None:
            raise InvalidArgumentError("the model that this cache was made for is gone")
        self.glance = self._identified = None
        before = glance_at_identity(base)
        self._tag, self._identity = tag, identity_of(base, tag)
        if glance_at_identity(base) == before:  # Or else another thread has changed it meanwhile.
            self._identified = before
        return self._identity.name

    def follow(self, base: Any, cache: PrefixCache, glance: Glance) -> Glance:
        """Bring the cache in line with the model, as `glance` shows it.

        The returned object is `self.glance` for exactly as long as the cache stays in line.
        """
        context = context_of(cache)
        if not self._is_main and self._flushes != context.flushes:
            # A flush is how the user tells of a change that no glance shows.
            self._flushes, self._identified, self.glance = context.flushes, None, None
        if self.glance is not None and self.glance == glance:
            return self.glance
        if self.running:  # Those calls go on with another model than they began with.
            context.drop_cached_kv()
        now = glance_at_identity(base)
        if now != self._identified or self.glance is None:
            require_fit(base, cache)
        if now != self._identified:
            self._start_anew(cache, now)
        self.announce(cache)
        self.glance = glance if self._identified == now else None
        return glance

    def announce(self, cache: PrefixCache) -> None:
        """Log the identity, if storage is on and the identity has changed since the last time."""
        storage = context_of(cache).storage
        if storage and storage.is_on and self._identity and self._identity != self._announced:
            announce(self._identity, storage, logger)
            self._announced = self._identity

    def _start_anew(self, cache: PrefixCache, now: Glance) -> None:
        """Put the KV of the model as it was out of reach, and name the model as it is `now`."""
        context = context_of(cache)
        storage = context.storage
        if self._is_main and self._identified is not None:
            context.drop_cached_kv()
        if self._is_main and storage and storage.is_on:
            try:
                storage.rename(self._tag)  # It calls `identify`.
            except BaseException:
                self._identified = None  # An interrupt may have left storage with its old name.
                raise
        elif not self._is_main and storage:
            self.key_label = self.identify("")  # The storage's name has the user's tag.
        else:
            self.key_label = None if self._is_main else f"model {next(_serials)}"
            self._identified = now


class Witness:
    """Sees to it that what one call of `generate` keeps was computed by an unchanged model."""

    def __init__(self, base: Any, cache: PrefixCache) -> None:
        # The first model to use a cache that is not from `cache_for` is its main one, unless the
        # cache has storage, whose name then says nothing about any model.
        main = cache not in _watches and context_of(cache).storage is None
        watches = _watches.setdefault(cache, weakref.WeakKeyDictionary())
        self._watch = watches.setdefault(base, Watch(base, main=main))
        self._base, self._cache = base, cache
        self._scan: Scan | None = None
        self.confirmed = True  # The call clears this whenever it has computed KV that is kept.

    def begin(self) -> None:
        self._scan = Scan(self._base.config, modules_in(self._base))
        self._glance = self._watch.follow(self._base, self._cache, self._scan.glance)
        self._key_label = self._watch.key_label
        self._watch.running.add(self)

    def narrow(self, namespace: Namespace) -> Namespace:
        return namespace if self._key_label is None else narrowed(namespace, self._key_label)

    def confirm(self) -> None:
        """If the model has changed since the call began, its KV is neither hit nor stored."""
        if not self.confirmed:
            context_of(self._cache).call(self._confirm)
            self.confirmed = True

    def end(self) -> None:
        self._watch.running.discard(self)
        self._scan = None  # Cycles may keep a witness alive, which must not keep old weights.

    def _confirm(self) -> None:
        context, unchanged = context_of(self._cache), False
        assert self._scan is not None
        try:
            # Another call may have seen a change that has been undone since.
            unchanged = self._watch.glance is self._glance and self._scan.holds()
        finally:
            if not unchanged and not context.closed:
                context.drop_cached_kv()


@contextmanager
def witnessed(base: Any, cache: PrefixCache) -> Iterator[Witness]:
    context = context_of(cache)
    witness = context.call(Witness, base, cache)
    try:
        context.call(witness.begin)
        yield witness
    finally:
        context.call(witness.end)
